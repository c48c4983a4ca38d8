"""Claude Code: how to run it, and how to read its output."""

import json
from contextlib import AbstractContextManager, nullcontext, suppress

from ci_parallel.core.attempts import Usage, total_usage
from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_utf8
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.agents.reports import (
    UNREADABLE,
    AgentReport,
    EventReader,
    FinishedRun,
    OutputFormat,
    as_line,
    json_values,
    per_model,
    tool_call,
)
from ci_parallel.runners.agents.runner import AGENT_TYPE, AgentRunner, AgentTurn, Cli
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

# With one of these flags, the user has chosen what becomes of the session.
_SESSION_FLAGS = frozenset(
    {"--no-session-persistence", "--resume", "-r", "--continue", "-c", "--session-id"}
)
CLI = Cli(
    "claude",
    "@anthropic-ai/claude-code",
    ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN", "CLAUDE_CODE_OAUTH_TOKEN"),
    setting_prefixes=("ANTHROPIC_", "CLAUDE_"),
    can_fork=True,
    session_flags=_SESSION_FLAGS,
    edit_tools=frozenset({"Write", "Edit", "NotebookEdit"}),
)
RUNNER_TYPE = replace(AGENT_TYPE, knows_cost=lambda settings: True, key_variables=CLI.key_variables)

# Only partial messages have each reply's final count of output tokens.
_OUTPUT = ("--output-format=stream-json", "--verbose", "--include-partial-messages")
# These tools keep their state in the working directory.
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
# The CLI would attach any file that the prompt names after an `@`, with no permission check.
_NO_ATTACHMENTS = {"CLAUDE_CODE_DISABLE_ATTACHMENTS": "1"}
_INPUT_COUNTS = ("inputTokens", "cacheReadInputTokens", "cacheCreationInputTokens")


class ClaudeCode(AgentRunner):
    cli = CLI

    def arguments(self, turn: AgentTurn) -> list[str]:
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

    def variables(self, turn: AgentTurn, keys: dict[str, str], command: Command) -> dict[str, str]:
        return {**keys, **_NO_ATTACHMENTS}

    def sending(self, prompt: str, command: Command) -> AbstractContextManager[str]:
        """Without `client_composed`, a prompt that starts with `/` would run a command."""
        if "--input-format" in self.flags:
            return nullcontext(prompt)
        message = {"role": "user", "content": to_utf8(prompt).decode()}
        event = {"type": "user", "message": message, "client_composed": True}
        return nullcontext(json.dumps(event, ensure_ascii=False) + "\n")

    def reader(self, command: Command) -> EventReader:
        return _ClaudeReader(self.services.secrets)


class _ClaudeReader(EventReader):
    """Reads `stream-json` events, and counts each reply's tokens in case no result comes."""

    def __init__(self, secrets: Secrets) -> None:
        super().__init__(secrets)
        self._result: AgentReport | None = None
        # This run's usage according to its results, subagents included. Old versions report none.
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
            return self.from_model(_transcript_of(content))
        elif kind == "user":
            return self.from_tool(_transcript_of(event["message"]["content"]))
        elif event.get("subtype") == "api_retry":
            status, error = count(event, "error_status"), to_text(event.get("error"))
            self.retrying(status, error, is_first=event.get("attempt") == 1)
            return f"retrying after {error}\n"
        return ""

    def report(self, exit_code: int | None) -> AgentReport:
        return self._result or AgentReport(None)

    def own_usage(self, report: AgentReport, earlier: AgentReport | None) -> Usage:
        finished = self._reported or [without_earlier_cost(report, earlier)]
        return total_usage([*finished, *map(anthropic.usage_of, self._replies.values())]) or Usage()

    def _read_result(self, result: Json) -> None:
        self._result = _report_of(result)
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
    """Reads one model's entry of `model_usage_since_last_result`."""
    written = count(counts, "cacheCreationInputTokens")
    long_lived = count(counts, "cacheCreationEphemeral1hInputTokens")
    return Usage(
        count_all(counts, *_INPUT_COUNTS),
        count(counts, "outputTokens"),
        cost(counts, "costUSD"),
        count(counts, "cacheReadInputTokens"),
        surcharge_tokens(written, long_lived, ONE_HOUR_SURCHARGE),
    )


def _transcript_of(content: Json) -> str:
    if not isinstance(content, list):
        return as_line(content)
    return "".join(
        tool_call(block["name"], block["input"])
        if block["type"] == "tool_use"
        else _transcript_of(block.get("text") or block.get("content"))
        for block in content
    )


def _read_finished(run: FinishedRun) -> AgentReport:
    with suppress(*UNREADABLE):
        events = json_values(run.stdout)
        results = [event for event in events if event.get("type", "result") == "result"]
        return _report_of(results[-1])
    return AgentReport(None)


def _report_of(result: Json) -> AgentReport:
    """Reads the `result` event, with which both of the CLI's JSON formats end."""
    usage = anthropic.usage_of(result.get("usage"))
    session = result.get("session_id")
    is_usable = isinstance(session, str) and session[:1].isalnum() and " " not in session
    priced = [count(model, "outputTokens") or 0 for model in per_model(result.get("modelUsage"))]
    report = AgentReport(
        None,
        replace(usage, cost_usd=cost(result, "total_cost_usd")),
        session=session if is_usable else None,
        priced_tokens=sum(priced) if priced else None,
    )
    # A failed API call still says `subtype: success`.
    if result.get("is_error") or result.get("subtype", "success") != "success":
        has_no_key = result.get("api_error") == "no_credential"
        return replace(
            report,
            error=to_text(result.get("result") or result.get("errors") or result.get("subtype")),
            status=401 if has_no_key else count(result, "api_error_status"),
            finish_reason=to_text(result.get("api_error") or result.get("stop_reason") or ""),
        )
    structured = result.get("structured_output")
    text = to_text(result["result"] if structured is None else structured)
    return replace(report, text=text, finish_reason=to_text(result.get("stop_reason") or ""))


def without_earlier_cost(report: AgentReport, earlier: AgentReport | None) -> Usage:
    """This call's own usage. Claude Code's cost includes the session that it resumed."""
    usage = report.usage
    if earlier is None or usage.cost_usd is None or not _includes_earlier_cost(report, earlier):
        return usage
    return replace(usage, cost_usd=round(usage.cost_usd - (earlier.usage.cost_usd or 0), 10))


def _includes_earlier_cost(report: AgentReport, earlier: AgentReport) -> bool:
    """False for a version of the CLI that starts its count again on resume."""
    if (report.usage.cost_usd or 0) < (earlier.usage.cost_usd or 0):
        return False
    both = (earlier.priced_tokens or 0) + (report.usage.output_tokens or 0)
    return report.priced_tokens is None or report.priced_tokens >= both


create = ClaudeCode
FORMAT = OutputFormat(_read_finished, "--output-format json", lambda env, scratch: _NO_ATTACHMENTS)
