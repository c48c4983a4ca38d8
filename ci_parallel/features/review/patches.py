"""Reads a file's unified diff, and packs it into the texts of items, with each line's number."""

import re
from collections.abc import Iterator

from msgspec import Struct

from ci_parallel.core.structs import replace

_HUNK_HEADER = re.compile(r"@@ -\d+(?:,\d+)? \+(\d+)")
# An unchanged line only shows where a change is, so a very long one can be cut.
_LONGEST_CONTEXT = 500
_CONTINUED = "@@ (continued)\n"
_NO_LINE_BREAK = " (no line break at the end of the file)"


class Line(Struct, frozen=True):
    # `+`, `-` or a space.
    sign: str
    text: str
    # The line's number in the new file, or None if the line was removed.
    number: int | None
    has_line_break: bool = True


class Hunk(Struct, frozen=True):
    header: str
    lines: list[Line]


def parse_hunks(diff: str) -> list[Hunk]:
    hunks: list[Hunk] = []
    number = 0
    # `splitlines` would also split at characters that git does not count as line breaks.
    for row in diff.removesuffix("\n").split("\n"):
        if header := _HUNK_HEADER.match(row):
            hunks.append(Hunk(row, []))
            number = int(header[1])
        elif hunks and row.startswith("\\"):
            hunks[-1].lines[-1] = replace(hunks[-1].lines[-1], has_line_break=False)
        elif hunks and row.startswith("-"):
            hunks[-1].lines.append(Line("-", row[1:], None))
        elif hunks:
            hunks[-1].lines.append(Line(row[:1] or " ", row[1:], number))
            number += 1
    return hunks


def packed(title: str, hunks: list[Hunk], most: int) -> list[str]:
    """Packs the hunks into texts of up to `most` characters, splitting only those too long."""
    title = title[-most // 2 :]
    room = most - len(title) - 1
    patches: list[str] = []
    for piece in (piece for hunk in hunks for piece in _pieces_of(hunk, room)):
        if patches and len(patches[-1]) + len(piece) <= most:
            patches[-1] += piece
        else:
            patches.append(f"{title}\n{piece}")
    return patches


def with_old_numbers(hunk: Hunk) -> Hunk:
    """A deleted file has no new lines for a finding to name."""
    lines = [replace(line, number=number) for number, line in enumerate(hunk.lines, 1)]
    return Hunk(hunk.header, lines)


def numbered(text: str) -> str:
    """Lays a whole file out as a patch does its unchanged lines."""
    lines = text.removesuffix("\n").split("\n") if text else ()
    return "".join(_row_of(Line(" ", line, number)) for number, line in enumerate(lines, 1))


def _pieces_of(hunk: Hunk, room: int) -> Iterator[str]:
    rows = [f"{hunk.header[:200]}\n"]
    size, has_change = len(rows[0]), False
    for line in (part for whole in _with_marks(hunk.lines) for part in _fitting(whole, room)):
        row = _row_of(line)
        if size + len(row) > room:
            if has_change:
                yield "".join(rows)
            rows, size, has_change = [_CONTINUED], len(_CONTINUED), False
        rows.append(row)
        size, has_change = size + len(row), has_change or line.sign != " "
    if has_change:
        yield "".join(rows)


def _with_marks(lines: list[Line]) -> list[Line]:
    """Marks a last line that has only gained or lost its line break, and would look unchanged."""
    old, new = (
        next((line for line in reversed(lines) if line.sign != other), None) for other in "+-"
    )
    if not (old and new and old.text == new.text and old.has_line_break != new.has_line_break):
        return lines
    return [
        line if line.has_line_break else replace(line, text=line.text + _NO_LINE_BREAK)
        for line in lines
    ]


def _fitting(line: Line, room: int) -> Iterator[Line]:
    """Yields the line, or several with its number if it has changed and is too long for an item."""
    longest = min(_LONGEST_CONTEXT, room // 2)
    if line.sign == " " and len(line.text) > longest:
        yield replace(line, text=f"{line.text[:longest]}…")
    elif len(_CONTINUED) + len(_row_of(line)) <= room:
        yield line
    else:
        size = room - len(_CONTINUED) - len(_row_of(replace(line, text="……")))
        for start in range(0, len(line.text), size):
            before, after = "…" * bool(start), "…" * (start + size < len(line.text))
            yield replace(line, text=f"{before}{line.text[start : start + size]}{after}")


def _row_of(line: Line) -> str:
    return f"{line.number or '':>5} {line.sign}{line.text}\n"
