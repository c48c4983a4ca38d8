"""An agent CLI's process, and how it is stopped."""

import asyncio
import signal
from contextlib import suppress

from ci_parallel.core.jobs import Job
from ci_parallel.core.results import AttemptOutput
from ci_parallel.runners.prompt.agents.events import EventReader
from ci_parallel.runners.services import Services
from ci_parallel.runners.shell.process import Execution
from ci_parallel.system.process.child import Child, IdleError
from ci_parallel.system.process.groups import other_groups_under, signal_groups
from ci_parallel.system.process.manager import Command

_INTERRUPT_SECONDS = 1.0


class AgentExecution(Execution):
    def __init__(self, job: Job, services: Services) -> None:
        super().__init__(job, services, obeys_masks=False)

    async def watch(
        self, command: Command, reader: EventReader, printed: AttemptOutput
    ) -> int | None:
        """The exit code, or None if the CLI was stopped for retrying in vain."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                reader.on_fatal = lambda: deadline.reschedule(0)
                try:
                    return await self.run(command, printed, reader)
                finally:
                    reader.on_fatal = lambda: None
        return None

    async def _wait(self, child: Child) -> int:
        try:
            await child.wait()
        except (asyncio.CancelledError, IdleError):
            await self._stop(child)
            raise
        return await super()._wait(child)

    async def _stop(self, child: Child) -> None:
        """SIGINT comes first, since only then does Claude Code still report its cost."""
        if child.pid is None:
            await self._services.processes.end(child)
            return
        # The CLIs start each command in a group of its own, and do not always end it.
        commands = other_groups_under(child.pid)
        try:
            signal_groups([child.pid], signal.SIGINT)
            signal_groups(commands, signal.SIGTERM)
            await self._services.grace.until(
                lambda: child.exit_code is not None, _INTERRUPT_SECONDS
            )
        finally:
            try:
                await self._services.processes.end(child)
            finally:
                signal_groups(commands, signal.SIGKILL)
