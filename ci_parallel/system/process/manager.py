"""All the processes of one run, and the promise that none outlives it."""

import asyncio
import errno
import os
import signal
import threading
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, closing, suppress
from functools import partial

from msgspec import Struct

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.text import to_bytes
from ci_parallel.core.values import describe
from ci_parallel.system.process.capture import Capture
from ci_parallel.system.process.child import Child, spawn
from ci_parallel.system.process.orphans import EscapedProcesses, Guardian
from ci_parallel.system.process.resources import why_not_started
from ci_parallel.system.scratch import Scratch
from ci_parallel.system.signals import GRACE_SECONDS, Grace

# After its shell has ended, how long a job waits for output still on its way, as from `>(tee)`.
_LAST_OUTPUT_SECONDS = 0.1
_SWEEP_SECONDS = 0.1
_KILL_SECONDS = 0.3
# More threads would only compete with the event loop for the GIL.
_STARTING_THREADS = 2
_OF_THIS_THREAD = 0x2000_0000  # __WNOTHREAD


class Command(Struct, frozen=True):
    """A process to start."""

    argv: Sequence[str]
    env: dict[bytes, bytes]
    directory: str
    stdin: str | None = None
    # The path of `argv[0]`, if the caller has looked it up already.
    program: str | None = None
    idle_timeout: float | None = None
    stop_grace: float | None = None


class _Start(Struct, frozen=True):
    """A start that is queued or under way in the thread pool."""

    # Cancelling this withdraws the start, unless a thread has begun it.
    request: Future[int]
    # The same future, for the event loop to wait on.
    outcome: asyncio.Future[int]


