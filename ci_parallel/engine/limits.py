"""What keeps a ready job from starting, and the jobs that are running under those limits."""

import asyncio
from collections.abc import Callable, Coroutine, Hashable, Sequence
from typing import Any, NamedTuple, Protocol

from ci_parallel.core.attempts import AttemptOutput, Forecast, Usage
from ci_parallel.core.errors import Code, Failure, StepError
from ci_parallel.core.events import Listener, Notice
from ci_parallel.core.structs import replace
from ci_parallel.plan.jobs import Limit, PreparedJob
from ci_parallel.plan.steps import Budget

Later = Callable[[float, Callable[[], None]], asyncio.TimerHandle]

_FAILURES_TO_SKIP = 5
_PROBE_SECONDS = 30.0


# What can keep a ready job from starting: a limit, a runner that is down, or a spent budget.


class Limiter:
    """The state of one Limit: its slots, its pace, and any pause that a server asked for."""

    def __init__(self, limit: Limit, later: Later) -> None:
        self.limit = limit
        self.in_use = 0
        # Set once the runner's key is rejected or its quota is gone.
        self.fatal_error: Failure | None = None
        self._later = later
        self._concurrency = self._full_concurrency = limit.max_parallel or float("inf")
        self._pacing = False
        self._pauses = 0

    @property
    def is_open(self) -> bool:
        return self.in_use < self._concurrency and not self._pacing and not self._pauses

    def take(self) -> None:
        self.in_use += 1
        if self.limit.requests_per_minute:
            # Requests are evenly spaced, because providers enforce "60 a minute" as one a second.
            self._pacing = True
            self._later(60 / self.limit.requests_per_minute, self._end_pacing)

    def release(self, *, succeeded: bool) -> None:
        self.in_use -= 1
        if succeeded and not self._pauses and self._concurrency < self._full_concurrency:
            self._concurrency += 1

    def throttle(self, pause: float) -> None:
        """Halves the concurrency, but only once for a burst of 429s."""
        if not self._pauses:
            self._concurrency = max(1, min(self._concurrency, self.in_use + 1) // 2)
        self._pauses += 1
        self._later(pause, self._end_pause)

    def _end_pacing(self) -> None:
        self._pacing = False

    def _end_pause(self) -> None:
        self._pauses -= 1


class RunnerHealth:
    """Tells whether a runner is worth trying, for jobs that have another to fall back on.

    After several outages in a row the runner is down. One job at a time then probes it.
    """

    def __init__(self, later: Later) -> None:
        self._later = later
        self._failures = 0
        self._is_probe_due = False

    @property
    def is_down(self) -> bool:
        return self._failures >= _FAILURES_TO_SKIP

    @property
    def is_skipped(self) -> bool:
        return self.is_down and not self._is_probe_due

    def attempt_started(self) -> None:
        if self.is_down:
            self._wait_for_probe()

    def answered(self) -> None:
        self._failures = 0

    def failed(self) -> bool:
        """Counts an outage. Returns whether it is the one that takes the runner down."""
        self._failures += 1
        if self._failures == _FAILURES_TO_SKIP:
            self._wait_for_probe()
        return self._failures == _FAILURES_TO_SKIP

    def _wait_for_probe(self) -> None:
        self._is_probe_due = False
        self._later(_PROBE_SECONDS, self._allow_probe)

    def _allow_probe(self) -> None:
        self._is_probe_due = True


class Amount(NamedTuple):
    tokens: float = 0
    usd: float = 0

    @classmethod
    def of(cls, usage: Usage) -> "Amount":
        return cls(usage.tokens, usage.cost_usd or 0)

    def plus(self, other: "Amount", times: float = 1) -> "Amount":
        usd = round(self.usd + other.usd * times, 10)
        return Amount(round(self.tokens + other.tokens * times), usd)

    def at_least(self, other: "Amount") -> "Amount":
        return Amount(max(self.tokens, other.tokens), max(self.usd, other.usd))


class BudgetMeter:
    """What has been spent of one budget, and what the calls in flight may still spend.

    A call starts only while the two together are below the budget. So if no call uses more than
    was reserved for it, only the last one to start can pass the budget.
    """

    def __init__(self, budget: Budget, shares: int = 1) -> None:
        self._budget = budget
        self._shares = shares
        self._spent = self._reserved = Amount()
        self._in_flight = 0
        # By caller: its number of replies, and the most that one used beyond what was known.
        self._history: dict[Hashable, tuple[int, Amount]] = {}
        self._has_estimated = self._has_told_overrun = False

    @property
    def has_room(self) -> bool:
        return not self._in_flight or not self._reached_by(self._spent.plus(self._reserved))

    def reserve(self, caller: Hashable, forecast: Forecast) -> Amount:
        """Sets aside the most that a call is expected to use, and returns that amount.

        The forecast's guess counts for less with each reply, but never drops out at once, because
        short replies tend to come first. At least twice the largest excess so far is reserved.
        """
        replies, excess = self._history.get(caller, (0, Amount()))
        guess = Amount().plus(Amount.of(forecast.guessed), 1 / (1 + replies))
        amount = Amount.of(forecast.known).plus(guess.at_least(excess.plus(excess)))
        self._reserved = self._reserved.plus(amount)
        self._in_flight += 1
        return amount

    def release(self, amount: Amount) -> None:
        self._reserved = self._reserved.plus(amount, -1)
        self._in_flight -= 1

    def charge(self, usage: Usage) -> None:
        self._spent = self._spent.plus(Amount.of(usage))

    def learn(self, caller: Hashable, forecast: Forecast, usage: Usage) -> None:
        """Notes how much a reply used beyond the known part of its forecast."""
        replies, most = self._history.get(caller, (0, Amount()))
        excess = Amount.of(usage).plus(Amount.of(forecast.known), -1)
        self._history[caller] = (replies + 1, most.at_least(excess))

    @property
    def spent(self) -> Failure | None:
        if what := self._reached_by(self._spent):
            return Failure(Code.BUDGET_EXCEEDED, f"{what} is spent")
        return None

    def is_first_estimate(self, reported: Usage, charged: Usage) -> bool:
        """Whether this is the first charge that estimates a figure which the budget limits."""
        is_estimate = (self._budget.tokens is not None and charged.tokens != reported.tokens) or (
            self._budget.usd is not None and charged.cost_usd != reported.cost_usd
        )
        is_first = is_estimate and not self._has_estimated
        self._has_estimated |= is_estimate
        return is_first

    def take_overrun(self) -> str | None:
        """Returns a warning, only once, if the budget was passed and no call is in flight."""
        if self._in_flight or self._has_told_overrun:
            return None
        tokens, usd, spent = self._budget.tokens, self._budget.usd, self._spent
        if tokens is not None and spent.tokens > tokens / self._shares:
            used, what = f"{spent.tokens:,} tokens", self._described(f"{tokens:,} tokens")
        elif usd is not None and spent.usd > usd / self._shares:
            used, what = f"{spent.usd:g} USD", self._described(f"{usd:g} USD")
        else:
            return None
        self._has_told_overrun = True
        return f"the prompts used {used}, which is more than {what}"

    def _reached_by(self, amount: Amount) -> str | None:
        tokens, usd = self._budget.tokens, self._budget.usd
        if tokens is not None and amount.tokens >= tokens / self._shares:
            return self._described(f"{tokens:,} tokens")
        if usd is not None and amount.usd >= usd / self._shares:
            return self._described(f"{usd:g} USD")
        return None

    def _described(self, total: str) -> str:
        share = f"this shard's 1/{self._shares} of " if self._shares > 1 else ""
        return f"{share}the budget of {total}"


class Reservation:
    """What one call in flight holds of each budget."""

    def __init__(self, meters: Sequence[BudgetMeter], step_id: str, job: PreparedJob) -> None:
        self._job = job
        self._caller = (step_id, job.runner_name)
        self._forecast = job.forecast()
        self._held = [(meter, meter.reserve(self._caller, self._forecast)) for meter in meters]

    def settle(self, attempt: AttemptOutput, emit: Listener, *, was_interrupted: bool) -> None:
        """Releases the reservation, and charges what the call used.

        A call that was rejected costs nothing. An interrupted call is charged, since the provider
        had begun to work on it.
        """
        reported = attempt.usage or Usage()
        has_reply = attempt.response is not None
        is_paid = has_reply or was_interrupted
        used = self._job.usage_with_estimates(attempt) if is_paid else reported
        for meter, held in self._held:
            meter.release(held)
            if has_reply:
                meter.learn(self._caller, self._forecast, used)
            # An agent that has no `price` tells its cost only at its end.
            is_unpriced = is_paid and used.cost_usd is None
            charged = replace(used, cost_usd=held.usd) if is_unpriced else used
            meter.charge(charged)
            if has_reply and meter.is_first_estimate(reported, charged):
                name = self._job.runner_name
                emit(Notice(f"the budget counts estimates, since '{name}' does not report usage"))
            if message := meter.take_overrun():
                emit(Notice(message, is_warning=True))


# The jobs that have started and not yet ended, and the limiters that they share.


class StartedJob(Protocol):
    limiters: tuple[Limiter, ...]

    def is_admissible(self) -> bool: ...

    def launch(self) -> None: ...

    def interrupt(self, why: StepError) -> None: ...

    def attempt_ended(self) -> None: ...


class RunningJobs:
    """Tracks each job that holds a slot of the run with its task, or that waits to be retried."""

    def __init__(
        self, slots: int, post: Callable[[Callable[[], None]], None], later: Later
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.slots = slots
        self._post = post
        self._later = later
        self._tasks: dict[asyncio.Task[None], StartedJob] = {}
        # Each job that is between two attempts, and whether its backoff is over.
        self._retries: dict[StartedJob, bool] = {}
        # The tasks of `DrivenGroup.drive`. They hold no slot.
        self._drivers: set[asyncio.Task[None]] = set()
        self._limiters: dict[Limit, Limiter] = {}
        self._health: dict[tuple[Limit, ...], RunnerHealth] = {}

    @property
    def has_free_slot(self) -> bool:
        return len(self._tasks) < self.slots

    def start(self, job: StartedJob, attempt: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(attempt)
        self._tasks[task] = job
        # A task that is cancelled before its first step runs no `finally`, so it cannot report its
        # own end.
        task.add_done_callback(self._task_done)
        return task

    def start_driver(self, driver: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = asyncio.create_task(driver)
        self._drivers.add(task)
        task.add_done_callback(self._drivers.discard)
        return task

    def retry_later(self, job: StartedJob, delay: float) -> asyncio.TimerHandle:
        def end_backoff() -> None:
            if job in self._retries:
                self._retries[job] = True

        self._retries[job] = False
        return self._later(delay, end_backoff)

    def cancel_retry(self, job: StartedJob) -> None:
        self._retries.pop(job, None)

    def launch_a_retry(self) -> bool:
        """Starts one retry that is due and has room. Returns whether there was one."""
        for job, is_due in self._retries.items():
            if is_due and job.is_admissible():
                del self._retries[job]
                job.launch()
                return True
        return False

    def limiters_for(self, limits: tuple[Limit, ...]) -> tuple[Limiter, ...]:
        for limit in limits:
            if limit not in self._limiters:
                self._limiters[limit] = Limiter(limit, self._later)
        return tuple(self._limiters[limit] for limit in limits)

    def health_of(self, limits: tuple[Limit, ...]) -> RunnerHealth:
        return self._health.setdefault(limits, RunnerHealth(self._later))

    def disable(self, limiters: Sequence[Limiter], failure: Failure) -> None:
        """Fails a runner's other jobs with the same error, once it can take no more."""
        for limiter in limiters:
            if not limiter.fatal_error:
                limiter.fatal_error = failure
                for job in self._tasks.values():
                    if limiter in job.limiters:
                        job.interrupt(StepError(*failure))
                for job in self._retries:
                    self._retries[job] |= limiter in job.limiters

    async def close(self) -> None:
        """Cancels the tasks that are left, which happens only if the run itself is cancelled."""
        tasks = [*self._tasks, *self._drivers]
        for task in tasks:
            task.cancel()
        if tasks:
            await asyncio.wait(tasks)

    def _task_done(self, task: asyncio.Task[None]) -> None:
        self._post(lambda: self._tasks.pop(task).attempt_ended())
