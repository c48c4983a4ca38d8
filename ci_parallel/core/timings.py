"""How long the items of an earlier run took, and how to divide items by that."""

import heapq
from collections.abc import Sequence

from msgspec import Struct

from ci_parallel.core.keys import without_indexes
from ci_parallel.core.results import Item
from ci_parallel.core.values import to_text


class _OfOneLoop(Struct, frozen=True):
    by_key: dict[str, int]
    by_value: dict[str, int]


class Timings:
    """In whole milliseconds, so that every machine does the same sums."""

    def __init__(self) -> None:
        self._loops: dict[str, _OfOneLoop] = {}

    def __bool__(self) -> bool:
        return bool(self._loops)

    def add(self, loop: str, item: Item, milliseconds: int) -> None:
        """Of several times for one item, the longest counts, whatever their order."""
        known = self._loops.setdefault(without_indexes(loop), _OfOneLoop({}, {}))
        for table, name in ((known.by_key, item.key), (known.by_value, to_text(item.value))):
            if name is not None:
                table[name] = max(table.get(name, 1), milliseconds)

    def has_loop(self, loop: str) -> bool:
        return without_indexes(loop) in self._loops

    def of(self, loop: str, items: Sequence[Item]) -> list[int] | None:
        """An unknown item gets the median of the known ones. None if none is known."""
        known = self._loops.get(without_indexes(loop), _OfOneLoop({}, {}))
        found = [
            (item.key is not None and known.by_key.get(item.key))
            or known.by_value.get(to_text(item.value))
            for item in items
        ]
        if not any(found):
            return None
        known_times = sorted(filter(None, found))
        usual = known_times[len(known_times) // 2]
        return [one or usual for one in found]


def pack(durations: Sequence[int], shards: int) -> list[list[int]]:
    """The positions for each shard that gets any: longest first, each to the least loaded."""
    loads = [(0, number) for number in range(min(shards, len(durations)))]
    shares: list[list[int]] = [[] for _ in loads]
    for position in sorted(range(len(durations)), key=lambda at: -durations[at]):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + durations[position], number))
        shares[number].append(position)
    return [sorted(share) for share in shares]
