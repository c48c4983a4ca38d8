"""The timeouts of the running attempts.

Attempts with the same timeout run out in the order of their starts, so they can share one timer.
A timer for each would be among the largest costs of a quick request.
"""

import asyncio
from collections.abc import Callable
from functools import partial
from typing import Protocol

from ci_parallel.engine.limits import Later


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
