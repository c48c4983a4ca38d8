"""A dry run: the real engine and the real runners, but no job is ever attempted.

A job that resume has stored gives its true answer, so the prompts after it can be filled in too.
Every other job ends at once as unknown, and so does each step that reads its result.
"""

import asyncio
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import closing
from pathlib import Path
from typing import NoReturn

from msgspec import Struct, field

from ci_parallel.core.errors import Code, NotKnownError, StepError
from ci_parallel.core.events import Event, Notice, StepEnded
from ci_parallel.core.files import Files
from ci_parallel.core.results import AttemptOutput, Changes, FailureEntry, Kind, shown
from ci_parallel.core.usage import Usage
from ci_parallel.core.values import Json, describe, to_text
from ci_parallel.engine.context import EngineContext, Items
from ci_parallel.engine.scheduler import Scheduler
from ci_parallel.features.items.sources import ItemReader
from ci_parallel.features.resume.answers import AnswerPool, StoredStep
from ci_parallel.features.resume.carried import Reusable
from ci_parallel.features.resume.runner import ReusingRunner
from ci_parallel.features.worktrees.contract import Merge, StartingPoint, Worktrees
from ci_parallel.features.worktrees.history import read_applies
from ci_parallel.plan.jobs import Job, PreparedJob, Runner, Scope
from ci_parallel.plan.steps import ItemsOfDiff, Source, SourceKind, Step, WorktreeSpec
from ci_parallel.run.context import RunContext
from ci_parallel.run.services import (
    make_checkout_watch,
    make_dispatcher,
    make_services,
    make_worktrees,
    timings_for,
    with_cache,
)
from ci_parallel.runners.prompt.base import PreparedPrompt, estimate_input
from ci_parallel.runners.prompt.usage import priced
from ci_parallel.runners.services import Services
from ci_parallel.system.logs import LOGS, Logs
from ci_parallel.system.signals import Interruption
from ci_parallel.templates.expressions import UNSET_IS_UNKNOWN

_PLAN_ERRORS = (Code.TEMPLATE_ERROR, Code.ITEMS_ERROR, Code.TOO_LARGE)


class RunnerEstimate(Struct):
    """For the prompts that one runner would be sent."""

    price: Json
    # An agent adds its own prompts and turns, so its tokens cannot be told.
    is_agent: bool
    prompts: int = 0
    input_tokens: int = 0
    # None if a prompt sets no `max_tokens`.
    most_output_tokens: int | None = 0

    def cost(self, output_tokens: int) -> float | None:
        return priced(Usage(self.input_tokens, output_tokens), self.price).cost_usd


class Estimate(Struct):
    runners: dict[str, RunnerEstimate] = field(default_factory=dict)
    reused: int = 0
    # The key and the request of the first prompt that would be sent.
    first: tuple[str, Json] | None = None
    # The keys of the steps with prompts that cannot be filled in yet.
    not_known: list[str] = field(default_factory=list)
    errors: Sequence[FailureEntry] = ()
    notices: dict[Notice, None] = field(default_factory=dict)


async def estimate(context: RunContext) -> Estimate:
    """Writes only to the run's temporary directory. Raises UsageError."""
    found, request = Estimate(), context.request
    logs = Logs(Path(context.scratch.directory), lambda name, error: None)
    (logs.directory / LOGS).mkdir()
    reusable = Reusable(context.scratch, context.output.encoder)
    runs = request.resumed_runs()
    answers = reusable.read(*runs)
    pool = AnswerPool(answers, context.loaded.plan, resumes=True) if answers else None
    listener = _Listener(found, context)

    with closing(Interruption()) as interruption:
        services = make_services(context, logs, interruption.grace, listener)
        dispatcher = make_dispatcher(context, services, sends_prompts=False)
        checkout = make_checkout_watch(context)
        runner = ReusingRunner(dispatcher, pool, checkout, services, context.loaded.inputs)
        engine_context = EngineContext(
            names={**context.names, UNSET_IS_UNKNOWN: True},
            runner=_CountingRunner(with_cache(runner, context, services, lambda _: None), found),
            sources=_LenientItemReader(services),
            emit=listener,
            on_variables=context.secrets.add_from,
            worktrees=_NoWorktrees(await _for_look_up(context, services, pool, runs)),
            redact=context.secrets.redact,
            excerpt=context.secrets.excerpt,
            completed_before=reusable.completed,
            shard=request.shard,
            timings=timings_for(request)[0],
            is_real=False,
            is_dry_run=True,
        )
        try:
            outcome = await Scheduler(context.loaded.plan, engine_context).run()
        finally:
            await asyncio.gather(services.processes.close(), services.closing.aclose())
    found.errors = [one for one in outcome.failures if one.error.code in _PLAN_ERRORS]
    found.notices |= dict.fromkeys(map(Notice, dispatcher.unset))
    return found


