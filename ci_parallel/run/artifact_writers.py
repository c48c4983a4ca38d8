"""Which step wrote each artifact, so that another item cannot replace it unnoticed."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.path_patterns import shown
from ci_parallel.system.file_sets.tree import Found

# A file's times come from a clock that lags by up to this much.
_CLOCK_LAG_SECONDS = 0.01


class StartedStep(Struct, frozen=True):
    key: str
    root: Path
    in_worktree: bool
    at: float
    # The globs that are plain paths, each with its file's stamp at the start, if it had a file.
    stamps: dict[str, tuple[int, ...] | None]

    @classmethod
    def now(cls, key: str, root: Path, globs: list[str], *, in_worktree: bool) -> "StartedStep":
        stamps: dict[str, tuple[int, ...] | None] = dict.fromkeys(map(shown, globs))
        for path in stamps:
            with suppress(OSError, ValueError):
                stamps[path] = Found(path, os.stat(root / path)).stamp
        return cls(key, root, in_worktree, time.time(), stamps)

    def may_have_written(self, file: Found) -> bool:
        if self.in_worktree:
            return True
        if file.path in self.stamps:
            return file.stamp != self.stamps[file.path]
        return file.status.st_ctime >= self.at - _CLOCK_LAG_SECONDS


class _Written(Struct, frozen=True):
    key: str
    file: Found
    sha256: bytes


class Writers:
    """Its methods block. `content` is the file's, and is read only if that is needed."""

    def __init__(self) -> None:
        self._latest: dict[str, _Written] = {}

    def add(self, step: StartedStep, file: Found, content: Iterable[bytes]) -> None:
        if step.may_have_written(file):
            digest = _digest_of_start(content, file.status.st_size)
            self._latest[file.path] = _Written(step.key, file, digest)

    def clash(
        self,
        step: StartedStep,
        file: Found,
        content: Iterable[bytes],
        is_beside: Callable[[str], bool],
    ) -> str | None:
        """Why the step may not keep the file. One that has only grown loses nothing."""
        other = self._latest.get(file.path)
        if other is None or (other.file.stamp == file.stamp and file.path not in step.stamps):
            return None
        if not is_beside(other.key):
            return None
        if other.file.stamp == file.stamp and step.may_have_written(file):
            return f"{other.key} was writing {file.path} at the same time"
        length = file.status.st_size if step.in_worktree else other.file.status.st_size
        if _digest_of_start(content, length) != other.sha256:
            return f"{other.key} has already kept other content as {file.path}"
        return None


def _digest_of_start(content: Iterable[bytes], length: int) -> bytes:
    digest = hashlib.sha256()
    for chunk in content:
        digest.update(chunk[: max(length, 0)])
        length -= len(chunk)
    return digest.digest()
