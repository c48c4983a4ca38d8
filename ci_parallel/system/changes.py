"""Tells whether anything in a directory has changed between two moments."""

import os
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ci_parallel.system.git import GitError, git, repository_of


class Snapshot(NamedTuple):
    commit: bytes
    # The time of last change of each file. In a repository, only of those that are not committed.
    files: dict[str, int | None]

    def differs_from(self, other: "Snapshot", is_ignored: Callable[[str], bool]) -> bool:
        changed = {path for path, _ in self.files.items() ^ other.files.items()}
        return self.commit != other.commit or not all(map(is_ignored, changed))


def take_snapshot(directory: Path, environ: Mapping[str, str]) -> Snapshot:
    """Blocks. In a repository it covers all of it, except for the files that git ignores."""
    if root := repository_of(directory, environ):
        with suppress(GitError):
            commit = git(root, environ, "rev-parse", "HEAD")
            status = git(root, environ, "status", "--porcelain", "-z", "-uall", "--no-renames")
            names = [os.fsdecode(entry[3:]) for entry in status.split(b"\0") if entry]
            return Snapshot(commit, dict(_times_of(str(root / name) for name in names)))
    paths = (
        os.path.join(parent, name) for parent, _, names in os.walk(directory) for name in names
    )
    return Snapshot(b"", dict(_times_of(paths)))


def _times_of(paths: Iterator[str]) -> Iterator[tuple[str, int | None]]:
    own_output = set()
    for descriptor in (1, 2):
        with suppress(OSError):
            status = os.fstat(descriptor)
            own_output.add((status.st_dev, status.st_ino))
    for path in paths:
        try:
            status = os.lstat(path)
        except OSError:
            yield path, None
        else:
            if (status.st_dev, status.st_ino) not in own_output:
                yield path, status.st_ctime_ns
