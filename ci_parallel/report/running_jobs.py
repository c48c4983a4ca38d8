"""For `each` and `all` at a terminal: a few lines below the output that show what is running."""

import asyncio
import os
import sys
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from itertools import islice

from rich.text import Text

from ci_parallel.core.events import Event, LinesPrinted, RunFinished, StepEnded, StepStarted
from ci_parallel.core.labels import about, work_of
from ci_parallel.core.results import Kind
from ci_parallel.core.text import printable, to_utf8
from ci_parallel.core.units import format_duration
from ci_parallel.report.wording import visible_lines
from ci_parallel.report.writer import BackgroundWriter
from ci_parallel.system.redaction import Secrets

_REFRESH_SECONDS = 0.125
# A job that ends sooner would only make the view flicker.
_QUIET_SECONDS = 0.25
_MOST_SHOWN = 8
_TAIL_BYTES = 4096
_ERASE_BELOW = b"\x1b[J"


class RunningJobs:
    """An event listener. The cursor stays at the top of the view, where the next output belongs.

    All drawing happens in the writer's thread, between the pieces of the jobs' output.
    """

    _is_shown = False
    _is_queued = False
    # Drawing would erase a line of output that has no line break yet.
    _is_mid_line = False

    def __init__(
        self, writer: BackgroundWriter, write: Callable[[bytes], None], secrets: Secrets
    ) -> None:
        """`write` writes to the terminal, and may block."""
        self._writer, self._write, self._secrets = writer, write, secrets
        self._running: dict[str, StepStarted] = {}
        self._last_lines: dict[str, bytes] = {}
        self._timer = asyncio.get_running_loop().call_later(_REFRESH_SECONDS, self._refresh)

    def __call__(self, event: Event) -> None:
        if type(event) is StepStarted and event.kind is Kind.RUN:
            self._running[event.key] = event
        elif type(event) is LinesPrinted and event.key in self._running and event.lines.strip():
            self._last_lines[event.key] = event.lines.rstrip().rpartition(b"\n")[2][:_TAIL_BYTES]
        elif type(event) is StepEnded:
            self._running.pop(event.result.key, None)
            self._last_lines.pop(event.result.key, None)
        elif type(event) is RunFinished:
            self._timer.cancel()
            self._writer.then(partial(self._draw, []))

    def make_way(self, data: bytes, *, is_on_terminal: bool) -> None:
        """Call it in the writer's thread, before any other output."""
        if self._is_shown:
            self._write(_ERASE_BELOW)
            self._is_shown = False
        if is_on_terminal and data:
            self._is_mid_line = not data.endswith(b"\n")

    def _refresh(self) -> None:
        self._timer = asyncio.get_running_loop().call_later(_REFRESH_SECONDS, self._refresh)
        if not self._is_queued:
            self._is_queued = True
            self._writer.then(partial(self._draw, self._rows()))

    def _rows(self) -> list[str]:
        now, excerpt, rows = time.time(), self._secrets.excerpt, []
        for job in islice(self._running.values(), _MOST_SHOWN):
            if now - job.at >= _QUIET_SECONDS:
                line = excerpt(visible_lines(self._last_lines.get(job.key, b""))[0], 300)
                name = about(work_of(job), excerpt)[:40]
                rows.append(printable(f"  {name} {format_duration(now - job.at)}  {line}"))
        if rows and len(self._running) > len(rows):
            rows.append(f"  and {len(self._running) - len(rows):,} more")
        return rows

    def _draw(self, rows: list[str]) -> None:
        self._is_queued = False
        columns, lines = 80, 24
        with suppress(OSError):
            size = os.get_terminal_size(sys.stderr.fileno())
            columns, lines = size.columns or columns, size.lines or lines
        texts = [Text(row.expandtabs()) for row in rows[: lines - 1] if not self._is_mid_line]
        for text in texts:
            text.truncate(columns - 1, overflow="ellipsis")
        if texts:
            view = "\n".join(text.plain for text in texts) + "\r" + "\x1b[A" * (len(texts) - 1)
            self._write(_ERASE_BELOW + to_utf8(view))
        elif self._is_shown:
            self._write(_ERASE_BELOW)
        self._is_shown = bool(texts)
