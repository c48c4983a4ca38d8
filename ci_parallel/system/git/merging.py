"""Three-way merges of patches, which touch no file, and a check for patches that lose work."""

import os
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.errors import Code, StepError, with_hint
from ci_parallel.core.values import listing
from ci_parallel.system.git.commands import ANY_CODE
from ci_parallel.system.git.snapshots import Checkout, Conversions, Directories, Snapshot
from ci_parallel.system.git.store import REMOVED, Index, path_of


class Change(Struct, frozen=True):
    """A patch as two commits, the second on top of the first."""

    base_tree: str
    tree: str
    base_commit: str
    commit: str


class TreeMerger:
    def __init__(self, snapshot: Snapshot, directories: Directories) -> None:
        self._snapshot = snapshot
        self._store = store = snapshot.store
        self._index = store.new_index(directories.new_path())
        self._conversions = Conversions(store, directories)
        self._is_whole = {snapshot.tree: True}
        self._merges: dict[tuple[str, Change], tuple[str, list[str]]] = {}

    async def read(self, patch: Path, base: str, *, is_converted: bool) -> Change | None:
        """Applies a patch to the tree `base`, and returns None if it does not apply.

        `is_converted` says that the patch is of files as the user's git stores them, after its
        filters, and not as they are on disk.
        """
        if await self._has_all_of(base):
            await self._index.run("read-tree", base)
        else:
            base = await self._stand_in_for_base(patch)
        # The check writes nothing, so that a full disk is not taken for a patch that does not fit.
        apply = ("apply", "--cached", "--binary", "--whitespace=nowarn")
        if (await self._index.run(*apply, "--check", str(patch), accepts=(0, 1))).code:
            return None
        await self._index.run(*apply, str(patch))
        tree = (await self._index.run("write-tree")).line
        if is_converted:
            base, tree = await self._as_on_disk(base, tree), await self._as_on_disk(tree, base)
        base_commit = await self._store.commit(base)
        return Change(base, tree, base_commit, await self._store.commit(tree, base_commit))

    async def _as_on_disk(self, tree: str, other: str) -> str:
        """Converts the files in which `tree` differs from `other` to their form on disk."""
        entries = await self._store.changed_entries(other, tree)
        paths = [path_of(entry) for entry in entries if not entry.startswith(REMOVED)]
        return await self._conversions.as_on_disk(tree, paths)

    async def _has_all_of(self, tree: str) -> bool:
        """Whether git has every object of a tree. That of an earlier run may be partly gone."""
        if tree not in self._is_whole:
            listed = await self._store.run(
                "rev-list", "--objects", "--quiet", tree, accepts=ANY_CODE
            )
            self._is_whole[tree] = listed.code == 0
        return self._is_whole[tree]

    async def _stand_in_for_base(self, patch: Path) -> str:
        """Returns a tree to use in place of a base that git does not have.

        A tree with uncommitted changes exists only in the run that made it. Its place is taken by
        just the files that the patch names, or failing that by the snapshot.
        """
        option = f"--build-fake-ancestor={self._index.path}"
        built = await self._store.run("apply", option, str(patch), accepts=ANY_CODE)
        if built.code == 0:
            tree = (await self._index.run("write-tree", "--missing-ok")).line
            if await self._has_all_of(tree):
                return tree
        await self._index.run("read-tree", self._snapshot.tree)
        return self._snapshot.tree

    async def merge(self, tree: str, change: Change) -> tuple[str, list[str]]:
        """The merged tree, and the paths that conflict. If any do, the tree is of no use."""
        if tree == change.base_tree:
            return change.tree, []
        if (tree, change) not in self._merges:
            ours = await self._store.commit(tree, change.base_commit)
            options = ("--write-tree", "-z", "--name-only", "--no-messages")
            # This runs in the workspace, whose attributes say how each file is merged.
            output = await self._snapshot.staged.run(
                "merge-tree", *options, ours, change.commit, accepts=(0, 1)
            )
            if not output.names:  # some errors have the exit code of a conflict
                raise StepError(Code.GIT_ERROR, f"git merge-tree failed: {output.complaint}")
            merged, *conflicts = output.names
            self._merges[tree, change] = merged, (conflicts or ["."]) if output.code else []
        return self._merges[tree, change]

    async def index_of(self, tree: str) -> Index:
        await self._index.run("read-tree", tree)
        return self._index


async def why_work_is_lost(checkout: Checkout) -> str | None:
    """Explains how a checkout's patch would destroy files by accident, or returns None.

    The checkout's index must be up to date. Raises StepError.
    """
    snapshot = checkout.snapshot
    tree = (await checkout.index.run("write-tree")).line
    changed = await snapshot.store.changed_entries(snapshot.tree, tree)
    if dropped := await _dropped_with_head(checkout, changed):
        message = (
            f"the job moved HEAD, which took away the uncommitted changes to {listing(dropped)}"
        )
        return with_hint(message, "in a worktree they are the last commit; commit them first")
    if deleted := {path_of(entry) for entry in changed if entry.startswith(REMOVED)}:
        before = await snapshot.store.changed_entries(tree, snapshot.tree)
        paths = {entry.split()[1]: path_of(entry) for entry in before if path_of(entry) in deleted}
        kept = {entry.split()[1] for entry in changed}
        if move := await _ignored_copy(
            checkout, {blob: paths[blob] for blob in paths.keys() - kept}
        ):
            message = "{} was moved to {}, which git ignores, so the patch would only delete it"
            return with_hint(message.format(*move), "move it in a step with no worktree")
    return None


async def _dropped_with_head(checkout: Checkout, changed: list[str]) -> list[str]:
    """The files with uncommitted changes that are again as in the user's commit."""
    snapshot = checkout.snapshot
    with suppress(OSError):
        if (checkout.directory / ".git/HEAD").read_text().strip() == snapshot.commit:
            return []
    if snapshot.head is None or snapshot.head == snapshot.commit:
        return []
    committed = set(await snapshot.store.changed_entries(snapshot.view, snapshot.head))
    return [path_of(entry) for entry in changed if entry in committed]


async def _ignored_copy(checkout: Checkout, paths: dict[str, str]) -> tuple[str, str] | None:
    """Finds a deleted file that has an identical ignored file, and returns both paths.

    `paths` maps the blob of each deleted file to its path.
    """
    if not paths:
        return None
    index, blobs = checkout.index, "\n".join([*paths, ""])
    listed = await index.run("cat-file", "--batch-check=%(objectsize)", stdin=blobs)
    sizes = set(map(int, listed.line.split())) - {0}
    for name in (await index.run("ls-files", "-z", "-o", "-i", "--exclude-standard")).names:
        file = checkout.directory / name
        if file.is_file() and not file.is_symlink() and os.path.getsize(file) in sizes:
            blob = (await index.run("hash-object", "--", name)).line
            if blob in paths:
                return paths[blob], name
    return None
