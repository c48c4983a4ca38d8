"""jsonschema, set up so that it downloads nothing and so that every check comes to an end."""

import ipaddress
import re
import time
from collections.abc import Callable, Container, Hashable, Iterable, Iterator
from contextvars import ContextVar
from datetime import date
from functools import cache
from typing import Any, NamedTuple

from jsonschema import (
    Draft7Validator,
    Draft202012Validator,
    FormatChecker,
    SchemaError,
    ValidationError,
    validators,
)
from jsonschema.exceptions import best_match
from referencing import Registry, Specification
from referencing.exceptions import Unresolvable
from referencing.jsonschema import DRAFT202012, lookup_recursive_ref, specification_with

from ci_parallel.core.bounds import TimeLimit
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.schemas.output import with_implied_types
from ci_parallel.core.values import Json, describe, listing

Errors = Iterator[ValidationError]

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

_SECONDS_PER_VALUE = 0.001
_CHARACTERS_PER_VALUE = 5000


# Replacements for the jsonschema keywords that can run for hours without a chance to stop.
#
# The library matches patterns with `re`, which has no time limit, and takes quadratic time for
# `uniqueItems`, `unevaluatedItems` and `unevaluatedProperties`.


class Keywords:
    """Each public method has the signature that jsonschema asks of a keyword."""

    def __init__(self, search: Callable[[str, str], bool]) -> None:
        self._search = search

    def by_name(self) -> dict[str, Callable[[Any, Json, Json, Json], Errors]]:
        return {
            "pattern": self.pattern,
            "patternProperties": self.pattern_properties,
            "additionalProperties": self.additional_properties,
            "unevaluatedProperties": self.unevaluated_properties,
            "unevaluatedItems": self.unevaluated_items,
            "uniqueItems": self.unique_items,
        }

    def pattern(self, validator: Any, pattern: str, value: Json, schema: Json) -> Errors:
        if isinstance(value, str) and not self._search(pattern, value):
            yield ValidationError(f"{value!r} does not match {pattern!r}")

    def pattern_properties(self, validator: Any, rules: Json, value: Json, schema: Json) -> Errors:
        if isinstance(value, dict):
            for pattern, rule in rules.items():
                for name in value:
                    if self._search(pattern, name):
                        yield from validator.descend(value[name], rule, name, pattern)

    def additional_properties(
        self, validator: Any, rule: Json, value: Json, schema: Json
    ) -> Errors:
        if isinstance(value, dict) and rule is not True:
            others = [name for name in value if not self._declares(schema, name)]
            yield from _check_others(validator, rule, value, others, "Additional properties")

    def unevaluated_properties(
        self, validator: Any, rule: Json, value: Json, schema: Json
    ) -> Errors:
        if not isinstance(value, dict):
            return
        others = list(value)
        for _, part in _applied_schemas(validator, value, schema):
            if "additionalProperties" in part or (
                "unevaluatedProperties" in part and part is not schema
            ):
                return
            others = [name for name in others if not self._declares(part, name)]
        yield from _check_others(validator, rule, value, others, "Unevaluated properties")

    def unevaluated_items(self, validator: Any, rule: Json, value: Json, schema: Json) -> Errors:
        if not isinstance(value, list):
            return
        others: Iterable[int] = range(len(value))
        for inner, part in _applied_schemas(validator, value, schema):
            if "unevaluatedItems" in part and part is not schema:
                return
            covered = _leading_items(part, len(value))
            others = [index for index in others if index >= covered]
            if "contains" in part:
                others = [at for at in others if not _passes(inner, value[at], part["contains"])]
        yield from _check_others(validator, rule, value, list(others), "Unevaluated items")

    def unique_items(self, validator: Any, wanted: bool, value: Json, schema: Json) -> Errors:
        if wanted and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
            yield ValidationError(f"{value!r} has non-unique elements")

    def _declares(self, schema: Json, name: str) -> bool:
        return name in schema.get("properties", ()) or any(
            self._search(pattern, name) for pattern in schema.get("patternProperties", ())
        )


def _check_others(validator: Any, rule: Json, value: Json, keys: list[Any], noun: str) -> Errors:
    if rule is not False:
        for key in keys:
            yield from validator.descend(value[key], rule, key)
    elif keys:
        names, verb = listing([repr(key) for key in keys]), "was" if len(keys) == 1 else "were"
        yield ValidationError(f"{noun} are not allowed ({names} {verb} unexpected)")


