"""Asks git whether a text is committed. Whoever can read the artifact can read that too."""

import os
import time
from collections.abc import Collection, Mapping
from functools import cached_property
from pathlib import Path, PurePosixPath

from ci_parallel.core.text import to_bytes
from ci_parallel.system.git import GitError, git
from ci_parallel.system.git_access import NO_FETCH

# For all the searches of a run, which hold it up. After that, no text counts as committed.
_MOST_SECONDS = 5.0
_MOST_TEXTS = 200
_SEARCH = ("grep", "-ohIF", "--no-color", "--no-line-number", "--no-column", "-f", "-")


class CommittedText:
    def __init__(self, directory: Path, environ: Mapping[str, str]) -> None:
        self._directory = directory
        self._environ = {**environ, **NO_FETCH}
        self._seconds_left = _MOST_SECONDS
        self._texts_left = _MOST_TEXTS

    def among(self, texts: Collection[str]) -> set[str]:
        """Those that are in a file at HEAD. Blocks."""
        texts = sorted(texts)[: self._texts_left]
        self._texts_left -= len(texts)
        if not texts or self._seconds_left <= 0:
            return set()
        began = time.monotonic()
        try:
            # Not as arguments, which other processes can see.
            patterns = to_bytes("\n".join(texts))
            found = self._git(*_SEARCH, "HEAD", "--", ":/", *self._exclusions, stdin=patterns)
        except GitError:
            self._seconds_left = 0
            return set()
        self._seconds_left -= time.monotonic() - began
        return set(found.decode(errors="surrogateescape").split("\n")) & set(texts)

    @cached_property
    def _exclusions(self) -> list[str]:
        """What a sparse checkout leaves out, since git gives up at a file that it never fetched."""
        if self._git("config", "--bool", "core.sparseCheckout") != b"true\n":
            return []
        listed = os.fsdecode(self._git("ls-files", "-z", "-t", "--full-name", ":/")).split("\0")
        present = {PurePosixPath(entry[2:]).parent for entry in listed if entry[:1] != "S"}
        present.update(*[directory.parents for directory in present])
        absent = (PurePosixPath(entry[2:]) for entry in listed if entry[:1] == "S")
        outermost = {
            next(part for part in (*reversed(path.parents), path) if part not in present)
            for path in absent
        }
        return [f":(top,exclude,literal){path}" for path in outermost]

    def _git(self, *arguments: str, stdin: bytes = b"") -> bytes:
        return git(
            self._directory,
            self._environ,
            *arguments,
            stdin=stdin,
            accepts=(0, 1),
            seconds=self._seconds_left,
        )
