"""Whole lines from a job's two streams, for showing them while it runs."""

from collections.abc import Callable

# A longer line is passed on in pieces, so that memory does not grow with it.
_LONGEST_LINE = 64 * 1024


class LineBuffer:
    """Holds each stream's unfinished line apart, so that the two never mix."""

    def __init__(self, on_lines: Callable[[bytes], None]) -> None:
        self._on_lines = on_lines
        self._unfinished = [b"", b""]

    def feed(self, stdout: bytes, stderr: bytes, *, final: bool) -> None:
        for stream, chunk in enumerate((stdout, stderr)):
            lines, line_break, rest = (self._unfinished[stream] + chunk).rpartition(b"\n")
            lines += line_break
            if rest and (final or len(rest) > _LONGEST_LINE):
                lines, rest = lines + rest + b"\n", b""
            self._unfinished[stream] = rest
            if lines:
                self._on_lines(lines)
