"""A result's `status` and `error.code` have few values. Comparing with another is a mistake."""

from contextvars import ContextVar
from enum import StrEnum
from typing import Any

from ci_parallel.core.errors import Code, TemplateError
from ci_parallel.core.results import Status
from ci_parallel.core.values import describe, one_of

# The strings that the current expression puts in place of a missing value, as `default('')` does.
FALLBACKS: ContextVar[frozenset[str]] = ContextVar("fallbacks", default=frozenset())

FIELD_VALUES: dict[tuple[str | int, ...], type[StrEnum]] = {
    ("status",): Status,
    ("error", "code"): Code,
}
_SYNONYMS = {
    **dict.fromkeys(("success", "succeeded", "successful", "ok", "pass", "passed"), "completed"),
    **dict.fromkeys(("failure", "error"), "failed"),
}


def why_never(values: type[StrEnum], text: str) -> tuple[str, str] | None:
    """The message and the hint, if the text is none of the values."""
    known = [str(value) for value in values]
    if text in known:
        return None
    if values is Code:
        hint = one_of(text.upper(), known, "codes")
        return f"a result's error.code is never {describe(text)}", hint
    meant = _SYNONYMS.get(text.lower())
    hint = f"write '{meant}'" if meant else f"write one of: {', '.join(known)}"
    return (
        f"a result's status is never {describe(text)}",
        f"{hint}; the status in a job's own output is output.status",
    )


def check_possible(value: Any, text: Any) -> None:
    """Raises TemplateError if the value is a status or a code, and the text cannot be one."""
    if not (isinstance(value, Status | Code) and isinstance(text, str)) or text in FALLBACKS.get():
        return
    if mistake := why_never(type(value), str(text)):
        raise TemplateError("; ".join(mistake))
