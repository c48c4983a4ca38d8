"""Who waits for whom in one list of steps. Sets of members are bit masks over positions."""

from collections.abc import Iterator, Sequence

from msgspec import Struct


class Link(Struct, frozen=True):
    """What the order needs to know about one member."""

    depends_on: tuple[int, ...] = ()
    is_async: bool = False
    is_join: bool = False


class Order(Struct, frozen=True):
    sequential: bool
    links: tuple[Link, ...]
    waits: tuple[tuple[int, ...], ...]
    dependents: tuple[tuple[int, ...], ...]
    # All that a member waits for, directly or through others.
    upstream: tuple[int, ...]
    # The nearest earlier step that is not async.
    anchors: tuple[int | None, ...]
    # For an async step, the first join that names it.
    joins: dict[int, int]


def order_of(links: Sequence[Link], *, sequential: bool) -> Order:
    """Each link may name only earlier positions."""
    waits: list[tuple[int, ...]] = []
    dependents: list[list[int]] = [[] for _ in links]
    upstream: list[int] = []
    anchors: list[int | None] = []
    joins: dict[int, int] = {}
    anchor = None
    for position, link in enumerate(links):
        direct = {*link.depends_on} if anchor is None else {anchor, *link.depends_on}
        mask = 0
        for earlier in direct:
            dependents[earlier].append(position)
            mask |= upstream[earlier] | 1 << earlier
        waits.append(tuple(sorted(direct)))
        upstream.append(mask)
        anchors.append(anchor)
        if link.is_join:
            for earlier in link.depends_on:
                if links[earlier].is_async:
                    joins.setdefault(earlier, position)
        if sequential and not link.is_async:
            anchor = position
    return Order(
        sequential,
        tuple(links),
        tuple(waits),
        tuple(map(tuple, dependents)),
        tuple(upstream),
        tuple(anchors),
        joins,
    )


def positions(mask: int) -> Iterator[int]:
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest
