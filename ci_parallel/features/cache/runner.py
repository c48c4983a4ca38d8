"""Wraps a runner, so that a job whose key is in the cache is restored instead of run."""

import asyncio
import os
import re
import time
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.attempts import UNCACHED, AttemptOutput, CacheUse
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import Event, Notice, StepEnded
from ci_parallel.core.results import Status
from ci_parallel.core.structs import replace
from ci_parallel.core.values import listing
from ci_parallel.features.cache.declared import Claims, Declared, EmptyOutputs
from ci_parallel.features.cache.files import (
    Digests,
    InputSnapshot,
    OutputFile,
    as_output,
    check_paths,
    take_snapshot,
)
from ci_parallel.features.cache.keys import (
    Keys,
    NamedInputs,
    in_tool_caches,
    known_by_products,
    marks_of,
    new_by_products,
)
from ci_parallel.features.cache.outputs import ExistingOutputs, NotStorableError, Transfer
from ci_parallel.features.cache.secret_use import SecretUse, secret_use_in
from ci_parallel.features.cache.storage import (
    CacheDirectory,
    DamagedError,
    Description,
    EntryReader,
    KeyParts,
    Notes,
    digest_of,
    key_for_later_jobs,
    read_entry,
)
from ci_parallel.plan.jobs import Job, PreparedJob, Runner
from ci_parallel.runners.services import Services
from ci_parallel.system.files import reason
from ci_parallel.system.tasks import CheckStop, in_stoppable_thread, in_thread
from ci_parallel.system.tree import Tree, TreeEntry

_LOCK_POLL_SECONDS = 0.05
_MOST_WARNINGS = 10

# File times advance in steps of up to 10 ms. After this wait, any edit gets a later time.
_FILE_CLOCK_SECONDS = 0.02
_ALREADY_EXISTS = re.compile(r"(?:file|already) exists|not empty", re.IGNORECASE)
_CLEANING_HINT = "`cache` does not delete `outputs` before the job, so have the script remove them"


class Draft(Struct, frozen=True):
    """An entry that has been written, and enters the cache only if its step completes."""

    path: Path
    key: str
    job_id: str


class Cache:
    """The state that the cached jobs of one run share."""

    def __init__(
        self,
        directory: CacheDirectory,
        services: Services,
        *,
        plan_name: str,
        own_paths: Iterable[Path],
        secret_use: SecretUse,
        is_on: bool,
    ) -> None:
        """`own_paths` are written by the run itself, and so are never inputs or outputs."""
        self.services = services
        self.is_on = is_on
        self.directory = directory
        self.own_paths = [os.path.realpath(path) for path in own_paths]
        self.plan_name = plan_name
        self.digests = Digests()
        self.keys = Keys(services, self.digests)
        self.claims = Claims()
        self.empty_outputs = EmptyOutputs(services.emit)
        self.secret_use = secret_use
        # The drafts by the job's key. An assertion or a rule may still fail a job whose command
        # passed.
        self.drafts: dict[str, Draft] = {}
        self._warnings_left = _MOST_WARNINGS
        self._is_used = False

    @asynccontextmanager
    async def holding_outputs(self, declared: Declared, job: PreparedJob) -> AsyncIterator[None]:
        """Locks a job's outputs against other jobs and runs that declare the same ones."""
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
        """Commits a job's draft if its step has completed, and discards it otherwise."""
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
        """Discards the remaining drafts, and prunes the cache to its size limit."""
        for key in list(self.drafts):
            self.discard(key)
        if self.is_on and self._is_used:
            with suppress(OSError):
                await in_thread(self.directory.prune)


class CachingRunner:
    """Adds the cache to the jobs that have `cache`, and passes all others through."""

    def __init__(self, runner: Runner, cache: Cache) -> None:
        self._runner = runner
        self._cache = cache

    def prepare(self, job: Job) -> PreparedJob:
        prepared = self._runner.prepare(job)
        return _CachedJob(job, prepared, self._cache) if job.spec.cache else prepared


