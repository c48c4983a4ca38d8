"""The jobs that have started and not yet ended, and the limiters that they share."""

import asyncio
from collections.abc import Callable, Coroutine, Sequence
from typing import Any, Protocol

from ci_parallel.core.errors import Failure, StepError
from ci_parallel.engine.limits import Later, Limiter, RunnerHealth
from ci_parallel.plan.jobs import Limit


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
        self._slots = slots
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
