"""A job's text, which may be too long, or too binary, to keep in a string."""

from collections.abc import Iterator
from typing import Protocol, TypeAlias

from ci_parallel.core.bounds import MIB


class StoredText(Protocol):
    """Bytes in a file that lives as long as the run."""

    @property
    def size(self) -> int: ...

    def read(self) -> str:
        """All of it. Raises StepError past the stated limit."""

    def slice(self, start: int, end: int) -> bytes:
        """Raises StepError if the file is gone."""


Text: TypeAlias = str | StoredText


def whole(text: Text) -> str:
    return text if isinstance(text, str) else text.read()


def chunks_of(text: Text) -> Iterator[bytes]:
    """Its exact bytes, never all in memory at once."""
    if isinstance(text, str):
        yield text.encode(errors="replace")
    else:
        yield from (text.slice(start, start + MIB) for start in range(0, text.size, MIB))
