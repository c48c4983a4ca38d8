"""Google's Gemini CLI."""

import re
from collections.abc import Iterator
from contextlib import AbstractContextManager, nullcontext, suppress
from itertools import takewhile
from pathlib import Path

from ci_parallel.core.bounds import MIB
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.hints import with_hint
from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_bytes, to_utf8
from ci_parallel.core.usage import Usage, total_usage
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.prompt.agent_reports import GEMINI_AUTH_EXIT, UNREADABLE, Report
from ci_parallel.runners.prompt.agents.events import EventReader, as_line, tool_call
from ci_parallel.runners.prompt.agents.gemini_endings import take_finish_reason, telemetry_variables
from ci_parallel.runners.prompt.agents.gemini_environment import shell_variables
from ci_parallel.runners.prompt.agents.gemini_text import (
    COMMAND_PREFIX,
    custom_command,
    is_dropped_on_resume,
    is_rewritten_as_system,
    is_scanned,
)
from ci_parallel.runners.prompt.agents.runner import AGENT_TYPE, AgentRunner, Cli, Turn
from ci_parallel.runners.prompt.agents.sessions import home_of, path_in, records_in, session_id
from ci_parallel.runners.prompt.provider_errors import message_in
from ci_parallel.runners.prompt.usage import count, count_all
from ci_parallel.system.process.manager import Command
from ci_parallel.system.redaction import Secrets

CLI = Cli(
    "gemini",
    "@google/gemini-cli",
    ("GEMINI_API_KEY", "GOOGLE_API_KEY"),
    setting_prefixes=("GEMINI_", "GOOGLE_"),
    can_fork=False,
    session_flags=frozenset({"--resume", "-r", "--session-id", "--session-file"}),
    edit_tools=frozenset({"write_file", "replace"}),
)
RUNNER_TYPE = replace(AGENT_TYPE, key_variables=CLI.key_variables)

# It cuts a longer prompt short, with only a warning.
_LONGEST_PROMPT = 8 * MIB
# Settings could allow these tools, and leaving plan mode would allow all of them.
_READ_ONLY_POLICY = b"""\
[[rule]]
toolName = ["run_shell_command", "write_file", "replace", "enter_plan_mode", "exit_plan_mode"]
decision = "deny"
priority = 999
"""
# A tool that is denied outright is not registered at all.
_DENIALS = ("policy_violation", "tool_not_registered")
_DOTENV_NAME = re.compile(r"(?m)(?:^|(?<=[\r\u2028\u2029]))\W*?(?:export\s+)?([\w.-]+)\s*[=:]")
# Of a project's own `.env`: what could redirect the CLI's requests, or start a program.
_STEERS_CLI = re.compile(
    r"(?i)^(GEMINI|GOOGLE|CODE_ASSIST|SANDBOX|OTEL|OTLP|GIT|LD|DYLD|BASH|RIPGREP)(_|$)|_PROXY$"
    r"|^(ENV|NODE_OPTIONS|NODE_EXTRA_CA_CERTS|NODE_TLS_REJECT_UNAUTHORIZED)$"
)
# The CLI takes these even from a directory that it does not trust.
_HARMLESS = {*CLI.key_variables, "GOOGLE_CLOUD_PROJECT", "GOOGLE_CLOUD_LOCATION"}
# A throttle has the same words as a spent quota, but names a wait: "Retrying after".
_RETRY = re.compile(r"Attempt (\d+) failed with status (\d{3})\. Retrying with backoff[^{]*(.*)")
_API_ERROR = re.compile(r'Error when talking to Gemini API.*?"code\\*": ?(\d{3})\b')
_ONLY_COMMAND = re.compile(rf"/{COMMAND_PREFIX}\w+")


