"""What every group does: start its members, count their failures, and merge their results."""

from __future__ import annotations

import asyncio
import heapq
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

from ci_parallel.core.attempts import AttemptOutput, Export, total_usage
from ci_parallel.core.errors import Code, Failure, StepError
from ci_parallel.core.keys import is_within
from ci_parallel.core.labels import label_of
from ci_parallel.core.merging import output_of, response_of
from ci_parallel.core.results import (
    GroupDetails,
    Kind,
    Result,
    Status,
    Stop,
    StopReason,
    UnstartedItems,
    accepted,
    as_tolerated,
)
from ci_parallel.core.schemas.output import parse_output
from ci_parallel.core.structs import replace
from ci_parallel.engine.context import Mode
from ci_parallel.engine.extensions import Extensions
from ci_parallel.engine.failures import (
    FailureCounter,
    Race,
    Severity,
    naming_interrupted,
    timed_out,
)
from ci_parallel.engine.job import JobNode
from ci_parallel.engine.limits import BudgetMeter, Limiter
from ci_parallel.engine.node import Node, Offer, Placement

# How many held-back items a loop looks past for one whose host is free.
_LOOK_AHEAD = 1000


# A group's members that are ready, and the group's own limit on how many are in flight.


class ReadyQueue:
    def __init__(self, limit: int | None, refill: Callable[[], None] | None = None) -> None:
        """`refill` adds the next item of a loop, so that items exist only once they are needed."""
        self.active: dict[int, Node] = {}
        # The active members that wait for others to start, and so must not use up the limit.
        self.paused: dict[int, Group] = {}
        self._limit = limit or float("inf")
        self._refill = refill
        self._ready: list[tuple[int, Node]] = []
        # Jobs whose runner has no room. They hold no slot, so later members may pass them.
        self._held: dict[tuple[Limiter, ...], deque[JobNode]] = {}

    def add(self, node: Node) -> None:
        heapq.heappush(self._ready, (node.position, node))

    @property
    def has_room(self) -> bool:
        return len(self.active) - len(self.paused) < self._limit

    @property
    def wants_slot(self) -> bool:
        return self.has_room and bool(self._ready or self._held)

    def next_group(self) -> Node | None:
        """Take the next member, if it is a group: those need no slot of the run."""
        node = self._head() if self.has_room else None
        if node is None or isinstance(node, JobNode):
            return None
        heapq.heappop(self._ready)
        self.active[node.position] = node
        return node

    def offer_slot(self) -> Offer:
        if not self.has_room:
            return Offer.NO_JOB
        if self._held and (job := self._release_held()):
            self._launch(job)
            return Offer.TAKEN
        if self._may_pass_held() and isinstance(node := self._head(), JobNode):
            heapq.heappop(self._ready)
            if node.prepare():
                self._launch_or_hold(node)
            return Offer.TAKEN
        return Offer.HELD_BACK if self._held else Offer.NO_JOB

    def withdraw(self, wanted: Callable[[Node], bool]) -> list[Node]:
        """Take out members that have not started, in order."""
        waiting = [node for _, node in self._ready]
        waiting += [job for jobs in self._held.values() for job in jobs]
        taken = {node.position: node for node in waiting if wanted(node)}
        self._ready = sorted(entry for entry in self._ready if entry[0] not in taken)
        held = {
            limiters: deque(job for job in jobs if job.position not in taken)
            for limiters, jobs in self._held.items()
        }
        self._held = {limiters: jobs for limiters, jobs in held.items() if jobs}
        return [taken[position] for position in sorted(taken)]

    def _head(self) -> Node | None:
        if self._refill and not self._ready:
            self._refill()
        return self._ready[0][1] if self._ready else None

    def _launch(self, job: JobNode) -> None:
        self.active[job.position] = job
        job.launch()

    def _launch_or_hold(self, job: JobNode) -> None:
        if job.is_admissible():
            self._launch(job)
        else:
            self._held.setdefault(job.limiters, deque()).append(job)

    def _release_held(self) -> JobNode | None:
        free = [jobs for jobs in self._held.values() if jobs[0].is_admissible()]
        if not free:
            return None
        jobs = min(free, key=lambda jobs: jobs[0].position)
        job = jobs.popleft()
        if not jobs:
            del self._held[job.limiters]
        return job

    def _may_pass_held(self) -> bool:
        """Whether later members may start while some jobs are held back.

        In a loop that helps only if items can fall under different limits, as with hosts. Otherwise
        every item would become a node, only to be held back too.
        """
        if not self._held or not self._refill:
            return True
        varies = any(
            limiter.limit.varies_by_item for limiters in self._held for limiter in limiters
        )
        return varies and sum(map(len, self._held.values())) < _LOOK_AHEAD


