"""The pin: an artifact with the timings by which all the shards of a run divide their items.

Shards cannot each take the newest timings from GitHub's cache. Another run's merge may save newer
ones at any moment, and the cache may be out of one shard's reach. A merge needs the shards'
artifacts anyway, so the first shard uploads what it found as an artifact, and the others read that.
"""

import asyncio
import tempfile
from collections.abc import Awaitable, Callable
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.features.state.entries import STATE_ERRORS
from ci_parallel.features.state.identity import USED_TIMINGS, WorkflowStep
from ci_parallel.github.artifacts import ArtifactService, NameTakenError
from ci_parallel.system.archives import unpack
from ci_parallel.system.files import read_bounded
from ci_parallel.system.scratch import Scratch

# The seconds between looks for a pin that another shard is still uploading.
WAITS = (0.05, 0.1, 0.25, 0.5, 1, 2, 4, 8)


class Pin:
    def __init__(self, service: ArtifactService, scratch: Scratch, step: WorkflowStep) -> None:
        self._service = service
        self._scratch = scratch
        # Workflows download their shards by patterns such as `ci-parallel-*` and `shard-*`.
        self._name = f"timings-for-ci-parallel-{step.plan}"

    async def agree(self, propose: Callable[[], Awaitable[bytes]]) -> bytes:
        """Returns the pinned timings. If there are none yet, it pins those that `propose` gives."""
        with suppress(*STATE_ERRORS):
            if (pinned := await self._read()) is not None:
                return pinned
        timings = await propose()
        with suppress(*STATE_ERRORS):
            try:
                await self._service.upload(self._name, Path(), (), extra={USED_TIMINGS: timings})
            except NameTakenError:
                for wait in WAITS:
                    await asyncio.sleep(wait)
                    if (pinned := await self._read()) is not None:
                        return pinned
        # If the pin is another shard's, that has most likely found the same.
        return timings

    async def _read(self) -> bytes | None:
        listed = await self._service.list_artifacts()
        if not (pins := [artifact for artifact in listed if artifact.name == self._name]):
            return None
        # A later attempt can use the name again, if it could not read the first pin.
        first = min(pins, key=lambda pin: (pin.created_at, pin.database_id))
        directory = Path(self._scratch.new_path())
        with tempfile.TemporaryFile() as archive:
            await self._service.download(first, archive, MAX_TEXT_BYTES)
            await unpack(archive, directory, MAX_TEXT_BYTES)
        return read_bounded(directory / USED_TIMINGS, MAX_TEXT_BYTES)