class Processes:
    """Starts, waits for and ends the processes of one run.

    Processes are started in a thread pool, because a start blocks until the new process has had a
    CPU and has loaded its program. The threads last until `close`, since a program may ask Linux to
    kill it when the thread that started it ends.
    """

    def __init__(self, scratch: Scratch, grace: Grace, *, owns_process: bool) -> None:
        self._scratch = scratch
        self._grace = grace
        self._owns_process = owns_process
        self._marker = f"CI_PARALLEL_JOB_OF_{os.urandom(6).hex().upper()}"
        self._children: dict[Child, Command] = {}
        self._starts: dict[Child, _Start] = {}
        self._guardian: Guardian | None = None

    def start(self, command: Command, capture: Capture) -> Child:
        """Queues the start, and returns at once.

        Raises StepError, naming what is missing. If the start fails later, `wait` raises the error.
        """
        directory = command.directory
        if not os.path.isdir(directory):
            raise StepError(Code.START_FAILED, f"the working directory {directory} does not exist")
        command.env[self._marker.encode()] = b"1"
        child, streams = Child(capture, command.idle_timeout), []
        try:
            if self._guardian is None:
                self._set_up()
            stdin = command.stdin
            streams.append(self._devnull if stdin is None else self._open_stdin(stdin))
            streams.append(child.open_pipe())
            streams.append(child.open_pipe())
        except OSError as error:
            child.close_pipes()
            self._close_streams(streams)
            raise _start_error(command, error) from None
        request = self._pool.submit(self._spawn, command, streams)
        outcome = asyncio.wrap_future(request)
        outcome.add_done_callback(partial(self._finish_start, child, streams))
        self._children[child], self._starts[child] = command, _Start(request, outcome)
        return child

    def _spawn(self, command: Command, streams: list[int]) -> int:
        """Runs in the pool, and tells the guardian from there, since the event loop may be busy."""
        assert self._guardian
        program = command.program or command.argv[0]
        pid = spawn(program, command.argv, command.env, command.directory, streams)
        self._guardian.watch(pid)
        return pid

    def _finish_start(self, child: Child, streams: list[int], outcome: asyncio.Future[int]) -> None:
        del self._starts[child]
        self._close_streams(streams)
        command = self._children[child]
        try:
            if outcome.cancelled():
                raise ValueError("it was cancelled")
            child.watch(outcome.result())
        except Exception as error:
            if child.pid is None:
                self._forget(child)
            child.fail(_start_error(command, error))

    def _close_streams(self, streams: list[int]) -> None:
        for descriptor in streams:
            if descriptor != self._devnull:
                os.close(descriptor)

    async def wait(self, child: Child) -> int:
        """Returns the exit code, or minus the signal that killed the process.

        If this raises, it has ended the process's group first.
        """
        try:
            code = await child.wait()
            child.drain()
            if not child.is_drained:
                # Until it has loaded its program, a new process holds a copy of all our pipes.
                if self._starts:
                    await asyncio.wait([start.outcome for start in self._starts.values()])
                child.drain()
                await self._grace.until(lambda: child.is_drained, _LAST_OUTPUT_SECONDS)
                child.drain()
        except (asyncio.CancelledError, StepError):
            await self.end(child)
            raise
        if child.is_drained and not child.is_alive:
            self._forget(child)
        else:
            child.lingers = True
        return code

    async def end(self, child: Child) -> None:
        """Sends the group TERM, and KILL after a grace period, even if its leader has gone."""
        if child not in self._children:
            return
        command = self._children[child]
        if start := self._starts.get(child):
            start.request.cancel()
            await asyncio.wait([start.outcome])
        if child.pid is None:
            return
        try:
            if child.signal_group(signal.SIGTERM):
                child.signal_group(signal.SIGCONT)  # a stopped process could not act on TERM
                seconds = command.stop_grace or GRACE_SECONDS
                if not await self._grace.until_stopped(lambda: not child.is_alive, seconds):
                    child.signal_group(signal.SIGKILL)
            await self._grace.until(lambda: not child.is_alive, 0, at_least=_KILL_SECONDS)
        except PermissionError:
            # macOS also says EPERM when only zombies are left, whose exit is about to reach us.
            if not await self._grace.until(
                lambda: child.exit_code is not None, 0, at_least=_KILL_SECONDS
            ):
                message = f"cannot stop process {child.pid}: permission denied (EPERM)"
                self._forget(child)
                raise StepError(Code.EXIT_CODE, message) from None
        self._forget(child)

    async def end_within(self, directory: str) -> None:
        """Ends what the jobs that were started in or under the directory have left running."""
        inside = [
            child
            for child, command in self._children.items()
            if f"{command.directory}/".startswith(f"{directory}/")
        ]
        await asyncio.gather(*map(self.end, inside), return_exceptions=True)

    async def close(self) -> None:
        """Ends every process that is left, including those that escaped from their group."""
        if self._guardian is None:
            return
        self._sweeper.cancel()
        graces = (command.stop_grace or 0 for command in self._children.values())
        longest = max([GRACE_SECONDS, *graces])
        groups = [self.end(child) for child in self._children]
        await asyncio.gather(self._end_escaped(longest), *groups, return_exceptions=True)
        self._opened.close()
        self._reap_orphans()

    def _set_up(self) -> None:
        self._escaped = EscapedProcesses(self._marker, owns_process=self._owns_process)
        with ExitStack() as opened:
            self._pool = opened.enter_context(ThreadPoolExecutor(_STARTING_THREADS))
            _start_threads(self._pool)
            self._devnull = os.open(os.devnull, os.O_RDONLY)
            opened.callback(os.close, self._devnull)
            self._guardian = opened.enter_context(closing(Guardian(self._scratch, self._marker)))
            self._opened = opened.pop_all()
        self._sweep()

    def _open_stdin(self, text: str) -> int:
        """Opens a file that holds the text. A pipe would block us if the child never read it."""
        path = self._scratch.write(to_bytes(text))
        try:
            return os.open(path, os.O_RDONLY)
        finally:
            os.unlink(path)

    def _forget(self, child: Child) -> None:
        child.close()
        if self._children.pop(child, None) and self._guardian and child.pid:
            self._guardian.forget(child.pid)

    def _sweep(self) -> None:
        """Forgets groups that have ended, before their ids can be given to another process."""
        self._reap_orphans()
        for child in list(self._children):
            if child.lingers and child.is_drained and not child.is_alive:
                self._forget(child)
        self._sweeper = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _reap_orphans(self) -> None:
        """Reaps the children of this thread, to which Linux gives orphans.

        Jobs are children of the pool's threads, so this cannot take a job's exit code.
        """
        with suppress(ChildProcessError):
            while self._escaped.adopts and os.waitpid(-1, os.WNOHANG | _OF_THIS_THREAD)[0]:
                pass

    async def _end_escaped(self, grace_seconds: float) -> None:
        def remaining() -> list[int]:
            spared = self._guardian.pid if self._guardian else 0
            return [pid for pid in self._escaped.find() if pid != spared and pid not in refused]

        def send(number: int, pids: list[int]) -> bool:
            """Signals the processes, and returns whether there were none left."""
            for pid in pids:
                try:
                    # A process that is still in its job's group gets TERM from `end`.
                    if number != signal.SIGTERM or os.getpgid(pid) not in groups:
                        os.kill(pid, number)
                except OSError:
                    refused.add(pid)
            return not pids

        groups = {child.pid for child in self._children}
        refused: set[int] = set()
        if not send(signal.SIGTERM, remaining()) and not await self._grace.until_stopped(
            lambda: not remaining(), grace_seconds
        ):
            await self._grace.until(
                lambda: send(signal.SIGKILL, remaining()), 0, at_least=_KILL_SECONDS
            )


def _start_threads(pool: ThreadPoolExecutor) -> None:
    """Makes the pool start all of its threads, so that no later `submit` can fail to start one.

    A `submit` that fails leaves its work queued, which would start a process that nobody watches.
    Raises OSError.
    """
    all_started = threading.Event()
    try:
        for _ in range(_STARTING_THREADS):
            pool.submit(all_started.wait)
    except RuntimeError:  # the limit on processes counts threads too
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None
    finally:
        all_started.set()


def _start_error(command: Command, error: Exception) -> StepError:
    name = command.argv[0]
    why = why_not_started(error, command.program or name, command.env, command.directory)
    return StepError(Code.START_FAILED, f"cannot start {describe(name)}: {why}")


def describe_exit(code: int) -> str:
    if code >= 0:
        return f"exited with code {code}"
    with suppress(ValueError):
        return f"killed by {signal.Signals(-code).name}"
    return f"killed by signal {-code}"