class GeminiCli(AgentRunner):
    cli = CLI

    def arguments(self, turn: Turn) -> list[str]:
        if len(to_bytes(turn.prompt)) > _LONGEST_PROMPT:
            message = f"Gemini CLI reads only {_LONGEST_PROMPT // MIB} MiB of a prompt"
            raise StepError(Code.TOO_LARGE, f"{message}; name a file for it to read instead")
        arguments = ["--output-format=stream-json", "--skip-trust"]
        if self.edits:
            arguments.append("--approval-mode=yolo")
        else:
            policy = self.services.scratch.write(_READ_ONLY_POLICY, ".toml")
            arguments += ["--approval-mode=default", f"--admin-policy={policy}"]
        if turn.model:
            arguments.append(f"--model={turn.model}")
        if turn.session:
            arguments.append(f"--resume={turn.session}")
        return arguments + self.args

    def variables(self, turn: Turn, keys: dict[str, str], command: Command) -> dict[str, str]:
        scratch = self.services.scratch
        variables = {**_shadowed(command), **keys, **telemetry_variables(command.env, scratch)}
        variables |= shell_variables(command.env, keys, scratch)
        if turn.system:
            variables["GEMINI_SYSTEM_MD"] = scratch.write(to_utf8(turn.system), ".md")
        return variables

    def sending(self, prompt: str, command: Command) -> AbstractContextManager[str]:
        return custom_command(prompt, _home(command)) if is_scanned(prompt) else nullcontext(prompt)

    def takes_system(self, system: str) -> bool:
        return not is_rewritten_as_system(system)

    def remembers(self, prompt: str) -> bool:
        return not is_dropped_on_resume(prompt)

    def reader(self, command: Command) -> EventReader:
        return _Reader(self.services.secrets, command)


def _home(command: Command) -> Path:
    return (path_in(command, "GEMINI_CLI_HOME") or home_of(command)) / ".gemini"


def _shadowed(command: Command) -> dict[str, str]:
    """An empty value for each setting in the checkout's `.env` files, which then cannot set it.

    With `--skip-trust` the CLI loads no other settings of the checkout, but it does load these.
    """
    if command.env.get(b"GEMINI_CLI_TRUST_WORKSPACE") == b"true":
        return {}
    names: set[str] = set()
    where, homes = Path(command.directory), (home_of(command), path_in(command, "GEMINI_CLI_HOME"))
    for directory in takewhile(lambda path: path not in homes, (where, *where.parents)):
        names.update(_names_in(directory / ".gemini/.env"))
        names.update(filter(_STEERS_CLI.search, _names_in(directory / ".env")))
    return {name: "" for name in names - _HARMLESS if name.encode() not in command.env}


def _names_in(path: Path) -> list[str]:
    with suppress(OSError):
        return _DOTENV_NAME.findall(path.read_text(errors="replace")) if path.is_file() else []
    return []


