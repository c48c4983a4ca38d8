import re
import warnings

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st

from ci_parallel import UsageError
from ci_parallel.core.bounds import TimeLimit
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.patterns import RegularExpression
from tests.support.virtual import load, simulate

SLOW, STUBBORN = "^(a|aa)+$", "a" * 80 + "b"
PIECES = r"a e 1 , . * + ? | ( ) (?: (?i) [ ] ^ $ { } {e} {d} {2} {,2} {1,} \{ \\ \d \w \1 - < ="


@pytest.mark.parametrize(
    ("pattern", "matching", "other"),
    [
        (r"^\p{L}+$", "Zoë", "Zo3"),
        (r"^(?<x>.)\k<x>$", "aa", "ab"),
        (r"\u{1F600}", "😀", "u"),
        (r"a\cJ", "a\n", "acJ"),
        (r"^[[:alpha:]]$", "a", "1"),
        (r"^\w+$", "e\u0301", "e."),
        (r"\N{DIGIT ONE}", "1", "N"),
        (r"/users/{e}", "/users/{e}", "/users/"),
        (r"^(\w+\s?)+$", "no full stop", "An ordinary sentence of some length that ends in one."),
    ],
)
def test_syntax(pattern, matching, other):
    assert list(filter(RegularExpression(pattern).search, [matching, other])) == [matching]


@given(
    st.lists(st.sampled_from(PIECES.split()), max_size=6).map("".join),
    st.text("aeE1{}d,", max_size=5),
)
def test_a_pattern_means_what_it_means_to_python(pattern, text):
    with warnings.catch_warnings(action="ignore"):
        try:
            expected = re.search(pattern, text)
        except re.error:
            assume(False)
    assert RegularExpression(pattern).search(text) == bool(expected)


@pytest.mark.parametrize(
    "pattern", ["(", "a{1000000000}", "((a{999}){999}){999}", "(?V1)a", "(" * 5000]
)
def test_an_unusable_pattern_is_rejected_with_the_plan(pattern):
    with pytest.raises(UsageError, match="not a valid regular expression"):
        load(f"[{{run: x, on_result: [{{matches: '{pattern}', action: continue}}]}}]")


def test_a_slow_pattern_fails_only_the_items_that_it_is_slow_on():
    run = simulate(
        f"""
        - id: a
          for_each: {[STUBBORN] * 200 + ["aa"]}
          failure_mode: continue_on_error
          run: 1 say {{{{ item }}}}
          on_result: [{{matches: "{SLOW}", action: continue}}]
        """
    )
    assert run.failures == [(f"a[{at}]", Code.TIMEOUT, False) for at in range(200)]


def test_the_error_names_the_pattern():
    with pytest.raises(StepError, match=re.escape(f"'{SLOW}' took too long on 81 characters")):
        RegularExpression(SLOW).search(STUBBORN)


def test_a_limit_drops_each_time_that_it_is_exceeded():
    limit, seen = TimeLimit(), []
    for _ in range(5):
        seen.append(limit.seconds)
        limit.lower()
    assert seen == pytest.approx([1, 0.1, 0.01, 0.002, 0.002])


@pytest.mark.parametrize(("said", "status"), [("x(a.y", "failed"), ("x(aby", "completed")])
def test_contains_is_plain_text(said, status):
    rule = "{contains: '(a.', action: abort_pipeline}"
    assert simulate(f"[{{run: '1 say {said}', on_result: [{rule}]}}]").status == status


def test_a_plan_without_a_pattern_or_a_schema_does_not_import_the_regex_package(project):
    plan = "[{run: echo 1, on_result: [{contains: a, action: continue}]}]"
    ran = project.run(plan, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert re.findall(r"\| +(msgspec|regex)$", ran.stderr, re.MULTILINE) == ["msgspec"]
