"""An agent's command-line tool: the prompt goes in on stdin, and the reply comes out on stdout."""

from functools import partial
from pathlib import Path

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import AttemptOutput, Kind, Usage
from ci_parallel.core.shapes import ARGV, VARIABLE, RunnerType, choice
from ci_parallel.core.templates.shell.script import argument
from ci_parallel.core.text import whole
from ci_parallel.runners.prompt.agent_reports import Report, gemini_failure, read_report
from ci_parallel.runners.prompt.base import Answer, PreparedPrompt, PromptRunner
from ci_parallel.runners.prompt.endings import Ending, ending_of
from ci_parallel.runners.prompt.provider_errors import is_key_rejected, is_quota_spent, quota_error
from ci_parallel.runners.services import Config, Services
from ci_parallel.runners.shell.process import Execution, directory, encoded, environment, exit_error
from ci_parallel.system.git import take_snapshot
from ci_parallel.system.process.manager import Command
from ci_parallel.system.tasks import in_thread

RUNNER_TYPE = RunnerType(
    Kind.PROMPT,
    {
        "command": ARGV,
        "format": choice("text", "claude", "codex", "gemini"),
        "api_key_env": VARIABLE,
    },
    required=("command",),
    knows_cost=lambda settings: settings.get("format") == "claude",
)

_GEMINI_AUTH_EXIT = 41
_JSON_FLAGS = {
    "claude": "--output-format json",
    "codex": "--json",
    "gemini": "--output-format json",
}
_OWN_SESSION_FLAGS = frozenset(
    {"--no-session-persistence", "--resume", "-r", "--continue", "--session-id"}
)
# The tools replace the providers' error codes with sentences of their own.
_QUOTA_SENTENCES = (
    "check your plan and billing",
    "exhausted your daily quota",
    "quota will reset after",
    "hit your usage limit",
    "usage limit reached",
)
_ENDING_CODES = {Ending.FILTER: Code.REFUSED, Ending.LENGTH: Code.TRUNCATED}


class CommandRunner(PromptRunner):
    def __init__(self, config: Config, services: Services) -> None:
        super().__init__(config, services)
        self._argv = [argument(word) for word in config.settings["command"]]
        self._format = config.text("format", "text")
        # The latest report of each session, without its text.
        self._sessions: dict[str, Report] = {}

    async def ask(self, prepared: PreparedPrompt, attempt: AttemptOutput) -> Answer:
        attempt.usage = Usage()
        where = directory(prepared.job.scope)
        if prepared.job.spec.reuse is False:
            return await self._run(prepared, where, attempt)
        snapshot = partial(take_snapshot, Path(where).resolve(), self.services.environ)
        # From before the first attempt, since a later one may find its edits made already.
        before = prepared.files_before = prepared.files_before or await in_thread(snapshot)
        answer = await self._run(prepared, where, attempt)
        after = await in_thread(snapshot)
        attempt.changed_files = after.differs_from(before, self.services.is_own_file)
        if attempt.changed_files and prepared.job.spec.reuse:
            self.warn_once(
                f"files changed while '{self.config.name}' was at work, so such replies will "
                "not be reused: that would not make the edits again"
            )
        return answer

    async def _run(self, prepared: PreparedPrompt, where: str, attempt: AttemptOutput) -> Answer:
        printed = AttemptOutput()
        execution = Execution(prepared.job.key, self.services, obeys_masks=False)
        forked = self._session_to_fork(prepared, where)
        try:
            code = await execution.run(self._command(prepared, where, forked), printed)
        finally:
            attempt.log_file = printed.log_file
        report = read_report(self._format, whole(printed.response or ""))
        if self._format == "gemini" and code and report.error is None:
            failure = gemini_failure(whole(printed.stderr or "")) or report
            report = failure._replace(usage=report.usage)
        attempt.usage = self._own_usage(report, forked)

        if self._format == "gemini" and code == _GEMINI_AUTH_EXIT:
            report = report._replace(error=report.error or "", status=401)
        if report.error is not None:
            raise self._failure(report)
        if code:
            raise exit_error(code, printed.stderr, self.services.secrets)
        if report.text is None:
            message = f"the output is not a finished reply in the format '{self._format}'"
            raise StepError(
                Code.BAD_REPLY, f"{message}; does `command` have {_JSON_FLAGS[self._format]}?"
            )
        return Answer(report.text, report.session and f"{report.session} {where}")

    def _failure(self, report: Report) -> StepError:
        error = report.error or ""
        said = self.services.secrets.excerpt(error)
        if is_key_rejected(report.status, error):
            return StepError(Code.AUTH, f"the key of '{self.config.name}' was rejected: {said}")
        is_spent = any(sentence in error.lower() for sentence in _QUOTA_SENTENCES)
        if is_spent or is_quota_spent(report.status, error):
            return quota_error(self.config, said)
        code = _ENDING_CODES.get(ending_of(report.finish_reason), Code.AGENT_FAILED)
        return StepError(code, f"the agent reported an error: {said}", transient=True)

    def _own_usage(self, report: Report, forked: str | None) -> Usage:
        """This call's share, since Claude Code's cost includes the session that it resumed."""
        usage, earlier = report.usage, self._sessions.get(forked or report.session or "")
        if report.session and usage.cost_usd is not None:
            self._sessions[report.session] = report._replace(text=None)
        if earlier is None or usage.cost_usd is None or not _includes(report, earlier):
            return usage
        return usage._replace(cost_usd=round(usage.cost_usd - (earlier.usage.cost_usd or 0), 10))

    def _session_to_fork(self, prepared: PreparedPrompt, where: str) -> str | None:
        """Claude Code files its sessions by directory. Forking leaves the original to others."""
        session, _, directory = (prepared.handle or "").partition(" ")
        can_fork = directory == where and not _OWN_SESSION_FLAGS.intersection(self._argv)
        return session if can_fork else None

    def _command(self, prepared: PreparedPrompt, where: str, session: str | None) -> Command:
        env = environment(prepared.job.scope, self.services)
        if self.config.key:
            env.update(encoded({self.config.text("api_key_env"): self.config.key}))
        argv = [*self._argv, "--resume", session, "--fork-session"] if session else self._argv
        return Command(argv, env, where, prepared.as_one_text(remembers=bool(session)))


def create(config: Config, services: Services) -> CommandRunner:
    return CommandRunner(config, services)


def _includes(report: Report, earlier: Report) -> bool:
    """A version that starts its count again on resume must not have anything subtracted."""
    if (report.usage.cost_usd or 0) < (earlier.usage.cost_usd or 0):
        return False
    both = (earlier.priced_tokens or 0) + (report.usage.output_tokens or 0)
    return report.priced_tokens is None or report.priced_tokens >= both
