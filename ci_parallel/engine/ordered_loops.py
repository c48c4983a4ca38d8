"""A loop whose items have keys, wait for one another, or start in the order of their timings."""

from collections.abc import Callable, Sequence
from typing import TypeVar

from ci_parallel.core.bounds import MAX_REORDERED_ITEMS
from ci_parallel.core.errors import Code, StepError, TemplateError
from ci_parallel.core.events import Notice
from ci_parallel.core.keys import item_key
from ci_parallel.core.results import Status, Stop
from ci_parallel.core.values import describe, to_text
from ci_parallel.engine.dependencies import ItemGraph, ReadySet, positions_by_key
from ci_parallel.engine.extensions import Handover
from ci_parallel.engine.failures import Severity
from ci_parallel.engine.loops import LoopGroup
from ci_parallel.engine.node import Node
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.template import render_list

T = TypeVar("T")


class OrderedLoopGroup(LoopGroup):
    """A loop that may reorder its items. With no `after` and no timings, it keeps input order."""

    _order: ReadySet | None = None
    _handovers: Sequence[Handover] = ()
    _graph: ItemGraph | None = None

    def choose_items(self) -> Sequence[int]:
        if self._recorded:
            return super().choose_items()
        loop = self._loop
        if loop.key:
            self._keys = self._for_each_item("key", self._key_of)
            positions_by_key(self._keys)
        if loop.after is not None:
            self._graph = graph = self._build_graph()
            self._handovers = [make(loop, graph) for make in self.extensions.item_handovers]
        durations = self._durations()
        if not (durations or self._graph):
            return super().choose_items()

        positions: Sequence[int] = range(len(self._items))
        if durations:
            positions = self.extensions.division.balanced_share_of(loop, durations)
        weights = self._graph.longest_paths(durations) if self._graph and durations else durations
        self._order = ReadySet(positions, self._graph, weights)
        self._ready_at: dict[int, float] = {}
        return positions

    def release_members(self) -> None:
        while self._order and (blocked := self._order.take_blocked()):
            position, cause = blocked
            assert self._graph
            reason = f"{item_key(self.key, cause)} ({self._graph.keys[cause]}) failed"
            self.make_item(position).skip(reason)

    def next_position(self) -> int | None:
        return self._order.take() if self._order else super().next_position()

    def cancel_remaining(self, stop: Stop) -> None:
        super().cancel_remaining(stop)
        for position in self._order.take_rest() if self._order else ():
            self.make_item(position).stop(stop)

    def make_item(self, position: int) -> Node:
        node = super().make_item(position)
        if self._graph:
            node.ready_at = self._ready_at.pop(position, node.ready_at)
        for handover in self._handovers:
            node.scope = handover.scope_for(node.scope, position)
        return node

    def member_fails(self, position: int, key: str, severity: Severity) -> None:
        """Blocks the dependent items before the halt, so they are skipped and not cancelled."""
        if self._order:
            self._order.failed(position)
        super().member_fails(position, key, severity)

    def member_ended(self, node: Node) -> None:
        assert node.result
        result, position = node.result, node.position
        if self._order and result.status is Status.FAILED:
            self._order.failed(position)
        elif self._order and result.status is not Status.CANCELLED:
            self._ready_at |= dict.fromkeys(self._order.release(position), self.scheduler.now())
            for handover in self._handovers:
                handover.add(node)
        super().member_ended(node)

    def _for_each_item(self, setting: str, evaluate: Callable[[Names], T]) -> list[T]:
        values = []
        for position in range(len(self._items)):
            try:
                values.append(evaluate(self.names_for(position)))
            except TemplateError as error:
                raise TemplateError(f"`{setting}` of item {position}: {error}") from None
        return values

    def _key_of(self, names: Names) -> str:
        assert self._loop.key
        value = self._loop.key.value(names)
        if value in (None, ""):
            raise TemplateError("it is empty")
        return to_text(value)

    def _after_of(self, names: Names) -> list[str]:
        values = [
            value for value in render_list(self._loop.after, names) if value not in (None, "")
        ]
        for value in values:
            if isinstance(value, dict):
                raise TemplateError(f"it must give keys, and not {describe(value)}")
        return list(map(to_text, values))

    def _build_graph(self) -> ItemGraph:
        if len(self._items) > MAX_REORDERED_ITEMS:
            message = f"a loop with `after` takes at most {MAX_REORDERED_ITEMS:,} items"
            raise StepError(Code.TOO_LARGE, message)
        keys = self._keys or list(map(to_text, self._items))
        return ItemGraph(keys, self._for_each_item("after", self._after_of))

    def _durations(self) -> list[int] | None:
        """The items' earlier durations. A race uses none: its order is the plan's preference."""
        timings = self.extensions.timings
        if not timings or not timings.has_loop(self.key) or self.step.first:
            return None
        if len(self._items) > MAX_REORDERED_ITEMS:
            message = (
                f"{self.key} has more than {MAX_REORDERED_ITEMS:,} items, so it uses no timings"
            )
            self.context.emit(Notice(message))
            return None
        return timings.of(
            self.key, [self.item_at(position) for position in range(len(self._items))]
        )
