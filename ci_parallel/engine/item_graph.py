"""`key` and `after`: which items of a loop wait for which."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.values import one_of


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
