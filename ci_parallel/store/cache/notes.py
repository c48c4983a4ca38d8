"""What a job's last real run left in one workspace, apart from its outputs."""

from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from ci_parallel.system.files import atomic_write


class Notes(Struct, frozen=True):
    # The files among its inputs that the job wrote itself, each with a digest of path and content.
    by_products: frozenset[str] = frozenset()
    # It left some outputs as they were, so its tool may remember what it has built.
    is_incremental: bool = False


def read_notes(path: Path) -> Notes:
    with suppress(OSError, ValueError, msgspec.DecodeError):
        return msgspec.json.decode(path.read_bytes(), type=Notes)
    return Notes()


def write_notes(path: Path, notes: Notes) -> None:
    """Raises OSError."""
    with atomic_write(path) as file:
        file.write(msgspec.json.encode(notes))
