"""A snapshot of a workspace, and private checkouts of it."""

from __future__ import annotations

import fcntl
import itertools
import os
import re
import shutil
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.errors import Code, StepError
from ci_parallel.system.git.commands import SUBMODULE_MODE, Git
from ci_parallel.system.git.status import has_repository
from ci_parallel.system.git.store import REMOVED, Index, Store, path_of, with_nuls
from ci_parallel.system.scratch import Scratch

_LOCK = "git/lock"

# So much of a line is enough to recognise it, also where git cuts it short in a hunk's header.
_LINE_START = 60

_REFS = ("refs/heads", "refs/remotes", "refs/tags")


class Snapshot(Struct, frozen=True):
    """A workspace's files at one moment, including untracked files but not ignored ones."""

    store: Store
    # An index that holds `tree`, and knows the files' times.
    staged: Index
    tree: str
    # The user's commit. None if there is none yet.
    head: str | None
    # The tree that the user's git would make of the files, which is the one that jobs see.
    view: str
    # A commit of `view`: `head`, or one on top of it.
    commit: str
    # The user's branches and tags, as the lines of a `packed-refs` file.
    refs: bytes
    # Each submodule's snapshot by its path, or None if it is not checked out.
    submodules: Mapping[str, Snapshot | None]

    @property
    def submodule_trees(self) -> list[object]:
        """The trees of the submodules at every depth. With `tree`, they identify every file."""
        return [
            (path, inner and (inner.tree, inner.submodule_trees))
            for path, inner in self.submodules.items()
        ]


class Snapshots:
    """Takes snapshots. A repository's first reads every file, and later ones go by file times."""

    def __init__(self, git: Git, directories: Directories) -> None:
        self._git = git
        self.directories = directories
        # The latest snapshot of each repository, by its top directory.
        self._latest: dict[Path, Snapshot] = {}

    async def take(self, root: Path, excluded: Sequence[str]) -> Snapshot:
        """`root` is the top of a repository. `excluded` paths stay as its index has them."""
        git, latest = self._git, self._latest.get(root)
        store = latest.store if latest else Store(git, root, self.directories.new_path())
        index = store.index_of_files(root, self.directories.new_path())
        if latest:
            # The copy keeps its mtime, by which git tells whether it can trust the files' times.
            shutil.copy2(latest.staged.path, index.path)
        else:
            await store.set_up()
        links = await _add_tracked(index, (await git.run(root, "ls-files", "-z", "--stage")).names)
        await index.add_all([*excluded, *links])
        tree = (await index.run("write-tree")).line
        parsed = await git.run(root, "rev-parse", "--quiet", "--verify", "HEAD", accepts=(0, 1))
        head = parsed.line or None
        committed, view = head and (await store.run("rev-parse", f"{head}^{{tree}}")).line, tree
        if tree != committed:
            # A filter that fails is no reason to stop, since only a job's own git needs this.
            with suppress(StepError):
                view = await Conversions(store, self.directories).converted_tree(
                    [*excluded, *links]
                )
        if head and view == committed:
            commit = head
        else:
            commit = await store.commit(view, *filter(None, [head]), message="Uncommitted changes")
        refs = await git.run(root, "for-each-ref", "--format=%(objectname) %(refname)", *_REFS)
        submodules = {
            path: await self.take(root / path, ()) if has_repository(root / path) else None
            for path in links
        }
        snapshot = Snapshot(store, index, tree, head, view, commit, refs.stdout, submodules)
        self._latest[root] = snapshot
        return snapshot


async def _add_tracked(index: Index, listed: Sequence[str]) -> list[str]:
    """Makes our index have the paths that the user's has. Returns the submodules' paths.

    File times and flags are not copied, since they would vouch for a converted blob, or hide a
    change under skip-worktree.
    """
    tracked = {path_of(entry): re.sub(r" \d\t", "\t", entry, count=1) for entry in listed}
    links = [path for path, entry in tracked.items() if entry.startswith(SUBMODULE_MODE)]
    known = (await index.run("ls-files", "-z", "--stage")).names
    ignored = (await index.run("ls-files", "-z", "-c", "-i", "--exclude-standard")).names
    stale = {*ignored, *(path_of(entry) for entry in known if entry.startswith(SUBMODULE_MODE))}
    if stale := stale - tracked.keys():
        await index.run("update-index", "--force-remove", "-z", "--stdin", stdin=with_nuls(stale))
    new = tracked.keys() - set(map(path_of, known)) | set(links)
    # Entries are added in the order of the index, since git moves all later ones to insert one.
    await index.put(entry for path, entry in tracked.items() if path in new)
    return links


