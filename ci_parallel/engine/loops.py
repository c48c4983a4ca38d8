"""`for_each`: one member for each item, made only when its turn comes."""

import hashlib
from collections.abc import Sequence

from ci_parallel.core.bounds import MAX_ITEMS
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import StepsPlanned
from ci_parallel.core.plan import Loop, Work
from ci_parallel.core.results import Item, Stop
from ci_parallel.core.templates import render
from ci_parallel.core.values import Json, to_text
from ci_parallel.engine.group import Group
from ci_parallel.engine.lineup import Lineup
from ci_parallel.engine.lists import CONDITION_IS_FALSE
from ci_parallel.engine.node import Node
from ci_parallel.engine.tally import Tally


class LoopGroup(Group):
    def open(self) -> int:
        assert isinstance(self.step.body, Loop)
        self._loop = loop = self.step.body
        recording = self.run.recording if loop.sharded else None
        recorded = recording.items(self.key) if recording else None
        self._replays = recorded is not None
        self._items = items = self._expand() if recorded is None else recorded

        mine, all_items = range(len(items)), None
        if loop.sharded and self.run.shard:
            mine = mine[self.run.shard.number - 1 :: self.run.shard.total]
            digest = hashlib.sha256(to_text(list(items)).encode(errors="replace")).hexdigest()
            all_items = (len(items), digest)
        self._remaining = iter(mine)
        self.lineup = Lineup(self.step.max_parallel, refill=self._add_next_item)
        self.tally = Tally(self.step, len(items))
        keys = [f"{self.key}[{position}]" for position in mine]
        jobs = len(keys) if isinstance(loop.each.body, Work) else 0
        self.run.emit(StepsPlanned(self.run.now(), self.key, self.kind, keys, jobs, all_items))
        return len(mine)

    def concurrent_group(self, position: int) -> str:
        return self.key

    def halt_members(self, stop: Stop, *, from_within: bool) -> None:
        super().halt_members(stop, from_within=from_within)
        if not self._replays:
            for position in self._remaining:
                self._make_item(position).stop(stop)

    def _expand(self) -> Sequence[Json]:
        source, size = self._loop.source, self._loop.batch
        items = self.run.sources(source.kind, render(source.argument, self.scope.names))
        if len(items) > self.run.items_left:
            message = f"{len(items):,} more items would pass the limit of {MAX_ITEMS:,} in one run"
            raise StepError(Code.TOO_LARGE, message)
        self.run.items_left -= len(items)
        if size:
            return [list(items[start : start + size]) for start in range(0, len(items), size)]
        return items

    def _add_next_item(self) -> None:
        condition = self._loop.each.condition
        for position in self._remaining:
            node = self._make_item(position)
            if self._replays and self.run.recording:
                self.run.recording.replay(node)
                continue
            try:
                if not condition or condition.expression.evaluate(node.scope.names):
                    self.lineup.add(node)
                    return
                node.skip(CONDITION_IS_FALSE)
            except StepError as error:
                node.fail_to_start(error.failure)

    def _make_item(self, position: int) -> Node:
        value, outer = self._items[position], self.scope
        names = outer.names.copy()
        names[self._loop.variable] = value
        names["loop"] = {"index": position, "total": len(self._items)}
        scope = outer._replace(names=names, own_conversations=frozenset())
        key = f"{self.key}[{position}]"
        node = self.run.make_node(
            self, position, key, self._loop.each, scope, Item(position, value)
        )
        node.ready_at = self.ready_at if self.launched_at is None else self.launched_at
        if isinstance(node, Group):
            node.follows_failure, node.follows_shard = self.follows_failure, self.follows_shard
        return node
