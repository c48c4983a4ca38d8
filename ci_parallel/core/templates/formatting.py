"""How the values of an expression become JSON and text, which is never as Python writes them."""

import math
import re
from collections.abc import Iterable
from typing import Any

from jinja2 import Undefined
from jinja2.sandbox import SandboxedFormatter

from ci_parallel.core.templates.allowance import ALLOWANCE, require_bits
from ci_parallel.core.templates.lookup import View
from ci_parallel.core.values import Json, to_text

# Python turns no integer of more than 4,300 digits into text.
_MAX_PRINTABLE_BITS = 14_284
_CONVERSION = re.compile(
    r"%(?:\((?P<key>[^)]*)\))?(?P<specification>[-#+ \d.*]*)[hlL]?(?P<type>.?)"
)


def to_json(value: Any) -> Json:
    if isinstance(value, Undefined):
        value._fail_with_undefined_error()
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
        return [to_json(item) for item in value]
    raise ValueError("the result is not data (a function needs its parentheses)")


def as_text(value: Any) -> str:
    return value if isinstance(value, str) else to_text(to_json(value))


def join(values: Iterable[Any], separator: Any = "") -> str:
    allowance = ALLOWANCE.get()
    if isinstance(values, str):
        allowance.spend_copies([None], len(values))
    parts, between = [as_text(value) for value in values], str(as_text(separator))
    allowance.before_joining(parts, between)
    return between.join(parts)


def percent_format(template: str, values: Any) -> str:
    """`template % values`."""
    allowance = ALLOWANCE.get()
    positional = list(values) if isinstance(values, tuple) else [values]
    position = 0
    by_key: dict[str, Any] = {}
    texts = []
    for conversion in _CONVERSION.finditer(template):
        allowance.check_time()
        allowance.before_padding(conversion["specification"])
        stars = conversion["specification"].count("*")
        for width in positional[position : position + stars]:
            allowance.spend(abs(width))
        position += stars
        if (key := conversion["key"]) is not None:
            if "(" in key:
                raise ValueError("a key in a format cannot hold parentheses")
            by_key[key] = _for_conversion(values[key], conversion["type"])
            texts.append(str(by_key[key]))
        elif conversion["type"] != "%" and position < len(positional):
            positional[position] = _for_conversion(positional[position], conversion["type"])
            texts.append(str(positional[position]))
            position += 1
    allowance.before_joining(texts)
    if by_key or (isinstance(values, dict | list) and not position):
        return template % by_key
    return template % tuple(positional)


class _Verbatim(str):
    """JSON text, which `%r` must not put in quotes."""

    def __repr__(self) -> str:
        return str(self)


def _for_conversion(value: Any, conversion: str) -> Any:
    needs_no_change = isinstance(value, str) or type(value) in (int, float)
    if conversion in ("s", "r", "a") and not needs_no_change:
        return _Verbatim(as_text(value))
    return value


class Formatter(SandboxedFormatter):
    """For `'…'.format(…)`."""

    def convert_field(self, value: Any, conversion: str | None) -> Any:
        return super().convert_field(_for_conversion(value, conversion or ""), conversion)

    def format_field(self, value: Any, format_spec: str) -> str:
        allowance = ALLOWANCE.get()
        allowance.check_time()
        allowance.before_padding(format_spec)
        # With a specification such as `d`, a boolean counts as a number.
        is_number = isinstance(value, int | float) and format_spec
        text = value if is_number else as_text(value)
        allowance.spend_copies(text, 1)
        return format(text, format_spec)
