"""Which item of a loop starts next, if that is not simply the next in the list."""

import heapq
from collections import deque
from collections.abc import Iterable, Sequence

from ci_parallel.engine.item_graph import ItemGraph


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
