"""What all agents that run on this machine share: they may change files, and they fail alike."""

from abc import abstractmethod
from functools import partial
from pathlib import Path

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import AttemptOutput
from ci_parallel.core.structs import replace
from ci_parallel.core.usage import Usage
from ci_parallel.runners.prompt.agent_reports import Report
from ci_parallel.runners.prompt.base import Answer, PreparedPrompt, PromptRunner
from ci_parallel.runners.prompt.endings import Ending, ending_of
from ci_parallel.runners.prompt.provider_errors import is_key_rejected, is_quota_spent, quota_error
from ci_parallel.runners.shell.process import directory
from ci_parallel.system.git import read_file_times
from ci_parallel.system.tasks import in_thread

# The tools replace the providers' error codes with sentences of their own.
_QUOTA_SENTENCES = (
    "check your plan and billing",
    "exhausted your daily quota",
    "quota will reset after",
    "hit your usage limit",
    "usage limit reached",
)
_ENDING_CODES = {Ending.FILTER: Code.REFUSED, Ending.LENGTH: Code.TRUNCATED}


class LocalAgent(PromptRunner):
    @abstractmethod
    async def work(self, prepared: PreparedPrompt, where: str, attempt: AttemptOutput) -> Answer:
        """As `ask`, in the directory `where`."""

    async def ask(self, prepared: PreparedPrompt, attempt: AttemptOutput) -> Answer:
        attempt.usage = Usage()
        where = directory(prepared.job.scope)
        times = partial(read_file_times, Path(where).resolve(), self.services.environ)
        # From before the first attempt, since a later one may find its edits made already.
        before = prepared.files_before = prepared.files_before or await in_thread(times)
        answer = await self.work(prepared, where, attempt)
        has_edits = (await in_thread(times)).differs_from(before, self.services.is_own_file)
        attempt.changed_files = has_edits and prepared.job.spec.reuse is not False
        if attempt.changed_files and prepared.job.spec.reuse:
            self.warn_once(
                f"files changed while '{self.config.name}' was at work, so such replies will "
                "not be reused: that would not make the edits again"
            )
        return replace(answer, has_edits=has_edits)

    def ending_failure(self, report: Report) -> StepError | None:
        """A run with structured output ends on a tool call."""
        reason = report.finish_reason
        if reason and ending_of(reason) not in (Ending.NORMAL, Ending.TOOL):
            return self.failure(replace(report, error=f"its reply ended with '{reason}'"))
        return None

    def failure(self, report: Report) -> StepError:
        error = report.error or ""
        said = self.services.secrets.excerpt(error)
        if is_key_rejected(report.status, error):
            return StepError(Code.AUTH, f"the key of '{self.config.name}' was rejected: {said}")
        if is_out_of_quota(report.status, error):
            return quota_error(self.config, said)
        code = _ENDING_CODES.get(ending_of(report.finish_reason), Code.AGENT_FAILED)
        outage = report.status is not None and (report.status == 429 or report.status >= 500)
        return StepError(
            code, f"the agent reported an error: {said}", transient=True, outage=outage
        )


def is_out_of_quota(status: int | None, error: str) -> bool:
    is_spent = any(sentence in error.lower() for sentence in _QUOTA_SENTENCES)
    return is_spent or is_quota_spent(status, error)