class _Reader(EventReader):
    def __init__(self, secrets: Secrets, command: Command) -> None:
        super().__init__(secrets)
        self._home = _home(command)
        self._env = command.env
        self._started_at = ""
        self._report = Report(None)
        # What the model has said since its last tool call.
        self._pieces: list[str] = []
        self._tools: dict[str, tuple[str, Json]] = {}
        self._last_error = ""
        self._last_stderr = ""
        self._uses_command = is_scanned(to_text(command.stdin))
        self._has_lost_prompt = False

    def read_event(self, event: Json) -> str:
        kind = event["type"]
        if kind == "init":
            self._report = replace(self._report, session=session_id(event["session_id"]))
            self._started_at = event["timestamp"]
        elif kind == "message" and event["role"] == "user":
            # With any other text around it, the command is not run as we wrote it.
            if self._uses_command and not _ONLY_COMMAND.fullmatch(event["content"]):
                self._has_lost_prompt = True
                self.on_fatal()
        elif kind == "message" and event["role"] == "assistant":
            self._pieces.append(to_text(event["content"]))
        elif kind == "tool_use":
            self.tool_calls += 1
            self._tools[event["tool_id"]] = to_text(event["tool_name"]), event["parameters"]
            call = tool_call(event["tool_name"], event["parameters"])
            return self.from_model(as_line(self._take_text()) + call)
        elif kind == "tool_result":
            if (event.get("error") or {}).get("type") in _DENIALS:
                self.note_denial(*self._tools[event["tool_id"]])
            return self.from_tool(as_line(event.get("output")))
        elif kind == "error":
            self._last_error = to_text(event["message"])
            return as_line(self._last_error)
        elif kind == "result":
            return self._read_result(event)
        return ""

    def read_stderr(self, line: str) -> None:
        self._last_stderr = line.strip() or self._last_stderr
        if retry := _RETRY.match(line):
            self.retrying(int(retry[2]), message_in(retry[3]), is_first=retry[1] == "1")
        elif failure := _API_ERROR.match(line):
            self._report = replace(self._report, status=int(failure[1]))

    def report(self, exit_code: int | None) -> Report:
        reason = take_finish_reason(self._env, self._report.session)
        self._report = replace(self._report, finish_reason=reason)
        if exit_code == GEMINI_AUTH_EXIT:
            return replace(self._report, error=self._report.error or self._last_stderr, status=401)
        if self._report.usage.input_tokens is None:
            return replace(self._report, usage=self._saved_usage())
        return self._report

    def check(self) -> None:
        if self._has_lost_prompt or (self._uses_command and self._has_sent_command_as_text()):
            raise StepError(
                Code.AGENT_FAILED,
                with_hint(
                    "Gemini CLI did not pass the prompt on as written",
                    "a prompt with `@`, or a leading `/`, is sent as a custom command. Remove "
                    "any SessionStart hook that adds context, and any prompt in `args`",
                ),
            )

    def _has_sent_command_as_text(self) -> bool:
        """That is what it does with a command that it has not loaded."""
        for record in self._saved_records(COMMAND_PREFIX):
            with suppress(*UNREADABLE):
                if record["type"] == "user" and _ONLY_COMMAND.fullmatch(
                    record["content"][0]["text"]
                ):
                    return True
        return False

    def _saved_records(self, word: str) -> Iterator[Json]:
        pattern = f"tmp/*/chats/session-*-{str(self._report.session)[:8]}.jsonl"
        return records_in(self._home, pattern, word)

    def _saved_usage(self) -> Usage:
        """Stopped during a tool call, it prints no result. Its session's file has each reply."""
        # By id, since a reply is saved again as its tool calls go on.
        replies = {}
        for reply in self._saved_records('"tokens"'):
            with suppress(*UNREADABLE):
                if reply["timestamp"] >= self._started_at:
                    tokens = reply["tokens"]
                    written = count_all(tokens, "output", "thoughts")
                    replies[reply["id"]] = Usage(
                        count(tokens, "input"), written, cache_read_tokens=count(tokens, "cached")
                    )
        return total_usage(replies.values()) or Usage()

    def _read_result(self, result: Json) -> str:
        text, report = self._take_text(), replace(self._report, usage=_usage(result.get("stats")))
        if result.get("status") == "success" and not self._last_error.startswith("Loop detected"):
            self._report = replace(report, text=text)
        else:
            error = (result.get("error") or {}).get("message") or self._last_error
            self._report = replace(report, error=to_text(error))
        return self.from_model(as_line(text))

    def _take_text(self) -> str:
        text, self._pieces = "".join(self._pieces), []
        return text


def _usage(stats: Json) -> Usage:
    """Thinking is paid for as output, but only the total includes it."""
    read, written = count(stats, "input_tokens"), count(stats, "output_tokens")
    if read is None or written is None:
        return Usage(read, written)
    written = max(written, (count(stats, "total_tokens") or 0) - read)
    return Usage(read, written, cache_read_tokens=count(stats, "cached"))


create = GeminiCli
