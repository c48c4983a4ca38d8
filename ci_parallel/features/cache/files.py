"""Hashes, removes and writes the files that a job's globs stand for."""

import errno
import hashlib
import os
import posixpath
import stat
import time
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from contextlib import suppress
from pathlib import Path
from typing import Literal, NamedTuple

from msgspec import Struct

from ci_parallel.core.globs import PathPatterns, parents_of
from ci_parallel.system.files import new_file
from ci_parallel.system.git.status import GitError, git, repository_of
from ci_parallel.system.tree import Tree, TreeEntry

# A file that was written this lately can be written again without getting another time.
_COARSEST_CLOCK_NS = 2_000_000_000

_PATHS_PER_CALL = 400
_SHA1_DIGITS = 40


# What a set of files holds now, and whether any of it is touched later.


class Digests:
    """Shared by a run's jobs, so that a lock file that they all name is read once."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], str] = {}

    def of(self, tree: Tree, file: TreeEntry) -> str:
        if known := self._known.get(file.stamp):
            return known
        is_settled = time.time_ns() - file.status.st_ctime_ns > _COARSEST_CLOCK_NS
        digest = hashlib.sha256()
        for chunk in tree.read(file.path):
            digest.update(chunk)
        if is_settled:
            self._known[file.stamp] = digest.hexdigest()
        return digest.hexdigest()


class InputSnapshot(Struct, frozen=True):
    # By path: all that is the same in any copy. A directory is here only if it is empty.
    contents: dict[str, str]
    stamps: dict[str, tuple[int, ...]]
    # The paths that the patterns match, and that are no directories.
    files: list[str]
    last_change_ns: int

    def without(self, paths: Set[str]) -> dict[str, str]:
        return {path: content for path, content in self.contents.items() if path not in paths}

    def touched_since(self, earlier: "InputSnapshot", ignoring: Set[str]) -> list[str]:
        # Writing a file also changes the time of its directory.
        ignored = {other for path in ignoring for other in ("", *parents_of(path), path)}
        changed = _differences(self.contents, earlier.contents) - ignored
        touched = changed or _differences(self.stamps, earlier.stamps) - ignored
        return sorted(path or "." for path in touched)


def _differences(first: Mapping[str, object], second: Mapping[str, object]) -> set[str]:
    return {path for path in first.keys() | second.keys() if first.get(path) != second.get(path)}


def take_snapshot(
    tree: Tree, patterns: PathPatterns, digests: Digests, also: Iterable[str] = ()
) -> InputSnapshot:
    """`also` are the paths of further files, which need not exist."""
    found = tree.find(patterns, follows_links=True)
    files = [file.path for file in found if not file.is_directory]
    further = (tree.look_at(path, follows_links=True) for path in set(also).difference(files))
    found += filter(None, further)
    contents, stamps = {}, {}
    for one in found:
        absolute = tree.absolute(one.path)
        facts = [] if one.target is None else [f"link to {one.target}"]
        try:
            if one.is_file:
                facts.append(f"{one.mode:o} {digests.of(tree, one)}")
            elif not (one.is_directory and os.listdir(absolute)):
                facts.append("directory" if one.is_directory else "other")
            # A directory's time shows a file that came and went, but also any that is no input.
            if not (one.is_directory and patterns.may_exclude_within(one.path)):
                link_time = () if one.target is None else (os.lstat(absolute).st_ctime_ns,)
                stamps[one.path] = (*one.stamp, *link_time)
        except FileNotFoundError:
            continue
        if facts:
            contents[one.path] = " ".join(facts)
    last_change = max((one.status.st_ctime_ns for one in found), default=0)
    return InputSnapshot(contents, stamps, files, last_change)


# Makes a set of files exactly what it was. No link is ever followed, so nothing else changes.


class OutputFile(NamedTuple):
    path: str
    kind: Literal["file", "directory", "link"]
    mode: int = 0
    # A file's SHA-256, or a link's target.
    content: str = ""


def _remove(tree: Tree, found: Sequence[TreeEntry], *, keeping: Iterable[str] = ()) -> None:
    """A directory stays if something in it does."""
    kept = set(keeping)
    for one in found:
        if one.is_directory and one.mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(tree.absolute(one.path), one.mode | stat.S_IRWXU)
    for one in reversed(found):
        tree.check_stop()
        try:
            if one.path not in kept:
                (os.rmdir if one.is_directory else os.unlink)(tree.absolute(one.path))
        except OSError as error:
            # EBUSY: a directory that something is mounted on.
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EBUSY):
                raise


def check_paths(tree: Tree, outputs: Sequence[OutputFile], patterns: PathPatterns) -> None:
    """They come from a file that anybody may have changed. Raises ValueError."""
    kinds = {one.path: one.kind for one in outputs}
    if len(kinds) < len(outputs) or patterns.unmatched(list(kinds)):
        raise ValueError("an output is there twice, or is missing")
    for one in outputs:
        is_plain = one.path == posixpath.normpath(one.path) and not one.path.startswith("/")
        if (
            not is_plain
            or {".", ".."} & set(one.path.split("/"))
            or not patterns.covers(one.path)
            or tree.is_reserved(one.path)
            or any(kinds.get(parent, "directory") != "directory" for parent in parents_of(one.path))
        ):
            raise ValueError(f"{one.path} is outside `outputs`")


def restore(
    tree: Tree,
    found: Sequence[TreeEntry],
    outputs: Sequence[OutputFile],
    content_of: Callable[[int], Iterable[bytes]],
    digests: Digests,
) -> None:
    """A file that is right already is left alone. Raises ValueError for a link that leads out.

    If it fails, none of its files stay: a tool such as make would take them for up to date.
    """
    wanted = {one.path: one for one in outputs}
    right = {one.path for one in found if is_right(tree, one, wanted.get(one.path), digests)}
    if any(not file.is_directory and file.path not in right for file in found):
        # Reading shows any damage to the entry, before a file is given up for it.
        for number, output in enumerate(outputs):
            if output.kind == "file" and output.path not in right:
                deque(content_of(number), maxlen=0)
    _remove(tree, found, keeping=right)
    created: list[str] = []
    try:
        _write(tree, outputs, right, content_of, created.append)
    except BaseException:
        for path in created:
            with suppress(OSError):
                os.unlink(tree.absolute(path))
        raise


def _write(
    tree: Tree,
    outputs: Sequence[OutputFile],
    right: Set[str],
    content_of: Callable[[int], Iterable[bytes]],
    on_created: Callable[[str], None],
) -> None:
    directories: set[str] = set()
    for number, output in enumerate(outputs):
        if output.path in right:
            continue
        own = [output.path] if output.kind == "directory" else []
        for directory in (*parents_of(output.path), *own):
            if directory not in directories:
                _make_directory(tree.absolute(directory))
                directories.add(directory)
        if output.kind == "link":
            os.symlink(output.content, tree.absolute(output.path))
            on_created(output.path)
        elif output.kind == "file":
            with new_file(tree.absolute(output.path)) as file:
                on_created(output.path)
                os.fchmod(file.fileno(), output.mode & 0o777)
                file.writelines(content_of(number))
    for output in reversed(outputs):
        if output.kind == "link" and tree.leads_outside(output.path):
            raise ValueError(f"the link {output.path} leads outside the workspace")
        if output.kind == "directory":
            _set_mode(tree.absolute(output.path), output.mode & 0o777)


def as_output(file: TreeEntry, digest: Callable[[], str]) -> OutputFile:
    if file.is_file:
        return OutputFile(file.path, "file", file.mode, digest())
    return OutputFile(
        file.path, "link" if file.target else "directory", file.mode, file.target or ""
    )


def is_right(tree: Tree, found: TreeEntry, wanted: OutputFile | None, digests: Digests) -> bool:
    if wanted is None:
        return False
    if wanted.kind == "file":
        is_alike = found.is_file and found.mode == wanted.mode and found.mode & stat.S_IRUSR
        return bool(is_alike) and digests.of(tree, found) == wanted.content
    return found.is_directory if wanted.kind == "directory" else found.target == wanted.content


def _make_directory(path: str) -> None:
    with suppress(FileExistsError):
        os.mkdir(path)
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        raise NotADirectoryError(errno.ENOTDIR, f"{path} is not a directory")


def _set_mode(directory: str, mode: int) -> None:
    if os.lstat(directory).st_mode & 0o777 != mode:
        os.chmod(directory, mode)


# Which files git ignores, and which it could give back. Where git cannot tell, none is either.


def ignored_among(tree: Tree, paths: Sequence[str], environ: Mapping[str, str]) -> set[str]:
    inside = [path for path in paths if not path.startswith(("/", "../"))]
    arguments = ("-c", "core.quotePath=false", "check-ignore", "--", ".")
    lines = set(_ask(tree, environ, arguments, inside, separator="\n"))
    # A repository that ignores the whole workspace says nothing about which files matter in it.
    return set() if "." in lines else {path for path in inside if f"./{path}" in lines}


def committed_among(tree: Tree, files: Sequence[TreeEntry], environ: Mapping[str, str]) -> set[str]:
    """Compares the bytes, since `git status` misses what a filter or skip-worktree hides."""
    arguments = ("--literal-pathspecs", "ls-tree", "-z", "HEAD", "--")
    lines = _ask(tree, environ, arguments, [file.path for file in files], separator="\0")
    entries = (line.split("\t", 1) for line in lines if line)
    blobs = {path: facts.split()[-1] for facts, path in entries}
    return {file.path for file in files if _is_blob(tree, file, blobs.get(file.path))}


def _ask(
    tree: Tree,
    environ: Mapping[str, str],
    arguments: Sequence[str],
    paths: Sequence[str],
    separator: str,
) -> Iterator[str]:
    root = Path(tree.root)
    if not paths or not repository_of(root, environ):
        return
    for start in range(0, len(paths), _PATHS_PER_CALL):
        tree.check_stop()
        batch = [f"./{path}" for path in paths[start : start + _PATHS_PER_CALL]]
        with suppress(GitError):
            yield from os.fsdecode(git(root, environ, *arguments, *batch)).split(separator)


def _is_blob(tree: Tree, file: TreeEntry, blob: str | None) -> bool:
    if blob is None or not (file.is_file or file.target):
        return False
    algorithm = "sha1" if len(blob) == _SHA1_DIGITS else "sha256"
    digest = hashlib.new(algorithm, b"blob %d\0" % file.status.st_size, usedforsecurity=False)
    for chunk in [os.fsencode(file.target)] if file.target else tree.read(file.path):
        digest.update(chunk)
    return digest.hexdigest() == blob
