"""The filters and tests that we add to Jinja2's or replace, and how values become strings.

A list, a mapping, a boolean or null always becomes a string as JSON, never as Python writes it.
"""

import json
import math
import posixpath
import re
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any

from jinja2 import Environment, Undefined, pass_context, pass_environment, pass_eval_context
from jinja2.nodes import EvalContext
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedFormatter

from ci_parallel.core.files import FILES
from ci_parallel.core.values import Json, describe, parse_json, to_text
from ci_parallel.templates.limits import ALLOWANCE, require_bits
from ci_parallel.templates.lookup import View
from ci_parallel.templates.strictness import check_comparable, compare, condition

# Python turns no integer of more than 4,300 digits into a string.
_MAX_PRINTABLE_BITS = 14_284
_CONVERSION = re.compile(
    r"%(?:\((?P<key>[^)]*)\))?(?P<specification>[-#+ \d.*]*)[hlL]?(?P<type>.?)"
)
# The names of the tests that stand for each operator.
_COMPARISONS = {
    "eq": ("==", "eq", "equalto"),
    "ne": ("!=", "ne"),
    "lt": ("<", "lt", "lessthan"),
    "lteq": ("<=", "le"),
    "gt": (">", "gt", "greaterthan"),
    "gteq": (">=", "ge"),
    "in": ("in",),
}
_NO_DEFAULT = object()
_JINJA_FILTERS: dict[str, Callable[..., Any]] = Environment().filters


def check_defined(*values: object) -> None:
    for value in values:
        if isinstance(value, Undefined):
            bool(value)  # a strict undefined value raises its error on any use


