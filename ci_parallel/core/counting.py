"""Rejects a text that would make too many values, before the memory for them is spent."""

import re

from ci_parallel.core.bounds import MAX_VALUES
from ci_parallel.core.errors import Code, StepError

_JSON_STRING = r'"(?:[^"\\]++|\\.)*+"'
_TABLE_STRING = r'"[^"]*+"'


def check_json_size(text: str) -> None:
    """Raises StepError."""
    if _has_too_many(text, ",:[{", _JSON_STRING):
        raise too_many("the JSON", "keys and values")


def check_table_size(text: str, separator: str) -> None:
    """Raises StepError."""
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
    """Counts the marks that are outside strings. The pattern never backtracks, or keeps a match."""
    if len(text) <= MAX_VALUES or sum(map(text.count, marks)) <= MAX_VALUES:
        return False
    marks = re.escape(marks)
    up_to_mark = f'(?:[^"{marks}]++|{string})*+[{marks}]'
    return re.match(f"(?:{up_to_mark}){{{MAX_VALUES + 1}}}+", text, re.DOTALL) is not None
