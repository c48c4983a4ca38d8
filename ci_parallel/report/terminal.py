"""The console for a terminal: the log scrolls above live progress bars and the running jobs."""

import time

from rich.console import Console as Terminal
from rich.console import Group, RenderableType
from rich.live import Live
from rich.progress import (
    BarColumn,
    MofNCompleteColumn,
    Progress,
    TaskID,
    TextColumn,
    TimeRemainingColumn,
)
from rich.text import Text

from ci_parallel.core.events import Event, StepEnded, StepsPlanned
from ci_parallel.core.results import Kind, Status
from ci_parallel.core.text import LineSplitter
from ci_parallel.core.units import format_duration
from ci_parallel.report.console import Console
from ci_parallel.report.writer import BackgroundWriter
from ci_parallel.store.encoder import RecordEncoder

# The ANSI colour code of each status word.
_COLOURS = {
    "completed": 32,
    "failed": 31,
    "error": 31,
    "cancelled": 33,
    "warning": 33,
    "retrying": 33,
    "rejected": 33,
    "flaky": 33,
    "tolerated": 33,
}
_DIM = 2
_MOST_RUNNING_SHOWN = 8


class TerminalConsole(Console):
    shows_starts = False

    def __init__(self, writer: BackgroundWriter, encoder: RecordEncoder) -> None:
        super().__init__(writer, encoder, abridges=True)
        # rich itself obeys NO_COLOR, also for the codes that `say` and the jobs write.
        self._terminal = Terminal(stderr=True)
        self._progress = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(),
            MofNCompleteColumn(),
            TimeRemainingColumn(),
            TextColumn("{task.fields[trouble]}", style="red"),
            console=self._terminal,
        )
        self._bars: dict[str, TaskID] = {}
        self._totals: dict[str, int] = {}
        self._failures: dict[str, int] = {}
        self._lines = LineSplitter()
        self._live = Live(
            console=self._terminal,
            get_renderable=self._display,
            transient=True,
            refresh_per_second=8,
            redirect_stdout=False,
            redirect_stderr=False,
        )
        writer.sink = self._print
        self._live.start()

    def __call__(self, event: Event) -> None:
        super().__call__(event)
        if isinstance(event, StepEnded):
            if (group := event.concurrent_group) in self._bars:
                self._failures[group] += event.result.status is Status.FAILED
                failures = self._failures[group]
                trouble = f"{failures:,} failed" if failures else ""
                self._progress.update(self._bars[group], advance=1, trouble=trouble)
            if (bar := self._bars.pop(event.result.key, None)) is not None:
                self._progress.remove_task(bar)

    def planned(self, event: StepsPlanned) -> None:
        super().planned(event)
        if event.group in self._bars:  # more items have come from stdin
            self._totals[event.group] += len(event.keys)
            self._progress.update(self._bars[event.group], total=self._totals[event.group])
        elif event.kind in (Kind.FOR_EACH, Kind.PARALLEL) and not event.in_loop:
            self._totals[event.group] = len(event.keys)
            self._bars[event.group] = self._progress.add_task(
                event.group, total=len(event.keys), trouble=""
            )
            self._failures[event.group] = 0

    def say(self, word: str, text: str) -> None:
        self.writer.line(f"\x1b[{_COLOURS.get(word, _DIM)}m{word:<9}\x1b[0m {self.clean(text)}")

    def beat(self) -> None:
        """Prints nothing, since the display already shows what is running."""

    def close(self) -> None:
        super().close()
        self._live.stop()

    def _print(self, data: bytes) -> None:
        if lines := self._lines.feed_joined(data):
            text = lines.decode(errors="replace").removesuffix("\n").replace("\r\n", "\n")
            self._terminal.print(Text.from_ansi(text), soft_wrap=True)

    def _display(self) -> RenderableType:
        running = list(self.running.values())
        lines = [
            Text(
                f"  {self.label(job)} {format_duration(max(0, time.time() - job.at))}  "
                + self.last_line(job),
                "dim",
                no_wrap=True,
            )
            for job in running[:_MOST_RUNNING_SHOWN]
        ]
        if len(running) > _MOST_RUNNING_SHOWN:
            lines.append(Text(f"  and {len(running) - _MOST_RUNNING_SHOWN} more", "dim"))
        return Group(self._progress, *lines)
