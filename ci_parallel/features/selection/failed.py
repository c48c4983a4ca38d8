"""`--failed`: works out from a turn log what is left to run.

A partial run may not get to an earlier failure. It therefore stores what was left to run in its
first line, and the next one adds to that.
"""

import hashlib
from collections.abc import Iterator, Sequence
from enum import StrEnum
from functools import cached_property
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec import Struct

from ci_parallel.core.errors import UsageError
from ci_parallel.core.events import Listener, Notice
from ci_parallel.core.keys import member_key
from ci_parallel.core.results import CONDITION_IS_FALSE, NOT_SELECTED, Item, Kind, Result, Status
from ci_parallel.core.unfinished import has_lost_race, positions_to_blame
from ci_parallel.core.values import Json, dumps, plural
from ci_parallel.engine.selection import Target, Whole
from ci_parallel.plan.steps import Loop, Members, Step
from ci_parallel.store.directory import TURN_LOG
from ci_parallel.store.log_records import is_end
from ci_parallel.store.reading import RecordedEnd, assemble, read_turn_log
from ci_parallel.store.rebuilding import from_end_record


class State(StrEnum):
    # It is to run again, with all that is within it.
    DUE = "due"
    SKIPPED = "skipped"
    # It was skipped because of a failure, so only a whole run will get to it.
    BLOCKED = "blocked"
    # Only what its members say is due.
    DONE = "done"
    # A loop that never got through its items, so those that it does not name are due.
    OPEN = "open"


class Fate(Struct, frozen=True, omit_defaults=True):
    """What has become of a step or an item. Steps are known by id, and items by a digest."""

    state: State = State.DONE
    members: "dict[str, Fate]" = {}

    @property
    def has_work(self) -> bool:
        is_due = self.state in (State.DUE, State.OPEN)
        return is_due or any(member.has_work for member in self.members.values())

    def member(self, names: Sequence[str]) -> "Fate | None":
        return next(filter(None, map(self.members.get, names)), None)


class FateTarget(Target):
    def __init__(self, fate: Fate, emit: Listener) -> None:
        self._fate, self._emit = fate, emit
        self.is_whole = fate.state is State.DUE
        self.is_barred = fate.state in (State.SKIPPED, State.BLOCKED)

    @cached_property
    def is_wanted(self) -> bool:
        return self._fate.has_work

    def of_steps(self, steps: Sequence[Step]) -> Sequence[Target | None]:
        fates = (self._fate.members.get(step.id) for step in steps)
        return [FateTarget(fate, self._emit) if fate else None for fate in fates]

    def of_items(self, key: str, loop: Loop, items: Sequence[Item]) -> Sequence[Target | None]:
        """An item that is gone may have been edited, so the new ones then run in its place."""
        known = self._fate.members
        names = [next(filter(known.__contains__, _names_of(item)), "") for item in items]
        if gone := sum(known[name].has_work for name in known.keys() - set(names)):
            message = f"{key} no longer has {plural(gone, 'item')} that failed; any new items run"
            self._emit(Notice(message, is_warning=True))
        new = Whole() if gone or self._fate.state is State.OPEN else None
        return [FateTarget(known[name], self._emit) if name else new for name in names]


def blocked_steps(fate: Fate, members: Members, group: str = "") -> Iterator[str]:
    """Yields the steps that a failure has kept from running, once for each such item."""
    for step in members.steps:
        key, own = member_key(group, step.id), fate.members.get(step.id, Fate())
        each = step.each
        for inner in [own] if each is step else [own, *own.members.values()]:
            if inner.state is State.BLOCKED:
                yield key
            elif each.members:
                yield from blocked_steps(inner, each.members, key)


def skipped_though_due(fate: Fate, results: Sequence[Result]) -> Iterator[str]:
    """Yields the keys of what was to run again, but whose `if` has been false this time."""
    for result in results:
        names = _names_of(result.item) if result.item else [result.step_id]
        own = fate.member(names) or Fate()
        if own.has_work and result.skip_reason == CONDITION_IS_FALSE:
            yield result.key
        elif own.has_work:
            yield from skipped_though_due(own, result.members)


class LeftToRun(NamedTuple):
    fate: Fate = Fate()
    # The names of the last run's `--input` and `--set` options.
    options: Sequence[str] = ()
    # When that run started, and which shard it was.
    origin: str = ""


