"""The cache's work on the workspace: hashing inputs, restoring outputs, and asking git about files.

Restoring never follows a symlink, so it changes nothing but the outputs. Functions that read the
disk block, and raise OSError.
"""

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

# Within this long of a write, another write may leave the file's timestamps as they are.
_COARSEST_CLOCK_NS = 2_000_000_000

_PATHS_PER_CALL = 400
_SHA1_DIGITS = 40


class Digests:
    """Hashes files. A run's jobs share it, so that a lock file that all name is read once."""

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
    """What a job's inputs hold at one moment, and enough to tell if they are touched later."""

    # By path, what any copy of the workspace would share: the mode, digest and link target.
    # A directory is included only if it is empty or a symlink.
    contents: dict[str, str]
    stamps: dict[str, tuple[int, ...]]
    # The paths that the patterns match, and that are not directories.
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
    """Records what the patterns cover, and the files in `also`, which need not exist."""
    entries = tree.find(patterns, follows_links=True)
    files = [file.path for file in entries if not file.is_directory]
    further = (tree.look_at(path, follows_links=True) for path in set(also).difference(files))
    entries += filter(None, further)
    contents, stamps = {}, {}
    for entry in entries:
        absolute = tree.absolute(entry.path)
        facts = [] if entry.target is None else [f"link to {entry.target}"]
        try:
            if entry.is_file:
                facts.append(f"{entry.mode:o} {digests.of(tree, entry)}")
            elif not (entry.is_directory and os.listdir(absolute)):
                facts.append("directory" if entry.is_directory else "other")
            # A directory's timestamps reveal a file that came and went. They are of no use where
            # the directory may hold excluded files, which change them too.
            if not (entry.is_directory and patterns.may_exclude_within(entry.path)):
                link_time = () if entry.target is None else (os.lstat(absolute).st_ctime_ns,)
                stamps[entry.path] = (*entry.stamp, *link_time)
        except FileNotFoundError:
            continue
        if facts:
            contents[entry.path] = " ".join(facts)
    last_change = max((entry.status.st_ctime_ns for entry in entries), default=0)
    return InputSnapshot(contents, stamps, files, last_change)


class OutputFile(NamedTuple):
    """One of a job's outputs, as a cache entry records it."""

    path: str
    kind: Literal["file", "directory", "link"]
    mode: int = 0
    # A file's SHA-256, or a link's target.
    content: str = ""


def check_paths(tree: Tree, outputs: Sequence[OutputFile], patterns: PathPatterns) -> None:
    """Raises ValueError unless the stored paths fit `outputs`. Anybody may have edited them."""
    kinds = {output.path: output.kind for output in outputs}
    if len(kinds) < len(outputs) or (kinds and patterns.unmatched(list(kinds))):
        raise ValueError("an output is there twice, or is missing")
    for output in outputs:
        is_plain = output.path == posixpath.normpath(output.path) and not output.path.startswith(
            "/"
        )
        if (
            not is_plain
            or {".", ".."} & set(output.path.split("/"))
            or not patterns.covers(output.path)
            or tree.is_reserved(output.path)
            or any(
                kinds.get(parent, "directory") != "directory" for parent in parents_of(output.path)
            )
        ):
            raise ValueError(f"{output.path} is outside `outputs`")


def restore(
    tree: Tree,
    existing: Sequence[TreeEntry],
    outputs: Sequence[OutputFile],
    content_of: Callable[[int], Iterable[bytes]],
    digests: Digests,
) -> None:
    """Turns the existing files into exactly the `outputs`, leaving alone those that already match.

    Raises ValueError for a symlink that leads out of the workspace. After any failure, the files
    that it wrote are removed, since a tool such as make would take them for up to date.
    """
    wanted = {output.path: output for output in outputs}
    unchanged = {
        entry.path for entry in existing if is_right(tree, entry, wanted.get(entry.path), digests)
    }
    if any(not file.is_directory and file.path not in unchanged for file in existing):
        # Read the stored files first, so that a damaged one is noticed before anything is removed.
        for number, output in enumerate(outputs):
            if output.kind == "file" and output.path not in unchanged:
                deque(content_of(number), maxlen=0)
    _remove(tree, existing, keeping=unchanged)
    created: list[str] = []
    try:
        _write(tree, outputs, unchanged, content_of, created.append)
    except BaseException:
        for path in created:
            with suppress(OSError):
                os.unlink(tree.absolute(path))
        raise


