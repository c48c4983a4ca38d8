"""What a provider's errors and finish reasons mean. Each provider has its own words for them."""

import re
from collections.abc import Collection
from enum import Enum, auto
from functools import lru_cache

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.values import Json, parse_json, to_text
from ci_parallel.runners.services import Config
from ci_parallel.system.http.messages import HttpResponse, retry_after, status_error

_QUOTA_WORDS = (
    "insufficient_quota",
    "billing_not_active",
    "billing_error",
    "credit_balance_exhausted",
    "credit balance is too low",
    "spend_limit_exceeded",
    "spend_limit_reached",
    "usage_limit_exceeded",
    "specified api usage limits",
    "key limit exceeded",
)
_KEY_WORDS = (
    "api key not valid",
    "api key expired",
    "api_key_invalid",
    "invalid_api_key",
    "invalid api key",
    "incorrect api key",
    "key was reported as leaked",
    "unregistered callers",
    "authentication_error",
)
_REFUSAL_WORDS = ("content_filter", "content_policy", "moderation", "flagged", "guardrail")
_STATUS_WORDS = {
    "rate_limit": 429,
    "quota": 429,
    "billing": 402,
    "authentication": 401,
    "invalid_request": 400,
}
# Google names the quota that ran out, and gives its wait, in `error.details`.
_DAILY_QUOTA = re.compile(r'"quotaId"\s*:\s*"[^"]*(PerDay|Daily)')
_RETRY_DELAY = re.compile(r'"retryDelay"\s*:\s*"([0-9]{1,12}(?:\.[0-9]+)?)s"')


def classify(response: HttpResponse, message: str, config: Config) -> StepError:
    """Turns a provider's error response into a StepError that names its cause."""
    status, text = response.status, response.text
    wait = retry_after(response.headers)
    if status == 402 and wait is not None:
        # OpenRouter reserves credit for the requests in flight, and frees it as they end.
        return StepError(
            Code.HTTP_STATUS, message, transient=True, throttled=True, retry_after=wait
        )
    # Refusals are checked first, because one may quote a prompt that has the words below.
    if status in (400, 403) and _has_any(text, _REFUSAL_WORDS):
        return StepError(Code.REFUSED, message)
    if status < 500 and is_quota_spent(status, text):
        return quota_error(config, message)
    if is_key_rejected(status, text):
        problem = "was rejected" if config.key else "is missing (set `api_key_env`)"
        return StepError(Code.AUTH, f"the key of '{config.name}' {problem}: {message}")
    error = status_error(response, message, transient=_should_retry(response))
    if error.transient and wait is None and (delay := _RETRY_DELAY.search(text)):
        error.retry_after = float(delay[1])
    return error


def is_quota_spent(status: int | None, text: str) -> bool:
    return status == 402 or _has_any(text, _QUOTA_WORDS) or bool(_DAILY_QUOTA.search(text))


def is_key_rejected(status: int | None, text: str) -> bool:
    """A 403 alone is not enough: it may concern only one prompt or one model."""
    return status == 401 or (status in (400, 403, None) and _has_any(text, _KEY_WORDS))


def quota_error(config: Config, message: str) -> StepError:
    return StepError(Code.QUOTA, f"the quota of '{config.name}' is used up: {message}")


def status_of(error: Json) -> int:
    """The HTTP status that fits an error in the body of a response whose status was 200."""
    code = error.get("code") if isinstance(error, dict) else None
    if isinstance(code, int) and 400 <= code < 600:
        return code
    text = to_text(error)
    return next((status for word, status in _STATUS_WORDS.items() if word in text), 500)


def message_in(text: str) -> str:
    """The message in a provider's JSON error, or the whole text if it has none."""
    try:
        body = parse_json(text)
        error = (body[0] if isinstance(body, list) else body)["error"]
        return to_text(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError):
        return text


def _should_retry(response: HttpResponse) -> bool | None:
    """Whether to retry, or None if the status decides. The providers' own SDKs retry a 409."""
    advice = {"true": True, "false": False}.get(response.headers.get("x-should-retry", ""))
    return True if advice is None and response.status == 409 else advice


