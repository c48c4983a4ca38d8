"""One file's diff as text in which each line has its number in the new file."""

from collections.abc import Iterator
from typing import NamedTuple

from ci_parallel.core.hunks import Hunk, Line
from ci_parallel.core.structs import replace

# An unchanged line only shows where a change is, so a very long one can be cut.
_LONGEST_CONTEXT = 500
_CONTINUED = "@@ (continued)\n"


class Patches(NamedTuple):
    texts: list[str]
    # A changed line did not fit into an item, even alone, so only its start is there.
    has_cut_line: bool


def patches_of(title: str, hunks: list[Hunk], most: int) -> Patches:
    """Each has up to `most` characters. A hunk is split only if it does not fit into one."""
    title = title[-most // 2 :]
    room = most - len(title) - 1
    patches: list[str] = []
    for piece in (piece for hunk in hunks for piece in _pieces_of(hunk, room)):
        if patches and len(patches[-1]) + len(piece) <= most:
            patches[-1] += piece
        else:
            patches.append(f"{title}\n{piece}")
    changed = (line for hunk in hunks for line in hunk.lines if line.sign != " ")
    return Patches(patches, not all(_fits(_row_of(line), room) for line in changed))


def _pieces_of(hunk: Hunk, room: int) -> Iterator[str]:
    rows = [f"{hunk.header[:200]}\n"]
    size, has_change = len(rows[0]), False
    longest = min(_LONGEST_CONTEXT, room // 2)
    for line in hunk.lines:
        row = _row_of(line)
        if len(line.text) > longest and (line.sign == " " or not _fits(row, room)):
            row = _row_of(replace(line, text=f"{line.text[:longest]}…"))
        if size + len(row) > room:
            if has_change:
                yield "".join(rows)
            rows, size, has_change = [_CONTINUED], len(_CONTINUED), False
        rows.append(row)
        size, has_change = size + len(row), has_change or line.sign != " "
    if has_change:
        yield "".join(rows)


def _fits(row: str, room: int) -> bool:
    return len(_CONTINUED) + len(row) <= room


def _row_of(line: Line) -> str:
    return f"{line.number or '':>5} {line.sign}{line.text}\n"
