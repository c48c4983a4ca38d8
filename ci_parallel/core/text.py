"""Text and bytes: a job's text, which may be too long to keep in a string, and its lines."""

import math
import re
from collections.abc import Iterator
from typing import Protocol, TypeAlias

from ci_parallel.core.bounds import MAX_INLINE_BYTES, MIB

_COLOUR = re.compile(r"\x1b\[[0-9;?]*[A-Za-z]")
_CONTROL = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f\u2028\u2029]")


# A job's text, which may be too long, or too binary, to keep in a string.


class StoredText(Protocol):
    """Bytes in a file that lives as long as the run."""

    @property
    def size(self) -> int: ...

    def read(self) -> str:
        """Returns the whole text. Bytes that are not UTF-8 become surrogate escapes.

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
    """Encodes the text as valid UTF-8, for JSON and for people. Invalid bytes become U+FFFD."""
    try:
        return text.encode()
    except UnicodeEncodeError:
        return to_bytes(text).decode(errors="replace").encode()


def chunks_of(text: Text) -> Iterator[bytes]:
    """Yields the text's exact bytes, without holding a stored text in memory all at once."""
    if isinstance(text, str):
        yield to_bytes(text)
    else:
        yield from (text.slice(start, start + MIB) for start in range(0, text.size, MIB))


def printable(text: str) -> str:
    """Removes colour codes, and anything else that a terminal would act on."""
    return _CONTROL.sub("", _COLOUR.sub("", text).replace("\r\n", "\n").replace("\r", "\n"))


def as_left_by_terminal(line: str) -> str:
    """Returns what a terminal would show of the line, such as the last state of a progress bar."""
    return printable(line.rstrip("\r").rpartition("\r")[2])


# Splits a stream of bytes into lines, wherever its chunks happen to be cut.


class LineSplitter:
    """Holds back the unfinished last line of a stream until a later chunk completes it."""

    def __init__(self, separator: bytes = b"\n", *, longest: float = math.inf) -> None:
        """`separator` is one byte.

        An unfinished line of more than `longest` bytes is passed on as if it had ended, so that
        memory does not grow with it.
        """
        self._separator = separator
        self._longest = longest
        self._unfinished = bytearray()

    @property
    def unfinished_size(self) -> int:
        """How many bytes are being held back."""
        return len(self._unfinished)

    def feed(self, chunk: bytes, *, final: bool = False) -> list[bytes]:
        """Returns the lines that `chunk` completes, without their separators."""
        return self.feed_joined(chunk, final=final).split(self._separator)[:-1]

    def feed_joined(self, chunk: bytes, *, final: bool = False) -> bytes:
        """Returns the lines that `chunk` completes in one piece, each with its separator.

        `final` says that the stream ends with this chunk, which also completes its last line.
        """
        head, separator, tail = chunk.rpartition(self._separator)
        lines = b""
        if separator:
            lines = b"".join([self._unfinished, head, separator])
            self._unfinished.clear()
        self._unfinished += tail
        if self._unfinished and (final or len(self._unfinished) > self._longest):
            lines = b"".join([lines, self._unfinished, self._separator])
            self._unfinished.clear()
        return lines


def is_html(start: bytes) -> bool:
    return bool(re.search(rb"(?i)<(!doctype html|html|head|body)\b", start[:2048]))


def is_long(text: Text | None) -> bool:
    """Whether a record has only the text's two ends."""
    return text is not None and not isinstance(text, str) and text.size > MAX_INLINE_BYTES
