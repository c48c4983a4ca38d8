"""Runs a plan as a command: shows progress, handles signals, reports to GitHub, and exits."""

import asyncio
import gc
import os
import signal
import sys
from collections.abc import Coroutine, Mapping
from contextlib import closing
from functools import partial
from typing import Any, Protocol

from msgspec import Struct

from ci_parallel.core.bounds import EXIT_FAILED
from ci_parallel.core.errors import UsageError
from ci_parallel.core.results import Outcome, Status
from ci_parallel.core.text import printable
from ci_parallel.github.commands import (
    escape_commands,
    escape_commands_in_json,
    is_in_workflow,
    mask_commands,
)
from ci_parallel.github.log import WorkflowLog
from ci_parallel.github.workflow import Workflow, report_bug, report_early_stop
from ci_parallel.report.console import Console
from ci_parallel.report.writer import BackgroundWriter
from ci_parallel.run.context import RunContext, open_context
from ci_parallel.run.execution import Run
from ci_parallel.run.request import RunRequest
from ci_parallel.store.directory import TRACEBACK
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.system.files import write_all
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.signals import Interruption


class OpenRun(Struct, frozen=True):
    """The parts of a run that are open before it starts and after it has ended."""

    context: RunContext
    interruption: Interruption
    writer: BackgroundWriter


class ActionWork(Protocol):
    """The work that the actions do around a run."""

    # It is known once `before` has returned, and is empty if nothing is uploaded.
    artifact_name: str

    async def before(self, run: OpenRun) -> bool:
        """Returns False if a signal has left the run unable to start. Raises UsageError."""

    async def after(self, run: OpenRun) -> None: ...

    async def close(self) -> None: ...


def run_in_foreground(
    request: RunRequest, progress: str = "auto", surroundings: ActionWork | None = None
) -> int:
    """Returns the exit code. Raises UsageError."""
    return run_reporting_bugs(_run(request, progress, surroundings), request)


def run_reporting_bugs(run: Coroutine[Any, Any, int], request: RunRequest) -> int:
    """Runs the coroutine, and reports any unexpected exception as a bug of ours."""
    gc.freeze()
    try:
        return asyncio.run(run)
    except UsageError:
        raise
    except Exception as error:
        report_bug(error, request.output_dir / TRACEBACK, request.environ)
        return EXIT_FAILED


async def _run(request: RunRequest, progress: str, surroundings: ActionWork | None) -> int:
    environ = request.environ
    writer = BackgroundWriter(partial(write_all, sys.stderr.fileno()))

    def register_mask(value: str) -> None:
        writer.write(mask_commands(value, environ))

    def print_line(line: bytes) -> None:
        writer.write(escape_commands_in_json(line) + b"\n")

    secrets = Secrets(register_mask if is_in_workflow(environ) else None)
    with (
        open_context(request, secrets) as context,
        closing(Interruption(request.stop_deadline)) as interruption,
        interruption.on_signals(),
    ):
        open_run, console = OpenRun(context, interruption, writer), None
        try:
            if surroundings and not await surroundings.before(open_run):
                report_early_stop(environ)
                return _exit_code_after_signal(interruption)
            artifact_name = surroundings.artifact_name if surroundings else ""
            console = _console(environ, context.output.encoder, writer, progress)
            workflow = _workflow(environ, context.output.encoder, writer, artifact_name)
            run = Run(
                context,
                interruption,
                listeners=[listener for listener in (console, workflow) if listener],
                line_readers=[print_line] if progress == "json" else [],
                last_check=workflow.check_outputs if workflow else None,
            )
            outcome = await run.execute()
            is_reported = workflow.finish(outcome) if workflow else True
            if surroundings:
                await surroundings.after(open_run)
        except UsageError as error:
            raise UsageError(secrets.redact(str(error))) from None
        finally:
            if surroundings:
                await surroundings.close()
            await flush(writer, interruption)
            if console:
                console.close()
        if outcome.status is Status.FAILED and outcome.error and not console and progress != "json":
            print(
                f"error: {escape_commands(printable(secrets.redact(outcome.error.message)))}",
                file=sys.stderr,
            )
        return exit_code_of(outcome, interruption) or (0 if is_reported else EXIT_FAILED)


def exit_code_of(
    outcome: Outcome, interruption: Interruption, *, is_cut_short: bool = False
) -> int:
    if outcome.status is Status.CANCELLED or is_cut_short:
        return _exit_code_after_signal(interruption)
    return 0 if outcome.status is Status.COMPLETED else EXIT_FAILED


def _exit_code_after_signal(interruption: Interruption) -> int:
    return 128 + signal.Signals[interruption.cause or "SIGINT"]


def _console(
    environ: Mapping[str, str], encoder: RecordEncoder, writer: BackgroundWriter, progress: str
) -> Console | None:
    if progress in ("json", "none"):
        return None
    if is_in_workflow(environ):
        return WorkflowLog(writer, encoder, abridges=progress == "auto")
    if progress == "auto" and is_at_terminal():
        from ci_parallel.report.terminal import TerminalConsole

        return TerminalConsole(writer, encoder)
    return Console(writer, encoder, abridges=progress == "auto")


def is_at_terminal() -> bool:
    return sys.stderr.isatty() and os.environ.get("TERM") != "dumb"


def _workflow(
    environ: Mapping[str, str], encoder: RecordEncoder, writer: BackgroundWriter, artifact_name: str
) -> Workflow | None:
    if not environ.keys() & {"GITHUB_OUTPUT", "GITHUB_STEP_SUMMARY", "GITHUB_ENV", "GITHUB_PATH"}:
        return None
    return Workflow(environ, encoder, writer, artifact_name)


async def flush(writer: BackgroundWriter, interruption: Interruption) -> None:
    """Waits for the reader however slow it is, unless a signal has set a deadline."""
    writer.close()
    pause = 0.0005
    while not writer.is_flushed and interruption.time_left != 0:
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.05)
