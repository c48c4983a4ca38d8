"""Undoes the line breaks that `base64` and its kin put into their output."""

import re
from bisect import bisect_left, bisect_right

# The usual widths are 76, 64 and 60.
SHORTEST_WRAPPED_LINE = 60
_LINE = rb"[\w+/-]{%d}" % SHORTEST_WRAPPED_LINE
# The break comes first in these patterns, so that the search skips from one to the next.
_BREAK = re.compile(rb"\n(?:(?<=%b\n)|(?<=%b\r\n))" % (_LINE, _LINE))
BREAK_IN_JSON = re.compile(rb"\\[rn](?<=%b..)" % _LINE)


class Unwrapped:
    """Data without the breaks after long base64 lines, and the way back to its positions."""

    def __init__(self, original: bytes, before: bytes = b"") -> None:
        """`before`: what came just before it in a stream."""
        # The positions of the removed bytes: in the original, and in `data`.
        self._removed: list[int] = []
        if b"\n" in original:
            for found in _BREAK.finditer(before + original, len(before)):
                at = found.start() - len(before)
                self._removed += [at - 1, at] if at and original[at - 1] == ord("\r") else [at]
        self._gaps = [at - number for number, at in enumerate(self._removed)]
        starts, ends = [0, *(at + 1 for at in self._removed)], [*self._removed, len(original)]
        self.data = b"".join(original[start:end] for start, end in zip(starts, ends, strict=True))

    @property
    def has_breaks(self) -> bool:
        return bool(self._removed)

    def original_start(self, start: int) -> int:
        return start + bisect_right(self._gaps, start)

    def original_end(self, end: int) -> int:
        return end + bisect_left(self._gaps, end)
