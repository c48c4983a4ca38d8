"""Whatever the item is, and wherever it stands, the shell receives exactly it."""

import os
import shutil
import subprocess

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ci_parallel.core.errors import TemplateError
from ci_parallel.runners.shell.invocation import assignments
from ci_parallel.templates.scripts import parse_script
from ci_parallel.templates.template import TemplateSyntaxError, parse_template

# Each prints `<`, the item and `>`.
ANYWHERE = [
    "printf '<%s>' {{ item }}",
    "printf '<%s>' \"{{ item }}\"",
    "printf '<%s>' '{{ item }}'",
    "printf %s \\<{{ item }}'>'",
    "x={{ item }}; printf '<%s>' \"$x\"",
    "printf %s \"$(printf '<%s>' {{ item }})\"",
    'printf %s "$(printf %s "<{{ item }}>")"',
    "x=`printf '<%s>' '{{ item }}'`; printf %s \"$x\"",
    "printf '<%s>' \"${unset:-{{ item }}}\"",
    "printf '<%s>' ${unset:-{{ item }}}",
    "# it's a comment {{ item }}\nprintf '<%s>' {{ item }}",
    ": a#'b' \\' \"'\" $# $$ $((1 << 2)); printf '<%s>' {{ item }}",
    "printf %s \"$(case a in a) printf '<%s>' {{ item }};; esac)\"",
    "(echo case let) >/dev/null; printf '<%s>' {{ item }}",
    'x=$(cat <<EOF\n<{{ item }}>\nEOF\n); printf %s "$x"',
    ": <<-'A' <<B\n\tit's\n\tA\n\"\nB\nprintf '<%s>' {{ item }}",
    "x=$(cat <<EOF\n'$(printf '<%s>' {{ item }})\nEOF\n); printf %s \"${x#\\'}\"",
    'printf %s "`printf %s \\"<{{ item }}>\\"`"',
    'x=`y=\\`printf %s "<{{ item }}>"\\`; printf %s "$y"`; printf %s "$x"',
    "x=`: # a comment`; printf '<%s>' '{{ item }}'",
    "y=$(echo a)#b; printf '<%s>' '{{ item }}'",
    "y=$((1))#b; : `:`#c a\\ #d; printf '<%s>' '{{ item }}'",
    "x={{ item }}'>'; printf '<%s' {{ item }}\"${x#'{{ item }}'}\"",
    "(trap 'printf \"<%s>\" {{ item }}' EXIT)",
    "(trap 'printf %s \"<{{ item }}>\"' EXIT)",
    "(trap \"printf %s '<{{ item }}>'\" EXIT)",
    ": \"${unset:-it's}\" 2>/dev/null; printf '<%s>' {{ item }} #'\"}",
]
ONLY_BASH = [
    ": <(:)#a; [[ a =~ (a|#b) ]]; printf '<%s>' '{{ item }}'",
    "printf %s $'\\x3c{{ item }}\\x3e'",
    "a=({{ item }}); a[0+0]={{ item }}; printf '<%s>' \"${a[0]}\"",
    "[[ {{ item }} == {{ item }} ]] && (( 1 < 2 )) && printf '<%s>' {{ item }}",
    "x=abc; : ${x:1:1} $[1] <<< {{ item }}; printf '<%s>' {{ item }}",
]
TEXTS = st.text(
    st.one_of(
        st.sampled_from("'\"\\$`(){}*?[ \t\n\r;&|<>#!~-%\x01\x7f"),
        st.characters(min_codepoint=1, exclude_categories=["Cs"]),
    )
)


def bind(source, item):
    return parse_script(parse_template(source)).bind({"item": item})


def printed(shell, source, item, *, by_file=False):
    script = bind(source, item)
    text = assignments(script.variables).decode() + script.text if by_file else script.text
    env = {"PATH": os.environ["PATH"], **({} if by_file else script.variables)}
    return subprocess.run(
        [shell, "-ec", text], env=env, capture_output=True, check=True
    ).stdout.decode()


