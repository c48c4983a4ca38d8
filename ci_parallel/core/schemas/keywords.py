"""Replacements for the jsonschema keywords that can run for hours without a chance to stop.

The library matches patterns with `re`, which has no time limit, and takes quadratic time for
`uniqueItems`, `unevaluatedItems` and `unevaluatedProperties`.
"""

from collections.abc import Callable, Hashable, Iterable, Iterator
from typing import Any

from jsonschema import ValidationError
from referencing.jsonschema import lookup_recursive_ref

from ci_parallel.core.values import Json, listing

Errors = Iterator[ValidationError]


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
