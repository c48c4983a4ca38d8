"""The `command` runner: any program that takes a prompt on stdin and replies on stdout."""

from ci_parallel.core.attempts import AttemptOutput, Usage
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import Kind
from ci_parallel.core.shapes import ARGV, VARIABLE, RunnerType, choice
from ci_parallel.core.structs import replace
from ci_parallel.core.text import whole
from ci_parallel.runners.agents import claude_code, codex, gemini_cli
from ci_parallel.runners.agents.reports import AgentReport, FinishedRun, OutputFormat
from ci_parallel.runners.agents.runner import LocalAgent
from ci_parallel.runners.prompt.base import Answer, PreparedPrompt
from ci_parallel.runners.services import Config, Services
from ci_parallel.runners.shell.process import Execution, encoded, environment, exit_error
from ci_parallel.system.process.manager import Command
from ci_parallel.templates.scripts import SCRIPT_OPTION, argument

_FORMATS = {
    "text": OutputFormat(lambda run: AgentReport(run.stdout)),
    "claude": claude_code.FORMAT,
    "codex": codex.FORMAT,
    "gemini": gemini_cli.FORMAT,
}

RUNNER_TYPE = RunnerType(
    Kind.PROMPT,
    {
        "command": ARGV,
        "format": choice(*_FORMATS),
        "api_key_env": VARIABLE,
    },
    required=("command",),
    is_local=True,
    knows_cost=lambda settings: settings.get("format") == "claude",
)


class CommandRunner(LocalAgent):
    def __init__(self, config: Config, services: Services) -> None:
        super().__init__(config, services)
        self._argv = [argument(word) for word in config.settings["command"]]
        self._format_name = config.text("format", "text")
        self._format = _FORMATS[self._format_name]
        self.reports_usage = self._format_name != "text"
        # The latest report of each session, without its text.
        self._sessions: dict[str, AgentReport] = {}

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
            attempt.log = printed.log
        stdout = whole(printed.response or "")
        report = self._format.read(
            FinishedRun(stdout, printed.process.stderr or "", code, command.env)
        )
        attempt.usage = self._own_usage(report, forked)

        if report.error is not None:
            raise self.failure(report)
        if code:
            raise exit_error(code, self.services.secrets, printed.process.stderr)
        if report.text is None:
            message = f"the output is not a finished reply in the format '{self._format_name}'"
            raise StepError(Code.BAD_REPLY, f"{message}; does `command` have {self._format.flag}?")
        if error := self.ending_failure(report):
            raise error
        return Answer(report.text, report.session and f"{report.session} {where}")

    def _own_usage(self, report: AgentReport, forked: str | None) -> Usage:
        earlier = self._sessions.get(forked or report.session or "")
        if report.session and report.usage.cost_usd is not None:
            self._sessions[report.session] = replace(report, text=None)
        return claude_code.without_earlier_cost(report, earlier)

    def _session_to_fork(self, prepared: PreparedPrompt, where: str) -> str | None:
        """The Claude Code session to continue, if any. Forking leaves the original to other jobs.

        Claude Code stores its sessions by directory, so the job must run in the same one.
        """
        session, _, directory = (prepared.handle or "").partition(" ")
        words = {word.partition("=")[0] for word in self._argv}
        if any(map(SCRIPT_OPTION.fullmatch, words)):
            return None  # the flags that continue a session would go to the shell
        is_ours = words.isdisjoint(claude_code.CLI.session_flags)
        return session if directory == where and is_ours else None

    def _command(self, prepared: PreparedPrompt, where: str, session: str | None) -> Command:
        env = environment(prepared.job.scope, self.services)
        if self.config.key:
            env.update(encoded({self.config.text("api_key_env"): self.config.key}))
        env.update(encoded(self._format.variables(env, self.services.scratch)))
        argv = [*self._argv, "--resume", session, "--fork-session"] if session else self._argv
        return Command(argv, env, where, prepared.as_one_text(remembers=bool(session)))


create = CommandRunner
