"""OpenAI's Codex CLI: how to run it, and how to read its output."""

import os
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TypeVar

from ci_parallel.core.attempts import AttemptOutput, Usage, total_usage
from ci_parallel.core.bounds import MIB
from ci_parallel.core.errors import Code, StepError, with_hint
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, parse_json, to_text
from ci_parallel.runners.agents.reports import (
    UNREADABLE,
    AgentReport,
    EventReader,
    FinishedRun,
    OutputFormat,
    as_line,
    json_values,
    tool_call,
)
from ci_parallel.runners.agents.runner import (
    AGENT_TYPE,
    AgentRunner,
    AgentTurn,
    Cli,
    as_toml,
    home_of,
    path_in,
    records_in,
    session_id,
)
from ci_parallel.runners.prompt.base import Answer, PreparedPrompt
from ci_parallel.runners.prompt.usage import count, surcharge_tokens
from ci_parallel.runners.services import Config, Services
from ci_parallel.runners.shell.invocation import LONGEST_ARGUMENT
from ci_parallel.system.files import read_text_file
from ci_parallel.system.process.manager import Command
from ci_parallel.system.redaction import Secrets

CLI = Cli(
    "codex",
    "@openai/codex",
    ("CODEX_API_KEY", "OPENAI_API_KEY"),
    setting_prefixes=("CODEX_", "OPENAI_"),
    can_fork=True,
    session_flags=frozenset({"--ephemeral"}),
    edit_tools=frozenset({"apply_patch"}),
)
RUNNER_TYPE = replace(AGENT_TYPE, key_variables=CLI.key_variables)

_MOUNT_POINTS = (".agents", ".aws", ".codex", ".git")
_TOOL_ITEMS = ("command_execution", "file_change", "mcp_tool_call", "web_search")
_STATUS = re.compile(r"unexpected status (\d{3})\b")
_INCOMPLETE = re.compile(r"Incomplete response returned, reason: (\w+)")
_SANDBOX_DENIAL = re.compile(
    r"exited with code [1-9].*(?:Read-only file system|Operation not permitted)|\Apatch rejected",
    re.DOTALL,
)
# What the sandbox's own program says, on Linux and on macOS.
_SANDBOX_FAILURE = re.compile(r'\b(?:bwrap: |sandbox-exec: |bubblewrap is unavailable)[^\n"\\]*')
_SANDBOX_HINT = (
    "on Ubuntu, run `sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0` in an earlier "
    "step. In a container, or to do without the sandbox, set "
    "`args: [--sandbox, danger-full-access]` on the runner, which also lets the agent edit"
)
_Count = TypeVar("_Count", int, float)


class Codex(AgentRunner):
    cli = CLI

    def __init__(self, config: Config, services: Services) -> None:
        super().__init__(config, services)
        self._mount_points = _MountPoints()

    async def work(self, prepared: PreparedPrompt, where: str, attempt: AttemptOutput) -> Answer:
        with self._mount_points.removed_after(where):
            return await super().work(prepared, where, attempt)

    def arguments(self, turn: AgentTurn) -> list[str]:
        # These are settings, so that a flag in `args` overrides them. A repeated flag is an error.
        settings: dict[str, str | bool | None] = {
            "sandbox_mode": "workspace-write" if self.edits else "read-only",
            "approval_policy": "never",
            # A login shell's profile would replace the step's PATH.
            "allow_login_shell": False,
            "model": turn.model or None,
            "developer_instructions": turn.system or None,
        }
        return [
            "exec",
            "--json",
            "--skip-git-repo-check",
            *(
                f"--config={name}={as_toml(value)}"
                for name, value in settings.items()
                if value is not None
            ),
            *self.args,
            *(("fork", turn.session) if turn.session else ()),
            "-",
        ]

    def variables(self, turn: AgentTurn, keys: dict[str, str], command: Command) -> dict[str, str]:
        """`codex exec` reads the first variable, and a configured provider often the second."""
        key = next((keys[name] for name in CLI.key_variables if name in keys), None)
        return {**dict.fromkeys(CLI.key_variables, key), **keys} if key else keys

    def takes_system(self, system: str) -> bool:
        return len(system) <= LONGEST_ARGUMENT

    def reader(self, command: Command) -> EventReader:
        home = path_in(command, "CODEX_HOME") or home_of(command) / ".codex"
        return _CodexReader(self.services.secrets, home, Path(command.directory))