# What every group does: start its members, count their failures, and merge their results.


class CompositeNode(Node):
    """A node whose result is made of other results: a group, or a join."""

    counter: FailureCounter
    # An error that is not a member's, such as a timeout.
    own_error: Failure | None = None
    # Why members are being cancelled, once that has begun.
    halt: Stop | None = None
    # Whether this is a shard's part of a group that holds a sharded loop. The group's schema, rules
    # and `save_to` are then left to the `merge` command.
    is_divided = False
    # A halt cancelled members that have no result of their own.
    is_cut_short = False
    # Some of a loop's items are not selected, and have no result.
    lacks_items = False
    unstarted: UnstartedItems | None = None
    race: Race | None = None

    def __init__(self, placement: Placement, extensions: Extensions) -> None:
        super().__init__(placement)
        self.extensions = extensions

    def other_versions(self, result: Result) -> Iterable[Result]:
        return self.extensions.division.other_versions(result)

    def merge(
        self,
        members: Sequence[Result],
        failed: Sequence[Result],
        attempt: AttemptOutput | None = None,
    ) -> None:
        """Ends the node with a result made of its members'.

        `failed` are the members whose failures make this node fail.
        """
        stop = next((member.stop for member in members if member.status is Status.CANCELLED), None)
        stop = stop or (self.halt if self.is_cut_short else None)
        race, excerpt = self.race, self.context.masking.excerpt
        if race and race.is_won:
            stop = None
        elif race and not (failed or stop or self.own_error):
            self.own_error = Failure(Code.STEP_FAILED, race.explain((), excerpt))
        size = len(members) + (len(self.unstarted.positions) if self.unstarted else 0)
        result = replace(
            self.make_result(Status.COMPLETED),
            members=tuple(members),
            last_attempt=attempt,
            usage=total_usage([member.usage for member in members if member.kind is not Kind.JOIN]),
            group=replace(
                self.details_of(members),
                structured=self.step.schema is not None,
                unstarted=self.unstarted,
                winners=tuple(race.winners) if race else None,
                is_partial=self.lacks_items or any(member.is_partial for member in members),
            ),
        )
        self.severity = self.counter.severity
        acceptable = False
        if self.own_error:
            error = naming_interrupted(self.own_error, result, excerpt)
            result = replace(result, status=Status.FAILED, error=error, has_own_error=True)
        elif failed:
            code = Code.FOREACH_ITEM_FAILED if self.kind is Kind.FOR_EACH else Code.STEP_FAILED
            error = Failure(
                code,
                race.explain(failed, excerpt)
                if race
                else self.counter.explain(failed, size, excerpt),
            )
            if race and race.has_quota_failure:
                self.severity = Severity.FATAL
            result = replace(result, status=Status.FAILED, error=error)
            acceptable = not self.counter.fails_fast and not stop and self._may_accept(failed)
        elif stop and self.halt:
            error = self.halt.error
            result = replace(result, status=Status.CANCELLED, error=error, stop=self.halt)
        elif not race and (unfinished := self._unfinished(members)):
            error = Failure(Code.STEP_FAILED, f"{label_of(unfinished, excerpt)} did not finish")
            result = replace(result, status=Status.FAILED, error=error, has_own_error=True)
            self.severity = Severity.FATAL

        if result.is_partial and not self.is_divided:
            # The group's own checks, rules and `save_to` are about all of it.
            self.end(result)
            return
        if (result.status is Status.COMPLETED or acceptable) and not self.is_divided:
            try:
                result = self.verified(result)
            except StepError as error:
                result = replace(
                    result, status=Status.FAILED, error=error.failure, has_own_error=True
                )
                acceptable = False
        if self.is_divided:
            # A rule may accept this failure in `merge`, so the shard must not fail on it.
            self.end(accepted(result) if acceptable else result)
        else:
            self.conclude(result, acceptable=acceptable)

    def details_of(self, members: Sequence[Result]) -> GroupDetails:
        """What only this kind of group adds to its result."""
        return GroupDetails()

    def _may_accept(self, failed: Sequence[Result]) -> bool:
        return bool(self.step.rules) and self.severity is Severity.ORDINARY

    def _unfinished(self, members: Sequence[Result]) -> Result | None:
        """Finds a member that was cancelled elsewhere, as in a shard. The group must then fail."""
        return next((member for member in members if member.status is Status.CANCELLED), None)

    def verified(self, result: Result) -> Result:
        """Applies the schema and the assertions. Raises StepError."""
        if self.context.mode is Mode.DRY and any(member.is_unknown for member in result.members):
            return result
        result = self._checked_against_schema(result)
        self.check_assertions(result, self.step.assertions)
        return result

    def _checked_against_schema(self, result: Result) -> Result:
        schema = self.step.schema
        if schema is None:
            return result
        output = output_of(result)
        if self.kind is Kind.STEPS and output is None:
            response = response_of(result) or ""
            return replace(
                result, last_attempt=AttemptOutput(response, (parse_output(response, schema),))
            )
        # A failed member's value is its error, which the plan has chosen to live with.
        failed = {member.step_id for member in result.members if member.error}
        schema.check(output, ignoring=failed if self.kind in (Kind.PARALLEL, Kind.JOIN) else ())
        return result


