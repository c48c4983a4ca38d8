"""The task cache on disk: keys, entries, and the directory that holds them.

An entry is a ZIP file, whose checksums show any damage as it is read. `entry.json` describes it.
`stdout`, `stderr` and `log` are the job's, and each output file is stored under its position in the
list of outputs, so that no path is taken from the archive.

Within `v1/`, `entries/` has a file for each key, whose time is that of its last use. `latest/` has
the key that each job used last, `notes/` what jobs have left in their workspaces, `drafts/` the
entries that are being written, and `locks/` empty files.
"""

import fcntl
import hashlib
import json
import os
import shutil
import stat
import struct
import time
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, NamedTuple

import msgspec
from msgspec import Struct

from ci_parallel.core.attempts import Export
from ci_parallel.core.values import Json, listing
from ci_parallel.features.cache.files import OutputFile
from ci_parallel.store.directory import CACHE_FORMAT
from ci_parallel.system.files import atomic_write, hide_from_git

_DESCRIPTION = "entry.json"
# What reading a damaged file can raise, beside OSError.
_DAMAGE = (
    zipfile.BadZipFile,
    msgspec.ValidationError,
    struct.error,
    EOFError,
    RuntimeError,
    LookupError,
    TypeError,
    AttributeError,
    ValueError,
    OverflowError,
)

# A draft that nobody has written to for this long is left from a run that was killed.
_ABANDONED_SECONDS = 3600
# A time in 2001, before any entry was made.
_LONG_AGO = 1_000_000_000


def digest_of(value: Json) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()


class KeyParts(NamedTuple):
    """All that decides what a cached job does, kept in parts so that a miss can say why.

    Each part maps names that the user would recognise to digests.
    """

    files: Mapping[str, str]
    upstream: Mapping[str, str]
    variables: Mapping[str, str]
    settings: Mapping[str, str]

    @property
    def key(self) -> str:
        return digest_of(self)

    def changes_since(self, earlier: "KeyParts", root: str) -> str:
        """`root` is the workspace, which tells a deleted file from one that has left the key."""
        return listing(list(self._changes_since(earlier, root)), most=3)

    def _changes_since(self, earlier: "KeyParts", root: str) -> Iterator[str]:
        forms = ("{}", "{} (which it waits for)", "the variable {}", "{}")
        for form, now, before in zip(forms, self, earlier, strict=True):
            for name in sorted(now.keys() | before.keys()):
                if name not in before:
                    yield f"{form.format(name)} is new"
                elif name not in now:
                    is_gone = now is self.files and not os.path.lexists(os.path.join(root, name))
                    yield f"{form.format(name)} {'is gone' if is_gone else 'no longer counts'}"
                elif now[name] != before[name]:
                    yield f"{form.format(name)} changed"


class DamagedError(Exception):
    """An entry cannot be read as this release writes it."""


class Description(Struct, frozen=True):
    """The content of `entry.json`."""

    parts: KeyParts
    files: Sequence[OutputFile]
    duration_ms: int
    outputs: Mapping[str, str]
    export: Export | None
    # The workspace, if the job handed on its path. The entry is then of no use elsewhere.
    root: str | None

    @property
    def key_for_later_jobs(self) -> str:
        return key_for_later_jobs(self.parts, self.files)

    def as_json(self) -> bytes:
        return json.dumps(msgspec.structs.asdict(self)).encode()


def key_for_later_jobs(parts: KeyParts, files: Sequence[OutputFile]) -> str:
    """Adds the outputs to a job's key, since a job that runs again may not make the same ones."""
    return digest_of([parts.key, files])


class EntryWriter:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def add(self, name: str, chunks: Iterable[bytes]) -> str:
        """Stores a member, and returns its SHA-256."""
        digest = hashlib.sha256()
        with self._archive.open(name, "w", force_zip64=True) as member:
            for chunk in chunks:
                member.write(chunk)
                digest.update(chunk)
        return digest.hexdigest()

    def describe(self, description: Description) -> None:
        self.add(_DESCRIPTION, [description.as_json()])


@contextmanager
def write_entry(path: Path) -> Iterator[EntryWriter]:
    """The entry is not compressed, so that it can be searched for secrets. Raises OSError."""
    with zipfile.ZipFile(path, "x") as archive:
        yield EntryWriter(archive)


