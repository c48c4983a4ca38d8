"""`for_each`: one member for each item, made only when its turn comes."""

import asyncio
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence

from ci_parallel.core.axes import by_axis
from ci_parallel.core.bounds import MAX_ITEMS, MAX_REORDERED_ITEMS
from ci_parallel.core.errors import Code, StepError, with_hint
from ci_parallel.core.events import ItemsCancelled, Notice, StepEnded, StepsPlanned
from ci_parallel.core.keys import ANY_INDEX, item_key
from ci_parallel.core.labels import naming_fields
from ci_parallel.core.results import (
    CONDITION_IS_FALSE,
    GroupDetails,
    Item,
    Kind,
    Result,
    Status,
    Stop,
    UnstartedItems,
    Work,
)
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, listing, plural
from ci_parallel.engine.context import Mode
from ci_parallel.engine.extensions import RecordedLoop
from ci_parallel.engine.failures import FailureCounter
from ci_parallel.engine.group import Group, ReadyQueue
from ci_parallel.engine.node import Dismissal, Node, unstarted_members, why_unselected
from ci_parallel.engine.replay import replay
from ci_parallel.engine.selection import EVERYTHING, Selection, joined
from ci_parallel.plan.jobs import LoopPosition
from ci_parallel.plan.steps import ItemQuery, Items, JobSpec, Loop
from ci_parallel.templates.lookup import Names

# When a loop is halted with more items left than this, they are cancelled together.
_MOST_CANCELLED_SINGLY = 100
_ITEMS_READ_AHEAD = 1000
# The turn log names the items of a loop before they start, if there are no more than this.
_MOST_NAMED_AHEAD = 2000


