"""The worktrees of one run: the snapshots that they start from, and its turns at `apply`."""

import asyncio
import os
import posixpath
from collections.abc import Collection, Sequence
from contextlib import suppress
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
from ci_parallel.runners.worktrees.history import History
from ci_parallel.runners.worktrees.origin import Origin, reporting_os_errors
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
        history: History | None,
        *,
        is_real: bool,
    ) -> None:
        """A plan with no `apply` has no `history`. Only a real run may change the workspace."""
        self._services = services
        self._pool = pool
        self._own_paths = [
            os.path.relpath(path.resolve(), services.workspace) for path in own_paths
        ]
        self._history = history
        self._is_real = is_real
        self._has_warned = False
        self._git = services.new_git()
        self._directories: Directories | None = None
        self._tasks: set[asyncio.Task[Origin]] = set()
        self._locks: dict[Path, asyncio.Lock] = {}

    async def recover(self) -> None:
        history = self._history
        if history and (history.left_open or history.unfinished):
            # The steps that need git will report what is wrong with it.
            with suppress(StepError, OSError):
                await self._recover(history, await self._snapshot(self._services.workspace))

    def starting_point(self, key: str, files: Files) -> GitStartingPoint:
        async def between_merges() -> Origin:
            async with self._lock_for(files):
                return await self._snapshot_for(key, files.root, passes=True)

        def start_snapshot() -> asyncio.Task[Origin]:
            self._tasks.add(task := asyncio.create_task(between_merges()))
            return task

        return GitStartingPoint(start_snapshot, self._pool, self._services)

    async def begin_merge(self, key: str, files: Files, patches: Collection[Changes]) -> GitApply:
        lock, history = self._lock_for(files), self._history_of(files.root)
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
        if self._history and self._history.latest:
            tree = None
            with suppress(StepError):
                tree = (await self._snapshot(self._services.workspace)).snapshot.tree
            with suppress(StepError):
                self._history.finish(tree)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._directories:
            self._directories.close()

    async def _recover(self, history: History, origin: Origin) -> None:
        tree = origin.snapshot.tree
        left_open = history.left_open
        if left_open and not await applied.has_changed_since(origin, left_open.killed_at):
            history.close_left_open(tree)
        for change in history.unfinished:
            is_partly_written = await origin.tree_with(change.entries) == change.tree
            is_ours = is_partly_written or change in history.leading_to(tree)
            before = await applied.entries_before(origin, change)
            if is_ours and before is not None and self._is_real:
                history.forget_apply(change, await applied.write_entries(origin, before))
                message = f"{change.key} was killed before it had finished, so its change is undone"
                self._services.emit(Notice(message))
                return
            if is_partly_written:
                # Merging its patches again writes only what is still missing.
                history.take_as_not_applied(change, tree)

    def _history_of(self, root: Path) -> History | None:
        """None for a worktree, which no later run will find again."""
        return self._history if root == self._services.workspace else None

    def _lock_for(self, files: Files) -> asyncio.Lock:
        return self._locks.setdefault(files.root, asyncio.Lock())

    async def _snapshot_for(self, key: str, workspace: Path, *, passes: bool) -> Origin:
        """With what earlier runs did to lead to it. `passes`: the step's turn ends with this."""
        origin, history = await self._snapshot(workspace), self._history_of(workspace)
        if history is None:
            return origin
        tree = origin.snapshot.tree
        history.see(key, tree)
        if passes:
            history.pass_over(key)
        applies = history.pending_applies(tree)
        if not applies:
            await self._warn_if_applied(origin, history)
        in_place = [change for change in applies if await applied.is_in_place(origin, change)]
        return replace(origin, applies=in_place, earlier_trees=history.earlier_trees(tree))

    async def _warn_if_applied(self, origin: Origin, history: History) -> None:
        if self._has_warned or not history.pending:
            return
        listed = await origin.snapshot.staged.run("ls-files", "-z", "--stage")
        entries = {entry.replace(" 0\t", "\t", 1) for entry in listed.names}
        for change in history.pending:
            if not self._has_warned and not entries.isdisjoint(change.entries):
                self._has_warned = True
                message = (
                    f"the workspace holds what {change.key} applied in an earlier run, and has "
                    "changed since. Worktree steps run again, on top of those changes"
                )
                self._services.emit(Notice(message, is_warning=True))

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
    for change in reversed(origin.applies):
        paths = origin.paths_applied_by(change, patches)
        if undone := paths & await applied.undone_paths(origin, change):
            entries += await applied.entries_at(origin, change, undone)
    if entries:
        await applied.write_entries(origin, entries)
    return bool(entries)
