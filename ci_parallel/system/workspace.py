"""The directory that a plan's paths are relative to, and that `read` and `save_to` stay inside."""

from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import AnyStr
from unicodedata import normalize

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.core.errors import Code, StepError, TemplateError
from ci_parallel.core.files import Provenance
from ci_parallel.core.globs import is_git_directory
from ci_parallel.core.values import describe
from ci_parallel.system.files import (
    atomic_write,
    read_bounded,
    read_text_file,
    reason,
)
from ci_parallel.system.scratch import Scratch

_LONGEST_NAME = 255
# A file's inode, size and ctime, which together show whether it has changed.
_Stamp = tuple[int, int, int]


def _stamp_of(path: Path) -> _Stamp:
    status = path.lstat()
    return status.st_ino, status.st_size, status.st_ctime_ns


class Workspace:
    def __init__(self, root: Path, scratch: Scratch, *, boundary: Path | None = None) -> None:
        """No path may leave `boundary`, which is the checkout if `root` is a directory in one."""
        self.root = root.resolve()
        self._boundary = (boundary or root).resolve()
        self._scratch = scratch
        # The paths that `save` was asked to write, and has left as they were.
        self.spared: dict[str, None] = {}
        self.saves = 0
        self._spellings: dict[str, Path] = {}
        # The files that `holding` has made, which may be read although they are elsewhere.
        self._held: set[str] = set()
        # Each path that `save` has written: which save that was, and how it left the file.
        self.saved: dict[str, tuple[int, _Stamp | None]] = {}

    def read(self, path: str) -> str:
        return self._read(path, read_text_file)

    def read_bytes(self, path: str) -> bytes:
        return self._read(path, partial(read_bounded, most=MAX_TEXT_BYTES))

    def _read(self, path: str, read: Callable[[Path], AnyStr]) -> AnyStr:
        try:
            file = self._inside(path, "read")
            # Reading a pipe or a device could block for ever, and the whole run with it.
            if file.exists() and not (file.is_file() or file.is_dir()):
                raise ValueError("it is not a regular file")
            return read(file)
        except (OSError, ValueError) as error:
            raise TemplateError(f"cannot read {describe(path)}: {reason(error)}") from None

    def target(self, path: str) -> str:
        """Returns the absolute path that `save` would write. Raises TemplateError."""
        target = self._inside(path, "save_to")
        if not path or path.endswith("/") or target.is_dir():
            raise TemplateError(f"save_to: {describe(path)} is a directory; name a file")
        if any(map(is_git_directory, target.relative_to(self._boundary).parts)):
            raise TemplateError(f"save_to: {describe(path)} is inside git's own directory")
        # Where case is ignored, as on macOS, two spellings are one file and must be one target.
        earlier = self._spellings.setdefault(normalize("NFD", str(target)).casefold(), target)
        with suppress(OSError):
            if earlier != target and earlier.samefile(target):
                return str(earlier)
        return str(target)

    def save(
        self, path: str, chunks: Iterable[bytes], provenance: Provenance | None = None
    ) -> None:
        target = Path(self.target(path))
        self.saves += 1
        self.saved[str(target)] = (self.saves, None)
        try:
            target.parent.mkdir(parents=True, exist_ok=True)
            with atomic_write(target) as file:
                file.writelines(chunks)
            self.saved[str(target)] = (self.saves, _stamp_of(target))
        except OSError as error:
            message = f"save_to: cannot write {describe(path)}: {reason(error)}"
            raise StepError(Code.OUTPUT_ERROR, message) from None

    def is_as_saved(self, path: str, *, after: int) -> bool:
        """Whether a save later than the first `after` wrote the file, and nothing has since."""
        number, stamp = self.saved.get(path, (0, None))
        with suppress(OSError):
            return number > after and stamp == _stamp_of(Path(path))
        return False

    def holding(self, chunks: Iterable[bytes]) -> str:
        """Writes a new temporary file for a job, which may change or move it. Returns its path."""
        path = self._scratch.new_path()
        try:
            with open(path, "wb") as file:
                file.writelines(chunks)
        except OSError as error:
            raise StepError(Code.OUTPUT_ERROR, f"cannot write {path}: {reason(error)}") from None
        self._held.add(path)
        return path

    def _inside(self, path: str, purpose: str) -> Path:
        try:
            if any(len(part.encode(errors="replace")) > _LONGEST_NAME for part in path.split("/")):
                raise ValueError("a name in it is too long")
            resolved = (self.root / path).resolve()
            resolved.exists()  # raises if the system rejects the path
        except (ValueError, OSError, RuntimeError) as error:
            raise TemplateError(
                f"{purpose}: {describe(path)} is not a usable path: {reason(error)}"
            ) from None
        is_held = purpose == "read" and path in self._held
        if not (is_held or resolved.is_relative_to(self._boundary)):
            raise TemplateError(f"{purpose}: {describe(path)} is outside the workspace")
        return resolved