class LoopGroup(Group):
    """A `for_each`. Its size is not known until its source has been read, which may take a while.

    An item becomes a node only when it is next in line, so an item that waits costs no memory.
    A source may give its items in parts, and the next is read once few of the last are left.
    """

    _recorded: RecordedLoop | None = None
    _reading: asyncio.Future[Items] | None = None
    _read_more: Callable[[], asyncio.Future[Items]] | None = None
    _items: Sequence[Json] = ()
    # What the source has said beside its items.
    _details = GroupDetails()
    # What `key` calls each item.
    _keys: Sequence[str] = ()
    _naming_fields: Sequence[str] = ()
    _remaining = range(0)
    # The earlier winners of a race, which have been made out of turn.
    _made_early: Collection[int] = ()
    # By position, unless all of each item is selected.
    _selections: Mapping[int, Selection] = {}
    _selection_of_batches = EVERYTHING

    def open(self) -> None:
        assert isinstance(self.step.body, Loop)
        self._loop = loop = self.step.body
        self.queue = ReadyQueue(self.step.max_parallel, refill=self._add_next_item)
        self.counter = FailureCounter(self.step, 0)
        artifacts = self.context.artifacts
        if artifacts and not self.in_loop and any(step.artifacts for step in loop.each.walk()):
            self._keep_artifacts = artifacts.watch_loop(self.key, self.scope.files.root)

        self._recorded = self.extensions.division.recorded_loop(loop, self.key)
        if self._recorded:
            self._details = self._recorded.details
            recorded = self._recorded.items
            self._plan([recorded.get(index) for index in range(max(recorded, default=-1) + 1)])
            return
        items = self.context.read_items(loop.source, self._query())
        if isinstance(items, asyncio.Future):
            self._wait_for(items)
        else:
            self._plan(self._batched(items))

    def concurrent_group(self, position: int) -> str:
        return self.key

    def halt_members(self, stop: Stop, *, from_within: bool) -> None:
        super().halt_members(stop, from_within=from_within)
        if self._reading or self._read_more:
            self._stop_reading()
            self.is_cut_short = True
        if not self._recorded and self.size is not None:
            self.cancel_remaining(stop)

    def cancel_remaining(self, stop: Stop) -> None:
        assert self.size is not None
        remaining, self._remaining = self._remaining, range(0)
        has_keys = self._keys and len(remaining) <= MAX_REORDERED_ITEMS
        if len(remaining) > _MOST_CANCELLED_SINGLY and not self._made_early and not has_keys:
            self._cancel_together(remaining, stop)
            self.size -= len(remaining)
        else:
            for position in remaining:
                if position not in self._made_early:
                    self.make_item(position).stop(stop)

    def close(self) -> None:
        # The event waits until the end, so that writing the records of unstarted items does not
        # delay stopping the running ones.
        if self.unstarted:
            self.context.emit(
                ItemsCancelled(self.scheduler.now(), self.unstarted, self._template_events)
            )
        _, machines = self.extensions.division.place_of(self._loop)
        is_whole = machines == 1 and not (self.halt or self.lacks_items)
        for check in self.extensions.loop_checks:
            members = [self.results[position] for position in sorted(self.results)]
            failure = check(self.key, members, is_whole=is_whole and self._loop.source.gives_all)
            self.own_error = self.own_error or failure
        super().close()

    def details_of(self, members: Sequence[Result]) -> GroupDetails:
        axes = self._loop.source.axis_names
        # There may be too many unstarted items to count in the time that a signal leaves.
        if axes is None or self._loop.batch or self.unstarted:
            return replace(self._details, by_axis=None)
        return replace(self._details, by_axis=by_axis(axes, members))

    def _query(self) -> ItemQuery:
        lineage = [self, *_ancestors(self)]
        outer_loops = [node for node in lineage[1:] if node.kind is Kind.FOR_EACH]
        return ItemQuery(
            root=self.scope.files.root,
            names=self.scope.names,
            names_outside_loops=outer_loops[-1].scope.names if outer_loops else None,
            min_items=self._loop.min_items,
            each=self._loop.each,
            in_parts=self._loop.can_start_early and self.extensions.selection.is_everything,
            is_dry_run=self.context.mode is Mode.DRY,
            follows_a_step=any(node.position and not node.item for node in lineage),
        )

    def _wait_for(self, reading: asyncio.Future[Items]) -> None:
        self._reading, self._read_more = reading, None
        self.scheduler.when_done(reading, self._items_read)

    def _stop_reading(self) -> None:
        if self._reading:
            self._reading.cancel()
        self._reading, self._read_more, self.size = None, None, len(self._items)

    def _items_read(self) -> None:
        reading, self._reading = self._reading, None
        if reading is None:
            return
        has_started = bool(self._items)
        try:
            items = reading.result()
            if has_started or items.read_more:
                self._plan_part(items)
            else:
                self._plan(self._batched(items))
        except StepError as error:
            if has_started:
                self.own_error = error.failure
                self._stop_reading()
            else:
                self.fail_to_start(error.failure)
        self.scheduler.mark_dirty(self)

    def _plan_part(self, part: Items) -> None:
        """Adds items to a loop that `can_start_early`."""
        self._count(part.values)
        items = self._items = self._items if isinstance(self._items, list) else []
        known = len(items)
        items += part.values
        self._remaining = range(known - len(self._remaining), len(items))
        if part.read_more:
            self._read_more = part.read_more
        else:
            self.size = len(items)
        if keys := [item_key(self.key, position) for position in range(known, len(items))]:
            now = self.scheduler.now()
            self.context.emit(StepsPlanned(now, self.key, self.kind, keys, len(keys), self.in_loop))

    def _count(self, items: Sequence[Json]) -> None:
        """Counts the items against the run's limit. Raises StepError."""
        if len(items) > self.state.items_left:
            message = f"{len(items):,} more items would pass the limit of {MAX_ITEMS:,} in one run"
            raise StepError(Code.TOO_LARGE, message)
        self.state.items_left -= len(items)

    def _batched(self, read: Items) -> Sequence[Json]:
        """Checks and reports what the source gave, and applies `batch`. Raises StepError."""
        items, self._details = read.values, read.details
        self._count(items)
        if read.notice:
            self.context.emit(Notice(read.notice))
        if names := [f"{path} ({reason})" for path, reason in read.details.left_out or ()]:
            self.context.emit(Notice(f"{self.key} leaves out {listing(names, most=100)}"))
        if len(items) < (least := self._loop.min_items or 0):
            message = f"it has {plural(len(items), 'item')}, and `min_items` is {least:,}"
            if not items and self.key == self.step.id:
                message = with_hint(message, f"if it may be empty, set `{self.key}.min_items=0`")
            raise StepError(Code.ITEMS_ERROR, message)
        if self._loop.batch and not self.selection.is_everything:
            items = self._select_for_batches(items)
        if isinstance(size := self._loop.batch, int):
            return [list(items[start : start + size]) for start in range(0, len(items), size)]
        return items

    def _select_for_batches(self, values: Sequence[Json]) -> Sequence[Json]:
        """Keeps the selected items, so that a batch holds no others."""
        items = [Item(*entry) for entry in enumerate(values)]
        selections = self.selection.of_items(self.key, self._loop, items)
        self._selection_of_batches = joined(part for part in selections if part.runs)
        self.lacks_items = not all(part.runs for part in selections)
        return [value for value, part in zip(values, selections, strict=True) if part.runs]

    def choose_items(self) -> Sequence[int]:
        """The positions of the items that this run has: all, or its shard's. Raises StepError."""
        self._remaining = self.extensions.division.share_of(self._loop, len(self._items))
        return sorted(self._recorded.items) if self._recorded else self._remaining

    def next_position(self) -> int | None:
        if not self._remaining:
            return None
        position, self._remaining = self._remaining[0], self._remaining[1:]
        return position

    def _plan(self, items: Sequence[Json]) -> None:
        """Chooses and announces the items of a loop that has read them all. Raises StepError."""
        self._items = items
        self._naming_fields = () if self._loop.key else naming_fields(items)
        positions = self.choose_items()
        self.counter = FailureCounter(self.step, len(items))
        # A dry run checks every item, also past one that has failed.
        self.counter.fails_fast &= self.context.mode is not Mode.DRY
        keys = [item_key(self.key, position) for position in positions]
        if self.step.first:
            self.start_race(len(items), enumerate(keys))
        self.size = len(positions)
        jobs = len(keys) if isinstance(self._loop.each.body, JobSpec) else 0
        planned = StepsPlanned(self.scheduler.now(), self.key, self.kind, keys, jobs, self.in_loop)
        named = positions if len(positions) <= _MOST_NAMED_AHEAD else ()
        work = [Work(items=(*self.scope.items, self.item_at(position))) for position in named]
        self.announce(replace(planned, kinds=[self._loop.each.kind], work=work))

    def announce(self, planned: StepsPlanned) -> None:
        """Emits the event, with what `merge` needs to check that each item ran once."""
        self.context.emit(self.with_all_items(planned, self._items))

    def with_all_items(self, planned: StepsPlanned, items: Sequence[Json]) -> StepsPlanned:
        division = self.extensions.division
        return replace(
            planned,
            all_items=division.identify_items(self._loop, items),
            values=division.items_to_record(self._loop, items, self.scope.files.root),
        )

    def _add_next_item(self) -> None:
        """Queues the next item that has to run.

        It may return without one when the scheduler's turn is over, and is then called again.
        """
        if self._read_more and len(self._remaining) < _ITEMS_READ_AHEAD:
            self._wait_for(self._read_more())
        race = self.race
        if race and race.earlier_winners and not self._made_early and not self.halt:
            self._made_early = set(race.earlier_winners)
            for winner in race.earlier_winners:
                self._add_item(winner)
        while (not race or race.is_open) and (position := self.next_position()) is not None:
            if position not in self._made_early and self._add_item(position):
                return
            if self.scheduler.is_turn_over:
                self.scheduler.mark_dirty(self)
                return

    def _add_item(self, position: int) -> bool:
        """Queues an item and returns True, or ends it at once and returns False."""
        if self._recorded and position not in self._recorded.items:
            return False
        node, condition = self.make_item(position), self._loop.each.condition
        try:
            if self._recorded:
                replay(node, self._recorded.ends)
            elif not node.selection.runs:
                node.skip(why_unselected(node))
            elif not condition or condition.expression.holds(node.scope.names):
                self.queue.add(node)
                return True
            else:
                node.skip(CONDITION_IS_FALSE)
        except StepError as error:
            node.fail_to_start(error.failure)
        return False

    def item_at(self, position: int) -> Item:
        value, key = self._items[position], self._keys[position] if self._keys else None
        weights = [1] * len(value) if self._loop.batch and isinstance(value, list) else None
        return Item(position, value, key, weights=weights, naming_fields=self._naming_fields)

    def names_for(self, position: int) -> Names:
        return {
            **self.scope.names,
            self._loop.variable: self._items[position],
            "loop": {"index": position, "total": len(self._items)},
        }

    def make_item(self, position: int) -> Node:
        item, outer = self.item_at(position), self.scope
        scope = replace(
            outer,
            names=self.names_for(position),
            items=(*outer.items, item),
            own_conversations=frozenset(),
            loops=(*outer.loops, LoopPosition(self._items, position)),
        )
        scope = self.race.scope_for(position, scope) if self.race else scope
        key = item_key(self.key, position)
        node = self.scheduler.make_node(self, position, key, self._loop.each, scope, item)
        node.ready_at = self.ready_at if self.launched_at is None else self.launched_at
        node.selection = self._selections.get(position, self._selection_of_batches)
        self.hand_down(node)
        return node

    def _cancel_together(self, positions: range, stop: Stop) -> None:
        """Cancels unstarted items with one result that stands for them all."""
        each, key, now = self._loop.each, self.key + ANY_INDEX, self.scheduler.now()
        events: list[StepsPlanned | StepEnded] = []
        members = unstarted_members(each, key, Dismissal(stop), now, events.append, in_loop=True)
        template = Result(
            key=key,
            step_id=each.id,
            kind=each.kind,
            status=Status.CANCELLED,
            completed_at=now,
            ready_at=self.launched_at,
            item=Item(
                -1,
                None,
                weights=() if self._loop.batch else None,
                naming_fields=self._naming_fields,
            ),
            members=members,
            error=stop.error,
            stop=stop,
        )
        self._template_events = [*events, StepEnded(now, template, self.key, None, in_loop=True)]
        records = len(positions) * len(list(template.walk()))
        as_range = records > self.state.unstarted_records_left
        if not as_range:
            self.state.unstarted_records_left -= records
        self.unstarted = UnstartedItems(template, positions, self._items, as_range)
        self.is_cut_short = True


def _ancestors(node: Node) -> Iterator[Node]:
    while isinstance(node.parent, Node):
        node = node.parent
        yield node
