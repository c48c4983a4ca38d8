"""Wraps a runner, so that a job whose key is in the cache is restored instead of run."""

import asyncio
import os
import time
from collections.abc import Sequence
from functools import partial

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.jobs import Job, PreparedJob, Runner
from ci_parallel.core.results import UNCACHED, AttemptOutput
from ci_parallel.core.values import listing
from ci_parallel.run.caching.cache import Cache, Draft
from ci_parallel.run.caching.declared import Declared
from ci_parallel.run.caching.transfer import NotStorableError, Transfer
from ci_parallel.store.cache.entry import DamagedError, read_entry
from ci_parallel.store.cache.key import KeyParts
from ci_parallel.system.file_sets.inputs import Snapshot, take_snapshot
from ci_parallel.system.file_sets.outputs import remove
from ci_parallel.system.file_sets.tree import Found, Tree
from ci_parallel.system.files import reason
from ci_parallel.system.tasks import CheckStop, in_stoppable_thread

# File times move in steps of up to 10 ms. After this wait, an edit is sure to get a later one.
_FILE_CLOCK_SECONDS = 0.02


class CachingRunner:
    def __init__(self, runner: Runner, cache: Cache) -> None:
        self._runner = runner
        self._cache = cache

    def prepare(self, job: Job) -> PreparedJob:
        prepared = self._runner.prepare(job)
        return _CachedJob(job, prepared, self._cache) if job.spec.cache else prepared


