"""Makes the services and the runners of a run, or of a dry run."""

import os
from collections.abc import Callable, Sequence
from contextlib import AsyncExitStack
from pathlib import Path

from ci_parallel.core.events import Listener, Notice
from ci_parallel.core.results import Kind
from ci_parallel.features.artifacts.keeping import Artifacts
from ci_parallel.features.cache.runner import Cache, CachingRunner
from ci_parallel.features.preview.mock import MockingRunner
from ci_parallel.features.resume.answers import AnswerPool, StoredChange
from ci_parallel.features.resume.checkouts import CheckoutWatch
from ci_parallel.features.review.step import FindingsRunner
from ci_parallel.features.shards.timings import Timings, read_timings
from ci_parallel.features.worktrees.history import History, Recognition
from ci_parallel.features.worktrees.service import GitWorktrees
from ci_parallel.github.commands import is_withheld_from_jobs
from ci_parallel.plan.jobs import Runner
from ci_parallel.run.context import RunContext
from ci_parallel.run.request import RunRequest
from ci_parallel.runners.dispatch import Dispatcher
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
        job_environ={
            os.fsencode(name): os.fsencode(value)
            for name, value in request.environ.items()
            if name not in context.key_names and not is_withheld_from_jobs(name)
        },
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


def make_dispatcher(context: RunContext, services: Services, *, sends_prompts: bool) -> Dispatcher:
    others: dict[Kind, Runner] = {}
    if any(step.kind is Kind.FINDINGS for step in context.loaded.plan.walk()):
        others[Kind.FINDINGS] = FindingsRunner(services, is_mock=context.request.is_mock)
    return Dispatcher(services, others, sends_prompts=sends_prompts)


def make_checkout_watch(context: RunContext) -> CheckoutWatch:
    request, files = context.request, context.files
    # A job is matched by its own request, so an edit elsewhere in the plan need not count.
    paths = (*request.own_paths(), *filter(None, [request.source.path]))
    own = tuple(f"{(request.workspace / path).resolve()}/" for path in paths)
    return CheckoutWatch(
        files,
        request.environ,
        is_own_file=lambda path: f"{path}/".startswith(own) or DRAFT_PREFIX in path,
        is_left_over=files.is_left_from_earlier_run if files.history else None,
        has_reuse=any(job.reuse for job in context.loaded.plan.jobs()),
    )


def make_worktrees(
    context: RunContext,
    services: Services,
    pool: "AnswerPool | None",
    applies: "Sequence[StoredChange]",
    save_applies: "Callable[[Sequence[StoredChange]], None]",
) -> "GitWorktrees | None":
    """None for a plan that needs none. `applies` are those of earlier runs."""
    request, steps = context.request, list(context.loaded.plan.walk())
    has_apply = any(step.kind is Kind.APPLY for step in steps)
    if not (has_apply or any(step.worktree for step in steps)):
        return None

    history = History(applies, save_applies, services.workspace, resumes=bool(request.resume))
    # The shell may have sent our output to a file in the workspace.
    logs = [
        path for name in ("stdout", "stderr") if (path := Path("/dev", name).resolve()).is_file()
    ]
    plans = [request.workspace / request.source.path] if request.source.path else []
    incidental = [os.path.relpath(path.resolve(), services.workspace) for path in (*plans, *logs)]
    worktrees = GitWorktrees(
        services,
        [*request.own_paths(), *logs],
        pool,
        Recognition(history, incidental) if has_apply else None,
        is_real=not (request.is_mock or context.is_dry_run),
    )
    services.closing.push_async_callback(worktrees.close)
    return worktrees


def make_mock(dispatcher: Dispatcher) -> Runner:

    return MockingRunner(dispatcher)


def with_cache(
    runner: Runner, context: RunContext, services: Services, listen: Callable[[Listener], None]
) -> Runner:
    """The same runner, for a plan that has no `cache`."""
    if not context.loaded.plan.has_cache:
        return runner

    cache = Cache(context.request, services)
    services.closing.push_async_callback(cache.close)
    listen(cache.on_event)
    return CachingRunner(runner, cache)


def make_artifacts(context: RunContext, emit: Listener) -> "Artifacts | None":
    if not any(step.artifacts for step in context.loaded.plan.walk()):
        return None

    return Artifacts(context, emit)


def timings_for(request: RunRequest) -> "tuple[Timings | None, list[Notice]]":
    if request.timings is None:
        return None, []

    timings, notice = read_timings(request.workspace / request.timings, str(request.timings))
    return timings, [notice]
