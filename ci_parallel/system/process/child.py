"""One child process, in a process group of its own, with its output read as it comes.

asyncio's subprocess API is not used, because it waits for any background process that keeps a pipe
open, and blocks the event loop while a process starts.
"""

import asyncio
import os
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.units import format_duration
from ci_parallel.system.process.capture import Capture

_CHUNK = 64 * 1024


class IdleError(StepError):
    def __init__(self, seconds: float) -> None:
        message = f"printed nothing for {format_duration(seconds)}"
        super().__init__(Code.TIMEOUT, message, transient=True)


class Child:
    """A job's process. Its pipes are opened first, and it has no `pid` until `watch` is called."""

    pid: int | None = None
    exit_code: int | None = None
    # The process has exited, but something that it started has not.
    lingers = False
    # Both pipes are closed, so no more output can come.
    is_drained = False
    _start_error: StepError | None = None
    _change: asyncio.Future[None] | None = None

    def __init__(self, capture: Capture, idle_timeout: float | None = None) -> None:
        self._loop = asyncio.get_running_loop()
        self._capture = capture
        self._idle_timeout = idle_timeout
        self._printed_at = self._loop.time()
        self._pipes: list[int] = []

    def open_pipe(self) -> int:
        """Opens the pipe for stdout on the first call, and for stderr on the second.

        Returns the end that the caller gives to the process, and then closes.
        """
        ours, theirs = os.pipe()
        try:
            os.set_blocking(ours, False)
            # Pipes that are registered before the start are reported by epoll in the order in
            # which they were written, which keeps a quick job's two streams in order in its log.
            self._loop.add_reader(ours, self.read, bool(self._pipes))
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
        """Watches for the exit. Raises RuntimeError if that needs a thread, and none can start."""
        self.pid = pid
        self._printed_at = self._loop.time()
        try:
            pidfd = os.pidfd_open(pid)
            self._loop.add_reader(pidfd, self._collect, pid, pidfd)
        except (AttributeError, OSError):  # macOS, an old kernel, or a build without it
            threading.Thread(target=self._wait_in_thread, args=[pid], daemon=True).start()

    def fail(self, error: StepError) -> None:
        """Records that the process could not start, for `wait` to raise."""
        self._start_error = error
        self._announce_change()

    async def wait(self) -> int:
        """Returns the exit code.

        Raises StepError if the process could not start, or IdleError, which leaves it running.
        """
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
        """Reads one chunk from each stream, and returns whether there was any output."""
        if self.is_drained:
            return False
        stdout, stderr = self._read(0), self._read(1)
        if stdout or stderr:
            self._printed_at = self._loop.time()
            self._capture.feed(stdout, stderr, stderr_is_first=stderr_is_first)
        if self.is_drained:
            self._capture.close()
        return bool(stdout or stderr)

    def drain(self) -> None:
        """Reads the waiting output, up to a limit, because a background process may never pause."""
        for _ in range(32):
            if not self.read():
                return

    def close(self) -> None:
        self.drain()
        if not self.is_drained:
            self.close_pipes()
            self._capture.close()

    def signal_group(self, number: int) -> bool:
        """Sends a signal, and returns whether the group still exists. Raises PermissionError."""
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
            self._loop.remove_reader(pipe)
            os.close(pipe)
            self.is_drained = self._pipes == [-1, -1]

    def _wait_in_thread(self, pid: int) -> None:
        code = _reap(pid)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._exited, code)

    def _collect(self, pid: int, pidfd: int) -> None:
        self._loop.remove_reader(pidfd)
        os.close(pidfd)
        self._exited(_reap(pid))

    def _exited(self, code: int) -> None:
        self.exit_code = code
        self._announce_change()

    def _announce_change(self) -> None:
        if self._change and not self._change.done():
            self._change.set_result(None)


def _reap_group(group: int) -> bool:
    """Reaps the zombies of a process group, and returns whether there were any."""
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


def spawn(
    program: str,
    argv: Sequence[str],
    env: Mapping[bytes, bytes],
    directory: str,
    streams: Sequence[int],
) -> int:
    """Starts a process, and returns its id, which is also its group's.

    A `program` without a slash is looked for on `env`'s PATH. `streams` become the process's stdin,
    stdout and stderr. Blocks until the program is loaded, and raises OSError or ValueError.
    """
    stdin, stdout, stderr = streams
    process = subprocess.Popen(
        argv,
        executable=program,
        env=env,
        cwd=directory,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        # A session has no terminal. In a mere group, a job that asked our terminal for a password
        # would be suspended for ever; in a session of its own it fails.
        start_new_session=True,
        # Jobs get the descriptors that we were given, such as `<(…)` and make's jobserver. Other
        # systems would also pass on a pipe that another thread is just opening.
        close_fds=sys.platform != "linux",
    )
    process.returncode = 0  # we reap it ourselves; this keeps Popen from trying to
    return process.pid
