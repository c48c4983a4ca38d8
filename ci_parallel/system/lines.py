"""Splits a stream of bytes into lines, wherever its chunks happen to be cut."""

import math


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
