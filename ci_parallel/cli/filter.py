"""A run in a pipeline: its jobs' stdout is ours, and it ends when its reader does."""

import asyncio
import os
import select
import stat
import sys
from collections.abc import Callable
from contextlib import closing, suppress
from functools import partial

from ci_parallel.cli.foreground import exit_code_of, flush, run_reporting_bugs
from ci_parallel.core.defaults import EXIT_FAILED
from ci_parallel.core.errors import UsageError
from ci_parallel.report.in_order import InOrder
from ci_parallel.report.writer import BackgroundWriter
from ci_parallel.run.context import open_context
from ci_parallel.run.execution import Run
from ci_parallel.run.request import RunRequest
from ci_parallel.system.files import reason, write_all
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.signals import Interruption
from ci_parallel.system.tasks import in_thread


def run_as_filter(request: RunRequest) -> int:
    """Returns the exit code. Raises UsageError."""
    return run_reporting_bugs(_run(request), request)


async def _run(request: RunRequest) -> int:
    secrets, loop = Secrets(), asyncio.get_running_loop()
    with (
        open_context(request, secrets) as context,
        closing(Interruption(request.stop_deadline)) as interruption,
        interruption.on_signals(),
    ):

        def stop() -> None:
            if not interruption.cause:
                interruption.request("SIGPIPE")

        stdout = _Stdout(partial(loop.call_soon_threadsafe, stop))
        writer = BackgroundWriter(stdout.write)
        watching = asyncio.ensure_future(_when_unread(stop))
        try:
            outcome = await Run(
                context, interruption, listeners=[InOrder(writer, secrets)]
            ).execute()
        except UsageError as error:
            raise UsageError(secrets.redact(str(error))) from None
        finally:
            watching.cancel()
            await flush(writer, interruption)
        if problem := writer.lost or (stdout.error and reason(stdout.error)):
            print(f"error: cannot write to stdout: {problem}", file=sys.stderr)
            return EXIT_FAILED
        # A signal may have cut the output short after the last job.
        return exit_code_of(outcome, interruption, is_cut_short=not writer.is_flushed)


class _Stdout:
    error: OSError | None = None

    def __init__(self, on_error: Callable[[], object]) -> None:
        self._on_error = on_error

    def write(self, data: bytes) -> None:
        try:
            write_all(sys.stdout.fileno(), data)
        except OSError as error:
            self.error = None if isinstance(error, BrokenPipeError) else error
            with suppress(RuntimeError):  # the loop has closed
                self._on_error()
            raise


async def _when_unread(action: Callable[[], None]) -> None:
    if await in_thread(_wait_until_unread):
        action()


def _wait_until_unread() -> bool:
    """True once stdout's reader has gone. Waiting for our next write to fail could take long."""
    if not stat.S_ISFIFO(os.fstat(sys.stdout.fileno()).st_mode):
        return False
    watch = select.poll()
    watch.register(sys.stdout, 0)
    return any(events & (select.POLLERR | select.POLLHUP) for _, events in watch.poll())
