"""Commits on the user's branch, each with only the files that one patch changed."""

from collections.abc import Sequence

from ci_parallel.core.errors import Code, StepError
from ci_parallel.system.repository.commands import ANY_CODE
from ci_parallel.system.repository.snapshots import Snapshot
from ci_parallel.system.repository.store import OWN_IDENTITY, Index, path_of, with_nuls


class Commits:
    def __init__(self, snapshot: Snapshot, index: Index) -> None:
        """`index` is free for its own use."""
        self._snapshot = snapshot
        self._store, self._git, self._root = snapshot.store, snapshot.store.git, snapshot.store.root
        self._index = index
        self._head = snapshot.head
        self._entries: list[str] = []
        # What the user's index had for the same paths.
        self._old_entries: list[str] = []

    async def make(self, commits: Sequence[tuple[str, str]]) -> None:
        """`commits` are trees, each with a message. No branch moves yet."""
        if not commits:
            return
        staged = (await self._git.run(self._root, "ls-files", "-z", "--stage")).names
        is_unmerged = any(not entry.partition("\t")[0].endswith(" 0") for entry in staged)
        if is_unmerged or self._store.user_files["MERGE_HEAD"].exists():
            raise StepError(
                Code.GIT_ERROR, "cannot commit during a merge; finish or abort it first"
            )
        await self._index.run("read-tree", self._head or "--empty")
        committed, before = (await self._index.run("write-tree")).line, self._snapshot.tree
        original = committed
        asked = await self._git.run(self._root, "var", "GIT_COMMITTER_IDENT", accepts=ANY_CODE)
        for tree, message in commits:
            changed = await self._store.changed_entries(before, tree)
            before, self._entries = tree, self._entries + changed
            await self._index.put(changed)
            parent, committed = committed, (await self._index.run("write-tree")).line
            if committed != parent:
                arguments = [committed, *(["-p", self._head] if self._head else [])]
                env = OWN_IDENTITY if asked.code else {}
                made = await self._store.run(
                    "commit-tree", *arguments, stdin=f"{message}\n", env=env
                )
                self._head = made.line
        if committed == original:  # a run that was killed had made them already
            self._head = self._snapshot.head
        paths = set(map(path_of, self._entries))
        removals = [f"0 {'0' * len(before)}\t{path}" for path in paths]
        self._old_entries = removals + [entry for entry in staged if path_of(entry) in paths]

    async def publish(self) -> None:
        """Moves the branch and the index. If either is locked, both stay as they were."""
        old = self._snapshot.head
        if not self._head or self._head == old:
            return
        await self._store.keep_commits(self._head, old)
        await self._put(self._entries)
        try:
            moved = ("HEAD", self._head, old or "")
            await self._git.run(self._root, "update-ref", "-m", "ci-parallel", *moved)
        except StepError:
            await self._put(self._old_entries)
            raise
        # So that the files do not look changed.
        await self._git.run(self._root, "update-index", "-q", "--refresh", accepts=ANY_CODE)

    async def _put(self, entries: Sequence[str]) -> None:
        if entries:
            arguments = ("update-index", "-z", "--index-info")
            await self._git.run(self._root, *arguments, stdin=with_nuls(entries))
