"""Checking values with jsonschema, set up so that it downloads nothing and every check ends."""

import ipaddress
import re
import time
from collections.abc import Callable, Container, Hashable, Iterable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from datetime import date
from functools import cache, cached_property
from typing import Any, NamedTuple, TypeAlias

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
from ci_parallel.core.errors import Code, StepError, with_hint
from ci_parallel.core.patterns import RegularExpression
from ci_parallel.core.values import Json, describe, listing

Errors: TypeAlias = Iterator[ValidationError]
# The libraries export no types for these: a class of jsonschema's validators, its instance for one
# subschema, and the object with which `referencing` looks up a `$ref`.
Dialect: TypeAlias = Any
SubValidator: TypeAlias = Any
Resolver: TypeAlias = Any

# All but the first come from a pointer that leads into a string or a number.
_LOOKUP_ERRORS = (Unresolvable, AttributeError, TypeError, ValueError)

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


class Validator:
    def __init__(self, document: Json) -> None:
        """The document must have passed `check_document`."""
        self.limit = TimeLimit()
        self.compile = cache(RegularExpression)
        self._document = document
        # An empty registry, so that a `$ref` never causes a download.
        self._validator = _limited(dialect_of(document))(
            document, registry=Registry(), format_checker=_FORMAT_CHECKER
        )

    def find_mismatch(self, value: Json, ignoring: Container[str]) -> str | None:
        """Say why the value fails the schema, if it does. Raises StepError when time runs out."""
        token = _current.set(_RunningCheck(self, value))
        try:
            errors = self._validator.iter_errors(value)
            best = best_match(
                error for error in errors if not (error.path and error.path[0] in ignoring)
            )
        except (RecursionError, Unresolvable):
            return "one of its $refs loops or leads nowhere"
        finally:
            _current.reset(token)
        return _explain(best) if best else None

    def resolver_for(self, schema: Json) -> Resolver:
        """The resolver for the references in a part of the document.

        jsonschema has one too, but no public way for a keyword to use it.
        """
        return self._resolvers.get(id(schema)) or self._resolvers[id(self._document)]

    @cached_property
    def _resolvers(self) -> dict[int, Resolver]:
        specification = _specification_of(self._document)
        resolvers = {}
        pending = [(self._document, _root_resolver(self._document, specification))]
        while pending:
            schema, resolver = pending.pop()
            if isinstance(schema, dict) and id(schema) not in resolvers:
                resolvers[id(schema)] = resolver
                children = specification.create_resource(schema).subresources()
                pending += [(child.contents, resolver.in_subresource(child)) for child in children]
                # A `$ref` is followed first, since a `$dynamicRef` depends on the way to it.
                with suppress(*_LOOKUP_ERRORS):
                    target = resolver.lookup(schema.get("$ref", "#"))
                    pending.append((target.contents, target.resolver))
        return resolvers


def check_document(document: Json) -> None:
    """Raises ValueError if the document is not a usable JSON Schema."""
    try:
        dialect = dialect_of(document)
    except (TypeError, AttributeError):
        raise ValueError("'$schema' must be a string") from None
    if error := _schema_error(document, dialect):
        if "$schema" not in document and not _schema_error(document, Draft7Validator):
            error += f' (for draft 7, add $schema: "{Draft7Validator.META_SCHEMA["$id"]}")'
        raise ValueError(error)
    reference = _dangling_reference(document, _specification_of(document))
    # A schema may name an old draft and use a newer `$anchor` in a part that is never reached.
    if reference and _dangling_reference(document, DRAFT202012):
        raise ValueError(f"$ref '{reference}' names nothing within the schema")


def dialect_of(document: Json) -> Dialect:
    return validators.validator_for(document, default=Draft202012Validator)


def resolve(document: Json, reference: str) -> Json:
    """What a `$ref` at the top of the document would lead to, or None."""
    try:
        return _root_resolver(document, _specification_of(document)).lookup(reference).contents
    except _LOOKUP_ERRORS:
        return None


def _explain(error: ValidationError) -> str:
    # The whole value may be huge, and cutting it could leave half of a secret.
    message = error.message.replace(repr(error.instance), describe(error.instance), 1)
    if error.validator == "format":
        message += f", such as '{FORMATS[str(error.validator_value)].example}'"
        message = with_hint(message, "to accept any string, remove `format` from the schema")
    return f"at {error.json_path}, {message}"


def _schema_error(document: Json, dialect: Dialect) -> str | None:
    try:
        dialect.check_schema(document, format_checker=_format_checker(["regex"]))
    except SchemaError as error:
        cause = f": {error.cause}" if error.cause else ""
        return f"at {error.json_path}, {error.message}{cause}"
    except RecursionError:
        return "it is nested too deeply"
    return None


def _specification_of(document: Json) -> Specification[Json]:
    dialect = dialect_of(document)
    return specification_with(dialect.ID_OF(dialect.META_SCHEMA))


