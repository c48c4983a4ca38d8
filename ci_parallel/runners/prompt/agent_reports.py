"""Reads the JSON that each agent CLI prints."""

import json
import re
from collections.abc import Callable, Iterable
from contextlib import suppress

from msgspec import Struct

from ci_parallel.core.structs import replace
from ci_parallel.core.usage import Usage, total_usage
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.prompt import anthropic
from ci_parallel.runners.prompt.usage import cost, count, count_all, parse_reply, surcharge_tokens

GEMINI_AUTH_EXIT = 41
# With one of these, the user has chosen what becomes of the session.
CLAUDE_SESSION_FLAGS = frozenset(
    {"--no-session-persistence", "--resume", "-r", "--continue", "-c", "--session-id"}
)
UNREADABLE = (ValueError, LookupError, TypeError, AttributeError)
_CODEX_STATUS = re.compile(r"unexpected status (\d{3})\b")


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
