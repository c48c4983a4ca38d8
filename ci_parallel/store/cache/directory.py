"""The cache's directory. Runs may share it: an entry appears whole, by a rename, or not at all.

Within `v1/`, `entries/` has a file for each key, whose time is that of its last use. `latest/` has
the key that each job used last, `notes/` what jobs have left in their workspaces, `drafts/` the
entries that are being written, and `locks/` empty files.
"""

import fcntl
import os
import time
from contextlib import suppress
from pathlib import Path

from ci_parallel.store.cache.entry import DamagedError, Description, read_entry
from ci_parallel.store.cache.notes import Notes, read_notes, write_notes
from ci_parallel.store.directory import CACHE_FORMAT
from ci_parallel.system.files import hide_from_git

# A draft that nobody has written to for this long is left from a run that was killed.
_ABANDONED_SECONDS = 3600


class CacheDirectory:
    """Nothing is made before something is to be stored or locked. Its methods raise OSError."""

    def __init__(self, path: Path, most_bytes: int) -> None:
        self.path = path
        self.most_bytes = most_bytes
        self._own = path / CACHE_FORMAT

    def entry(self, key: str) -> Path:
        return self._own / "entries" / f"{key}.zip"

    def mark_used(self, key: str, job: str) -> None:
        with suppress(OSError):  # a read-only cache still gives hits
            os.utime(self.entry(key))
            if self._latest_key(job) != key:
                self._set_latest(job, key)

    def latest(self, job: str) -> Description | None:
        """Of the entry that the job last stored or restored."""
        if key := self._latest_key(job):
            with suppress(OSError, DamagedError), read_entry(self.entry(key)) as entry:
                return entry.description
        return None

    def new_draft(self) -> Path:
        return self._made("drafts") / os.urandom(8).hex()

    def commit(self, draft: Path, key: str, job: str) -> None:
        self._made("entries")
        draft.replace(self.entry(key))
        self._set_latest(job, key)

    def _latest_key(self, job: str) -> str | None:
        with suppress(OSError, ValueError):
            return Path((self._own / "latest" / job).read_text()).name
        return None

    def _set_latest(self, job: str, key: str) -> None:
        draft = self.new_draft()
        draft.write_text(key)
        draft.replace(self._made("latest") / job)

    def notes(self, name: str) -> Notes:
        return read_notes(self._own / "notes" / name)

    def keep_notes(self, name: str, notes: Notes) -> None:
        write_notes(self._made("notes") / name, notes)

    def try_lock(self, name: str) -> int:
        """Held until the descriptor is closed. Raises BlockingIOError if another run has it."""
        flags = os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW
        descriptor = os.open(self._made("locks") / name, flags, 0o666)
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except OSError:
            os.close(descriptor)
            raise
        return descriptor

    def prune(self) -> None:
        """Removes the least recently used entries, until the rest fit."""
        for path, status in self._files_in("drafts"):
            if time.time() - status.st_mtime > _ABANDONED_SECONDS:
                path.unlink(missing_ok=True)
        room = self.most_bytes
        for path, status in sorted(self._files_in("entries"), key=lambda one: -one[1].st_mtime_ns):
            room -= status.st_size
            if room < 0:
                path.unlink(missing_ok=True)

    def _files_in(self, name: str) -> list[tuple[Path, os.stat_result]]:
        """None behind a link, since what is found may be removed."""
        directory, files = self._own / name, []
        is_ours = directory.is_dir() and not (directory.is_symlink() or self._own.is_symlink())
        for path in directory.iterdir() if is_ours else ():
            with suppress(FileNotFoundError):  # another run has removed it
                files.append((path, path.lstat()))
        return files

    def _made(self, name: str) -> Path:
        directory = self._own / name
        if not directory.is_dir():
            directory.mkdir(parents=True, exist_ok=True)
            hide_from_git(self._own)
        return directory
