"""Wraps a runner, so that a command with `output_schema: findings` may print SARIF."""

from functools import partial
from pathlib import Path

from ci_parallel.core.attempts import AttemptOutput
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.results import Kind
from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_utf8, whole
from ci_parallel.core.values import listing, to_text
from ci_parallel.features.review.gathering import FINDINGS_SCHEMA, FOUND_SOMETHING
from ci_parallel.features.review.sarif_input import ToolReport, read_sarif, sarif_in
from ci_parallel.plan.jobs import Job, PreparedJob, Runner, WrappingJob
from ci_parallel.plan.specs import FindingsSpec
from ci_parallel.plan.steps import Plan, Step
from ci_parallel.runners.services import Services
from ci_parallel.runners.shell.process import directory
from ci_parallel.system.tasks import in_thread

_MOST_NAMED = 3


class LinterRunner:
    """Turns the SARIF into findings at once, while its paths and fixes match the files."""

    def __init__(self, runner: Runner, services: Services, plan: Plan) -> None:
        self._runner = runner
        self._services = services
        specs = (job.details for job in plan.jobs() if isinstance(job.details, FindingsSpec))
        # The ids of the jobs whose findings a `fail_on` judges.
        self._judged = {id(job) for spec in specs if spec.fail_on for job in spec.jobs}

    def prepare(self, job: Job) -> PreparedJob:
        if not is_linter(job.step):
            return self._runner.prepare(job)
        command = self._runner.prepare(replace(job, step=replace(job.step, schema=None)))
        return _Linting(job, command, self._services, is_judged=id(job.step.body) in self._judged)


def is_linter(step: Step) -> bool:
    return step.kind is Kind.RUN and bool(step.schema and step.schema.document is FINDINGS_SCHEMA)


class _Linting(WrappingJob):
    def __init__(
        self, job: Job, command: PreparedJob, services: Services, *, is_judged: bool
    ) -> None:
        super().__init__(command)
        self._job = job
        self._services = services
        self._is_judged = is_judged

    async def run(self, attempt: AttemptOutput) -> None:
        try:
            await self.inner.run(attempt)
        except StepError as error:
            report = await self._convert(attempt) if error.failure.code is Code.EXIT_CODE else None
            has_found = report and report.findings and attempt.process.exit_code == FOUND_SOMETHING
            # The verdict is then that of `fail_on`, which may leave out what the change did not do.
            if not (has_found and self._is_judged):
                raise
        else:
            if not await self._convert(attempt):
                self._check(attempt)

    def _check(self, attempt: AttemptOutput) -> None:
        """A stored result that fails the schema is no answer, so the command then runs again."""
        try:
            attempt.check(self._job.step.schema)
        except StepError as error:
            error.transient, error.free_retry = True, self.is_reused
            raise

    async def _convert(self, attempt: AttemptOutput) -> ToolReport | None:
        """Puts the findings in the place of SARIF, if that is the response. Raises StepError."""
        document = sarif_in(whole(attempt.response or ""))
        if document is None:
            return None
        scope, excerpt = self._job.scope, self._services.secrets.excerpt
        try:
            stderr = whole(attempt.process.stderr or "")
            read = partial(read_sarif, document, stderr, scope.files.root, Path(directory(scope)))
            report = await in_thread(read)
        except ValueError as error:
            raise StepError(Code.SCHEMA_MISMATCH, f"the output is no review: {error}") from None
        # The version tells that the lines are those of the checkout, whatever the job was shown.
        attempt.given_output = (output := {"findings": report.findings, "sarif": "2.1.0"},)
        attempt.response = self._services.scratch.text_of(to_utf8(to_text(output)))
        if report.errors:
            said = listing([excerpt(error, 200) for error in report.errors], _MOST_NAMED)
            raise StepError(Code.BAD_REPORT, f"the tool says that it failed: {said}")
        if report.warnings:
            said = listing([excerpt(warning, 200) for warning in report.warnings], _MOST_NAMED)
            self._services.emit(Notice(f"{self._job.key}: the tool warns: {said}", True))
        return report
