"""What every runner is given: its own settings, and what the run's jobs share."""

import asyncio
import os
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AsyncExitStack
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct

from ci_parallel.core.events import Listener, Notice
from ci_parallel.core.jobs import Limit
from ci_parallel.core.results import Display
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.shell.background import BackgroundOutput
from ci_parallel.runners.shell.slots import SlotNumbers
from ci_parallel.system.http.client import HttpClient, checked_headers
from ci_parallel.system.logs import Logs
from ci_parallel.system.process.manager import Processes
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.repository.commands import Git
from ci_parallel.system.scratch import Scratch
from ci_parallel.system.signals import Grace

T = TypeVar("T")

# How long a stopped job still waits to learn the id of the remote work that it has just asked for.
_SUBMISSION_SECONDS = 2.5


class Config(Struct, frozen=True):
    name: str
    # With templates filled in.
    settings: Mapping[str, Json]
    key: str | None
    limit: Limit

    def text(self, setting: str, default: str = "") -> str:
        return to_text(self.settings.get(setting, default))

    def headers(self, usual: Mapping[str, str]) -> dict[str, str]:
        given = self.settings.get("headers", {})
        return checked_headers(usual, {name: to_text(value) for name, value in given.items()})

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
    # The environment without the variables that jobs must not inherit, such as API keys.
    job_environ: dict[bytes, bytes]
    processes: Processes
    http: HttpClient
    scratch: Scratch
    secrets: Secrets
    logs: Logs
    grace: Grace
    emit: Listener
    # What a runner holds beyond its jobs goes here, to be ended with the run.
    closing: AsyncExitStack
    background: BackgroundOutput
    # Tells a file that we wrote, such as a `save_to`, from one that a job did.
    is_own_file: Callable[[str], bool]
    slots: SlotNumbers
    is_shard: bool = False
    # For a job that does not say.
    display: Display = Display.AT_END
    # False if jobs inherit `$GITHUB_OUTPUT` and its siblings, as under xargs.
    has_command_files: bool = True

    def new_git(self, variables: Mapping[str, str] = {}) -> "Git":

        added = {os.fsencode(name): os.fsencode(value) for name, value in variables.items()}
        return Git(
            self.processes, self.scratch, self.logs, self.job_environ | added, self.workspace
        )

    async def cancel_remote(self, key: str, cancel: Coroutine[Any, Any, None]) -> None:
        """Tell remote work to end, within a bounded time, and warn if that did not work."""
        if not await self.grace.finish(cancel):
            self.emit(
                Notice(f"{key}: its remote work could not be cancelled, and may still run", True)
            )

    async def submit(
        self, key: str, send: Coroutine[Any, Any, T], undo: Callable[[T], Awaitable[None]]
    ) -> T:
        """Start remote work. If stopped meanwhile, wait to learn its id, and undo it."""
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
