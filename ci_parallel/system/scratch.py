"""The run's private directory, and the long strings that live in it. Nothing here is redacted."""

import itertools
import json
import os
import shutil
import tempfile
import threading
from abc import ABC, abstractmethod
from contextlib import suppress
from pathlib import Path
from typing import BinaryIO

from ci_parallel.core.attempts import AttemptOutput
from ci_parallel.core.bounds import MAX_TEXT_BYTES, MIB
from ci_parallel.core.errors import Code, StepError, TemplateError
from ci_parallel.core.structs import replace
from ci_parallel.core.text import Text, to_bytes
from ci_parallel.system.files import write_all

# A longer text goes to disk, so that memory does not grow with what jobs print.
_KEPT_IN_MEMORY = 64 * 1024
# Once shorter ones add up to this, the rest go to disk too, unless they are tiny.
_ALL_KEPT_IN_MEMORY = 16 * MIB
_TINY = 256


class Scratch:
    """A temporary directory that is made when it is first needed, and removed by `close`."""

    def __init__(self) -> None:
        self._directory: str | None = None
        self._making = threading.Lock()
        self._numbers = itertools.count()
        self._pack: BinaryIO | None = None
        # The size of all that was given to `keep`, wherever it went.
        self.kept_bytes = 0

    @property
    def directory(self) -> str:
        # A job that clears out /tmp takes ours with it.
        with self._making:
            if self._directory is None or not os.path.isdir(self._directory):
                self._directory = os.path.abspath(tempfile.mkdtemp(prefix="ci-parallel-"))
            return self._directory

    def new_path(self, suffix: str = "") -> str:
        return f"{self.directory}/{next(self._numbers)}{suffix}"

    def write(self, data: bytes, suffix: str = "") -> str:
        path = self.new_path(suffix)
        Path(path).write_bytes(data)
        return path

    def text_of(self, data: bytes) -> Text:
        """Returns the bytes as a string, or as a file if they are long.

        Bytes that are not UTF-8 go to a file too, so that `save_to` writes them exactly.
        """
        if len(data) <= _KEPT_IN_MEMORY:
            with suppress(UnicodeDecodeError):
                return data.decode()
        return FileText(self.write(data), len(data))

    def keep(self, text: Text) -> Text:
        """Returns the text in a form to hold until the run ends: on disk, once memory has many."""
        if not isinstance(text, str) or len(text) <= _TINY:
            return text
        self.kept_bytes += len(text)
        if self.kept_bytes > _ALL_KEPT_IN_MEMORY:
            with suppress(OSError):  # with a full disk, memory is better than losing it
                return self._append_to_pack(to_bytes(text))
        return text

    def keep_attempt(self, attempt: AttemptOutput) -> None:
        """Applies `keep` to all that can be large in the reply of a job that has ended."""
        if attempt.process.stderr:
            attempt.process = replace(attempt.process, stderr=self.keep(attempt.process.stderr))
        if attempt.response:
            attempt.response = self.keep(attempt.response)
            if isinstance(attempt.given_output, tuple) and not isinstance(attempt.response, str):
                stored = self.keep(json.dumps(attempt.given_output[0]))
                attempt.given_output = attempt.given_output if isinstance(stored, str) else stored

    def close(self) -> None:
        if self._pack:
            self._pack.close()
        if self._directory:
            shutil.rmtree(self._directory, ignore_errors=True)

    def _append_to_pack(self, data: bytes) -> Text:
        """Stores the bytes in one shared file, which has no name, so that no job can remove it."""
        if self._pack is None:
            self._pack = tempfile.TemporaryFile(buffering=0)  # noqa: SIM115 - `close` closes it
        offset = self._pack.seek(0, os.SEEK_END)
        write_all(self._pack.fileno(), data)
        return _PackedText(self._pack, offset, len(data))


class _DiskText(ABC):
    __slots__ = ("size",)
    size: int

    def read(self) -> str:
        if self.size > MAX_TEXT_BYTES:
            raise TemplateError(
                f"a string of {self.size // MIB} MiB is past the {MAX_TEXT_BYTES // MIB} MiB that "
                "can be read whole; pass on its `.file` instead"
            )
        return self.slice(0, self.size).decode(errors="surrogateescape")

    @abstractmethod
    def slice(self, start: int, end: int) -> bytes: ...


class FileText(_DiskText):
    """The first `size` bytes of a file."""

    __slots__ = ("path",)

    def __init__(self, path: str, size: int) -> None:
        self.path = path
        self.size = size

    def slice(self, start: int, end: int) -> bytes:
        try:
            with open(self.path, "rb") as file:
                file.seek(start)
                return file.read(min(end, self.size) - start)
        except OSError:
            message = "this output is lost: something removed the run's temporary directory"
            raise StepError(Code.OUTPUT_ERROR, message) from None


class _PackedText(_DiskText):
    __slots__ = ("_offset", "_pack")

    def __init__(self, pack: BinaryIO, offset: int, size: int) -> None:
        self._pack = pack
        self._offset = offset
        self.size = size

    def slice(self, start: int, end: int) -> bytes:
        return os.pread(self._pack.fileno(), min(end, self.size) - start, self._offset + start)


class Spool:
    """Collects a stream of unknown length, in memory at first and in a file once it is long."""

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

    def finish(self) -> tuple[Text, str]:
        """Returns all that was written without its final line break, and that line break."""
        if self._file is None:
            if not self._data:
                return "", ""
            ending = line_break_of(self._data)
            return self._scratch.text_of(self._data[: len(self._data) - len(ending)]), ending
        with self._file as file:
            size = file.seek(-2, os.SEEK_END) + 2
            ending = line_break_of(file.read())
        return FileText(file.name, size - len(ending)), ending


def line_break_of(data: bytes) -> str:
    return "\r\n" if data.endswith(b"\r\n") else "\n" if data.endswith(b"\n") else ""
