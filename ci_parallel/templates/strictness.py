"""Errors for the places where a string would silently be taken for a boolean or a number.

Outputs, variables and the cells of a table are always strings, so this mistake is easily made.
Comparing a result's `status` or `error.code` with a string that it never is, is an error too.
"""

import operator
import re
from collections.abc import Callable, Iterable
from contextvars import ContextVar
from enum import StrEnum
from typing import Any, TypeVar

from ci_parallel.core.errors import Code, TemplateError
from ci_parallel.core.results import Status
from ci_parallel.core.values import as_typed, describe, one_of, to_text

# The strings that the current expression puts in place of a missing value, as `default('')` does.
FALLBACKS: ContextVar[frozenset[str]] = ContextVar("fallbacks", default=frozenset())

# The fields of a result that have only a few possible values.
FIELD_VALUES: dict[tuple[str | int, ...], type[StrEnum]] = {
    ("status",): Status,
    ("error", "code"): Code,
}
_SYNONYMS = {
    **dict.fromkeys(("success", "succeeded", "successful", "ok", "pass", "passed"), "completed"),
    **dict.fromkeys(("failure", "error"), "failed"),
}

_Value = TypeVar("_Value")

_SPELLS_FALSE = re.compile(r"(?i)\s*(false|no|off|null|0(\.0+)?|\[\]|\{\})\s*")
_SPELLS_BOOLEAN = re.compile(r"(?i)\s*(true|false)\s*")
_SPELLS_NUMBER = re.compile(r"\s*[-+]?[0-9]{1,100}(\.[0-9]{1,100})?\s*")
_ORDERS = {"lt": operator.lt, "lteq": operator.le, "gt": operator.gt, "gteq": operator.ge}
_TO_NUMBER = "convert the string with `| int` or `| float`"


def condition(value: _Value) -> _Value:
    """Pass on a value whose truth is about to be tested, unless it is a string such as "false"."""
    if isinstance(value, str) and _SPELLS_FALSE.fullmatch(value):
        raise TemplateError(
            f"the string {describe(value)} would count as true; compare it with a string, "
            "as in `… == 'true'` or `… != ''`, or parse it with `| fromjson`"
        )
    return value


def compare(left: Any, name: str, right: Any) -> bool:
    """Apply the operator that Jinja2 calls `name`. Raises TemplateError."""
    if name in _ORDERS:
        return _in_order(left, _ORDERS[name], right)
    if name in ("in", "notin"):
        return _is_in(left, right) == (name == "in")
    check_comparable(left, right)
    return bool(left == right if name == "eq" else left != right)


def check_comparable(left: object, right: object) -> None:
    """Raises TemplateError for two values that look alike, but can never be equal."""
    _check_possible(left, right)
    _check_possible(right, left)
    text, other = (left, right) if isinstance(left, str) else (right, left)
    if not _is_lookalike(text, other):
        return
    if isinstance(other, bool):
        kind, fix = "boolean", "write true or false in quotes only beside a string"
    else:
        kind, fix = "number", f"{_TO_NUMBER}, or the number with `| string`"
    raise TemplateError(
        f"the {kind} {to_text(other)} is compared with the string {describe(text)}, "
        f"and a string never equals a {kind}; {fix}"
    )


def why_never(values: type[StrEnum], text: str) -> tuple[str, str] | None:
    """Return a message and a hint if the text is none of the enum's values."""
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


def _check_possible(value: object, text: object) -> None:
    """Raises TemplateError if the value is a status or a code, and the text cannot be one."""
    if not (isinstance(value, Status | Code) and isinstance(text, str)) or text in FALLBACKS.get():
        return
    if mistake := why_never(type(value), str(text)):
        raise TemplateError("; ".join(mistake))


def _is_lookalike(text: object, other: object) -> bool:
    """Whether `text` is a string that spells a value of the type of `other`."""
    if not isinstance(text, str) or not isinstance(other, int | float):
        return False
    if isinstance(other, bool):
        return bool(_SPELLS_BOOLEAN.fullmatch(text))
    # Items keep what was typed, so a list of versions holds the number 3.9 and the string '3.10'.
    # Those two may be compared.
    return bool(_SPELLS_NUMBER.fullmatch(text)) and (
        not isinstance(as_typed(text.strip()), str) or float(text) == other
    )


def _in_order(left: Any, holds: Callable[[Any, Any], Any], right: Any) -> bool:
    texts = [value for value in (left, right) if isinstance(value, str)]
    if len(texts) == 1 and any(isinstance(value, int | float) for value in (left, right)):
        raise TemplateError(f"the string {describe(texts[0])} is not a number; {_TO_NUMBER}")
    result = bool(holds(left, right))
    are_numbers = len(texts) == 2 and all(map(_SPELLS_NUMBER.fullmatch, texts))
    if are_numbers and result != holds(*map(_number, texts)):
        raise TemplateError(
            f"{describe(left)} and {describe(right)} are strings, which are ordered by their "
            "characters; convert both with `| int` or `| float`"
        )
    return result


def _number(text: str) -> float:
    return float(text) if "." in text else int(text)


def _is_in(value: Any, container: Any) -> bool:
    if isinstance(container, list | tuple | dict):
        if isinstance(value, StrEnum):
            for element in container:
                _check_possible(value, element)
        elif container and all(isinstance(element, StrEnum) for element in container):
            _check_possible(next(iter(container)), value)
    if value in container:
        return True
    if isinstance(container, list | tuple | dict) and isinstance(value, str | int | float):
        _check_elements(value, container)
    elif isinstance(container, range) and container:
        check_comparable(value, container[0])
    return False


def _check_elements(value: str | float, elements: Iterable[object]) -> None:
    """Raises TemplateError if the value missed the list only because of its type.

    A list that has both spellings, such as `[true, 'true']`, is meant for either type.
    """
    if isinstance(value, str):
        if not _SPELLS_NUMBER.fullmatch(value) and not _SPELLS_BOOLEAN.fullmatch(value):
            return
        other_types: set[type] = {bool, int, float}
    else:
        other_types = {str}
    if other_types.isdisjoint(map(type, elements)):
        return
    scalars = [element for element in elements if isinstance(element, str | int | float)]
    spellings = {to_text(element) for element in scalars if type(element) not in other_types}
    for element in scalars:
        if to_text(element) not in spellings:
            check_comparable(value, element)
