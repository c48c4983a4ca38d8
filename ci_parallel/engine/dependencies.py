"""Which steps of a list, and which items of a loop, have nothing left to wait for."""

import heapq
from collections import deque
from collections.abc import Iterable, Sequence
from graphlib import CycleError, TopologicalSorter

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.values import one_of

# Which members of a group have nothing left to wait for.


class Dependencies:
    """Which steps of a list still wait for others. They are known by position."""

    def __init__(self, waits: Sequence[Sequence[int]], dependents: Sequence[Sequence[int]]) -> None:
        """For each member: those that it waits for, and those that wait for it."""
        self._dependents = dependents
        self._waits_left = [len(one) for one in waits]
        self._ready = [position for position, one in enumerate(waits) if not one]

    def mark_ended(self, position: int) -> None:
        for dependent in self._dependents[position]:
            self._waits_left[dependent] -= 1
            if not self._waits_left[dependent]:
                heapq.heappush(self._ready, dependent)

    def pop_ready(self) -> int | None:
        """The lowest position that is ready. Each is given out once."""
        return heapq.heappop(self._ready) if self._ready else None


# `key` and `after`: which items of a loop wait for which.


def positions_by_key(keys: Sequence[str]) -> dict[str, int]:
    """Raises StepError."""
    positions: dict[str, int] = {}
    for position, key in enumerate(keys):
        if (first := positions.setdefault(key, position)) != position:
            message = f"items {first} and {position} are both '{key}'; give each its own `key`"
            raise StepError(Code.ITEMS_ERROR, message)
    return positions


class ItemGraph:
    def __init__(self, keys: Sequence[str], after: Sequence[Sequence[str]]) -> None:
        """Raises StepError for a repeated key, an unknown one, or a cycle."""
        positions = positions_by_key(keys)
        self.keys = keys
        self.waits: list[list[int]] = []
        self.dependents: list[list[int]] = [[] for _ in keys]
        for position, names in enumerate(after):
            for name in names:
                if name not in positions:
                    message = f"'{keys[position]}' is after '{name}', which is no item's key"
                    raise StepError(Code.ITEMS_ERROR, f"{message}; {one_of(name, keys, 'keys')}")
            self.waits.append(sorted({positions[name] for name in names}))
            for earlier in self.waits[-1]:
                self.dependents[earlier].append(position)
        try:
            self._in_order = list(TopologicalSorter(dict(enumerate(self.waits))).static_order())
        except CycleError as error:
            cycle = " → ".join(keys[position] for position in reversed(error.args[1]))
            raise StepError(Code.ITEMS_ERROR, f"`after` has a cycle: {cycle}") from None

    def longest_paths(self, durations: Sequence[int]) -> list[int]:
        """For each item: the least time from its start to the end of all that waits for it."""
        paths = list(durations)
        for position in reversed(self._in_order):
            paths[position] += max((paths[at] for at in self.dependents[position]), default=0)
        return paths


# Which item of a loop starts next, if that is not simply the next in the list.


class ItemOrder:
    """Gives out each position exactly once: by `take`, `take_blocked` or `take_rest`."""

    def __init__(
        self, positions: Iterable[int], weights: Sequence[int] | None, graph: ItemGraph | None
    ) -> None:
        """Of the items that are ready, the one with the greatest weight goes first."""
        self._weights = weights
        self._dependents = graph.dependents if graph else None
        # Those not yet given out, each with the number of items that it still waits for.
        self._waiting = {at: len(graph.waits[at]) if graph else 0 for at in positions}
        self._ready = sorted(self._entry(at) for at, count in self._waiting.items() if not count)
        self._blocked: deque[tuple[int, int]] = deque()

    def take(self) -> int | None:
        if not self._ready:
            return None
        position = heapq.heappop(self._ready)[1]
        del self._waiting[position]
        return position

    def take_blocked(self) -> tuple[int, int] | None:
        """An item that will never run, and the failed item that it is behind."""
        return self._blocked.popleft() if self._blocked else None

    def take_rest(self) -> list[int]:
        rest, self._waiting, self._ready = list(self._waiting), {}, []
        return rest

    def passed(self, position: int) -> list[int]:
        """Returns the items that are ready because of it."""
        freed = []
        for later in self._dependents[position] if self._dependents else ():
            if later in self._waiting:
                self._waiting[later] -= 1
                if not self._waiting[later]:
                    heapq.heappush(self._ready, self._entry(later))
                    freed.append(later)
        return freed

    def failed(self, position: int) -> None:
        pending = [position]
        while pending and self._dependents:
            for later in self._dependents[pending.pop()]:
                if self._waiting.pop(later, None) is not None:
                    self._blocked.append((later, position))
                    pending.append(later)

    def _entry(self, position: int) -> tuple[int, int]:
        return -self._weights[position] if self._weights else 0, position