class _Listener:
    def __init__(self, found: Estimate, context: RunContext) -> None:
        self._found = found
        steps = list(context.loaded.plan.walk())
        self._with_prompts = {
            step.id for step in steps if any(one.kind is Kind.PROMPT for one in step.walk())
        }

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            self._found.notices[event] = None
        if not isinstance(event, StepEnded):
            return
        result = event.result
        self._found.reused += (
            result.kind is Kind.PROMPT and result.is_reused and not result.round_results
        )
        if result.is_unknown and result.skip_reason is not None and not result.round_results:
            if result.skip_reason:
                self._found.notices[Notice(result.skip_reason)] = None
            was_counted = event.request is not None or result.attempts > 0
            if result.step_id in self._with_prompts and not was_counted:
                self._found.not_known.append(result.key)


class _CountingRunner:
    def __init__(self, runner: Runner, found: Estimate) -> None:
        self._runner = runner
        self._found = found

    def prepare(self, job: Job) -> PreparedJob:
        try:
            prepared = self._runner.prepare(job)
        except StepError as error:
            if error.failure.code in _PLAN_ERRORS:
                raise
            raise NotKnownError(str(error)) from None
        if prepared.is_reused:
            return prepared
        if isinstance(prepared, PreparedPrompt):
            self._count(prepared)
        return _NotAttempted(prepared.request)

    def _count(self, prompt: PreparedPrompt) -> None:
        found, config = self._found, prompt.runner.config
        found.first = found.first or (prompt.job.key, shown(prompt.request))
        total = found.runners.setdefault(
            config.name, RunnerEstimate(config.settings.get("price"), is_agent=not prompt.pure)
        )
        total.prompts += 1
        total.input_tokens += estimate_input(prompt)
        cap, most = prompt.cap, total.most_output_tokens
        total.most_output_tokens = None if cap is None or most is None else most + cap


class _NotAttempted(PreparedJob):
    async def run(self, attempt: AttemptOutput) -> None:
        raise NotKnownError


class _LenientItemReader(ItemReader):
    def read_stdin(self, settings: Json) -> NoReturn:
        raise NotKnownError("a dry run does not read stdin")

    def read_files(self, root: Path, kind: SourceKind, argument: Json) -> Items:
        for path in Source(kind, argument).arguments_of(SourceKind.FILE):
            if not (root / to_text(path)).exists():
                raise NotKnownError(f"there is no file {describe(path)} yet")
        return super().read_files(root, kind, argument)

    async def read_diff(self, root: Path, settings: Json) -> ItemsOfDiff:
        try:
            return await super().read_diff(root, {**settings, "may_fetch": False})
        except StepError as error:
            raise NotKnownError(str(error)) from None


async def _for_look_up(
    context: RunContext, services: Services, pool: AnswerPool | None, runs: Sequence[Path]
) -> Worktrees | None:
    applies = [one for run in runs for one in read_applies(run)]
    if pool and (worktrees := make_worktrees(context, services, pool, applies, lambda _: None)):
        await worktrees.recover()
        return worktrees
    return None


class _NoWorktrees:
    """Finds the steps that resume would reuse. The others read the workspace itself."""

    def __init__(self, real: Worktrees | None) -> None:
        self._real = real

    def starting_point(self, key: str, files: Files) -> "_InPlace":
        return _InPlace(files, self._real.starting_point(key, files) if self._real else None)

    async def begin_merge(self, key: str, files: Files, patches: Collection[Changes]) -> Merge:
        raise NotKnownError


class _InPlace:
    def __init__(self, files: Files, real: StartingPoint | None) -> None:
        self.files = files
        self.env = {"GITHUB_WORKSPACE": str(files.root)}
        self._real = real

    async def look_up(self, key: str, step: Step, scope: Scope) -> tuple[str, StoredStep | None]:
        return await self._real.look_up(key, step, scope) if self._real else ("", None)

    async def check_out(self, spec: WorktreeSpec, patches: Mapping[str, Changes]) -> "_InPlace":
        return self

    def failed(self, files: Iterable[str]) -> None:
        pass

    async def collect(
        self, key: str, allow: Sequence[str] | None, deny: Sequence[str]
    ) -> tuple[Changes, str | None]:
        return Changes((), ""), None

    async def remove(self) -> None:
        pass
