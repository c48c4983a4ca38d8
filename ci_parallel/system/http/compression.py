"""Undoes a reply's Content-Encoding. aiohttp's own decoder accepts half of a gzip stream."""

import sys
import zlib
from importlib import import_module
from typing import Protocol

from ci_parallel.core.errors import Code, StepError

ACCEPTED = "gzip, deflate"
# Any other value is ignored, because servers also put charsets and "none" in this header.
COMPRESSIONS = frozenset({"gzip", "deflate", "zstd", "br", "compress"})


class _Member(Protocol):
    """The decoder of one compressed stream. A body may be several of them in a row."""

    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, /, max_length: int) -> bytes: ...


class Decompressor:
    def __init__(self, encoding: str, origin: str) -> None:
        self._encoding = encoding
        self._origin = origin
        self._member: _Member | None = None

    def feed(self, data: bytes, room: float) -> bytes:
        """Raises StepError. Stops one byte past `room`, so a small body cannot fill the memory."""
        output = bytearray()
        while data and len(output) <= room:
            member = self._member = self._member or self._start_member(data[0])
            try:
                output += member.decompress(data, int(min(room - len(output) + 1, sys.maxsize)))
            except Exception:  # each library has an error class of its own
                raise self._broken("is corrupt") from None
            data = member.unused_data
            if member.eof:
                self._member = None
        return bytes(output)

    def finish(self) -> None:
        """Raises StepError if the body ended in the middle of a stream."""
        if self._member:
            raise self._broken("ends before it is complete")

    def _start_member(self, first_byte: int) -> _Member:
        if self._encoding == "gzip":
            return zlib.decompressobj(16 + zlib.MAX_WBITS)
        if self._encoding == "deflate":
            has_header = first_byte & 0xF == zlib.DEFLATED  # some servers leave it out
            return zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
        if self._encoding == "zstd" and sys.version_info >= (3, 14):
            member: _Member = import_module("compression.zstd").ZstdDecompressor()
            return member
        raise StepError(
            Code.BAD_REPLY,
            f"{self._origin} answered with Content-Encoding: {self._encoding}, which is not "
            "supported; try the request header `Accept-Encoding: identity`",
        )

    def _broken(self, how: str) -> StepError:
        message = f"the {self._encoding} reply of {self._origin} {how}"
        return StepError(Code.CONNECTION, message, transient=True)
