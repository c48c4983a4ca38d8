"""One step, or one item of a loop, on its way from pending to exactly one result."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from ci_parallel.core.errors import Code, Failure, StepError
from ci_parallel.core.events import StepEnded, StepsPlanned, StepStarted
from ci_parallel.core.jobs import Scope
from ci_parallel.core.merging import exact_bytes_of, response_of
from ci_parallel.core.plan import JobSpec, Rule, Step
from ci_parallel.core.results import Export, Item, Result, Status, Stop, StopReason, accepted
from ci_parallel.core.templates.template import render
from ci_parallel.core.times import format_duration
from ci_parallel.engine.failures import Severity, severity_of
from ci_parallel.engine.rules import abort_of_failed, first_match, names_for_rules

if TYPE_CHECKING:
    from ci_parallel.engine.group import Group
    from ci_parallel.engine.scheduler import Scheduler


def member_key(group: str, step_id: str) -> str:
    return f"{group}/{step_id}" if group else step_id


def count_jobs(steps: tuple[Step, ...]) -> int:
    return sum(isinstance(step.body, JobSpec) for step in steps)


class Node:
    # Until a node is told otherwise, these class-level values stand, which keeps it cheap to make.
    result: Result | None = None
    launched_at: float | None = None
    severity = Severity.ORDINARY
    exports: tuple[Export, ...] = ()
    attempts = 0
    # Has `if: always()`.
    is_cleanup = False
    _name: str | None = None
    _save_to: str | None = None

    def __init__(
        self,
        scheduler: Scheduler,
        parent: Group | None,
        position: int,
        key: str,
        step: Step,
        scope: Scope,
        item: Item | None = None,
    ) -> None:
        self.scheduler = scheduler
        self.parent = parent
        self.position = position
        self.key = key
        self.step = step
        self.kind = step.kind
        self.scope = scope
        self.item = item
        self.ready_at = scheduler.now()

    @property
    def request(self) -> dict[str, Any] | None:
        return None

    def stop(self, stop: Stop) -> None:
        """Cancel a node that has not started. Subclasses know how to cancel one that has."""
        self._dismiss(Status.CANCELLED, error=Failure(Code.CANCELLED, stop.message), stop=stop)

    def skip(self, reason: str) -> None:
        self._dismiss(Status.SKIPPED, skip_reason=reason)

    def fail_to_start(self, failure: Failure) -> None:
        self.mark_started()
        members = self._dismiss_members(
            Status.SKIPPED, skip_reason=f"{self.key or 'the plan'} failed"
        )
        self.conclude(self.ended(Status.FAILED, error=failure, has_own_error=True, members=members))

    def enter(self) -> None:
        """Add the step's own settings to its scope. Raises StepError."""
        step = self.step
        if step.env:
            env = render(dict(step.env), self.scope.names)
            self.scheduler.on_variables(env)
            self.scope = with_env(self.scope, env)
        names = self.scope.names
        if step.working_directory:
            self.scope = self.scope._replace(directory=step.working_directory.text(names))
        if step.name:
            self._name = step.name.text(names)
        if step.save_to:
            # Checked now, so that a bad path is found before the work is paid for.
            self._save_to = step.save_to.text(names)
            self.scheduler.files.target(self._save_to)

    def mark_started(self) -> None:
        if self.launched_at is None:
            self.launched_at = now = self.scheduler.now()
            if self.parent:
                event = StepStarted(now, self.key, self.step.id, self.kind, self._name, self.item)
                self.scheduler.emit(event)

    def ended(self, status: Status, **fields: Any) -> Result:
        return Result(
            self.key,
            self.step.id,
            self.kind,
            status,
            self.scheduler.now(),
            self.launched_at,
            self.ready_at,
            self.attempts,
            self._name,
            self.item,
            **fields,
        )

    def conclude(self, result: Result, *, acceptable: bool = False) -> None:
        """Save the response and apply the rules, then end.

        `acceptable`: the result is a failure that a matching `continue` rule may accept.
        """
        try:
            if result.status is Status.COMPLETED or acceptable:
                result = self._save_and_apply_rules(result)
            elif result.status is Status.FAILED and self.step.rules:
                self._abort_on_output(result)
        except StepError as error:
            result = result._replace(status=Status.FAILED, error=error.failure, has_own_error=True)
        if result.status is Status.FAILED and result.error:
            if self.severity is Severity.ORDINARY:
                self.severity = severity_of(result.error.code)
            result = self._apply_own_tolerance(result)
        self.end(result)

    def end(self, result: Result, request: dict[str, Any] | None = None) -> None:
        self.result = result
        if self.parent is None:
            return
        if result.status is Status.FAILED and self.parent.would_tolerate(self):
            # True for now: one failure too many takes the mark away again.
            result = result._replace(tolerated=True)
        fan_out = self.parent.concurrent_group(self.position)
        # A reused result keeps the times of the run that first made it.
        at = max(result.completed_at, self.launched_at or result.ready_at or 0)
        self.scheduler.emit(StepEnded(at, result, fan_out, request or self.request))
        if result.error and result.error.code is Code.ABORTED:
            self.scheduler.stop_now(Stop(StopReason.ABORT, self.key))
        self.parent.member_ended(self)

    def _apply_own_tolerance(self, result: Result) -> Result:
        return result

    def _save_and_apply_rules(self, result: Result) -> Result:
        if result.status is Status.COMPLETED:
            self._save(result)
        if not self.step.rules:
            return result
        rule = first_match(self.step.rules, result, self.scope.names)
        if rule is None:
            return result
        if rule.aborts:
            raise self._abort(rule, result)
        if rule.message and (text := rule.message.text(names_for_rules(result, self.scope.names))):
            self.scheduler.notice(f"{self.key}: {text}")
        if result.status is Status.FAILED:
            result = accepted(result)
            self._save(result)
        return result

    def _abort_on_output(self, result: Result) -> None:
        is_ordinary = result.error and severity_of(result.error.code) is Severity.ORDINARY
        if is_ordinary and (rule := abort_of_failed(self.step.rules, result, self.scope.names)):
            raise self._abort(rule, result)

    def _abort(self, rule: Rule, result: Result) -> StepError:
        message = ""
        # An error in the message could be tolerated, and must not take the abort's place.
        with suppress(StepError):
            names = names_for_rules(result, self.scope.names)
            message = rule.message.text(names) if rule.message else ""
        return StepError(Code.ABORTED, message or "an on_result rule aborted the run")

    def _save(self, result: Result) -> None:
        if self._save_to is not None and response_of(result) is not None:
            self.scheduler.files.save(self._save_to, exact_bytes_of(result))

    def _dismiss(self, status: Status, **why: Any) -> None:
        self.end(self.ended(status, members=self._dismiss_members(status, **why), **why))

    def _dismiss_members(self, status: Status, **why: Any) -> tuple[Result, ...]:
        return unstarted_members(
            self.step, self.key, status, self.scheduler.now(), self.scheduler.emit, **why
        )


def unstarted_members(
    step: Step,
    key: str,
    status: Status,
    now: float,
    emit: Callable[[StepsPlanned | StepEnded], None],
    **why: Any,
) -> tuple[Result, ...]:
    """The steps within a group that never starts get their one result too."""
    if step.members is None:
        return ()
    steps = step.members.steps
    keys = [member_key(key, member.id) for member in steps]
    emit(StepsPlanned(now, key, step.kind, keys, count_jobs(steps)))
    results = []
    for member, inner_key in zip(steps, keys, strict=True):
        inner = unstarted_members(member, inner_key, status, now, emit, **why)
        result = Result(inner_key, member.id, member.kind, status, now, members=inner, **why)
        emit(StepEnded(now, result, key if step.kind == "parallel" else None, None))
        results.append(result)
    return tuple(results)


def timed_out(seconds: float) -> Failure:
    return Failure(Code.TIMEOUT, f"timed out after {format_duration(seconds)}")


def with_env(scope: Scope, env: dict[str, Any]) -> Scope:
    names = {**scope.names, "env": {**scope.names["env"], **env}}
    return scope._replace(names=names, env={**scope.env, **env})
