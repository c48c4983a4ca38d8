"""Reading text files as people save them, and writing files atomically."""

import fcntl
import hashlib
import json
import os
import select
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from ci_parallel.core.bounds import MAX_TEXT_BYTES, MIB

_BUFFER_BYTES = 128 * 1024
DRAFT_PREFIX = ".ci-parallel-"
_LONGEST_CLOSE_SECONDS = 1.0


def read_text_file(path: Path, most: int = MAX_TEXT_BYTES) -> str:
    """Raises OSError, or ValueError for a file that is too large or is not text."""
    return decode_file(read_bounded(path, most))


def read_bounded(path: Path, most: int) -> bytes:
    with path.open("rb") as file:
        return read_at_most(file, most)


def read_at_most(file: BinaryIO, most: int) -> bytes:
    data = file.read(most + 1)
    if len(data) > most:
        raise ValueError(f"it is larger than the limit of {most // MIB} MiB")
    return data


def decode_file(data: bytes) -> str:
    """Decodes UTF-8, UTF-16 or UTF-32, with or without a BOM.

    Raises ValueError for an 8-bit encoding, since only a guess could tell which one it is.
    """
    encoding = json.detect_encoding(data)
    try:
        return data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        if b"\0" in data:
            raise ValueError(
                f"it has NUL bytes and line {line} cannot be decoded, so it is not a text file, or "
                "mixes UTF-16 with another encoding; save all of it as UTF-8"
            ) from None
        raise ValueError(
            f"line {line} is not {encoding.removesuffix('-sig').upper()} (it has the byte "
            f"0x{error.object[error.start]:02X}, as in Windows-1252 or Latin-1); "
            "save the file as UTF-8"
        ) from None


@contextmanager
def new_file(path: Path | str) -> Iterator[BinaryIO]:
    """Creates a file that, if it is executable, can be run once the block ends. Raises OSError.

    Linux refuses to run a file that is open for writing, and a process that another thread is
    starting holds copies of all our descriptors for a moment. A lock lasts as long as any copy, so
    waiting for the lock waits for the last copy to close.
    """
    with open(path, "xb", buffering=_BUFFER_BYTES) as file:
        yield file
        if not os.fstat(file.fileno()).st_mode & 0o111:
            return
        with suppress(OSError):  # a file system without locks
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
    with suppress(OSError):
        _wait_until_unlocked(path)


def _wait_until_unlocked(path: Path | str) -> None:
    """Gives up after a while, since a fork by a caller of our API may keep its copy for ever."""
    deadline = time.monotonic() + _LONGEST_CLOSE_SECONDS
    with open(path, "rb", buffering=0) as file:
        while time.monotonic() < deadline:
            try:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
            except BlockingIOError:
                time.sleep(0.001)
            else:
                fcntl.flock(file, fcntl.LOCK_UN)
                return


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Yields a file that takes the place of `path` once it has been written without error."""
    draft = path.with_name(f"{DRAFT_PREFIX}{os.urandom(4).hex()}.tmp")
    try:
        with new_file(draft) as file:
            with suppress(FileNotFoundError):
                draft.chmod(path.stat().st_mode & 0o777)
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_all(descriptor: int, data: bytes) -> None:
    """Writes all of the data, even to a stream that another process has made non-blocking."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def reason(error: Exception) -> str:
    """Describes the error in words that fit after a colon."""
    if not isinstance(error, OSError):
        return str(error)
    text = error.strerror or str(error)
    return text[:1].lower() + text[1:]


def sha256_of(path: Path) -> str | None:
    """Returns the file's hex digest, or None if it cannot be read."""
    with suppress(OSError, ValueError), path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()
    return None


def hide_from_git(directory: Path) -> None:
    (directory / ".gitignore").write_text("# Made by ci-parallel.\n*\n")
