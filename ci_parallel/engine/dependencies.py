"""Which steps of a list, and which items of a loop, have nothing left to wait for."""

import heapq
from collections import deque
from collections.abc import Callable, Iterable, Mapping, Sequence
from graphlib import CycleError, TopologicalSorter
from typing import Generic, Protocol, TypeVar

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.values import one_of

T = TypeVar("T")

# Each chain of `depends_on` that runs beside the others needs one total of its own.
_MOST_TOTALS_KEPT = 64


class Graph(Protocol):
    """By position: the members that each member waits for, and those that wait for it."""

    @property
    def waits(self) -> Sequence[Sequence[int]]: ...

    @property
    def dependents(self) -> Sequence[Sequence[int]]: ...


def positions_by_key(keys: Sequence[str]) -> dict[str, int]:
    """Raises StepError if two items have the same key."""
    positions: dict[str, int] = {}
    for position, key in enumerate(keys):
        if (first := positions.setdefault(key, position)) != position:
            message = f"items {first} and {position} are both '{key}'; give each its own `key`"
            raise StepError(Code.ITEMS_ERROR, message)
    return positions


class ItemGraph:
    """The order that `after` puts on the items of a loop."""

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

    def needed_by(self, positions: Iterable[int], also: Mapping[int, Sequence[int]]) -> set[int]:
        """The items that these wait for, directly or through others. `also` has further edges."""
        needed: set[int] = set()
        pending = list(positions)
        while pending:
            position = pending.pop()
            new = {*self.waits[position], *also.get(position, ())} - needed
            needed |= new
            pending += new
        return needed

    def longest_paths(self, durations: Sequence[int]) -> list[int]:
        """For each item: the least time from its start to the end of all that waits for it."""
        paths = list(durations)
        for position in reversed(self._in_order):
            paths[position] += max((paths[later] for later in self.dependents[position]), default=0)
        return paths


class ReadySet:
    """Tells which member of a group starts next, under `depends_on`, `after` or timings.

    It gives out each position exactly once: by `take`, `take_blocked` or `take_rest`.
    """

    def __init__(
        self, positions: Iterable[int], graph: Graph | None, weights: Sequence[int] | None = None
    ) -> None:
        """Of the members that are ready, the one with the greatest weight goes first."""
        self._weights = weights
        self._dependents = graph.dependents if graph else None
        # The members not yet given out, each with the number of members that it still waits for.
        self._waiting = {
            position: len(graph.waits[position]) if graph else 0 for position in positions
        }
        self._ready = sorted(
            self._entry(position) for position, count in self._waiting.items() if not count
        )
        self._blocked: deque[tuple[int, int]] = deque()

    def take(self) -> int | None:
        if not self._ready:
            return None
        position = heapq.heappop(self._ready)[1]
        del self._waiting[position]
        return position

    def take_blocked(self) -> tuple[int, int] | None:
        """Gives a member that will never run, and the failed member that blocks it."""
        return self._blocked.popleft() if self._blocked else None

    def take_rest(self) -> list[int]:
        rest, self._waiting, self._ready = list(self._waiting), {}, []
        return rest

    def release(self, position: int) -> list[int]:
        """Stops waiting for this member. Returns the members that become ready."""
        freed = []
        for later in self._dependents[position] if self._dependents else ():
            if later in self._waiting:
                self._waiting[later] -= 1
                if not self._waiting[later]:
                    heapq.heappush(self._ready, self._entry(later))
                    freed.append(later)
        return freed

    def failed(self, position: int) -> None:
        """Blocks every member that waits for this one, directly or through others."""
        pending = [position]
        while pending and self._dependents:
            for later in self._dependents[pending.pop()]:
                if self._waiting.pop(later, None) is not None:
                    self._blocked.append((later, position))
                    pending.append(later)

    def _entry(self, position: int) -> tuple[int, int]:
        return -self._weights[position] if self._weights else 0, position


class UpstreamTotals(Generic[T]):
    """Adds up what a set of steps passes on, in plan order. A set is a bit mask, as in `Order`.

    The next step of a sequence adds one member to the latest total, so recent totals are kept.
    Without that, a long list would take quadratic time.
    """

    def __init__(self, empty: T, plus: Callable[[T, int], T]) -> None:
        """`plus` gives a total with the step at a position added to it."""
        self._empty = empty
        self._plus = plus
        self._totals: dict[int, T] = {}

    def of(self, members: int) -> T:
        """Returns the total of the set, starting from its longest prefix whose total is kept."""
        rest = []
        while members and members not in self._totals:
            rest.append(members.bit_length() - 1)
            members ^= 1 << rest[-1]
        total = self._totals.pop(members, self._empty)
        self._totals[members] = total
        for position in reversed(rest):
            members |= 1 << position
            self._totals[members] = total = self._plus(total, position)
            if len(self._totals) > _MOST_TOTALS_KEPT:
                del self._totals[next(iter(self._totals))]
        return total

    def clear(self) -> None:
        self._totals.clear()