class Checkout:
    """A directory with a repository of its own, so that nothing done in it reaches another.

    `git worktree` would share branches, the stash and the config. Changes are read through an index
    and a repository outside the directory, so it does not matter what a job does to its `.git`.
    """

    def __init__(self, snapshot: Snapshot, directory: Path, directories: Directories) -> None:
        self.snapshot = snapshot
        self.directory = directory
        self.index = snapshot.store.index_of_files(directory, directories.new_path())
        self._submodules = {
            path: Checkout(inner, directory / path, directories) if inner else None
            for path, inner in snapshot.submodules.items()
        }

    async def fill(self) -> None:
        snapshot, repository = self.snapshot, self.directory / ".git"
        snapshot.store.make_repository_for_jobs(repository, snapshot.commit)
        (repository / "packed-refs").write_bytes(snapshot.refs)
        await self.index.run("read-tree", "--reset", "-u", "--no-recurse-submodules", snapshot.tree)
        shutil.copy2(self.index.path, repository / "index")
        if snapshot.view != snapshot.tree:
            await self._show_view(
                snapshot.store.index_of_files(self.directory, repository / "index")
            )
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

    async def _show_view(self, index: Index) -> None:
        """Puts the view into the job's index, so `git status` lists no converted or absent file."""
        entries = await self.snapshot.store.changed_entries(self.snapshot.tree, self.snapshot.view)
        await index.put(entries)
        paths = (path_of(entry) for entry in entries if not entry.startswith(REMOVED))
        if absent := [path for path in paths if not os.path.lexists(self.directory / path)]:
            options = ("--skip-worktree", "-z", "--stdin")
            await index.run("update-index", *options, stdin=with_nuls(absent))


async def _has_changed(directory: Path, submodule: Checkout | None) -> bool:
    if not directory.is_dir():
        return True
    if submodule is None:
        return bool(os.listdir(directory))
    if await submodule.add_changes(()):
        return True
    return (await submodule.index.run("write-tree")).line != submodule.snapshot.tree


class Directories:
    """Hands out paths for checkouts and indexes, within the run's temporary directory.

    The guardian removes them if we are killed. If it is killed too, the next run does.
    """

    def __init__(self, scratch: Scratch) -> None:
        self._root = Path(scratch.directory, _LOCK).parent.resolve()
        self._root.mkdir()
        self._numbers = itertools.count()
        # The file is locked before it gets its name, so that no other run takes it for abandoned.
        self._lock = os.open(self._root / "new-lock", os.O_CREAT | os.O_WRONLY, 0o600)
        fcntl.flock(self._lock, fcntl.LOCK_EX)
        (self._root / "new-lock").rename(self._root / "lock")

    def new_path(self) -> Path:
        return self._root / str(next(self._numbers))

    def remove_abandoned(self) -> None:
        """Removes the temporary directories of this user's runs that were killed. Blocks."""
        for path in self._root.parent.parent.glob(f"ci-parallel-*/{_LOCK}"):
            with suppress(OSError), path.open("rb") as lock:
                if os.fstat(lock.fileno()).st_uid == os.getuid() and path.parent != self._root:
                    fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove_tree(path.parent.parent)

    def close(self) -> None:
        remove_tree(self._root)
        os.close(self._lock)


def remove_tree(path: Path) -> None:
    """Removes a directory, even if a job has made parts of it read-only, as Go does. Blocks."""
    shutil.rmtree(path, ignore_errors=True)
    if path.exists():
        for parent, names, _ in os.walk(path):
            for name in names:
                with suppress(OSError):
                    if not os.path.islink(directory := os.path.join(parent, name)):
                        os.chmod(directory, 0o700)
        shutil.rmtree(path, ignore_errors=True)


