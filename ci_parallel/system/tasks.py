"""Helpers for asyncio: blocking work, retries, and work that must outlast a cancellation."""

import asyncio
import threading
from collections.abc import Awaitable, Callable, Iterable
from concurrent.futures import Future
from typing import TypeVar

from ci_parallel.core.errors import StepError

T = TypeVar("T")


def in_thread(work: Callable[[], T]) -> asyncio.Future[T]:
    """Unlike `asyncio.to_thread`, nothing waits for the thread once the future is cancelled."""
    future: Future[T] = Future()

    def run() -> None:
        if future.set_running_or_notify_cancel():
            try:
                future.set_result(work())
            except Exception as error:
                future.set_exception(error)

    threading.Thread(target=run, daemon=True).start()
    return asyncio.wrap_future(future)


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
