"""The git side of one `apply`."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.answers import StoredApply
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.plan import WorktreeSpec
from ci_parallel.core.results import Changes
from ci_parallel.core.structs import replace
from ci_parallel.core.text import chunks_of
from ci_parallel.core.values import listing
from ci_parallel.core.worktrees import Conflict, MergedTree
from ci_parallel.runners.worktrees.origin import Origin, reporting_os_errors
from ci_parallel.runners.worktrees.patches import diff, store_patch
from ci_parallel.runners.worktrees.worktree import GitWorktree
from ci_parallel.system.repository.merging import Change, TreeMerger
from ci_parallel.system.repository.writing import TreeWriter


class GitMerge:
    def __init__(
        self,
        key: str,
        origin: Origin,
        record: Callable[[StoredApply], None],
        on_close: Callable[[], None],
    ) -> None:
        self._key = key
        self._origin = origin
        self._record = record
        self._on_close = on_close
        self._merger = TreeMerger(origin.snapshot, origin.directories)
        self._writer = TreeWriter(origin.snapshot, origin.directories)
        self._changes: dict[int, Change | None] = {}
        # The stored patch of a change that has not been made.
        self._unwritten: str | None = None

    async def merge(self, patches: Mapping[int, Changes]) -> MergedTree:
        tree, steps, conflicts = self._origin.snapshot.tree, {}, {}
        applied = self._origin.applied_steps
        for at, patch in patches.items():
            if patch.fingerprint in applied:
                steps[at] = tree
            elif ignored := await self._writer.ignored_at(map(self._origin.from_top, patch.files)):
                conflicts[at] = Conflict(tuple(map(self._origin.from_workspace, ignored)), (), True)
            elif change := await self._read(at, patch):
                merged, paths = await self._merger.merge(tree, change)
                if paths:
                    earlier = {other: patches[other] for other in steps}
                    conflicts[at] = self._conflict(paths, patch, earlier)
                else:
                    tree = steps[at] = merged
            else:
                conflicts[at] = Conflict((), ())
        return MergedTree(tree, steps, conflicts)

    async def check_out(self, tree: str, spec: WorktreeSpec) -> GitWorktree:
        snapshot = self._origin.snapshot
        if tree != snapshot.tree:
            commit = await snapshot.store.commit(tree, snapshot.commit, message="Merged patches")
            snapshot = replace(snapshot, tree=tree, commit=commit)
        return await GitWorktree.create(replace(self._origin, snapshot=snapshot), spec)

    async def changes(self, merged: MergedTree) -> Changes:
        origin, base = self._origin, self._origin.snapshot.tree
        if merged.tree == base:
            return Changes((), base)
        index = await self._merger.index_of(merged.tree)
        paths, patch = await diff(index, base, origin.services.secrets)
        changes = Changes(tuple(map(origin.from_workspace, paths)), base)
        changes = store_patch(changes, self._key, patch, origin.services)
        self._unwritten = changes.path
        return changes

    async def write(
        self, merged: MergedTree, patches: Mapping[int, Changes], messages: Mapping[int, str]
    ) -> None:
        snapshot = self._origin.snapshot
        change = StoredApply(
            key=self._key,
            base=snapshot.tree,
            tree=merged.tree,
            steps=[one for at in merged.steps if (one := patches[at].fingerprint)],
            entries=await snapshot.store.changed_entries(snapshot.tree, merged.tree),
        )
        if change.entries:
            commits = [(tree, messages[at]) for at, tree in merged.steps.items() if at in messages]
            self._record(change._replace(is_written=False))
            with reporting_os_errors("change the workspace"):
                await self._writer.write(merged.tree, change.entries, commits)
        with suppress(StepError):  # the first record is enough for resume
            self._record(change)
        self._unwritten = None

    def close(self) -> None:
        if self._unwritten:
            with suppress(OSError):
                Path(self._unwritten).unlink()
        self._on_close()

    async def _read(self, at: int, changes: Changes) -> Change | None:
        if at not in self._changes:
            if changes.patch is None:
                raise StepError(Code.GIT_ERROR, _why_missing(changes))
            with reporting_os_errors("write a temporary file"):
                path = self._origin.services.scratch.write(b"".join(chunks_of(changes.patch)))
            self._changes[at] = await self._merger.read(Path(path), changes.base)
        return self._changes[at]

    def _conflict(
        self, paths: list[str], patch: Changes, earlier: Mapping[int, Changes]
    ) -> Conflict:
        named = set(map(self._origin.from_workspace, paths))
        # Where a file meets a directory or a rename, git names a path that neither patch has.
        files = [name for name in patch.files if name in named] or list(patch.files)

        def overlaps(other: str) -> bool:
            return any(
                f"{one}/".startswith(f"{other}/") or other.startswith(f"{one}/") for one in files
            )

        others = [at for at, changes in earlier.items() if any(map(overlaps, changes.files))]
        return Conflict(tuple(files), tuple(others))


def _why_missing(changes: Changes) -> str:
    if changes.patch_file:
        return f"the patch {changes.patch_file} is missing or has been altered; run its shard again"
    return f"the patch of {listing(list(changes.files))} shows a secret, so no shard stored it"
