import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.core.errors import StepError
from ci_parallel.core.schemas.output import OutputSchema, parse_output
from ci_parallel.core.units import (
    DURATION_PATTERN,
    format_duration,
    format_moment,
    parse_duration,
    parse_moment,
)
from ci_parallel.core.values import as_typed, to_text


@pytest.mark.parametrize(
    ("text", "seconds"),
    [(2.5, 2.5), ("90", 90), ("500ms", 0.5), ("1.5m", 90), ("1h30m", 5400), ("1m 30s", 90)],
)
def test_durations(text, seconds):
    assert parse_duration(text) == seconds


@given(st.text("0123456789.hms -e", max_size=8))
def test_whatever_passes_for_a_duration_is_a_positive_one(text):
    assert not re.search(DURATION_PATTERN, text) or parse_duration(text) > 0


@given(st.floats(0.001, 10**6))
def test_a_duration_that_we_print_reads_back_about_the_same(seconds):
    assert parse_duration(format_duration(seconds)) == pytest.approx(seconds, rel=0.05, abs=0.001)


def test_moments():
    assert format_moment(1767323045.0689) == "2026-01-02T03:04:05.069Z"
    assert parse_moment("2026-01-02T03:04:05.069Z") == 1767323045.069


@given(
    st.one_of(
        st.text("0123456789.-+e", max_size=6), st.sampled_from(["true", "null", "True", "NO"])
    )
)
def test_a_typed_value_always_prints_as_it_was_typed(text):
    assert to_text(as_typed(text)) == text


@pytest.mark.parametrize(
    "response",
    ["7", '"a"', "[NaN]", "[1e999]", "{broken", "[" * 200 + "]" * 200, "[" * 10**5],
    ids=lambda text: text[:9],
)
def test_only_sound_objects_and_arrays_become_output(response):
    assert parse_output(response, None) is None


def test_a_wide_array_is_not_a_deep_one():
    assert parse_output(to_text([[1]] * 200), None) == [[1]] * 200


def test_a_mismatch_says_where_and_a_looping_schema_does_not_crash():
    schema = OutputSchema({"$defs": {"n": {"type": "integer"}}, "items": {"$ref": "#/$defs/n"}})
    with pytest.raises(StepError, match=r"at \$\[1\], 'x' is not of type 'integer'"):
        parse_output('[1, "x"]', schema)
    with pytest.raises(StepError, match="loops"):
        parse_output("1", OutputSchema({"$ref": "#"}))
