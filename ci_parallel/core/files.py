"""What templates and the engine need from the disk."""

from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple, Protocol

# Where the `read` filter finds the files among a template's names. No expression can name it.
FILES = "<files>"


class Provenance(NamedTuple):
    """Where the content of a `save_to` comes from."""

    # Whether an earlier run computed the content, or a part of it.
    is_reused: bool
    # Whether the content holds the reply to a prompt.
    is_reply: bool


class Files(Protocol):
    """A workspace. Each method raises StepError when it cannot do its work."""

    @property
    def root(self) -> Path:
        """The directory that relative paths start from."""

    def read(self, path: str) -> str:
        """The text of a workspace file."""

    def read_bytes(self, path: str) -> bytes: ...

    def target(self, path: str) -> str:
        """Where `save` would write, if that is inside the workspace."""

    def save(
        self, path: str, chunks: Iterable[bytes], provenance: Provenance | None = None
    ) -> None: ...

    def holding(self, chunks: Iterable[bytes]) -> str:
        """Writes the bytes to a new file, and returns its path."""


class UnreadablePath(str):
    """A path that `read` refuses, because the file there is not the one that is meant."""

    why: str

    @classmethod
    def of(cls, path: str, why: str) -> "UnreadablePath":
        unreadable = cls(path)
        unreadable.why = why
        return unreadable
