"""Packs files into a zip, and unpacks a zip that cannot be trusted."""

import os
import stat
import struct
import tempfile
import zipfile
import zlib
from collections.abc import Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from typing import IO

from ci_parallel.core.bounds import MIB
from ci_parallel.system.files import DRAFT_PREFIX, new_file, reason
from ci_parallel.system.tasks import CheckStop, in_stoppable_thread

# A zip's own times are local, and rounded to two seconds. This standard extra field has a file's
# modification, access and creation times in UTC, in ticks of 100 ns since 1601.
_TIMES_HEADER = struct.pack("<HHIHH", 0x000A, 32, 0, 1, 24)
_TIMES = struct.Struct("<3Q")
_TICKS_BEFORE_1970 = 116_444_736_000_000_000
_END_RECORD = struct.Struct("<4s6xH10x")
# Python removes a tree by recursion, so it could not clean up a much deeper one.
_MOST_DEPTH = 200
# zipfile would expand the other methods in memory without a limit.
_METHODS = (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED)
# zipfile raises RuntimeError for an encrypted member, or a feature that it lacks.
_DAMAGE = (zipfile.BadZipFile, zlib.error, EOFError, ValueError, OverflowError, RuntimeError)


class ArchiveError(Exception):
    """The message is worded to follow a colon."""


async def pack(
    archive: IO[bytes],
    directory: Path,
    files: Iterable[Path],
    extra: Mapping[str, bytes] | None = None,
) -> None:
    """Zips the files, which are under `directory`, and the `extra` members. Raises ArchiveError."""

    def work(check_stop: CheckStop) -> None:
        with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=1) as bundle:
            for name, content in (extra or {}).items():
                bundle.writestr(name, content)
            for path in files:
                name = str(path.relative_to(directory))
                try:
                    _add(bundle, path, name, check_stop)
                except (OSError, UnicodeError) as error:
                    raise ArchiveError(f"cannot pack {name!r}: {reason(error)}") from None

    try:
        await in_stoppable_thread(work)
    except OSError as error:
        raise ArchiveError(f"cannot write the archive: {reason(error)}") from None


def _add(bundle: zipfile.ZipFile, path: Path, name: str, check_stop: CheckStop) -> None:
    with path.open("rb") as source, bundle.open(name, "w", force_zip64=True) as entry:
        status = os.fstat(source.fileno())
        _copy(source, entry, check_stop)
    member = bundle.getinfo(name)
    member.external_attr = (stat.S_IFREG | status.st_mode & 0o777) << 16
    ticks = status.st_mtime_ns // 100 + _TICKS_BEFORE_1970
    member.extra = _TIMES_HEADER + _TIMES.pack(ticks, ticks, ticks)


async def unpack(
    archive: IO[bytes], target: Path, most_bytes: int, *, keep_times: bool = False
) -> None:
    """Adds the archive's files to `target`, in place of any that have their names.

    Raises ArchiveError. No file is put in its place until all have been checked and read, so a bad
    archive or a cancellation leaves nothing behind.
    """

    def work(check_stop: CheckStop) -> None:
        with zipfile.ZipFile(archive) as bundle:
            _check_count(archive, len(bundle.infolist()))
            members = _checked_files(bundle, most_bytes)
            _check_room(target, members)
            with _staging_directory(target) as staging:
                for member in members:
                    path = staging / member.filename
                    _extract(bundle, member, path, check_stop)
                    if keep_times:
                        _restore_time(member, path)
                _move_into(target, staging)

    try:
        await in_stoppable_thread(work)
    except _DAMAGE:
        raise ArchiveError("the archive is damaged or incomplete") from None
    except OSError as error:
        raise ArchiveError(f"cannot unpack the archive: {reason(error)}") from None


def _check_count(archive: IO[bytes], count: int) -> None:
    """zipfile overlooks the members that follow a damaged length in the table of contents."""
    archive.seek(-_END_RECORD.size, os.SEEK_END)
    signature, declared = _END_RECORD.unpack(archive.read(_END_RECORD.size))
    # An archive with a comment ends otherwise, and one in zip64 has the count elsewhere.
    if signature == b"PK\5\6" and declared not in (count, 0xFFFF):
        raise zipfile.BadZipFile


def _checked_files(bundle: zipfile.ZipFile, most_bytes: int) -> list[zipfile.ZipInfo]:
    members = bundle.infolist()
    for member in members:
        path = PurePosixPath(member.filename)
        if path.is_absolute() or ".." in path.parts or not path.parts:
            raise _refusal(member, "is outside its directory")
        if len(path.parts) > _MOST_DEPTH:
            raise _refusal(member, "is nested too deeply")
        if stat.S_IFMT(member.external_attr >> 16) not in (0, stat.S_IFREG, stat.S_IFDIR):
            raise _refusal(member, "is a link or a special file")
        if member.compress_type not in _METHODS:
            raise _refusal(member, "is compressed with another method than deflate")
    # The declared sizes can be trusted, because zipfile reads no further than they say.
    if sum(member.file_size for member in members) > most_bytes:
        raise ArchiveError(f"the archive holds more than the limit of {most_bytes:,} bytes")
    return [member for member in members if not member.is_dir()]


def _refusal(member: zipfile.ZipInfo, fault: str) -> ArchiveError:
    return ArchiveError(f"the archive has {member.filename[:200]!r}, which {fault}")


def _check_room(target: Path, members: list[zipfile.ZipInfo]) -> None:
    """Makes sure that no path leads through a link, and that moving the files cannot collide."""
    for member in members:
        *parents, name = PurePosixPath(member.filename).parts
        path = target
        with suppress(FileNotFoundError):
            for parent in parents:
                path /= parent
                if not stat.S_ISDIR(path.lstat().st_mode):
                    raise ArchiveError(f"a link or a file is in the way at {str(path)!r}")
            if stat.S_ISDIR((path / name).lstat().st_mode):
                raise ArchiveError(f"a directory is in the way at {str(path / name)!r}")


@contextmanager
def _staging_directory(target: Path) -> Iterator[Path]:
    """Yields a temporary directory within `target`, so that both are on one file system."""
    missing = [path for path in (target, *target.parents) if not path.exists()]
    try:
        target.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(prefix=DRAFT_PREFIX, dir=target) as staging:
            yield Path(staging)
    except BaseException:
        for path in missing:
            with suppress(OSError):
                path.rmdir()
        raise


def _extract(
    bundle: zipfile.ZipFile, member: zipfile.ZipInfo, path: Path, check_stop: CheckStop
) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with bundle.open(member) as entry, new_file(path) as file:
        _copy(entry, file, check_stop)
        if member.external_attr >> 16 & stat.S_IXUSR:
            mode = path.stat().st_mode
            path.chmod(mode | (mode & 0o444) >> 2)


def _restore_time(member: zipfile.ZipInfo, path: Path) -> None:
    times = member.extra.partition(_TIMES_HEADER)[2]
    if len(times) >= _TIMES.size:
        modified = (_TIMES.unpack_from(times)[0] - _TICKS_BEFORE_1970) * 100
        os.utime(path, ns=(modified, modified))


def _move_into(target: Path, source: Path) -> None:
    for path in list(source.iterdir()):
        destination = target / path.name
        if path.is_dir() and destination.is_dir():
            _move_into(destination, path)
        else:
            path.replace(destination)


def _copy(source: IO[bytes], destination: IO[bytes], check_stop: CheckStop) -> None:
    check_stop()
    while chunk := source.read(MIB):
        destination.write(chunk)
        check_stop()
