"""The lines of jobs that are shown while they run."""

from collections.abc import Callable, Iterator

from ci_parallel.core.bounds import MIB
from ci_parallel.core.text import to_utf8
from ci_parallel.report.wording import visible_lines
from ci_parallel.report.writer import BackgroundWriter

# A job may print faster than the log is read, and must neither wait nor fill our memory.
_MOST_WAITING = 16 * MIB


class LiveLines:
    def __init__(self, writer: BackgroundWriter, clean: Callable[[str], str]) -> None:
        """`clean` must mask secrets again: taking colour codes out may have joined one."""
        self._writer = writer
        self._clean = clean
        # In bytes. Each is changed by one thread only.
        self._queued = self._written = 0
        self._is_dropping = False

    def show(self, label: str, lines: bytes) -> None:
        was_dropping = self._is_dropping
        self._is_dropping = self._queued - self._written > _MOST_WAITING
        if not self._is_dropping:
            self._queued += len(lines)
            self._writer.write(self._prefixed(label, lines))
        elif not was_dropping:
            self._writer.line("[… live lines are left out while the reader is behind; see logs/ …]")

    def _prefixed(self, label: str, lines: bytes) -> Iterator[bytes]:
        self._written += len(lines)
        prefix = label.replace("\n", " ")
        text = "".join(f"{prefix} | {line}\n" for line in visible_lines(lines))
        yield to_utf8(self._clean(text))
