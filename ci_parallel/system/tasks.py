"""Helpers for asyncio: blocking work, retries, and work that must outlast a cancellation."""

import asyncio
import threading
import time
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from contextlib import closing
from typing import TypeVar

from ci_parallel.core.errors import StepError

T = TypeVar("T")
# Blocking work calls such a function often. It raises once the work has been cancelled.
CheckStop = Callable[[], None]

# A thread that hangs on a disk must not keep the run from stopping.
_STOP_SECONDS = 0.5


class _StoppedError(Exception):
    pass


class _TimeSlice:
    """Makes threads take turns for their first 10 ms, so that short work runs one piece at a time.

    Threads that make many small system calls at once spend most of their time passing the GIL to
    and fro: without this, 200 cache hits take 50% longer.
    """

    _lock = threading.Lock()
    _SECONDS = 0.01

    def __init__(self) -> None:
        # The wait has a timeout, since the holder may hang in one call.
        self._is_held = self._lock.acquire(timeout=10 * self._SECONDS)
        self._ends_at = time.monotonic() + self._SECONDS

    def end_if_over(self) -> None:
        if self._is_held and time.monotonic() > self._ends_at:
            self.close()

    def close(self) -> None:
        if self._is_held:
            self._is_held = False
            self._lock.release()


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Runs blocking work in a new thread.

    Unlike with `asyncio.to_thread`, nothing waits for the thread once the future is cancelled.
    """
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)


async def in_stoppable_thread(work: Callable[[CheckStop], T]) -> T:
    """Runs blocking work in a thread. A cancellation tells it to stop, and waits briefly."""
    is_stopped = threading.Event()

    def run() -> T:
        with closing(_TimeSlice()) as time_slice:

            def check_stop() -> None:
                time_slice.end_if_over()
                if is_stopped.is_set():
                    raise _StoppedError

            return work(check_stop)

    future = in_thread(run)
    try:
        return await asyncio.shield(future)
    except asyncio.CancelledError:
        is_stopped.set()
        await asyncio.wait([future], timeout=_STOP_SECONDS)
        if not future.cancel():
            future.exception()  # or asyncio would report it
        raise


async def retrying(
    request: Callable[[], Awaitable[T]], waits: Iterable[float], *, on: type[StepError] = StepError
) -> T:
    """Repeats a request of our own after each transient error, once for each of the `waits`.

    A job's attempts are the engine's to retry, since it gives their slot away meanwhile.
    """
    for wait in waits:
        try:
            return await request()
        except on as error:
            if not error.transient:
                raise
            await asyncio.sleep(error.retry_after or wait)
    return await request()


async def wait_despite_cancel(
    task: asyncio.Future[T], on_cancel: Callable[[], None] = lambda: None
) -> asyncio.CancelledError | None:
    """Waits until the task is done. Returns the caller's cancellation, if one came meanwhile."""
    cancellation = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
            on_cancel()
    return cancellation
