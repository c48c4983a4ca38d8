"""When `save_to` leaves an existing file of the run's workspace as it is."""

import hashlib
import os
import re
import shutil
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import AnyStr

from ci_parallel.core.defaults import PLACEHOLDER
from ci_parallel.core.errors import NotKnownError
from ci_parallel.core.files import Provenance
from ci_parallel.core.values import describe
from ci_parallel.store.directory import REPLACED
from ci_parallel.store.saved_files import SavedFiles
from ci_parallel.system.files import sha256_of
from ci_parallel.system.scratch import Scratch
from ci_parallel.system.workspace import Workspace

# A placeholder that a command has passed on: the mock reply, or a string of a mock output.
_PLACEHOLDER = re.compile(
    rf'A {PLACEHOLDER} answer\.|"{PLACEHOLDER}"|^{PLACEHOLDER}$'.encode(), re.I | re.M
)


class RunWorkspace(Workspace):
    """A reused answer must not undo what a person has corrected since it was saved."""

    def __init__(
        self, root: Path, scratch: Scratch, history: SavedFiles, *, boundary: Path | None = None
    ) -> None:
        super().__init__(root, scratch, boundary=boundary)
        self.history = history
        # The edited files that a new answer has replaced.
        self.replaced: list[str] = []

    def save(
        self, path: str, chunks: Iterable[bytes], provenance: Provenance | None = None
    ) -> None:
        target = Path(self.target(path))
        name, digest = os.path.relpath(target, self.root), hashlib.sha256()
        existing = sha256_of(target) if target.is_file() else None
        if provenance and provenance.is_reused and existing:
            chunks = list(chunks)
            if self._is_corrected(name, existing, hashlib.sha256(b"".join(chunks)).hexdigest()):
                self.spared[path] = None
                return

        if existing and self.history.has_path(name) and not self._is_known(name, existing):
            self._keep_copy(name, target)

        def hashed(chunk: bytes) -> bytes:
            digest.update(chunk)
            return chunk

        super().save(path, map(hashed, chunks))
        self.spared.pop(path, None)
        # If the output directory cannot be written, the turn log reports that.
        with suppress(OSError):
            self.history.add(name, digest.hexdigest(), existing)

    def is_left_from_earlier_run(self, path: str) -> bool:
        """Whether an earlier run's `save_to` left the file like this, and no save has since."""
        name = os.path.relpath(path, self.root)
        if path in self.saved or not self.history.has_path(name):
            return False
        return self.history.has_written(name, sha256_of(Path(path)))

    def _is_corrected(self, name: str, existing: str, new: str) -> bool:
        return self.history.has_written(name, new) and not self._is_known(name, existing)

    def _is_known(self, name: str, content: str) -> bool:
        """Content that a save has replaced before is no correction: a new checkout has it too."""
        return self.history.has_written(name, content) or self.history.has_replaced(name, content)

    def _keep_copy(self, name: str, file: Path) -> None:
        """Of a correction that a new answer replaces. The copy is never uploaded."""
        copy = self.history.directory / REPLACED / name
        if str(file) not in self.saved and not name.startswith("../"):
            with suppress(OSError):
                copy.parent.mkdir(parents=True, exist_ok=True)
                shutil.copyfile(file, copy)
                self.replaced.append(name)


class MockWorkspace(RunWorkspace):
    """A placeholder must not replace what a real run, or a person, has written."""

    def __init__(
        self, root: Path, scratch: Scratch, history: SavedFiles, *, boundary: Path | None = None
    ) -> None:
        super().__init__(root, scratch, history, boundary=boundary)
        # The new files that hold a placeholder, by their absolute paths.
        self.placeholders: dict[str, str] = {}

    def save(
        self, path: str, chunks: Iterable[bytes], provenance: Provenance | None = None
    ) -> None:
        target, content = self.target(path), b"".join(chunks)
        if (provenance and provenance.is_reply) or _PLACEHOLDER.search(content):
            if target not in self.placeholders and Path(target).exists():
                self.spared[path] = None
                return
            self.placeholders[target] = path
        else:
            self.placeholders.pop(target, None)
        super().save(path, [content])


class DryWorkspace(RunWorkspace):
    """Writes nothing. A file that is missing may be one that an earlier step would write."""

    def save(
        self, path: str, chunks: Iterable[bytes], provenance: Provenance | None = None
    ) -> None:
        pass

    def _read(self, path: str, read: Callable[[Path], AnyStr]) -> AnyStr:
        if not self._inside(path, "read").exists():
            raise NotKnownError(f"there is no file {describe(path)} yet")
        return super()._read(path, read)
