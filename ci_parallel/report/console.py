"""The log that a person reads: a line for each change of state, and each job's output whole."""

import asyncio
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.attempts import Case, ReviewNotes
from ci_parallel.core.bounds import MIB
from ci_parallel.core.errors import Code, split_hint
from ci_parallel.core.events import (
    Event,
    ItemsCancelled,
    LinesPrinted,
    Notice,
    RoundRejected,
    RunFinished,
    RunStarted,
    StepEnded,
    StepRetrying,
    StepsPlanned,
    StepStarted,
)
from ci_parallel.core.labels import label, label_of
from ci_parallel.core.results import (
    GROUP_KINDS,
    NOT_SELECTED,
    Display,
    FailureEntry,
    Kind,
    Outcome,
    Result,
    Status,
    UnstartedItems,
    findings_of,
)
from ci_parallel.core.text import printable, to_utf8
from ci_parallel.core.units import format_duration
from ci_parallel.core.values import listing
from ci_parallel.report import wording
from ci_parallel.report.figures import Figures, figures_of
from ci_parallel.report.wording import visible_lines
from ci_parallel.report.writer import BackgroundWriter
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.system.redaction import Secrets, redacted

# A job may print faster than the log is read, and must neither wait nor fill our memory.
_MOST_WAITING = 16 * MIB

# A longer log is shown by its two ends.
_LONGEST_SHOWN = 16 * MIB

# Past this many, the items of loops get a line only if something is wrong with them.
_ITEMS_IN_FULL = 300
# Only this many items get a line for their start, or for an HTTP request that succeeded.
_ROUTINE_IN_FULL = 20
_FAILURES_IN_FULL = 100
_FAILURES_UNFOLDED = 20
_HEARTBEAT_SECONDS = 30.0
_MOST_IN_HEARTBEAT = 8
_MOST_ERROR_LINES = 12
_MOST_TESTS = 50


