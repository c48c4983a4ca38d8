"""Runs take turns at changing a repository, and the next one clears the locks of one that died."""

import asyncio
import fcntl
import os
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path

_NOTE = "ci-parallel-locks"
_POLL_SECONDS = 0.05
# A lock that was made later than this after the note belongs to some other command.
_LONGEST_COMMIT_SECONDS = 10


class Turn:
    """It ends with `close`, or with the process. Raises OSError."""

    def __init__(self, git_directory: Path) -> None:
        self._directory = git_directory
        self._descriptor = os.open(git_directory, os.O_RDONLY | os.O_DIRECTORY)

    def take(self) -> bool:
        """Says whether it is ours now."""
        try:
            fcntl.flock(self._descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        except OSError:  # a file system without locks
            pass
        _remove_abandoned_locks(self._directory / _NOTE)
        return True

    async def wait(self) -> None:
        while not self.take():
            await asyncio.sleep(_POLL_SECONDS)

    def close(self) -> None:
        os.close(self._descriptor)


@contextmanager
def noting_locks(git_directory: Path, locks: Sequence[Path]) -> Iterator[None]:
    """Around git commands that take these locks, which git cannot release if it is killed."""
    note = git_directory / _NOTE
    note.write_bytes(b"\0".join(os.fsencode(lock) for lock in locks if not lock.exists()))
    try:
        yield
    finally:
        note.unlink(missing_ok=True)


def _remove_abandoned_locks(note: Path) -> None:
    with suppress(FileNotFoundError):
        latest = note.stat().st_mtime + _LONGEST_COMMIT_SECONDS
        for lock in (Path(os.fsdecode(name)) for name in note.read_bytes().split(b"\0")):
            with suppress(FileNotFoundError):
                if lock.suffix == ".lock" and lock.stat().st_mtime <= latest:
                    lock.unlink()
        note.unlink()