class _CachedJob(PreparedJob):
    """Only its first attempt looks in the cache. A later one means that something was wrong."""

    _inputs: Snapshot
    _parts: KeyParts
    _is_first = True
    # The outputs that were there before, and those of them that git tracks and that are gone.
    _were_there: Sequence[str] = ()
    _lost: Sequence[str] = ()
    _miss: str | None = None

    def __init__(self, job: Job, command: PreparedJob, cache: Cache) -> None:
        super().__init__(command.request, command.limits)
        self.runner_name = command.runner_name
        self._key = job.key
        self._command = command
        self._cache = cache
        self._declared = Declared(job, command.request)
        uncached = [name for name, key in job.scope.upstream_keys.items() if key == UNCACHED]
        self._uses_cache = cache.is_on and not uncached
        if cache.is_on and uncached:
            self._miss = f"it waits for {listing(uncached, most=3)}, which ran uncached"

    async def run(self, attempt: AttemptOutput) -> None:
        attempt.cache_key = UNCACHED
        self._cache.discard(self._key)
        try:
            async with self._cache.holding_outputs(self._declared, self):
                if hit := await in_stoppable_thread(self._restore_or_clear):
                    self._replay(hit, attempt)
                else:
                    await self._run_and_store(attempt)
        except OSError as error:
            message = f"cannot use {error.filename or 'the files of `cache`'}: {reason(error)}"
            raise StepError(Code.CACHE_ERROR, message) from None
        finally:
            if self._lost:
                message = (
                    f"{self._key}: `outputs` matched {listing(list(self._lost), most=5)}, "
                    "which git tracks and the job did not make; `git restore` brings it back"
                )
                self._cache.services.emit(Notice(message, is_warning=True))

    def _replay(self, hit: AttemptOutput, attempt: AttemptOutput) -> None:
        attempt.take_from(hit)
        attempt.is_cached = True
        attempt.check(self._declared.job.step.schema)
        self._miss = "its stored result fails an assertion"

    async def _run_and_store(self, attempt: AttemptOutput) -> None:
        attempt.cache_miss = self._miss
        if abs(time.time() - self._inputs.last_change_ns / 1e9) < _FILE_CLOCK_SECONDS:
            await asyncio.sleep(_FILE_CLOCK_SECONDS)
        began = time.monotonic()
        await self._command.run(attempt)
        attempt.duration_ms = round((time.monotonic() - began) * 1000)
        lingers = self._key in self._cache.services.background.still_running()
        try:
            store = partial(self._check_and_store, attempt, lingers)
            attempt.cache_key = await in_stoppable_thread(store)
        except NotStorableError as error:
            self._cache.discard(self._key)
            self._cache.warn(self._key, str(error))

    # These block, and run in a thread.

    def _restore_or_clear(self, check_stop: CheckStop) -> AttemptOutput | None:
        """Old outputs are removed, or a file that the job no longer makes would be stored."""
        declared, tree = self._declared, self._tree(check_stop)
        self._inputs = self._look_at_inputs(tree)
        declared.check_inputs(self._inputs)
        self._parts = declared.key_parts(self._inputs)
        is_first, self._is_first = self._is_first, False
        found = self._look_at_outputs(tree)
        if is_first:
            self._were_there = [one.path for one in found if not one.is_directory]
        if is_first and self._uses_cache and (hit := self._restore(tree, found)):
            self._note_lost(tree)
            return hit
        remove(tree, self._look_at_outputs(tree))
        return None

    def _restore(self, tree: Tree, found: Sequence[Found]) -> AttemptOutput | None:
        cache, key = self._cache, self._parts.key
        transfer = Transfer(self._declared, tree, cache.services)
        if not cache.directory.entry(key).is_file():
            if earlier := cache.directory.latest_parts(self._declared.job_id):
                self._miss = self._parts.changes_since(earlier)
            return None
        try:
            with read_entry(cache.directory.entry(key)) as entry:
                if entry.description.parts != self._parts:
                    raise DamagedError
                if entry.description.root not in (None, tree.root):
                    self._miss = "it handed on the path of another workspace"
                    return None
                cache.directory.mark_used(key)
                return transfer.load(entry, found, cache.digests)
        except DamagedError:
            self._miss = "its entry is damaged"
        except OSError as error:
            self._miss = f"its entry cannot be restored: {reason(error)}"
        return None

    def _check_and_store(self, attempt: AttemptOutput, lingers: bool, check_stop: CheckStop) -> str:
        """Returns the key for later jobs. Raises NotStorableError, which fails no job."""
        cache, tree = self._cache, self._tree(check_stop)
        found = self._look_at_outputs(tree)
        self._note_lost(tree)
        self._declared.check_made(found)
        touched = self._look_at_inputs(tree).touched_since(self._inputs)
        if not self._uses_cache:
            return UNCACHED
        if touched:
            raise NotStorableError(f"{listing(touched, most=3)} changed while it ran")
        if lingers:
            raise NotStorableError("it left a process running")
        if _size_of(found) > cache.directory.most_bytes:
            raise NotStorableError("its outputs are larger than the whole cache may be")
        try:
            draft = Draft(cache.directory.new_draft(), self._parts.key, self._declared.job_id)
            cache.drafts[self._key] = draft
            transfer = Transfer(self._declared, tree, cache.services)
            return transfer.save(draft.path, self._parts, found, attempt).key_for_later_jobs
        except OSError as error:
            raise NotStorableError(cache.write_error(error)) from None

    def _note_lost(self, tree: Tree) -> None:
        gone = [path for path in self._were_there if not os.path.lexists(tree.absolute(path))]
        self._lost = self._cache.tracked_among(self._declared.root, gone)

    def _tree(self, check_stop: CheckStop) -> Tree:
        return Tree(self._declared.root, self._cache.own_paths, check_stop)

    def _look_at_inputs(self, tree: Tree) -> Snapshot:
        inputs = take_snapshot(tree, self._declared.inputs, self._cache.digests)
        self._declared.check_apart(inputs)
        return inputs

    def _look_at_outputs(self, tree: Tree) -> list[Found]:
        found = self._declared.find_outputs(tree)
        self._cache.claims.check(self._declared, found)
        return found


def _size_of(found: Sequence[Found]) -> int:
    return sum(one.status.st_size for one in found if one.is_file)
