"""Makes a set of files exactly what it was. No link is ever followed, so nothing else changes."""

import errno
import os
import posixpath
import stat
from collections import deque
from collections.abc import Callable, Iterable, Sequence, Set
from contextlib import suppress
from typing import Literal, NamedTuple

from ci_parallel.core.path_patterns import PathPatterns, parents_of
from ci_parallel.system.file_sets.inputs import Digests
from ci_parallel.system.file_sets.tree import Found, Tree
from ci_parallel.system.files import new_file


class Output(NamedTuple):
    path: str
    kind: Literal["file", "directory", "link"]
    mode: int = 0
    # A file's SHA-256, or a link's target.
    content: str = ""


def _remove(tree: Tree, found: Sequence[Found], *, keeping: Iterable[str] = ()) -> None:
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


def check_paths(tree: Tree, outputs: Sequence[Output], patterns: PathPatterns) -> None:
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
    found: Sequence[Found],
    outputs: Sequence[Output],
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
    outputs: Sequence[Output],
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


def as_output(file: Found, digest: Callable[[], str]) -> Output:
    if file.is_file:
        return Output(file.path, "file", file.mode, digest())
    return Output(file.path, "link" if file.target else "directory", file.mode, file.target or "")


def is_right(tree: Tree, found: Found, wanted: Output | None, digests: Digests) -> bool:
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