def _root_resolver(document: Json, specification: Specification[Json]) -> Resolver:
    return Registry().resolver_with_root(specification.create_resource(document))


def _dangling_reference(document: Json, specification: Specification[Json]) -> str | None:
    pending = [(specification.create_resource(document), _root_resolver(document, specification))]
    while pending:
        resource, resolver = pending.pop()
        if isinstance(reference := resource.contents.get("$ref"), str):
            try:
                resolver.lookup(reference)
            except _LOOKUP_ERRORS:
                return reference
        pending += [
            (child, resolver.in_subresource(child))
            for child in resource.subresources()
            if isinstance(child.contents, dict)
        ]
    return None


class _RunningCheck:
    """The state of checking one value against one schema, which is mainly its deadline."""

    def __init__(self, validator: Validator, value: Json) -> None:
        self.validator = validator
        self._deadline = time.thread_time() + validator.limit.seconds
        # Processor time is slow to read, and cannot run out before the ordinary clock does.
        self._earliest_end = time.monotonic() + validator.limit.seconds
        # A large value gets more time, but is measured only if it turns out to need that.
        self._unmeasured = [value]

    def search(self, pattern: str, text: str) -> bool:
        self.check_time()
        try:
            return self.validator.compile(pattern).search(text)
        except ValueError as error:  # draft 4 does not check the keys of `patternProperties`
            message = f"output_schema: {describe(pattern)} is not a regular expression: {error}"
            raise StepError(Code.SCHEMA_MISMATCH, message) from None

    def check_time(self) -> None:
        while time.monotonic() > self._earliest_end and time.thread_time() > self._deadline:
            if not self._unmeasured:
                self.validator.limit.lower()
                raise StepError(
                    Code.TIMEOUT,
                    "checking the output against output_schema took too long; simplify its "
                    "patterns, and any anyOf, oneOf or allOf whose branches share a $ref",
                )
            self._deadline += _size_of(self._unmeasured.pop()) * _SECONDS_PER_VALUE


# jsonschema makes a new validator for each subschema, and has no place for state of ours.
_current: ContextVar[_RunningCheck] = ContextVar("schema check")


@cache
def _limited(dialect: Dialect) -> Dialect:
    """The dialect's validator class, with our keywords and a time check for each subschema."""
    ours = {name: keyword for name, keyword in _KEYWORDS.items() if name in dialect.VALIDATORS}
    limited = validators.extend(dialect, ours)  # type: ignore[no-untyped-call]
    # At a `$schema`, as behind `$ref: "#"`, jsonschema changes to the class that is registered for
    # it. So this class is registered under an id of its own, which `evolve` puts in its place.
    own_id = f"urn:ci-parallel:{dialect.__name__}"
    limited.META_SCHEMA = {"id": own_id, "$id": own_id}
    validators.validates(own_id)(limited)
    plain_evolve = limited.evolve

    def evolve(self: SubValidator, *, schema: Json, **changes: object) -> SubValidator:
        _current.get().check_time()
        if (named := validators.validator_for(schema, default=limited)) is not limited:
            schema = {**schema, "$schema": _limited(named).META_SCHEMA["$id"]}
        return plain_evolve(self, schema=schema, **changes)

    limited.evolve = evolve
    return limited


def _size_of(value: Json) -> int:
    """Count the values within a value. A long string counts as several."""
    if isinstance(value, dict | list):
        return 1 + sum(map(_size_of, value.values() if isinstance(value, dict) else value))
    return 1 + len(value) // _CHARACTERS_PER_VALUE if isinstance(value, str) else 1


# Replacements for the jsonschema keywords that can run for hours without a chance to stop.
#
# The library matches patterns with `re`, which has no time limit, and takes quadratic time for
# `uniqueItems`, `unevaluatedItems` and `unevaluatedProperties`.


def _pattern(validator: SubValidator, pattern: str, value: Json, schema: Json) -> Errors:
    if isinstance(value, str) and not _current.get().search(pattern, value):
        yield ValidationError(f"{value!r} does not match {pattern!r}")


def _pattern_properties(validator: SubValidator, rules: Json, value: Json, schema: Json) -> Errors:
    if isinstance(value, dict):
        for pattern, rule in rules.items():
            for name in value:
                if _current.get().search(pattern, name):
                    yield from validator.descend(value[name], rule, name, pattern)


def _additional_properties(
    validator: SubValidator, rule: Json, value: Json, schema: Json
) -> Errors:
    if isinstance(value, dict) and rule is not True:
        others = [name for name in value if not _declares(schema, name)]
        yield from _check_others(validator, rule, value, others, "Additional properties")


def _unevaluated_properties(
    validator: SubValidator, rule: Json, value: Json, schema: Json
) -> Errors:
    if not isinstance(value, dict):
        return
    others = list(value)
    for part in _applied_schemas(validator, value, schema):
        if "additionalProperties" in part or (
            "unevaluatedProperties" in part and part is not schema
        ):
            return
        others = [name for name in others if not _declares(part, name)]
    yield from _check_others(validator, rule, value, others, "Unevaluated properties")


