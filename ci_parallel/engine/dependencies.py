"""Which members of a group have nothing left to wait for."""

import heapq
from collections.abc import Sequence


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
