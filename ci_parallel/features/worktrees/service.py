"""The git side of a run's `worktree` and `apply` steps.

It takes the snapshots that the steps start from, finds the worktree steps that resume may reuse,
and lets one `apply` at a time change a workspace.
"""

import asyncio
import hashlib
import json
import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from ci_parallel.core.errors import Code, StepError, with_hint
from ci_parallel.core.events import Notice
from ci_parallel.core.files import Files
from ci_parallel.core.results import Changes
from ci_parallel.core.structs import replace
from ci_parallel.core.text import chunks_of
from ci_parallel.core.values import Json, listing
from ci_parallel.features.resume.answers import AnswerPool, StoredAnswer, StoredStep
from ci_parallel.features.resume.step_inputs import inputs_of
from ci_parallel.features.worktrees.apply import GitApply, PatchMerger
from ci_parallel.features.worktrees.checkout import GitWorktree
from ci_parallel.features.worktrees.history import (
    Recognition,
    entries_at,
    undone_paths,
    write_entries,
)
from ci_parallel.features.worktrees.origin import Origin, Patch, reporting_os_errors, store_patch
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.steps import Step, WorktreeSpec
from ci_parallel.runners.services import Services
from ci_parallel.system.git.commits import Turn
from ci_parallel.system.git.snapshots import Directories, Snapshots
from ci_parallel.system.git.status import fetch_variables, repository_of
from ci_parallel.system.tasks import in_thread


