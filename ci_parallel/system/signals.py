"""SIGINT and SIGTERM. GitHub kills us about 7.5 s after the first, so all must fit in 7."""

import asyncio
import signal
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from ci_parallel.system.grace import Grace

_CLEAN_UP_UNTIL = 5.9
_KILL_AT = 6.1
_EXIT_BY = 6.8
# However much there is to write, clean-ups get the rest.
_LONGEST_RESERVE = 3.0


def stop_signals() -> list[signal.Signals]:
    ignores_hangup = signal.getsignal(signal.SIGHUP) is signal.SIG_IGN  # as under nohup
    return [signal.SIGINT, signal.SIGTERM, *([] if ignores_hangup else [signal.SIGHUP])]


class Interruption:
    """Turns requests to stop into a stop, and in time into a forced one."""

    def __init__(self, grace: Grace) -> None:
        self.on_stop: Callable[[str, bool], None] | None = None
        # An estimate of the seconds that writing the results will take.
        self.writing_time: Callable[[], float] = lambda: 0.0
        self.cause: str | None = None
        self._grace = grace
        self._exit_by: float | None = None
        self._timer: asyncio.TimerHandle | None = None

    def request(self, cause: str) -> None:
        if self.cause:
            self._grace.end_within(0)
            self._stop(forced=True)
            return
        self.cause = cause
        self._exit_by = time.monotonic() + _EXIT_BY
        reserve = min(self.writing_time(), _LONGEST_RESERVE)
        self._grace.end_within(_KILL_AT - reserve)
        loop = asyncio.get_running_loop()
        self._timer = loop.call_later(_CLEAN_UP_UNTIL - reserve, self._stop, True)
        self._stop(forced=False)

    @property
    def time_left(self) -> float | None:
        """None while nobody has asked us to stop."""
        return None if self._exit_by is None else max(0.0, self._exit_by - time.monotonic())

    def close(self) -> None:
        self.on_stop = None
        if self._timer:
            self._timer.cancel()

    def _stop(self, forced: bool) -> None:
        if self.on_stop and self.cause:
            self.on_stop(self.cause, forced)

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