def to_json(value: Any) -> Json:
    check_defined(value)
    if isinstance(value, str):
        return str(value)  # not Markup, which would escape what is added to it
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a JSON number")
    if isinstance(value, int):
        require_bits(value.bit_length(), _MAX_PRINTABLE_BITS)
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, View):
        return value._plain()
    if isinstance(value, dict):
        return {as_text(key): to_json(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        elements = [to_json(element) for element in value]
        ALLOWANCE.get().require(_repeated_length(elements))
        return elements
    raise ValueError("the result is not data (a function needs its parentheses)")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else to_text(to_json(value))


def join(values: Iterable[Any], separator: Any = "") -> str:
    parts, between = [as_text(value) for value in values], str(as_text(separator))
    ALLOWANCE.get().spend(_repeated_length(parts) + len(between) * (len(parts) - 1))
    return between.join(parts)


def _repeated_length(values: list[Json]) -> int:
    """What writing the list out adds, since a string that is in it many times is stored once."""
    strings = [value for value in values if isinstance(value, str)]
    return sum(map(len, strings)) - sum({id(text): len(text) for text in strings}.values())


def percent_format(template: str, values: Any) -> str:
    """Return `template % values`."""
    allowance = ALLOWANCE.get()
    positional = list(values) if isinstance(values, tuple) else [values]
    position = 0
    by_key: dict[str, Any] = {}
    for conversion in _CONVERSION.finditer(template):
        _spend_widths(conversion["specification"])
        stars = conversion["specification"].count("*")
        allowance.spend(sum(map(abs, positional[position : position + stars])))
        position += stars
        if (key := conversion["key"]) is not None:
            if "(" in key:
                raise ValueError("a key in a format cannot hold parentheses")
            by_key[key] = _for_conversion(values[key], conversion["type"])
            allowance.spend(len(str(by_key[key])))
        elif conversion["type"] != "%" and position < len(positional):
            positional[position] = _for_conversion(positional[position], conversion["type"])
            position += 1
    if by_key or (isinstance(values, dict | list) and not position):
        return template % by_key
    return template % tuple(positional)


class Formatter(SandboxedFormatter):
    """Does the work of `'…'.format(…)`."""

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return super().convert_field(_for_conversion(value, conversion or ""), conversion)

    def format_field(self, value: Any, format_spec: str) -> str:
        _spend_widths(format_spec)
        # With a specification such as `d`, a boolean counts as a number.
        is_number = isinstance(value, int | float) and format_spec
        text = format(value if is_number else as_text(value), format_spec)
        ALLOWANCE.get().spend(len(text))
        return text


def _spend_widths(specification: str) -> None:
    widths = re.findall(r"[1-9]\d*", specification)
    ALLOWANCE.get().spend(sum(int(digits[:20]) for digits in widths))


class _Verbatim(str):
    """JSON text, which `%r` must not put in quotes."""

    def __repr__(self) -> str:
        return str(self)


def _for_conversion(value: Any, conversion: str) -> Any:
    needs_no_change = isinstance(value, str) or type(value) in (int, float)
    if conversion in ("s", "r", "a") and not needs_no_change:
        return _Verbatim(as_text(value))
    return value


@pass_context
def _join(context: Context, values: Any, d: Any = "", attribute: Any = None) -> str:
    if attribute is not None:
        values = _JINJA_FILTERS["map"](context, values, attribute=attribute)
    return join(values, d)


@pass_environment
def _sum(environment: Environment, values: Any, attribute: Any = None, start: Any = 0) -> Any:
    def timed() -> Iterator[Any]:
        # Summing lists takes quadratic time.
        for value in values:
            ALLOWANCE.get().check_time()
            yield value

    return _JINJA_FILTERS["sum"](environment, timed(), attribute, start)


def _format(template: str, *args: Any, **kwargs: Any) -> str:
    if args and kwargs:
        raise ValueError("format takes positional or named values, not both")
    return percent_format(template, kwargs or args)


def _urlencode(value: Any) -> Any:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return _JINJA_FILTERS["urlencode"](as_text(value))
    pairs = value.items() if isinstance(value, dict) else value
    return _JINJA_FILTERS["urlencode"]([(as_text(key), as_text(item)) for key, item in pairs])


@pass_eval_context
def _xmlattr(context: EvalContext, mapping: Any, autospace: bool = True) -> Any:
    attributes = {
        key: as_text(value)
        for key, value in mapping.items()
        if value is not None and not isinstance(value, Undefined)
    }
    return _JINJA_FILTERS["xmlattr"](context, attributes, autospace)


def _flatten(values: Any) -> Iterator[Any]:
    if isinstance(values, str | dict):
        raise ValueError("flatten takes a list")
    for value in values:
        if isinstance(value, list | tuple | Iterator):
            yield from _flatten(value)
        else:
            yield value


def _fromjson(value: Any) -> Json:
    try:
        return parse_json(value) if isinstance(value, str) else to_json(value)
    except ValueError as error:
        raise ValueError(f"fromjson was given text that is not JSON: {error}") from None


def _to_number(
    name: str, value: Any, /, default: Any = _NO_DEFAULT, *args: Any, **kwargs: Any
) -> Any:
    """The filter `int` or `float`. Jinja2's own give 0 for what is not a number."""
    number = _JINJA_FILTERS[name](value, default, *args, **kwargs)
    if isinstance(number, float) and not math.isfinite(number):
        number = default
    if number is _NO_DEFAULT:
        raise ValueError(
            f"{describe(to_json(value))} is not a number; fix the value, "
            f"or give a default, as in `| {name}(0)`"
        )
    return number


def _selecting(name: str) -> Callable[..., Any]:
    """A filter such as `select`, which applies our rules for truth when it is given no test."""

    @pass_context
    def select(context: Context, values: Any, *args: Any, **kwargs: Any) -> Any:
        if name.endswith("attr") and len(args) == 1:
            args = (*args, "<attribute holds>")
        elif not name.endswith("attr") and not args:
            args = ("<element holds>",)
        return _JINJA_FILTERS[name](context, values, *args, **kwargs)

    return select


def _element_holds(value: Any) -> bool:
    """A bare `select` mostly drops empty strings from a list of names, in which '0' is a name."""
    is_false = isinstance(value, str) and value.lower() == "false"
    return bool(condition(value) if is_false else value)


def _comparing(operator: str) -> Callable[[Any, Any], bool]:
    return lambda left, right: compare(left, operator, right)


def _is_same(left: Any, right: Any) -> bool:
    check_comparable(left, right)
    return left is right


def _basename(path: Any) -> str:
    return posixpath.basename(as_text(path).rstrip("/"))


@pass_context
def _read(context: Context, path: Any) -> str:
    text: str = context[FILES].read(as_text(path))
    return text


FILTERS: dict[str, Callable[..., Any]] = {
    "flatten": lambda values: list(_flatten(values)),
    "fromjson": _fromjson,
    # Jinja2's own `tojson` escapes for HTML, and knows nothing of views.
    "tojson": lambda value: to_text([to_json(value)])[1:-1],
    "string": lambda value: str(as_text(value)),
    "pprint": lambda value: json.dumps(to_json(value), ensure_ascii=False, indent=2),
    "join": _join,
    "sum": _sum,
    "format": _format,
    "urlencode": _urlencode,
    "xmlattr": _xmlattr,
    "basename": _basename,
    "dirname": lambda path: posixpath.dirname(as_text(path).rstrip("/")),
    "stem": lambda path: posixpath.splitext(_basename(path))[0],
    "read": _read,
    "int": partial(_to_number, "int"),
    "float": partial(_to_number, "float"),
    **{name: _selecting(name) for name in ("select", "reject", "selectattr", "rejectattr")},
}
TESTS: dict[str, Callable[..., Any]] = {
    **{name: _comparing(operator) for operator, names in _COMPARISONS.items() for name in names},
    "sameas": _is_same,
    "true": lambda value: _is_same(value, True),
    "false": lambda value: _is_same(value, False),
    "<attribute holds>": lambda value: bool(condition(value)),
    "<element holds>": _element_holds,
}
