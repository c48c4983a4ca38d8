"""The base classes of the runners whose agent is a process on this machine."""

import asyncio
import itertools
import json
import os
import re
import signal
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from functools import partial
from pathlib import Path
from typing import ClassVar

from msgspec import Struct

from ci_parallel.core.attempts import AttemptOutput, Reuse, Usage
from ci_parallel.core.errors import Code, StepError, with_hint
from ci_parallel.core.events import Notice
from ci_parallel.core.results import Kind
from ci_parallel.core.shapes import ARGUMENTS, FLAG, PRICE, TEXT, VARIABLE, RunnerType
from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_utf8
from ci_parallel.core.values import Json, describe, plural, to_text
from ci_parallel.plan.jobs import Job, Scope
from ci_parallel.runners.agents.reports import AgentReport, EventReader, is_out_of_quota
from ci_parallel.runners.prompt.base import Answer, PreparedPrompt, PromptRunner
from ci_parallel.runners.prompt.errors import Ending, ending_of, is_key_rejected, quota_error
from ci_parallel.runners.prompt.usage import parse_reply, priced
from ci_parallel.runners.services import Config, Services
from ci_parallel.runners.shell.process import Execution, directory, encoded, environment, exit_error
from ci_parallel.system.git.status import read_file_times
from ci_parallel.system.process.child import Child, IdleError
from ci_parallel.system.process.manager import Command
from ci_parallel.system.process.orphans import other_groups_under, signal_groups
from ci_parallel.system.process.resources import find_program
from ci_parallel.system.secret_detection import has_secret_name
from ci_parallel.system.tasks import in_thread
from ci_parallel.templates.scripts import argument

_INTERRUPT_SECONDS = 1.0

AGENT_TYPE = RunnerType(
    Kind.PROMPT,
    {
        "model": TEXT,
        "edit": FLAG,
        "price": PRICE,
        "args": ARGUMENTS,
        "executable": TEXT,
        "api_key_env": VARIABLE,
    },
    is_local=True,
    options=frozenset({"model"}),
    has_default_model=True,
)

_ENDING_CODES = {Ending.FILTER: Code.REFUSED, Ending.LENGTH: Code.TRUNCATED}
_SESSION_ID = re.compile(r"\w[\w-]*")


class Cli(Struct, frozen=True):
    """The fixed facts about one agent CLI."""

    executable: str
    npm_package: str
    # The variables that the CLI takes a key from. An API key goes into the first.
    key_variables: tuple[str, ...]
    # The prefixes of the variables that say where and how the CLI reaches its model.
    setting_prefixes: tuple[str, ...]
    # Whether the CLI can continue a copy of a session, and leave the original as it is.
    can_fork: bool
    # With one of these flags in `args`, the user manages the sessions, so none is continued.
    session_flags: frozenset[str]
    # The tools that do nothing but write files.
    edit_tools: frozenset[str]


class AgentTurn(Struct, frozen=True):
    """What one run of the CLI is asked."""

    prompt: str
    system: str | None
    model: str
    # The id of the session to continue.
    session: str | None


class _Session(Struct, frozen=True):
    """A session of the CLI that a later prompt may continue."""

    directory: str
    system: str | None
    # The report of its last turn, without the text.
    report: AgentReport


class LocalAgent(PromptRunner):
    """An agent on this machine. This class notices its edits, and classifies its failures."""

    @abstractmethod
    async def work(self, prepared: PreparedPrompt, where: str, attempt: AttemptOutput) -> Answer:
        """Does what `ask` does, in the directory `where`."""

    async def ask(self, prepared: PreparedPrompt, attempt: AttemptOutput) -> Answer:
        attempt.usage = Usage()
        where = directory(prepared.job.scope)
        times = partial(read_file_times, Path(where).resolve(), self.services.environ)
        # Compare with the files before the first attempt, since a retry may find its edits made.
        before = prepared.files_before = prepared.files_before or await in_thread(times)
        answer = await self.work(prepared, where, attempt)
        has_edits = (await in_thread(times)).differs_from(before, self.services.is_own_file)
        attempt.reuse = Reuse(changed_files=has_edits and prepared.job.spec.reuse is not False)
        if attempt.reuse.changed_files and prepared.job.spec.reuse:
            self.warn_once(
                f"files changed while '{self.config.name}' was at work, so such replies will "
                "not be reused: that would not make the edits again"
            )
        return replace(answer, has_edits=has_edits)

    def ending_failure(self, report: AgentReport) -> StepError | None:
        """The error for a bad finish reason. A tool call is fine: structured output ends on one."""
        reason = report.finish_reason
        if reason and ending_of(reason) not in (Ending.NORMAL, Ending.TOOL):
            return self.failure(replace(report, error=f"its reply ended with '{reason}'"))
        return None

    def failure(self, report: AgentReport) -> StepError:
        """Classifies the error that the CLI reported."""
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


