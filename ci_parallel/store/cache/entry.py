"""One entry of the cache: a ZIP file, whose checksums show any damage as it is read.

`entry.json` describes it. `stdout`, `stderr` and `log` are the job's, and each output file is
stored under its position in the list of outputs, so that no path is taken from the archive.
"""

import hashlib
import json
import struct
import zipfile
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple

from ci_parallel.core.results import Export
from ci_parallel.store.cache.key import KeyParts, digest_of
from ci_parallel.system.file_sets.outputs import Output

_DESCRIPTION = "entry.json"
# What reading a damaged file can raise, beside OSError.
_DAMAGE = (
    zipfile.BadZipFile,
    struct.error,
    EOFError,
    RuntimeError,
    LookupError,
    TypeError,
    AttributeError,
    ValueError,
    OverflowError,
)


class DamagedError(Exception):
    pass


class Description(NamedTuple):
    parts: KeyParts
    files: Sequence[Output]
    duration_ms: int
    outputs: Mapping[str, str]
    export: Export | None
    # The workspace, if the job handed on its path. The entry is then of no use elsewhere.
    root: str | None

    @property
    def key_for_later_jobs(self) -> str:
        return key_for_later_jobs(self.parts, self.files)

    def as_json(self) -> bytes:
        return json.dumps(self._asdict()).encode()


def key_for_later_jobs(parts: KeyParts, files: Sequence[Output]) -> str:
    """With the outputs, since a job that is run again may not make the same ones."""
    return digest_of([parts.key, files])


class EntryWriter:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive

    def add(self, name: str, chunks: Iterable[bytes]) -> str:
        """Returns the SHA-256."""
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
    """Not compressed, since actions/cache does that. Raises OSError."""
    with zipfile.ZipFile(path, "x") as archive:
        yield EntryWriter(archive)


class Entry:
    def __init__(self, archive: zipfile.ZipFile) -> None:
        if any(one.compress_type != zipfile.ZIP_STORED for one in archive.infolist()):
            raise ValueError("it is compressed")
        self._archive = archive
        given = json.loads(archive.read(_DESCRIPTION))
        export = given["export"]
        self.description = Description(
            parts=KeyParts(*map(_texts, given["parts"])),
            files=[Output(*one) for one in given["files"]],
            duration_ms=int(given["duration_ms"]),
            outputs=_texts(given["outputs"]),
            export=export and Export(_texts(export[0]), tuple(map(str, export[1])), str(export[2])),
            root=given["root"],
        )

    def open(self, name: str) -> IO[bytes]:
        return self._archive.open(name)


def _texts(mapping: Mapping[str, object]) -> dict[str, str]:
    return {name: str(value) for name, value in mapping.items()}


@contextmanager
def read_entry(path: Path) -> Iterator[Entry]:
    """Raises OSError or DamagedError, also for what is read within the block."""
    try:
        with zipfile.ZipFile(path) as archive:
            yield Entry(archive)
    except _DAMAGE as error:
        raise DamagedError from error
