"""What the cached jobs of one run share."""

import asyncio
import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager, suppress
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.events import Event, Notice, StepEnded
from ci_parallel.core.jobs import PreparedJob
from ci_parallel.core.results import Status
from ci_parallel.run.caching.claims import Claims
from ci_parallel.run.caching.declared import Declared
from ci_parallel.run.caching.keys import Keys
from ci_parallel.run.request import RunRequest
from ci_parallel.runners.services import Services
from ci_parallel.store.cache.directory import CacheDirectory
from ci_parallel.store.cache.key import digest_of
from ci_parallel.system.file_sets.inputs import Digests
from ci_parallel.system.files import reason
from ci_parallel.system.tasks import in_thread

_LOCK_POLL_SECONDS = 0.05
_MOST_WARNINGS = 10


class Draft(Struct, frozen=True):
    path: Path
    key: str
    job_id: str


class Cache:
    def __init__(self, request: RunRequest, services: Services) -> None:
        self.services = services
        self.is_on = request.uses_cache
        self.directory = CacheDirectory(request.cache_path, request.cache_bytes)
        self.own_paths = [os.path.realpath(path) for path in request.own_paths()]
        path = request.source.path
        self.plan_name = os.path.relpath(path, request.workspace) if path else request.source.name
        self.digests = Digests()
        self.keys = Keys(services, self.digests)
        self.claims = Claims()
        # By the job's key. An assertion or a rule may still fail a job whose command has passed.
        self.drafts: dict[str, Draft] = {}
        self._warnings_left = _MOST_WARNINGS
        self._is_used = False

    @asynccontextmanager
    async def holding_outputs(self, declared: Declared, job: PreparedJob) -> AsyncIterator[None]:
        """Keeps another run in the same workspace from changing them meanwhile."""
        self._is_used = True
        self.claims.add(declared)
        descriptor = None
        is_shared = declared.outputs.globs and not declared.job.scope.in_worktree
        name = digest_of([str(declared.root), sorted(declared.outputs.patterns)])
        while is_shared and descriptor is None and (self.is_on or self.directory.path.exists()):
            try:
                descriptor = self.directory.try_lock(name)
            except BlockingIOError:
                job.waiting_for = "waiting for another job or run that has the same `outputs`"
                await asyncio.sleep(_LOCK_POLL_SECONDS)
            except OSError:  # a read-only cache, or a file system without locks
                break
        job.waiting_for = None
        try:
            yield
        finally:
            if descriptor is not None:
                os.close(descriptor)

    def on_event(self, event: Event) -> None:
        if type(event) is not StepEnded:
            return
        if event.result.status is Status.COMPLETED and (draft := self.drafts.get(event.result.key)):
            try:
                self.directory.commit(draft.path, draft.key, draft.job_id)
            except OSError as error:
                self.warn(event.result.key, self.write_error(error))
        self.discard(event.result.key)

    def discard(self, key: str) -> None:
        if draft := self.drafts.pop(key, None):
            with suppress(OSError):
                draft.path.unlink()

    def write_error(self, error: OSError) -> str:
        return f"{error.filename or self.directory.path}: {reason(error)}"

    def warn(self, key: str, why: str) -> None:
        if self._warnings_left:
            self._warnings_left -= 1
            more = "" if self._warnings_left else "; later ones get no warning"
            self.services.emit(Notice(f"{key} is not stored in the cache: {why}{more}", True))

    async def close(self) -> None:
        for key in list(self.drafts):
            self.discard(key)
        if self.is_on and self._is_used:
            with suppress(OSError):
                await in_thread(self.directory.prune)
