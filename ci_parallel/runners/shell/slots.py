"""`$CI_PARALLEL_SLOT`: a small number that no two running commands share."""

import heapq


class SlotNumbers:
    def __init__(self) -> None:
        self._free: list[int] = []
        self._made = 0

    def take(self) -> int:
        """The lowest that is free, so none reaches the run's limit."""
        if self._free:
            return heapq.heappop(self._free)
        self._made += 1
        return self._made - 1

    def give_back(self, number: int) -> None:
        heapq.heappush(self._free, number)
