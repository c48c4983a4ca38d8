"""The git side of one `apply`: writes merged patches to the workspace, and keeps or undoes them."""

import json
import os
from collections.abc import Awaitable, Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from urllib.parse import unquote, urlsplit

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.results import Changes
from ci_parallel.core.structs import replace
from ci_parallel.core.text import chunks_of
from ci_parallel.core.values import listing
from ci_parallel.features.worktrees.checkout import GitWorktree
from ci_parallel.features.worktrees.contract import Conflict, MergedTree
from ci_parallel.features.worktrees.history import History, edited_paths, entries_at, undo
from ci_parallel.features.worktrees.origin import (
    Origin,
    Patch,
    StoredChange,
    diff,
    reporting_os_errors,
    store_patch,
)
from ci_parallel.plan.steps import WorktreeSpec
from ci_parallel.system.git.commands import Git
from ci_parallel.system.git.commits import Commits
from ci_parallel.system.git.merging import Change, TreeMerger
from ci_parallel.system.git.snapshots import Conversions
from ci_parallel.system.git.store import path_of
from ci_parallel.system.git.writing import TreeWriter

# This script imports only `sys`, which no file in the workspace can shadow.
_PRINT_PATH = "import sys; print(*sys.path, sep='\\n')"


# Merges patches onto a snapshot, and makes worktrees of the results.


class PatchMerger:
    """Merges patches, which are indexed by the keys of their steps. Calls must not overlap."""

    def __init__(self, origin: Origin) -> None:
        self._origin = origin
        self._merger = TreeMerger(origin.snapshot, origin.directories)
        self._writer = TreeWriter(origin.snapshot, origin.directories)
        self._changes: dict[str, Change | None] = {}
        self._import_paths: list[str] | None = None

    async def merge(self, patches: Mapping[str, Changes]) -> MergedTree:
        """Merges the patches in order. One that an earlier run has applied counts as merged."""
        origin = self._origin
        tree, conflicts = origin.snapshot.tree, {}
        steps: dict[str, str] = {}
        for key, patch in patches.items():
            if origin.is_applied(patch):
                steps[key] = tree
            elif missing := [earlier for earlier in patch.after if earlier not in steps]:
                conflicts[key] = Conflict((), tuple(missing), lacks_others=True)
            elif ignored := await self._writer.ignored_at(map(origin.from_top, patch.files)):
                paths = tuple(map(origin.from_workspace, ignored))
                conflicts[key] = Conflict(paths, (), are_ignored=True)
            elif change := await self._read(key, patches):
                merged, clashing = await self._merger.merge(tree, change)
                if clashing:
                    earlier = {other: patches[other] for other in steps if other not in patch.after}
                    conflicts[key] = self._conflict(clashing, patch, earlier)
                else:
                    tree = steps[key] = merged
            else:
                conflicts[key] = Conflict((), ())
        return MergedTree(tree, steps, conflicts)

    async def check_out(self, tree: str, spec: WorktreeSpec) -> GitWorktree:
        snapshot = self._origin.snapshot
        if self._import_paths is None:
            self._import_paths = await _find_import_paths(snapshot.store.git, self._origin.root)
        if tree != snapshot.tree:
            view = tree
            if snapshot.view != snapshot.tree:
                conversions = Conversions(snapshot.store, self._origin.directories)
                with reporting_os_errors("write a temporary file"):
                    view = await conversions.view_after(snapshot.view, snapshot.tree, tree)
            commit = await snapshot.store.commit(view, snapshot.commit, message="Merged patches")
            snapshot = replace(snapshot, tree=tree, view=view, commit=commit)
        origin = replace(self._origin, snapshot=snapshot, import_paths=self._import_paths)
        return await GitWorktree.create(origin, spec)

    async def _read(self, key: str, patches: Mapping[str, Changes]) -> Change | None:
        """Turns a patch into a change that git can merge, or None if it does not fit its base."""
        changes = patches[key]
        if key not in self._changes:
            if changes.patch is None:
                raise StepError(Code.GIT_ERROR, _why_missing(changes))
            if changes.after:
                # Merging the earlier patches creates the tree that this one was made on, which git
                # needs for a three-way merge.
                await self.merge({earlier: patches[earlier] for earlier in changes.after})
            with reporting_os_errors("write a temporary file"):
                path = self._origin.services.scratch.write(b"".join(chunks_of(changes.patch)))
            # `is_converted` marks a patch that the first release stored.
            self._changes[key] = await self._merger.read(
                Path(path), changes.base, is_converted=changes.is_converted
            )
        return self._changes[key]

    def _conflict(
        self, paths: Sequence[str], patch: Changes, earlier: Mapping[str, Changes]
    ) -> Conflict:
        """Names the patch's files that conflict, and the earlier patches that touched them."""
        named = set(map(self._origin.from_workspace, paths))
        # Where a file meets a directory or a rename, git names a path that neither patch has.
        files = [name for name in patch.files if name in named] or list(patch.files)

        def overlaps(other: str) -> bool:
            return any(
                f"{file}/".startswith(f"{other}/") or other.startswith(f"{file}/") for file in files
            )

        others = [key for key, changes in earlier.items() if any(map(overlaps, changes.files))]
        return Conflict(tuple(files), tuple(others))


def _why_missing(changes: Changes) -> str:
    """Explains why `merge` has a shard's record of a patch but not the patch itself."""
    if changes.patch_file:
        return f"the patch {changes.patch_file} is missing or has been altered; run its shard again"
    files = listing(list(changes.files))
    return f"the patch of {files} shows a secret or what a git filter hides, so no shard stored it"


async def _find_import_paths(git: Git, root: Path) -> list[str]:
    """Returns the directories that the Python on PATH imports from, relative to `root`.

    Only those within the repository count. After `pip install -e .` Python has them as absolute
    paths, so tests in a worktree would run on the workspace's unchanged code. A worktree therefore
    puts its own copies of them first in PYTHONPATH.
    """
    try:
        _, printed, _ = await git.execute(["python3", "-c", _PRINT_PATH])
    except StepError:  # there is no Python
        return []
    search_path = [Path(line).resolve() for line in os.fsdecode(printed).splitlines() if line]
    in_repository = [
        path for path in search_path if path.is_relative_to(root) and not _holds_packages(path)
    ]
    # For a flat layout, setuptools installs an import hook and no path.
    hooked = [
        project
        for project in _editable_projects(search_path)
        if project.is_relative_to(root)
        and not any(path.is_relative_to(project) for path in in_repository)
    ]
    return [os.path.relpath(path, root) for path in dict.fromkeys([*in_repository, *hooked])]


def _holds_packages(path: Path) -> bool:
    """Whether the path holds installed packages, as in a virtual environment in the repository."""
    return path.name in ("site-packages", "dist-packages")


def _editable_projects(directories: Sequence[Path]) -> Iterator[Path]:
    for directory in directories:
        for file in directory.glob("*.dist-info/direct_url.json"):
            with suppress(OSError, ValueError, KeyError, TypeError):
                direct_url = json.loads(file.read_bytes())
                if direct_url["dir_info"]["editable"]:
                    yield Path(unquote(urlsplit(direct_url["url"]).path)).resolve()


# The git side of one `apply`: writes merged patches to the workspace, and keeps or undoes them.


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
