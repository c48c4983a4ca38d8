"""JSON values: turning them into text and back, limiting their size, and describing them."""

import json
import math
import re
from collections.abc import Iterable
from difflib import get_close_matches
from typing import Any, TypeAlias

import msgspec

from ci_parallel.core.bounds import MAX_DATA_NESTING, MAX_VALUES
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.text import to_utf8

_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'
_TABLE_STRING = r'"[^"]*+"'

Json: TypeAlias = Any

_NUMBER = re.compile(r"-?\d{1,100}(\.\d+)?([eE][-+]?\d+)?")
_WORDS = {"true": True, "false": False, "null": None}

_STRING_OR_EXPONENT = re.compile(rb'("(?:[^"\\]++|\\.)*+")|e(?=[0-9])')


def to_text(value: Json) -> str:
    """Returns a string as it is, and anything else as JSON."""
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def as_typed(text: str) -> Json:
    """The JSON scalar that prints as exactly this text, else the text: `3.10` is not 3.1."""
    if text in _WORDS:
        return _WORDS[text]
    if _NUMBER.fullmatch(text):
        number = int(text) if text.lstrip("-").isdigit() else float(text)
        if repr(number) == text:
            return number
    return text


def _finite(text: str) -> float:
    number = float(text)
    if not math.isfinite(number):
        raise ValueError(f"{text} is not a JSON number")
    return number


_decoder = json.JSONDecoder(parse_float=_finite, parse_constant=_finite)


def parse_json(text: str) -> Json:
    """Parse only what can be written back as valid JSON.

    Raises ValueError, or StepError if it has too many values.
    """
    check_json_size(text)
    try:
        value = _decoder.decode(text.removeprefix("\ufeff"))
        too_deep = text.count("[") + text.count("{") > MAX_DATA_NESTING and _is_too_deep(value)
    except RecursionError:
        too_deep = True
    if too_deep:
        raise ValueError(f"it nests more than {MAX_DATA_NESTING} levels deep")
    return value


def _is_too_deep(value: Json) -> bool:
    level = [value]
    for _ in range(MAX_DATA_NESTING + 1):
        level = [
            child
            for parent in level
            if isinstance(parent, dict | list)
            for child in (parent.values() if isinstance(parent, dict) else parent)
        ]
    return bool(level)


def dumps(value: Json) -> bytes:
    """Returns the value as JSON on one line, always in valid UTF-8."""
    try:
        return msgspec.json.encode(value)
    except UnicodeEncodeError:
        # A surrogate has no UTF-8 form, and strict readers reject its escape too.
        return to_utf8(json.dumps(value, ensure_ascii=False, separators=(",", ":")))


def dumps_for_fingerprint(value: Json) -> bytes:
    """Like `dumps`, but writes `1e+16` for `1e16`, as the stored fingerprints have it."""
    return _STRING_OR_EXPONENT.sub(lambda match: match[1] or b"e+", dumps(value))


def check_json_size(text: str) -> None:
    """Raises StepError if parsing would make too many values, before their memory is spent."""
    if _has_too_many(text, ",:[{", _JSON_STRING):
        raise too_many("the JSON", "keys and values")


def check_table_size(text: str, separator: str) -> None:
    """Raises StepError if the table has too many cells."""
    if _has_too_many(text, separator + ("\n" if "\n" in text else "\r"), _TABLE_STRING):
        raise too_many("the table", "cells")


def check_line_count(text: str, line_ends: str) -> None:
    """`line_ends` are the characters that can end a line. Raises StepError."""
    if max(map(text.count, line_ends)) > MAX_VALUES:
        raise too_many("the text", "lines")


def too_many(subject: str, units: str, most: int = MAX_VALUES) -> StepError:
    return StepError(
        Code.TOO_LARGE,
        f"{subject} has more than {most:,} {units}, which is the limit; filter or split it with a "
        "command first. A command can read a step's output from `step.ID.file`",
    )


def _has_too_many(text: str, marks: str, string: str) -> bool:
    """Whether more than MAX_VALUES of the characters in `marks` occur outside strings.

    The pattern is possessive, so it neither backtracks nor uses memory for each match.
    """
    if len(text) <= MAX_VALUES or sum(map(text.count, marks)) <= MAX_VALUES:
        return False
    marks = re.escape(marks)
    up_to_mark = f'(?:[^"{marks}]++|{string})*+[{marks}]'
    return re.match(f"(?:{up_to_mark}){{{MAX_VALUES + 1}}}+", text, re.DOTALL) is not None


def describe(value: Json) -> str:
    """A value in a few words, for an error message."""
    if isinstance(value, dict):
        return "a mapping" if value else "an empty mapping"
    if isinstance(value, list):
        return "a list" if value else "an empty list"
    if isinstance(value, str):
        return repr(value) if len(value) <= 60 else f"a string of {len(value):,} characters"
    return "nothing" if value is None else to_text(value)


def closest(word: str, known: Iterable[str]) -> str | None:
    return next(iter(get_close_matches(word, list(known), n=1)), None)


def did_you_mean(word: str, known: Iterable[str]) -> str | None:
    match = closest(word, known)
    return f"did you mean '{match}'?" if match else None


def one_of(word: str, known: Iterable[str], noun: str) -> str:
    """The hint for a name that is not among the known ones."""
    names = list(known)
    if not names:
        return f"there are no {noun}"
    return did_you_mean(word, names) or f"the {noun} are: {listing(names, most=30)}"


def listing(names: list[str], most: int = 10) -> str:
    more = f" and {len(names) - most:,} more" if len(names) > most else ""
    return ", ".join(names[:most]) + more


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "es" if noun.endswith("ch") else "s")