class Group(CompositeNode, ABC):
    """A step with members: a list, a loop or a plan.

    It has no task and holds no slot of the run, so nested groups cannot deadlock. It ends only
    after each of its members has, even if it is cancelled or times out.
    """

    queue: ReadyQueue
    limiters: tuple[Limiter, ...] = ()
    budgets: tuple[BudgetMeter, ...] = ()
    # Whether `failure()` holds because of a step that this group, or one around it, waited for.
    follows_failure = False
    # Whether `cancelled()` holds because of such a step.
    follows_cancel = False
    # Whether the group waits for a sharded loop, so that no shard has run it.
    follows_shard = False
    # Whether the group is one round of a step with `rounds`.
    is_round = False
    # For a list: it starts no more steps until its loop lets it, or it is halted.
    is_paused = False
    _timer: asyncio.TimerHandle | None = None

    # How many members will end. None until a loop has read its items.
    size: int | None = None

    @abstractmethod
    def open(self) -> None:
        """Set up `queue` and `counter`, and `size` now or later. Raises StepError."""

    @abstractmethod
    def concurrent_group(self, position: int) -> str | None:
        """Names the set of steps that this member runs alongside, for the turn log."""

    def is_beside_member(self, member: Node, key: str) -> bool:
        """Answers `member.is_beside` for a key that is not within the member."""
        if self.key and not is_within(key, self.key):
            return self.is_beside(key)
        return not self.waits_for(member.position, key)

    def waits_for(self, position: int, key: str) -> bool:
        """Whether a member comes after the other member that holds this key. Items never do."""
        return False

    def hand_down(self, member: Node) -> None:
        """Copies the `follows_` flags to a member that waits only for what this group did."""
        if isinstance(member, Group):
            member.follows_failure = self.follows_failure
            member.follows_cancel = self.follows_cancel
            member.follows_shard = self.follows_shard

    def begin(self) -> None:
        if self.parent:
            self.limiters, self.budgets = self.parent.limiters, self.parent.budgets
        self.selection = self.selection.within(self.step)
        self.results: dict[int, Result] = {}
        self.member_exports: dict[int, tuple[Export, ...]] = {}
        try:
            self.enter()
            self.mark_started()
            self.open()
        except StepError as error:
            self.fail_to_start(error.failure)
            return
        self.attempts = 1
        if self.timeout and not self.result:
            self._timer = self.scheduler.later(self.timeout, self._time_out)
        self.advance()

    def advance(self) -> None:
        """Do all that needs no slot of the run, and queue for one if a job is next."""
        while not self.result:
            self.release_members()
            node = self.queue.next_group()
            if node is None:
                break
            assert isinstance(node, Group)
            node.begin()
            if self.scheduler.is_turn_over:
                self.scheduler.mark_dirty(self)
                return
        if self.result:
            return
        if len(self.results) == self.size:
            self.close()
        elif self.queue.wants_slot:
            self.scheduler.enqueue(self)

    def offer_slot(self) -> Offer:
        return self.queue.offer_slot()

    def release_members(self) -> None:
        """Put members into the ready queue as what they wait for ends."""

    def member_ended(self, node: Node) -> None:
        assert node.result
        self.queue.active.pop(node.position, None)
        self.queue.paused.pop(node.position, None)
        self.results[node.position] = node.result
        if node.exports:
            self.member_exports[node.position] = node.exports
        self.scheduler.mark_dirty(self)
        if node.result.status is Status.FAILED and not node.result.tolerated:
            self.member_fails(node.position, node.key, self.severity_of(node))
        if self.race and self.race.add(node.position, node.result) and not self.halt:
            self.halt_members(Stop(StopReason.ENOUGH, node.key), from_within=True)

    def inner_step_ended(self, position: int, node: Node, *, has_passed: bool) -> None:
        """Called when a step ends in the member at this position, if that is a list."""

    def start_race(self, size: int, members: Iterable[tuple[int, str]]) -> None:
        """Sets up a group with `first`. Raises StepError.

        `members` are the positions and keys of the members that may start at once.
        """
        assert self.step.first
        if size < self.step.first:
            message = f"`first` needs {self.step.first:,} to complete, and there are only {size:,}"
            raise StepError(Code.STEP_FAILED, message)

        self.race = Race(self.step.first, partial(self.scheduler.mark_dirty, self))
        self.race.recall(
            members if self.context.completed_before else (), self.context.completed_before
        )
        self.counter.allowance = size - self.step.first

    def severity_of(self, node: Node) -> Severity:
        if self.race and node.result:
            return self.race.severity_of(node.result, node.severity)
        return node.severity

    def would_tolerate(self, node: Node) -> bool:
        return self.counter.has_room_for(node.position, self.severity_of(node))

    def member_fails(self, position: int, key: str, severity: Severity) -> None:
        """Called as soon as a member is sure to fail, which may be before it has ended."""
        if self.race and position not in self.results:
            return  # only its result tells whether a race can tolerate it
        self.counter.add(position, severity)
        if self.counter.stops_the_rest and not self.halt:
            self.halt_members(Stop(StopReason.FAIL_FAST, key), from_within=True)
            if self.parent:
                self.parent.member_fails(self.position, key, self.counter.severity)

    def stop(self, stop: Stop) -> None:
        if self.launched_at is None:
            super().stop(stop)
        elif not self.result:
            self.halt_members(stop, from_within=False)

    def halt_members(self, stop: Stop, *, from_within: bool) -> None:
        """Begins to cancel the members. `from_within` says that a member caused the stop."""
        self.halt = self.halt or stop
        self.scheduler.mark_dirty(self)
        self.stop_members(stop, among=None)

    def stop_members(self, stop: Stop, among: Sequence[int] | None) -> None:
        """Cancels the members that the stop applies to. `among` limits it to some positions."""

        def is_affected(node: Node) -> bool:
            if among is not None and node.position not in among:
                return False
            has_started = node.launched_at is not None
            if node.is_cleanup:
                # A rollback that is cut off halfway is worse than a run that ends late.
                return stop.forced
            if stop.reason is not StopReason.FAIL_FAST:
                return True
            # A member that is failing is already winding down, and its `failure()` steps should
            # run.
            position = node.position
            return not (self.is_failing(position) or (has_started and self.drains(position)))

        for node in [
            *filter(is_affected, self.queue.active.values()),
            *self.queue.withdraw(is_affected),
        ]:
            if node.is_cleanup:
                self.state.cut_off.append(node.key)
            node.stop(stop)

    def drains(self, position: int) -> bool:
        """Whether this member may finish after another's failure, here or in an outer group."""
        return self.counter.drains

    def is_failing(self, position: int) -> bool:
        return position in self.counter.failed

    def final_result(self, position: int) -> Result:
        """A member's result, marked if its failure is tolerated."""
        result = self.results[position]
        tolerated = position in self.counter.failed and not self.counter.exceeded
        return as_tolerated(result) if tolerated else result

    def merged_output(self, members: Sequence[Result]) -> AttemptOutput | None:
        return None

    def close(self) -> None:
        if self._timer:
            self._timer.cancel()
        self.exports = tuple(
            export
            for position in sorted(self.member_exports)
            for export in self.member_exports[position]
        )
        members = [self.final_result(position) for position in sorted(self.results)]
        positions = sorted(self.counter.failed) if self.counter.exceeded else []
        failed = [self.results[position] for position in positions]
        self.merge(members, failed, self.merged_output(members))

    def _time_out(self) -> None:
        if self.result or (
            self.halt and self.halt.reason in (StopReason.SIGNAL, StopReason.ENOUGH)
        ):
            return
        assert self.timeout
        self.own_error = timed_out(self.timeout)
        self.halt_members(Stop(StopReason.TIMEOUT, self.key or "the plan"), from_within=False)
        if self.parent:
            self.parent.member_fails(self.position, self.key, self.counter.severity)


class GateNode(Group):
    """A step that has only `assert`.

    It needs no slot, so it is queued as a group is. It starts and ends in the same moment.
    """

    def open(self) -> None:
        self.attempts = 1
        self.check_assertions(None, self.step.assertions)
        self.conclude(self.make_result(Status.COMPLETED))

    def concurrent_group(self, position: int) -> None:
        return None