@pytest.mark.parametrize("shell", ["bash", "dash"])
@settings(max_examples=settings.default.max_examples // 2)
@given(item=TEXTS, by_file=st.booleans())
def test_any_text_arrives_whole(shell, item, by_file):
    if not shutil.which(shell):
        pytest.skip(f"{shell} is not installed")
    # The last of ANYWHERE is one on which the two shells disagree.
    forms = ANYWHERE[:-1] + ONLY_BASH if shell == "bash" else ANYWHERE
    assert printed(shell, "\n".join(forms), item, by_file=by_file) == f"<{item}>" * len(forms)


@pytest.mark.parametrize(
    ("source", "item", "output"),
    [
        ("printf '<%s>' {{ item }}", ["a b", 1, None], "<a b><1><null>"),
        ("set -- {{ item }}; printf $#", [], "0"),
        ("printf '<%s>' \"{{ item }}\"", ["a"], '<["a"]>'),
        ('x={{ item }}; printf %s "$x"', ["a", "false"], '["a", "false"]'),
        ("cat <<< {{ item }}", ["a", "b"], '["a", "b"]\n'),
        ("[ {{ item }} -gt 3 ] && printf yes", 4, "yes"),
    ],
)
def test_only_a_list_that_stands_alone_becomes_words(source, item, output):
    assert printed("bash", source, item) == output


@pytest.mark.parametrize(
    "source",
    [
        "cat <<'E'\n{{ item }}\nE",
        "cat <<\\E\n{{ item }}\nE",
        "cat <<{{ item }}\nx",
        "echo \\{{ item }}",
        "echo ${x{{ item }}}",
        "$(" * 2000 + "{{ item }}",
    ],
    ids=lambda source: source[:30],
)
def test_where_a_value_cannot_be_data_it_is_refused(source):
    with pytest.raises(TemplateSyntaxError):
        bind(source, 1)


@pytest.mark.parametrize("item", ["a\0b", "\ud800"])
def test_what_no_process_can_take_is_a_template_error(item):
    with pytest.raises(TemplateError):
        bind("echo {{ item }}", item)


TOKENS = [
    *"'\"\\`(){}[]#$ \n;<",
    "$(",
    "${",
    "$((",
    "<<E",
    "<<'",
    "\nE\n",
    "case ",
    "esac",
    "[[ ",
    " -eq ",
    "{{ item }}",
    *["trap '", "trap ", "declare -", "a=(", "a[", "]=", "read ", ">&", "${a:-", "\\\n"],
]


@settings(max_examples=settings.default.max_examples * 5)
@given(st.lists(st.sampled_from(TOKENS), max_size=12).map("".join))
def test_in_any_script_a_value_never_becomes_script_text(source):
    try:
        script = bind(source, "PAYLOAD")
    except TemplateError:
        return
    assert "PAYLOAD" not in script.text


@pytest.mark.parametrize(
    ("source", "item", "shown"),
    [
        ("echo {{ item }} \"{{ item }}\" '{{ item }}'", "a $b", "echo 'a $b' \"a \\$b\" 'a $b'"),
        ("echo {{ item }} # {{ item }}", ["a", "b c"], "echo a 'b c' # "),
        ("trap 'rm \"{{ item }}\"' EXIT", "a b", "trap 'rm \"a b\"' EXIT"),
        ('echo "`echo \\"{{ item }}\\"`"', "a:b", 'echo "`echo \\"a:b\\"`"'),
        ("declare -A m=([{{ item }}]=1)", "a b", "declare -A m=(['a b']=1)"),
    ],
)
def test_the_text_that_resume_matches_on_is_stable(source, item, shown):
    assert bind(source, item).shown == shown


def test_a_list_is_split_within_nested_backticks():
    assert list(bind(r"echo `echo \`echo {{ item }}\``", ["a", "b"]).variables.values()) == [
        "a",
        "b",
    ]