def _leading_items(schema: Json, length: int) -> int:
    """How many items, from the first on, the schema has a rule for."""
    items = schema.get("items")
    if isinstance(items, list):  # before draft 2020-12, this was how to write `prefixItems`
        return length if "additionalItems" in schema else len(items)
    return len(schema.get("prefixItems", ())) if items is None else length


def _applied_schemas(validator: Any, value: Json, schema: Json) -> Iterator[tuple[Any, Json]]:
    """The schema and those that it applies to the same value, each with its validator."""
    if not isinstance(schema, dict):
        return
    yield validator, schema
    for keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
        if keyword in schema and keyword in validator.VALIDATORS:
            target = _resolve(validator, keyword, schema[keyword])
            inner = validator.evolve(schema=target.contents, _resolver=target.resolver)
            yield from _applied_schemas(inner, value, target.contents)
    options = [one for keyword in ("allOf", "anyOf", "oneOf") for one in schema.get(keyword, ())]
    parts = [option for option in options if _passes(validator, value, option)]
    if "if" in schema:
        holds = _passes(validator, value, schema["if"])
        parts += [schema["if"], schema.get("then")] if holds else [schema.get("else")]
    if isinstance(value, dict):
        parts += [one for name, one in schema.get("dependentSchemas", {}).items() if name in value]
    for part in parts:
        yield from _applied_schemas(validator, value, part)


def _resolve(validator: Any, keyword: str, reference: str) -> Any:
    # jsonschema has no public way for a keyword to follow a reference.
    resolver = validator._resolver
    is_recursive = keyword == "$recursiveRef"
    return lookup_recursive_ref(resolver) if is_recursive else resolver.lookup(reference)


def _passes(validator: Any, value: Json, schema: Json) -> bool:
    return next(validator.descend(value, schema), None) is None


def _hashable(value: Json) -> Hashable:
    """Equal for values that JSON Schema calls equal: 1 is 1.0, but is not true."""
    if isinstance(value, dict):
        return frozenset((name, _hashable(inner)) for name, inner in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    if isinstance(value, str):
        return value
    # As bytes, because numbers are easily chosen so that all their hashes collide.
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value).encode()


# The values of `format` that are checked, each with an example for a mock run.
#
# jsonschema checks most formats only if some optional package is installed, so a verdict would
# depend on the machine.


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


# jsonschema, set up so that it downloads nothing and so that every check comes to an end.

_FORMAT_CHECKER = format_checker()


class Validator:
    def __init__(self, document: Json) -> None:
        """Raises ValueError if the document is not a usable JSON Schema."""
        self._limit = TimeLimit()
        self._searches: dict[str, Callable[[str], bool]] = {}
        try:
            dialect = validators.validator_for(document, default=Draft202012Validator)
        except (TypeError, AttributeError):
            raise ValueError("'$schema' must be a string") from None
        if error := self._schema_error(document, dialect):
            is_older = "$schema" not in document and not self._schema_error(
                document, Draft7Validator
            )
            hint = f' (for draft 7, add $schema: "{Draft7Validator.META_SCHEMA["$id"]}")'
            raise ValueError(error + hint * is_older)
        _check_references(document, dialect)
        # An empty registry, so that a `$ref` never causes a download.
        self._validator = _limited(dialect)(
            with_implied_types(document), registry=Registry(), format_checker=_FORMAT_CHECKER
        )

    def best_error(self, value: Json, ignoring: Container[str]) -> ValidationError | None:
        """Raises StepError when time runs out, and RecursionError or Unresolvable for a $ref."""
        token = _current.set(_Check(self, self._limit, value))
        try:
            errors = self._validator.iter_errors(value)
            best: ValidationError | None = best_match(
                error for error in errors if not (error.path and error.path[0] in ignoring)
            )
            return best
        finally:
            _current.reset(token)

    def compile(self, pattern: str) -> Callable[[str], bool]:
        """Raises ValueError."""
        if pattern not in self._searches:
            from ci_parallel.core.patterns import RegularExpression

            self._searches[pattern] = RegularExpression(pattern).search
        return self._searches[pattern]

    def _schema_error(self, document: Json, dialect: Any) -> str | None:
        formats = FormatChecker(())
        formats.checks("regex", ValueError)(
            lambda pattern: not isinstance(pattern, str) or bool(self.compile(pattern))
        )
        try:
            dialect.check_schema(document, format_checker=formats)
        except SchemaError as error:
            return f"at {error.json_path}, {error.message}" + f": {error.cause}" * bool(error.cause)
        except RecursionError:
            return "it is nested too deeply"
        return None


