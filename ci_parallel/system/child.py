"""One child process, in a group of its own, with its output read as it comes.

asyncio's own subprocess API costs a third more for each job, and waits for a background
process that keeps the pipe open.
"""

import asyncio
import os
import threading
from collections.abc import Callable
from contextlib import suppress

from ci_parallel.system.capture import Capture
from ci_parallel.system.readers import Readers

_CHUNK = 64 * 1024


class Child:
    def __init__(
        self, start: Callable[[int, int], int], capture: Capture, readers: Readers
    ) -> None:
        """`start` takes the descriptors for stdout and stderr and gives the id. Raises OSError."""
        self._loop = asyncio.get_running_loop()
        self._capture = capture
        self._readers = readers
        self._change: asyncio.Future[None] | None = None
        self.exit_code: int | None = None
        # It has exited, but something that it started has not.
        self.lingers = False
        self.is_drained = False
        self._pipes: list[int] = []
        ends: list[int] = []
        try:
            for _ in ("stdout", "stderr"):
                ours, theirs = os.pipe()
                self._pipes.append(ours)
                ends.append(theirs)
            self.pid = start(*ends)
        except BaseException:
            ends += self._pipes
            raise
        finally:
            for descriptor in ends:
                os.close(descriptor)
        for pipe in self._pipes:
            os.set_blocking(pipe, False)
            readers.add(pipe, self.read)
        self._watch_for_exit()

    async def wait(self) -> int:
        while self.exit_code is None:
            self._change = self._loop.create_future()
            await self._change
        return self.exit_code

    def read(self) -> bool:
        """One chunk from each stream. Says whether there was any."""
        if self.is_drained:
            return False
        stdout, stderr = self._read(0), self._read(1)
        if stdout or stderr:
            self._capture.feed(stdout, stderr)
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
            for stream in (0, 1):
                self._close_pipe(stream)
            self._capture.close()

    def signal_group(self, number: int) -> bool:
        """Says whether the group still exists. Raises PermissionError."""
        if self.exit_code is not None:
            # The leader's orphans may be ours to reap, and a zombie keeps its group alive.
            with suppress(ChildProcessError):
                while os.waitpid(-self.pid, os.WNOHANG)[0]:
                    pass
        try:
            os.killpg(self.pid, number)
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

    def _watch_for_exit(self) -> None:
        try:
            pidfd = os.pidfd_open(self.pid)
        except (AttributeError, OSError):  # macOS, an old kernel, or a build without it
            threading.Thread(target=self._wait_in_thread, daemon=True).start()
        else:
            self._readers.add(pidfd, lambda: self._collect(pidfd))

    def _wait_in_thread(self) -> None:
        code = _reap(self.pid)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._exited, code)

    def _collect(self, pidfd: int) -> None:
        self._readers.remove(pidfd)
        os.close(pidfd)
        self._exited(_reap(self.pid))

    def _exited(self, code: int) -> None:
        self.exit_code = code
        if self._change and not self._change.done():
            self._change.set_result(None)


def _reap(pid: int) -> int:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # somebody else took its status; unknown must not pass for success
        return 255
