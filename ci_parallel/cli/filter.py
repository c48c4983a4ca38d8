"""Runs `each` and `all` as a stage of a pipeline.

Their jobs' stdout becomes ours, in input order, and the run ends when its reader has gone.
"""

import asyncio
import os
import select
import stat
import sys
from collections.abc import Callable, Iterable
from contextlib import closing, suppress
from functools import partial
from itertools import chain
from pathlib import Path

from ci_parallel.cli.foreground import exit_code_of, flush, is_at_terminal, run_reporting_bugs
from ci_parallel.cli.options import FilterOptions
from ci_parallel.cli.running import stop_deadline_from
from ci_parallel.cli.streams import print_data
from ci_parallel.core.bounds import DEFAULT_OUTPUT_DIR, EXIT_FAILED, HIGHEST_CEILING
from ci_parallel.core.errors import StepError, UsageError, split_hint
from ci_parallel.core.events import (
    Event,
    LinesPrinted,
    Listener,
    Notice,
    RunFinished,
    StepEnded,
    StepsPlanned,
    StepStarted,
)
from ci_parallel.core.labels import about, label_of, work_of
from ci_parallel.core.merging import exact_bytes_of
from ci_parallel.core.results import Display, Outcome, Result, Status
from ci_parallel.core.text import chunks_of, printable, to_utf8
from ci_parallel.core.units import duration_from
from ci_parallel.core.values import Json
from ci_parallel.loader.command_plans import plan_of
from ci_parallel.loader.settings import Assignment, Options
from ci_parallel.report import wording
from ci_parallel.report.console import LiveLines
from ci_parallel.report.writer import BackgroundWriter
from ci_parallel.run.context import open_context
from ci_parallel.run.execution import Run
from ci_parallel.run.request import RunRequest
from ci_parallel.store.directory import supersede
from ci_parallel.system.files import reason, write_all
from ci_parallel.system.redaction import Secrets, redacted
from ci_parallel.system.signals import Interruption
from ci_parallel.system.tasks import in_thread

# The limit that `-j 0` stands for. It fits under the usual limits on open files.
_AS_MANY_AS_POSSIBLE = 256


def run_step(
    name: str, step: dict[str, Json], usual_limit: int | str, options: FilterOptions
) -> None:
    """Runs a plan of this one step, and exits. Raises UsageError."""
    defaults = {
        "max_parallel": _limit(options["max_parallel"]) or usual_limit,
        "failure_mode": "fail_fast" if options["fail_fast"] else "continue_on_error",
        "retries": options["retries"],
        "timeout": _timeout(options["timeout"]),
    }
    source = plan_of(
        name, step, {key: value for key, value in defaults.items() if value is not None}
    )
    if options["print_plan"]:
        sys.exit(0 if print_data([to_utf8(source.text)]) else EXIT_FAILED)
    if options["output_dir"]:
        supersede(Path(options["output_dir"]))
    request = RunRequest(
        source=source,
        # The ceiling keeps plans in bounds, but here the user has typed the limit.
        options=Options(ceiling=Assignment(str(HIGHEST_CEILING), name), reads_profile=False),
        workspace=Path.cwd(),
        environ=dict(os.environ),
        output_dir=Path(options["output_dir"] or DEFAULT_OUTPUT_DIR),
        stop_deadline=stop_deadline_from(options["stop_deadline"]),
        keeps_output=bool(options["output_dir"]),
        has_command_files=False,
        display=Display.LIVE if options["live"] or is_at_terminal() else Display.AT_END,
    )
    sys.exit(run_reporting_bugs(_run(request, is_live=options["live"]), request))


def _limit(text: str | None) -> int | str | None:
    if text is None or text == "auto":
        return text
    if not (text.isdecimal() and len(text) < 5 and int(text) <= HIGHEST_CEILING):
        raise UsageError(f"-j must be auto or a number from 0 to {HIGHEST_CEILING}, not '{text}'")
    return int(text) or _AS_MANY_AS_POSSIBLE


def _timeout(text: str | None) -> float | None:
    try:
        return None if text is None else duration_from(text)
    except ValueError as error:
        raise UsageError(f"--timeout must be {error}, not '{text}'") from None


async def _run(request: RunRequest, *, is_live: bool) -> int:
    secrets, loop = Secrets(), asyncio.get_running_loop()
    with (
        open_context(request, secrets) as context,
        closing(Interruption(request.stop_deadline)) as interruption,
        interruption.on_signals(),
    ):

        def stop() -> None:
            if not interruption.cause:
                interruption.request("SIGPIPE")

        streams = _Streams(partial(loop.call_soon_threadsafe, stop))
        writer = BackgroundWriter(streams.write)
        output = _Output(writer, streams, secrets, is_live=is_live)
        listeners: list[Listener] = [output]
        if is_at_terminal() and not is_live:
            from ci_parallel.report.running_jobs import RunningJobs

            view = RunningJobs(writer, _to_stderr, secrets)
            streams.make_way, listeners = view.make_way, [view, output]
        watching = asyncio.ensure_future(_when_unread(stop))
        try:
            outcome = await Run(context, interruption, listeners=listeners).execute()
        except UsageError as error:
            raise UsageError(secrets.redact(str(error))) from None
        finally:
            watching.cancel()
            await flush(writer, interruption)
        dropped = output.has_dropped_lines and "its reader was too slow for --live"
        if problem := writer.lost or dropped or (streams.error and reason(streams.error)):
            print(f"error: cannot write to stdout: {problem}", file=sys.stderr)
            return EXIT_FAILED
        # A signal may have cut the output short after the last job.
        return exit_code_of(outcome, interruption, is_cut_short=not writer.is_flushed)


