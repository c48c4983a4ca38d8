"""A job: its attempts, their timeouts, and the waits between them."""

from __future__ import annotations

import asyncio
from functools import partial
from typing import Any

from ci_parallel.core.errors import RUNNER_DOWN, Code, Failure, StepError
from ci_parallel.core.events import StepRetrying
from ci_parallel.core.jobs import Call, Job
from ci_parallel.core.plan import Work
from ci_parallel.core.results import Reply, Result, Status, Stop, Usage, total_usage
from ci_parallel.core.times import format_duration
from ci_parallel.engine.failures import Severity
from ci_parallel.engine.limits import Gate, Purse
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
    call: Call | None = None
    gates: tuple[Gate, ...] = ()
    task: asyncio.Task[None] | None = None
    _purses: tuple[Purse, ...] = ()
    _timer: asyncio.TimerHandle | None = None
    _reply: Reply | None = None
    _usage: Usage | None = None
    _retries = 0
    # Why the task in flight was cancelled.
    _interruption: Stop | StepError | None = None
    _stop: Stop | None = None

    @property
    def work(self) -> Work:
        assert isinstance(self.step.body, Work)
        return self.step.body

    @property
    def request(self) -> dict[str, Any] | None:
        return self.call.request if self.call else None

    def prepare(self) -> bool:
        """Fill in the templates. If that fails, so has the job."""
        assert self.parent
        try:
            self.enter()
            self.call = self.run.runner.prepare(Job(self.key, self.step, self.work, self.scope))
        except StepError as error:
            self.fail_to_start(error.failure)
            return False
        self.gates = self.parent.gates + self.run.gates_for(self.call.limits)
        if self.call.paid:
            self._purses = self.parent.purses
        return True

    def is_admissible(self) -> bool:
        """A job that will be refused need not wait its turn to hear so."""
        return all(gate.is_open for gate in self.gates) or self._refusal() is not None

    def launch(self) -> None:
        """Start an attempt. The scheduler has found room under every limit."""
        assert self.call
        self.mark_started()
        if refusal := self._refusal():
            self._finish(Status.FAILED, error=refusal)
            return
        for gate in self.gates:
            gate.take()
        self.attempts += 1
        self._reply = Reply()
        self._interruption = None
        self.task = self.run.start_task(self, self.call.attempt(self._reply))
        if timeout := self.step.timeout or self.call.default_timeout:
            self._timer = self.run.later(timeout, partial(self._time_out, self.task, timeout))

    def stop(self, stop: Stop) -> None:
        if self.result:
            return
        self._stop = self._stop or stop
        if self.task:
            self.interrupt(stop)
        else:
            self._cancel(stop)

    def interrupt(self, why: Stop | StepError) -> None:
        """The first cause stands; a task that has already finished keeps its own result."""
        if self.task and not self._interruption and not self.task.done():
            self._interruption = why
            self.task.cancel()
            self.run.end_turn()

    def attempt_ended(self) -> None:
        assert self.call
        assert self.task
        assert self._reply
        task, self.task = self.task, None
        self._clear_timer()
        error = self._error_of(task)
        for gate in self.gates:
            gate.give_back(succeeded=error is None)
        if usage := self._reply.usage:
            self._usage = total_usage([self._usage, usage]) if self._usage else usage
            for purse in self._purses:
                purse.charge(usage)

        if error is None:
            self._reply.fingerprint = None if self._reply.changed_files else self.call.fingerprint
            self._finish(Status.COMPLETED)
        elif isinstance(error, Stop):
            self._cancel(error)
        else:
            self._retry_or_fail(error)

    def _error_of(self, task: asyncio.Task[None]) -> Stop | StepError | None:
        if task.cancelled():
            return self._interruption or StepError(Code.INTERNAL_ERROR, "cancelled from outside")
        error = task.exception()
        if error is None or isinstance(error, StepError):
            return error
        return StepError(Code.INTERNAL_ERROR, f"a bug in ci-parallel: {error!r}")

    def _retry_or_fail(self, error: StepError) -> None:
        assert self.call
        failure = error.failure
        runner_gates = self.run.gates_for(self.call.limits)
        if failure.code in RUNNER_DOWN:
            self.run.break_gates(runner_gates, failure)

        asked = error.retry_after or 0
        if asked > _LONGEST_RETRY_AFTER:
            message = (
                f"{failure.message} (it asks for a wait of {format_duration(asked)}: too long)"
            )
            self._finish(Status.FAILED, error=Failure(failure.code, message))
            return
        delay = 0.0 if error.free_retry else backoff(self._retries, self.run.jitter())
        if error.retry_after is not None:
            asked = max(asked, _SHORTEST_RETRY_AFTER)
            delay = asked if error.throttled else max(delay, asked)
        if error.throttled:
            # The pause is the wait: the job is first in line when the runner opens again.
            for gate in runner_gates[-1:]:
                gate.throttle(delay)

        allowed = self.call.default_retries if self.work.retries is None else self.work.retries
        if not error.free_retry and not (error.transient and self._retries < allowed):
            self._finish(Status.FAILED, error=failure)
        elif self._stop:
            self._cancel(self._stop)
        else:
            self._retries += not error.free_retry
            now = self.run.now()
            self.run.emit(
                StepRetrying(now, self.key, self.step.id, self.kind, self.attempts, failure, delay)
            )
            self.run.waiting_to_retry[self] = False
            self._timer = self.run.later(delay, self._end_backoff)

    def _end_backoff(self) -> None:
        if self in self.run.waiting_to_retry:
            self.run.waiting_to_retry[self] = True

    def _time_out(self, task: asyncio.Task[None], timeout: float) -> None:
        if task is self.task and self.call:
            code, message = timed_out(timeout)
            if self.call.waiting_for:
                message += f", {self.call.waiting_for}"
            self.interrupt(StepError(code, message, transient=True))

    def _refusal(self) -> Failure | None:
        for gate in self.gates:
            if gate.broken:
                return gate.broken
        for purse in self._purses:
            if spent := purse.spent:
                return spent
        return None

    def _cancel(self, stop: Stop) -> None:
        self._finish(Status.CANCELLED, error=Failure(Code.CANCELLED, stop.message), stop=stop)

    def _finish(self, status: Status, **why: Any) -> None:
        self._clear_timer()
        self.run.waiting_to_retry.pop(self, None)
        if self._reply and self._reply.export:
            self.exports = (self._reply.export,)
        result = self.ended(status, reply=self._reply, usage=self._usage, **why)
        if self._reply and self._reply.original:
            result = result._replace(**self._reply.original._asdict())
        self.conclude(result)

    def _clear_timer(self) -> None:
        if self._timer:
            self._timer.cancel()
            self._timer = None

    def _apply_own_tolerance(self, result: Result) -> Result:
        tolerated = self.severity is Severity.ORDINARY and self.step.tolerance.allowance(1) > 0
        return result._replace(tolerated=tolerated, own_fault=False)
