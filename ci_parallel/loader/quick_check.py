"""Accepts the valid values of a plan's keys without jsonschema, which is slow to import.

It knows only the keywords that the plan format uses. jsonschema decides about whatever this does
not accept, and explains what is wrong with it.
"""

import re
from collections.abc import Callable

from ci_parallel.core.values import Json

_TYPES = {
    "string": str,
    "boolean": bool,
    "array": list,
    "object": dict,
    "integer": int,
    "number": int | float,
}

# Each keyword, with the type of value that it applies to and its test.
_KEYWORDS: dict[str, tuple[str | None, Callable[[Json, Json], bool]]] = {
    "type": (None, lambda value, names: _has_type(value, names)),
    "enum": (None, lambda value, options: any(_is_same(value, one) for one in options)),
    "const": (None, lambda value, wanted: _is_same(value, wanted)),
    "minimum": ("number", lambda value, least: value >= least),
    "exclusiveMinimum": ("number", lambda value, bound: value > bound),
    "maximum": ("number", lambda value, most: value <= most),
    "minLength": ("string", lambda value, least: len(value) >= least),
    "maxLength": ("string", lambda value, most: len(value) <= most),
    "pattern": ("string", lambda value, pattern: bool(re.search(pattern, value))),
    "minItems": ("array", lambda value, least: len(value) >= least),
    "items": ("array", lambda value, schema: _all_valid(value, schema)),
    "minProperties": ("object", lambda value, least: len(value) >= least),
    "propertyNames": ("object", lambda value, schema: _all_valid(value, schema)),
    "additionalProperties": ("object", lambda value, schema: _all_valid(value.values(), schema)),
}


def is_surely_valid(value: Json, schema: Json) -> bool:
    for keyword, argument in schema.items():
        if keyword not in _KEYWORDS:
            return False
        applies_to, test = _KEYWORDS[keyword]
        if (applies_to is None or _has_type(value, applies_to)) and not test(value, argument):
            return False
    return True


def _all_valid(values: Json, schema: Json) -> bool:
    return all(is_surely_valid(value, schema) for value in values)


def _has_type(value: Json, names: str | list[str]) -> bool:
    return any(
        isinstance(value, _TYPES[name]) and isinstance(value, bool) == (name == "boolean")
        for name in ([names] if isinstance(names, str) else names)
    )


def _is_same(left: Json, right: Json) -> bool:
    return type(left) is type(right) and bool(left == right)
