"""A job's text, which may be too long, or too binary, to keep in a string."""

import re
from collections.abc import Iterator
from typing import Protocol, TypeAlias

from ci_parallel.core.bounds import MIB

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


class StoredText(Protocol):
    """Bytes in a file that lives as long as the run."""

    @property
    def size(self) -> int: ...

    def read(self) -> str:
        """All of it, with bytes that are not UTF-8 as surrogate escapes, as in a file's name.

        Raises StepError past the stated limit.
        """

    def slice(self, start: int, end: int) -> bytes:
        """Raises StepError if the file is gone."""


Text: TypeAlias = str | StoredText


def whole(text: Text) -> str:
    return text if isinstance(text, str) else text.read()


def to_bytes(text: str) -> bytes:
    """The exact bytes that the string was read from, for a process or a file."""
    try:
        return text.encode(errors="surrogateescape")
    except UnicodeEncodeError:  # half a surrogate pair stands for no byte
        return text.encode(errors="replace")


def to_utf8(text: str) -> bytes:
    """Valid UTF-8, for JSON and for people: bytes that are not become U+FFFD."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return to_bytes(text).decode(errors="replace").encode()


def chunks_of(text: Text) -> Iterator[bytes]:
    """Its exact bytes, never all in memory at once."""
    if isinstance(text, str):
        yield to_bytes(text)
    else:
        yield from (text.slice(start, start + MIB) for start in range(0, text.size, MIB))


def printable(text: str) -> str:
    """Without colour codes or anything else that a terminal would act on."""
    if text.isprintable():
        return text
    return _CONTROL.sub("", _COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))


def as_left_by_terminal(line: str) -> str:
    """A progress bar shows only its last state."""
    return printable(line.rstrip("\r").rpartition("\r")[2])
