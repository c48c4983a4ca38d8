"""Writing files so that nobody ever sees half of one."""

import os
import select
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

DRAFT_PREFIX = ".ci-parallel-"


@contextmanager
def replacing(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` once it has been written without error."""
    draft = path.with_name(f"{DRAFT_PREFIX}{os.urandom(4).hex()}.tmp")
    try:
        with draft.open("xb") as file:
            with suppress(FileNotFoundError):
                draft.chmod(path.stat().st_mode & 0o777)
            yield file
        draft.replace(path)
    finally:
        draft.unlink(missing_ok=True)


def write_all(descriptor: int, data: bytes) -> None:
    """Also for an inherited stream that its other users have made non-blocking."""
    while data:
        try:
            data = data[os.write(descriptor, data) :]
        except BlockingIOError:
            select.select([], [descriptor], [])


def reason(error: Exception) -> str:
    """Why it went wrong, in words that fit after a colon."""
    if not isinstance(error, OSError):
        return str(error)
    text = error.strerror or str(error)
    return text[:1].lower() + text[1:]
