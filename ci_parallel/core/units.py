"""Durations, moments and sizes, as people write them."""

import re
import time
from datetime import datetime
from functools import lru_cache
from typing import overload

from ci_parallel.core.errors import UsageError

_UNITS = {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9})?"
_PART = re.compile(rf"({_NUMBER})(ms|s|m|h)")

# The look-ahead rejects a duration of nothing.
DURATION_PATTERN = rf"^(?=.*[1-9])(?:{_NUMBER}|(?:{_NUMBER}(?:ms|s|m|h) ?)+)$"

_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([KMGT])(?:i?B)?", re.IGNORECASE)


def parse_duration(value: float | str) -> float:
    """Seconds, from a number or a string that matches DURATION_PATTERN."""
    if isinstance(value, str) and (parts := _PART.findall(value)):
        return sum(float(number) * _UNITS[unit] for number, unit in parts)
    return float(value)


def duration_from(value: object) -> float:
    """For the value of a template. Raises ValueError."""
    if isinstance(value, bool) or not re.match(DURATION_PATTERN, str(value).strip()):
        raise ValueError("a duration above 0, such as 90s or 10m")
    return parse_duration(str(value).strip())


def format_duration(seconds: float) -> str:
    if seconds < 0.9995:
        return f"{seconds * 1000:.0f}ms"
    if seconds < 59.95:
        return f"{seconds:.1f}".removesuffix(".0") + "s"
    minutes, rest = divmod(round(seconds), 60)
    hours, minutes = divmod(minutes, 60)
    parts = [(hours, "h"), (minutes, "m")] if hours else [(minutes, "m"), (rest, "s")]
    return "".join(f"{count}{unit}" for count, unit in parts if count)


@overload
def format_moment(moment: float) -> str: ...
@overload
def format_moment(moment: float | None) -> str | None: ...
def format_moment(moment: float | None) -> str | None:
    return None if moment is None else _format_millisecond(int(moment * 1000 + 0.5))


# Many events share a millisecond, and each is written more than once.
@lru_cache(maxsize=4096)
def _format_millisecond(milliseconds: int) -> str:
    return f"{_format_second(milliseconds // 1000)}.{milliseconds % 1000:03d}Z"


@lru_cache(maxsize=64)
def _format_second(second: int) -> str:
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(second))


def parse_moment(text: str | None) -> float | None:

    return None if text is None else datetime.fromisoformat(text).timestamp()


def parse_size(text: str, name: str) -> int:
    """A unit is required, since a bare number could mean any. Raises UsageError."""
    if not (found := _SIZE.fullmatch(text.strip())):
        raise UsageError(f"{name} must be a size such as 500M or 2G, not '{text}'")
    return int(float(found[1]) * 1024 ** ("KMGT".index(found[2].upper()) + 1))
