from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.system.process.command_files import format_pairs, parse_pairs


@given(st.dictionaries(st.from_regex(r"[\w-]+", fullmatch=True), st.text("a=<\n\r EOF")))
def test_no_value_can_forge_another_output(pairs):
    assert parse_pairs(format_pairs(pairs)) == pairs


@given(st.text("a=<\nE"))
def test_any_output_file_is_read_or_refused_with_a_line(text):
    try:
        pairs = parse_pairs(text)
    except ValueError as error:
        assert "line " in str(error)  # noqa: PT017 - either outcome is right
    else:
        assert all(pairs)
