"""One child process, in a session of its own, with its output read as it comes.

asyncio's own subprocess API costs a third more for each job, and waits for a background
process that keeps the pipe open.
"""

import asyncio
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Mapping, Sequence
from contextlib import suppress

from ci_parallel.system.capture import Capture

_CHUNK = 64 * 1024
# Python ignores these, and an ignored signal would stay ignored in the child.
_RESET_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)


class Child:
    def __init__(
        self,
        program: str,
        argv: Sequence[str],
        env: Mapping[bytes, bytes],
        directory: str | None,
        stdin: int,
        capture: Capture,
    ) -> None:
        """Raises OSError. `directory` is None for our own."""
        self._loop = asyncio.get_running_loop()
        self._capture = capture
        self._change: asyncio.Future[None] | None = None
        self.exit_code: int | None = None
        # It has exited, but something that it started has not.
        self.lingers = False
        self._pipes: list[int] = []
        ends: list[int] = []
        try:
            for _ in ("stdout", "stderr"):
                ours, theirs = os.pipe()
                self._pipes.append(ours)
                ends.append(theirs)
            self.pid = _spawn(program, argv, env, directory, [stdin, *ends])
        except BaseException:
            ends += self._pipes
            raise
        finally:
            for descriptor in ends:
                os.close(descriptor)
        for pipe in self._pipes:
            os.set_blocking(pipe, False)
            self._loop.add_reader(pipe, self.read)
        self._watch_for_exit()

    @property
    def is_drained(self) -> bool:
        return self._pipes[0] < 0 and self._pipes[1] < 0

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
            self._loop.remove_reader(pipe)
            os.close(pipe)

    def _watch_for_exit(self) -> None:
        try:
            pidfd = os.pidfd_open(self.pid)
        except (AttributeError, OSError):  # macOS, an old kernel, or a build without it
            threading.Thread(target=self._wait_in_thread, daemon=True).start()
        else:
            self._loop.add_reader(pidfd, self._collect, pidfd)

    def _wait_in_thread(self) -> None:
        code = _reap(self.pid)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._exited, code)

    def _collect(self, pidfd: int) -> None:
        self._loop.remove_reader(pidfd)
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


def _spawn(
    program: str,
    argv: Sequence[str],
    env: Mapping[bytes, bytes],
    directory: str | None,
    streams: list[int],
) -> int:
    if directory is None and sys.platform == "linux":
        # Much the cheaper of the two, but it cannot change directory.
        actions = [(os.POSIX_SPAWN_DUP2, source, target) for target, source in enumerate(streams)]
        with suppress(NotImplementedError):  # builds for an old libc have no `setsid`
            return os.posix_spawn(
                program, list(argv), env, file_actions=actions, setsid=True, setsigdef=_RESET_SIGNALS
            )
    stdin, stdout, stderr = streams
    process = subprocess.Popen(
        argv,
        executable=program,
        env=env,
        cwd=directory,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
    )
    process.returncode = 0  # we reap it ourselves; this keeps Popen from trying to
    return process.pid
