"""An agent's command-line tool: the prompt goes in on stdin, and the reply comes out on stdout."""

from collections.abc import Callable
from contextlib import suppress
from typing import NamedTuple

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import Reply, Usage, total_usage
from ci_parallel.core.scripts import argument
from ci_parallel.core.shapes import ARGV, VARIABLE, RunnerKind, choice
from ci_parallel.core.text import whole
from ci_parallel.core.values import Json, parse_json, to_text
from ci_parallel.runners import anthropic
from ci_parallel.runners.local import Execution, directory, encoded, environment, exit_error
from ci_parallel.runners.models import count
from ci_parallel.runners.prompts import Answer, PromptCall, PromptRunner
from ci_parallel.runners.services import Config, Services
from ci_parallel.system.processes import Command

KIND = RunnerKind(
    "prompt",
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


class _Report(NamedTuple):
    text: str | None
    usage: Usage = Usage()
    error: str | None = None
    key_rejected: bool = False
    session: str | None = None


class CommandRunner(PromptRunner):
    def __init__(self, config: Config, services: Services) -> None:
        super().__init__(config, services)
        self._argv = [argument(word) for word in config.settings["command"]]
        self._format = config.text("format", "text")

    async def ask(self, call: PromptCall, reply: Reply) -> Answer:
        reply.usage = Usage()
        where = directory(call.job.scope, self.services)
        printed = Reply()
        execution = Execution(call.job.key, self.services, obeys_masks=False)
        try:
            code = await execution.run(self._command(call, where), printed)
        finally:
            reply.log_file = printed.log_file
        try:
            report = _READERS[self._format](whole(printed.response or ""))
        except (ValueError, LookupError, TypeError, AttributeError):
            report = _Report(None)
        reply.usage = report.usage

        said = self.services.secrets.excerpt(report.error or "")
        if report.key_rejected or (self._format == "gemini" and code == _GEMINI_AUTH_EXIT):
            raise StepError(Code.AUTH, f"the key of '{self.config.name}' was rejected: {said}")
        if report.error is not None:
            raise StepError(
                Code.AGENT_FAILED, f"the agent reported an error: {said}", transient=True
            )
        if code:
            raise exit_error(code, printed.stderr, self.services.secrets)
        if report.text is None:
            message = f"the output is not a finished reply in the format '{self._format}'"
            raise StepError(
                Code.BAD_REPLY, f"{message}; does `command` have {_JSON_FLAGS[self._format]}?"
            )
        return Answer(report.text, report.session and f"{report.session} {where}")

    def _command(self, call: PromptCall, where: str) -> Command:
        env = environment(call.job.scope, self.services)
        if self.config.key:
            env.update(encoded({self.config.text("api_key_env"): self.config.key}))
        # Claude Code files its sessions by folder. Always forking leaves the original to others.
        session, _, folder = (call.handle or "").partition(" ")
        forks = folder == where and not _OWN_SESSION_FLAGS.intersection(self._argv)
        argv = [*self._argv, "--resume", session, "--fork-session"] if forks else self._argv
        return Command(argv, env, where, call.as_one_text(remembers=forks))


def create(config: Config, services: Services) -> CommandRunner:
    return CommandRunner(config, services)


def _objects(text: str) -> list[Json]:
    """The JSON that a tool printed: one value, perhaps after a banner, or one on each line."""
    for start in (0, text.find("\n{") + 1):
        with suppress(ValueError):
            value = parse_json(text[start:])
            return value if isinstance(value, list) else [value]
    return [parse_json(line) for line in text.split("\n") if line.startswith("{")]


def _claude(text: str) -> _Report:
    result = [one for one in _objects(text) if one.get("type", "result") == "result"][-1]
    usage = anthropic.usage_of(result.get("usage"))
    if isinstance(cost := result.get("total_cost_usd"), int | float):
        usage = usage._replace(cost_usd=cost)
    # A failed API call still says `subtype: success`.
    if result.get("is_error") or result.get("subtype", "success") != "success":
        error = to_text(result.get("result") or result.get("errors") or result.get("subtype"))
        return _Report(None, usage, error, key_rejected=result.get("api_error_status") == 401)
    structured = result.get("structured_output")
    session = result.get("session_id")
    is_usable = isinstance(session, str) and session[:1].isalnum() and " " not in session
    return _Report(
        to_text(result["result"] if structured is None else structured),
        usage,
        session=session if is_usable else None,
    )


def _codex(text: str) -> _Report:
    answer, usage, error, is_finished = None, Usage(), None, False
    for event in _objects(text):
        kind = event.get("type")
        if kind == "item.completed" and event["item"].get("type") == "agent_message":
            answer = to_text(event["item"]["text"])
        elif kind == "turn.completed":
            counts = event.get("usage")
            turn = Usage(count(counts, "input_tokens"), count(counts, "output_tokens"))
            usage, error, is_finished = total_usage([usage, turn]) or usage, None, True
        elif kind in ("turn.failed", "error"):
            error = to_text((event.get("error") or event).get("message", kind))
    return _Report(answer if is_finished else None, usage, error)


def _gemini(text: str) -> _Report:
    result = _objects(text)[-1]
    usages = []
    for model in (result.get("stats") or {}).get("models", {}).values():
        tokens = model.get("tokens")
        written = (count(tokens, "candidates") or 0) + (count(tokens, "thoughts") or 0)
        usages.append(Usage(count(tokens, "prompt"), written))
    error, response = result.get("error"), result.get("response")
    return _Report(
        None if response is None else to_text(response),
        total_usage(usages) or Usage(),
        to_text(error.get("message", error)) if error else None,
    )


_READERS: dict[str, Callable[[str], _Report]] = {
    "text": _Report,
    "claude": _claude,
    "codex": _codex,
    "gemini": _gemini,
}
