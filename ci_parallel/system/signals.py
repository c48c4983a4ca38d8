"""Stop signals, and the deadlines that follow from them.

GitHub kills a cancelled step about 7.5 s after its first signal, so everything must fit in 7 s.
"""

import asyncio
import math
import signal
import time
from collections.abc import Callable, Coroutine, Iterator
from contextlib import contextmanager

GRACE_SECONDS = 3.0
_CLEAN_UP_SECONDS = 5.0
STOP_DEADLINE_SECONDS = 7.0

# These three are in seconds before the deadline.
_CLEAN_UP_UNTIL = 1.1
_KILL_AT = 0.9
_EXIT_BY = 0.2
# At most this is set aside for writing the results, so that clean-ups always get some time.
_LONGEST_RESERVE = 3.0


class Interruption:
    """Stops the run at the first request, and forces the stop at a second or near the deadline."""

    def __init__(self, deadline: float = STOP_DEADLINE_SECONDS) -> None:
        self._deadline = deadline
        self.grace = Grace()
        # The signal's name, or who else first asked.
        self.cause: str | None = None
        self._on_stop: Callable[[str, bool], None] | None = None
        self._writing_time: Callable[[], float] = lambda: 0.0
        self._exit_by: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    def connect(
        self, on_stop: Callable[[str, bool], None], writing_time: Callable[[], float]
    ) -> None:
        """Calls `on_stop(cause, forced)` for each stop, including one that was already requested.

        `writing_time` estimates the seconds that writing the results will take.
        """
        self._on_stop, self._writing_time = on_stop, writing_time
        self._stop(forced=False)

    def request(self, cause: str) -> None:
        if self.cause:
            self.grace.end_within(0)
            self._stop(forced=True)
            return
        self.cause = cause
        self._exit_by = time.monotonic() + self._deadline - _EXIT_BY
        usable = self._deadline - min(self._writing_time(), _LONGEST_RESERVE)
        self.grace.shorten(self._deadline / 2)
        self.grace.end_within(usable - _KILL_AT)
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(usable - _CLEAN_UP_UNTIL, self._stop, True)
        self._stop(forced=False)

    @property
    def time_left(self) -> float | None:
        """The seconds until we must have exited, or None while nobody has asked us to stop."""
        return None if self._exit_by is None else max(0.0, self._exit_by - time.monotonic())

    def close(self) -> None:
        self._on_stop = None
        if self._timer:
            self._timer.cancel()

    def _stop(self, forced: bool) -> None:
        if self._on_stop and self.cause:
            self._on_stop(self.cause, forced)

    @contextmanager
    def on_signals(self) -> Iterator[None]:
        loop = asyncio.get_running_loop()
        numbers = stop_signals()
        for number in numbers:
            loop.add_signal_handler(number, self.request, number.name)
        try:
            yield
        finally:
            for number in numbers:
                loop.remove_signal_handler(number)


class Grace:
    """Waits for things to end, but never past the deadline that a stop signal has set."""

    def __init__(self) -> None:
        self.deadline = math.inf
        # When a signal came, and the longest grace from then on.
        self._signal = (math.inf, 0.0)

    def shorten(self, seconds: float) -> None:
        """Caps every grace period from now on, so that a slow job leaves time for the clean-ups."""
        self._signal = (time.monotonic(), seconds)

    async def until_stopped(self, has_stopped: Callable[[], bool], seconds: float) -> bool:
        """Waits between SIGTERM and SIGKILL, and returns whether the processes have stopped."""
        start = time.monotonic()

        def is_over() -> bool:
            signalled_at, longest = self._signal
            return has_stopped() or time.monotonic() >= max(start, signalled_at) + longest

        await self.until(is_over, seconds)
        return has_stopped()

    def end_within(self, seconds: float) -> None:
        self.deadline = min(self.deadline, time.monotonic() + seconds)

    async def until(
        self, is_done: Callable[[], bool], seconds: float = GRACE_SECONDS, *, at_least: float = 0
    ) -> bool:
        """Polls `is_done` for up to `seconds`, and returns whether it became true.

        The deadline can cut the wait short, but not to less than `at_least`.
        """
        start = time.monotonic()
        pause = 0.001
        while not is_done():
            if time.monotonic() >= max(start + at_least, min(start + seconds, self.deadline)):
                return False
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.025)
        return True

    async def finish(self, clean_up: Coroutine[object, object, None]) -> bool:
        """Runs a clean-up, such as a remote cancel, for a bounded time. True if it succeeded."""
        task = asyncio.ensure_future(clean_up)
        try:
            await self.until(task.done, _CLEAN_UP_SECONDS, at_least=0.3)
        finally:
            task.cancel()
            await asyncio.wait([task])
        return not task.cancelled() and task.exception() is None


def stop_signals() -> list[signal.Signals]:
    ignores_hangup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN  # as under nohup
    return [signal.SIGINT, signal.SIGTERM, *([] if ignores_hangup else [signal.SIGHUP])]
