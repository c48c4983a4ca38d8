import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.core.errors import TemplateError
from ci_parallel.templates import lookup
from ci_parallel.templates.template import parse_template, render_url
from tests.support.virtual import simulate

NAMES = {
    "item": {
        "items": [1, [2, [3]]],
        "a-b": "x",
        "n": 5,
        "0": "zero",
        "none": None,
        "text": "{{ item.n }}",
    },
    "path": "docs/guide.v2.md",
    "rows": [{"k": "a", "v": 1}, {"k": "b", "v": 2}],
    "loop": {"index": 0, "total": 3},
}


@pytest.mark.parametrize(
    ("source", "value"),
    [
        ("{{ item.n }}", 5),
        ("{{item.none}}", None),
        ("{{ item.n }} ", "5 "),
        (
            "{{ item.items }}|{{ item.none }}|{{ true }}|{{ {'é': 1} }}",
            '[1, [2, [3]]]|null|true|{"é": 1}',
        ),
        ("{{ item.items | flatten }}", [1, 2, 3]),
        ("{{ item.a-b }}{{ item.a-b | upper }}", "xX"),
        ("{{ item.items.1.0 + item.n - 1.5 }}", 5.5),
        ("{{ item.0 }}", "zero"),
        ("{{ loop.total-1 }}", 2),
        ("{{ item.text }}", "{{ item.n }}"),
        ("{{ item.x.y | default('-') }}", "-"),
        ("{{ item.none == null }}", True),
        (
            "{{ [path | basename, path | dirname, path | stem] }}",
            ["guide.v2.md", "docs", "guide.v2"],
        ),
        ("{{ path.split('/')[0] }}", "docs"),
        ("{{ '[1, 2]' | fromjson | fromjson }}", [1, 2]),
        ("{{ '<a>' | tojson }} {{ true | string }}", '"<a>" true'),
        ("{{ rows | selectattr('v', 'gt', 5) | length }}", 0),
        ("{{ rows | groupby('k') | map(attribute='grouper') }}", ["a", "b"]),
        ("{{ range(2) }}{{ 'ab' * 2 }}{{ 2 ** 3 }}", "[0, 1]abab8"),
        ("{{ {'a': {'b': '}}'}} }}", {"a": {"b": "}}"}}),
        ('{"n":{{{ item.n }}}}', '{"n":{5}}'),
        (
            "{{ [1, 1] | unique | length }} {{ not [] | batch(2) }} {{ not {} | items }}",
            "1 true true",
        ),
        ("{{ item.nope is defined and item.nope is not none }}", False),
        ("{{ '{{' }} x }}", "{{ x }}"),
        ("${#a[@]} {% x %} {# y #}", "${#a[@]} {% x %} {# y #}"),
        ("{{.Names}} {{ json .Config }} {{ item.n }}", "{{.Names}} {{ json .Config }} 5"),
        ("{{range .Mounts}}{{.Source}}{{end}}", "{{range .Mounts}}{{.Source}}{{end}}"),
    ],
)
def test_values(source, value):
    assert parse_template(source).value(NAMES) == value


@pytest.mark.parametrize(
    ("source", "said"),
    [
        ("{{ nope }}", "'nope' is not defined"),
        ("{{ item.itmes }}", "did you mean 'items'"),
        ("{{ item.n-1 }}", "put spaces around"),
        ("{{ [item.nope] }}", "'nope' is not defined"),
        ("{{ rows | map(attribute='x') }}", "'x' is not defined"),
        ("{{ item.nope is not none }}", "'nope' is not defined"),
        ("{{ self | upper }}", "'self' cannot be used"),
        ("{{ rows.5 }}", "the length is 2"),
        ("{{ path.title }}", "a string has no 'title'"),
        ("{{ item.keys | list }}", "'keys' is not defined"),
        ("{{ path.__class__.mro() }}", "has no '__class__'"),
        ("{{ path | attr('__class__') }}", "unsafe"),
        ("{{ path | attr('upper') }}", "not data"),
        ("{{ path | fromjson }}", "not JSON"),
        ("{{ path | flatten }}", "takes a list"),
        ("{{ 1e308 * 10 }}", "not a JSON number"),
        ("{{ '%(a(b))s' % item }}", "cannot hold parentheses"),
        ("{{ '%s' | format(1, a=2) }}", "not both"),
        ("{{ 1 / 0 }}", "division by zero"),
        ("{{ 'nan' | float }}", "not a number"),
        ("{{ 9 ** 99999999 }}", "too large"),
        ("{{ 'a' * 9999999999 }}", "too large"),
        ("{{ " + "(" * 5000 + "1" + ")" * 5000 + " }}", "too deeply nested"),
    ],
    ids=lambda value: value[:30],
)
def test_errors(source, said):
    with pytest.raises(TemplateError, match=said):
        parse_template(source).value(NAMES)


@given(
    st.lists(
        st.sampled_from([*"{}'\"\\.|()[]-1 \n", "{{", "}}", "item", "steps.", "not ", "é"]),
        max_size=14,
    ).map("".join)
)
def test_any_source_gives_a_value_or_a_template_error(source):
    try:
        template = parse_template(source)
        text = template.text(NAMES)
    except TemplateError:
        return
    assert parse_template(template.source).text(NAMES) == text
    assert text == source or "{{" in source


