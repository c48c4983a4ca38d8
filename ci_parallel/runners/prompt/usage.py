"""Counts and prices tokens: those that a provider reports, and estimates where it does not.

A reported figure that cannot be true counts as unknown. Each figure is checked by itself, so that
one bad figure does not cost the others, or the reply.
"""

import json
import math
import re
from typing import NotRequired, TypedDict

from ci_parallel.core.attempts import Usage
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, parse_json

# These are far above what one reply can use, and low enough that no sum or price overflows.
_MOST_TOKENS = 10**10
_MOST_USD = 10**6
_MOST_DIGITS = 300
_NUMBERS = (int, float)
# What writing to the prompt cache adds to the price of input. The first is for the default
# lifetime, and is the same at Anthropic and OpenAI.
_SURCHARGE = 0.25
ONE_HOUR_SURCHARGE = 1.0
TWELVE_HOUR_SURCHARGE = 1.5

# Each match is one token: most words, a part of a long one, a digit or two, a few signs.
_LIKELY_TOKEN = re.compile(
    r" ?[A-Z]?[a-z]{1,9}| ?[A-Z]{1,4}|[0-9]{1,2}| ?[!-/:-@\[-`{-~]{1,2}|\s{1,16}|[^\x00-\x7f]|.",
    re.DOTALL,
)
# Each match is at least one token: a word, a few digits, or a few Chinese, Japanese or Korean
# characters. Punctuation and space count for nothing, since long runs of them can be one token.
_CERTAIN_TOKEN = re.compile(
    r"[A-Za-z\u00c0-\u1fff]{1,16}|[0-9]{1,4}|[\u3040-\u9fff\uac00-\ud7af]{1,3}",
)


class Price(TypedDict):
    """A runner's `price`, in US dollars for a million tokens."""

    input: float
    output: float
    cached_input: NotRequired[float]


def count(usage: Json, name: str) -> int | None:
    """The token count under `name`, or None if it is missing or cannot be true."""
    value: Json = usage.get(name) if isinstance(usage, dict) else None
    return int(value) if type(value) in _NUMBERS and 0 <= value <= _MOST_TOKENS else None


def count_all(usage: Json, *names: str) -> int | None:
    """The sum of the counts that are present. None if there is none, or one cannot be true."""
    present = [name for name in names if isinstance(usage, dict) and usage.get(name) is not None]
    counts = [count(usage, name) for name in present]
    return sum(filter(None, counts)) if counts and None not in counts else None


def cost(usage: Json, name: str) -> float | None:
    """The cost under `name`, or None if it is missing or cannot be true."""
    value: Json = usage.get(name) if isinstance(usage, dict) else None
    return value if type(value) in _NUMBERS and 0 <= value <= _MOST_USD else None


def surcharge_tokens(
    written: int | None, long_lived: int | None = None, long_surcharge: float = 0
) -> float | None:
    """The extra charge for writing to the prompt cache, as a number of input tokens.

    `long_lived` is the part of the written tokens that the cache keeps for longer.
    """
    if not written:
        return None
    long_lived = min(long_lived or 0, written)
    return (written - long_lived) * _SURCHARGE + long_lived * long_surcharge


def priced(usage: Usage, price: Price | None) -> Usage:
    """Returns the usage with its cost, if the runner has a `price` and both counts are known."""
    if not price or usage.input_tokens is None or usage.output_tokens is None:
        return usage
    read = min(usage.cache_read_tokens or 0, usage.input_tokens) if "cached_input" in price else 0
    uncached = usage.input_tokens - read + (usage.surcharge_tokens or 0)
    cached = read * price.get("cached_input", 0)
    usd = (uncached * price["input"] + cached + usage.output_tokens * price["output"]) / 1e6
    return replace(usage, cost_usd=round(usd, 10))


def estimate_tokens(text: str) -> int:
    """Estimates the tokens in a text by cutting it roughly where byte-pair tokenizers do.

    It uses no real tokenizer, because each model has its own.
    """
    return _LIKELY_TOKEN.subn("", text)[1]


def fewest_tokens(text: str) -> int:
    """A lower bound on what any tokenizer makes of a text, for checks that must not guess high."""
    return _CERTAIN_TOKEN.subn("", text)[1]


def parse_reply(text: str) -> Json:
    """Parses JSON, and turns a number such as NaN into a string. Raises ValueError.

    A paid answer must not be thrown away because of a figure beside it.
    """
    try:
        return parse_json(text)
    except ValueError:
        try:
            value = json.loads(text, parse_float=_finite, parse_constant=_finite, parse_int=_short)
            return parse_json(json.dumps(value))
        except RecursionError:
            raise ValueError("it nests too deeply") from None


def _finite(text: str) -> float | str:
    return float(text) if math.isfinite(float(text)) else text


def _short(text: str) -> int | str:
    return int(text) if len(text) <= _MOST_DIGITS else text