class EntryReader:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        if any(member.compress_type != zipfile.ZIP_STORED for member in archive.infolist()):
            raise ValueError("it is compressed")
        self._archive = archive
        # Unlike msgspec, `json` keeps the escapes of file names that are not UTF-8.
        self.description = msgspec.convert(json.loads(archive.read(_DESCRIPTION)), Description)

    def open(self, name: str) -> IO[bytes]:
        return self._archive.open(name)


@contextmanager
def read_entry(path: Path) -> Iterator[EntryReader]:
    """Raises OSError or DamagedError, also for what is read within the block."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield EntryReader(archive)
    except _DAMAGE as error:
        raise DamagedError from error


class Notes(Struct, frozen=True):
    """What a job's last real run left in one workspace, apart from its outputs."""

    # The files among its inputs that the job wrote itself, each with a digest of path and content.
    by_products: frozenset[str] = frozenset()
    # The job left some outputs as they were, so its tool may remember what it has built.
    is_incremental: bool = False


class CacheDirectory:
    """Runs may share the directory, since an entry appears whole, by a rename, or not at all.

    Nothing is created until something is stored or locked. The methods raise OSError.
    """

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
        """Describes the entry that the job last stored or restored."""
        if key := self._latest_key(job):
            with suppress(OSError, DamagedError), read_entry(self.entry(key)) as entry:
                return entry.description
        return None

    def new_draft(self) -> Path:
        return self._subdirectory("drafts") / os.urandom(8).hex()

    def commit(self, draft: Path, key: str, job: str) -> None:
        self._subdirectory("entries")
        draft.replace(self.entry(key))
        self._set_latest(job, key)

    def entries(self) -> dict[str, os.stat_result]:
        files = self._files_in("entries")
        return {path.stem: status for path, status in files if stat.S_ISREG(status.st_mode)}

    def latest_keys(self) -> dict[str, str]:
        """The key that each job used last."""
        jobs = (path.name for path, _ in self._files_in("latest"))
        return {job: key for job in jobs if (key := self._latest_key(job))}

    def adopt(self, file: Path, key: str, age: int) -> None:
        """Moves in an entry from elsewhere, unless there is one with its key.

        Until it is used it is pruned before any of our own, and the higher its `age`, the sooner.
        """
        if not os.path.lexists(self.entry(key)):
            draft = self.new_draft()
            shutil.move(file, draft)
            self._subdirectory("entries")
            draft.replace(self.entry(key))
            os.utime(self.entry(key), (_LONG_AGO - age, _LONG_AGO - age))

    def adopt_latest(self, job: str, key: str) -> None:
        if self._latest_key(job) is None:
            self._set_latest(job, key)

    def _latest_key(self, job: str) -> str | None:
        with suppress(OSError, ValueError):
            return Path((self._own / "latest" / job).read_text()).name
        return None

    def _set_latest(self, job: str, key: str) -> None:
        draft = self.new_draft()
        draft.write_text(key)
        draft.replace(self._subdirectory("latest") / job)

    def notes(self, name: str) -> Notes:
        with suppress(OSError, ValueError, msgspec.DecodeError):
            return msgspec.json.decode((self._own / "notes" / name).read_bytes(), type=Notes)
        return Notes()

    def keep_notes(self, name: str, notes: Notes) -> None:
        with atomic_write(self._subdirectory("notes") / name) as file:
            file.write(msgspec.json.encode(notes))

    def try_lock(self, name: str) -> int:
        """Locks until the returned descriptor is closed. Raises BlockingIOError if it is taken."""
        flags = os.O_RDONLY | os.O_CREAT | os.O_NOFOLLOW
        descriptor = os.open(self._subdirectory("locks") / name, flags, 0o666)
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
        entries = self._files_in("entries")
        for path, status in sorted(entries, key=lambda entry: -entry[1].st_mtime_ns):
            room -= status.st_size
            if room < 0:
                path.unlink(missing_ok=True)

    def _files_in(self, name: str) -> list[tuple[Path, os.stat_result]]:
        """Lists nothing behind a link, since the caller may remove what is listed."""
        directory, files = self._own / name, []
        is_ours = directory.is_dir() and not (directory.is_symlink() or self._own.is_symlink())
        for path in directory.iterdir() if is_ours else ():
            with suppress(FileNotFoundError):  # another run has removed it
                files.append((path, path.lstat()))
        return files

    def _subdirectory(self, name: str) -> Path:
        directory = self._own / name
        if not directory.is_dir():
            directory.mkdir(parents=True, exist_ok=True)
            hide_from_git(self._own)
        return directory
