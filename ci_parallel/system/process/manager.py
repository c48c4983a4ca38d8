"""All the processes of one run, and the promise that none outlives it."""

import asyncio
import os
import signal
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial

from msgspec import Struct

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.text import to_bytes
from ci_parallel.core.values import describe
from ci_parallel.system.process.capture import Capture
from ci_parallel.system.process.child import Child, Readers, Spawner, Start, spawn
from ci_parallel.system.process.orphans import EscapedProcesses, Guardian
from ci_parallel.system.process.resources import why_not_started
from ci_parallel.system.scratch import Scratch
from ci_parallel.system.signals import GRACE_SECONDS, Grace

# After its shell has ended, how long a job waits for output still on its way, as from `>(tee)`.
_LAST_OUTPUT_SECONDS = 0.1
_SWEEP_SECONDS = 0.1
_KILL_SECONDS = 0.3
_OF_THIS_THREAD = 0x2000_0000  # __WNOTHREAD


class Command(Struct, frozen=True):
    argv: Sequence[str]
    env: dict[bytes, bytes]
    directory: str
    stdin: str | None = None
    # The path of `argv[0]`, if the caller has looked it up already.
    program: str | None = None
    idle_timeout: float | None = None
    stop_grace: float | None = None


class Processes:
    def __init__(self, scratch: Scratch, grace: Grace, *, owns_process: bool) -> None:
        self._scratch = scratch
        self._grace = grace
        self._owns_process = owns_process
        self._marker = f"CI_PARALLEL_JOB_OF_{os.urandom(6).hex().upper()}"
        self._encoded_marker = self._marker.encode()
        self._children: dict[Child, tuple[Command, Start]] = {}
        self._guardian: Guardian | None = None

    def start(self, command: Command, capture: Capture) -> Child:
        """Raises StepError, naming what is missing. If the start fails later, `wait` raises it."""
        directory = command.directory
        in_place = directory == _current_directory()
        if not in_place and not os.path.isdir(directory):
            raise StepError(Code.START_FAILED, f"the working directory {directory} does not exist")
        command.env[self._encoded_marker] = b"1"
        child, streams = None, []
        try:
            if self._guardian is None:
                self._set_up()
            child = Child(capture, self._readers, command.idle_timeout)
            streams.append(self._nothing if command.stdin is None else self._holding(command.stdin))
            streams.append(child.open_pipe())
            streams.append(child.open_pipe())
            where = None if in_place else directory
            work = partial(self._spawn, command, where, streams)
            start = Start(work, partial(self._started, child, streams))
            self._spawner.submit(start)
        except OSError as error:
            if child:
                child.close_pipes()
                self._close_streams(streams)
            raise _start_error(command, error) from None
        self._children[child] = command, start
        return child

    def _spawn(self, command: Command, where: str | None, streams: list[int]) -> int:
        """In a thread. It tells the guardian itself, since the event loop may be busy for long."""
        assert self._guardian
        pid = spawn(command.program or command.argv[0], command.argv, command.env, where, streams)
        self._guardian.watch(pid)
        return pid

    def _started(self, child: Child, streams: list[int], start: Start) -> None:
        self._close_streams(streams)
        command, _ = self._children[child]
        if start.pid is None:
            self._forget(child)
            child.fail(_start_error(command, start.error or ValueError("it was cancelled")))
            return
        try:
            child.watch(start.pid)
        except RuntimeError as error:
            child.fail(_start_error(command, error))

    def _close_streams(self, streams: list[int]) -> None:
        for descriptor in streams:
            if descriptor != self._nothing:
                os.close(descriptor)

    async def wait(self, child: Child) -> int:
        """The exit code, or minus the signal that killed it. If it raises, the group has ended."""
        try:
            code = await child.wait()
            if not child.is_drained:
                child.drain()
            if not child.is_drained:
                # A process that is being started may hold a copy of the pipe.
                await self._spawner.settle()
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
        """TERM, a grace period, then KILL: for the group, even if its leader has gone."""
        if child not in self._children:
            return
        command, start = self._children[child]
        start.is_withdrawn = True
        await start.wait()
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
            for child, (command, _) in self._children.items()
            if f"{command.directory}/".startswith(f"{directory}/")
        ]
        await asyncio.gather(*map(self.end, inside), return_exceptions=True)

    async def close(self) -> None:
        if self._guardian is None:
            return
        self._sweeper.cancel()
        longest = max([GRACE_SECONDS, *(one.stop_grace or 0 for one, _ in self._children.values())])
        groups = [self.end(child) for child in self._children]
        await asyncio.gather(self._end_escaped(longest), *groups, return_exceptions=True)
        self._opened.close()
        self._reap_orphans()

    def _set_up(self) -> None:
        self._escaped = EscapedProcesses(self._marker, owns_process=self._owns_process)
        with ExitStack() as opened:
            self._readers = opened.enter_context(closing(Readers()))
            self._spawner = opened.enter_context(closing(Spawner(self._readers)))
            self._nothing = os.open(os.devnull, os.O_RDONLY)
            opened.callback(os.close, self._nothing)
            self._guardian = opened.enter_context(closing(Guardian(self._scratch, self._marker)))
            self._opened = opened.pop_all()
        self._sweep()

    def _holding(self, text: str) -> int:
        """A file, so that a child that never reads its stdin cannot block us."""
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
        """Forget groups that have ended, before their ids can be given to another process."""
        self._reap_orphans()
        for child in list(self._children):
            if child.lingers and child.is_drained and not child.is_alive:
                self._forget(child)
        self._sweeper = asyncio.get_running_loop().call_later(_SWEEP_SECONDS, self._sweep)

    def _reap_orphans(self) -> None:
        """Linux gives orphans to this thread. Jobs belong to others, so their codes are safe."""
        with suppress(ChildProcessError):
            while self._escaped.adopts and os.waitpid(-1, os.WNOHANG | _OF_THIS_THREAD)[0]:
                pass

    async def _end_escaped(self, grace_seconds: float) -> None:
        def remaining() -> list[int]:
            spared = self._guardian.pid if self._guardian else 0
            return [pid for pid in self._escaped.find() if pid != spared and pid not in refused]

        def send(number: int, pids: list[int]) -> bool:
            for pid in pids:
                try:
                    # Its own group is about to be told, and one TERM is enough.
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


def _current_directory() -> str | None:
    try:
        return os.getcwd()
    except OSError:  # a job has removed it
        return None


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
