"""Hidden markers, by which a later run knows what has been said already.

A finding is known by its file and the text of its line, since its number and its wording both
change from push to push. Only the first line of a comment is read, and no model's text is there.
"""

import hashlib
import re
from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple

from ci_parallel.core.results import Finding

_FIRST_LINE = re.compile(r"<!-- ci-parallel ([0-9a-f. ]+) -->")
# Leaves out white space, and whatever depends on the encoding.
_INSIGNIFICANT = re.compile(r"[^!-~]")


class Marker(NamedTuple):
    line: str
    # These two tell apart findings on lines with the same text.
    line_before: str
    message: str
    rank: int

    def __str__(self) -> str:
        return ".".join(map(str, self))


def short_hash(*parts: str | None) -> str:
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:10]


def finding_marker(
    author: str, finding: Finding, line: str | None, line_before: str | None
) -> Marker:
    """`line` and `line_before` are the texts of those lines, or None if they cannot be read."""
    texts = [_INSIGNIFICANT.sub("", text or "") for text in (line, line_before)]
    place = f"line {finding.line}" if line is None else texts[0]
    return Marker(
        short_hash(author, finding.path, place),
        short_hash(texts[1]),
        short_hash(finding.message),
        finding.rank,
    )


def with_markers(words: Iterable[object], text: str) -> str:
    return f"<!-- ci-parallel {' '.join(map(str, words))} -->\n{text}"


def markers_in(body: str | None) -> list[str]:
    match = _FIRST_LINE.match(body or "")
    return match[1].split() if match else []


def positions_of_new(markers: Sequence[Marker], words: Iterable[str]) -> list[int]:
    """Returns the positions of the new markers. Each earlier one accounts for only one finding."""
    earlier: dict[str, list[Marker]] = {}
    for parts in (word.split(".") for word in words):
        if len(parts) == len(Marker._fields) and parts[3].isdecimal():
            earlier.setdefault(parts[0], []).append(
                Marker(parts[0], parts[1], parts[2], int(parts[3]))
            )
    tests: list[Callable[[Marker, Marker], bool]] = [
        lambda old, new: old.message == new.message and old.line_before == new.line_before,
        lambda old, new: old.message == new.message,
        # What is more severe than before may well be another finding.
        lambda old, new: old.line_before == new.line_before and old.rank >= new.rank,
        lambda old, new: old.rank >= new.rank,
    ]
    remaining = dict(enumerate(markers))
    for is_same in tests:
        for position, new in list(remaining.items()):
            candidates = earlier.get(new.line, [])
            if old := next((old for old in candidates if is_same(old, new)), None):
                candidates.remove(old)
                del remaining[position]
    return list(remaining)
