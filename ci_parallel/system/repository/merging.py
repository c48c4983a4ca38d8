"""Three-way merges of patches, which touch no file, and writing their result to the workspace."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from ci_parallel.system.repository.directories import Directories
from ci_parallel.system.repository.snapshots import Snapshot
from ci_parallel.system.repository.store import OWN_IDENTITY, Index, with_nuls

_FAILURES = range(256)


class Change(NamedTuple):
    """A patch as two commits, the second on top of the first."""

    base_tree: str
    tree: str
    base_commit: str
    commit: str


class TreeMerger:
    def __init__(self, snapshot: Snapshot, directories: Directories) -> None:
        self._snapshot = snapshot
        self._store = store = snapshot.store
        self._index = Index(store.git, store.path, directories.new_path(), {"GIT_DIR": store.path})
        self._merges: dict[tuple[str, Change], tuple[str, list[str]]] = {}

    async def read(self, patch: Path, base: str) -> Change | None:
        """None if it does not apply."""
        if (await self._index.run("read-tree", base, accepts=_FAILURES)).code:
            base = await self._stand_in_for_base(patch)
        options = ("--cached", "--binary", "--whitespace=nowarn")
        if (await self._index.run("apply", *options, str(patch), accepts=_FAILURES)).code:
            return None
        tree = (await self._index.run("write-tree")).line
        base_commit = await self._store.commit(base)
        return Change(base, tree, base_commit, await self._store.commit(tree, base_commit))

    async def _stand_in_for_base(self, patch: Path) -> str:
        """A tree with uncommitted changes exists only in the run that made it.

        Its place is taken by just the files that the patch names, or failing that by the snapshot.
        """
        option = f"--build-fake-ancestor={self._index.path}"
        if (await self._store.run("apply", option, str(patch), accepts=_FAILURES)).code == 0:
            written = await self._index.run("write-tree", accepts=_FAILURES)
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

    async def write(self, tree: str, commits: Sequence[tuple[str, str]]) -> None:
        """Changes the user's files. `commits` are trees on the way there, each with a message.

        Git changes no file at all if one of them differs from the snapshot by now.
        """
        snapshot, git, root = self._snapshot, self._store.git, self._store.root
        head, entries = await self._make_commits(commits)
        await snapshot.staged.run("update-index", "-q", "--refresh", accepts=_FAILURES)
        await snapshot.staged.run(
            "read-tree", "-m", "-u", "--no-recurse-submodules", snapshot.tree, tree
        )
        if head and head != snapshot.head:
            await git.run(
                root, "update-ref", "-m", "ci-parallel apply", "HEAD", head, snapshot.head or ""
            )
            await git.run(root, "update-index", "-z", "--index-info", stdin=with_nuls(entries))
            await git.run(root, "update-index", "-q", "--refresh", accepts=_FAILURES)

    async def _make_commits(
        self, commits: Sequence[tuple[str, str]]
    ) -> tuple[str | None, list[str]]:
        """Each has only the files that its patch changed, so other uncommitted work stays so."""
        snapshot, git, root = self._snapshot, self._store.git, self._store.root
        head, before = snapshot.head, snapshot.tree
        entries: list[str] = []
        if not commits:
            return head, entries
        await self._index.run("read-tree", head or "--empty")
        has_identity = not (
            await git.run(root, "var", "GIT_COMMITTER_IDENT", accepts=_FAILURES)
        ).code
        for tree, message in commits:
            changed = await self._changed_entries(before, tree)
            before, entries = tree, entries + changed
            if changed:
                await self._index.run(
                    "update-index", "-z", "--index-info", stdin=with_nuls(changed)
                )
                committed = (await self._index.run("write-tree")).line
                parents = ("-p", head) if head else ()
                env = {} if has_identity else OWN_IDENTITY
                head = (
                    await self._store.run(
                        "commit-tree", *parents, committed, stdin=f"{message}\n", env=env
                    )
                ).line
        if entries:
            # The new objects are in our store, which goes when the run ends.
            wanted = "\n".join([head or "", *([f"^{snapshot.head}"] if snapshot.head else []), ""])
            pack = self._store.user_files["objects"] / "pack" / "pack"
            borrowed = {"GIT_ALTERNATE_OBJECT_DIRECTORIES": self._store.objects}
            await git.run(
                root, "pack-objects", "-q", "--revs", str(pack), stdin=wanted, env=borrowed
            )
        return head, entries

    async def _changed_entries(self, before: str, after: str) -> list[str]:
        """As `update-index --index-info` takes them, with deletions first."""
        fields = (
            await self._store.run("diff-tree", "-r", "-z", "--no-renames", before, after)
        ).names
        entries = []
        for line, path in zip(fields[::2], fields[1::2], strict=True):
            _, mode, _, blob, _ = line.split()
            entries.append(f"{mode} {blob}\t{path}")
        return sorted(entries)
