"""What templates and the engine need from the disk."""

from typing import Protocol

from ci_parallel.core.text import Text

# Where the `read` filter finds the files among a template's names. No expression can spell it.
FILES = "<files>"


class Files(Protocol):
    """Each method raises StepError when it cannot do its work."""

    def read(self, path: str) -> str:
        """The text of a workspace file."""

    def target(self, path: str) -> str:
        """Where `save` would write, if that is inside the workspace."""

    def save(self, path: str, text: Text) -> None: ...

    def holding(self, text: Text) -> str:
        """The path of a file that holds the text."""