class Console:
    """Writes a run's events as plain lines. The terminal's display and GitHub's log extend it."""

    shows_starts = True
    _start: RunStarted
    # Whether the last of the closing failures took more than a line.
    _needs_gap = True
    _empty_inner_loops_left = 10

    def __init__(self, writer: BackgroundWriter, encoder: RecordEncoder, *, abridges: bool) -> None:
        self.writer = writer
        self.encoder = encoder
        self.secrets = encoder.secrets
        self.running: dict[str, StepStarted] = {}
        self._live_lines = LiveLines(
            writer.write, lambda text: self.escape(self.secrets.redact(text))
        )
        # The running jobs whose lines have been shown live.
        self._printing: set[str] = set()
        self.jobs_planned = self.jobs_ended = self.jobs_failed = 0
        self._items_left = _ITEMS_IN_FULL if abridges else float("inf")
        self._starts_left = self._requests_left = _ROUTINE_IN_FULL if abridges else float("inf")
        self._failures_left = _FAILURES_IN_FULL if abridges else float("inf")
        self._clock = asyncio.get_running_loop()
        self._heartbeat: asyncio.TimerHandle | None = None

    def __call__(self, event: Event) -> None:
        if isinstance(event, StepStarted):
            self._started(event)
        elif isinstance(event, StepEnded):
            self._ended(event.result, event.in_loop)
        elif isinstance(event, LinesPrinted):
            self._printed(event)
        elif isinstance(event, StepsPlanned):
            self.planned(event)
        elif isinstance(event, StepRetrying):
            self._retrying(event)
        elif isinstance(event, RoundRejected):
            self._rejected(event)
        elif isinstance(event, ItemsCancelled):
            self._items_cancelled(event.items)
        elif isinstance(event, Notice):
            self.notice(event)
        elif isinstance(event, RunStarted):
            self._run_started(event)
        elif isinstance(event, RunFinished):
            self._run_finished(event)

    # Methods that the terminal's display and GitHub's log call or override

    def say(self, word: str, text: str) -> None:
        """Writes a line of our own.

        The text may quote a job, a server or a model, so it is cleaned.
        """
        self.writer.line(f"{word:<9} {self.clean(text)}")

    def clean(self, text: str) -> str:
        return self.escape(printable(self.secrets.redact(text)).replace("\n", "\n          | "))

    def escape(self, text: str) -> str:
        """Keeps whoever reads the log from taking the text for a command."""
        return text

    def notice(self, notice: Notice) -> None:
        self.say(notice.label, notice.message)

    def planned(self, event: StepsPlanned) -> None:
        self.jobs_planned += event.jobs
        if event.keys:
            return
        if not event.in_loop:
            self.notice(Notice(f"{event.group} has no items"))
        elif self._empty_inner_loops_left:
            self._empty_inner_loops_left -= 1
            more = "" if self._empty_inner_loops_left else "; later empty inner loops get no notice"
            self.notice(Notice(f"{event.group} has no items{more}"))

    def show_end(self, result: Result, text: str) -> None:
        self.say(wording.status_word(result), text)
        if result.kind is Kind.RUN and result.last_attempt and result.last_attempt.log.file:
            path = self.encoder.logs.directory / result.last_attempt.log.file
            self.writer.write(chunks_of_log(path, self.secrets))
        elif result.kind is Kind.PROMPT and result.last_attempt and result.last_attempt.response:
            reply = self.secrets.redact(self.encoder.read(result.last_attempt.response))
            self.writer.line(self.escape(printable(reply.rstrip("\n"))))

    def show_findings(self, result: Result) -> None:
        notes = (result.last_attempt and result.last_attempt.review) or ReviewNotes()
        if notes.summary:
            self.say("summary", notes.summary)
        for finding in findings_of(result):
            self.say(finding.severity, f"{finding.place}: {finding.message}")
        for path, reason in notes.not_reviewed:
            self.say("note", f"not reviewed: {path} ({reason})")
        # Otherwise the step's own line has said so.
        if notes.hidden and result.error:
            self.say("note", wording.describe_omissions(notes.hidden).removeprefix("; "))

    def pass_over(self, result: Result) -> None:
        """Subclasses handle the end of a step whose output is not shown here."""

    def show_rounds_end(self, result: Result) -> None:
        """Subclasses handle the end of a step whose rounds have each been shown."""

    def show_failure(self, failure: FailureEntry) -> None:
        result, error = wording.with_output(failure.result), failure.error
        lines = wording.last_lines(result, self.encoder)
        if lines or self._needs_gap:
            self.writer.line("")
        self._needs_gap = bool(lines)
        self.say(
            failure.result.status, f"{self.label(failure.result)}: {error.message} [{error.code}]"
        )
        for line in lines:
            self.writer.line(f"          | {self.clean(line)}")
        self._show_failed_tests(failure.result.failed_tests)
        if result.last_attempt and result.last_attempt.log.file:
            self.say("log", str(self.encoder.logs.directory / result.last_attempt.log.file))

    def _show_failed_tests(self, cases: Sequence[Case]) -> None:
        for case in cases[:_MOST_TESTS]:
            name = label(case.title, wording.place_of(case))
            self.say("test", f"{name}: {wording.why_failed(case, self.secrets.excerpt)}")
        if len(cases) > _MOST_TESTS:
            self.say("note", f"{len(cases) - _MOST_TESTS:,} more failed tests are in junit.xml")

    def beat(self) -> None:
        """Writes the periodic progress report, and schedules the next one."""
        now = self._start.at + self._clock.time() - self._clock_at_start
        jobs = [
            f"{self.label(job)} for {format_duration(now - job.at)}"
            for job in self.running.values()
        ]
        failed = f", {self.jobs_failed:,} failed" if self.jobs_failed else ""
        state = f"running: {listing(jobs, _MOST_IN_HEARTBEAT)}" if jobs else "no job is running"
        self.say(
            "progress", f"{self.jobs_ended:,} of {self.jobs_planned:,} jobs ended{failed}; {state}"
        )
        for job in list(self.running.values())[:_MOST_IN_HEARTBEAT]:
            if line := self.last_line(job):
                self.say("", f"{self.label(job)} | {line}")
        self._heartbeat = self._clock.call_later(_HEARTBEAT_SECONDS, self.beat)

    def close(self) -> None:
        if self._heartbeat:
            self._heartbeat.cancel()

    def last_line(self, job: StepStarted) -> str:
        is_quiet = job.display is Display.QUIET
        return "" if is_quiet else wording.last_line_of(job.key, self.encoder)

    def label(self, result: Result | StepStarted) -> str:
        return label_of(result, self.secrets.excerpt)

    # Events

    def _run_started(self, event: RunStarted) -> None:
        self._start, self._clock_at_start = event, self._clock.time()
        settings = [
            f"{key} {event.settings[key]['value']} ({event.settings[key]['from']})"
            for key in ("max_parallel", "failure_mode")
        ]
        self.say("plan", f"{event.name}: {', '.join(settings)}")
        if profile := event.settings.get("profile"):
            self.say("profile", profile)
        self._heartbeat = self._clock.call_later(_HEARTBEAT_SECONDS, self.beat)

    def _started(self, event: StepStarted) -> None:
        if event.kind not in GROUP_KINDS and not event.has_rounds:
            self.running[event.key] = event
        if event.in_loop:
            self._starts_left -= 1
        if self.shows_starts and (self._starts_left >= 0 or not event.in_loop):
            self.say("started", self.label(event))

    def _printed(self, event: LinesPrinted) -> None:
        """Shows live lines. Their job may have ended, since a background process can outlive it."""
        if job := self.running.get(event.key):
            self._printing.add(event.key)
        self._live_lines.show(self.label(job) if job else event.key, event.lines)

    def _retrying(self, event: StepRetrying) -> None:
        if self._items_left > 0 or self._failures_left > _FAILURES_IN_FULL / 2:
            if self._items_left <= 0:
                self._failures_left -= 1
            who = self.label(self.running[event.key]) if event.key in self.running else event.key
            self.say("retrying", f"{who} in {format_duration(event.delay)}: {event.error.message}")

    def _rejected(self, event: RoundRejected) -> None:
        if self._items_left >= 0:
            self.say("rejected", f"{event.key}: {split_hint(event.error.message)[0]}")

    def _ended(self, result: Result, in_loop: bool) -> None:
        is_shown = self._shows_output(result)
        # A step with rounds is not counted, because each of its rounds has been.
        if result.is_job and not result.rounds.results:
            self.running.pop(result.key, None)
            self.jobs_ended += 1
            if result.status is Status.FAILED:
                self.jobs_failed += 1
        if result.skip_reason == NOT_SELECTED or (
            in_loop and self._is_one_request_too_many(result)
        ):
            return
        if in_loop and self._is_one_item_too_many(result):
            if result.rounds.results:
                self.show_rounds_end(result)
            else:
                self.pass_over(result)
            return
        text = self.label(result) + wording.describe_end(result)
        if result.rounds.results:
            self.say(wording.status_word(result), text)
            self.show_rounds_end(result)
        elif result.kind is Kind.FINDINGS:
            self.say(wording.status_word(result), text)
            self.show_findings(result)
        elif is_shown:
            self.show_end(result, text)
        else:
            self.say(wording.status_word(result), text)
            self.pass_over(result)

    def _is_one_item_too_many(self, result: Result) -> bool:
        """Counts the end of a step in a loop, and tells whether it gets no line."""
        self._items_left -= 1
        if self._items_left == -1:
            self.say("note", "from here on only failed items get a line; the turn log has them all")
        if self._items_left >= 0:
            return False
        if result.status is not Status.FAILED:
            return True
        self._failures_left -= 1
        return self._failures_left < 0

    def _is_one_request_too_many(self, result: Result) -> bool:
        if result.kind is not Kind.HTTP or result.status is not Status.COMPLETED:
            return False
        self._requests_left -= 1
        if self._requests_left == -1:
            self.say("note", "from here on, a request in a loop gets a line only if it fails")
        return self._requests_left < 0

    def _shows_output(self, result: Result) -> bool:
        job = self.running.get(result.key)
        if job and job.display is Display.QUIET:
            return result.status is Status.FAILED
        has_printed = result.key in self._printing
        self._printing.discard(result.key)
        return not (has_printed and result.kind is Kind.RUN)

    def _items_cancelled(self, items: UnstartedItems) -> None:
        template, positions = items.template, items.positions
        self.jobs_ended += items.jobs
        if not template.is_job:
            self.jobs_planned += items.jobs
        span = f"{items.key_of(positions[0])} to {items.key_of(positions[-1])}"
        self.say(
            template.status, f"{span}, {len(positions):,} items{wording.describe_end(template)}"
        )

    def _run_finished(self, event: RunFinished) -> None:
        self.close()
        outcome = event.outcome
        failures = [
            failure
            for failure in outcome.failures
            if not failure.tolerated and failure.error.code is not Code.BUDGET_EXCEEDED
        ]
        for failure in (*wording.interrupted(outcome), *failures[:_FAILURES_UNFOLDED]):
            self.show_failure(failure)
        if len(failures) > _FAILURES_UNFOLDED:
            self.say(
                "note", f"{len(failures) - _FAILURES_UNFOLDED:,} more failures are in results.json"
            )
        for key, rows in wording.axis_tables(outcome, self.secrets.excerpt):
            self._show_axes(key, rows)
        self.writer.line("")
        self.show_verdict(outcome, figures_of(self._start, event))

    def _show_axes(self, key: str, rows: Sequence[wording.AxisRow]) -> None:
        table = [(key, "passed", "median", "cost" if any(row.cost for row in rows) else "")]
        table += [(f"{row.axis} {row.value}", row.passed, row.median, row.cost) for row in rows]
        widths = [max(map(len, column)) for column in zip(*table, strict=True)]
        self.writer.line("")
        for number, cells in enumerate(table):
            line = "  ".join(map(str.ljust, cells, widths)).rstrip()
            self.say("" if number else "matrix", line)

    def show_verdict(self, outcome: Outcome, figures: Figures) -> None:
        if outcome.error:
            lines = outcome.error.message.split("\n")
            if len(lines) > _MOST_ERROR_LINES:
                lines = [*lines[: _MOST_ERROR_LINES - 1], "… and more, in results.json"]
            self.say("error", "\n".join(lines))
        if outcome.flaky:
            self.say("flaky", wording.describe_flaky(outcome))
        self.say(outcome.status, "; ".join(figures.phrases))
        self.say("results", str(self.encoder.logs.directory))