class GitWorktrees:
    """Implements `Worktrees` with git."""

    def __init__(
        self,
        services: Services,
        own_paths: Sequence[Path],
        pool: AnswerPool | None,
        recognition: Recognition | None,
        *,
        is_real: bool,
    ) -> None:
        """`recognition` is None if the plan has no `apply`. Only a real run changes files."""
        self._services = services
        self._pool = pool
        self._own_paths = [
            os.path.relpath(path.resolve(), services.workspace) for path in own_paths
        ]
        self._recognition = recognition
        self._is_real = is_real
        self._git = services.new_git(fetch_variables(services.environ))
        self._snapshots: Snapshots | None = None
        self._tasks: set[asyncio.Task[Origin]] = set()
        self._locks: dict[Path, asyncio.Lock] = {}

    async def recover(self) -> None:
        """Cleans up after a killed run. It is called before the first step.

        It raises nothing, since a step that needs git will report the error itself.
        """
        recognition, workspace = self._recognition, self._services.workspace
        if recognition and (recognition.history.left_open or recognition.history.unfinished):
            with suppress(StepError, OSError), ExitStack() as stack:
                # If another run holds the repository's lock, the unfinished `apply` may be its own.
                may_write = self._is_real and (await self._open_turn(workspace, stack)).take()
                await recognition.recover(await self._snapshot(workspace), may_write=may_write)

    def starting_point(self, key: str, files: Files) -> "GitStartingPoint":
        async def between_merges() -> Origin:
            async with self._lock_for(files):
                return await self._snapshot_for(key, files.root, marks_reached=True)

        def start_snapshot() -> asyncio.Task[Origin]:
            self._tasks.add(task := asyncio.create_task(between_merges()))
            return task

        recognition = self._recognition_of(files.root)
        on_failure = recognition.add_failed_step if recognition else lambda files: None
        return GitStartingPoint(start_snapshot, self._pool, self._services, on_failure)

    async def begin_merge(self, key: str, files: Files, patches: Collection[Changes]) -> GitApply:
        lock, recognition = self._lock_for(files), self._recognition_of(files.root)
        history = recognition.history if recognition else None
        with ExitStack() as stack:
            await lock.acquire()
            stack.callback(lock.release)
            if self._is_real:
                with reporting_os_errors("lock the repository"):
                    await self._wait_for(key, await self._open_turn(files.root, stack))
            origin = await self._snapshot_for(key, files.root, marks_reached=False)
            if self._is_real and await _put_back_undone(origin, patches):
                origin = await self._snapshot_for(key, files.root, marks_reached=False)
            if history:
                stack.callback(history.mark_reached, key)
            new_snapshot = partial(self._snapshot, files.root)
            return GitApply(key, origin, history, new_snapshot, stack.pop_all().close)

    async def finish(self) -> None:
        """Records the workspace's tree after the last step. Raises nothing."""
        if self._recognition and self._recognition.history.latest:
            try:
                await self._recognition.finish(await self._snapshot(self._services.workspace))
            except StepError:
                with suppress(StepError):
                    await self._recognition.finish(None)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._snapshots:
            self._snapshots.directories.close()

    def _recognition_of(self, root: Path) -> Recognition | None:
        """Returns None if `root` is a worktree, which no later run can find again."""
        return self._recognition if root == self._services.workspace else None

    def _lock_for(self, files: Files) -> asyncio.Lock:
        return self._locks.setdefault(files.root, asyncio.Lock())

    async def _open_turn(self, workspace: Path, stack: ExitStack) -> Turn:
        """Opens, but does not take, the lock by which a repository's runs take turns to apply."""
        git_dir = await self._git.run(self._root_of(workspace), "rev-parse", "--absolute-git-dir")
        return stack.enter_context(closing(Turn(Path(git_dir.line))))

    async def _wait_for(self, key: str, turn: Turn) -> None:
        if not turn.take():
            self._services.emit(Notice(f"{key} waits for another run's `apply` in this repository"))
            await turn.wait()

    async def _snapshot_for(self, key: str, workspace: Path, *, marks_reached: bool) -> Origin:
        """Takes the snapshot for a step, and adds what earlier runs did to the workspace."""
        origin, recognition = await self._snapshot(workspace), self._recognition_of(workspace)
        if self._pool and self._pool.has_converted_patch:
            # The first release fingerprinted a worktree step with the tree as git converts it, and
            # not as it is on disk. The steps that it stored are found only by that tree.
            origin = replace(origin, earlier_trees=[origin.snapshot.view])
        return (
            await recognition.with_history(key, origin, marks_reached=marks_reached)
            if recognition
            else origin
        )

    def _root_of(self, workspace: Path) -> Path:
        root = repository_of(workspace, self._services.environ)
        if root is None:
            raise StepError(
                Code.GIT_ERROR,
                f"`worktree` and `apply` need a git repository, and {workspace} is in none; "
                "check the code out with git, or run `git init` there",
            )
        return root

    async def _snapshot(self, workspace: Path) -> Origin:
        root = self._root_of(workspace)
        prefix = workspace.relative_to(root).as_posix()
        paths = (posixpath.normpath(f"{prefix}/{path}") for path in self._own_paths)
        own_paths = [path for path in paths if path.partition("/")[0] != ".."]
        with reporting_os_errors("take a snapshot of the workspace"):
            if self._snapshots is None:
                await self._git.check_version()
                self._snapshots = Snapshots(self._git, Directories(self._services.scratch))
                await in_thread(self._snapshots.directories.remove_abandoned)
            await self._check_not_ignored(root, prefix)
            snapshot = await self._snapshots.take(root, own_paths)
        return Origin(self._services, self._snapshots.directories, snapshot, prefix, own_paths)

    async def _check_not_ignored(self, root: Path, prefix: str) -> None:
        if prefix == ".":
            return
        answer = await self._git.run(root, "check-ignore", "-q", f"./{prefix}", accepts=(0, 1))
        if answer.code == 0:
            message = f"the repository in {root} ignores {prefix}, so no change there would be seen"
            raise StepError(Code.GIT_ERROR, f"{message}; run `git init` there")


async def _put_back_undone(origin: Origin, patches: Collection[Changes]) -> bool:
    """Restores files of applied patches that a later step reverted. Returns whether it did."""
    entries = []
    for earlier in reversed(origin.applies):
        paths = origin.paths_applied_by(earlier, patches)
        if paths and (undone := paths & await undone_paths(origin, earlier.change)):
            entries += await entries_at(origin, earlier.change, undone)
    if entries:
        await write_entries(origin, entries)
    return bool(entries)


