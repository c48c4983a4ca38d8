"""The worktrees of one run: the snapshots that they start from, and its turns at `apply`."""

import asyncio
import os
import posixpath
from collections.abc import Collection, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from pathlib import Path

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.files import Files
from ci_parallel.core.results import Changes
from ci_parallel.core.structs import replace
from ci_parallel.runners.answer_pool import AnswerPool
from ci_parallel.runners.services import Services
from ci_parallel.runners.worktrees import applied
from ci_parallel.runners.worktrees.apply import GitApply
from ci_parallel.runners.worktrees.origin import Origin, reporting_os_errors
from ci_parallel.runners.worktrees.recognition import Recognition
from ci_parallel.runners.worktrees.starting_point import GitStartingPoint
from ci_parallel.system.git import repository_of
from ci_parallel.system.git_access import fetch_variables
from ci_parallel.system.repository.directories import Directories
from ci_parallel.system.repository.snapshots import Snapshots
from ci_parallel.system.repository.turns import Turn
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
        self._git = services.new_git(fetch_variables(services.environ))
        self._snapshots: Snapshots | None = None
        self._tasks: set[asyncio.Task[Origin]] = set()
        self._locks: dict[Path, asyncio.Lock] = {}

    async def recover(self) -> None:
        """Before the first step. Raises nothing: a step that needs git will report an error."""
        recognition, workspace = self._recognition, self._services.workspace
        if recognition and (recognition.history.left_open or recognition.history.unfinished):
            with suppress(StepError, OSError), ExitStack() as stack:
                # Another run that has the turn may be writing these very files.
                may_write = self._is_real and (await self._new_turn(workspace, stack)).take()
                await recognition.recover(await self._snapshot(workspace), may_write=may_write)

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
        with ExitStack() as stack:
            await lock.acquire()
            stack.callback(lock.release)
            if self._is_real:
                with reporting_os_errors("lock the repository"):
                    await self._wait_for(key, await self._new_turn(files.root, stack))
            origin = await self._snapshot_for(key, files.root, passes=False)
            if self._is_real and await _put_back_undone(origin, patches):
                origin = await self._snapshot_for(key, files.root, passes=False)
            if history:
                stack.callback(history.pass_over, key)
            new_snapshot = partial(self._snapshot, files.root)
            return GitApply(key, origin, history, new_snapshot, stack.pop_all().close)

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
        if self._snapshots:
            self._snapshots.directories.close()

    def _recognition_of(self, root: Path) -> Recognition | None:
        """None for a worktree, which no later run will find again."""
        return self._recognition if root == self._services.workspace else None

    def _lock_for(self, files: Files) -> asyncio.Lock:
        return self._locks.setdefault(files.root, asyncio.Lock())

    async def _new_turn(self, workspace: Path, stack: ExitStack) -> Turn:
        found = await self._git.run(self._root_of(workspace), "rev-parse", "--absolute-git-dir")
        return stack.enter_context(closing(Turn(Path(found.line))))

    async def _wait_for(self, key: str, turn: Turn) -> None:
        if not turn.take():
            self._services.emit(Notice(f"{key} waits for another run's `apply` in this repository"))
            await turn.wait()

    async def _snapshot_for(self, key: str, workspace: Path, *, passes: bool) -> Origin:
        origin, recognition = await self._snapshot(workspace), self._recognition_of(workspace)
        if self._pool and self._pool.has_converted_patch:
            # Version 1 knew the workspace by this tree.
            origin = replace(origin, earlier_trees=[origin.snapshot.view])
        return await recognition.recognised(key, origin, passes=passes) if recognition else origin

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
    """The files of applied patches that a later step reverted. Says whether there were any."""
    entries = []
    for earlier in reversed(origin.applies):
        paths = origin.paths_applied_by(earlier, patches)
        if paths and (undone := paths & await applied.undone_paths(origin, earlier.change)):
            entries += await applied.entries_at(origin, earlier.change, undone)
    if entries:
        await applied.write_entries(origin, entries)
    return bool(entries)
