"""One step, or one item of a loop, on its way from pending to exactly one result."""

from __future__ import annotations

from typing import TYPE_CHECKING, Any

from ci_parallel.core.errors import Code, Failure, StepError
from ci_parallel.core.events import StepEnded, StepsPlanned, StepStarted
from ci_parallel.core.jobs import Scope
from ci_parallel.core.merging import response_of
from ci_parallel.core.plan import Step, Work
from ci_parallel.core.results import Export, Item, Result, Status, Stop, StopReason, forgiven
from ci_parallel.core.templates import render
from ci_parallel.core.times import format_duration
from ci_parallel.core.views import ResultView
from ci_parallel.engine.rules import first_match
from ci_parallel.engine.tally import Severity, severity_of

if TYPE_CHECKING:
    from ci_parallel.engine.group import Group
    from ci_parallel.engine.scheduler import Scheduler


def member_key(group: str, step_id: str) -> str:
    return f"{group}/{step_id}" if group else step_id


def count_jobs(steps: tuple[Step, ...]) -> int:
    return sum(isinstance(step.body, Work) for step in steps)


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
        run: Scheduler,
        parent: Group | None,
        position: int,
        key: str,
        step: Step,
        scope: Scope,
        item: Item | None = None,
    ) -> None:
        self.run = run
        self.parent = parent
        self.position = position
        self.key = key
        self.step = step
        self.kind = step.kind
        self.scope = scope
        self.item = item
        self.ready_at = run.now()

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
            self.step, self.key, Status.SKIPPED, skip_reason=f"{self.key or 'the plan'} failed"
        )
        self.conclude(self.ended(Status.FAILED, error=failure, own_fault=True, members=members))

    def enter(self) -> None:
        """Add the step's own settings to its scope. Raises StepError."""
        step = self.step
        if step.env:
            self.scope = with_env(self.scope, render(dict(step.env), self.scope.names))
        names = self.scope.names
        if step.working_directory:
            self.scope = self.scope._replace(directory=step.working_directory.text(names))
        if step.name:
            self._name = step.name.text(names)
        if step.save_to:
            # Checked now, so that a bad path is found before the work is paid for.
            self._save_to = step.save_to.text(names)
            self.run.files.target(self._save_to)

    def mark_started(self) -> None:
        if self.launched_at is None:
            self.launched_at = now = self.run.now()
            if self.parent:
                event = StepStarted(now, self.key, self.step.id, self.kind, self._name, self.item)
                self.run.emit(event)

    def ended(self, status: Status, **fields: Any) -> Result:
        return Result(
            self.key,
            self.step.id,
            self.kind,
            status,
            self.run.now(),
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
        if result.status is Status.COMPLETED or acceptable:
            try:
                result = self._save_and_judge(result)
            except StepError as error:
                result = result._replace(status=Status.FAILED, error=error.failure, own_fault=True)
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
        self.run.emit(StepEnded(result.completed_at, result, fan_out, request or self.request))
        if result.error and result.error.code is Code.ABORTED:
            self.run.stop_now(Stop(StopReason.ABORT, self.key))
        self.parent.member_ended(self)

    def _apply_own_tolerance(self, result: Result) -> Result:
        return result

    def _save_and_judge(self, result: Result) -> Result:
        if result.status is Status.COMPLETED:
            self._save(result)
        if not self.step.rules:
            return result
        view = ResultView(result, self.run.files)
        match = first_match(self.step.rules, self.step.id, view, self.scope.names)
        if match is None:
            return result
        rule, message = match
        if rule.aborts:
            raise StepError(Code.ABORTED, message or "an on_result rule aborted the run")
        if message:
            self.run.notice(f"{self.key}: {message}")
        if result.status is Status.FAILED:
            members = tuple(map(forgiven, result.members))
            result = result._replace(status=Status.COMPLETED, error=None, members=members)
            self._save(result)
        return result

    def _save(self, result: Result) -> None:
        if self._save_to is not None and (response := response_of(result)) is not None:
            self.run.files.save(self._save_to, response)

    def _dismiss(self, status: Status, **why: Any) -> None:
        members = self._dismiss_members(self.step, self.key, status, **why)
        self.end(self.ended(status, members=members, **why))

    def _dismiss_members(
        self, step: Step, key: str, status: Status, **why: Any
    ) -> tuple[Result, ...]:
        """The steps within a group that never starts get their one result too."""
        if step.members is None:
            return ()
        steps, now = step.members.steps, self.run.now()
        keys = [member_key(key, member.id) for member in steps]
        self.run.emit(StepsPlanned(now, key, step.kind, keys, count_jobs(steps)))
        results = []
        for member, inner_key in zip(steps, keys, strict=True):
            inner = self._dismiss_members(member, inner_key, status, **why)
            result = Result(inner_key, member.id, member.kind, status, now, members=inner, **why)
            self.run.emit(StepEnded(now, result, key if step.kind == "parallel" else None, None))
            results.append(result)
        return tuple(results)


def timed_out(seconds: float) -> Failure:
    return Failure(Code.TIMEOUT, f"timed out after {format_duration(seconds)}")


def with_env(scope: Scope, env: dict[str, Any]) -> Scope:
    names = {**scope.names, "env": {**scope.names["env"], **env}}
    return scope._replace(names=names, env={**scope.env, **env})
