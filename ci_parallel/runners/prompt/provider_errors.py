"""What a provider's error means. Each has its own statuses and words for the same few causes."""

import re

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.values import Json, parse_json, to_text
from ci_parallel.runners.services import Config
from ci_parallel.system.http.client import HttpResponse, retry_after, status_error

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
    status, text = response.status, response.text
    wait = retry_after(response.headers)
    if status == 402 and wait is not None:
        # OpenRouter reserves credit for the requests in flight, and frees it as they end.
        return StepError(
            Code.HTTP_STATUS, message, transient=True, throttled=True, retry_after=wait
        )
    # Checked before the others, because a refusal may quote the prompt.
    if status in (400, 403) and _has_any(text, _REFUSAL_WORDS):
        return StepError(Code.REFUSED, message)
    if status < 500 and is_quota_spent(status, text):
        return quota_error(config, message)
    if is_key_rejected(status, text):
        lacking = "was rejected" if config.key else "is missing (set `api_key_env`)"
        return StepError(Code.AUTH, f"the key of '{config.name}' {lacking}: {message}")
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
    """For an error that came after the status line had already said 200."""
    code = error.get("code") if isinstance(error, dict) else None
    if isinstance(code, int) and 400 <= code < 600:
        return code
    text = to_text(error)
    return next((status for word, status in _STATUS_WORDS.items() if word in text), 500)


def message_in(text: str) -> str:
    try:
        body = parse_json(text)
        error = (body[0] if isinstance(body, list) else body)["error"]
        return to_text(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError):
        return text


def _should_retry(response: HttpResponse) -> bool | None:
    """None leaves it to the status. The providers' own SDKs also retry a 409."""
    advice = {"true": True, "false": False}.get(response.headers.get("x-should-retry", ""))
    return True if advice is None and response.status == 409 else advice


def _has_any(text: str, words: tuple[str, ...]) -> bool:
    lower = text.lower()
    return any(word in lower for word in words)