class _MountPoints:
    """Removes the empty directories that the sandbox makes, and leaves behind if it is stopped."""

    def __init__(self) -> None:
        self._users: Counter[str] = Counter()
        self._absent: dict[str, list[Path]] = {}

    @contextmanager
    def removed_after(self, directory: str) -> Iterator[None]:
        if not self._users[directory]:
            paths = (Path(directory, name) for name in _MOUNT_POINTS)
            self._absent[directory] = [path for path in paths if not os.path.lexists(path)]
        self._users[directory] += 1
        try:
            yield
        finally:
            self._users[directory] -= 1
            # Only the last job in a directory removes them, since another's sandbox may need them.
            for path in () if self._users[directory] else self._absent.pop(directory):
                with suppress(OSError):
                    path.rmdir()


class _TurnOutcome:
    """Builds the report from the events of `--json`, whether they come live or after the exit."""

    def __init__(self) -> None:
        # The events that decide the report.
        self._events: list[Json] = []

    def take(self, event: Json) -> None:
        kind = event.get("type")
        is_answer = kind == "item.completed" and event["item"].get("type") == "agent_message"
        if is_answer or kind in ("turn.completed", "turn.failed", "error"):
            self._events.append(event)

    def forget_answer(self) -> None:
        """What the model says before a tool call is no answer, even if it says nothing after."""
        self._events = [event for event in self._events if event["type"] != "item.completed"]

    def report(self) -> AgentReport:
        answer, usage, error, is_finished = "", Usage(), None, False
        with suppress(*UNREADABLE):
            for event in self._events:
                if event["type"] == "item.completed":
                    answer = to_text(event["item"]["text"])
                elif event["type"] == "turn.completed":
                    usage = total_usage([usage, _usage_of(event.get("usage"))]) or usage
                    error, is_finished = None, True
                else:
                    error = to_text((event.get("error") or event).get("message", event["type"]))
            return AgentReport(
                answer if is_finished else None, usage, error, _status_in(error or "")
            )
        return AgentReport(None)


def _read_finished(run: FinishedRun) -> AgentReport:
    outcome = _TurnOutcome()
    with suppress(*UNREADABLE):
        for event in json_values(run.stdout):
            outcome.take(event)
        return outcome.report()
    return AgentReport(None)


