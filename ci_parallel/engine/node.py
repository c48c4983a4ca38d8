"""What every step and item goes through in a run, and what it may ask of those around it."""

from __future__ import annotations

import asyncio
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from enum import Enum, auto
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from ci_parallel.core.attempts import Conversation, Export
from ci_parallel.core.errors import Code, Failure, StepError, TemplateError
from ci_parallel.core.events import Notice, StepEnded, StepsPlanned, StepStarted
from ci_parallel.core.keys import is_within, member_key
from ci_parallel.core.merging import response_of
from ci_parallel.core.results import (
    CONDITION_IS_FALSE,
    NOT_SELECTED,
    Item,
    Kind,
    Result,
    Status,
    Stop,
    StopReason,
    Work,
    accepted,
)
from ci_parallel.core.structs import replace
from ci_parallel.core.units import duration_from
from ci_parallel.core.values import Json, describe
from ci_parallel.engine.context import EngineContext, KeepArtifacts, Mode, RunState
from ci_parallel.engine.failures import Severity, severity_of
from ci_parallel.engine.limits import BudgetMeter, Limiter, RunningJobs
from ci_parallel.engine.rules import abort_of_failed, check_assertions, first_match
from ci_parallel.engine.selection import EVERYTHING
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.paths import paths_within
from ci_parallel.plan.steps import NOTHING, Assertion, Gate, JobSpec, Rule, Step
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.template import render
from ci_parallel.templates.views import with_result


class Offer(Enum):
    """What a group did with a free slot of the run."""

    TAKEN = auto()
    # The group has a job that is ready, but that job's runner has no room.
    HELD_BACK = auto()
    NO_JOB = auto()


class Parent(Protocol):
    """A group, as its members and the scheduler see it."""

    # What the jobs within are limited by, apart from their own runner's limits.
    limiters: tuple[Limiter, ...]
    budgets: tuple[BudgetMeter, ...]

    def advance(self) -> None: ...

    def offer_slot(self) -> Offer: ...

    def concurrent_group(self, position: int) -> str | None: ...

    def would_tolerate(self, node: Node) -> bool: ...

    def is_beside_member(self, member: Node, key: str) -> bool: ...

    def member_fails(self, position: int, key: str, severity: Severity) -> None: ...

    def member_ended(self, node: Node) -> None: ...

    def inner_step_ended(self, position: int, node: Node, *, has_passed: bool) -> None: ...


class Scheduling(Protocol):
    """The scheduler, as nodes see it. Every `action` runs in one of the scheduler's turns."""

    context: EngineContext
    state: RunState
    jobs: RunningJobs

    def post(self, action: Callable[[], None]) -> None: ...

    def now(self) -> float:
        """Seconds since the epoch."""

    def later(self, delay: float, action: Callable[[], None]) -> asyncio.TimerHandle: ...

    def when_done(self, future: asyncio.Future[Any], action: Callable[[], None]) -> None: ...

    @property
    def is_turn_over(self) -> bool:
        """Whether the event loop should get to run before any more work is admitted."""

    @property
    def has_signal(self) -> bool:
        """Whether the run has received a signal."""

    def end_turn(self) -> None:
        """Lets a task that was just cancelled stop its process before anything else is done."""

    def stop_now(self, stop: Stop) -> None:
        """Stops the whole run."""

    def make_node(
        self, parent: Parent, position: int, key: str, step: Step, scope: Scope, item: Item | None
    ) -> Node: ...

    def mark_dirty(self, group: Parent) -> None:
        """Schedules a call of the group's `advance`, before any more work is admitted."""

    def enqueue(self, group: Parent) -> None:
        """Schedules a call of the group's `offer_slot`, when its turn for a free slot comes."""


class Placement(NamedTuple):
    """Where in a run a node is."""

    scheduler: Scheduling
    parent: Parent | None
    position: int
    key: str
    step: Step
    scope: Scope
    item: Item | None = None


class Dismissal(Struct, frozen=True):
    """Why a step does not run: a stop has cancelled it, or else it is skipped."""

    stop: Stop | None = None
    skip_reason: str | None = None

    @property
    def status(self) -> Status:
        return Status.CANCELLED if self.stop else Status.SKIPPED

    @property
    def error(self) -> Failure | None:
        return self.stop.error if self.stop else None


