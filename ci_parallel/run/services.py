"""Makes what a real run and a dry run both need."""

import os
from contextlib import AsyncExitStack
from pathlib import Path

from ci_parallel.core.events import Listener, Notice
from ci_parallel.features.resume.checkouts import CheckoutWatch
from ci_parallel.features.shards.timings import Timings, read_timings
from ci_parallel.github.commands import is_withheld_from_jobs
from ci_parallel.run.context import RunContext
from ci_parallel.run.request import RunRequest
from ci_parallel.runners.services import BackgroundOutput, Services, SlotNumbers
from ci_parallel.system.files import DRAFT_PREFIX
from ci_parallel.system.http.client import HttpClient
from ci_parallel.system.logs import Logs
from ci_parallel.system.process.manager import Processes
from ci_parallel.system.signals import Grace


def make_services(context: RunContext, logs: Logs, grace: Grace, emit: Listener) -> Services:
    request = context.request

    def is_own_file(path: str) -> bool:
        is_in_output = Path(path).is_relative_to(context.output.path.resolve())
        return is_in_output or path in context.files.saved or DRAFT_PREFIX in path

    return Services(
        workspace=context.files.root,
        environ=request.environ,
        inheritable={
            os.fsencode(name): os.fsencode(value)
            for name, value in request.environ.items()
            if not is_withheld_from_jobs(name)
        },
        key_variables=context.key_names,
        processes=Processes(context.scratch, grace, owns_process=request.owns_process),
        http=HttpClient(request.environ),
        scratch=context.scratch,
        secrets=context.secrets,
        logs=logs,
        grace=grace,
        emit=emit,
        closing=AsyncExitStack(),
        background=BackgroundOutput(),
        is_own_file=is_own_file,
        slots=SlotNumbers(),
        is_shard=request.shard is not None,
        display=request.display,
        has_command_files=request.has_command_files,
    )


def make_checkout_watch(context: RunContext) -> CheckoutWatch:
    request, files = context.request, context.files
    # The plan's file does not count: a job is matched by its own request, so an edit elsewhere in
    # the plan must not keep it from being reused.
    paths = (*request.own_paths(), *filter(None, [request.source.path]))
    own = tuple(f"{(request.workspace / path).resolve()}/" for path in paths)
    return CheckoutWatch(
        files,
        request.environ,
        is_own_file=lambda path: f"{path}/".startswith(own) or DRAFT_PREFIX in path,
        is_left_over=files.is_left_from_earlier_run if files.history else None,
        has_reuse=any(job.reuse for job in context.loaded.plan.jobs()),
    )


def timings_for(request: RunRequest) -> tuple[Timings | None, list[Notice]]:
    """Reads the timings that the request names, and returns them with a notice about them."""
    if request.timings is None:
        return None, []
    timings, notice = read_timings(request.workspace / request.timings, str(request.timings))
    return timings, [notice]
