"""The jobs that have started and not yet ended, and the limiters that they share."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from functools import partial
from typing import Any, Protocol

from ci_parallel.core.errors import Failure, StepError
from ci_parallel.engine.limits import Later, Limiter, RunnerHealth
from ci_parallel.plan.jobs import Limit

# The timeouts of the running attempts.
#
# Attempts with the same timeout run out in the order of their starts, so they can share one timer.
# A timer for each would be among the largest costs of a quick request.


class Timed(Protocol):
    def time_out(self, seconds: float) -> None: ...


class Deadlines:
    def __init__(self, later: Later, clock: Callable[[], float]) -> None:
        self._later = later
        self._clock = clock
        # By timeout: the jobs with their deadlines, the earliest first, and the one timer.
        self._queues: dict[float, dict[Timed, float]] = {}
        self._timers: dict[float, asyncio.TimerHandle] = {}

    def add(self, job: Timed, seconds: float) -> None:
        deadline = self._clock() + seconds
        if seconds not in self._queues:
            self._queues[seconds] = {}
            self._set_timer(seconds, deadline)
        self._queues[seconds][job] = deadline

    def remove(self, job: Timed, seconds: float) -> None:
        queue = self._queues.get(seconds)
        if queue and queue.pop(job, None) is not None and not queue:
            del self._queues[seconds]
            self._timers.pop(seconds).cancel()

    def _set_timer(self, seconds: float, deadline: float) -> None:
        expire = partial(self._expire, seconds, deadline)
        self._timers[seconds] = self._later(max(0, deadline - self._clock()), expire)

    def _expire(self, seconds: float, due_at: float) -> None:
        """The job that the timer was set for may have ended since."""
        due_at = max(due_at, self._clock())
        for job, deadline in list(self._queues.get(seconds, {}).items()):
            if deadline > due_at:
                self._timers[seconds].cancel()
                self._set_timer(seconds, deadline)
                return
            self.remove(job, seconds)
            job.time_out(seconds)


# The jobs that have started and not yet ended, and the limiters that they share.


class StartedJob(Protocol):
    limiters: tuple[Limiter, ...]

    def is_admissible(self) -> bool: ...

    def launch(self) -> None: ...

    def interrupt(self, why: StepError) -> None: ...

    def attempt_ended(self) -> None: ...


class RunningJobs:
    """A job here either has a task and holds a slot of the run, or waits to be retried."""

    def __init__(
        self, slots: int, post: Callable[[Callable[[], None]], None], later: Later
    ) -> None:
        self._loop = asyncio.get_running_loop()
        self.deadlines = Deadlines(later, self._loop.time)
        self._slots = slots
        self._post = post
        self._later = later
        self._tasks: dict[asyncio.Task[None], StartedJob] = {}
        # Each job that is between two attempts, and whether its backoff is over.
        self._retries: dict[StartedJob, bool] = {}
        # Tasks that hold no slot: those of groups that work in steps of their own.
        self._drivers: set[asyncio.Task[None]] = set()
        self._limiters: dict[Limit, Limiter] = {}
        self._limiter_sets: dict[tuple[Limit, ...], tuple[Limiter, ...]] = {}
        self._health: dict[tuple[Limit, ...], RunnerHealth] = {}

    @property
    def has_free_slot(self) -> bool:
        return len(self._tasks) < self._slots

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
        """Returns whether one was due and had room."""
        for job, is_due in self._retries.items():
            if is_due and job.is_admissible():
                del self._retries[job]
                job.launch()
                return True
        return False

    def limiters_for(self, limits: tuple[Limit, ...]) -> tuple[Limiter, ...]:
        if (known := self._limiter_sets.get(limits)) is not None:
            return known
        for limit in limits:
            if limit not in self._limiters:
                self._limiters[limit] = Limiter(limit, self._later)
        known = self._limiter_sets[limits] = tuple([self._limiters[limit] for limit in limits])
        return known

    def health_of(self, limits: tuple[Limit, ...]) -> "RunnerHealth":

        return self._health.setdefault(limits, RunnerHealth(self._later))

    def disable(self, limiters: Sequence[Limiter], failure: Failure) -> None:
        """A runner can take no more jobs, so its other jobs fail now, with the same error."""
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
