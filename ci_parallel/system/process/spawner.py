"""The threads that start processes, so that the event loop never waits for one.

A start blocks until the new process has had a processor and has loaded its program. On a busy
machine that takes about as long as all else that we do for a job.
"""

import asyncio
import errno
import os
import threading
from collections import deque
from collections.abc import Callable
from queue import SimpleQueue

from ci_parallel.system.process.readers import Readers

# More would only compete with the event loop for Python's lock.
_MOST_THREADS = 2


class Start:
    """Once it is over, it has a `pid` or an `error`, unless it was withdrawn in time."""

    pid: int | None = None
    error: Exception | None = None
    is_withdrawn = False
    is_over = False
    _ended: asyncio.Event | None = None

    def __init__(self, work: Callable[[], int], when_over: Callable[["Start"], None]) -> None:
        """`work` is called in a thread and gives the id. `when_over` is called in the loop."""
        self.work = work
        self._when_over = when_over

    async def wait(self) -> None:
        if not self.is_over:
            self._ended = self._ended or asyncio.Event()
            await self._ended.wait()

    def end(self) -> None:
        self.is_over = True
        if self._ended:
            self._ended.set()
        self._when_over(self)


class Spawner:
    """Its threads last until `close`: a program may ask Linux to kill it when its parent ends."""

    def __init__(self, readers: Readers) -> None:
        self._readers = readers
        self._threads: list[threading.Thread] = []
        self._pending: set[Start] = set()
        self._queue: SimpleQueue[Start | None] = SimpleQueue()
        self._finished: deque[Start] = deque()
        # A byte in this pipe says that `_finished` has grown.
        self._wake_ups, self._waker = os.pipe()
        os.set_blocking(self._wake_ups, False)
        readers.add(self._wake_ups, self._end_finished)

    def submit(self, start: Start) -> None:
        """Raises OSError."""
        if len(self._threads) < _MOST_THREADS and len(self._threads) <= len(self._pending):
            self._add_thread()
        self._pending.add(start)
        self._queue.put(start)

    async def settle(self) -> None:
        """Waits for the starts under way. Until it is over, each holds all our files open."""
        for start in list(self._pending):
            await start.wait()

    def close(self) -> None:
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()
        self._readers.remove(self._wake_ups)
        os.close(self._wake_ups)
        os.close(self._waker)

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the limit on processes counts threads too
            if not self._threads:
                raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None
        else:
            self._threads.append(thread)

    def _serve(self) -> None:
        while start := self._queue.get():
            try:
                if not start.is_withdrawn:
                    start.pid = start.work()
            except Exception as error:
                start.error = error
            self._finished.append(start)
            os.write(self._waker, b".")

    def _end_finished(self) -> None:
        os.read(self._wake_ups, 4096)
        while self._finished:
            start = self._finished.popleft()
            self._pending.remove(start)
            start.end()
