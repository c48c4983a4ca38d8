from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.core.text import LineSplitter
from tests.support.chunks import CUTS, cut


@given(st.lists(st.sampled_from([b"", b"a", b"b\r", b"\xc3\xa9"])), st.sampled_from(b"\n\0"), CUTS)
def test_the_lines_do_not_depend_on_where_the_stream_is_cut(lines, byte, points):
    separator = bytes([byte])
    splitter = LineSplitter(separator)
    chunks = cut(separator.join([*lines, b"last"]), points)
    assert [line for chunk in chunks for line in splitter.feed(chunk)] == lines
    assert splitter.unfinished_size == len(b"last")
    assert splitter.feed(b"", final=True) == [b"last"]


def test_a_stream_that_ends_with_a_separator_has_no_further_line():
    assert LineSplitter().feed(b"a\n\n", final=True) == [b"a", b""]


def test_a_line_that_is_too_long_is_passed_on_in_pieces():
    splitter = LineSplitter(longest=3)
    pieces = [splitter.feed_joined(chunk) for chunk in (b"a\nbcd", b"e", b"f\n")]
    assert pieces == [b"a\n", b"bcde\n", b"f\n"]
