"""`saved.jsonl`: what `save_to` has written, so that a later run can tell a person's correction.

It holds only digests, of the paths too, since a name or a file may contain a secret.
"""

import hashlib
import json
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from ci_parallel.store.directory import SAVED
from ci_parallel.system.files import atomic_write

_VERSION = 1
_MOST_KEPT = 100_000


class _Save(NamedTuple):
    path: str
    wrote: str
    # None if there was no file.
    replaced: str | None


class SavedFiles:
    """Paths are relative to the workspace, and contents are given as their SHA-256."""

    def __init__(self, directory: Path, earlier: Iterable[Path]) -> None:
        """`directory` is this run's, and `earlier` are those of the runs that it resumes."""
        self.directory = directory
        self._file = directory / SAVED
        self._saves: dict[_Save, None] = {}
        self._written: set[tuple[str, str]] = set()
        self._replaced: set[tuple[str, str | None]] = set()
        self._paths: set[str] = set()
        for run in (*earlier, directory):
            self._read(run / SAVED)

    def __bool__(self) -> bool:
        return bool(self._saves)

    def has_path(self, path: str) -> bool:
        return _digest(path) in self._paths

    def has_written(self, path: str, content: str | None) -> bool:
        return (_digest(path), content) in self._written

    def has_replaced(self, path: str, content: str) -> bool:
        return (_digest(path), content) in self._replaced

    def add(self, path: str, wrote: str, replaced: str | None) -> None:
        """Raises OSError."""
        save = _Save(_digest(path), wrote, None if replaced == wrote else replaced)
        if save not in self._saves:
            self._remember(save)
            with self._file.open("ab") as file:
                file.write(_line_of(save))

    def write(self) -> None:
        """Starts this run's file with what the earlier runs saved. Raises OSError."""
        if self._saves:
            with atomic_write(self._file) as file:
                file.writelines(map(_line_of, list(self._saves)[-_MOST_KEPT:]))

    def _read(self, file: Path) -> None:
        with suppress(OSError), file.open("rb") as lines:
            for line in lines:
                with suppress(ValueError, TypeError, KeyError):  # a kill may have torn the last
                    if (fields := json.loads(line))["version"] == _VERSION:
                        self._remember(_Save(*(fields[name] for name in _Save._fields)))

    def _remember(self, save: _Save) -> None:
        self._saves[save] = None
        self._paths.add(save.path)
        self._written.add((save.path, save.wrote))
        self._replaced.add((save.path, save.replaced))


def _line_of(save: _Save) -> bytes:
    return json.dumps({"version": _VERSION, **save._asdict()}).encode() + b"\n"


def _digest(path: str) -> str:
    return hashlib.sha256(os.fsencode(path)).hexdigest()[:32]