class _Streams:
    """Calls `on_error` if a write to stdout fails. A broken pipe sets no `error`."""

    error: OSError | None = None

    def __init__(self, on_error: Callable[[], object]) -> None:
        self._on_error = on_error
        self.make_way: Callable[..., None] = lambda data, is_on_terminal: None

    def write(self, data: bytes) -> None:
        try:
            self.make_way(data, is_on_terminal=sys.stdout.isatty())
            write_all(sys.stdout.fileno(), data)
        except OSError as error:
            self.error = None if isinstance(error, BrokenPipeError) else error
            with suppress(RuntimeError):  # the loop has closed
                self._on_error()
            raise

    def write_stderr(self, chunks: Iterable[bytes]) -> None:
        with suppress(StepError):
            for chunk in chunks:
                self.make_way(chunk, is_on_terminal=True)
                _to_stderr(chunk)


async def _when_unread(action: Callable[[], None]) -> None:
    if await in_thread(_wait_until_unread):
        action()


def _wait_until_unread() -> bool:
    """Blocks until stdout's reader has gone, or returns False if stdout is not a pipe.

    Waiting for our next write to fail could take long.
    """
    if not stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode):
        return False
    watch = select.poll()
    watch.register(sys.stdout, 0)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in watch.poll())


class _Output:
    """Prints the jobs' stdout and stderr, in input order or as they come, and what went wrong.

    Both streams go through one writer, so that a failure is printed after its job's output.
    """

    def __init__(
        self, stdout: BackgroundWriter, streams: _Streams, secrets: Secrets, *, is_live: bool
    ) -> None:
        self._stdout = stdout
        self._streams = streams
        self._is_live = is_live
        self._live_stdout = LiveLines(stdout.write, secrets.redact)
        self._live_stderr = LiveLines(self._queue_stderr, secrets.redact)
        # What each job's live lines start with.
        self._tags: dict[str, str] = {}
        self._secrets = secrets
        self._keys: list[str] = []
        self._next = 0
        self._ended: dict[str, Result] = {}
        self._hints: set[str] = set()

    @property
    def has_dropped_lines(self) -> bool:
        return self._live_stdout.has_dropped

    def __call__(self, event: Event) -> None:
        if self._is_live and type(event) is StepStarted:
            self._tags[event.key] = about(work_of(event), self._secrets.excerpt)
        elif self._is_live and type(event) is LinesPrinted:
            lines = self._live_stdout if event.is_stdout else self._live_stderr
            lines.show(self._tags[event.key], event.lines)
        elif self._is_live and type(event) is StepEnded and event.result.is_job:
            self._show_failure(event.result)
        elif type(event) is StepEnded and event.result.is_job:
            self._ended[event.result.key] = event.result
            while self._next < len(self._keys) and self._keys[self._next] in self._ended:
                self._show(self._ended.pop(self._keys[self._next]))
                self._next += 1
        elif type(event) is StepsPlanned and event.group:
            self._keys += event.keys
        elif type(event) is Notice:
            self._say(event.label, event.message)
        elif type(event) is RunFinished:
            self._show_verdict(event.outcome)

    def _show(self, result: Result) -> None:
        self._stdout.write(exact_bytes_of(result))
        if result.last_attempt and (stderr := result.last_attempt.process.stderr):
            self._queue_stderr(redacted(chain(chunks_of(stderr), [b"\n"]), self._secrets))
        self._show_failure(result)

    def _show_failure(self, result: Result) -> None:
        if result.status is not Status.FAILED or not result.error:
            return
        label = label_of(result, self._secrets.excerpt)
        self._say(result.status, label + wording.describe_end(result))
        _, hint = split_hint(result.error.message)
        if hint and hint not in self._hints:
            self._hints.add(hint)
            self._say("hint", hint)

    def _show_verdict(self, outcome: Outcome) -> None:
        if outcome.flaky:
            self._say("flaky", wording.describe_flaky(outcome))
        if outcome.status is Status.FAILED and outcome.error:
            if not outcome.failures or not all(
                failure.result.is_job for failure in outcome.failures
            ):
                group_errors = (
                    failure.error for failure in outcome.failures if not failure.result.is_job
                )
                message, hint = split_hint(next(group_errors, outcome.error).message)
                self._say("error", message)
                if "min_items" in hint:  # which `each` has no option for
                    self._say("hint", "if there may be no items, give them on stdin")
            if outcome.counts["failed"]:
                self._say(outcome.status, wording.describe_counts(outcome.counts))

    def _say(self, word: str, text: str) -> None:
        line = f"{word:<9} {printable(self._secrets.redact(text))}\n"
        self._queue_stderr([to_utf8(line)])

    def _queue_stderr(self, chunks: Iterable[bytes]) -> None:
        self._stdout.then(partial(self._streams.write_stderr, chunks))


def _to_stderr(data: bytes) -> None:
    with suppress(OSError):
        write_all(sys.stderr.fileno(), data)
