"""What a model's finish reason means. Providers add their own, so this goes by the words in it."""

import re
from collections.abc import Collection
from enum import Enum, auto
from functools import lru_cache

from ci_parallel.core.errors import Code, StepError


class Ending(Enum):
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
# Stands for the reason of a whole reply that gives none.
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
    return next((one for one in _MATCHERS if _MATCHERS[one].search(reason)), Ending.UNKNOWN)


def is_failure(reason: str) -> bool:
    return ending_of(reason) not in (Ending.NORMAL, Ending.UNKNOWN)


def finished_text(text: str | None, reason: str | None, accepted: Collection[str] = ()) -> str:
    """Raises StepError unless the reply has a normal ending, or one that the user `accepted`."""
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
    """Some servers put a model's reasoning before its reply. If it has no end, nothing is left."""
    return _THINKING.sub("", text)


def check_thinking_ends(text: str) -> None:
    """Raises StepError. The same request would most likely end in the same way."""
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
