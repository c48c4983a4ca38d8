"""`batch: auto`: a loop that divides its items, or its shard's share of them, among its slots."""

import math
import os
from collections.abc import Sequence
from pathlib import Path

from ci_parallel.core.events import StepsPlanned
from ci_parallel.core.results import Item
from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_utf8
from ci_parallel.core.values import Json, to_text
from ci_parallel.engine.extensions import NodeType
from ci_parallel.engine.loops import LoopGroup
from ci_parallel.features.shards.timings import pack
from ci_parallel.plan.steps import JobSpec, Loop, Step

# Linux allows 128 KiB for one argument, and tools such as npm join all their arguments into one.
_LONGEST_COMMAND_LINE = 100_000
# An argument also takes a separator, and perhaps quotes.
_BYTES_AROUND_ARGUMENT = 3


def batching_node_type(step: Step) -> NodeType | None:
    return BatchingLoop if isinstance(step.body, Loop) and step.body.batch == "auto" else None


class BatchingLoop(LoopGroup):
    """A loop whose members are batches of about equal duration.

    Of N shards, the Ith gives its batches every Nth position, starting with the Ith. So no two
    batches have one position, however many each shard makes.
    """

    def choose_items(self) -> Sequence[int]:
        if self._recorded:
            return super().choose_items()
        items = self._all_items = self._items
        division, timings = self.extensions.division, self.extensions.timings
        durations = None
        if timings and timings.has_loop(self.key):
            durations = timings.of(self.key, [Item(*entry) for entry in enumerate(items)])
        # File sizes do not decide the shares, since a generated file may differ between machines.
        if durations:
            share = division.balanced_share_of(self._loop, durations)
        else:
            share = division.share_of(self._loop, len(items))
        values = [items[position] for position in share]
        if durations:
            weights = [durations[position] for position in share]
        else:
            weights = _file_sizes(values, self.scope.files.root)

        batches = _divide(values, weights, self._slots())
        self._batches = [[share[index] for index in batch] for batch in batches]
        self._weights = [[weights[index] for index in batch] for batch in batches]
        own_index, self._machines = division.place_of(self._loop)
        members: list[Json] = [[] for _ in range(len(batches) * self._machines)]
        members[own_index :: self._machines] = [
            [values[index] for index in batch] for batch in batches
        ]
        self._items = members
        return super().choose_items()

    def item_at(self, position: int) -> Item:
        item = super().item_at(position)
        if self._recorded:
            return item
        return replace(item, weights=self._weights[position // self._machines])

    def announce(self, planned: StepsPlanned) -> None:
        if not self._recorded:
            planned = self.with_all_items(planned, self._all_items)
        if planned.all_items:
            planned = replace(planned, batches=self._batches)
        self.context.emit(planned)

    def _slots(self) -> int:
        """How many batches can run at once under the narrowest limit."""
        limits = [
            self.scheduler.jobs.slots,
            self.step.max_parallel,
            *(limiter.limit.max_parallel for limiter in self.limiters),
        ]
        if isinstance(job := self._loop.each.body, JobSpec):
            if job.runner:
                limits.append(job.runner.settings.get("max_parallel"))
            if job.lock and not job.lock.expressions:
                limits.append(1)
        return min(limit for limit in limits if isinstance(limit, int))


def _divide(values: Sequence[Json], weights: Sequence[int], slots: int) -> list[list[int]]:
    """Returns the indexes of each batch's values, in input order.

    There are several batches for each slot if one would make too long a command line.
    """
    lengths = [len(to_utf8(to_text(value))) + _BYTES_AROUND_ARGUMENT for value in values]
    waves = math.ceil(sum(lengths) / (slots * _LONGEST_COMMAND_LINE))
    batches: list[list[int]] = []
    for packed in pack(weights, slots * waves):
        # Many quick items may have been packed against a few slow ones.
        room = -1
        for index in packed:
            if lengths[index] > room:
                batches.append([])
                room = _LONGEST_COMMAND_LINE
            batches[-1].append(index)
            room -= lengths[index]
    return sorted(batches)


def _file_sizes(values: Sequence[Json], root: Path) -> list[int]:
    """Gives the median size for a value that names no file, and 1 for all if none does."""
    paths = (os.path.join(root, value) if isinstance(value, str) else "" for value in values)
    sizes = [max(1, os.path.getsize(path)) if os.path.isfile(path) else 0 for path in paths]
    known = sorted(filter(None, sizes)) or [1]
    return [size or known[len(known) // 2] for size in sizes]
