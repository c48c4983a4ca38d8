"""Which files git ignores, and which it could give back. Where git cannot tell, none is either."""

import hashlib
import os
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path

from ci_parallel.system.file_sets.tree import Found, Tree
from ci_parallel.system.git import GitError, git, repository_of

_PATHS_PER_CALL = 400
_SHA1_DIGITS = 40


def ignored_among(tree: Tree, paths: Sequence[str], environ: Mapping[str, str]) -> set[str]:
    inside = [path for path in paths if not path.startswith(("/", "../"))]
    arguments = ("-c", "core.quotePath=false", "check-ignore", "--", ".")
    lines = set(_ask(tree, environ, arguments, inside, separator="\n"))
    # A repository that ignores the whole workspace says nothing about which files matter in it.
    return set() if "." in lines else {path for path in inside if f"./{path}" in lines}


def committed_among(tree: Tree, files: Sequence[Found], environ: Mapping[str, str]) -> set[str]:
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


def _is_blob(tree: Tree, file: Found, blob: str | None) -> bool:
    if blob is None or not (file.is_file or file.target):
        return False
    algorithm = "sha1" if len(blob) == _SHA1_DIGITS else "sha256"
    digest = hashlib.new(algorithm, b"blob %d\0" % file.status.st_size, usedforsecurity=False)
    for chunk in [os.fsencode(file.target)] if file.target else tree.read(file.path):
        digest.update(chunk)
    return digest.hexdigest() == blob
