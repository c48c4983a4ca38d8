"""How the values of an expression become text, and what one expression may cost."""

import math
import re
import time
from collections.abc import Callable, Collection, Iterable, Mapping
from contextlib import suppress
from contextvars import ContextVar
from typing import Any

from jinja2 import Undefined
from jinja2.sandbox import SandboxedFormatter

from ci_parallel.core.bounds import MAX_ITEMS, MAX_TEXT_BYTES, MIB
from ci_parallel.core.values import Json, to_text
from ci_parallel.templates.lookup import View

SECONDS = 2.0
SECONDS_PER_ELEMENT = 20e-6
# What an element of a list counts as, beside its own content.
ELEMENT_BYTES = 16
MAX_INTEGER_BITS = 1 << 16

_CHECK_SECONDS = 0.02
_STRINGS = (str, bytes)
_SEQUENCES = (str, bytes, list, tuple)

# Python turns no integer of more than 4,300 digits into text.
_MAX_PRINTABLE_BITS = 14_284
_CONVERSION = re.compile(
    r"%(?:\((?P<key>[^)]*)\))?(?P<specification>[-#+ \d.*]*)[hlL]?(?P<type>.?)"
)


# What one expression may cost. It runs on the event loop, where no timeout or signal can stop it.
#
# Work in proportion to the data is allowed. What is limited is how much an expression adds to the
# data, and how long it loops. An operation that cannot be interrupted is estimated before it
# starts.