def _unevaluated_items(validator: SubValidator, rule: Json, value: Json, schema: Json) -> Errors:
    if not isinstance(value, list):
        return
    others: Iterable[int] = range(len(value))
    for part in _applied_schemas(validator, value, schema):
        if "unevaluatedItems" in part and part is not schema:
            return
        covered = _leading_items(part, len(value))
        others = [index for index in others if index >= covered]
        if "contains" in part:
            wanted = part["contains"]
            others = [index for index in others if not _passes(validator, value[index], wanted)]
    yield from _check_others(validator, rule, value, list(others), "Unevaluated items")


def _unique_items(validator: SubValidator, wanted: bool, value: Json, schema: Json) -> Errors:
    if wanted and isinstance(value, list) and len(set(map(_hashable, value))) < len(value):
        yield ValidationError(f"{value!r} has non-unique elements")


def _declares(schema: Json, name: str) -> bool:
    return name in schema.get("properties", ()) or any(
        _current.get().search(pattern, name) for pattern in schema.get("patternProperties", ())
    )


def _check_others(
    validator: SubValidator, rule: Json, value: Json, keys: Sequence[str | int], noun: str
) -> Errors:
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


def _applied_schemas(validator: SubValidator, value: Json, schema: Json) -> Iterator[Json]:
    """Yield the schema, and every subschema that applies to the same value and accepts it."""
    if not isinstance(schema, dict):
        return
    yield schema
    for keyword in ("$ref", "$dynamicRef", "$recursiveRef"):
        if keyword in schema and keyword in validator.VALIDATORS:
            target = _follow(schema, keyword)
            yield from _applied_schemas(validator.evolve(schema=target), value, target)
    options = [option for key in ("allOf", "anyOf", "oneOf") for option in schema.get(key, ())]
    parts = [option for option in options if _passes(validator, value, option)]
    if "if" in schema:
        holds = _passes(validator, value, schema["if"])
        parts += [schema["if"], schema.get("then")] if holds else [schema.get("else")]
    if isinstance(value, dict):
        parts += [
            part for name, part in schema.get("dependentSchemas", {}).items() if name in value
        ]
    for part in parts:
        yield from _applied_schemas(validator, value, part)


def _follow(schema: Json, keyword: str) -> Json:
    resolver = _current.get().validator.resolver_for(schema)
    if keyword == "$recursiveRef":
        return lookup_recursive_ref(resolver).contents
    return resolver.lookup(schema[keyword]).contents


def _passes(validator: SubValidator, value: Json, schema: Json) -> bool:
    resolver = _current.get().validator.resolver_for(schema)
    return next(validator.descend(value, schema, resolver=resolver), None) is None


def _hashable(value: Json) -> Hashable:
    """A key that is equal for values that JSON Schema calls equal: 1 is 1.0, but is not true."""
    if isinstance(value, dict):
        return frozenset((name, _hashable(inner)) for name, inner in value.items())
    if isinstance(value, list):
        return tuple(map(_hashable, value))
    if isinstance(value, str):
        return value
    # A number becomes bytes, because numbers are easily chosen so that all their hashes collide.
    return repr(int(value) if isinstance(value, float) and value.is_integer() else value).encode()


_KEYWORDS = {
    "pattern": _pattern,
    "patternProperties": _pattern_properties,
    "additionalProperties": _additional_properties,
    "unevaluatedProperties": _unevaluated_properties,
    "unevaluatedItems": _unevaluated_items,
    "uniqueItems": _unique_items,
}


# The values of `format` that are checked, each with an example for a mock run.
#
# jsonschema checks most formats only if some optional package is installed, so a verdict would
# depend on the machine.


class Format(NamedTuple):
    # The function may raise ValueError instead of returning a false value.
    accepts: Callable[[str], object]
    example: str


def _matching(pattern: str) -> Callable[[str], object]:
    return lambda text: re.fullmatch(pattern, text)


def _matching_in_ascii(pattern: str) -> Callable[[str], object]:
    return lambda text: text.isascii() and re.fullmatch(pattern, text)


def _starting_with_a_date(rest: str) -> Callable[[str], object]:
    return lambda text: re.fullmatch(_DATE + rest, text) and date.fromisoformat(text[:10])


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
    "regex": Format(RegularExpression, "mock"),
}


def _format_checker(names: Iterable[str]) -> FormatChecker:
    checker = FormatChecker(())
    for name in names:

        def check(value: Json, known: Format = FORMATS[name]) -> bool:
            return not isinstance(value, str) or bool(known.accepts(value))

        checker.checks(name, ValueError)(check)
    return checker


_FORMAT_CHECKER = _format_checker(FORMATS)
