"""Our entries in GitHub's cache: their keys, and moving files to and from them."""

import os
import tempfile
from collections.abc import Iterable, Mapping
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.features.state.identity import WorkflowStep
from ci_parallel.github.cache import CacheService, Found, Saving
from ci_parallel.github.service import ServiceError
from ci_parallel.system.archives import ArchiveError, pack, unpack
from ci_parallel.system.files import read_bounded
from ci_parallel.system.scratch import Scratch

# What restoring or saving any state may raise.
STATE_ERRORS = (ServiceError, ArchiveError, OSError)
_TIMINGS = "timings.json"
_KEY = "key"


class Series(Struct, frozen=True):
    """The entries that one step saves of one kind, of which a run takes the newest.

    An entry cannot be replaced, so each has a key of its own. Those with the same inputs come
    first, which keeps two calls of a reusable workflow apart. Inputs may also differ in every run,
    so any other entry of the step is the next choice.
    """

    kind: str
    family: str
    exact: str
    # The rest is for a step without an `id`, whose family is its inputs and whose exact part is its
    # position. This ends each key that is saved in this workflow run.
    run: str = ""
    # A key can be looked up only by its start. So these small entries hold the key that was saved
    # last in the step's position, for when its inputs have changed.
    by_position: "Series | None" = None

    @property
    def prefixes(self) -> list[str]:
        family = f"ci-parallel-{self.kind}-v1-{self.family}-"
        return [f"{family}{self.exact}-", family]

    def new_key(self) -> str:
        return f"{self.prefixes[0]}{os.urandom(8).hex()}{self.run}"

    def is_from_twin(self, key: str) -> bool:
        """Whether a step with the same inputs, but in another position, saved it in this run."""
        is_own = key.startswith(self.prefixes[0])
        return bool(self.run) and key.endswith(self.run) and not is_own


def series_of(kind: str, step: WorkflowStep) -> Series:
    """A step without an `id` is looked for by its inputs first, and only then by its position."""
    if step.has_id:
        return Series(kind, step.place, step.identity)
    # act gives every run the same id.
    run = "" if step.is_under_act else f"-{step.run_id}"
    return Series(kind, step.work, step.place, run, Series("position", kind, step.place))


class Entries:
    """Moves directories to and from the cache. The methods raise STATE_ERRORS."""

    def __init__(self, service: CacheService, scratch: Scratch) -> None:
        self.service = service
        self._scratch = scratch

    async def restore(self, series: Series, target: Path, most_bytes: int) -> bool:
        """Unpacks the newest entry into a directory of ours. Returns False if there is none."""
        if not self.service.may_read:
            raise ServiceError("this run may not read GitHub's cache")
        if found := await self._newest(series):
            await self._unpack(found, target, most_bytes)
        return found is not None

    async def save(
        self, series: Series, directory: Path, files: Iterable[Path], extra: Mapping[str, bytes]
    ) -> None:
        key = series.new_key()
        saving = await self._save(key, directory, files, extra)
        if saving is Saving.DENIED:
            raise ServiceError("this run may not write to GitHub's cache")
        if saving is Saving.TAKEN:
            raise ServiceError("its key is taken")
        if series.by_position:
            with suppress(*STATE_ERRORS):
                await self._save(series.by_position.new_key(), Path(), (), {_KEY: key.encode()})

    async def newest_timings(self, series: Series) -> bytes:
        """Returns the content of a file for `--timings`, which is empty if there are none."""
        found = await self._newest(series)
        return await self._member_of(found, _TIMINGS) if found else b""

    async def save_timings(self, series: Series, timings: bytes) -> None:
        await self.save(series, Path(), (), {_TIMINGS: timings})

    async def _newest(self, series: Series) -> Found | None:
        found = await self.service.find(series.prefixes)
        if found and not series.is_from_twin(found.key):
            return found
        if series.by_position and (
            found := await self.service.find(series.by_position.prefixes[:1])
        ):
            key = await self._member_of(found, _KEY)
            return await self.service.find([key.decode(errors="replace")])
        return None

    async def _member_of(self, found: Found, name: str) -> bytes:
        directory = Path(self._scratch.new_path())
        await self._unpack(found, directory, MAX_TEXT_BYTES)
        return read_bounded(directory / name, MAX_TEXT_BYTES)

    async def _unpack(self, found: Found, target: Path, most_bytes: int) -> None:
        with tempfile.TemporaryFile() as archive:
            await self.service.download(found, archive, most_bytes)
            await unpack(archive, target, most_bytes)

    async def _save(
        self, key: str, directory: Path, files: Iterable[Path], extra: Mapping[str, bytes]
    ) -> Saving:
        if not self.service.may_write:
            return Saving.DENIED
        with tempfile.TemporaryFile() as archive:
            await pack(archive, directory, files, extra)
            return await self.service.save(key, archive)
