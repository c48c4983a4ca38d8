"""The values of `format` that are checked, each with an example for a mock run.

jsonschema checks most formats only if some optional package is installed, so a verdict would
depend on the machine.
"""

import ipaddress
import re
from collections.abc import Callable
from datetime import date
from typing import NamedTuple

from jsonschema import FormatChecker

from ci_parallel.core.values import Json

_DATE = r"[0-9]{4}-[0-9]{2}-[0-9]{2}"
_CLOCK = r"(?:[01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:(?:[0-5][0-9]|60)(?:\.[0-9]+)?(?:[Zz]|[-+]{_CLOCK})"
_AMOUNT = r"[0-9]++(?:[.,][0-9]++)?"
_DURATION = (
    rf"-?P(?=.)(?:{_AMOUNT}Y)?(?:{_AMOUNT}M)?(?:{_AMOUNT}W)?(?:{_AMOUNT}D)?"
    rf"(?:T(?=.)(?:{_AMOUNT}H)?(?:{_AMOUNT}M)?(?:{_AMOUNT}S)?)?"
)
_LABEL = r"[^\W_](?:(?:[^\W_]|-){0,61}[^\W_])?"
_HOST = rf"(?=.{{1,253}}\Z){_LABEL}(?:\.{_LABEL})*\.?"
_ATOM = r"[\w!#$%&'*+/=?^`{|}~-]++"
_EMAIL = rf'(?:{_ATOM}(?:\.{_ATOM})*+|"(?:[^"\\]|\\.)*+")@(?:{_HOST}|\[[\w.:]+\])'
_REFERENCE = r'(?:[^\x00-\x20\x7f"%<>\\^`{|}]|%[0-9A-Fa-f]{2})*+'
_URI = rf"[A-Za-z][A-Za-z0-9+.-]*+:{_REFERENCE}"
_POINTER = r"(?:/(?:[^/~]|~[01])*+)*+"
_UUID = r"[0-9A-Fa-f]{8}(?:-[0-9A-Fa-f]{4}){3}-[0-9A-Fa-f]{12}"


class Format(NamedTuple):
    # It may raise ValueError instead of returning a false value.
    accepts: Callable[[str], object]
    example: str


def _matching(pattern: str) -> Callable[[str], object]:
    return lambda text: re.fullmatch(pattern, text)


def _matching_in_ascii(pattern: str) -> Callable[[str], object]:
    return lambda text: text.isascii() and re.fullmatch(pattern, text)


def _starting_with_a_date(rest: str) -> Callable[[str], object]:
    return lambda text: re.fullmatch(_DATE + rest, text) and date.fromisoformat(text[:10])


def _compile_regex(text: str) -> object:
    from ci_parallel.core.patterns import RegularExpression

    return RegularExpression(text)


FORMATS = {
    "date": Format(_starting_with_a_date(""), "2026-01-31"),
    "date-time": Format(_starting_with_a_date(f"[Tt]{_TIME}"), "2026-01-31T12:00:00Z"),
    "time": Format(_matching(_TIME), "12:00:00Z"),
    "duration": Format(_matching(_DURATION), "PT1H"),
    "email": Format(_matching_in_ascii(_EMAIL), "mock@example.com"),
    "idn-email": Format(_matching(_EMAIL), "mock@example.com"),
    "hostname": Format(_matching_in_ascii(_HOST), "example.com"),
    "idn-hostname": Format(_matching(_HOST), "example.com"),
    "ipv4": Format(ipaddress.IPv4Address, "192.0.2.1"),
    "ipv6": Format(ipaddress.IPv6Address, "2001:db8::1"),
    "uri": Format(_matching_in_ascii(_URI), "https://example.com/mock"),
    "iri": Format(_matching(_URI), "https://example.com/mock"),
    "uri-reference": Format(_matching_in_ascii(_REFERENCE), "mock"),
    "iri-reference": Format(_matching(_REFERENCE), "mock"),
    "uri-template": Format(_matching(r"(?:[^{}\s]|\{[^{}\s]++\})*+"), "/mock/{id}"),
    "uuid": Format(_matching(_UUID), "00000000-0000-4000-8000-000000000000"),
    "json-pointer": Format(_matching(_POINTER), "/mock"),
    "relative-json-pointer": Format(_matching(rf"(?:0|[1-9][0-9]*+)(?:#|{_POINTER})"), "0/mock"),
    "regex": Format(_compile_regex, "mock"),
}


def format_checker() -> FormatChecker:
    checker = FormatChecker(())
    for name, known in FORMATS.items():

        def check(value: Json, known: Format = known) -> bool:
            return not isinstance(value, str) or bool(known.accepts(value))

        checker.checks(name, ValueError)(check)
    return checker
