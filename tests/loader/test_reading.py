import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel import UsageError
from ci_parallel.loader.load import read_plan
from ci_parallel.loader.writing import as_yaml
from ci_parallel.plan.steps import Tolerance
from tests.support.virtual import load


def first_step(text, **options):
    return load(text, **options).plan.members.steps[0]


def test_items_env_and_inputs_keep_what_was_typed():
    typed = "[SE, NO, on, 3.10, 0755, 12:30, 2026-01-02, 1e3, True, ~, '4', 3, 1.5, true, null]"
    values = [
        "SE",
        "NO",
        "on",
        "3.10",
        "0755",
        "12:30",
        "2026-01-02",
        "1e3",
        "True",
        "~",
        "4",
        3,
        1.5,
        True,
        None,
    ]
    text = f"{{inputs: {{a: {{default: {typed}}}}}, env: {{A: {typed}}}, steps: [{{for_each: {typed}, run: x}}]}}"
    for loaded in (load(text), load(as_yaml(load(text).document))):
        items = loaded.plan.members.steps[0].body.source.values
        assert json.dumps([items, loaded.inputs["a"], loaded.plan.env["A"]]) == json.dumps(
            [values] * 3
        )


def test_elsewhere_a_number_is_a_number_and_a_command_is_a_text():
    assert first_step("[{http: {url: 'http://x', json: {v: 3.10}}}]").body.details.json == (
        {"v": 3.1},
    )
    assert [part.source for part in first_step("[{run: [true, 3.10]}]").body.details.command] == [
        "true",
        "3.10",
    ]


def test_other_spellings_mean_the_same_and_are_rewritten():
    usual = """
        - {id: a, run: x}
        - {for_each: [1], run: "{{ step.a.response }}", max_parallel: 1, if: step.a.output, timeout: 1.5m, failure_mode: continue_on_error, tolerate: all, working_directory: d}
    """
    other = """
        - {id: a, run: x, x-note: ignored}
        - {for-each: [1], run: "{{ steps.a.response }}", parallelism: 0, condition: "{{ steps.a.output }}", timeout-minutes: 1.5, on_error: wait_for_all, continue-on-error: true, working-directory: d}
    """
    assert as_yaml(load(other).document) == as_yaml(load(usual).document)
    assert first_step("[{run: x, continue-on-error: false}]").tolerance == Tolerance()


def test_anchors_and_merge_keys():
    step = first_step(
        "{x-base: &base {retries: 2, timeout: 5}, steps: [{<<: *base, timeout: 9, run: x}]}"
    )
    assert (step.body.retries, step.timeout) == (2, 9)


def test_json_with_tabs_and_escaped_emoji():
    text = json.dumps([{"for_each": ["😀", "\\ud83d\\ude00"], "run": "x"}], indent="\t")
    assert first_step(text).body.source.values == ["😀", "\\ud83d\\ude00"]


def test_an_undefined_name_may_have_a_default():
    assert (
        first_step("[{run: 'echo {{ item | default(1) }} {{ inputs.x | default(2) }}'}]").kind
        == "run"
    )


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
def test_a_plan_as_windows_saves_it(tmp_path, encoding):
    (tmp_path / "p.yml").write_bytes("- run: |\r\n    é\r\n    b\r\n".encode(encoding))
    assert first_step(read_plan("p.yml", tmp_path).text).body.details.command.parts == ("é\nb\n",)


@pytest.mark.parametrize(
    ("data", "said"),
    [
        ("\n- run: é".encode("cp1252"), "line 2 is not UTF-8"),
        (b"#" * (5 * 2**20 + 1), "limit of 5 MiB"),
    ],
    ids=["cp1252", "large"],
)
def test_a_file_that_cannot_be_read(tmp_path, data, said):
    (tmp_path / "p.yml").write_bytes(data)
    with pytest.raises(UsageError, match=said):
        read_plan("p.yml", tmp_path)


@pytest.mark.parametrize(
    ("text", "said"),
    [
        ("- run: a\x07", "1:9: YAML does not allow control"),
        ("a:\n  b: 1\n\xa0 c", "no-break spaces"),
        ("- if: ! (a\n  ", "`not`"),
        ("- run: [a, {{ b }} c]", "quotes"),
    ],
)
def test_what_yaml_chokes_on(text, said):
    with pytest.raises(UsageError, match=said):
        load(text)


def test_a_prompt_file_is_a_template_with_positions_of_its_own(tmp_path):
    plan = "{runners: {ai: {type: command, command: [cat]}}, steps: [{prompt: {file: p.md}}]}"
    (tmp_path / "p.md").write_bytes(b"Hello\r\n{{ run.id }}")
    assert first_step(plan, workspace=tmp_path).body.details.text.source == "Hello\n{{ run.id }}"
    for text, said in (("Hello\n{{ nope }}", r"p\.md:2:4"), (" ", "it is empty")):
        (tmp_path / "p.md").write_text(text)
        with pytest.raises(UsageError, match=said):
            load(plan, tmp_path)


KEYS = "id run http url prompt file steps parallel plan for_each matrix range if async depends_on action env timeout output_schema on_result runners type runner inputs with outputs defaults budget usd tolerate poll headers shell $ref properties"
SCALARS = st.sampled_from(
    [None, True, 0, 1, -1.5, "", "a", "join", "openai", "{{ a }}", "{{", "http://x", "#"]
)
NONSENSE = st.recursive(
    SCALARS,
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(st.sampled_from(KEYS.split()), inner, max_size=4)
    ),
    max_leaves=12,
)
STEP = st.dictionaries(st.sampled_from(KEYS.split()), NONSENSE, max_size=3)


@given(
    NONSENSE,
    STEP,
    STEP,
    st.sampled_from(["run", "http", "prompt", "steps", "plan", "action"]),
    NONSENSE,
)
def test_any_nonsense_is_a_plan_or_a_clear_refusal(whole, top, step, kind, body):
    for plan in (
        whole,
        {**top, "steps": [{"run": "x"}]},
        [{"id": "a", "run": "x"}, {**step, kind: body}],
    ):
        try:
            text = as_yaml(load(json.dumps(plan)).document)
        except UsageError as error:
            assert "plan.yml:" in str(error)  # noqa: PT017 - either outcome is right
        else:
            assert as_yaml(load(text).document) == text
