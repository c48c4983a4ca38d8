"""A run as a command: with progress, signals, what GitHub is told, and an exit code."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Awaitable, Callable
from contextlib import closing
from functools import partial
from typing import NamedTuple

from ci_parallel.core.errors import UsageError
from ci_parallel.core.results import Outcome, Status
from ci_parallel.github.commands import escape_commands, escape_commands_in_json, mask_commands
from ci_parallel.github.context import is_in_workflow
from ci_parallel.report.console import Console
from ci_parallel.report.wording import printable
from ci_parallel.report.writer import BackgroundWriter
from ci_parallel.run.execution import Run, RunRequest
from ci_parallel.system.files import write_all

EXIT_FAILED = 1
EXIT_USAGE = 2


class Session(NamedTuple):
    run: Run
    outcome: Outcome
    writer: BackgroundWriter


def run_session(
    request: RunRequest,
    progress: str = "auto",
    *,
    artifact_name: str = "",
    afterwards: Callable[[Session], Awaitable[None]] | None = None,
) -> int:
    """Returns the exit code. Raises UsageError."""
    # Results only pile up during a run, so looking through them for cycles is time lost.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    return asyncio.run(_run(request, progress, artifact_name, afterwards))


async def _run(
    request: RunRequest,
    progress: str,
    artifact_name: str,
    afterwards: Callable[[Session], Awaitable[None]] | None,
) -> int:
    with closing(Run(request)) as run, run.interruption.on_signals():
        writer = BackgroundWriter(partial(write_all, sys.stderr.fileno()))
        console = _console(run, writer, progress)
        workflow = None
        if request.environ.keys() & {
            "GITHUB_OUTPUT",
            "GITHUB_STEP_SUMMARY",
            "GITHUB_ENV",
            "GITHUB_PATH",
        }:
            from ci_parallel.github.workflow import Workflow

            workflow = Workflow(request.environ, run.encoder, writer, artifact_name)
            run.listeners.append(workflow)
            run.last_check = workflow.check_sizes
        try:
            outcome = await run.execute()
            is_reported = workflow.finish(outcome) if workflow else True
            if afterwards:
                await afterwards(Session(run, outcome, writer))
        except UsageError as error:
            raise UsageError(run.secrets.redact(str(error))) from None
        finally:
            await _flush(writer, run)
            if console:
                console.close()
        if outcome.status is Status.CANCELLED:
            return 128 + signal.Signals[run.interruption.cause or "SIGINT"]
        if outcome.error and not console and progress != "json":
            print(
                f"error: {escape_commands(printable(run.secrets.redact(outcome.error.message)))}",
                file=sys.stderr,
            )
        return 0 if outcome.status is Status.COMPLETED and is_reported else EXIT_FAILED


def _console(run: Run, writer: BackgroundWriter, progress: str) -> Console | None:
    in_workflow = is_in_workflow(run.request.environ)
    if in_workflow:
        run.secrets.on_mask = lambda value: writer.write(mask_commands(value, run.request.environ))
    if progress == "json":
        run.line_readers.append(lambda line: writer.write(escape_commands_in_json(line) + b"\n"))
    if progress in ("json", "none"):
        return None

    console: Console
    if in_workflow:
        from ci_parallel.github.log import WorkflowLog

        console = WorkflowLog(writer, run.encoder, abridges=progress == "auto")
    elif progress == "auto" and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        from ci_parallel.report.live import LiveConsole

        console = LiveConsole(writer, run.encoder)
    else:
        console = Console(writer, run.encoder, abridges=progress == "auto")
    run.listeners.append(console)
    return console


async def _flush(writer: BackgroundWriter, run: Run) -> None:
    """However slow the reader is, unless a signal has set a deadline."""
    writer.close()
    pause = 0.0005
    while not writer.is_flushed and run.interruption.time_left != 0:
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.05)
