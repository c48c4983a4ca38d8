"""A snapshot of a workspace, and private checkouts of it."""

import os
import shutil
from collections.abc import Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.errors import Code, StepError
from ci_parallel.system.git import has_repository
from ci_parallel.system.repository.commands import SUBMODULE_MODE, Git
from ci_parallel.system.repository.directories import Directories
from ci_parallel.system.repository.store import Index, Store


class Snapshot(Struct, frozen=True):
    """The files as they were: uncommitted and untracked ones too, but no ignored ones."""

    store: Store
    # Holds `tree`, and knows the files' times.
    staged: Index
    tree: str
    # The user's commit. None if there is none yet.
    head: str | None
    # A commit of `tree`: `head`, or one on top of it.
    commit: str
    # The user's branches and tags, as the lines of a `packed-refs` file.
    refs: bytes
    # By path. None for one that is not checked out.
    submodules: Mapping[str, "Snapshot | None"]

    @property
    def submodule_trees(self) -> list[object]:
        """At every depth. With `tree`, they tell all the files of the snapshot."""
        return [
            (path, one and (one.tree, one.submodule_trees)) for path, one in self.submodules.items()
        ]


async def take_snapshot(
    git: Git, directories: Directories, root: Path, excluded: Sequence[str]
) -> Snapshot:
    """`root` is the top of a repository. `excluded` paths stay as its index has them."""
    store = Store(git, root, directories.new_path())
    await store.set_up()
    index = Index(git, root, directories.new_path(), {"GIT_OBJECT_DIRECTORY": store.objects})
    with suppress(FileNotFoundError):
        # With its time, by which git tells whether it can trust the files' times.
        shutil.copy2(store.user_files["index"], index.path)
    entries = (await index.run("ls-files", "-z", "--stage")).names
    links = [entry.partition("\t")[2] for entry in entries if entry.startswith(SUBMODULE_MODE)]
    await index.add_all([*excluded, *links])
    tree = (await index.run("write-tree")).line
    found = await git.run(root, "rev-parse", "--quiet", "--verify", "HEAD", accepts=(0, 1))
    head = found.line or None
    if head and (await store.run("rev-parse", f"{head}^{{tree}}")).line == tree:
        commit = head
    else:
        commit = await store.commit(tree, *filter(None, [head]), message="Uncommitted changes")
    refs = await git.run(
        root,
        "for-each-ref",
        "--format=%(objectname) %(refname)",
        "refs/heads",
        "refs/remotes",
        "refs/tags",
    )
    submodules = {
        path: await take_snapshot(git, directories, root / path, ())
        if has_repository(root / path)
        else None
        for path in links
    }
    return Snapshot(store, index, tree, head, commit, refs.stdout, submodules)


class Checkout:
    """A directory with a repository of its own, so that nothing done in it reaches another.

    `git worktree` would share branches, the stash and the config. Changes are read through an index
    and a repository outside the directory, so it does not matter what a job does to its `.git`.
    """

    def __init__(self, snapshot: Snapshot, directory: Path, directories: Directories) -> None:
        self.snapshot = snapshot
        self.directory = directory
        env = {"GIT_DIR": snapshot.store.path, "GIT_WORK_TREE": directory}
        self.index = Index(snapshot.store.git, directory, directories.new_path(), env)
        self._submodules = {
            path: Checkout(inner, directory / path, directories) if inner else None
            for path, inner in snapshot.submodules.items()
        }

    async def fill(self) -> None:
        snapshot, repository = self.snapshot, self.directory / ".git"
        snapshot.store.make_repository(
            repository, snapshot.commit, snapshot.store.objects, is_bare=False
        )
        (repository / "packed-refs").write_bytes(snapshot.refs)
        await self.index.run("read-tree", "--reset", "-u", "--no-recurse-submodules", snapshot.tree)
        shutil.copy2(self.index.path, repository / "index")
        for submodule in filter(None, self._submodules.values()):
            await submodule.fill()

    async def add_changes(self, excluded: Sequence[str]) -> str | None:
        """Brings `index` up to date. Says what has changed that no patch can hold, if anything."""
        if not self.directory.is_dir():
            raise StepError(Code.GIT_ERROR, "a job has removed its own worktree")
        if nested := await self.index.add_all([*excluded, *self._submodules]):
            return f"{nested[0]} is a git repository of its own; remove its .git"
        for path, submodule in self._submodules.items():
            if await _has_changed(self.directory / path, submodule):
                return f"the submodule {path} has changed, which a patch cannot hold"
        return None


async def _has_changed(directory: Path, submodule: Checkout | None) -> bool:
    if not directory.is_dir():
        return True
    if submodule is None:
        return bool(os.listdir(directory))
    if await submodule.add_changes(()):
        return True
    return (await submodule.index.run("write-tree")).line != submodule.snapshot.tree
