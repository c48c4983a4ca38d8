"""The files through which a script hands back values: `$GITHUB_OUTPUT` and its three siblings."""

import ctypes
import os
import select
import shutil
import struct
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import Export
from ci_parallel.system.scratch import Scratch

# IN_MODIFY to IN_DELETE: all that can happen to a file, but for being read once it is open.
_ANY_ACCESS = 0x3FE
_ONLY_ONCE = 0x8000_0000
# Closing inotify blocks for several milliseconds, which a run with few jobs would not win back.
_FIRST_WATCHED = 16
_EVENT = struct.Struct("iIII")

VARIABLES = ("GITHUB_OUTPUT", "GITHUB_ENV", "GITHUB_PATH", "GITHUB_STEP_SUMMARY")
_ENCODED_VARIABLES = tuple(name.encode() for name in VARIABLES)


# Tells whether any process has opened or changed a file in a directory. Uses Linux's inotify.


class AccessWatch:
    def __init__(self) -> None:
        self._untouched: set[int] = set()
        self._descriptor = -1
        self._requests = 0

    def watch(self, directory: str) -> int:
        """A number for `is_untouched`. A directory that is not watched counts as touched."""
        self._requests += 1
        if self._requests == _FIRST_WATCHED and sys.platform == "linux":
            with suppress(OSError, AttributeError):
                self._libc = ctypes.CDLL(None)
                self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if self._descriptor >= 0:
                self._events = select.poll()
                self._events.register(self._descriptor, select.POLLIN)
        if self._descriptor < 0:
            return -1
        mask = ctypes.c_uint32(_ANY_ACCESS | _ONLY_ONCE)
        number: int = self._libc.inotify_add_watch(self._descriptor, os.fsencode(directory), mask)
        if number >= 0:
            self._untouched.add(number)
        return number

    def is_untouched(self, number: int) -> bool:
        while number in self._untouched and self._events.poll(0):
            self._take_events(os.read(self._descriptor, 65536))
        return number in self._untouched

    def close(self) -> None:
        """In a thread, since it blocks for so long."""
        if self._descriptor >= 0:
            try:
                threading.Thread(target=os.close, args=[self._descriptor]).start()
            except RuntimeError:
                os.close(self._descriptor)

    def _take_events(self, data: bytes) -> None:
        offset = 0
        while offset < len(data):
            number, _, _, name_length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + name_length
            self._untouched.discard(number)
            if number < 0:  # the kernel has dropped events
                self._untouched.clear()


# The files through which a script hands back values: `$GITHUB_OUTPUT` and its three siblings.


def parse_pairs(text: str) -> dict[str, str]:
    """`name=value` and `name<<DELIMITER` entries. Raises ValueError."""
    pairs = {}
    lines = enumerate(text.split("\n"), 1)
    for number, line in lines:
        if not line:
            continue
        name, equals, value = line.partition("=")
        if "<<" in name:
            name, _, delimiter = line.partition("<<")
            body = []
            for _, inner in lines:
                if inner == delimiter and delimiter:
                    break
                body.append(inner)
            else:
                raise ValueError(f"the value that starts on line {number} has no closing delimiter")
            value = "\n".join(body)
        elif not equals:
            name = ""
        if not name:
            raise ValueError(f"line {number} is neither NAME=VALUE nor NAME<<DELIMITER")
        pairs[name] = value
    return pairs


def format_pairs(pairs: Mapping[str, str]) -> str:
    """No value can end its entry early and forge another: the delimiter is random."""
    entries = []
    for name, value in pairs.items():
        if "\n" in value or "\r" in value:
            delimiter = f"ci-parallel-{os.urandom(16).hex()}"
            entries.append(f"{name}<<{delimiter}\n{value}\n{delimiter}\n")
        else:
            entries.append(f"{name}={value}\n")
    return "".join(entries)


def interpret(
    output: str, env: str, path: str, summary: str
) -> tuple[dict[str, str], Export | None]:
    """From the four files' texts: the job's outputs, and what it hands on. Raises StepError."""
    pairs = []
    for name, text in (("GITHUB_OUTPUT", output), ("GITHUB_ENV", env)):
        try:
            pairs.append(parse_pairs(text))
        except ValueError as error:
            raise StepError(Code.OUTPUT_ERROR, f"in ${name}, {error}") from None
    directories = tuple(line for line in reversed(path.split("\n")) if line)
    return pairs[0], Export(
        pairs[1], directories, summary
    ) if env or directories or summary else None


class CommandFiles:
    """One job's own set. They exist from the start, as the Actions toolkit demands."""

    def __init__(self, scratch: Scratch, accesses: AccessWatch) -> None:
        self._accesses = accesses
        self._uses = 0
        self._directory = self._first_path = scratch.new_path()
        os.mkdir(self._directory)
        for name in VARIABLES:
            Path(self._directory, name).write_bytes(b"")
        self._watch = accesses.watch(self._directory)
        self._are_empty = True
        # On a shared file system, inotify does not see what another machine writes.
        self._is_on_a_disk = os.major(os.stat(self._directory).st_dev) != 0

    @property
    def env(self) -> dict[bytes, bytes]:
        directory = os.fsencode(self._directory + "/")
        return {name: directory + name for name in _ENCODED_VARIABLES}

    def collect(self) -> tuple[dict[str, str], Export | None]:
        if self._is_on_a_disk and self._accesses.is_untouched(self._watch):
            return {}, None
        texts = [self._read(name) for name in VARIABLES]
        return ({}, None) if self._are_empty else interpret(*texts)

    @property
    def may_be_recycled(self) -> bool:
        return self._are_empty and self._watch >= 0

    def recycle(self) -> bool:
        """Makes the set safe to give to another job, if it can. That is cheaper than a new set.

        A process that left the last job's group may still write. After the rename it cannot open
        the files, so they are safe if nobody opened them before.
        """
        self._uses += 1
        renamed = f"{self._first_path}.{self._uses}"
        try:
            os.rename(self._directory, renamed)
        except OSError:
            return False
        self._directory = renamed
        return self._accesses.is_untouched(self._watch)

    def remove(self) -> None:
        shutil.rmtree(self._directory, ignore_errors=True)

    def _read(self, name: str) -> str:
        path = f"{self._directory}/{name}"
        try:
            if not os.stat(path).st_size:
                return ""
            self._are_empty = False
            with open(path, "rb") as file:
                data = file.read(MAX_TEXT_BYTES + 1)
        except OSError:  # the job removed it
            self._are_empty = False
            return ""
        if len(data) > MAX_TEXT_BYTES:
            raise StepError(Code.TOO_LARGE, f"${name} is larger than the limit of 64 MiB")
        return data.decode("utf-8-sig", errors="surrogateescape")
