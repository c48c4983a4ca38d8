"""jsonschema, set up so that it downloads nothing and so that every check comes to an end."""

import time
from collections.abc import Callable, Container
from contextvars import ContextVar
from functools import cache
from typing import Any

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
from referencing.jsonschema import DRAFT202012, specification_with

from ci_parallel.core.bounds import TimeLimit
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.schemas.formats import format_checker
from ci_parallel.core.schemas.keywords import Keywords
from ci_parallel.core.schemas.types import with_implied_types
from ci_parallel.core.values import Json, describe

_SECONDS_PER_VALUE = 0.001
_CHARACTERS_PER_VALUE = 5000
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