def _has_any(text: str, words: tuple[str, ...]) -> bool:
    lower = text.lower()
    return any(word in lower for word in words)


class Ending(Enum):
    """What a finish reason means. Providers add their own reasons, so the words in it decide."""

    NORMAL = auto()
    FILTER = auto()
    LENGTH = auto()
    ERROR = auto()
    TOOL = auto()
    UNKNOWN = auto()


# The first match wins.
_PATTERNS = {
    Ending.NORMAL: r"^(stop(_sequence)?|end(_turn)?|eos(_token)?|complete|completed|finished)$",
    Ending.FILTER: r"filter|refus|safety|recitation|block|prohibit|spii|moderat|guardrail|sensitiv",
    Ending.LENGTH: r"length|max_?(\w+_)?tokens|token_limit|context_window|truncat",
    Ending.ERROR: r"error|abort|fail|cancel|malformed|timeout|incomplete|insufficient",
    Ending.TOOL: r"tool|function_call|pause_turn",
}
# The finish reason of a complete reply that gives none.
NO_REASON = "none"
_THINKING = re.compile(r"\A(?:\s*<think>.*?(?:</think>|\Z))+(?:[ \t]*\r?\n)*", re.DOTALL)
_MATCHERS = {ending: re.compile(pattern, re.IGNORECASE) for ending, pattern in _PATTERNS.items()}


class PartialReplyError(StepError):
    """The reply is unusable, but it was paid for, so the result keeps it."""

    def __init__(self, code: Code, message: str, text: str) -> None:
        super().__init__(code, message)
        self.text = text


@lru_cache(maxsize=256)
def ending_of(reason: str) -> Ending:
    return next(
        (ending for ending in _MATCHERS if _MATCHERS[ending].search(reason)), Ending.UNKNOWN
    )


def is_failure(reason: str) -> bool:
    return ending_of(reason) not in (Ending.NORMAL, Ending.UNKNOWN)


def finished_text(text: str | None, reason: str | None, accepted: Collection[str] = ()) -> str:
    """Returns the text if its ending is normal or `accepted` by the user. Raises StepError."""
    if reason is None:
        raise StepError(Code.CONNECTION, "the stream ended before the reply did", transient=True)
    ending = ending_of(reason)
    if ending is Ending.LENGTH:
        message = "the reply was cut off at the token limit; raise `max_tokens`"
        raise PartialReplyError(Code.TRUNCATED, message, text or "")
    if reason in accepted:
        ending = Ending.NORMAL
    if ending is Ending.FILTER:
        raise PartialReplyError(Code.REFUSED, f"the model refused to answer ({reason})", text or "")
    if text is None or ending in (Ending.ERROR, Ending.TOOL):
        message = f"the model gave no answer (it ended with '{reason}')"
        raise StepError(Code.BAD_REPLY, message, transient=ending is not Ending.TOOL)
    if ending is Ending.UNKNOWN:
        what = (
            "no finish reason" if reason == NO_REASON else f"the unknown finish reason '{reason}'"
        )
        message = (
            f"the reply has {what}, so it may be incomplete; if that is how this server ends a "
            f"whole reply, add `finish_reasons: [{reason}]` to the runner"
        )
        raise PartialReplyError(Code.BAD_REPLY, message, text)
    return text


def without_thinking(text: str) -> str:
    """Removes the `<think>` blocks that some servers put first. An unclosed one leaves nothing."""
    return _THINKING.sub("", text)


def check_thinking_ends(text: str) -> None:
    """Raises StepError if a `<think>` block is unclosed. A retry would most likely end alike."""
    thinking = _THINKING.match(text)
    if thinking and not thinking[0].rstrip().endswith("</think>"):
        message = (
            "the model stopped inside its <think> block, before any reply; "
            "raise `max_tokens` or the server's own limit, or turn thinking off"
        )
        raise StepError(Code.BAD_REPLY, message)


def empty_reply_error() -> StepError:
    message = "the reply is empty; if there may be nothing to say, ask for a word such as NONE"
    return StepError(Code.BAD_REPLY, message, transient=True)
