"""A loop whose items have keys, wait for one another, have timings, or are not all selected."""

from collections.abc import Callable, Mapping, Sequence
from typing import TypeVar

from ci_parallel.core.bounds import MAX_REORDERED_ITEMS
from ci_parallel.core.errors import Code, StepError, TemplateError
from ci_parallel.core.events import Notice, StepsPlanned
from ci_parallel.core.keys import item_key
from ci_parallel.core.results import Status, Stop
from ci_parallel.core.structs import replace
from ci_parallel.core.values import describe, to_text
from ci_parallel.engine.dependencies import ItemGraph, ReadySet, positions_by_key
from ci_parallel.engine.extensions import Handover
from ci_parallel.engine.failures import Severity
from ci_parallel.engine.group import Group
from ci_parallel.engine.loops import LoopGroup
from ci_parallel.engine.node import Node
from ci_parallel.engine.selection import EVERYTHING, InnerStep, Selection
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.template import render_list

T = TypeVar("T")


class OrderedLoopGroup(LoopGroup):
    """A loop that may reorder its items. With no `after` and no timings, it keeps input order."""

    _order: ReadySet | None = None
    _handovers: Sequence[Handover] = ()
    _graph: ItemGraph | None = None
    _borrowed: Sequence[int] = ()
    _needed_later: Mapping[int, Sequence[int]] = {}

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
            self._needed_later = loop.source.needed_later(self._items) if loop.after_step else {}
        durations = self._durations()
        selects = not (self.selection.is_everything or loop.batch)
        if not (durations or self._graph or selects):
            return super().choose_items()

        positions = self._with_needed(self._share(durations), selects=selects)
        weights = self._graph.longest_paths(durations) if self._graph and durations else durations
        self._order = ReadySet(positions, self._graph, weights)
        self._ready_at: dict[int, float] = {}
        self._settled: set[int] = set()
        return positions

    def _share(self, durations: Sequence[int] | None) -> Sequence[int]:
        """The items that are this machine's own. Shards do not divide those that others need."""
        division, loop = self.extensions.division, self._loop
        divided: Sequence[int] = range(len(self._items))
        if self._graph and division.place_of(loop)[1] > 1:
            needed = self._graph.needed_by(divided, {})
            divided = [
                position
                for position in divided
                if not (position in needed and loop.source.is_only_needed(self._items[position]))
            ]
        if durations:
            share = division.balanced_share_of(loop, [durations[position] for position in divided])
        else:
            share = division.share_of(loop, len(divided))
        return [divided[index] for index in share]

    def _with_needed(self, share: Sequence[int], *, selects: bool) -> Sequence[int]:
        """Keeps those of the items that are selected, and adds what they wait for."""
        loop, size = self._loop, len(self._items)
        if not selects and (self._graph is None or len(share) == size):
            return share
        selections = dict.fromkeys(share, EVERYTHING)
        if selects:
            items = list(map(self.item_at, range(size)))
            selections = dict(enumerate(self.selection.of_items(self.key, loop, items)))
        chosen = (
            share if self.selection.is_whole else [one for one in share if selections[one].runs]
        )
        needed = self._graph.needed_by(chosen, self._needed_later) if self._graph else set()
        inner_step = InnerStep(loop.after_step) if loop.after_step else None
        for position in needed:
            # No shard owns such an item, so each that needs it runs all of it.
            has_no_owner = not selects and loop.source.is_only_needed(self._items[position])
            target = None if has_no_owner else inner_step
            selections[position] = selections.get(position, Selection()).adding(target)
        self._selections = selections
        self._borrowed = sorted(needed - set(share))
        positions = sorted(needed.union(chosen))
        self.lacks_items = not set(positions).issuperset(share)
        return positions

    def announce(self, planned: StepsPlanned) -> None:
        borrowed = [item_key(self.key, position) for position in self._borrowed]
        super().announce(replace(planned, borrowed=borrowed))

    def release_members(self) -> None:
        while self._order and (blocked := self._order.take_blocked()):
            position, cause = blocked
            assert self._graph
            reason = f"{item_key(self.key, cause)} ({self._graph.keys[cause]}) failed"
            self.make_item(position).skip(reason)
        for position, item in list(self.queue.paused.items()):
            if self.queue.has_room and not self._lacks_later_needs(position):
                del self.queue.paused[position]
                item.is_paused = False
                self.scheduler.mark_dirty(item)

    def _lacks_later_needs(self, position: int) -> bool:
        others = self._needed_later.get(position, ())
        return not all(other in self._settled or other in self.results for other in others)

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
        self._settle(position, None)
        super().member_fails(position, key, severity)

    def inner_step_ended(self, position: int, node: Node, *, has_passed: bool) -> None:
        assert node.result
        has_verdict = has_passed or node.result.status is Status.FAILED
        if node.step.id == self._loop.after_step and has_verdict:
            self._settle(position, node if has_passed else None)
            if has_passed and self._lacks_later_needs(position) and isinstance(node.parent, Group):
                self.queue.paused[position], node.parent.is_paused = node.parent, True

    def member_ended(self, node: Node) -> None:
        assert node.result
        if node.result.status is not Status.CANCELLED:
            self._settle(node.position, None if node.result.status is Status.FAILED else node)
        super().member_ended(node)

    def _settle(self, position: int, passed: Node | None) -> None:
        """Tells the items that wait for this one how it went. Only the first verdict counts."""
        if self._order is None or position in self._settled:
            return
        self._settled.add(position)
        self.scheduler.mark_dirty(self)
        if passed is None:
            self._order.failed(position)
            return
        self._ready_at |= dict.fromkeys(self._order.release(position), self.scheduler.now())
        for handover in self._handovers:
            handover.add(position, passed)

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
