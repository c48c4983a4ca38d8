"""Notices that a server has dropped part of a prompt, as Ollama does if its context is too small.

The only sign is the reported count of input tokens, so this compares it with the fewest tokens
that any tokenizer could make of the prompt.
"""

import re
from collections.abc import Iterator

from ci_parallel.core.errors import Code
from ci_parallel.core.values import Json
from ci_parallel.runners.prompt.base import PreparedPrompt
from ci_parallel.runners.prompt.endings import PartialReplyError
from ci_parallel.runners.prompt.usage import count

# Each match is at least one token: a word, a few digits, or a few Chinese, Japanese or Korean
# characters. Punctuation and space count for nothing, since long runs of them can be one token.
_TOKEN = re.compile(
    r"[A-Za-z\u00c0-\u1fff]{1,16}|[0-9]{1,4}|[\u3040-\u9fff\uac00-\ud7af]{1,3}",
)
# A lower count is no context's size. It is a placeholder, from a gateway that does not count.
_SMALLEST_CONTEXT = 128
# With one of these in `params`, the user has asked the server to shorten the prompt.
SHORTENING_PARAMS = frozenset({"truncation", "truncate_prompt_tokens", "transforms"})


def check_whole_prompt_was_read(prompt: PreparedPrompt, read: int, reply: str) -> None:
    """Raises PartialReplyError."""
    texts = [prompt.system or "", *(message["content"] for message in prompt.messages)]
    if not _SMALLEST_CONTEXT <= read < sum(map(len, texts)):
        return
    fewest = sum(_TOKEN.subn("", text)[1] for text in texts)
    if read < (fewest if is_context_size(read) else fewest / 2):
        message = (
            f"the server read only {read:,} tokens of a prompt that has at least {fewest:,}; "
            "shorten the prompt, or raise the server's context length "
            "(for Ollama, OLLAMA_CONTEXT_LENGTH)"
        )
        raise PartialReplyError(Code.TRUNCATED, message, reply)


def is_context_size(tokens: int) -> bool:
    """A prompt that was cut to fit has a power of two, or one less, which is seldom by chance."""
    return tokens.bit_count() == 1 or (tokens + 1).bit_count() == 1


def with_cached(input_tokens: int, report: Json) -> int:
    """Some gateways leave cached tokens out of the input, and report them under various names."""
    cached = sum(_cached_counts(report))
    return input_tokens + cached if cached > input_tokens else input_tokens


def _cached_counts(report: Json) -> Iterator[int]:
    for holder in (report, *report.values()) if isinstance(report, dict) else ():
        names = holder if isinstance(holder, dict) else ()
        yield from (count(holder, name) or 0 for name in names if "cache" in name.lower())