class Node:
    """One step of a plan, or one item of a loop, in one run.

    Its group makes it once all that it waits for has ended. It may then start, be skipped, be
    cancelled or fail to start. Whichever happens, it ends exactly once, in `end`, which gives its
    result to the listeners and to its parent.
    """

    result: Result | None = None
    launched_at: float | None = None
    severity = Severity.ORDINARY
    exports: tuple[Export, ...] = ()
    # The conversations that the node leaves to a next round, by runner.
    conversations: Mapping[str, Conversation] = NOTHING
    attempts = 0
    timeout: float | None = None
    # Whether its `if` lets it run after a cancel, as `always()` does.
    is_cleanup = False
    # Which of the steps and items within it run.
    selection = EVERYTHING
    _name: str | None = None
    _save_to: str | None = None
    _keep_artifacts: KeepArtifacts | None = None

    def __init__(self, placement: Placement) -> None:
        self.scheduler, self.parent, self.position, self.key, self.step, self.scope, self.item = (
            placement
        )
        self.context = self.scheduler.context
        self.state = self.scheduler.state
        self.kind = self.step.kind
        self.ready_at = self.scheduler.now()

    @property
    def request(self) -> dict[str, Json] | None:
        """What a job was asked to do, for the turn log."""
        return None

    @property
    def in_loop(self) -> bool:
        return bool(self.scope.loops)

    def is_beside(self, key: str) -> bool:
        """Whether this key's step is in another item or branch, and so may run concurrently."""
        if self.parent is None or is_within(key, self.key):
            return False
        return self.parent.is_beside_member(self, key)

    def stop(self, stop: Stop) -> None:
        """Cancel a node that has not started. Subclasses know how to cancel one that has."""
        self.end(self.dismissed_result(Dismissal(stop)))

    def skip(self, reason: str) -> None:
        self.end(self.dismissed_result(Dismissal(skip_reason=reason)))

    def fail_to_start(self, failure: Failure) -> None:
        self.mark_started()
        members = self._dismiss_members(Dismissal(skip_reason=f"{self.key or 'the plan'} failed"))
        result = self.make_result(Status.FAILED)
        self.conclude(replace(result, error=failure, has_own_error=True, members=members))

    def enter(self) -> None:
        """Add the step's own settings to its scope. Raises StepError."""
        step = self.step
        for check_file in step.file_checks:
            check_file(self.scope.files.root)
        if step.env:
            env = render(dict(step.env), self.scope.names)
            self.context.masking.add_from(env)
            self.scope = self.scope.with_env(env)
        names = self.scope.names
        self.timeout = _timeout_of(step, names) if step.late_timeout else step.timeout
        if step.late_runner:
            chosen = (step.late_runner.text(names), *self.scope.chosen_runners)
            self.scope = replace(self.scope, chosen_runners=chosen)
        if step.working_directory:
            self.scope = replace(self.scope, directory=step.working_directory.text(names))
        if step.name:
            self._name = step.name.text(names)
        if step.save_to:
            # The path is checked here, so that a bad one is found before the work is paid for.
            self._save_to = step.save_to.text(names)
            self.scope.files.target(self._save_to)
            self.scope = replace(self.scope, is_saved=True)
        if step.artifacts:
            globs = paths_within(step.artifacts, names, "artifacts")
            self.watch_artifacts(self.scope.files.root, globs)

    def watch_artifacts(self, root: Path, globs: list[str]) -> None:
        if globs and self.context.artifacts:
            self._keep_artifacts = self.context.artifacts.watch(self.key, root, globs)

    def mark_started(self) -> None:
        if self.launched_at is None:
            self.launched_at = now = self.scheduler.now()
            if self.parent:
                body = self.step.body
                event = StepStarted(
                    now,
                    self.key,
                    self.step.id,
                    self.kind,
                    self._describe_work(),
                    self.item,
                    self.in_loop,
                    self.step.has_rounds,
                    body.display if isinstance(body, JobSpec) else None,
                    self.request,
                )
                self.context.emit(event)

    def _describe_work(self) -> Work:
        has_only_own_item = self.item and len(self.scope.items) == 1
        return Work(self._name, () if has_only_own_item else self.scope.items, self.step.first_line)

    def make_result(self, status: Status) -> Result:
        """Returns a result with the fields that every step has. Callers `replace` the rest."""
        return Result(
            key=self.key,
            step_id=self.step.id,
            kind=self.kind,
            status=status,
            completed_at=self.scheduler.now(),
            launched_at=self.launched_at,
            ready_at=self.ready_at,
            attempts=self.attempts,
            work=self._describe_work(),
            item=self.item,
        )

    def check_assertions(self, result: Result | None, assertions: Sequence[Assertion]) -> None:
        """Raises StepError."""
        if assertions:
            names = with_result(self.scope.names, result) if result else self.scope.names
            check_assertions(assertions, names, self.context.masking.redact)

    def conclude(self, result: Result, *, acceptable: bool = False) -> None:
        """Saves the response and applies the rules, then ends the node.

        `acceptable` says that the result is a failure which a matching `continue` rule may accept.
        """
        try:
            if self.context.mode is Mode.DRY and _is_unknown(result):
                pass
            elif result.status is Status.COMPLETED or acceptable:
                result = self._save_and_apply_rules(result)
            elif result.status is Status.FAILED and self.step.rules:
                self._abort_on_output(result)
        except StepError as error:
            result = replace(result, status=Status.FAILED, error=error.failure, has_own_error=True)
        if result.status is Status.FAILED and result.error:
            if self.severity is Severity.ORDINARY:
                self.severity = severity_of(result.error.code)
            result = self._apply_own_tolerance(result)
        self.end(result)

    def end(self, result: Result, request: dict[str, Json] | None = None) -> None:
        if self.context.mode is Mode.DRY and _is_unknown(result):
            result = _as_unknown(result)
        self.result = result
        if self.parent is None:
            return
        if not (self._keep_artifacts and self.launched_at is not None):
            self._report_end(result, request)
            return
        # Later steps wait for the copy, as they may change the files. A failure does not wait.
        if result.status is Status.FAILED and not result.tolerated:
            self.parent.member_fails(self.position, self.key, self.severity)
        copying = self._keep_artifacts(self.is_beside)
        self.scheduler.when_done(copying, partial(self._artifacts_kept, copying, result, request))
        self._abort_if_asked(result)

    def _artifacts_kept(
        self,
        copying: asyncio.Future[Failure | None],
        result: Result,
        request: dict[str, Json] | None,
    ) -> None:
        error = None if copying.cancelled() else copying.result()
        if error and result.status is Status.COMPLETED:
            result = replace(result, status=Status.FAILED, error=error, has_own_error=True)
            self.result = result = self._apply_own_tolerance(result)
        self._report_end(result, request)

    def _report_end(self, result: Result, request: dict[str, Json] | None) -> None:
        assert self.parent
        if result.status is Status.FAILED and self.parent.would_tolerate(self):
            # This is provisional. If a later failure exceeds the allowance, none is tolerated.
            result = replace(result, tolerated=True)
        fan_out = self.parent.concurrent_group(self.position)
        # A reused result keeps the times of the run that first made it.
        ended_at = max(result.completed_at, self.launched_at or result.ready_at or 0)
        self.context.emit(
            StepEnded(ended_at, result, fan_out, request or self.request, self.in_loop)
        )
        self._abort_if_asked(result)
        self.parent.member_ended(self)

    def _abort_if_asked(self, result: Result) -> None:
        if result.error and result.error.code is Code.ABORTED:
            self.scheduler.stop_now(Stop(StopReason.ABORT, self.key))

    @property
    def tolerates_itself(self) -> bool:
        """On a job or a gate, `tolerate` is about the step itself, not about members."""
        is_single = isinstance(self.step.body, JobSpec | Gate)
        return (
            is_single
            and self.severity is Severity.ORDINARY
            and self.step.tolerance.allowance(1) > 0
        )

    def _apply_own_tolerance(self, result: Result) -> Result:
        has_own_error = result.has_own_error and not result.is_job
        return replace(result, tolerated=self.tolerates_itself, has_own_error=has_own_error)

    def _save_and_apply_rules(self, result: Result) -> Result:
        if result.status is Status.COMPLETED:
            self._save(result)
        if not self.step.rules:
            return result
        self._abort_on_other_versions(result)
        rule = first_match(self.step.rules, result, self.scope.names)
        if rule is None:
            return result
        if rule.aborts:
            raise self._abort(rule, result)
        if rule.message and (text := rule.message.text(with_result(self.scope.names, result))):
            self.context.emit(Notice(f"{self.key}: {text}"))
        if result.status is Status.FAILED:
            result = accepted(result)
            self._save(result)
        return result

    def _abort_on_output(self, result: Result) -> None:
        is_ordinary = result.error and severity_of(result.error.code) is Severity.ORDINARY
        if is_ordinary and (rule := abort_of_failed(self.step.rules, result, self.scope.names)):
            raise self._abort(rule, result)

    def other_versions(self, result: Result) -> Iterable[Result]:
        """Returns `Division.other_versions`. Only a step with members can have any."""
        return ()

    def _abort_on_other_versions(self, result: Result) -> None:
        """Applies the abort rules to each shard's version of a result, since `merge` keeps one."""
        for version in self.other_versions(result):
            rule = first_match(self.step.rules, version, self.scope.names)
            if rule and rule.aborts:
                raise self._abort(rule, version)

    def _abort(self, rule: Rule, result: Result) -> StepError:
        message = ""
        # If the message's template fails, the run must still abort: that error could be tolerated.
        with suppress(StepError):
            names = with_result(self.scope.names, result)
            message = rule.message.text(names) if rule.message else ""
        return StepError(Code.ABORTED, message or "an on_result rule aborted the run")

    def _save(self, result: Result) -> None:
        path, context = self._save_to, self.context
        if path is not None and response_of(result) is not None:
            files, excerpt = self.scope.files, context.masking.excerpt
            self.state.saves.save(files, path, result, self.is_beside, excerpt)
        elif path is not None and context.mode is not Mode.DRY:
            context.emit(Notice(f"{self.key} has no response, so {path} is not written", True))

    def dismissed_result(self, why: Dismissal) -> Result:
        """Ends the steps within a node that does not run, and returns the node's own result."""
        members = self._dismiss_members(why)
        result = self.make_result(why.status)
        return replace(
            result, members=members, error=why.error, stop=why.stop, skip_reason=why.skip_reason
        )

    def _dismiss_members(self, why: Dismissal) -> tuple[Result, ...]:
        return unstarted_members(
            self.step,
            self.key,
            why,
            self.scheduler.now(),
            self.context.emit,
            self.in_loop,
            self.scope.items,
        )


