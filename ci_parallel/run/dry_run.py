"""Carries out a dry run, with the same scheduler and features as a real one."""

import asyncio
from contextlib import closing
from pathlib import Path

from ci_parallel.core.errors import UsageError
from ci_parallel.core.events import Notice
from ci_parallel.core.text import printable
from ci_parallel.engine.context import EngineContext, Mode
from ci_parallel.engine.scheduler import Scheduler
from ci_parallel.features.preview.dry_run import CountingRunner, Estimate, EstimateListener
from ci_parallel.features.preview.wording import (
    Outline,
    describe_errors,
    describe_estimate,
    describe_jobs,
)
from ci_parallel.features.resume.answers import AnswerPool
from ci_parallel.features.resume.carried import Reusable
from ci_parallel.features.resume.runner import ReusingRunner
from ci_parallel.features.shards.division import ShardDivision
from ci_parallel.features.worktrees.history import read_applies
from ci_parallel.run.context import RunContext, make_checkout_watch, make_services, timings_for
from ci_parallel.run.features import Features, item_reader, job_runners
from ci_parallel.run.selecting import Choice
from ci_parallel.runners.dispatch import Dispatcher
from ci_parallel.runners.services import Services
from ci_parallel.system.logs import LOGS, Logs
from ci_parallel.system.signals import Interruption
from ci_parallel.templates.expressions import UNSET_IS_UNKNOWN


async def dry_run(context: RunContext) -> tuple[str, UsageError | None]:
    """Returns the text to print, and an error that lists what would fail a real run.

    It writes only to the run's temporary directory. Raises UsageError.
    """
    request, secrets, estimate = context.request, context.secrets, Estimate()
    try:
        names = context.plan_names()
    except UsageError:  # a dry run need not have the real run's environment
        names = context.names
    logs = Logs(Path(context.scratch.directory), lambda name, error: None)
    (logs.directory / LOGS).mkdir()
    with closing(Interruption()) as interruption:
        listener = EstimateListener(estimate, context.loaded.plan)
        services = make_services(context, logs, interruption.grace, listener)
        # With timings, a shard's items are not every Nth, so the outline shows no division.
        division = ShardDivision(request.shard) if request.shard and not request.timings else None
        outline = Outline(item_reader(services), request.workspace, division)
        try:
            lines = await outline.lines(context.loaded, request.source.name, names)
            if not request.merge:  # what follows the shards depends on their results
                await _simulate(estimate, context, services)
        finally:
            await asyncio.gather(services.processes.close(), services.closing.aclose())
    lines += describe_jobs(estimate, secrets.excerpt, is_partial=request.is_partial)
    lines += describe_estimate(estimate)
    fatal = describe_errors([failure for failure in estimate.errors if not failure.tolerated])
    error = UsageError(secrets.redact("\n".join(fatal))) if fatal else None
    return printable(secrets.redact("\n".join(lines))), error


async def _simulate(estimate: Estimate, context: RunContext, services: Services) -> None:
    """Schedules the plan with a runner that only counts the jobs, and fills in the estimate."""
    request, plan = context.request, context.loaded.plan
    reusable, runs = Reusable(context.scratch, context.output.encoder), request.resumed_runs()
    answers = reusable.read(*runs)
    pool = AnswerPool(answers, plan, resumes=True) if answers else None
    dispatcher = Dispatcher(
        services, job_runners(request, services), context.key_names.add, sends_prompts=False
    )
    checkout = make_checkout_watch(context)
    features = Features(
        request,
        plan,
        services,
        Mode.DRY,
        ReusingRunner(dispatcher, pool, checkout, services, context.loaded),
        pool,
        [change for run in runs for change in read_applies(run)],
    )
    engine_context = EngineContext(
        names={**context.names, UNSET_IS_UNKNOWN: True},
        runner=CountingRunner(features.runner, estimate),
        read_items=item_reader(services),
        emit=services.emit,
        mode=Mode.DRY,
        masking=context.masking,
        completed_before=reusable.completed,
    )
    choice = Choice(context, services.emit)
    extensions = features.extensions(None, timings_for(request)[0], choice.selection)
    await features.before_first_step()
    estimate.add_outcome(await Scheduler(plan, engine_context, extensions).run())
    if failure := choice.failure():
        raise UsageError(failure.message)
    estimate.notices |= dict.fromkeys(map(Notice, dispatcher.unset))
