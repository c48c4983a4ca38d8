"""Reads what an agent CLI prints, and says what that means for its job."""

import json
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import AttemptOutput
from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_utf8
from ci_parallel.core.usage import Usage, total_usage
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.prompt import anthropic
from ci_parallel.runners.prompt.base import Answer, PreparedPrompt, PromptRunner
from ci_parallel.runners.prompt.errors import (
    Ending,
    ending_of,
    is_key_rejected,
    is_quota_spent,
    quota_error,
)
from ci_parallel.runners.prompt.usage import cost, count, count_all, parse_reply, surcharge_tokens
from ci_parallel.runners.shell.process import directory
from ci_parallel.system.git.status import read_file_times
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.tasks import in_thread

GEMINI_AUTH_EXIT = 41
# With one of these, the user has chosen what becomes of the session.
CLAUDE_SESSION_FLAGS = frozenset(
    {"--no-session-persistence", "--resume", "-r", "--continue", "-c", "--session-id"}
)
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)
_CODEX_STATUS = re.compile(r"unexpected status (\d{3})\b")

_QUOTED = re.compile(r"'[^']*'" + r'|"(?:[^"\\]|\\.)*+"')
_WRITES = re.compile(
    # Output that goes to another stream, or to a temporary file, changes nothing that matters.
    r">>?+[ \t]*+(?![&>(=]|/dev/|/tmp/)"
    r"|(?:^|[\n;|&(])[ \t]*(?:(?:tee|touch|cp|mv|rm|patch|apply_patch)\b(?![^\n;|&]* /tmp/)"
    r"|(?:sed|perl)[ \t]+(?:-\w+[ \t]+)*-(?:[Eprn]*i|-in-place)|git[ \t]+(?:apply|mv|rm)\b)"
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

# After the first rejection, a CLI that is logged in renews its token.
_REJECTIONS_TO_GIVE_UP = 2


# Reads the JSON that each agent CLI prints.


class Report(Struct, frozen=True):
    text: str | None
    # Claude Code's cost is that of the whole session so far; its tokens are this call's.
    usage: Usage = Usage()
    error: str | None = None
    # The HTTP status with which the model's API caused the error.
    status: int | None = None
    # Why the model stopped, where the tool passes that on.
    finish_reason: str = ""
    session: str | None = None
    # The output tokens that the cost covers.
    priced_tokens: int | None = None


def read_report(form: str, stdout: str) -> Report:
    """Without text or error if the output is not in that format."""
    try:
        return _READERS[form](stdout)
    except UNREADABLE:
        return Report(None)


def gemini_failure(stderr: str) -> Report | None:
    """Gemini CLI reports a failed API call on stderr, as the last JSON among its stack traces."""
    start = f"\n{stderr}".rfind("\n{")
    with suppress(*UNREADABLE):
        result = json.JSONDecoder().raw_decode(stderr, max(start, 0))[0]
        if result["error"]:
            return _gemini_result(result)
    return None


def without_earlier_cost(report: Report, earlier: Report | None) -> Usage:
    """This call's share, since Claude Code's cost includes the session that it resumed."""
    usage = report.usage
    if earlier is None or usage.cost_usd is None or not _includes(report, earlier):
        return usage
    return replace(usage, cost_usd=round(usage.cost_usd - (earlier.usage.cost_usd or 0), 10))


def _includes(report: Report, earlier: Report) -> bool:
    """A version that starts its count again on resume must not have anything subtracted."""
    if (report.usage.cost_usd or 0) < (earlier.usage.cost_usd or 0):
        return False
    both = (earlier.priced_tokens or 0) + (report.usage.output_tokens or 0)
    return report.priced_tokens is None or report.priced_tokens >= both


def _objects(text: str) -> list[Json]:
    """The JSON that a tool printed: one value, perhaps after a banner, or one on each line."""
    for start in (0, text.find("\n{") + 1):
        with suppress(ValueError):
            value = parse_reply(text[start:])
            return value if isinstance(value, list) else [value]
    return [parse_reply(line) for line in text.split("\n") if line.startswith("{")]


def _models(by_name: Json) -> list[Json]:
    models = by_name.values() if isinstance(by_name, dict) else ()
    return [model for model in models if isinstance(model, dict)]


def _claude(text: str) -> Report:
    results = [one for one in _objects(text) if one.get("type", "result") == "result"]
    return claude_report(results[-1])


def claude_report(result: Json) -> Report:
    usage = anthropic.usage_of(result.get("usage"))
    session = result.get("session_id")
    is_usable = isinstance(session, str) and session[:1].isalnum() and " " not in session
    priced = [count(model, "outputTokens") or 0 for model in _models(result.get("modelUsage"))]
    report = Report(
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


def codex_report(events: Iterable[Json]) -> Report:
    answer, usage, error, is_finished = "", Usage(), None, False
    for event in events:
        kind = event.get("type")
        if kind == "item.completed" and event["item"].get("type") == "agent_message":
            answer = to_text(event["item"]["text"])
        elif kind == "turn.completed":
            turn = codex_usage(event.get("usage"))
            usage, error, is_finished = total_usage([usage, turn]) or usage, None, True
        elif kind in ("turn.failed", "error"):
            error = to_text((event.get("error") or event).get("message", kind))
    return Report(answer if is_finished else None, usage, error, codex_status(error or ""))


def codex_usage(counts: Json) -> Usage:
    read, written = count(counts, "input_tokens"), count(counts, "output_tokens")
    return Usage(
        read,
        written,
        cache_read_tokens=count(counts, "cached_input_tokens"),
        surcharge_tokens=surcharge_tokens(count(counts, "cache_write_input_tokens")),
    )


def codex_status(error: str) -> int | None:
    status = _CODEX_STATUS.search(error)
    return int(status[1]) if status else None


def _gemini_result(result: Json) -> Report:
    stats = result.get("stats")
    models = _models(stats.get("models") if isinstance(stats, dict) else None)
    usages = [
        Usage(count(tokens, "prompt"), count_all(tokens, "candidates", "thoughts"))
        for tokens in (model.get("tokens") for model in models)
    ]
    error, response = result.get("error"), result.get("response")
    return Report(
        None if response is None else to_text(response),
        total_usage(usages) or Usage(),
        to_text(error.get("message", error)) if error else None,
        count(error, "code"),
    )


_READERS: dict[str, Callable[[str], Report]] = {
    "text": Report,
    "claude": _claude,
    "codex": lambda text: codex_report(_objects(text)),
    "gemini": lambda text: _gemini_result(_objects(text)[-1]),
}


# Tells a shell command that is plainly meant to change a file.


def writes_a_file(command: str) -> bool:
    """What a program writes by itself cannot be told from here."""
    return bool(_WRITES.search(_QUOTED.sub("''", command)))


# What all agents that run on this machine share: they may change files, and they fail alike.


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


# Reads the events that an agent CLI prints while it works.


class EventReader(ABC):
    """Reads one run of a CLI, and turns its JSON Lines into a transcript for the log.

    The events are not logged themselves: they split text into pieces, and a secret with it.
    """

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets
        self.tool_calls = 0
        # The names of the tools whose calls the CLI denied.
        self.denied: list[str] = []
        self.has_denied_write = False
        # An error that the CLI is retrying in vain, and whom to tell of it.
        self.fatal: Report | None = None
        self.on_fatal: Callable[[], None] = lambda: None
        self._rejections = 0
        self._stdout, self._stderr = _Lines(), _Lines()

    @abstractmethod
    def read_event(self, event: Json) -> str:
        """Returns what the transcript shows of it."""

    def read_stderr(self, line: str) -> None:  # noqa: B027 - most CLIs say it all on stdout
        pass

    @abstractmethod
    def report(self, exit_code: int | None) -> Report:
        """What is known once the CLI has ended. It has no exit code if we stopped it."""

    def check(self) -> None:  # noqa: B027 - most CLIs report their own failures
        """Raises StepError if the run cannot have done its work, whatever the CLI reports."""

    def own_usage(self, report: Report, earlier: Report | None) -> Usage:
        """Without what the report repeats from the session that this run continued."""
        return report.usage

    def note_denial(self, tool: str, parameters: Json) -> None:
        """Each CLI's shell tool has its script as `command` or `cmd`."""
        self.denied.append(tool)
        if isinstance(parameters, dict):
            script = parameters.get("command") or parameters.get("cmd")
            self.has_denied_write |= isinstance(script, str) and writes_a_file(script)

    def from_model(self, text: str) -> str:
        """A token that no tool or prompt has shown the model before is its own invention."""
        self._secrets.add_samples(text)
        return text

    def from_tool(self, text: str) -> str:
        self._secrets.add_shapes(to_utf8(text))
        return text

    def feed(self, stdout: bytes, stderr: bytes) -> tuple[bytes, bytes]:
        for line in self._stderr.feed(stderr):
            self.read_stderr(line)
        return to_utf8("".join(map(self._read_line, self._stdout.feed(stdout)))), stderr

    def finish(self, exit_code: int | None) -> Report:
        self.feed(b"\n", b"\n")
        report = self.report(exit_code)
        if self.fatal and report.text is None:
            return replace(report, error=self.fatal.error, status=self.fatal.status)
        return report

    def retrying(self, status: int | None, error: str, *, is_first: bool) -> None:
        """The CLI is about to repeat a request, which failed for the first time or again."""
        self._rejections = (0 if is_first else self._rejections) + is_key_rejected(status, error)
        is_futile = self._rejections >= _REJECTIONS_TO_GIVE_UP or is_out_of_quota(status, error)
        if is_futile and not self.fatal:
            self.fatal = Report(None, error=error, status=status)
            self.on_fatal()

    def _read_line(self, line: str) -> str:
        with suppress(*UNREADABLE):
            return self.read_event(parse_reply(line))
        return as_line(line)


class _Lines:
    def __init__(self) -> None:
        self._unfinished = bytearray()

    def feed(self, chunk: bytes) -> list[str]:
        self._unfinished += chunk
        if b"\n" not in chunk:
            return []
        *lines, self._unfinished = self._unfinished.split(b"\n")
        return [line.decode(errors="replace") for line in lines]


def as_line(value: Json) -> str:
    text = to_text(value).rstrip("\n") if value else ""
    return text and f"{text}\n"


def tool_call(name: Json, arguments: Json) -> str:
    return f"> {to_text(name)} {to_text(arguments)}\n"