class Conversions:
    """Converts files as the user's git does, by its filters and its rules for line endings."""

    def __init__(self, store: Store, directories: Directories) -> None:
        self._store = store
        self._directories = directories

    def copy_of_index(self, *, writes_to_user: bool) -> Index:
        """Copies the user's index, for commands that run with the user's configuration."""
        store = self._store
        env = {} if writes_to_user else {"GIT_OBJECT_DIRECTORY": store.objects}
        index = Index(store.git, store.root, self._directories.new_path(), env)
        with suppress(FileNotFoundError):
            # The copy keeps its mtime, by which git tells whether it can trust the files' times.
            shutil.copy2(store.user_files["index"], index.path)
        return index

    async def cleaned(self, index: Index, entry: str, *options: str) -> str:
        """Returns an entry of our store with the blob that the user's git makes of its file."""
        (mode, blob, *_), path = entry.split(), path_of(entry)
        file = self._directories.new_path()
        file.write_bytes((await self._store.run("cat-file", "blob", blob)).stdout)
        options = options or (("--no-filters",) if mode == "120000" else (f"--path={path}",))
        hashed = await index.run("hash-object", "-w", *options, str(file))
        file.unlink()
        return f"{mode} {hashed.line}\t{path}"

    async def hidden_lines(self, before: str, index: Index, paths: Sequence[str]) -> set[bytes]:
        """The starts of the lines that a filter keeps out of the repository, as encryption does.

        It looks at the files at `paths`, both in the tree `before` and in `index`.
        """
        store, hidden = self._store, set[bytes]()
        if not store.settings.filters - {"lfs"}:
            return hidden
        after = (await index.run("write-tree", "--missing-ok")).line
        user_index = self.copy_of_index(writes_to_user=False)
        filtered = await self._filtered(user_index, paths)
        newly_filtered: set[str] = set()
        if any(path.endswith(".gitattributes") for path in paths):
            await user_index.run("read-tree", after)
            newly_filtered = await self._filtered(user_index, paths, "--cached") - filtered
        if not (filtered or newly_filtered):
            return hidden
        for entry in await store.both_versions(before, after):
            if path_of(entry) in filtered:
                visible = await self._lines_of(await self.cleaned(user_index, entry))
                hidden |= await self._lines_of(entry) - visible
            elif path_of(entry) in newly_filtered:
                hidden |= await self._lines_of(entry)
        return {line[:_LINE_START] for line in hidden}

    async def converted_tree(self, excluded: Sequence[str]) -> str:
        """The workspace as `git add --all` would stage it."""
        index = self.copy_of_index(writes_to_user=False)
        await index.add_all(excluded)
        return (await index.run("write-tree", "--missing-ok")).line

    async def view_after(self, view: str, before: str, after: str) -> str:
        """Returns the converted form of the tree `after`. `view` is that of `before`."""
        store = self._store
        converted = set(map(path_of, await store.changed_entries(before, view)))
        user_index = self.copy_of_index(writes_to_user=False)
        entries = [
            await self.cleaned(user_index, entry)
            if path_of(entry) in converted and not entry.startswith(REMOVED)
            else entry
            for entry in await store.changed_entries(before, after)
        ]
        return await store.tree_with(view, entries, self._directories.new_path())

    async def as_on_disk(self, tree: str, paths: Sequence[str]) -> str:
        """The tree, with these of its files as the user's git would check them out."""
        store, directory = self._store, self._directories.new_path()
        directory.mkdir()
        index = self.copy_of_index(writes_to_user=False)
        await index.run("read-tree", tree)
        checkout = ("checkout-index", f"--prefix={directory}/", "-z", "--stdin")
        await index.run(*checkout, stdin=with_nuls(paths))
        own = store.index_of_files(directory, self._directories.new_path())
        await own.run("read-tree", tree)
        await own.run("update-index", "-z", "--stdin", stdin=with_nuls(paths))
        return (await own.run("write-tree")).line

    async def _filtered(self, index: Index, paths: Iterable[str], *options: str) -> set[str]:
        """Returns the paths that have a filter other than LFS, which hides nothing."""
        asked = ("check-attr", "-z", "--stdin", *options, "filter")
        fields = (await index.run(*asked, stdin=with_nuls(paths))).names
        filters = zip(fields[::3], fields[2::3], strict=True)
        return {path for path, name in filters if name in self._store.settings.filters - {"lfs"}}

    async def _lines_of(self, entry: str) -> set[bytes]:
        content = (await self._store.run("cat-file", "blob", entry.split()[1])).stdout
        return {line.strip() for line in content.splitlines()} - {b""}
