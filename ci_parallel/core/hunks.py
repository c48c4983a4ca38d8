"""Reads the hunks of one file's unified diff."""

import re

from msgspec import Struct

_HEADER = re.compile(r"@@ -\d+(?:,\d+)? \+(\d+)")


class Line(Struct, frozen=True):
    # `+`, `-` or a space.
    sign: str
    text: str
    # In the new file. None for a line that was removed.
    number: int | None


class Hunk(Struct, frozen=True):
    header: str
    lines: list[Line]


def parse_hunks(diff: str) -> list[Hunk]:
    hunks: list[Hunk] = []
    number = 0
    # Not `splitlines`: git counts no other character as a line break.
    for row in diff.removesuffix("\n").split("\n"):
        if header := _HEADER.match(row):
            hunks.append(Hunk(row, []))
            number = int(header[1])
        elif hunks and row.startswith("-"):
            hunks[-1].lines.append(Line("-", row[1:], None))
        elif hunks and not row.startswith("\\"):
            hunks[-1].lines.append(Line(row[:1] or " ", row[1:], number))
            number += 1
    return hunks
