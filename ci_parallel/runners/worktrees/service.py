"""The worktrees of one run: their snapshots, and what an earlier run has left to reuse."""

import asyncio
import os
import posixpath
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.answers import StoredAnswer, StoredApply
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.files import Files
from ci_parallel.core.jobs import Scope
from ci_parallel.core.plan import Step, WorktreeSpec
from ci_parallel.core.structs import replace
from ci_parallel.core.text import chunks_of
from ci_parallel.core.worktrees import StoredStep
from ci_parallel.runners.answer_pool import AnswerPool
from ci_parallel.runners.services import Services
from ci_parallel.runners.worktrees.fingerprints import fingerprint_of, inputs_of
from ci_parallel.runners.worktrees.history import History
from ci_parallel.runners.worktrees.merge import GitMerge
from ci_parallel.runners.worktrees.origin import Origin, reporting_os_errors
from ci_parallel.runners.worktrees.patches import Patch, store_patch
from ci_parallel.runners.worktrees.worktree import GitWorktree
from ci_parallel.system.git import repository_of
from ci_parallel.system.repository.directories import Directories
from ci_parallel.system.repository.snapshots import take_snapshot
from ci_parallel.system.tasks import in_thread


class GitWorktrees:
    def __init__(
        self,
        services: Services,
        own_paths: Sequence[Path],
        pool: AnswerPool | None,
        history: History,
    ) -> None:
        self.services = services
        self.pool = pool
        self._own_paths = [
            os.path.relpath(path.resolve(), services.workspace) for path in own_paths
        ]
        self._history = history
        # The run's own workspace, and its tree as the latest `apply` left it.
        self._applied: tuple[Files, str] | None = None
        self._git = services.new_git()
        self._directories: Directories | None = None
        self._tasks: set[asyncio.Task[Origin]] = set()
        self._locks: dict[Path, asyncio.Lock] = {}

    def starting_point(self, files: Files) -> "_StartingPoint":
        return _StartingPoint(self, files)

    async def begin_merge(self, key: str, files: Files) -> GitMerge:
        lock = self._lock_for(files)
        await lock.acquire()
        try:
            origin = await self._snapshot(files)
        except BaseException:
            lock.release()
            raise

        def record(change: StoredApply) -> None:
            if self._is_workspace(files):
                self._applied = (files, change.tree)
                if change.tree != change.base:
                    self._history.add(change)

        def close() -> None:
            self._history.pass_over(key)
            lock.release()

        return GitMerge(key, origin, record, close)

    def start_snapshot(self, files: Files) -> asyncio.Task[Origin]:
        async def between_merges() -> Origin:
            async with self._lock_for(files):
                return await self._snapshot(files)

        self._tasks.add(task := asyncio.create_task(between_merges()))
        return task

    async def finish(self) -> None:
        """A later step, such as a formatter, must not hide the `apply` from a resumed run."""
        if self._applied:
            files, applied = self._applied
            with suppress(StepError):
                if (tree := (await self._snapshot(files)).snapshot.tree) != applied:
                    self._history.add(StoredApply("", applied, tree))

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._directories:
            self._directories.close()

    def _is_workspace(self, files: Files) -> bool:
        """As opposed to a worktree, which no later run will find again."""
        return files.root == self.services.workspace

    def _lock_for(self, files: Files) -> asyncio.Lock:
        return self._locks.setdefault(files.root, asyncio.Lock())

    async def _snapshot(self, files: Files) -> Origin:
        root = repository_of(files.root, self.services.environ)
        if root is None:
            raise StepError(
                Code.GIT_ERROR,
                f"`worktree` and `apply` need a git repository, and {files.root} is in none; "
                "check the code out with git, or run `git init` there",
            )
        prefix = files.root.relative_to(root).as_posix()
        paths = (posixpath.normpath(f"{prefix}/{path}") for path in self._own_paths)
        own_paths = [path for path in paths if path.partition("/")[0] != ".."]
        with reporting_os_errors("take a snapshot of the workspace"):
            if self._directories is None:
                await self._git.check_version()
                self._directories = Directories(self.services.scratch)
                await in_thread(self._directories.remove_abandoned)
            await self._check_not_ignored(root, prefix)
            snapshot = await take_snapshot(self._git, self._directories, root, own_paths)
        origin = Origin(self.services, self._directories, snapshot, prefix, own_paths)
        applies = await self._history.behind(origin) if self._is_workspace(files) else ()
        return replace(origin, applies=applies)

    async def _check_not_ignored(self, root: Path, prefix: str) -> None:
        if prefix == ".":
            return
        answer = await self._git.run(root, "check-ignore", "-q", f"./{prefix}", accepts=(0, 1))
        if answer.code == 0:
            message = f"the repository in {root} ignores {prefix}, so no change there would be seen"
            raise StepError(Code.GIT_ERROR, f"{message}; run `git init` there")


class _StartingPoint:
    def __init__(self, worktrees: GitWorktrees, files: Files) -> None:
        self._worktrees = worktrees
        self._files = files
        self._snapshot: asyncio.Task[Origin] | None = None

    async def look_up(self, key: str, step: Step, scope: Scope) -> tuple[str, StoredStep | None]:
        origin, pool = await self._origin(), self._worktrees.pool
        inputs, snapshot = inputs_of(step, scope), origin.snapshot
        # The files may differ from those that it started from only by the earlier run's `apply`.
        trees = [snapshot.tree, *(one.base for one in origin.applies)]
        fingerprints = [
            fingerprint_of(inputs, [tree, origin.prefix, snapshot.submodule_trees])
            for tree in trees
        ]
        if not (step.worktree and step.worktree.reuse):
            return fingerprints[0], None
        for fingerprint in fingerprints:
            answer = pool.take(fingerprint, key, scope) if pool else None
            if answer and (stored := self._restore(answer, key)):
                return fingerprint, stored
        # A step that was applied but could not be stored runs again, and is not applied again.
        applied = (one for one in fingerprints if one in origin.applied_steps)
        return next(applied, fingerprints[0]), None

    async def check_out(self, spec: WorktreeSpec) -> GitWorktree:
        return await GitWorktree.create(await self._origin(), spec)

    async def _origin(self) -> Origin:
        self._snapshot = self._snapshot or self._worktrees.start_snapshot(self._files)
        # Other items wait for the same snapshot.
        return await asyncio.shield(self._snapshot)

    def _restore(self, answer: StoredAnswer, key: str) -> StoredStep | None:
        assert answer.load_step
        ends, services = dict(answer.load_step(key)), self._worktrees.services
        result = ends[key].result
        assert result.changes
        data = b"".join(chunks_of(result.changes.patch or ""))
        if (patch := Patch(data, data)).holds_secret(services.secrets):
            return None
        changes = store_patch(result.changes, key, patch, services)
        ends[key] = replace(ends[key], result=replace(result, changes=changes))
        return StoredStep(ends)
