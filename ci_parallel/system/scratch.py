"""The run's private folder, and the long texts that live in it. Nothing here is redacted."""

import itertools
import os
import shutil
import tempfile
from pathlib import Path
from typing import BinaryIO

from ci_parallel.core.bounds import MAX_TEXT_BYTES, MIB
from ci_parallel.core.errors import Code, StepError, TemplateError
from ci_parallel.core.text import Text

# A longer text goes to disk, so that memory does not grow with what jobs print.
_KEPT_IN_MEMORY = 64 * 1024


class Scratch:
    def __init__(self) -> None:
        self._directory: str | None = None
        self._numbers = itertools.count()

    @property
    def directory(self) -> str:
        # A job that clears out /tmp takes ours with it.
        if self._directory is None or not os.path.isdir(self._directory):
            self._directory = tempfile.mkdtemp(prefix="ci-parallel-")
        return self._directory

    def new_path(self, suffix: str = "") -> str:
        return f"{self.directory}/{next(self._numbers)}{suffix}"

    def write(self, data: bytes, suffix: str = "") -> str:
        path = self.new_path(suffix)
        Path(path).write_bytes(data)
        return path

    def text_of(self, data: bytes) -> Text:
        """Bytes that are not UTF-8 stay in a file too, so that `save_to` writes them exactly."""
        if len(data) <= _KEPT_IN_MEMORY:
            try:
                return data.decode()
            except UnicodeDecodeError:
                pass
        return FileText(self.write(data), len(data))

    def close(self) -> None:
        if self._directory:
            shutil.rmtree(self._directory, ignore_errors=True)


class FileText:
    __slots__ = ("path", "size")

    def __init__(self, path: str, size: int) -> None:
        self.path = path
        self.size = size

    def read(self) -> str:
        if self.size > MAX_TEXT_BYTES:
            raise TemplateError(
                f"a text of {self.size // MIB} MiB is past the {MAX_TEXT_BYTES // MIB} "
                "MiB that can "
                "be read whole; pass on its `.file` instead"
            )
        return self.slice(0, self.size).decode(errors="replace")

    def slice(self, start: int, end: int) -> bytes:
        try:
            with open(self.path, "rb") as file:
                file.seek(start)
                return file.read(end - start)
        except OSError:
            message = "this output is lost: something removed the run's temporary folder"
            raise StepError(Code.OUTPUT_ERROR, message) from None


class Spool:
    """Collects a stream of unknown length."""

    __slots__ = ("_data", "_file", "_scratch")

    def __init__(self, scratch: Scratch) -> None:
        self._scratch = scratch
        self._data = b""
        self._file: BinaryIO | None = None

    def write(self, chunk: bytes) -> None:
        if self._file is None:
            self._data += chunk
            if len(self._data) <= _KEPT_IN_MEMORY:
                return
            self._file = open(self._scratch.new_path(), "w+b")  # noqa: SIM115 - `finish` closes it
            chunk, self._data = self._data, b""
        self._file.write(chunk)

    def finish(self) -> Text:
        """All that was written, less its final line break."""
        if self._file is None:
            if not self._data:
                return ""
            return self._scratch.text_of(self._data[: len(self._data) - _line_break(self._data)])
        with self._file as file:
            size = file.seek(-2, os.SEEK_END) + 2 - _line_break(file.read())
            file.truncate(size)
        return FileText(file.name, size)


def _line_break(data: bytes) -> int:
    return 2 if data.endswith(b"\r\n") else int(data.endswith(b"\n"))
