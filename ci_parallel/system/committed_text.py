"""Asks git whether a text is committed. Whoever can read the artifact can read that too."""

import subprocess
import time
from collections.abc import Collection, Mapping
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.text import to_bytes

# For all the searches of a run, which hold it up. After that, no text counts as committed.
_MOST_SECONDS = 5.0
_MOST_TEXTS = 200
_SEARCH = ("git", "grep", "-ohIF", "--no-color", "--no-line-number", "--no-column", "-f", "-")


class CommittedText:
    def __init__(self, directory: Path, environ: Mapping[str, str]) -> None:
        self._directory = directory
        self._environ = environ
        self._seconds_left = _MOST_SECONDS
        self._texts_left = _MOST_TEXTS

    def among(self, texts: Collection[str]) -> set[str]:
        """Those that are in a file at HEAD. Blocks."""
        texts = sorted(texts)[: self._texts_left]
        self._texts_left -= len(texts)
        if not texts or self._seconds_left <= 0:
            return set()
        began = time.monotonic()
        with suppress(OSError, subprocess.TimeoutExpired):
            done = subprocess.run(
                [*_SEARCH, "HEAD", "--", ":/"],
                cwd=self._directory,
                env={**self._environ, "GIT_NO_LAZY_FETCH": "1"},
                # Not as arguments, which other processes can see.
                input=to_bytes("\n".join(texts)),
                capture_output=True,
                timeout=self._seconds_left,
            )
            if done.returncode in (0, 1):
                self._seconds_left -= time.monotonic() - began
                return set(done.stdout.decode(errors="surrogateescape").split("\n")) & set(texts)
        self._seconds_left = 0
        return set()
