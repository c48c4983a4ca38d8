"""An agent's command-line tool: the prompt goes in on stdin, and the reply comes out on stdout."""

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import AttemptOutput, Kind
from ci_parallel.core.shapes import ARGV, VARIABLE, RunnerType, choice
from ci_parallel.core.structs import replace
from ci_parallel.core.text import whole
from ci_parallel.core.usage import Usage
from ci_parallel.runners.agents.claude_code import NO_ATTACHMENTS
from ci_parallel.runners.agents.gemini_cli import take_finish_reason, telemetry_variables
from ci_parallel.runners.agents.reports import (
    CLAUDE_SESSION_FLAGS,
    GEMINI_AUTH_EXIT,
    LocalAgent,
    Report,
    gemini_failure,
    read_report,
    without_earlier_cost,
)
from ci_parallel.runners.prompt.base import Answer, PreparedPrompt
from ci_parallel.runners.services import Config, Services
from ci_parallel.runners.shell.process import Execution, encoded, environment, exit_error
from ci_parallel.system.process.manager import Command
from ci_parallel.templates.scripts import SCRIPT_OPTION, argument

RUNNER_TYPE = RunnerType(
    Kind.PROMPT,
    {
        "command": ARGV,
        "format": choice("text", "claude", "codex", "gemini"),
        "api_key_env": VARIABLE,
    },
    required=("command",),
    is_local=True,
    knows_cost=lambda settings: settings.get("format") == "claude",
)

_JSON_FLAGS = {
    "claude": "--output-format json",
    "codex": "--json",
    "gemini": "--output-format json",
}


class CommandRunner(LocalAgent):
    def __init__(self, config: Config, services: Services) -> None:
        super().__init__(config, services)
        self._argv = [argument(word) for word in config.settings["command"]]
        self._format = config.text("format", "text")
        self.reports_usage = self._format != "text"
        # The latest report of each session, without its text.
        self._sessions: dict[str, Report] = {}

    async def work(self, prepared: PreparedPrompt, where: str, attempt: AttemptOutput) -> Answer:
        printed = AttemptOutput()
        execution = prepared.execution = prepared.execution or Execution(
            prepared.job, self.services, obeys_masks=False
        )
        forked = self._session_to_fork(prepared, where)
        command = self._command(prepared, where, forked)
        try:
            code = await execution.run(command, printed)
        finally:
            attempt.log_file, attempt.log_start = printed.log_file, printed.log_start
        report = read_report(self._format, whole(printed.response or ""))
        if self._format == "gemini":
            report = replace(report, finish_reason=take_finish_reason(command.env, None))
        if self._format == "gemini" and code and report.error is None:
            failure = gemini_failure(whole(printed.stderr or "")) or report
            report = replace(failure, usage=report.usage)
        attempt.usage = self._own_usage(report, forked)

        if self._format == "gemini" and code == GEMINI_AUTH_EXIT:
            report = replace(report, error=report.error or "", status=401)
        if report.error is not None:
            raise self.failure(report)
        if code:
            raise exit_error(code, printed.stderr, self.services.secrets)
        if report.text is None:
            message = f"the output is not a finished reply in the format '{self._format}'"
            raise StepError(
                Code.BAD_REPLY, f"{message}; does `command` have {_JSON_FLAGS[self._format]}?"
            )
        if error := self.ending_failure(report):
            raise error
        return Answer(report.text, report.session and f"{report.session} {where}")

    def _own_usage(self, report: Report, forked: str | None) -> Usage:
        earlier = self._sessions.get(forked or report.session or "")
        if report.session and report.usage.cost_usd is not None:
            self._sessions[report.session] = replace(report, text=None)
        return without_earlier_cost(report, earlier)

    def _session_to_fork(self, prepared: PreparedPrompt, where: str) -> str | None:
        """Claude Code files its sessions by directory. Forking leaves the original to others."""
        session, _, directory = (prepared.handle or "").partition(" ")
        words = {word.partition("=")[0] for word in self._argv}
        if any(map(SCRIPT_OPTION.fullmatch, words)):
            return None  # the flags that continue a session would go to the shell
        return session if directory == where and not words & CLAUDE_SESSION_FLAGS else None

    def _command(self, prepared: PreparedPrompt, where: str, session: str | None) -> Command:
        env = environment(prepared.job.scope, self.services)
        if self.config.key:
            env.update(encoded({self.config.text("api_key_env"): self.config.key}))
        if self._format == "claude":
            env.update(encoded(NO_ATTACHMENTS))
        elif self._format == "gemini":
            env.update(encoded(telemetry_variables(env, self.services.scratch)))
        argv = [*self._argv, "--resume", session, "--fork-session"] if session else self._argv
        return Command(argv, env, where, prepared.as_one_text(remembers=bool(session)))


create = CommandRunner
