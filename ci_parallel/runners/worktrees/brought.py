"""The ignored files that `copy` and `link` bring into a worktree."""

import os
from collections.abc import Container, Iterator, Sequence
from pathlib import Path

from ci_parallel.core.path_patterns import PathPatterns


def paths_matching(source: Path, globs: Sequence[str], reserved: Container[Path]) -> list[str]:
    """Blocks. A directory stands for all within it, unless some of that may be excluded."""
    patterns = PathPatterns(globs)
    found: dict[str, None] = {}
    pending = sorted({glob.base for glob in patterns.globs}, reverse=True)
    while pending:
        name = pending.pop()
        path = source / name
        if patterns.excludes(name) or path in reserved or not os.path.lexists(path):
            continue
        is_directory = _is_directory(path)
        if (
            name
            and patterns.covers(name)
            and not (is_directory and patterns.may_exclude_within(name))
        ):
            found[name] = None
        elif is_directory and any(glob.may_match_within(name) for glob in patterns.globs):
            entries = sorted(set(os.listdir(path)) - {".git"}, reverse=True)
            pending += (os.path.join(name, entry) for entry in entries)
    return list(found)


def absent(name: str, source: Path, target: Path) -> Iterator[str]:
    """What the worktree lacks at or under `name`. It has all the files that git does not ignore."""
    if not os.path.lexists(target / name):
        yield name
    elif _is_directory(source / name) and _is_directory(target / name):
        for entry in sorted((source / name).iterdir()):
            # Git does not ignore an empty directory, so what a job puts there is a change.
            if entry.name != ".git" and not (entry.is_dir() and not any(entry.iterdir())):
                yield from absent(f"{name}/{entry.name}", source, target)


def _is_directory(path: Path) -> bool:
    return path.is_dir() and not path.is_symlink()