class _CodexReader(EventReader):
    def __init__(self, secrets: Secrets, home: Path, directory: Path) -> None:
        super().__init__(secrets)
        self._directory = directory
        self._home = home
        self._session: str | None = None
        self._outcome = _TurnOutcome()
        self._sandbox_failure = ""
        self._has_run_a_command = False

    def read_event(self, event: Json) -> str:
        kind = event["type"]
        self._outcome.take(event)
        if kind == "thread.started":
            self._session = session_id(event["thread_id"])
        elif kind == "item.started" and event["item"]["type"] in _TOOL_ITEMS:
            self._outcome.forget_answer()
        elif kind == "item.completed":
            return self._read_item(event["item"])
        if kind != "error":
            return ""
        message = event["message"]
        if message.startswith("Reconnecting"):
            self.retrying(_status_in(message), message, is_first=" 1/" in message)
        return as_line(message)

    def report(self, exit_code: int | None) -> AgentReport:
        report = self._outcome.report()
        saved_usage = self._read_session_file()
        incomplete = _INCOMPLETE.search(report.error or "")
        has_no_key = (report.error or "").startswith("Missing environment variable")
        return replace(
            report,
            status=401 if has_no_key else report.status,
            usage=saved_usage if report.usage == Usage() else report.usage,
            finish_reason=incomplete[1] if incomplete else "",
            session=self._session,
        )

    def check(self) -> None:
        """Codex shows the sandbox's failure only to the model, and reports a finished turn."""
        if self._sandbox_failure and not self._has_run_a_command:
            said = self._secrets.excerpt(self._sandbox_failure)
            message = f"Codex could run no command, because its sandbox cannot start: {said}"
            raise StepError(Code.AGENT_FAILED, with_hint(message, _SANDBOX_HINT), outage=True)

    def own_usage(self, report: AgentReport, earlier: AgentReport | None) -> Usage:
        """Codex counts from the start of the session."""
        now, before = report.usage, earlier.usage if earlier else Usage()
        return Usage(
            _increase(before.input_tokens, now.input_tokens),
            _increase(before.output_tokens, now.output_tokens),
            cache_read_tokens=_increase(before.cache_read_tokens, now.cache_read_tokens),
            surcharge_tokens=_increase(before.surcharge_tokens, now.surcharge_tokens),
        )

    def _read_item(self, item: Json) -> str:
        if item["type"] == "command_execution":
            self._has_run_a_command |= item.get("exit_code") == 0
            self._note_sandbox_failure(to_text(item.get("aggregated_output")))
            call = self.from_model(tool_call("shell", item["command"]))
            return call + self.from_tool(as_line(item.get("aggregated_output")))
        if item["type"] == "file_change":
            self._outcome.forget_answer()
            self._read_written(item["changes"])
            return tool_call("edit", item["changes"])
        return self.from_model(as_line(item.get("text") or item.get("message")))

    def _note_sandbox_failure(self, output: str) -> bool:
        failure = _SANDBOX_FAILURE.search(output)
        if failure:
            self._sandbox_failure = failure[0]
        return bool(failure)

    def _read_written(self, changes: Json) -> None:
        """Reads the changed files, since the event has their paths but not what the model wrote."""
        for change in changes:
            with suppress(OSError, *UNREADABLE):
                self.from_model(read_text_file(self._directory / change["path"], MIB))

    def _read_session_file(self) -> Usage:
        """Reads the sandbox's denials and an unfinished turn's usage, which the events omit."""
        usage = Usage()
        # The parameters of each tool call, by its id.
        parameters: dict[str, Json] = {}
        pattern = f"sessions/*/*/*/rollout-*-{self._session}.jsonl"
        for line in records_in(self._home, pattern, "token_usage", "call_output", "function_call"):
            with suppress(*UNREADABLE):
                record = line["payload"]
                if counts := record.get("thread_token_usage") or _total_usage_in(record):
                    usage = _usage_of(counts)
                elif record["type"] == "function_call":
                    parameters[record["call_id"]] = parse_json(record["arguments"])
                elif record["type"].endswith("call_output"):
                    output = to_text(record["output"])
                    self._read_tool_output(output, parameters.pop(record.get("call_id"), None))
        return usage

    def _read_tool_output(self, output: str, parameters: Json) -> None:
        self.tool_calls += 1
        if not self._note_sandbox_failure(output) and _SANDBOX_DENIAL.search(output):
            self.note_denial("apply_patch" if output.startswith("patch") else "shell", parameters)


def _total_usage_in(record: Json) -> Json:
    return (record.get("info") or {}).get("total_token_usage")


def _increase(before: _Count | None, now: _Count | None) -> _Count | None:
    """How much a session's count has grown, or all of it if the count started again."""
    return now - before if before and now and now >= before else now


def _usage_of(counts: Json) -> Usage:
    read, written = count(counts, "input_tokens"), count(counts, "output_tokens")
    return Usage(
        read,
        written,
        cache_read_tokens=count(counts, "cached_input_tokens"),
        surcharge_tokens=surcharge_tokens(count(counts, "cache_write_input_tokens")),
    )


def _status_in(error: str) -> int | None:
    status = _STATUS.search(error)
    return int(status[1]) if status else None


create = Codex
FORMAT = OutputFormat(_read_finished, "--json")
