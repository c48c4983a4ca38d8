"""Claude Code."""

import json
from contextlib import AbstractContextManager, nullcontext

from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_utf8
from ci_parallel.core.usage import Usage, total_usage
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.agents.reports import (
    CLAUDE_SESSION_FLAGS,
    EventReader,
    Report,
    as_line,
    claude_report,
    tool_call,
    without_earlier_cost,
)
from ci_parallel.runners.agents.runner import AGENT_TYPE, AgentRunner, Cli, Turn
from ci_parallel.runners.prompt import anthropic
from ci_parallel.runners.prompt.usage import (
    ONE_HOUR_SURCHARGE,
    cost,
    count,
    count_all,
    surcharge_tokens,
)
from ci_parallel.system.process.manager import Command
from ci_parallel.system.redaction import Secrets

CLI = Cli(
    "claude",
    "@anthropic-ai/claude-code",
    ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
    setting_prefixes=("ANTHROPIC_", "CLAUDE_"),
    can_fork=True,
    session_flags=CLAUDE_SESSION_FLAGS,
    edit_tools=frozenset({"Write", "Edit", "NotebookEdit"}),
)
RUNNER_TYPE = replace(AGENT_TYPE, knows_cost=lambda settings: True, key_variables=CLI.key_variables)

# Only partial messages have each reply's final count of output tokens.
_OUTPUT = ("--output-format=stream-json", "--verbose", "--include-partial-messages")
# These keep their state in the working directory.
_STATEFUL_TOOLS = "EnterWorktree,CronCreate"
# `bypassPermissions` would be simpler, but root may not use it.
_EDIT = (
    "--permission-mode=acceptEdits",
    "--allowedTools=Bash",
    f"--disallowedTools={_STATEFUL_TOOLS}",
)
_READ_ONLY = ("--permission-mode=dontAsk", f"--disallowedTools={_STATEFUL_TOOLS}")
# The checkout's own settings could allow tools, and start hooks and servers.
_ONLY_USER_SETTINGS = ("--setting-sources=user", "--strict-mcp-config")
# It would attach any file that the prompt names after an `@`, outside its permission check.
NO_ATTACHMENTS = {"CLAUDE_CODE_DISABLE_ATTACHMENTS": "1"}
_INPUT_COUNTS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")


class ClaudeCode(AgentRunner):
    cli = CLI

    def arguments(self, turn: Turn) -> list[str]:
        arguments = [
            "--print",
            "--input-format=stream-json",
            *_OUTPUT,
            *(_EDIT if self.edits else _READ_ONLY),
        ]
        if "--setting-sources" not in self.flags:
            arguments += _ONLY_USER_SETTINGS
        if turn.model:
            arguments.append(f"--model={turn.model}")
        if turn.system:
            path = self.services.scratch.write(to_utf8(turn.system))
            arguments.append(f"--append-system-prompt-file={path}")
        if turn.session:
            arguments += [f"--resume={turn.session}", "--fork-session"]
        return arguments + self.args

    def variables(self, turn: Turn, keys: dict[str, str], command: Command) -> dict[str, str]:
        return {**keys, **NO_ATTACHMENTS}

    def sending(self, prompt: str, command: Command) -> AbstractContextManager[str]:
        """Without `client_composed`, a prompt that starts with `/` would run a command."""
        if "--input-format" in self.flags:
            return nullcontext(prompt)
        message = {"role": "user", "content": to_utf8(prompt).decode()}
        event = {"type": "user", "message": message, "client_composed": True}
        return nullcontext(json.dumps(event, ensure_ascii=False) + "\n")

    def reader(self, command: Command) -> EventReader:
        return _Reader(self.services.secrets)


class _Reader(EventReader):
    def __init__(self, secrets: Secrets) -> None:
        super().__init__(secrets)
        self._result: Report | None = None
        # What the results say that this run used, subagents included. Older versions do not.
        self._reported: list[Usage] = []
        # The token counts of each reply since the last result, by its id.
        self._replies: dict[str, dict[str, Json]] = {}
        # The id of the reply that is being streamed, by the tool call of its subagent.
        self._streaming: dict[str | None, str] = {}

    def read_event(self, event: Json) -> str:
        kind = event["type"]
        if kind == "result":
            self._read_result(event)
        elif kind == "stream_event":
            self._read_partial(event["event"], event.get("parent_tool_use_id"))
        elif kind == "assistant":
            self._start_reply(event["message"])
            content = event["message"]["content"]
            self.tool_calls += sum(block["type"] == "tool_use" for block in content)
            return self.from_model(_shown(content))
        elif kind == "user":
            return self.from_tool(_shown(event["message"]["content"]))
        elif event.get("subtype") == "api_retry":
            status, error = count(event, "error_status"), to_text(event.get("error"))
            self.retrying(status, error, is_first=event.get("attempt") == 1)
            return f"retrying after {error}\n"
        return ""

    def report(self, exit_code: int | None) -> Report:
        return self._result or Report(None)

    def own_usage(self, report: Report, earlier: Report | None) -> Usage:
        finished = self._reported or [without_earlier_cost(report, earlier)]
        return total_usage([*finished, *map(anthropic.usage_of, self._replies.values())]) or Usage()

    def _read_result(self, result: Json) -> None:
        self._result = claude_report(result)
        self._replies.clear()
        self._reported += map(_usage_of, result.get("model_usage_since_last_result", {}).values())
        if result.get("model_usage_since_last_result") == {}:
            self._reported.append(Usage(0, 0, 0))
        for denial in result.get("permission_denials", ()):
            self.note_denial(to_text(denial["tool_name"]), denial.get("tool_input"))

    def _read_partial(self, event: Json, subagent: str | None) -> None:
        if event["type"] == "message_start":
            self._start_reply(event["message"])
            self._streaming[subagent] = event["message"]["id"]
        elif event["type"] == "message_delta":
            counts = {name: value for name, value in event["usage"].items() if value is not None}
            self._replies[self._streaming[subagent]].update(counts)

    def _start_reply(self, message: Json) -> None:
        self._replies.setdefault(message["id"], dict(message["usage"]))


def _usage_of(counts: Json) -> Usage:
    written = count(counts, "cacheCreationInputTokens")
    long_lived = count(counts, "cacheCreationEphemeral1hInputTokens")
    return Usage(
        count_all(counts, *_INPUT_COUNTS),
        count(counts, "outputTokens"),
        cost(counts, "costUSD"),
        count(counts, "cacheReadInputTokens"),
        surcharge_tokens(written, long_lived, ONE_HOUR_SURCHARGE),
    )


def _shown(content: Json) -> str:
    if not isinstance(content, list):
        return as_line(content)
    return "".join(
        tool_call(block["name"], block["input"])
        if block["type"] == "tool_use"
        else _shown(block.get("text") or block.get("content"))
        for block in content
    )


create = ClaudeCode