@given(st.text())
def test_a_value_is_never_expanded_again(text):
    assert parse_template("<{{ item }}{{ item ~ '' }}>").text({"item": text}) == f"<{text}{text}>"


@pytest.mark.parametrize(
    ("source", "item", "url"),
    [
        ("{{ item }}/x", "http://h/a b?c", "http://h/a b?c/x"),
        ("http://h/{{ item }}", "a/b c?d#é%", "http://h/a/b%20c%3Fd%23%C3%A9%25"),
        ("http://h/?q={{ item }}", "a/b&c=+", "http://h/?q=a%2Fb%26c%3D%2B"),
        ("http://{{ item }}/x", "127.0.0.1:80", "http://127.0.0.1:80/x"),
        ("http://{{ item }}.h/x", "other/", "http://other%2F.h/x"),
        ("http://h{{ item }}", "@other", "http://h%40other"),
        ("http://h{{ item }}", "/a/b", "http://h/a/b"),
    ],
)
def test_urls(source, item, url):
    assert render_url(parse_template(source), {"item": item}) == url


def test_a_value_cannot_climb_out_of_a_urls_path():
    with pytest.raises(TemplateError, match="leave that path"):
        render_url(parse_template("http://h/public/{{ item }}"), {"item": "../admin"})


@pytest.mark.parametrize(
    ("source", "text"),
    [
        ("'v=' ~ true ~ none ~ ['a'] ~ {'k': false} ~ 1.5", 'v=truenull["a"]{"k": false}1.5'),
        ("[true, none, ['a'], 'b'] | join(',')", 'true,null,["a"],b'),
        ("[{'k': true}, {'k': none}] | join(none, attribute='k')", "truenullnull"),
        ("','.join([true, 'a'])", "true,a"),
        ("'%s %r %d' % (true, ['a'], true)", 'true ["a"] 1'),
        ("'%s' % {'k': none}", '{"k": null}'),
        ("'%(k)s' % {'k': none}", "null"),
        ("'%s' | format(false)", "false"),
        ("'%(k)s' | format(k=['a'])", '["a"]'),
        ("'{} {!s} {:>5} {:d}'.format(true, ['a'], none, true)", 'true ["a"]  null 1'),
        ("'{k}'.format_map({'k': false})", "false"),
        ("none | upper", "NULL"),
        ("['a'] | trim", '["a"]'),
        ("true | center(6)", " true "),
        ("'a' | replace('a', true)", "true"),
        ("[true] | map('replace', 't', 'T') | first", "True"),
        ("{'k': true} | urlencode", "k=true"),
        ("none | urlencode", "null"),
        ("{'k': true} | xmlattr", ' k="true"'),
        ("[true] | pprint", "[\n  true\n]"),
    ],
)
def test_however_a_value_becomes_text_it_is_json(source, text):
    assert parse_template(f"{{{{ {source} }}}}").value(NAMES) == text


@pytest.mark.parametrize("source", ["step.a.results | join(',')", "'' ~ step.a.results.0"])
def test_a_result_becomes_text_as_json(source):
    ran = simulate(f"""
        steps:
          - {{id: a, for_each: [x], run: "0 say hello"}}
        outputs:
          text: "{{{{ {source} }}}}"
    """)
    assert json.loads(ran.outcome.outputs["text"])["response"] == "hello"


@pytest.mark.parametrize("source", ["item.nope | default(0)", "item.nope is defined"])
def test_no_hint_is_made_for_a_message_that_is_not_shown(source, monkeypatch):
    monkeypatch.setattr(lookup, "did_you_mean", lambda *_: pytest.fail("a hint was made"))
    assert not parse_template(f"{{{{ {source} }}}}").value(NAMES)


def test_a_missing_key_takes_its_hint_from_any_iterable():
    missing = lookup.missing_key("itme", iter(["item"]))
    assert [str(missing), str(missing)] == ["'itme' is not defined; did you mean 'item'?"] * 2


@pytest.mark.parametrize(
    ("condition", "status"),
    [
        *((false, "skipped") for false in ("''", "[]", "0", "null", "never")),
        ("'false'", "failed"),
        ("{{ 1 and not 0 }}", "completed"),
    ],
)
def test_what_a_condition_counts_as_true(condition, status):
    assert simulate(f'- {{id: a, if: "{condition}", run: "0"}}').statuses["a"] == status


def test_default_covers_the_response_of_a_skipped_step():
    ran = simulate("""
        - {id: a, if: never, run: "0"}
        - {id: b, run: "0 say {{ step.a.response | default('none') }}"}
    """)
    assert ran.response("b") == "none"


def test_an_item_may_be_named_value():
    assert parse_template("{{ value | upper }}").value({"value": "a"}) == "A"


def test_an_item_may_be_named_range():
    run = simulate("[{id: a, for_each: [x, y], as: range, if: range == 'x', run: '0'}]")
    assert (run.statuses["a[0]"], run.statuses["a[1]"]) == ("completed", "skipped")


def test_a_whole_result_cannot_be_compared_with_a_value():
    run = simulate("[{id: a, run: 0 say ERROR}, {id: b, assert: step.a != 'ERROR'}]")
    assert "compare .response or .status" in run["b"].error.message
