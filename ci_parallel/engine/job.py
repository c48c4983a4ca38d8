"""A job: its attempts, their timeouts, and the waits between them."""

from __future__ import annotations

import asyncio
from functools import partial

from ci_parallel.core.attempts import UNCACHED, AttemptOutput, Usage, total_usage
from ci_parallel.core.errors import RUNNER_DOWN, Code, Failure, StepError, TemplateError
from ci_parallel.core.events import BugFound, Notice, StepRetrying
from ci_parallel.core.results import JobDetails, Kind, Status, Stop
from ci_parallel.core.structs import replace
from ci_parallel.core.units import format_duration
from ci_parallel.core.values import Json, describe, one_of, to_text
from ci_parallel.engine.failures import timed_out
from ci_parallel.engine.limits import BudgetMeter, Limiter, Reservation, RunnerHealth
from ci_parallel.engine.node import Node
from ci_parallel.plan.jobs import Job, Limit, PreparedJob, Scope
from ci_parallel.plan.steps import JobSpec, RunnerChoice, RunnerSpec

_FIRST_BACKOFF = 0.5
_LONGEST_BACKOFF = 30.0
# `Retry-After: 0` is obeyed, but not so eagerly that we would flood the server.
_SHORTEST_RETRY_AFTER = 0.05
# A server that asks for a longer wait would hang the step, so the job fails instead.
_LONGEST_RETRY_AFTER = 600.0


