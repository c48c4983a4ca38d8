"""A job: its attempts, their timeouts, and the waits between them."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from ci_parallel.core.errors import RUNNER_DOWN, Code, Failure, StepError
from ci_parallel.core.events import BugFound, StepRetrying
from ci_parallel.core.jobs import Job, PreparedJob
from ci_parallel.core.plan import JobSpec
from ci_parallel.core.results import AttemptOutput, Status, Stop, Usage, total_usage
from ci_parallel.core.times import format_duration
from ci_parallel.engine.late_values import resolved
from ci_parallel.engine.limits import BudgetMeter, Limiter
from ci_parallel.engine.node import Node, timed_out

_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 30.0
# `Retry-After: 0` is obeyed, but not so eagerly that we would flood the server.
_SHORTEST_RETRY_AFTER = 0.05
# A server that asks for a longer wait would hang the step, so the job fails instead.
_LONGEST_RETRY_AFTER = 600.0


def backoff(retries_so_far: int, jitter: float) -> float:
    ceiling = min(_FIRST_BACKOFF * 2.0 ** min(retries_so_far, 16), _LONGEST_BACKOFF)
    return ceiling * (1 - jitter / 4)


class JobNode(Node):
    """A `run`, `http` or `prompt` step.

    Each attempt is one task, and holds a slot of the run and of every limiter while it runs.
    Between attempts the job holds only its place in its group.
    """

    prepared: PreparedJob | None = None
    limiters: tuple[Limiter, ...] = ()
    task: asyncio.Task[None] | None = None
    _budgets: tuple[BudgetMeter, ...] = ()
    _timer: asyncio.TimerHandle | None = None
    _attempt: AttemptOutput | None = None
    _usage: Usage | None = None
    _retries = 0
    _attempt_began = 0.0
    # Why the task in flight was cancelled.
    _interruption: Stop | StepError | None = None
    _stop: Stop | None = None

    @property
    def spec(self) -> JobSpec:
        assert isinstance(self.step.body, JobSpec)
        return self.step.body

    @property
    def request(self) -> dict[str, Any] | None:
        return self.prepared.request if self.prepared else None

    def prepare(self) -> bool:
        """Fill in the templates. If that fails, so has the job."""
        try:
            self.enter()
            self._prepare_attempts()
        except StepError as error:
            self.fail_to_start(error.failure)
            return False
        return True

    def _prepare_attempts(self) -> None:
        assert self.parent
        spec = self.spec
        if spec.late_values or spec.runner_choice:
            spec = resolved(spec, self.scope)
        self.prepared = self.context.runner.prepare(Job(self.key, self.step, spec, self.scope))
        self.limiters = self.parent.limiters + self.scheduler.jobs.limiters_for(
            self.prepared.limits
        )
        if self.prepared.paid:
            self._budgets = self.parent.budgets

    def is_admissible(self) -> bool:
        """A job whose runner is down or whose budget is spent is admitted at once, to fail."""
        return all(limiter.is_open for limiter in self.limiters) or self._rejection() is not None

    def launch(self) -> None:
        """Start an attempt. The scheduler has found room under every limit."""
        assert self.prepared
        self.mark_started()
        if rejection := self._rejection():
            self._finish(Status.FAILED, error=rejection)
            return
        for limiter in self.limiters:
            limiter.take()
        if self.scope.on_new_work and not self.prepared.is_reused:
            self.scope.on_new_work()
        self.attempts += 1
        self._attempt_began = self.scheduler.now()
        self._attempt = AttemptOutput()
        self._interruption = None
        self.task = self.scheduler.jobs.start(self, self.prepared.run(self._attempt))
        if timeout := self.timeout or self.prepared.default_timeout:
            self._timer = self.scheduler.later(timeout, partial(self._time_out, self.task, timeout))

    def stop(self, stop: Stop) -> None:
        if self.result:
            return
        self._stop = self._stop or stop
        if self.task:
            self.interrupt(stop)
        else:
            self._cancel(stop)

    def interrupt(self, why: Stop | StepError) -> None:
        """Only the first cause counts. A task that has already finished keeps its own result."""
        if self.task and not self._interruption and not self.task.done():
            self._interruption = why
            self.task.cancel()
            self.scheduler.end_turn()

    def attempt_ended(self) -> None:
        assert self.prepared
        assert self.task
        assert self._attempt
        task, self.task = self.task, None
        self._clear_timer()
        error = self._error_of(task)
        for limiter in self.limiters:
            limiter.release(succeeded=error is None)
        if usage := self._attempt.usage:
            self._usage = total_usage([self._usage, usage]) if self._usage else usage
            for budget in self._budgets:
                budget.charge(usage)

        if not self.prepared.is_reused:
            self._attempt.duration_ms = round((self.scheduler.now() - self._attempt_began) * 1000)
        if error is None and self.step.assertions:
            error = self._assertion_error()
        if error is None:
            self._attempt.fingerprint = (
                None if self._attempt.changed_files else self.prepared.fingerprint
            )
            self._finish(Status.COMPLETED)
        elif isinstance(error, Stop):
            self._cancel(error)
        else:
            self._retry_or_fail(error)

    def _assertion_error(self) -> StepError | None:
        assert self.prepared
        assert self._attempt
        result = self.make_result(Status.COMPLETED, last_attempt=self._attempt, usage=self._usage)
        try:
            self.check_assertions(result, self.step.assertions)
        except StepError as error:
            is_false = error.failure.code is Code.ASSERTION_FAILED
            error.transient = is_false and self.spec.retries_assertions
            self._attempt.fingerprint = None
            if is_false and self.prepared.is_reused:
                # The stored answer was given under other assertions, so the job gets a real try.
                self.attempts, self._usage, self._attempt, error.free_retry = 0, None, None, True
                self._prepare_attempts()
            return error
        return None

    def _error_of(self, task: asyncio.Task[None]) -> Stop | StepError | None:
        if task.cancelled():
            return self._interruption or StepError(Code.INTERNAL_ERROR, "cancelled from outside")
        error = task.exception()
        if error is None or isinstance(error, StepError):
            return error
        self.context.emit(BugFound(self.key, error))
        return StepError(
            Code.INTERNAL_ERROR,
            f"a bug in ci-parallel: {error!r}; please report it with traceback.txt",
        )

    def _retry_or_fail(self, error: StepError) -> None:
        assert self.prepared
        failure = error.failure
        runner_limiters = self.scheduler.jobs.limiters_for(self.prepared.limits)
        if failure.code in RUNNER_DOWN:
            self.scheduler.jobs.disable(runner_limiters, failure)

        asked = error.retry_after or 0
        if asked > _LONGEST_RETRY_AFTER:
            message = (
                f"{failure.message} (it asks for a wait of {format_duration(asked)}: too long)"
            )
            self._finish(Status.FAILED, error=Failure(failure.code, message))
            return
        delay = 0.0 if error.free_retry else backoff(self._retries, self.context.jitter())
        if error.retry_after is not None:
            asked = max(asked, _SHORTEST_RETRY_AFTER)
            delay = asked if error.throttled else max(delay, asked)
        if error.throttled:
            # The job waits exactly as long as its runner pauses, so it is the first to go on.
            for limiter in runner_limiters[-1:]:
                limiter.throttle(delay)

        allowed = self.prepared.default_retries if self.spec.retries is None else self.spec.retries
        if not error.free_retry and not (error.transient and self._retries < allowed):
            self._finish(Status.FAILED, error=failure)
        elif self._stop:
            self._cancel(self._stop)
        else:
            self._retries += not error.free_retry
            now = self.scheduler.now()
            self.context.emit(
                StepRetrying(now, self.key, self.step.id, self.kind, self.attempts, failure, delay)
            )
            self._timer = self.scheduler.jobs.retry_later(self, delay)

    def _time_out(self, task: asyncio.Task[None], timeout: float) -> None:
        if task is self.task and self.prepared:
            code, message = timed_out(timeout)
            if self.prepared.waiting_for:
                message += f", {self.prepared.waiting_for}"
            self.interrupt(StepError(code, message, transient=True))

    def _rejection(self) -> Failure | None:
        for limiter in self.limiters:
            if limiter.fatal_error:
                return limiter.fatal_error
        for budget in self._budgets:
            if spent := budget.spent:
                return spent
        return None

    def _cancel(self, stop: Stop) -> None:
        self._finish(Status.CANCELLED, error=stop.error, stop=stop)

    def _finish(self, status: Status, **why: Any) -> None:
        self._clear_timer()
        self.scheduler.jobs.cancel_retry(self)
        if self._attempt and self._attempt.export:
            self.exports = (self._attempt.export,)
        if self._attempt and (conversation := self._attempt.conversation):
            self.conversations = {conversation.runner: conversation}
        result = self.make_result(status, last_attempt=self._attempt, usage=self._usage, **why)
        if self._attempt and self._attempt.original:
            result = result._replace(**self._attempt.original._asdict())
        self.conclude(result)

    def _clear_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None