class _Check:
    """One value on its way through one schema."""

    def __init__(self, validator: Validator, limit: TimeLimit, value: Json) -> None:
        self._validator = validator
        self._limit = limit
        self._deadline = time.thread_time() + limit.seconds
        # Processor time is slow to read, and cannot run out before the ordinary clock does.
        self._earliest_end = time.monotonic() + limit.seconds
        # A large value gets more time, but is measured only if it turns out to need that.
        self._unmeasured = [value]

    def search(self, pattern: str, text: str) -> bool:
        self.check_time()
        try:
            return self._validator.compile(pattern)(text)
        except ValueError as error:  # draft 4 does not check the keys of `patternProperties`
            message = f"output_schema: {describe(pattern)} is not a regular expression: {error}"
            raise StepError(Code.SCHEMA_MISMATCH, message) from None

    def check_time(self) -> None:
        while time.monotonic() > self._earliest_end and time.thread_time() > self._deadline:
            if not self._unmeasured:
                self._limit.lower()
                raise StepError(
                    Code.TIMEOUT,
                    "checking the output against output_schema took too long; simplify its "
                    "patterns, and any anyOf, oneOf or allOf whose branches share a $ref",
                )
            self._deadline += _size_of(self._unmeasured.pop()) * _SECONDS_PER_VALUE


# jsonschema makes a new validator for each subschema, and has no place for state of ours.
_current: ContextVar[_Check] = ContextVar("schema check")
_KEYWORDS = Keywords(lambda pattern, text: _current.get().search(pattern, text)).by_name()


@cache
def _limited(dialect: Any) -> Any:
    """The dialect's validator class, with our keywords and a time check for each subschema."""
    ours = {name: keyword for name, keyword in _KEYWORDS.items() if name in dialect.VALIDATORS}
    limited: Any = validators.extend(dialect, ours)  # type: ignore[no-untyped-call]
    plain_evolve = limited.evolve

    def evolve(self: Any, **changes: Any) -> Any:
        _current.get().check_time()
        evolved = plain_evolve(self, **changes)
        if type(evolved) is limited:
            return evolved
        # At a `$schema`, as behind `$ref: "#"`, the library goes back to a class of its own.
        other: Any = type(evolved)
        return _limited(other)(
            evolved.schema, format_checker=_FORMAT_CHECKER, _resolver=evolved._resolver
        )

    limited.evolve = evolve
    return limited


def _size_of(value: Json) -> int:
    """The number of values in it. A long string counts as several."""
    if isinstance(value, dict | list):
        return 1 + sum(map(_size_of, value.values() if isinstance(value, dict) else value))
    return 1 + len(value) // _CHARACTERS_PER_VALUE if isinstance(value, str) else 1


def _check_references(document: Json, dialect: Any) -> None:
    own = specification_with(dialect.ID_OF(dialect.META_SCHEMA))
    reference = _dangling_reference(document, own)
    # A schema may name an old draft and use a newer `$anchor` in a part that is never reached.
    if reference and _dangling_reference(document, DRAFT202012):
        raise ValueError(f"$ref '{reference}' names nothing within the schema")


def _dangling_reference(document: Json, specification: Specification[Any]) -> str | None:
    root = specification.create_resource(document)
    pending = [(root, Registry().resolver_with_root(root))]
    while pending:
        resource, resolver = pending.pop()
        if isinstance(reference := resource.contents.get("$ref"), str):
            try:
                resolver.lookup(reference)
            except (Unresolvable, AttributeError, TypeError, ValueError):
                # The others come from a pointer that leads into a string or a number.
                return reference
        pending += [
            (child, resolver.in_subresource(child))
            for child in resource.subresources()
            if isinstance(child.contents, dict)
        ]
    return None
