"""Durations, moments and sizes, as people write them."""

import re
import time
from datetime import datetime
from typing import overload

from ci_parallel.core.errors import UsageError

_UNITS = {"h": 3600.0, "m": 60.0, "s": 1.0, "ms": 0.001}
_NUMBER = r"[0-9]{1,9}(?:\.[0-9]{1,9})?"
_PART = re.compile(rf"({_NUMBER})(ms|s|m|h)")

# The look-ahead rejects a duration of zero.
DURATION_PATTERN = rf"^(?=.*[1-9])(?:{_NUMBER}|(?:{_NUMBER}(?:ms|s|m|h) ?)+)$"

_SIZE = re.compile(r"([0-9]{1,9}(?:\.[0-9]+)?) ?([KMGT])(?:i?B)?", re.IGNORECASE)


def parse_duration(value: float | str) -> float:
    """Returns the seconds in a number, or in a string that matches DURATION_PATTERN."""
    if isinstance(value, str) and (parts := _PART.findall(value)):
        return sum(float(number) * _UNITS[unit] for number, unit in parts)
    return float(value)


def duration_from(value: object) -> float:
    """Returns the seconds in a template's value. Raises ValueError if it is no duration."""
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
    if moment is None:
        return None
    seconds, milliseconds = divmod(int(moment * 1000 + 0.5), 1000)
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.gmtime(seconds)) + f".{milliseconds:03d}Z"


def parse_moment(text: str | None) -> float | None:
    return None if text is None else datetime.fromisoformat(text).timestamp()


def parse_size(text: str, name: str) -> int:
    """Returns the bytes in a size such as 500M. Raises UsageError.

    The unit is required, since a bare number would be ambiguous.
    """
    if not (match := _SIZE.fullmatch(text.strip())):
        raise UsageError(f"{name} must be a size such as 500M or 2G, not '{text}'")
    return int(float(match[1]) * 1024 ** ("KMGT".index(match[2].upper()) + 1))