def _remove(tree: Tree, existing: Sequence[TreeEntry], *, keeping: Iterable[str] = ()) -> None:
    """Removes the entries, except those in `keeping` and any directory that is not left empty."""
    kept = set(keeping)
    for entry in existing:
        if entry.is_directory and entry.mode & stat.S_IRWXU != stat.S_IRWXU:
            os.chmod(tree.absolute(entry.path), entry.mode | stat.S_IRWXU)
    for entry in reversed(existing):
        tree.check_stop()
        try:
            if entry.path not in kept:
                (os.rmdir if entry.is_directory else os.unlink)(tree.absolute(entry.path))
        except OSError as error:
            # EBUSY means that the directory is a mount point.
            if error.errno not in (errno.ENOENT, errno.ENOTEMPTY, errno.EBUSY):
                raise


def _write(
    tree: Tree,
    outputs: Sequence[OutputFile],
    unchanged: Set[str],
    content_of: Callable[[int], Iterable[bytes]],
    on_created: Callable[[str], None],
) -> None:
    directories: set[str] = set()
    for number, output in enumerate(outputs):
        if output.path in unchanged:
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


def is_right(tree: Tree, entry: TreeEntry, wanted: OutputFile | None, digests: Digests) -> bool:
    """Whether the entry on disk already matches the stored output."""
    if wanted is None:
        return False
    if wanted.kind == "file":
        is_alike = entry.is_file and entry.mode == wanted.mode and entry.mode & stat.S_IRUSR
        return bool(is_alike) and digests.of(tree, entry) == wanted.content
    return entry.is_directory if wanted.kind == "directory" else entry.target == wanted.content


def _make_directory(path: str) -> None:
    with suppress(FileExistsError):
        os.mkdir(path)
    if not stat.S_ISDIR(os.lstat(path).st_mode):
        raise NotADirectoryError(errno.ENOTDIR, f"{path} is not a directory")


def _set_mode(directory: str, mode: int) -> None:
    if os.lstat(directory).st_mode & 0o777 != mode:
        os.chmod(directory, mode)


def ignored_among(tree: Tree, paths: Sequence[str], environ: Mapping[str, str]) -> set[str]:
    """Returns the paths that git ignores, or none if git cannot tell."""
    inside = [path for path in paths if not path.startswith(("/", "../"))]
    arguments = ("-c", "core.quotePath=false", "check-ignore", "--", ".")
    lines = set(_ask_git(tree, environ, arguments, inside, separator="\n"))
    # A repository that ignores the whole workspace says nothing about which files matter in it.
    return set() if "." in lines else {path for path in inside if f"./{path}" in lines}


def committed_among(tree: Tree, files: Sequence[TreeEntry], environ: Mapping[str, str]) -> set[str]:
    """Returns the paths of the files that are the same in HEAD, or none if git cannot tell.

    It compares the bytes, since `git status` misses what a filter or skip-worktree hides.
    """
    arguments = ("--literal-pathspecs", "ls-tree", "-z", "HEAD", "--")
    lines = _ask_git(tree, environ, arguments, [file.path for file in files], separator="\0")
    entries = (line.split("\t", 1) for line in lines if line)
    blobs = {path: facts.split()[-1] for facts, path in entries}
    return {file.path for file in files if _is_blob(tree, file, blobs.get(file.path))}


def _ask_git(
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