class LiveLines:
    """Shows the lines of jobs while they run, and drops lines while the reader is far behind."""

    def __init__(
        self, write: Callable[[Iterable[bytes]], None], clean: Callable[[str], str]
    ) -> None:
        """`clean` must mask secrets again: taking colour codes out may have joined one."""
        self._write = write
        self.has_dropped = False
        self._clean = clean
        # These count bytes. Each is changed by one thread only, so they need no lock.
        self._queued = self._written = 0
        self._is_dropping = False

    def show(self, label: str, lines: bytes) -> None:
        was_dropping = self._is_dropping
        self._is_dropping = self._queued - self._written > _MOST_WAITING
        if not self._is_dropping:
            self._queued += len(lines)
            self._write(self._prefixed(label, lines))
        elif not was_dropping:
            self.has_dropped = True
            self._write([to_utf8("[… live lines are left out while the reader is behind …]\n")])

    def _prefixed(self, label: str, lines: bytes) -> Iterator[bytes]:
        self._written += len(lines)
        prefix = label.replace("\n", " ")
        text = "".join(f"{prefix} | {line}\n" for line in visible_lines(lines))
        yield to_utf8(self._clean(text))


def chunks_of_log(
    path: Path, secrets: Secrets, first: int = 0, last: int | None = None
) -> Iterator[bytes]:
    """Yields as much of a job's log as is shown, with secrets masked again.

    A secret that the job wrote to $GITHUB_ENV became known only after its log was written.
    """
    return filter(None, redacted(_chunks_between(path, first, last), secrets))


def _chunks_between(path: Path, first: int, last: int | None) -> Iterator[bytes]:
    """Yields the bytes, or the two ends of a long log. The last chunk ends with a line break."""
    ending = b"\n"
    with suppress(OSError), path.open("rb") as file:
        last = path.stat().st_size if last is None else last
        size = last - first
        is_whole = size <= _LONGEST_SHOWN
        spans = [(first, last)] if is_whole else [(first, first + MIB), (last - MIB, last)]
        for start, end in spans:
            if start > first:
                yield f"\n[… {size - 2 * MIB:,} bytes left out; {path} has them all …]\n".encode()
            file.seek(start)
            while chunk := file.read(min(64 * 1024, end - file.tell())):
                ending = chunk
                yield chunk
    if not ending.endswith(b"\n"):
        yield b"\n"