class JobNode(Node):
    """A `run`, `http`, `prompt` or `findings` step.

    Each attempt is one task, and holds a slot of the run and of every limiter while it runs.
    Between attempts the job holds only its place in its group.
    """

    prepared: PreparedJob | None = None
    limiters: tuple[Limiter, ...] = ()
    task: asyncio.Task[None] | None = None
    _budgets: tuple[BudgetMeter, ...] = ()
    _reservation: Reservation | None = None
    _backoff: asyncio.TimerHandle | None = None
    _timeout_timer: asyncio.TimerHandle | None = None
    _in_flight: AttemptOutput
    # The last attempt that has ended. An unusable stored answer does not count as one.
    _attempt: AttemptOutput | None = None
    _usage: Usage | None = None
    _retries = 0
    # Whether an attempt was retried for a reason other than a rate limit.
    _was_retried = False
    _attempt_began = 0.0
    # Why the task in flight was cancelled.
    _interruption: Stop | StepError | None = None
    _stop: Stop | None = None
    # The job as the plan has it.
    _spec: JobSpec
    # The job with its late values filled in, and with the runner whose turn it is.
    _current: JobSpec
    # The health of that runner. It is tracked only if there is another to fall back on.
    _health: RunnerHealth | None = None

    @property
    def request(self) -> dict[str, Json] | None:
        return self.prepared.request if self.prepared else None

    def prepare(self) -> bool:
        """Fills in the templates. If that fails, it ends the job and returns False."""
        try:
            self.enter()
            assert isinstance(self.step.body, JobSpec)
            self._spec = spec = self.step.body
            is_late = spec.late_values or spec.runner_choice
            self._prepare_attempts(_resolved(spec, self.scope) if is_late else spec)
        except StepError as error:
            self.fail_to_start(error.failure)
            return False
        return True

    def _prepare_attempts(self, spec: JobSpec) -> None:
        assert self.parent
        self._current = spec
        self.prepared = self.context.runner.prepare(Job(self.key, self.step, spec, self.scope))
        limits = self.prepared.limits
        if spec.lock and (name := spec.lock.value(self.scope.names)) not in (None, ""):
            limits = (Limit(f"lock {to_text(name)}", 1, varies_by_item=True), *limits)
        self.limiters = self.parent.limiters + self.scheduler.jobs.limiters_for(limits)
        self._budgets = self.parent.budgets if self.prepared.paid else ()
        has_next = spec.fallbacks and not self.prepared.is_reused
        self._health = self.scheduler.jobs.health_of(self.prepared.limits) if has_next else None

    def is_admissible(self) -> bool:
        """A job whose runner is down or whose budget is spent is admitted at once, to fail."""
        for limiter in self.limiters:
            if not limiter.is_open:
                return self._rejection() is not None or self._skips_runner()
        for budget in self._budgets:
            if not budget.has_room:
                return self._rejection() is not None
        return True

    def launch(self) -> None:
        """Start an attempt. The scheduler has found room under every limit."""
        assert self.prepared
        self.mark_started()
        if self._health and self._skips_runner():
            self._fall_back()
            return
        if rejection := self._rejection():
            self._finish(Status.FAILED, error=rejection)
            return
        if self._health:
            self._health.attempt_started()
        for limiter in self.limiters:
            limiter.take()
        if self._budgets:
            self._reservation = Reservation(self._budgets, self.step.id, self.prepared)
        if self.scope.on_new_work and not self.prepared.is_reused:
            self.scope.on_new_work()
        self.attempts += 1
        self._attempt_began = self.scheduler.now()
        self._in_flight = AttemptOutput()
        self._interruption = None
        self.task = self.scheduler.jobs.start(self, self.prepared.run(self._in_flight))
        if seconds := self.timeout or self.prepared.default_timeout:
            self._timeout_timer = self.scheduler.later(seconds, partial(self._time_out, seconds))

    def stop(self, stop: Stop) -> None:
        if self.result:
            return
        self._stop = self._stop or stop
        if self.task:
            self.interrupt(stop)
        else:
            self._cancel(stop)

    def interrupt(self, why: Stop | StepError) -> None:
        """Cancels the attempt in flight.

        Only the first cause counts. A task that has already finished keeps its own result.
        """
        if self.task and not self._interruption and not self.task.done():
            self._interruption = why
            self.task.cancel()
            self.scheduler.end_turn()

    def attempt_ended(self) -> None:
        assert self.task
        task, self.task, attempt = self.task, None, self._in_flight
        error = self._error_of(task)
        self._release(attempt, error, was_interrupted=task.cancelled())
        self._note_end(attempt, error)
        usage = total_usage([self._usage, attempt.usage])
        if error is None:
            error = self._assertion_error(attempt, usage)
        if isinstance(error, StepError) and self._needs_real_attempt(attempt, error):
            self._queue_real_attempt(error.failure)
            return

        self._attempt, self._usage = attempt, usage
        if error is None:
            self._finish(Status.COMPLETED)
        elif isinstance(error, Stop):
            self._cancel(error)
        else:
            self._retry_or_fail(error)

    def _release(
        self, attempt: AttemptOutput, error: Stop | StepError | None, *, was_interrupted: bool
    ) -> None:
        """Gives back the timer, the slots and the share of the budget that the attempt held."""
        if self._timeout_timer:
            self._timeout_timer.cancel()
        for limiter in self.limiters:
            limiter.release(succeeded=error is None)
        if self._reservation:
            self._reservation.settle(attempt, self.context.emit, was_interrupted=was_interrupted)
            self._reservation = None

    def _note_end(self, attempt: AttemptOutput, error: Stop | StepError | None) -> None:
        """Books the attempt's usage, and adds to its output what only the engine knows."""
        assert self.prepared
        if attempt.usage and not self.prepared.is_reused:
            self.state.usages.append(attempt.usage)
            if attempt.usage.cost_usd is None and (error is None or attempt.usage.tokens):
                self.state.has_unpriced = True
        if self._health and not isinstance(error, Stop) and not (error and error.is_outage):
            self._health.answered()
        if not (self.prepared.is_reused or attempt.cache.is_hit):
            attempt.duration_ms = round((self.scheduler.now() - self._attempt_began) * 1000)
        attempt.reuse = replace(attempt.reuse, is_wanted=bool(self._spec.reuse))
        if error is None and not attempt.reuse.changed_files:
            attempt.reuse = replace(
                attempt.reuse,
                fingerprint=self.prepared.fingerprint,
                similar_fingerprint=self.prepared.similar_fingerprint,
            )

    def _assertion_error(self, attempt: AttemptOutput, usage: Usage | None) -> StepError | None:
        if not self.step.assertions:
            return None
        result = replace(self.make_result(Status.COMPLETED), last_attempt=attempt, usage=usage)
        try:
            self.check_assertions(result, self.step.assertions)
        except StepError as error:
            # A rejected reply is an answer too. If each resume asked again for only those, a noisy
            # model would in the end pass any assertion.
            if self.kind is not Kind.PROMPT:
                attempt.reuse = replace(attempt.reuse, fingerprint=None)
            is_false = error.failure.code is Code.ASSERTION_FAILED
            return StepError(*error.failure, transient=is_false and self._spec.retries_assertions)
        return None

    def _needs_real_attempt(self, attempt: AttemptOutput, error: StepError) -> bool:
        """Whether the attempt only gave a reused or cached result, which has proved unusable."""
        assert self.prepared
        if error.failure.code is not Code.ASSERTION_FAILED:
            return self.prepared.is_reused and error.free_retry
        may_ask_again = self.kind is not Kind.PROMPT or bool(error.transient and self._spec.retries)
        return may_ask_again and (self.prepared.is_reused or attempt.cache.is_hit)

    def _queue_real_attempt(self, failure: Failure) -> None:
        assert self.prepared
        self.attempts -= 1
        if self.prepared.is_reused:
            self._prepare_attempts(self._current)
        self._retry_or_fail(StepError(*failure, free_retry=True))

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
            wait = f" (it asks for a wait of {format_duration(asked)}: too long)"
            self._give_up(error, Failure(failure.code, failure.message + wait))
            return
        delay = 0.0 if error.free_retry else backoff(self._retries, self.context.jitter())
        if error.retry_after is not None:
            asked = max(asked, _SHORTEST_RETRY_AFTER)
            delay = asked if error.throttled else max(delay, asked)
        if error.throttled:
            # The job waits exactly as long as its runner pauses, so it is the first to go on.
            for limiter in runner_limiters[-1:]:
                limiter.throttle(delay)

        allowed = (
            self.prepared.default_retries if self._spec.retries is None else self._spec.retries
        )
        is_futile = self._health and self._health.is_down and error.is_outage
        if is_futile or not (error.free_retry or (error.transient and self._retries < allowed)):
            self._give_up(error, failure)
        elif self._stop:
            self._cancel(self._stop)
        else:
            if not error.throttled:  # a throttle is an outage only if it outlasts the retries
                self._count_outage(error)
            if not error.free_retry:
                self._retries += 1
                self._was_retried |= not error.throttled
            self._announce_retry(failure, delay)
            self._backoff = self.scheduler.jobs.retry_later(self, delay)

    def _announce_retry(self, failure: Failure, delay: float) -> None:
        now = self.scheduler.now()
        self.context.emit(
            StepRetrying(
                now,
                self.key,
                self.step.id,
                self.kind,
                self.attempts,
                failure,
                delay,
                self._attempt_began,
            )
        )

    def _give_up(self, error: StepError, failure: Failure) -> None:
        """Stops trying this runner. The job falls back to the next one, or else fails."""
        if not (self._health and error.is_outage):
            self._finish(Status.FAILED, error=failure)
        elif self._stop:
            self._cancel(self._stop)
        else:
            self._count_outage(error)
            note = f"; falling back to '{self._current.fallbacks[0].name}'"
            self._announce_retry(Failure(failure.code, failure.message + note), 0)
            self._fall_back()

    def _count_outage(self, error: StepError) -> None:
        if self._health and error.is_outage and self._health.failed():
            assert self._current.runner
            message = f"the runner '{self._current.runner.name}' is skipped for now: {error}"
            self.context.emit(Notice(message, is_warning=True))

    def _skips_runner(self) -> bool:
        """Whether to go straight to the next runner, because this one is down or has no quota."""
        if self._health is None:
            return False
        rejection = self._rejection()
        return rejection.code is Code.QUOTA if rejection else self._health.is_skipped

    def _fall_back(self) -> None:
        """Moves to the next runner. The job queues again, since that runner has its own limits."""
        try:
            self._prepare_attempts(self._current.with_next_runner())
        except StepError as error:
            self._finish(Status.FAILED, error=error.failure)
            return
        self._retries, self._was_retried = 0, False
        self._backoff = self.scheduler.jobs.retry_later(self, 0)

    def _time_out(self, seconds: float) -> None:
        assert self.prepared
        code, message = timed_out(seconds)
        if self.prepared.waiting_for:
            message += f", {self.prepared.waiting_for}"
        self.interrupt(StepError(code, message, transient=True))

    def _rejection(self) -> Failure | None:
        """The error that every attempt would get: the runner is disabled, or a budget is spent."""
        for limiter in self.limiters:
            if limiter.fatal_error:
                return limiter.fatal_error
        for budget in self._budgets:
            if spent := budget.spent:
                return spent
        return None

    def _cancel(self, stop: Stop) -> None:
        self._finish(Status.CANCELLED, error=stop.error, stop=stop)

    def _finish(
        self, status: Status, error: Failure | None = None, stop: Stop | None = None
    ) -> None:
        if self._backoff:
            self._backoff.cancel()
            self.scheduler.jobs.cancel_retry(self)
        attempt, is_completed = self._attempt, status is Status.COMPLETED
        is_foreseen = error is not None and error.code is Code.NOT_KNOWN
        if attempt and attempt.cache.key and not (is_completed or is_foreseen):
            attempt.cache = replace(attempt.cache, key=UNCACHED)
        if attempt and attempt.process.export:
            self.exports = (attempt.process.export,)
        if attempt and (conversation := attempt.conversation):
            self.conversations = {conversation.runner: conversation}
        runner = None
        if self.prepared and (self._spec.fallbacks or self._spec.runner_choice):
            runner = self.prepared.runner_name
        job = JobDetails(runner, is_flaky=is_completed and self._was_retried)
        result = replace(
            self.make_result(status),
            last_attempt=attempt,
            usage=self._usage,
            error=error,
            stop=stop,
            job=job,
        )
        if attempt and attempt.reuse.timing:
            result = result.with_timing(attempt.reuse.timing)
        self.conclude(result)