class _CachedJob(PreparedJob):
    """A job that is restored from the cache, or else run and stored there.

    Only the first attempt looks in the cache, since a retry means that the result was wrong.
    """

    # `_read_inputs` sets these six at the start of each attempt.
    _named: NamedInputs
    _inputs: InputSnapshot
    _by_products: set[str]
    _existing: ExistingOutputs
    _notes: Notes
    _parts: KeyParts
    _is_first_attempt = True
    # Why the job was not restored, for the report.
    _miss: str | None = None

    def __init__(self, job: Job, command: PreparedJob, cache: Cache) -> None:
        super().__init__(command.request, command.limits)
        self.runner_name = command.runner_name
        self._key = job.key
        self._command = command
        self._cache = cache
        self._declared = Declared(job, command.request, cache.plan_name)
        uncached = [name for name, part in job.scope.upstream.items() if part.key == UNCACHED]
        self._uses_cache = cache.is_on and not uncached
        if cache.is_on and uncached:
            self._miss = f"it waits for {listing(uncached, most=3)}, which is not cached"

    async def run(self, attempt: AttemptOutput) -> None:
        attempt.cache = CacheUse(UNCACHED)
        self._cache.discard(self._key)
        try:
            async with self._cache.holding_outputs(self._declared, self):
                if hit := await in_stoppable_thread(self._look_up):
                    self._replay(hit, attempt)
                else:
                    await self._run_and_store(attempt)
            if self._uses_cache and secret_use_in(self._parts):
                attempt.cache = replace(attempt.cache, uses_secret=True)
        except OSError as error:
            message = f"cannot use {error.filename or 'the files of `cache`'}: {reason(error)}"
            raise StepError(Code.CACHE_ERROR, message) from None

    async def preview(self, attempt: AttemptOutput) -> None:
        attempt.cache = CacheUse(UNCACHED, miss="its inputs are not all there yet")
        with suppress(OSError, StepError):
            attempt.cache = await in_stoppable_thread(self._foresee)

    def _replay(self, hit: AttemptOutput, attempt: AttemptOutput) -> None:
        attempt.take_from(hit)
        attempt.cache = replace(attempt.cache, is_hit=True)
        attempt.check(self._declared.job.step.schema)
        # This is reported only if there is another attempt.
        self._miss = "its stored result fails an assertion"

    async def _run_and_store(self, attempt: AttemptOutput) -> None:
        attempt.cache = CacheUse(UNCACHED, miss=self._miss)
        last_change_ns = max(self._inputs.last_change_ns, self._existing.last_change_ns)
        if abs(time.time() - last_change_ns / 1e9) < _FILE_CLOCK_SECONDS:
            await asyncio.sleep(_FILE_CLOCK_SECONDS)
        began, self._began_at = time.monotonic(), time.time() - _FILE_CLOCK_SECONDS / 2
        try:
            await self._command.run(attempt)
        except StepError as error:
            if self._existing.found and _ALREADY_EXISTS.search(message := error.failure.message):
                error.failure = error.failure._replace(message=f"{message}; {_CLEANING_HINT}")
            # Note the failed job's by-products, so that the next run does not take them for inputs.
            with suppress(StepError, OSError):
                await in_stoppable_thread(
                    lambda check_stop: self._inspect_after_run(self._tree(check_stop))
                )
            raise
        attempt.duration_ms = round((time.monotonic() - began) * 1000)
        left_process = self._key in self._cache.services.background.still_running()
        try:
            await in_stoppable_thread(partial(self._check_and_store, attempt, left_process))
        except NotStorableError as error:
            self._cache.discard(self._key)
            self._cache.warn(self._key, str(error))

    # The methods below block, and run in a thread.

    def _look_up(self, check_stop: CheckStop) -> AttemptOutput | None:
        """On a hit, restores and returns the result."""
        self._read_inputs(tree := self._tree(check_stop))
        is_first, self._is_first_attempt = self._is_first_attempt, False
        return self._restore(tree) if is_first and self._uses_cache else None

    def _foresee(self, check_stop: CheckStop) -> CacheUse:
        """Tells whether the job would be a hit, and writes nothing."""
        self._read_inputs(tree := self._tree(check_stop))
        if self._uses_cache and self._has_entry(tree):
            with (
                suppress(DamagedError),
                read_entry(self._cache.directory.entry(self._parts.key)) as entry,
            ):
                self._miss = self._why_unusable(tree, entry)
                if not self._miss:
                    return CacheUse(entry.description.key_for_later_jobs, is_hit=True)
        return CacheUse(UNCACHED, miss=self._miss)

    def _read_inputs(self, tree: Tree) -> None:
        """Also computes the key, if the job uses the cache."""
        cache, declared = self._cache, self._declared
        self._named = cache.keys.named_by(declared, tree)
        self._inputs = self._snapshot_inputs(tree, self._named)
        declared.check_inputs(self._inputs)
        self._existing = ExistingOutputs(tree, declared.outputs, self._find_outputs(tree))
        self._notes = cache.directory.notes(declared.notes_name)
        self._by_products = known_by_products(self._inputs, self._notes)
        self._by_products |= self._in_tool_caches(tree, self._inputs)
        if self._uses_cache:
            files = self._inputs.without(self._by_products)
            parts = cache.keys.parts(declared, tree, files, self._named)
            self._parts = cache.secret_use.added_to(parts, declared, self._named.texts)

    def _has_entry(self, tree: Tree) -> bool:
        """If there is none, it notes in `_miss` what has changed since the job's latest."""
        directory = self._cache.directory
        if directory.entry(self._parts.key).is_file():
            return True
        if latest := directory.latest(self._declared.job_id):
            self._miss = self._parts.changes_since(latest.parts, tree.root)
        return False

    def _restore(self, tree: Tree) -> AttemptOutput | None:
        """Restores the entry and returns its result. On a miss, notes the reason in `_miss`."""
        cache, key, job_id = self._cache, self._parts.key, self._declared.job_id
        if not self._has_entry(tree):
            return None
        try:
            with read_entry(cache.directory.entry(key)) as entry:
                self._miss = self._why_unusable(tree, entry)
                if not self._miss:
                    transfer = Transfer(self._declared, tree, cache.services)
                    hit = transfer.load(entry, self._existing.found, cache.digests)
                    cache.directory.mark_used(key, job_id)
                    self._note_made(entry.description)
                    cache.empty_outputs.add(
                        self._declared, has_made_any=bool(entry.description.files)
                    )
                    return hit
        except DamagedError:
            self._miss = "its entry is damaged"
        except OSError as error:
            self._miss = f"its entry cannot be restored: {reason(error)}"
        return None

    def _why_unusable(self, tree: Tree, entry: EntryReader) -> str | None:
        description = entry.description
        if description.parts != self._parts:
            raise DamagedError
        if description.root not in (None, tree.root):
            return "it handed on the path of another workspace"
        if self._declared.outputs.globs and not (
            description.files or self._declared.job.scope.loops
        ):
            raise DamagedError
        check_paths(tree, description.files, self._declared.outputs)
        return self._existing.why_not_replaceable(
            tree,
            description.files,
            recorded=self._recorded_outputs,
            is_incremental=self._notes.is_incremental,
            digests=self._cache.digests,
            environ=self._cache.services.environ,
        )

    def _recorded_outputs(self) -> Sequence[OutputFile]:
        latest = self._cache.directory.latest(self._declared.job_id)
        return latest.files if latest else ()

    def _inspect_after_run(self, tree: Tree) -> tuple[list[TreeEntry], list[str]]:
        """Returns the job's outputs and the inputs touched while it ran, and updates its notes."""
        cache, declared = self._cache, self._declared
        outputs = self._find_outputs(tree)
        inputs = self._snapshot_inputs(tree, cache.keys.named_by(declared, tree))
        created = new_by_products(tree, self._inputs, inputs, declared, cache.services.environ)
        by_products = self._by_products | created | self._in_tool_caches(tree, inputs)
        notes = Notes(marks_of(by_products, inputs), bool(self._existing.unwritten(outputs)))
        has_directory = cache.is_on or cache.directory.path.exists()
        if notes != self._notes and has_directory and not declared.job.scope.in_worktree:
            with suppress(OSError):
                cache.directory.keep_notes(declared.notes_name, notes)
        return outputs, inputs.touched_since(self._inputs, ignoring=by_products)

    def _check_and_store(
        self, attempt: AttemptOutput, left_process: bool, check_stop: CheckStop
    ) -> None:
        """Writes a draft entry of the outputs, and sets the key that later jobs build on.

        Raises NotStorableError, which is only a warning and fails no job.
        """
        cache, tree = self._cache, self._tree(check_stop)
        outputs, touched = self._inspect_after_run(tree)
        self._declared.check_made(outputs)
        cache.empty_outputs.add(self._declared, has_made_any=bool(outputs))
        if not self._uses_cache:
            return
        if touched:
            raise NotStorableError(
                f"{listing(touched, most=3)} changed while it ran; "
                f'if the job does not read it, add "!{touched[0]}" to `inputs`'
            )
        if not outputs and (stray := self._declared.written_beside_outputs(tree, self._began_at)):
            raise NotStorableError(f"it wrote {stray}, which is not among its `outputs`")
        if left_process:
            raise NotStorableError("it left a process running")
        try:
            if partial_build := self._why_incomplete(tree, outputs):
                # Later jobs can still be cached, under a key that covers the outputs as they are.
                files = [as_output(file, partial(cache.digests.of, tree, file)) for file in outputs]
                attempt.cache = replace(attempt.cache, key=key_for_later_jobs(self._parts, files))
                raise NotStorableError(partial_build)
            if _size_of(outputs) > cache.directory.most_bytes:
                raise NotStorableError("its outputs are larger than the whole cache may be")
            draft = Draft(cache.directory.new_draft(), self._parts.key, self._declared.job_id)
            cache.drafts[self._key] = draft
            transfer = Transfer(self._declared, tree, cache.services)
            description = transfer.save(draft.path, self._parts, outputs, attempt)
        except OSError as error:
            raise NotStorableError(cache.write_error(error)) from None
        attempt.cache = replace(attempt.cache, key=description.key_for_later_jobs)
        self._note_made(description)

    def _note_made(self, description: Description) -> None:
        if not (secret_use_in(self._parts) or self._declared.job.scope.in_worktree):
            self._cache.secret_use.note_made(file.path for file in description.files)

    def _why_incomplete(self, tree: Tree, outputs: Sequence[TreeEntry]) -> str | None:
        """Says why the outputs may hold leftovers of an earlier build, or returns None."""
        if build_info := self._existing.updated_build_info(tree, self._declared.outputs):
            return f"it was an incremental build, from {build_info[0]}"
        if unwritten := self._existing.unwritten(outputs):
            return (
                f"it did not write {listing(unwritten, most=3)}; "
                "have the script remove old outputs, and exclude your own files with `!`"
            )
        return None

    def _in_tool_caches(self, tree: Tree, inputs: InputSnapshot) -> set[str]:
        """Returns the inputs that lie in tools' cache directories, and so do not count.

        A file that the script names still counts, such as a program in `target`.
        """
        return in_tool_caches(tree, inputs, self._declared.inputs) - self._named.files

    def _tree(self, check_stop: CheckStop) -> Tree:
        return Tree(self._declared.root, self._cache.own_paths, check_stop)

    def _snapshot_inputs(self, tree: Tree, named: NamedInputs) -> InputSnapshot:
        inputs = take_snapshot(tree, self._declared.inputs, self._cache.digests, named.files)
        self._declared.check_apart(inputs)
        return inputs

    def _find_outputs(self, tree: Tree) -> list[TreeEntry]:
        outputs = self._declared.find_outputs(tree)
        self._cache.claims.check(self._declared, outputs)
        return outputs


def _size_of(outputs: Sequence[TreeEntry]) -> int:
    return sum(file.status.st_size for file in outputs if file.is_file)
