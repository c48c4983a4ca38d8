"""Works out what was pasted into a text, from the literal parts around each gap."""

from collections.abc import Iterator, Sequence
from itertools import islice

_MOST_PLACES = 8


def gaps_in(value: str, literals: Sequence[str]) -> list[list[str]] | None:
    """For each gap between the literals: all that it may have held. None if they do not fit.

    There is more than one reading where what was pasted holds the literal beside it.
    """
    if len(literals) == 1:
        return [] if value.strip() == literals[0].strip() else None
    # The value may have lost the white space at its ends, if a gap there was empty.
    for text in (value, f" {value}", f"{value} ", f" {value} ", f"\n{value}", f"{value}\n"):
        if gaps := _gaps_in(text, literals):
            return gaps
    stripped = [literal.strip() for literal in literals]
    return _gaps_in(value.strip(), stripped)


def _gaps_in(value: str, literals: Sequence[str]) -> list[list[str]] | None:
    earliest = _earliest_starts(value, literals)
    backwards = _earliest_starts(value[::-1], [literal[::-1] for literal in reversed(literals)])
    if earliest is None or backwards is None:
        return None
    places = [
        list(_places(value, literal, first, len(value) - last - len(literal)))
        for literal, first, last in zip(literals, earliest, reversed(backwards), strict=True)
    ]
    gaps = []
    for at, literal in enumerate(literals[:-1]):
        starts = [place + len(literal) for place in places[at]]
        readings = (value[start:end].strip() for start in starts for end in places[at + 1])
        gaps.append(list(dict.fromkeys(filter(None, readings))))
    return gaps


def _earliest_starts(value: str, literals: Sequence[str]) -> list[int] | None:
    """The first literal starts the value, and the last one ends it."""
    end, last = len(literals[0]), len(value) - len(literals[-1])
    if end > last or not (value.startswith(literals[0]) and value.endswith(literals[-1])):
        return None
    starts = [0]
    for literal in literals[1:-1]:
        starts.append(value.find(literal, end, last))
        if starts[-1] < 0:
            return None
        end = starts[-1] + len(literal)
    return [*starts, last]


def _places(value: str, literal: str, first: int, last: int) -> Iterator[int]:
    between = (at for at in range(first + 1, last) if literal and value.startswith(literal, at))
    yield from dict.fromkeys([first, *islice(between, _MOST_PLACES), last])
