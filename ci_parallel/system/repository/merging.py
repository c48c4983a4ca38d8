"""Three-way merges of patches. They touch no file."""

from pathlib import Path

from msgspec import Struct

from ci_parallel.system.repository.commands import ANY_CODE
from ci_parallel.system.repository.directories import Directories
from ci_parallel.system.repository.snapshots import Snapshot
from ci_parallel.system.repository.store import Index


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
        self._is_whole = {snapshot.tree: True}
        self._merges: dict[tuple[str, Change], tuple[str, list[str]]] = {}

    async def read(self, patch: Path, base: str) -> Change | None:
        """None if it does not apply."""
        if await self._has_all_of(base):
            await self._index.run("read-tree", base)
        else:
            base = await self._stand_in_for_base(patch)
        options = ("--cached", "--binary", "--whitespace=nowarn")
        if (await self._index.run("apply", *options, str(patch), accepts=ANY_CODE)).code:
            return None
        tree = (await self._index.run("write-tree")).line
        base_commit = await self._store.commit(base)
        return Change(base, tree, base_commit, await self._store.commit(tree, base_commit))

    async def _has_all_of(self, tree: str) -> bool:
        """Of an earlier run's tree, git may have nothing, or only the directories."""
        if tree not in self._is_whole:
            listed = await self._store.run(
                "rev-list", "--objects", "--quiet", tree, accepts=ANY_CODE
            )
            self._is_whole[tree] = listed.code == 0
        return self._is_whole[tree]

    async def _stand_in_for_base(self, patch: Path) -> str:
        """A tree with uncommitted changes exists only in the run that made it.

        Its place is taken by just the files that the patch names, or failing that by the snapshot.
        """
        option = f"--build-fake-ancestor={self._index.path}"
        if (await self._store.run("apply", option, str(patch), accepts=ANY_CODE)).code == 0:
            written = await self._index.run("write-tree", accepts=ANY_CODE)
            if written.code == 0:
                return written.line
        await self._index.run("read-tree", self._snapshot.tree)
        return self._snapshot.tree

    async def merge(self, tree: str, change: Change) -> tuple[str, list[str]]:
        """The merged tree, and the paths that conflict. If any do, the tree is of no use."""
        if tree == change.base_tree:
            return change.tree, []
        if (tree, change) not in self._merges:
            ours = await self._store.commit(tree, change.base_commit)
            options = ("--write-tree", "-z", "--name-only", "--no-messages")
            output = await self._store.run(
                "merge-tree", *options, ours, change.commit, accepts=(0, 1)
            )
            merged, *conflicts = output.names
            self._merges[tree, change] = merged, (conflicts or ["."]) if output.code else []
        return self._merges[tree, change]

    async def index_of(self, tree: str) -> Index:
        await self._index.run("read-tree", tree)
        return self._index
