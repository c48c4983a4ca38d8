"""Writes a merged tree to the user's workspace: all of it, or none.

`git read-tree -u` would overwrite ignored files, and removes each file before it writes the new
one, so that a kill could lose it. Here every file is complete before it takes the old one's place.
"""

import os
import shutil
import stat
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from ci_parallel.core.structs import replace
from ci_parallel.system.files import new_file
from ci_parallel.system.git.commands import ANY_CODE
from ci_parallel.system.git.snapshots import Directories, Snapshot, remove_tree
from ci_parallel.system.git.store import REMOVED, path_of, with_nuls
from ci_parallel.system.tasks import in_thread


class TreeWriter:
    def __init__(self, snapshot: Snapshot, directories: Directories) -> None:
        self._snapshot = snapshot
        self._root = snapshot.store.root
        self._index = snapshot.store.new_index(directories.new_path())
        self._known: set[str] | None = None

    async def ignored_at(self, paths: Iterable[str]) -> list[str]:
        """The files that are not in the snapshot, and that writing these paths would replace."""
        if self._known is None:
            self._known = set((await self._snapshot.staged.run("ls-files", "-z")).names)
        known = self._known
        files = (file for path in paths if path not in known for file in self._files_at(path))
        return [path for path in files if path not in known]

    async def write(self, tree: str, entries: Sequence[str]) -> None:
        """Writes the `entries` in which `tree` differs from the snapshot.

        Raises StepError or OSError.
        """
        # Files are staged on the workspace's file system, so that moving one there is atomic.
        staging = self._snapshot.store.git_directory / "ci-parallel-apply"
        try:
            await in_thread(partial(remove_tree, staging))
            await self._stage(tree, entries, staging / "new")
            await self._check_unchanged(tree)
            await in_thread(partial(_put_in_place, entries, staging, self._root))
        finally:
            await in_thread(partial(remove_tree, staging))

    def _files_at(self, path: str) -> Iterator[str]:
        """Yields the files at or under the path, or the file in place of one of its parents."""
        parts = path.split("/")
        for length in range(1, len(parts) + 1):
            if not _is_directory(above := self._root.joinpath(*parts[:length])):
                if os.path.lexists(above):
                    yield "/".join(parts[:length])
                return
        for parent, directories, names in os.walk(self._root / path):
            for name in (*directories, *names):
                if not _is_directory(file := Path(parent, name)):
                    yield file.relative_to(self._root).as_posix()

    async def _stage(self, tree: str, entries: Sequence[str], directory: Path) -> None:
        paths = [path_of(entry) for entry in entries if not entry.startswith(REMOVED)]
        directory.mkdir(parents=True)
        await self._index.run("read-tree", tree)
        index = replace(self._index, env={**self._index.env, "GIT_WORK_TREE": directory})
        await index.run("checkout-index", "-z", "--stdin", stdin=with_nuls(paths))

    async def _check_unchanged(self, tree: str) -> None:
        """Raises StepError if a file that is to be written differs from the snapshot by now."""
        staged, options = self._snapshot.staged, ("-n", "-m", "-u", "--no-recurse-submodules")
        await staged.run("update-index", "-q", "--refresh", accepts=ANY_CODE)
        await staged.run("read-tree", *options, self._snapshot.tree, tree)


def _is_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()


def _put_in_place(entries: Sequence[str], staging: Path, root: Path) -> None:
    """Moves the staged files into the workspace, and undoes all of it on an error. Blocks.

    Deletions come first, since a file may give way to a directory, or the reverse.
    """
    with ExitStack() as undo:
        for number, entry in enumerate(entries):
            name = path_of(entry)
            target, new, old = root / name, staging / "new" / name, staging / str(number)
            if _is_directory(target):
                shutil.rmtree(target)  # it holds only empty directories
            if existed := os.path.lexists(target):
                _copy(target, old)
            if entry.startswith(REMOVED):
                _remove(target, root)
            else:
                if existed and not (target.is_symlink() or new.is_symlink()):
                    _keep_permissions(target, new)
                _move(new, target)
            undo.callback(
                partial(_move, old, target) if existed else partial(_remove, target, root)
            )
        undo.pop_all()


def _keep_permissions(old: Path, new: Path) -> None:
    """Gives the new file the old one's mode, except for what git tracks: the executable bit."""
    mode = stat.S_IMODE(old.stat().st_mode)
    if (mode ^ new.stat().st_mode) & stat.S_IXUSR:
        mode = mode & ~0o111 if mode & stat.S_IXUSR else mode | (mode & 0o444) >> 2
    new.chmod(mode)


def _copy(source: Path, target: Path) -> None:
    if source.is_symlink() or not source.is_file():
        shutil.copy2(source, target, follow_symlinks=False)
        return
    with source.open("rb") as original, new_file(target) as file:
        shutil.copyfileobj(original, file)
        file.flush()  # or closing it would change its time again
        shutil.copystat(source, target)


def _move(source: Path, target: Path) -> None:
    target.parent.mkdir(parents=True, exist_ok=True)
    try:
        source.replace(target)
    except OSError:  # the repository is on another file system than its files
        beside = target.with_name(f".ci-parallel-{os.urandom(8).hex()}")
        try:
            _copy(source, beside)
            beside.replace(target)
        finally:
            beside.unlink(missing_ok=True)


def _remove(file: Path, root: Path) -> None:
    """Removes a file and the directories that this leaves empty, as git does."""
    file.unlink(missing_ok=True)
    with suppress(OSError):
        for directory in file.relative_to(root).parents[:-1]:
            if root / directory != Path.cwd():
                (root / directory).rmdir()
