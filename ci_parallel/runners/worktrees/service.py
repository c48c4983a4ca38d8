"""The worktrees of one run: the snapshots that they start from, and its turns at `apply`."""

import asyncio
import os
import posixpath
from collections.abc import Collection, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.files import Files
from ci_parallel.core.results import Changes
from ci_parallel.runners.answer_pool import AnswerPool
from ci_parallel.runners.services import Services
from ci_parallel.runners.worktrees import applied
from ci_parallel.runners.worktrees.apply import GitApply
from ci_parallel.runners.worktrees.origin import Origin, reporting_os_errors
from ci_parallel.runners.worktrees.recognition import Recognition
from ci_parallel.runners.worktrees.starting_point import GitStartingPoint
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
        recognition: Recognition | None,
        *,
        is_real: bool,
    ) -> None:
        """A plan with no `apply` has no `recognition`. Only a real run may change the workspace."""
        self._services = services
        self._pool = pool
        self._own_paths = [
            os.path.relpath(path.resolve(), services.workspace) for path in own_paths
        ]
        self._recognition = recognition
        self._is_real = is_real
        self._git = services.new_git()
        self._directories: Directories | None = None
        self._tasks: set[asyncio.Task[Origin]] = set()
        self._locks: dict[Path, asyncio.Lock] = {}

    async def recover(self) -> None:
        """Before the first step. Raises nothing: a step that needs git will report an error."""
        recognition = self._recognition
        if recognition and (recognition.history.left_open or recognition.history.unfinished):
            with suppress(StepError, OSError):
                origin = await self._snapshot(self._services.workspace)
                await recognition.recover(origin, may_write=self._is_real)

    def starting_point(self, key: str, files: Files) -> GitStartingPoint:
        async def between_merges() -> Origin:
            async with self._lock_for(files):
                return await self._snapshot_for(key, files.root, passes=True)

        def start_snapshot() -> asyncio.Task[Origin]:
            self._tasks.add(task := asyncio.create_task(between_merges()))
            return task

        recognition = self._recognition_of(files.root)
        on_failure = recognition.add_failed_step if recognition else lambda files: None
        return GitStartingPoint(start_snapshot, self._pool, self._services, on_failure)

    async def begin_merge(self, key: str, files: Files, patches: Collection[Changes]) -> GitApply:
        lock, recognition = self._lock_for(files), self._recognition_of(files.root)
        history = recognition.history if recognition else None
        await lock.acquire()
        try:
            origin = await self._snapshot_for(key, files.root, passes=False)
            if self._is_real and await _put_back_undone(origin, patches):
                origin = await self._snapshot_for(key, files.root, passes=False)
        except BaseException:
            lock.release()
            raise

        def close() -> None:
            if history:
                history.pass_over(key)
            lock.release()

        return GitApply(key, origin, history, partial(self._snapshot, files.root), close)

    async def finish(self) -> None:
        """After the last step. Raises nothing."""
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
        if self._directories:
            self._directories.close()

    def _recognition_of(self, root: Path) -> Recognition | None:
        """None for a worktree, which no later run will find again."""
        return self._recognition if root == self._services.workspace else None

    def _lock_for(self, files: Files) -> asyncio.Lock:
        return self._locks.setdefault(files.root, asyncio.Lock())

    async def _snapshot_for(self, key: str, workspace: Path, *, passes: bool) -> Origin:
        origin, recognition = await self._snapshot(workspace), self._recognition_of(workspace)
        return await recognition.recognised(key, origin, passes=passes) if recognition else origin

    async def _snapshot(self, workspace: Path) -> Origin:
        root = repository_of(workspace, self._services.environ)
        if root is None:
            raise StepError(
                Code.GIT_ERROR,
                f"`worktree` and `apply` need a git repository, and {workspace} is in none; "
                "check the code out with git, or run `git init` there",
            )
        prefix = workspace.relative_to(root).as_posix()
        paths = (posixpath.normpath(f"{prefix}/{path}") for path in self._own_paths)
        own_paths = [path for path in paths if path.partition("/")[0] != ".."]
        with reporting_os_errors("take a snapshot of the workspace"):
            if self._directories is None:
                await self._git.check_version()
                self._directories = Directories(self._services.scratch)
                await in_thread(self._directories.remove_abandoned)
            await self._check_not_ignored(root, prefix)
            snapshot = await take_snapshot(self._git, self._directories, root, own_paths)
        return Origin(self._services, self._directories, snapshot, prefix, own_paths)

    async def _check_not_ignored(self, root: Path, prefix: str) -> None:
        if prefix == ".":
            return
        answer = await self._git.run(root, "check-ignore", "-q", f"./{prefix}", accepts=(0, 1))
        if answer.code == 0:
            message = f"the repository in {root} ignores {prefix}, so no change there would be seen"
            raise StepError(Code.GIT_ERROR, f"{message}; run `git init` there")


async def _put_back_undone(origin: Origin, patches: Collection[Changes]) -> bool:
    """The files of applied patches that a later step reverted. Says whether there were any."""
    entries = []
    for earlier in reversed(origin.applies):
        paths = origin.paths_applied_by(earlier, patches)
        if paths and (undone := paths & await applied.undone_paths(origin, earlier.change)):
            entries += await applied.entries_at(origin, earlier.change, undone)
    if entries:
        await applied.write_entries(origin, entries)
    return bool(entries)
