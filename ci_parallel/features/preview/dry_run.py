"""Estimates a run with the real engine and the real runners, without attempting any job.

A job that resume has stored gives its true answer, so the prompts after it can be filled in too.
Every other job ends at once as unknown, and so does each step that reads its result.
"""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import AnyStr

from msgspec import Struct, field

from ci_parallel.core.attempts import AttemptOutput, Usage, shown_request
from ci_parallel.core.errors import Code, NotKnownError, StepError
from ci_parallel.core.events import Event, Notice, StepEnded
from ci_parallel.core.files import Provenance
from ci_parallel.core.results import FailureEntry, Kind, Outcome, Result, Status, jobs_in
from ci_parallel.core.values import Json, describe
from ci_parallel.features.resume.saved_files import RunWorkspace
from ci_parallel.plan.jobs import Job, PreparedJob, Runner
from ci_parallel.plan.steps import Plan
from ci_parallel.runners.prompt.base import PreparedPrompt, estimate_input
from ci_parallel.runners.prompt.usage import priced

_PLAN_ERRORS = (Code.TEMPLATE_ERROR, Code.ITEMS_ERROR, Code.TOO_LARGE, Code.NOT_SELECTED)


class RunnerEstimate(Struct):
    """The totals of the prompts that one runner would be sent."""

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
    """Everything that a dry run has learnt."""

    runners: dict[str, RunnerEstimate] = field(default_factory=dict)
    reused: int = 0
    # The key and the request of the first prompt that would be sent.
    first: tuple[str, Json] | None = None
    # The keys of the steps with prompts that cannot be filled in yet.
    not_known: list[str] = field(default_factory=list)
    errors: Sequence[FailureEntry] = ()
    notices: dict[Notice, None] = field(default_factory=dict)
    # The jobs that would start or be reused, in plan order.
    jobs: Sequence[Result] = ()

    def add_outcome(self, outcome: Outcome) -> None:
        """Keeps the jobs, and the failures that a real run would have too."""
        self.jobs = [job for job in jobs_in(outcome.steps) if job.status is Status.COMPLETED]
        self.errors = [
            failure for failure in outcome.failures if failure.error.code in _PLAN_ERRORS
        ]


class EstimateListener:
    """Adds the notices, the reused prompts and the unknown prompts to the estimate."""

    def __init__(self, estimate: Estimate, plan: Plan) -> None:
        self._estimate = estimate
        steps = list(plan.walk())
        self._with_prompts = {
            step.id for step in steps if any(inner.kind is Kind.PROMPT for inner in step.walk())
        }

    def __call__(self, event: Event) -> None:
        if isinstance(event, Notice):
            self._estimate.notices[event] = None
        if not isinstance(event, StepEnded):
            return
        result = event.result
        self._estimate.reused += (
            result.kind is Kind.PROMPT and result.is_reused and not result.rounds.results
        )
        if result.is_unknown and result.skip_reason is not None and not result.rounds.results:
            if result.skip_reason:
                self._estimate.notices[Notice(result.skip_reason)] = None
            was_counted = event.request is not None or result.attempts > 0
            if result.step_id in self._with_prompts and not was_counted:
                self._estimate.not_known.append(result.key)


class CountingRunner:
    """Prepares each job as the real runner does, counts it if it is a prompt, and never runs it."""

    def __init__(self, runner: Runner, estimate: Estimate) -> None:
        self._runner = runner
        self._estimate = estimate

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
        return _NotAttempted(prepared)

    def _count(self, prompt: PreparedPrompt) -> None:
        estimate, config = self._estimate, prompt.runner.config
        estimate.first = estimate.first or (prompt.job.key, shown_request(prompt.request))
        total = estimate.runners.setdefault(
            config.name, RunnerEstimate(config.settings.get("price"), is_agent=not prompt.pure)
        )
        total.prompts += 1
        total.input_tokens += estimate_input(prompt)
        cap, most = prompt.cap, total.most_output_tokens
        total.most_output_tokens = None if cap is None or most is None else most + cap


class _NotAttempted(PreparedJob):
    def __init__(self, job: PreparedJob) -> None:
        super().__init__(job.request)
        self._job = job

    async def run(self, attempt: AttemptOutput) -> None:
        await self._job.preview(attempt)
        raise NotKnownError


class DryWorkspace(RunWorkspace):
    """Writes nothing. A file that is missing may be one that an earlier step would write."""

    def save(
        self, path: str, chunks: Iterable[bytes], provenance: Provenance | None = None
    ) -> None:
        pass

    def _read(self, path: str, read: Callable[[Path], AnyStr]) -> AnyStr:
        if not self._inside(path, "read").exists():
            raise NotKnownError(f"there is no file {describe(path)} yet")
        return super()._read(path, read)
