"""One child process, in a process group of its own, with its output read as it comes.

asyncio's own subprocess API costs a third more for each job, and waits for any background process
that keeps the pipe open.
"""

import asyncio
import os
import select
import threading
from collections.abc import Callable
from contextlib import suppress
from functools import partial

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.times import format_duration
from ci_parallel.system.process.capture import Capture

_CHUNK = 64 * 1024


class IdleError(StepError):
    def __init__(self, seconds: float) -> None:
        message = f"printed nothing for {format_duration(seconds)}"
        super().__init__(Code.TIMEOUT, message, transient=True)


class Readers:
    """Calls back when a descriptor can be read.

    The event loop can do that too, but takes several times as long to add and remove one.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        if self._epoll:
            self.loop.add_reader(self._epoll.fileno(), self._dispatch, self._epoll)

    def add(self, descriptor: int, callback: Callable[[], object]) -> None:
        self._callbacks[descriptor] = callback
        if self._epoll:
            self._epoll.register(descriptor, select.EPOLLIN)
        else:
            self.loop.add_reader(descriptor, callback)

    def remove(self, descriptor: int) -> None:
        del self._callbacks[descriptor]
        if self._epoll:
            self._epoll.unregister(descriptor)
        else:
            self.loop.remove_reader(descriptor)

    def close(self) -> None:
        if self._epoll:
            self.loop.remove_reader(self._epoll.fileno())
            self._epoll.close()

    def _dispatch(self, epoll: "select.epoll") -> None:
        callbacks = self._callbacks
        ready = [(descriptor, callbacks[descriptor]) for descriptor, _ in epoll.poll(0, 64)]
        for descriptor, callback in ready:
            # An earlier one may have closed it, and opened another that has the same number.
            if callbacks.get(descriptor) is callback:
                callback()


class Child:
    """It has its pipes from the first, and its process once `watch` is called."""

    pid: int | None = None
    exit_code: int | None = None
    # It has exited, but something that it started has not.
    lingers = False
    is_drained = False
    _start_error: StepError | None = None
    _change: asyncio.Future[None] | None = None

    def __init__(
        self, capture: Capture, readers: Readers, idle_timeout: float | None = None
    ) -> None:
        self._loop = readers.loop
        self._capture = capture
        self._readers = readers
        self._idle_timeout = idle_timeout
        self._printed_at = self._loop.time() if idle_timeout else 0.0
        self._pipes: list[int] = []

    def open_pipe(self) -> int:
        """For stdout, and then for stderr. Returns the end to give to the process and close."""
        ours, theirs = os.pipe()
        try:
            os.set_blocking(ours, False)
            # Before the start, since epoll then reports the pipes in the order of their use.
            self._readers.add(ours, partial(self.read, bool(self._pipes)))
        except OSError:
            os.close(ours)
            os.close(theirs)
            raise
        self._pipes.append(ours)
        return theirs

    def close_pipes(self) -> None:
        for stream in range(len(self._pipes)):
            self._close_pipe(stream)

    def watch(self, pid: int) -> None:
        """Raises RuntimeError if there is neither a descriptor nor a thread to do it with."""
        self.pid = pid
        if self._idle_timeout:
            self._printed_at = self._loop.time()
        try:
            pidfd = os.pidfd_open(pid)
            self._readers.add(pidfd, partial(self._collect, pid, pidfd))
        except (AttributeError, OSError):  # macOS, an old kernel, or a build without it
            threading.Thread(target=self._wait_in_thread, args=[pid], daemon=True).start()

    def fail(self, error: StepError) -> None:
        """It could not be started."""
        self._start_error = error
        self._announce_change()

    async def wait(self) -> int:
        """Raises StepError if it cannot start, or IdleError, which leaves it running."""
        while self.exit_code is None:
            if self._start_error:
                raise self._start_error
            self._change = self._loop.create_future()
            if self._idle_timeout is None:
                await self._change
                continue
            left = self._printed_at + self._idle_timeout - self._loop.time()
            # Output may be waiting, if we have been busy ourselves.
            if left <= 0 and not self.read():
                raise IdleError(self._idle_timeout)
            await asyncio.wait([self._change], timeout=max(0, left))
        return self.exit_code

    def read(self, stderr_is_first: bool = False) -> bool:
        """One chunk from each stream. Says whether there was any."""
        if self.is_drained:
            return False
        stdout, stderr = self._read(0), self._read(1)
        if stdout or stderr:
            if self._idle_timeout:
                self._printed_at = self._loop.time()
            self._capture.feed(stdout, stderr, stderr_is_first=stderr_is_first)
        if self.is_drained:
            self._capture.close()
        return bool(stdout or stderr)

    def drain(self) -> None:
        """Read what is waiting; bounded, because a background process may never pause."""
        for _ in range(32):
            if not self.read():
                return

    def close(self) -> None:
        self.drain()
        if not self.is_drained:
            self.close_pipes()
            self._capture.close()

    def signal_group(self, number: int) -> bool:
        """Says whether the group still exists. Raises PermissionError."""
        if self.pid is None:
            return False
        try:
            os.killpg(self.pid, number)
            # The leader's orphans may be ours to reap, and a zombie keeps its group alive.
            if self.exit_code is not None and _reap_group(self.pid):
                os.killpg(self.pid, 0)
        except ProcessLookupError:
            return False
        return True

    @property
    def is_alive(self) -> bool:
        """Whether anything is left of its group that we could end."""
        try:
            return self.exit_code is None or self.signal_group(0)
        except PermissionError:
            return False

    def _read(self, stream: int) -> bytes:
        if self._pipes[stream] < 0:
            return b""
        try:
            data = os.read(self._pipes[stream], _CHUNK)
        except BlockingIOError:
            return b""
        if not data:
            self._close_pipe(stream)
        return data

    def _close_pipe(self, stream: int) -> None:
        pipe, self._pipes[stream] = self._pipes[stream], -1
        if pipe >= 0:
            self._readers.remove(pipe)
            os.close(pipe)
            self.is_drained = self._pipes == [-1, -1]

    def _wait_in_thread(self, pid: int) -> None:
        code = _reap(pid)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._exited, code)

    def _collect(self, pid: int, pidfd: int) -> None:
        self._readers.remove(pidfd)
        os.close(pidfd)
        self._exited(_reap(pid))

    def _exited(self, code: int) -> None:
        self.exit_code = code
        self._announce_change()

    def _announce_change(self) -> None:
        if self._change and not self._change.done():
            self._change.set_result(None)


def _reap_group(group: int) -> bool:
    """Says whether it had any zombie."""
    has_reaped = False
    with suppress(ChildProcessError):
        while os.waitpid(-group, os.WNOHANG)[0]:
            has_reaped = True
    return has_reaped


def _reap(pid: int) -> int:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # somebody else took its status; unknown must not pass for success
        return 255
