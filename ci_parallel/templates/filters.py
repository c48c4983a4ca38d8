"""The filters and tests that we add to Jinja2's or replace, and how values become strings.

A list, a mapping, a boolean or null always becomes a string as JSON, never as Python writes it.
"""

import json
import math
import posixpath
import re
import time
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from contextvars import ContextVar
from functools import partial
from typing import Any

from jinja2 import Environment, Undefined, pass_context, pass_environment, pass_eval_context
from jinja2.nodes import EvalContext
from jinja2.runtime import Context
from jinja2.sandbox import SandboxedFormatter

from ci_parallel.core.bounds import MAX_ITEMS, MAX_TEXT_BYTES, MIB
from ci_parallel.core.errors import TemplateError
from ci_parallel.core.files import FILES, UnreadablePath
from ci_parallel.core.values import Json, describe, parse_json, to_text
from ci_parallel.templates.lookup import View
from ci_parallel.templates.strictness import check_comparable, compare, condition

SECONDS = 2.0
SECONDS_PER_ELEMENT = 20e-6
ELEMENT_BYTES = 16
MAX_INTEGER_BITS = 1 << 16

_TOO_SLOW = "it takes too long for an expression; do this work in a `run` step"
_TAKE_A_WIDTH = frozenset({"center", "ljust", "rjust", "zfill", "indent"})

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


# The limits on the memory and the time that one evaluation of an expression may take.
#
# An expression runs on the event loop, where no timeout or signal can stop it. The limits catch
# accidents, and ordinary expressions that are given hostile values. They are no defence against the
# plan's author, who can already write `run:`.


class Allowance:
    """What one evaluation has left. Each method raises ValueError once that is used up."""

    def __init__(self) -> None:
        self._bytes = MAX_TEXT_BYTES
        self._longest_list = 0
        self._started = time.thread_time()
        self._earliest_end = time.monotonic() + SECONDS

    def require(self, size: int) -> None:
        if size > self._bytes:
            raise ValueError(
                f"the result is too large: an expression may add {MAX_TEXT_BYTES // MIB} MiB to "
                "what it reads; do this work in a `run` step"
            )

    def spend(self, size: int) -> None:
        self.require(size)
        self._bytes -= max(size, 0)

    def check_time(self) -> None:
        # The limit is on processor time, so that a busy machine fails nothing. That clock takes a
        # system call to read, and cannot run out before the ordinary one does.
        if time.monotonic() > self._earliest_end:
            seconds = SECONDS + self._longest_list * SECONDS_PER_ELEMENT
            if time.thread_time() - self._started > seconds:
                raise ValueError(_TOO_SLOW)

    def call(
        self,
        name: str,
        subject: object,
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
        run: Callable[[], Any],
    ) -> Any:
        """Call `run`, which applies the filter, test or method `name` to `subject`."""
        if isinstance(subject, list):
            self._longest_list = max(self._longest_list, min(len(subject), MAX_ITEMS))
        self.check_time()
        with suppress(TypeError, LookupError):  # the call itself explains wrong arguments better
            self._check_call(name, subject, args, kwargs)
        result = run()
        if isinstance(subject, str) and isinstance(result, str) and name != "read":
            self.spend(len(result) - len(subject))
        return result

    def _check_call(
        self, name: str, subject: object, args: Sequence[Any], kwargs: Mapping[str, Any]
    ) -> None:
        """Reject the few calls in which a value can make it too late to check afterwards."""
        if name == "slice":
            self.require((args[0] if args else kwargs["slices"]) * ELEMENT_BYTES)
        if not isinstance(subject, str):
            return
        if name in _TAKE_A_WIDTH:
            width = args[0] if args else kwargs["width"]
            lines = subject.count("\n") + 1 if name == "indent" else 1
            self.require(lines * (len(width) if isinstance(width, str) else width))
        elif name == "replace":
            named: dict[str, Any] = dict(zip(("old", "new", "count"), args, strict=False), **kwargs)
            times = subject.count(named["old"])
            if named.get("count") is not None and named["count"] >= 0:
                times = min(times, named["count"])
            self.require(times * (len(named["new"]) - len(named["old"])))
        elif (cost := _QUADRATIC_NANOSECONDS.get(name)) and len(subject) * cost(
            subject
        ) > SECONDS * 1e9:
            raise ValueError(_TOO_SLOW)


ALLOWANCE: ContextVar[Allowance] = ContextVar("allowance")


def require_bits(bits: int, most: int = MAX_INTEGER_BITS) -> None:
    if bits > most:
        raise ValueError("the number is too large")


def _longest_word(text: str) -> int:
    return max(map(len, text.split()), default=0)


# These filters take quadratic time on some strings, and cannot be interrupted. Each function gives
# the rough cost of one character.
_QUADRATIC_NANOSECONDS: dict[str, Callable[[str], float]] = {
    "striptags": lambda text: text.count("<") / 50,
    "urlize": lambda text: _longest_word(text) * 10,
    "wordwrap": lambda text: _longest_word(text) / 800,
}


# The filters and tests that we add to Jinja2's or replace, and how values become strings.
#
# A list, a mapping, a boolean or null always becomes a string as JSON, never as Python writes it.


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
    if isinstance(path, UnreadablePath):
        raise TemplateError(f"cannot read {describe(str(path))}: {path.why}")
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