def why_unselected(node: Node) -> str:
    """A step that its `if` leaves out again has the result that it would have in a whole run."""
    with suppress(StepError):
        condition = node.step.condition if node.selection.is_needed else None
        if condition and not condition.expression.holds(node.scope.names):
            return CONDITION_IS_FALSE
    return NOT_SELECTED


def _is_unknown(result: Result) -> bool:
    """Whether a dry run cannot know this result, or that of one of its members."""
    is_own = result.error is not None and result.error.code is Code.NOT_KNOWN
    return is_own or result.is_unknown or any(member.is_unknown for member in result.members)


def _as_unknown(result: Result) -> Result:
    """Marks the result as unknown. It counts as completed, so that the dry run goes on."""
    error = result.error
    if error and error.code is Code.NOT_KNOWN:
        result = replace(result, status=Status.COMPLETED, error=None, skip_reason=error.message)
    return replace(result, is_unknown=True)


def _timeout_of(step: Step, names: Names) -> float:
    assert step.late_timeout
    value = step.late_timeout.value(names)
    try:
        # A sub-plan's own timeout still holds.
        return min(duration_from(value), step.timeout or math.inf)
    except ValueError as error:
        raise TemplateError(f"'timeout' must be {error}, not {describe(value)}") from None


def planned_list(
    now: float, key: str, step: Step, items: tuple[Item, ...], *, in_loop: bool
) -> StepsPlanned:
    """Returns the event that announces the members of a list."""
    assert step.members
    steps = step.members.steps
    keys = [member_key(key, member.id) for member in steps]
    kinds = [member.kind for member in steps]
    work = [
        Work(None, items, member.name.source if member.name else member.first_line)
        for member in steps
    ]
    jobs = sum(isinstance(member.body, JobSpec) for member in steps)
    return StepsPlanned(now, key, step.kind, keys, jobs, in_loop, kinds=kinds, work=work)


def unstarted_members(
    step: Step,
    key: str,
    why: Dismissal,
    now: float,
    emit: Callable[[StepsPlanned | StepEnded], None],
    in_loop: bool,
    items: tuple[Item, ...] = (),
) -> tuple[Result, ...]:
    """Announces and ends every step within a list that never starts. Returns its members."""
    if step.members is None:
        return ()
    emit(planned := planned_list(now, key, step, (), in_loop=in_loop))
    results = []
    for member, inner_key in zip(step.members.steps, planned.keys, strict=True):
        inner = unstarted_members(member, inner_key, why, now, emit, in_loop, items)
        result = Result(
            key=inner_key,
            step_id=member.id,
            kind=member.kind,
            status=why.status,
            completed_at=now,
            members=inner,
            work=Work(None, items, member.first_line),
            error=why.error,
            stop=why.stop,
            skip_reason=why.skip_reason,
        )
        emit(StepEnded(now, result, key if step.kind is Kind.PARALLEL else None, None, in_loop))
        results.append(result)
    return tuple(results)