def read_fate(directory: Path, members: Members, plan_name: str) -> LeftToRun:
    """Raises UsageError."""
    if not (directory / TURN_LOG).is_file():
        raise UsageError(f"--failed needs an earlier run, and there is none in {directory}")
    try:
        run = _LastRun(directory / TURN_LOG)
    except (LookupError, ValueError):
        raise UsageError(f"{directory / TURN_LOG} is damaged; run the whole plan") from None
    if Path(run.name).name != Path(plan_name).name:
        raise UsageError(f"the last run in {directory} was of {run.name}, not of {plan_name}")
    fate = Fate(State.DONE, run.of_steps("", members, run.earlier))
    # The run has failed, but none of its steps has.
    is_due = not (run.has_passed or run.had_only or fate.has_work)
    is_due |= run.earlier.state is State.DUE and (run.had_only or not run.has_passed)
    return LeftToRun(Fate(State.DUE, fate.members) if is_due else fate, run.options, run.origin)


class _LastRun:
    name = ""
    origin = ""
    has_passed = False
    had_only = False
    options: Sequence[str] = ()
    # What was left to run when this one started, if it was partial.
    earlier = Fate()

    def __init__(self, path: Path) -> None:
        self._planned: dict[str, list[str]] = {}
        # The items of the groups that have started.
        self._items: dict[str, Item] = {}
        self._has_unnamed_items: set[str] = set()
        ends: dict[str, RecordedEnd] = {}
        for record in read_turn_log(path):
            if is_end(record):
                tolerated = frozenset(record.get("tolerated_members", ()))
                event = from_end_record(record, None)
                ends[record["key"]] = RecordedEnd(event, record.get("members"), tolerated)
            elif record["event"] == "steps_planned":
                self._planned.setdefault(record["parent"] or "", []).extend(record["keys"])
            elif record["event"] == "step_started" and "index" in record:
                self._items[record["key"]] = Item(record["index"], record["item"])
            elif record["event"] == "items_cancelled":
                self._has_unnamed_items.add(record["parent"])
            elif record["event"] == "run_started":
                self.name = record.get("name") or ""
                self.origin = f"started at {record['at']}"
                if shard := record.get("shard"):
                    self.origin += f" as shard {shard['number']}/{shard['total']}"
                self.had_only, self.options = record.get("only", False), record.get("options", ())
                self.earlier = msgspec.convert(record.get("left_to_run", {}), Fate)
            elif record["event"] == "run_finished":
                self.has_passed = record["error"] is None
        events = assemble(ends, lambda key: self._planned.get(key, ()))
        self._results = {key: event.result for key, event in events.items()}
        self._has_failed_step = any(event.result.error for event in events.values())

    def of_steps(self, group: str, members: Members, earlier: Fate) -> dict[str, Fate]:
        if group not in self._planned:
            return earlier.members
        keys = self._keys_of(group, members.steps)
        fates: dict[str, Fate] = {}
        failed = 0
        for position, step in enumerate(members.steps):
            if key := keys.get(position):
                is_blocked = bool(members.order.upstream[position] & failed)
                before = earlier.members.get(key.rpartition("/")[2])
                fates[step.id] = self._of(key, step, before, is_blocked=is_blocked)
                failed |= self._has_failure(key) << position
        for key in set(self._planned[group]) - set(keys.values()):
            before = earlier.members.get(key.rpartition("/")[2], Fate())
            if before.has_work or self._has_failure(key):
                raise UsageError(
                    f"{key} failed, and the plan no longer has it; run without --failed"
                )
        return fates

    def _keys_of(self, group: str, steps: Sequence[Step]) -> dict[int, str]:
        """The key that each step had, by its position now.

        A step without an id is named after its position, which an edit of the plan may have moved.
        """
        unused = dict.fromkeys(self._planned[group])
        by_line: dict[str | None, list[str]] = {}
        for key in filter(self._results.__contains__, unused):
            by_line.setdefault(self._results[key].work.first_line, []).append(key)
        keys = {}
        for position, step in enumerate(steps):
            if step.first_line and by_line.get(step.first_line):
                keys[position] = by_line[step.first_line].pop(0)
                del unused[keys[position]]
        for position, step in enumerate(steps):
            if position not in keys and (key := member_key(group, step.id)) in unused:
                keys[position] = key
        return keys

    def _has_failure(self, key: str) -> bool:
        if result := self._results.get(key):
            return any(not failure.tolerated for failure in result.failures())
        return any(map(self._has_failure, self._planned.get(key, ())))

    def _of(self, key: str, step: Step, before: Fate | None, *, is_blocked: bool = False) -> Fate:
        """`is_blocked` says that the step waits for one that has failed."""
        result = self._results.get(key)
        if result and result.skip_reason == CONDITION_IS_FALSE:
            return before if before and before.has_work else Fate(State.SKIPPED)
        if result and result.status is Status.SKIPPED:
            is_blocked = self._has_failed_step and result.skip_reason != NOT_SELECTED
            return before or Fate(State.BLOCKED if is_blocked else State.SKIPPED)
        if result and has_lost_race(result):
            return Fate()
        if not (result.launched_at if result else key in self._planned):
            # Such a step may never have been selected, or only in part.
            is_unasked = self.had_only and not (result and (result.is_job or result.item))
            return before or _of_unstarted(step, is_blocked=is_blocked, is_unasked=is_unasked)

        has_passed = result is not None and result.status is Status.COMPLETED
        # Findings that were gathered after a failure lack those of what had failed.
        has_passed &= not (is_blocked and step.kind is Kind.FINDINGS)
        before = before or Fate()
        state, members = State.DONE, before.members
        if step.has_rounds or step.first or not (step.members or isinstance(step.body, Loop)):
            return Fate(State.DONE if has_passed else State.DUE)
        if isinstance(step.body, Loop):
            state, members = self._of_items(key, step.body, before, has_passed=has_passed)
        elif step.members and (result is None or result.attempts):
            members = self.of_steps(key, step.members, before)
        is_settled = has_passed and not (self.had_only and result and result.is_partial)
        if (result and result.has_own_error) or (before.state is State.DUE and not is_settled):
            state = State.DUE
        return Fate(state, members)

    def _of_items(
        self, key: str, loop: Loop, before: Fate, *, has_passed: bool
    ) -> tuple[State, dict[str, Fate]]:
        is_open = key in self._has_unnamed_items or key not in self._planned
        fates: dict[str, Fate] = {}
        for inner in self._planned.get(key, ()):
            result = self._results.get(inner)
            item = result.item if result else self._items.get(inner)
            if item is None or item.is_altered:
                is_open |= not result or self._of(inner, loop.each, None).has_work
                continue
            values = [Item(0, value) for value in item.value] if loop.batch else [item]
            to_blame = positions_to_blame(result) if result and loop.batch else ()
            for position, names in enumerate(map(_names_of, values)):
                earlier = before.member(names)
                is_clear = to_blame and position not in to_blame
                fate = Fate() if is_clear else self._of(inner, loop.each, earlier)
                fates[names[0]] = _worse(fates.get(names[0]), fate)
        # After a pass, an item that is still due is one that the loop no longer has.
        drops = has_passed and not self.had_only
        kept = {
            name: fate for name, fate in before.members.items() if not (drops and fate.has_work)
        }
        is_open |= key not in self._results
        if self.had_only and (key not in self._results or self._results[key].is_partial):
            is_open = before.state is State.OPEN
        return State.OPEN if is_open else State.DONE, kept | fates


def _of_unstarted(step: Step, *, is_blocked: bool, is_unasked: bool) -> Fate:
    """A clean-up runs anyway once its list is entered, and then needs nothing before it."""
    if step.condition and step.condition.expression.reads("always"):
        return Fate()
    if is_unasked:
        return Fate(State.SKIPPED)
    return Fate(State.BLOCKED if is_blocked else State.DUE)


def _worse(first: Fate | None, second: Fate) -> Fate:
    """Joins the fates of two items that are alike."""
    if first is None or not first.has_work:
        return second if first is None or second.has_work else first
    return Fate(State.DUE, _due_in_either(first, second)) if second.has_work else first


def _due_in_either(first: Fate, second: Fate) -> dict[str, Fate]:
    return first.members | {
        name: _worse(first.members.get(name), fate) for name, fate in second.members.items()
    }


def _names_of(item: Item) -> list[str]:
    """The first is the best. The start of an item is recorded without its key."""
    values: list[Json] = [item.value] if item.key is None else [item.key, item.value]
    return [hashlib.sha256(dumps(value)).hexdigest()[:16] for value in values]
