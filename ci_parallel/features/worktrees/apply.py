"""The git side of one `apply`: writes merged patches to the workspace, and keeps or undoes them."""

from collections.abc import Awaitable, Callable, Mapping
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.errors import StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.results import Changes
from ci_parallel.core.values import listing
from ci_parallel.features.worktrees.contract import MergedTree
from ci_parallel.features.worktrees.history import History, edited_paths, entries_at, undo
from ci_parallel.features.worktrees.merge import PatchMerger
from ci_parallel.features.worktrees.origin import (
    Origin,
    Patch,
    StoredChange,
    diff,
    reporting_os_errors,
    store_patch,
)
from ci_parallel.system.git.commits import Commits
from ci_parallel.system.git.store import path_of


class GitApply(PatchMerger):
    """Implements `Merge` with git. The protocol's docstrings describe the public methods."""

    _change: StoredChange
    _shows_hidden = False

    def __init__(
        self,
        key: str,
        origin: Origin,
        history: History | None,
        new_snapshot: Callable[[], Awaitable[Origin]],
        on_close: Callable[[], None],
    ) -> None:
        """`history` is None for an `apply` within a worktree, which no later run can find again."""
        super().__init__(origin)
        self._key = key
        self._history = history
        self._new_snapshot = new_snapshot
        self._on_close = on_close
        # The path of the stored patch, which `close` removes unless the change was applied.
        self._patch_path: str | None = None

    def is_new(self, merged: MergedTree) -> bool:
        return merged.tree != self._origin.snapshot.tree

    async def changes(self, merged: MergedTree, patches: Mapping[str, Changes]) -> Changes:
        origin, base = self._origin, self._origin.snapshot.tree
        parts = [
            await self._diff_applied_earlier(applied.change, paths)
            for applied in reversed(origin.applies)
            if (paths := origin.paths_applied_by(applied, patches.values()))
        ]
        if self.is_new(merged):
            parts.append(await self._diff(base, merged.tree))
        files = sorted({path for part_paths, _ in parts for path in part_paths})
        changes = Changes(tuple(map(origin.from_workspace, files)), base)
        patch = Patch.joined([part for _, part in parts])
        self._shows_hidden = patch.shows_hidden
        changes = store_patch(changes, self._key, patch, origin.services)
        self._patch_path = changes.path
        return changes

    async def write(self, merged: MergedTree, patches: Mapping[str, Changes]) -> None:
        origin, snapshot = self._origin, self._origin.snapshot
        new_patches = (patches[key] for key in merged.steps if not origin.is_applied(patches[key]))
        self._change = change = StoredChange(
            key=self._key,
            base=snapshot.tree,
            tree=merged.tree,
            steps=[patch.fingerprint for patch in new_patches if patch.fingerprint],
            entries=await snapshot.store.changed_entries(snapshot.tree, merged.tree),
            is_written=False,
            head=snapshot.head,
        )
        # Git must keep both trees, so that a later run can tell what is left of the change, and
        # undo it. If the patch shows an encrypted file, only the listings are kept and not the
        # contents, since the plain text must not outlast `git-crypt lock`.
        if self._shows_hidden:
            await snapshot.store.keep_trees([snapshot.tree, merged.tree])
        else:
            await snapshot.store.keep_change(snapshot.tree, merged.tree)
        try:
            if self._history:
                self._history.add_apply(change)
            with reporting_os_errors("change the workspace"):
                await self._writer.write(merged.tree, change.entries)
        except StepError:
            self._forget(snapshot.tree)
            raise

    async def keep(
        self, merged: MergedTree, patches: Mapping[str, Changes], messages: Mapping[str, str]
    ) -> None:
        origin, before, changes = self._origin, self._origin.snapshot.tree, []
        for key, tree in merged.steps.items() if messages else ():
            entries = await origin.snapshot.store.changed_entries(before, tree)
            changes.append(
                (entries or await self._uncommitted_entries(patches[key]), messages[key])
            )
            before = tree
        commits = Commits(origin.snapshot, origin.directories)
        with reporting_os_errors("commit"):
            await commits.make(changes)
            await commits.publish()
        if self._history and self.is_new(merged):
            self._history.add_apply(self._change._replace(is_written=True))

    async def undo(self) -> None:
        origin, change = await self._new_snapshot(), self._change
        edited = await edited_paths(origin, change)
        self._forget(await undo(origin, change, sparing=edited))
        if edited:
            names = listing(sorted(map(origin.from_workspace, edited)))
            message = f"{self._key} is not undone in {names}, which changed after it was applied"
            origin.services.emit(Notice(message, is_warning=True))

    def close(self, *, is_applied: bool) -> None:
        if self._patch_path and not is_applied:
            with suppress(OSError):
                Path(self._patch_path).unlink()
        self._on_close()

    def _forget(self, tree: str) -> None:
        """Drops this `apply` from the history. `tree` is what the workspace has without it."""
        if self._history:
            with suppress(StepError):  # a later run finds that none of the change is in place
                self._history.forget_apply(self._change, tree)

    async def _uncommitted_entries(self, patch: Changes) -> list[str]:
        """Returns the index entries of a patch that an earlier run applied and did not commit.

        There are none if anything has been committed since.
        """
        origin, snapshot = self._origin, self._origin.snapshot
        for applied in origin.applies:
            paths = origin.paths_applied_by(applied, [patch])
            if paths and applied.change.head == snapshot.head:
                with suppress(StepError):  # git has pruned the earlier tree
                    entries = await snapshot.store.changed_entries(
                        applied.change.base, snapshot.tree
                    )
                    return [entry for entry in entries if path_of(entry) in paths]
        return []

    async def _diff_applied_earlier(
        self, change: StoredChange, paths: set[str]
    ) -> tuple[list[str], Patch]:
        """Returns the paths and the patch of what an earlier run's `apply` did at these paths.

        Later steps that read this step's `changes` must see that part too.
        """
        try:
            entries = await entries_at(self._origin, change, paths)
            return await self._diff(change.base, await self._origin.tree_with(entries, change.base))
        except StepError:  # git has pruned the earlier files
            return [path for path in map(path_of, change.entries) if path in paths], Patch()

    async def _diff(self, base: str, tree: str) -> tuple[list[str], Patch]:
        return await diff(await self._merger.index_of(tree), base, self._origin)