class AgentRunner(LocalAgent):
    """Runs a known CLI: builds its command and environment, and keeps track of its sessions."""

    cli: ClassVar[Cli]

    def __init__(self, config: Config, services: Services) -> None:
        super().__init__(config, services)
        self.edits = bool(config.settings.get("edit"))
        self.args = [argument(word) for word in config.settings.get("args", ())]
        self.flags = {word.partition("=")[0] for word in self.args}
        # The sessions by handle. A handle names one turn, since an unforked session moves on.
        self._sessions: dict[str, _Session] = {}
        self._turns = itertools.count()

    @abstractmethod
    def arguments(self, turn: AgentTurn) -> list[str]:
        """The arguments that follow the executable. The prompt goes in on stdin."""

    def variables(self, turn: AgentTurn, keys: dict[str, str], command: Command) -> dict[str, str]:
        """The variables to add to the command's environment, including the keys."""
        return keys

    def sending(self, prompt: str, command: Command) -> AbstractContextManager[str]:
        """The stdin with which the CLI passes the prompt to its model unchanged."""
        return nullcontext(prompt)

    def takes_system(self, system: str) -> bool:
        """Whether the CLI can take this system prompt. If not, it goes into the prompt."""
        return True

    def remembers(self, prompt: str) -> bool:
        """Whether a continued session still has this prompt."""
        return True

    @abstractmethod
    def reader(self, command: Command) -> EventReader: ...

    async def work(self, prepared: PreparedPrompt, where: str, attempt: AttemptOutput) -> Answer:
        session = self._take_session(prepared, where)
        earlier = session.report if session else None
        turn = self._turn(prepared, earlier)
        command = self._command(turn, prepared.job.scope, where)
        reader, printed, code = self.reader(command), AttemptOutput(), None
        if not isinstance(prepared.execution, AgentExecution):
            prepared.execution = AgentExecution(prepared.job, self.services)
        try:
            with self.sending(turn.prompt, command) as stdin:
                code = await prepared.execution.watch(
                    replace(command, stdin=stdin), reader, printed
                )
        finally:
            report = reader.finish(code)
            usage = reader.own_usage(report, earlier)
            attempt.usage = priced(usage, self.config.settings.get("price"))
            attempt.log = printed.log
            self._warn_of_denials(prepared.job.key, reader.denied)
        reader.check()
        if report.error is not None:
            raise self._failure_with_hint(report, prepared.job.scope)
        if code:
            raise exit_error(code, self.services.secrets, printed.process.stderr)
        if failure := self.ending_failure(report) or self._blocked_error(reader):
            attempt.response = self.services.scratch.text_of(to_utf8(report.text or ""))
            raise failure
        if report.text is None:
            message = f"{describe(self.cli.executable)} ended without an answer"
            raise StepError(Code.BAD_REPLY, message, transient=True)
        handle = (
            self._keep_session(prepared, where, report) if self.remembers(turn.prompt) else None
        )
        return Answer(report.text, handle)

    def _failure_with_hint(self, report: AgentReport, scope: Scope) -> StepError:
        """The report's error. If authentication failed without a key, it says how to set one."""
        error = self.failure(report)
        if error.failure.code is not Code.AUTH or self._keys(scope):
            return error
        return StepError(
            Code.AUTH,
            f"'{self.config.name}' has no key and no valid login: set {self.cli.key_variables[0]} "
            f"or `api_key_env`. The CLI said: {self.services.secrets.excerpt(report.error or '')}",
        )

    def _turn(self, prepared: PreparedPrompt, earlier: AgentReport | None) -> AgentTurn:
        system = prepared.system
        if system and not self.takes_system(system):
            system = None
        prompt = prepared.as_one_text(remembers=earlier is not None, with_system=system is None)
        return AgentTurn(prompt, system, prepared.model, earlier.session if earlier else None)

    def _take_session(self, prepared: PreparedPrompt, where: str) -> _Session | None:
        """The session to continue, if its directory and system prompt are this job's.

        The CLIs store a session by its directory, and keep its first system prompt.
        """
        handle = prepared.handle or ""
        session = self._sessions.get(handle)
        if session is None or (session.directory, session.system) != (where, prepared.system):
            return None
        if self.cli.can_fork:
            return session
        return self._sessions.pop(handle) if prepared.may_extend else None

    def _keep_session(
        self, prepared: PreparedPrompt, where: str, report: AgentReport
    ) -> str | None:
        if not prepared.may_go_on or not report.session or self.flags & self.cli.session_flags:
            return None
        handle = f"{self.config.limit.name} {next(self._turns)}"
        self._sessions[handle] = _Session(where, prepared.system, replace(report, text=None))
        return handle

    def _command(self, turn: AgentTurn, scope: Scope, where: str) -> Command:
        env = environment(scope, self.services, self._is_withheld)
        name = self.config.text("executable", self.cli.executable)
        command = Command([name, *self.arguments(turn)], env, where, turn.prompt)
        env.update(encoded(self.variables(turn, self._keys(scope), command)))
        # A relative path starts at the run's workspace, since a worktree lacks what git ignores.
        path = str(self.services.workspace / name) if "/" in name else name
        if program := find_program(path, env, where):
            return replace(command, program=program)
        problem = "there is no such program" if "/" in name else "it is not on PATH"
        raise StepError(
            Code.START_FAILED,
            f"cannot start {describe(name)}: {problem}. Install it with "
            f"`npm install -g {self.cli.npm_package}`, or set `executable` "
            f"on the runner '{self.config.name}'",
        )

    def _is_withheld(self, name: str, value: str) -> bool:
        """Whether to keep an inherited variable from the CLI because it holds a secret.

        Proxies and the CLI's own settings pass unless their name is a secret's. Without its proxy
        or its base URL, the CLI would send its key somewhere else.
        """
        secrets = self.services.secrets
        is_setting = name.startswith(self.cli.setting_prefixes) or name.upper().endswith("_PROXY")
        if is_setting and not (has_secret_name(name) or name in secrets.names):
            return False
        return secrets.is_secret_variable(name, value)

    def _keys(self, scope: Scope) -> dict[str, str]:
        """The keys to give the CLI, by variable. There may be none, if the CLI is logged in."""
        known, env = self.cli.key_variables, scope.names["env"]
        if self.config.key:
            name = self.config.text("api_key_env")
            return dict.fromkeys([name] if name in known else [name, known[0]], self.config.key)
        return {name: key for name in known if (key := to_text(env.get(name, "")).strip())}

    def _blocked_error(self, reader: EventReader) -> StepError | None:
        """The error for an agent that was denied every tool call, or an edit while read only.

        An agent that got on with other tools may have found another way to do its work.
        """
        tools = reader.denied
        tried_to_edit = reader.has_denied_write or not self.cli.edit_tools.isdisjoint(tools)
        must_edit = tried_to_edit and not self.edits
        if not must_edit and len(tools) < max(reader.tool_calls, 1):
            return None
        message = (
            f"'{self.config.name}' could not do its work: it was denied {_describe_calls(tools)}"
        )
        hint = (
            "allow that with `args` on the runner"
            if self.edits
            else "it is read only; set `edit: true` on the runner, or tell it in the prompt to "
            "change no file and run no command"
        )
        return StepError(Code.AGENT_FAILED, with_hint(message, hint))

    def _warn_of_denials(self, key: str, tools: list[str]) -> None:
        if tools:
            hint = "`args` can allow more" if self.edits else "it is read only without `edit: true`"
            self.services.emit(
                Notice(
                    f"{key}: '{self.config.name}' was denied {_describe_calls(tools)}; {hint}", True
                )
            )