def backoff(retries_so_far: int, jitter: float) -> float:
    """Returns the seconds before a retry. They double each time, with up to 25% jitter."""
    ceiling = min(_FIRST_BACKOFF * 2.0 ** min(retries_so_far, 16), _LONGEST_BACKOFF)
    return ceiling * (1 - jitter / 4)


def _resolved(spec: JobSpec, scope: Scope) -> JobSpec:
    """Fills in the runner and the settings that are templates. Raises StepError."""
    details = spec.details
    for late in spec.late_values:
        details = replace(details, **late.convert(late.template.value(scope.names), scope.names))
    runner = (spec.runner_choice and _chosen_runner(spec.runner_choice, scope)) or spec.runner
    if runner is None and spec.kind is Kind.PROMPT:
        raise TemplateError(f"the runner '{scope.chosen_runners[0]}' takes no prompts")
    fallbacks = spec.fallbacks if runner is spec.runner else ()
    return replace(spec, details=details, runner=runner, fallbacks=fallbacks)


def _chosen_runner(choice: RunnerChoice, scope: Scope) -> RunnerSpec | None:
    """Finds the innermost runner named by a template that serves this kind of job."""
    for name in scope.chosen_runners[: choice.depth]:
        if name not in choice.options:
            hint = one_of(name, choice.options, "runners")
            raise TemplateError(f"there is no runner {describe(name)}; {hint}")
        option = choice.options[name]
        if isinstance(option, str):
            raise TemplateError(option)
        if option:
            return option
    return None