class GitStartingPoint:
    """Implements `StartingPoint` with git."""

    def __init__(
        self,
        start_snapshot: Callable[[], asyncio.Task[Origin]],
        pool: AnswerPool | None,
        services: Services,
        on_failure: Callable[[Iterable[str]], None],
    ) -> None:
        self._start_snapshot = start_snapshot
        self._pool = pool
        self._services = services
        self._on_failure = on_failure
        self._has_reported_edits = False
        self._snapshot: asyncio.Task[Origin] | None = None
        self._merger: PatchMerger | None = None
        self._merging = asyncio.Lock()

    async def look_up(self, key: str, step: Step, scope: Scope) -> tuple[str, StoredStep | None]:
        """Returns the step's fingerprint, and its stored result if that can be reused.

        The fingerprint includes the tree that the step starts from. An earlier run may have changed
        the workspace after the step, so the trees that led to this one are tried too.
        """
        assert step.worktree
        origin, pool = await self._origin(), self._pool
        inputs, snapshot = inputs_of(step, step.worktree, scope), origin.snapshot

        def fingerprints_on(trees: Iterable[str]) -> list[str]:
            place = [origin.prefix, snapshot.submodule_trees]
            return [_fingerprint_of(inputs, [tree, *place]) for tree in trees]

        fingerprints = fingerprints_on([snapshot.tree, *origin.earlier_trees])
        if not step.worktree.reuse:
            return fingerprints[0], None
        # A patch that is still in the workspace is not made again, whatever else was edited.
        in_place = [
            answer.fingerprint
            for applied in origin.applies
            for fingerprint in fingerprints_on(applied.earlier_trees)
            for answer in (pool.similar_to(fingerprint, key, scope) if pool else ())
            if origin.holds(applied, fingerprint, answer.files)
        ]
        # A step whose patch was applied but not stored has to run again. It keeps the fingerprint
        # that it had, so that `apply` recognises the patch and does not apply it twice.
        unedited = {
            fingerprint
            for applied in origin.applies
            if not applied.edited
            for fingerprint in applied.change.steps
        }
        applied_before = [fingerprint for fingerprint in fingerprints if fingerprint in unedited]
        wanted = in_place[:1] or applied_before[:1] or fingerprints
        for fingerprint in wanted:
            answer = pool.take(fingerprint, key, scope) if pool else None
            if answer and (stored := self._restore(answer, key)):
                if in_place:
                    self._report_edits_once(key)
                return fingerprint, stored
        return wanted[0], None

    def note_failure(self, files: Iterable[str]) -> None:
        self._on_failure(files)

    async def check_out(self, spec: WorktreeSpec, patches: Mapping[str, Changes]) -> GitWorktree:
        origin = await self._origin()
        async with self._merging:
            self._merger = self._merger or PatchMerger(origin)
            merged = await self._merger.merge(patches)
        for key, conflict in merged.conflicts.items():
            others = listing(list(conflict.others)) or "the workspace"
            where = f" in {listing(list(conflict.files))}" if conflict.files else ""
            message = f"it cannot start from the items that it is after: {key} conflicts with"
            hint = "make one of those items come `after` the other"
            raise StepError(Code.CONFLICT, with_hint(f"{message} {others}{where}", hint))
        return await self._merger.check_out(merged.tree, spec)

    async def _origin(self) -> Origin:
        self._snapshot = self._snapshot or self._start_snapshot()
        # Other items wait for the same task, so cancelling this one must not cancel it.
        return await asyncio.shield(self._snapshot)

    def _report_edits_once(self, key: str) -> None:
        if not self._has_reported_edits:
            self._has_reported_edits = True
            message = (
                f"the workspace has changed, but steps such as {key} are reused, since their "
                "patches are still applied. To run one again, revert its files"
            )
            self._services.emit(Notice(message))

    def _restore(self, answer: StoredAnswer, key: str) -> StoredStep | None:
        """Loads a stored step, and stores its patch for this run.

        Returns None if the patch shows what this run knows to be a secret.
        """
        assert answer.load_step
        stored = answer.load_step(key)
        ends = dict(stored.ends)
        result = ends[key].result
        assert result.changes
        data = b"".join(chunks_of(result.changes.patch or ""))
        if (patch := Patch(data, data)).holds_secret(self._services.secrets):
            return None
        changes = store_patch(result.changes, key, patch, self._services)
        ends[key] = replace(ends[key], result=replace(result, changes=changes))
        return replace(stored, ends=ends)


def _fingerprint_of(inputs: Json, files: Json) -> str:
    return hashlib.sha256(json.dumps([inputs, files]).encode()).hexdigest()[:32]
