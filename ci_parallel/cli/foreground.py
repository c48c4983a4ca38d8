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
from ci_parallel.github.commands import disarm, disarm_json, mask_commands
from ci_parallel.github.context import is_in_workflow
from ci_parallel.report.console import Console
from ci_parallel.report.wording import printable
from ci_parallel.report.writer import Outlet
from ci_parallel.run.execution import Request, Run
from ci_parallel.system.files import write_all

EXIT_FAILED = 1
EXIT_USAGE = 2


class Session(NamedTuple):
    run: Run
    outcome: Outcome
    outlet: Outlet


def run_session(
    request: Request,
    progress: str = "auto",
    *,
    artifact_name: str = "",
    afterwards: Callable[[Session], Awaitable[None]] | None = None,
) -> int:
    """Returns the exit code. Raises UsageError."""
    # Results only pile up during a run, so looking through them for cycles is time lost.
    gc.freeze()
    gc.set_threshold(50_000, 20, 100)
    return asyncio.run(_conduct(request, progress, artifact_name, afterwards))


async def _conduct(
    request: Request,
    progress: str,
    artifact_name: str,
    afterwards: Callable[[Session], Awaitable[None]] | None,
) -> int:
    with closing(Run(request)) as run, run.interruption.on_signals():
        outlet = Outlet(partial(write_all, sys.stderr.fileno()))
        console = _console(run, outlet, progress)
        workflow = None
        if request.environ.keys() & {
            "GITHUB_OUTPUT",
            "GITHUB_STEP_SUMMARY",
            "GITHUB_ENV",
            "GITHUB_PATH",
        }:
            from ci_parallel.github.workflow import Workflow

            workflow = Workflow(request.environ, run.recorder, outlet, artifact_name)
            run.listeners.append(workflow)
            run.last_check = workflow.check_sizes
        try:
            outcome = await run.execute()
            is_told = workflow.finish(outcome) if workflow else True
            if afterwards:
                await afterwards(Session(run, outcome, outlet))
        except UsageError as error:
            raise UsageError(run.secrets.redact(str(error))) from None
        finally:
            await _flush(outlet, run)
            if console:
                console.close()
        if outcome.status is Status.CANCELLED:
            return 128 + signal.Signals[run.interruption.cause or "SIGINT"]
        if outcome.error and not console and progress != "json":
            print(
                f"error: {disarm(printable(run.secrets.redact(outcome.error.message)))}",
                file=sys.stderr,
            )
        return 0 if outcome.status is Status.COMPLETED and is_told else EXIT_FAILED


def _console(run: Run, outlet: Outlet, progress: str) -> Console | None:
    in_workflow = is_in_workflow(run.request.environ)
    if in_workflow:
        run.secrets.on_mask = lambda value: outlet.write(mask_commands(value, run.request.environ))
    if progress == "json":
        run.line_readers.append(lambda line: outlet.write(disarm_json(line) + b"\n"))
    if progress in ("json", "none"):
        return None

    console: Console
    if in_workflow:
        from ci_parallel.github.log import WorkflowLog

        console = WorkflowLog(outlet, run.recorder, abridges=progress == "auto")
    elif progress == "auto" and sys.stderr.isatty() and os.environ.get("TERM") != "dumb":
        from ci_parallel.report.live import LiveConsole

        console = LiveConsole(outlet, run.recorder)
    else:
        console = Console(outlet, run.recorder, abridges=progress == "auto")
    run.listeners.append(console)
    return console


async def _flush(outlet: Outlet, run: Run) -> None:
    """However slow the reader is, unless a signal has set a deadline."""
    outlet.close()
    pause = 0.0005
    while not outlet.is_flushed and run.interruption.time_left != 0:
        await asyncio.sleep(pause)
        pause = min(2 * pause, 0.05)