class Allowance:
    """What is left to one evaluation. Each method raises ValueError once that is used up."""

    __slots__ = ("_bytes", "_longest_list", "_next_check", "_started")

    def __init__(self) -> None:
        self._bytes = MAX_TEXT_BYTES
        self._longest_list = 0
        self._next_check = time.monotonic() + _CHECK_SECONDS
        self._started = 0.0

    def require(self, size: int) -> None:
        if size > self._bytes:
            raise ValueError(
                f"the result is too large: an expression may add {MAX_TEXT_BYTES // MIB} MiB to "
                "what it reads; do this work in a `run` step"
            )

    def spend(self, size: int) -> None:
        if size > 0:
            self.require(size)
            self._bytes -= size

    def spend_copies(self, value: Any, copies: int) -> None:
        """Copies share memory at first, but are written out or compared one by one."""
        pending = [value] if copies > 0 else []
        while pending:
            value = pending.pop()
            if isinstance(value, View):
                pending.append(value._plain())
            elif isinstance(value, _STRINGS):
                self.spend(len(value) * copies)
            elif isinstance(value, int):
                self.spend(value.bit_length() // 3 * copies)
            elif isinstance(value, Collection):
                self.spend(len(value) * ELEMENT_BYTES * copies)
                pending += value.items() if isinstance(value, dict) else value

    def check_time(self, subject: object = None) -> None:
        if type(subject) is list and len(subject) > self._longest_list:
            self._longest_list = min(len(subject), MAX_ITEMS)
        if time.monotonic() < self._next_check:
            return
        self._next_check = time.monotonic() + _CHECK_SECONDS
        # Processor time, so that a busy machine fails nothing. Reading it takes a system call.
        now = time.thread_time()
        self._started = self._started or now
        if now - self._started > SECONDS + self._longest_list * SECONDS_PER_ELEMENT:
            raise _too_slow()

    def call(
        self, name: str, subject: Any, run: Callable[[], Any], args: Any, kwargs: Mapping[str, Any]
    ) -> Any:
        """Run a filter or a method, if what it is given lets it end soon with a modest result."""
        self.check_time(subject)
        is_text = isinstance(subject, _STRINGS)
        if is_text and name in _ITERATING:
            self.spend(len(subject) * ELEMENT_BYTES)
        if estimate := _ESTIMATES.get(name):
            # The operation itself explains wrong arguments better.
            with suppress(TypeError, AttributeError):
                estimate(self, subject, *args, **kwargs)
        result = run()
        if isinstance(result, int):
            require_bits(result.bit_length())
        elif is_text and isinstance(result, _STRINGS) and name != "read":
            self.spend(len(result) - len(subject))
        return result

    def before_operator(self, operator: str, left: Any, right: Any) -> None:
        self.check_time()
        if isinstance(left, int) and isinstance(right, int):
            if operator == "*":
                require_bits(left.bit_length() + right.bit_length())
            elif operator == "**" and abs(left) > 1:
                require_bits(left.bit_length() * right)
        elif operator == "*":
            sequence, times = (left, right) if isinstance(right, int) else (right, left)
            if isinstance(sequence, _SEQUENCES) and isinstance(times, int):
                self.spend_copies(sequence, times)
        elif operator == "+" and isinstance(left, _SEQUENCES) and isinstance(right, _SEQUENCES):
            self.spend(min(len(left), len(right)))

    def before_joining(self, parts: Collection[Any], separator: str | bytes = "") -> None:
        distinct = {id(part): len(part) for part in parts}
        repeated = sum(map(len, parts)) - sum(distinct.values())
        self.spend(repeated + len(separator) * (len(parts) - 1))

    def before_padding(self, specification: str) -> None:
        """For the widths and precisions in a format's specification."""
        self.spend(sum(int(digits[:20]) for digits in re.findall(r"[1-9]\d*", specification)))


ALLOWANCE: ContextVar[Allowance] = ContextVar("allowance")


def require_bits(bits: int, most: int = MAX_INTEGER_BITS) -> None:
    if bits > most:
        raise ValueError("the number is too large")


def _too_slow() -> ValueError:
    return ValueError("it takes too long for an expression; do this work in a `run` step")


def _require_quick(nanoseconds: float) -> None:
    if nanoseconds > SECONDS * 1e9:
        raise _too_slow()


# The estimates take the arguments of the filter or method that they stand before, by the same
# names. Their nanoseconds are rough: they only have to tell milliseconds from minutes.


def _pad(allowance: Allowance, text: str, width: int = 0, *_: Any) -> None:
    allowance.require(width - len(text))


def _expand_tabs(allowance: Allowance, text: Any, tabsize: int = 8) -> None:
    allowance.require(text.count("\t" if isinstance(text, str) else b"\t") * tabsize)


def _replace(allowance: Allowance, text: str, old: str, new: str, count: int | None = None) -> None:
    found = text.count(old)
    times = found if count is None or count < 0 else min(found, count)
    allowance.require(times * (len(new) - len(old)))


def _translate(allowance: Allowance, text: str, table: Any) -> None:
    values = table.values() if isinstance(table, dict) else table
    longest = max((len(value) for value in values if isinstance(value, str)), default=1)
    allowance.require(len(text) * (longest - 1))


def _indent(allowance: Allowance, text: str, width: int | str = 4, *_: Any, **__: Any) -> None:
    breaks = sum(map(text.count, _LINE_BREAKS))
    allowance.require((breaks + 1) * (len(width) if isinstance(width, str) else width))
    _require_quick(breaks * 200)


def _split(allowance: Allowance, text: Any, sep: Any = None, maxsplit: int = -1) -> None:
    if len(text) > MIB:
        spaces = " \t\n\r" if isinstance(text, str) else b" \t\n\r"
        pieces = text.count(sep) if sep else sum(map(text.count, spaces))
        _require_quick(100 * (pieces if maxsplit < 0 else min(pieces, maxsplit)))


def _split_lines(allowance: Allowance, text: Any, *_: Any, **__: Any) -> None:
    _split(allowance, text, "\n" if isinstance(text, str) else b"\n")


def _search(allowance: Allowance, text: str, chars: str = "", *_: Any) -> None:
    """Stripping, and searching from the right, may compare each character with each."""
    _require_quick(len(text) * len(chars) / 10)


def _split_from_right(allowance: Allowance, text: str, sep: Any = None, maxsplit: int = -1) -> None:
    _search(allowance, text, sep or "")
    _split(allowance, text, sep, maxsplit)


def _scan_words(allowance: Allowance, text: str) -> None:
    _require_quick(len(text) * 100)


def _longest_word(text: str) -> int:
    return max(map(len, text.split()), default=0)


def _wrap(
    allowance: Allowance,
    text: str,
    width: int = 79,
    break_long_words: bool = True,
    wrapstring: str | None = None,
    break_on_hyphens: bool = True,
) -> None:
    _require_quick(len(text) * 300)
    _require_quick(len(text) * _longest_word(text) / max(width, 1) / 10)
    allowance.require((2 * len(text) // max(width, 1) + text.count("\n")) * len(wrapstring or ""))


def _urlize(allowance: Allowance, text: str, *options: Any, **named: Any) -> None:
    _require_quick(len(text) * 1000)
    _require_quick(len(text) * _longest_word(text) * 10)
    allowance.spend_copies([*options, *named.values()], len(text.split()))


def _strip_tags(allowance: Allowance, text: str) -> None:
    _require_quick(len(text) * (50 + text.count("<") / 50))


def _convert(allowance: Allowance, text: str, encoding: str = "", errors: str = "") -> None:
    if re.search("punycode|idna", encoding.lower()):
        _require_quick(len(text) ** 2 * 100)


def _batch(allowance: Allowance, values: Any, linecount: int, fill_with: Any = None) -> None:
    if fill_with is not None:
        allowance.spend_copies([fill_with], int(min(linecount, MAX_TEXT_BYTES)))


def _slice(allowance: Allowance, values: Any, slices: int, fill_with: Any = None) -> None:
    allowance.spend_copies([[fill_with]], slices)


def _map(allowance: Allowance, values: Any, *args: Any, **kwargs: Any) -> None:
    """A default may end up in every element."""
    defaults = [kwargs.get("default"), kwargs.get("default_value")]
    if args[:1] in (("default",), ("d",)):
        defaults += args[1:2]
    for default in defaults:
        allowance.spend_copies(default, len(values))


def _from_keys(allowance: Allowance, _: Any, keys: Collection[Any], value: Any = None) -> None:
    allowance.spend_copies([value], len(keys))


def _round(allowance: Allowance, number: float, precision: int = 0, method: str = "") -> None:
    require_bits(abs(precision) * 4)


def _to_bytes(allowance: Allowance, number: int, length: int = 1, *_: Any, **__: Any) -> None:
    allowance.spend(length)


_LINE_BREAKS = "\n\r\v\f\x1c\x1d\x1e\x85\u2028\u2029"
# Given a string, these filters make an element of each character.
_ITERATING = frozenset(
    {"list", "batch", "slice", "sort", "unique", "groupby", "min", "max"}
    | {"map", "select", "reject", "selectattr", "rejectattr"}
)
_ESTIMATES: dict[str, Callable[..., None]] = {
    **dict.fromkeys(("center", "ljust", "rjust", "zfill"), _pad),
    **dict.fromkeys(("trim", "strip", "lstrip", "rstrip"), _search),
    **dict.fromkeys(("rfind", "rindex", "rpartition"), _search),
    **dict.fromkeys(("title", "wordcount"), _scan_words),
    **dict.fromkeys(("encode", "decode"), _convert),
    "expandtabs": _expand_tabs,
    "replace": _replace,
    "translate": _translate,
    "indent": _indent,
    "split": _split,
    "rsplit": _split_from_right,
    "splitlines": _split_lines,
    "wordwrap": _wrap,
    "urlize": _urlize,
    "striptags": _strip_tags,
    "batch": _batch,
    "slice": _slice,
    "map": _map,
    "fromkeys": _from_keys,
    "round": _round,
    "to_bytes": _to_bytes,
}


# How the values of an expression become JSON and text, which is never as Python writes them.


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
