"""`--mock`: each prompt is filled in, and then answered with a placeholder."""

from ci_parallel.core.bounds import PLACEHOLDER
from ci_parallel.core.results import AttemptOutput
from ci_parallel.core.values import to_text
from ci_parallel.plan.jobs import Job, PreparedJob, Runner
from ci_parallel.runners.prompt.base import PreparedPrompt


class MockingRunner:
    """No job gets a fingerprint from it, so no later run can reuse a result."""

    def __init__(self, runner: Runner) -> None:
        self._runner = runner

    def prepare(self, job: Job) -> PreparedJob:
        prepared = self._runner.prepare(job)
        return _Mocked(prepared) if isinstance(prepared, PreparedPrompt) else prepared


class _Mocked(PreparedJob):
    """Under no runner's limit and no budget, since nothing is sent."""

    def __init__(self, prompt: PreparedPrompt) -> None:
        super().__init__(prompt.request)
        self.runner_name = prompt.runner_name
        self._prompt = prompt

    async def run(self, attempt: AttemptOutput) -> None:
        attempt.response = f"A {PLACEHOLDER} answer."
        if schema := self._prompt.schema:
            # It imports jsonschema, which only a plan with a schema should wait for.
            from ci_parallel.features.preview.placeholders import placeholder_for

            attempt.given_output = (placeholder_for(schema),)
            attempt.response = to_text(attempt.given_output[0])
        self._prompt.keep_conversation(attempt)