def _describe_calls(tools: list[str]) -> str:
    return f"{plural(len(tools), 'tool call')} ({', '.join(dict.fromkeys(tools))})"


class AgentExecution(Execution):
    """An agent CLI's process, which is stopped in a way that lets it report its cost."""

    def __init__(self, job: Job, services: Services) -> None:
        super().__init__(job, services, obeys_masks=False)

    async def watch(
        self, command: Command, reader: EventReader, printed: AttemptOutput
    ) -> int | None:
        """Runs the CLI. Returns its exit code, or None if it was stopped for retrying in vain."""
        with suppress(TimeoutError):
            async with asyncio.timeout(None) as deadline:
                reader.on_fatal = lambda: deadline.reschedule(0)
                try:
                    return await self.run(command, printed, reader)
                finally:
                    reader.on_fatal = lambda: None
        return None

    async def _wait(self, child: Child) -> int:
        try:
            await child.wait()
        except (asyncio.CancelledError, IdleError):
            await self._stop(child)
            raise
        return await super()._wait(child)

    async def _stop(self, child: Child) -> None:
        """SIGINT comes first, since only then does Claude Code still report its cost."""
        if child.pid is None:
            await self._services.processes.end(child)
            return
        # The CLIs start each command in a group of its own, and do not always end it.
        commands = other_groups_under(child.pid)
        try:
            signal_groups([child.pid], signal.SIGINT)
            signal_groups(commands, signal.SIGTERM)
            await self._services.grace.until(
                lambda: child.exit_code is not None, _INTERRUPT_SECONDS
            )
        finally:
            try:
                await self._services.processes.end(child)
            finally:
                signal_groups(commands, signal.SIGKILL)


def session_id(text: str) -> str | None:
    """Returns the id if it is safe as an argument and in a glob."""
    return text if _SESSION_ID.fullmatch(text) else None


def path_in(command: Command, variable: str) -> Path | None:
    """The path that a variable of the command's environment holds, if it is set."""
    value = command.env.get(variable.encode())
    return Path(command.directory, os.fsdecode(value)) if value else None


def home_of(command: Command) -> Path:
    return path_in(command, "HOME") or Path(os.path.expanduser("~"))


def records_in(directory: Path, pattern: str, *words: str) -> Iterator[Json]:
    """Yields the JSON lines that hold one of the words, from a CLI's readable session files."""
    with suppress(OSError):
        for path in sorted(directory.glob(pattern)):
            with path.open(encoding="utf-8", errors="replace") as lines:
                for line in lines:
                    if any(word in line for word in words):
                        with suppress(ValueError):
                            yield parse_reply(line)


def as_toml(value: str | bool) -> str:
    """Writes a value for a CLI's TOML settings."""
    value = to_utf8(value).decode() if isinstance(value, str) else value
    return json.dumps(value, ensure_ascii=False).replace("\x7f", "\\u007f")
