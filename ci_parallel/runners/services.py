"""What every runner is given: its own settings, and what the run's jobs share."""

import asyncio
import heapq
import os
from collections.abc import Awaitable, Callable, Coroutine, Iterator, Mapping, Set
from contextlib import AsyncExitStack
from pathlib import Path
from typing import TypeVar

from msgspec import Struct

from ci_parallel.core.events import Listener, Notice
from ci_parallel.core.results import Display
from ci_parallel.core.values import Json, listing, to_text
from ci_parallel.plan.jobs import Limit
from ci_parallel.system.git.commands import Git
from ci_parallel.system.http.client import HttpClient
from ci_parallel.system.http.messages import checked_headers
from ci_parallel.system.logs import Logs
from ci_parallel.system.process.capture import Capture
from ci_parallel.system.process.child import Child
from ci_parallel.system.process.manager import Processes
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.scratch import Scratch
from ci_parallel.system.signals import Grace

_MOST_JOBS_SHOWN = 10
_LINES_SHOWN = 20

T = TypeVar("T")

# How long a stopped job still waits to learn the id of the remote work that it has just asked for.
_SUBMISSION_SECONDS = 2.5


class Config(Struct, frozen=True):
    """One runner's name, settings, key and limit."""

    name: str
    # The templates in these are already rendered.
    settings: Mapping[str, Json]
    key: str | None
    limit: Limit
    # The key is in one of the provider's usual variables, and not in one that the plan names.
    is_key_found: bool = False

    def text(self, setting: str, default: str = "") -> str:
        return to_text(self.settings.get(setting, default))

    def headers(self, defaults: Mapping[str, str]) -> dict[str, str]:
        """The default headers, overridden by the runner's `headers`. Raises StepError."""
        configured = self.settings.get("headers", {})
        return checked_headers(
            defaults, {name: to_text(value) for name, value in configured.items()}
        )

    @property
    def bearer(self) -> dict[str, str]:
        return {"authorization": f"Bearer {self.key}"} if self.key else {}


class Services(Struct, frozen=True):
    """What a runner may use to reach the outside world. One is shared by all runners of a run.

    The run closes these when its last job has ended, also after a failure or a signal. So a process
    or a connection that is opened through them cannot outlive the run.
    """

    workspace: Path
    environ: Mapping[str, str]
    # The part of `environ` that jobs may inherit, unless `key_variables` has the name.
    inheritable: Mapping[bytes, bytes]
    # The variables that hold runners' keys. The run adds a name as soon as it learns of one.
    key_variables: Set[str]
    processes: Processes
    http: HttpClient
    scratch: Scratch
    secrets: Secrets
    logs: Logs
    grace: Grace
    emit: Listener
    # A runner registers here whatever outlives its jobs, so that it is closed with the run.
    closing: AsyncExitStack
    background: "BackgroundOutput"
    # Whether ci-parallel wrote the file, as with `save_to`, and not a job.
    is_own_file: Callable[[str], bool]
    slots: "SlotNumbers"
    is_shard: bool = False
    # The default for a job that sets no `display`.
    display: Display = Display.AT_END
    # False if jobs inherit `$GITHUB_OUTPUT` and its siblings, as under xargs.
    has_command_files: bool = True

    @property
    def job_environ(self) -> dict[bytes, bytes]:
        """A new copy of the environment that a job inherits, which has no runner's key."""
        withheld = set(map(os.fsencode, self.key_variables))
        return {name: value for name, value in self.inheritable.items() if name not in withheld}

    def new_git(self, variables: Mapping[str, str] = {}) -> Git:
        added = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        return Git(
            self.processes, self.scratch, self.logs, self.job_environ | added, self.workspace
        )

    async def cancel_remote(self, key: str, cancel: Coroutine[object, object, None]) -> None:
        """Cancels remote work within a bounded time, and warns if that did not work."""
        if not await self.grace.finish(cancel):
            self.emit(
                Notice(f"{key}: its remote work could not be cancelled, and may still run", True)
            )

    async def submit(
        self, key: str, send: Coroutine[object, object, T], undo: Callable[[T], Awaitable[None]]
    ) -> T:
        """Starts remote work. If cancelled meanwhile, waits for the work's id and undoes it."""
        task = asyncio.ensure_future(send)

        async def undo_once_known() -> None:
            async with asyncio.timeout(_SUBMISSION_SECONDS):
                started = await task
            await undo(started)

        try:
            return await asyncio.shield(task)
        except asyncio.CancelledError:
            await self.cancel_remote(key, undo_once_known())
            raise


class SlotNumbers:
    """Hands out `$CI_PARALLEL_SLOT`, a small number that no two running commands share."""

    def __init__(self) -> None:
        self._free: list[int] = []
        self._made = 0

    def take(self) -> int:
        """Returns the lowest free number, so every number stays below the run's limit."""
        if self._free:
            return heapq.heappop(self._free)
        self._made += 1
        return self._made - 1

    def give_back(self, number: int) -> None:
        heapq.heappush(self._free, number)


class BackgroundOutput:
    """Tracks what a job's background processes print after the job has ended."""

    def __init__(self) -> None:
        self._jobs: dict[str, tuple[Child, Capture]] = {}

    def watch(self, key: str, child: Child, capture: Capture) -> None:
        """Records a job that has ended while a process of its own holds its stdout or stderr."""
        self._jobs[key] = (child, capture)

    def forget(self, key: str) -> None:
        self._jobs.pop(key, None)

    def still_running(self) -> list[str]:
        return [key for key, (child, _) in self._jobs.items() if not child.is_drained]

    def notices(self, stopped: list[str], *, run_failed: bool) -> Iterator[Notice]:
        """`stopped` is what `still_running` gave just before the run ended those processes."""
        late = {
            key: capture.late_output
            for key, (_, capture) in self._jobs.items()
            if capture.late_output
        }
        if late:
            yield Notice(
                f"background processes of {listing(list(late))} printed after the job had ended; "
                "that output is not in the result, only in a job's log. To wait for them, end "
                "the script with `wait`"
            )
        if silent := [key for key in stopped if key not in late]:
            yield Notice(
                f"background processes of {listing(silent)} were still running at the end, and "
                "were stopped. To wait for them, end the script with `wait`"
            )
        for key in list(late)[:_MOST_JOBS_SHOWN] if run_failed else ():
            lines = late[key].decode(errors="replace").rstrip().split("\n")[-_LINES_SHOWN:]
            yield Notice("\n".join([f"{key} printed this after it had ended:", *lines]), True)
