"""Fits a JSON Schema to the subset that a provider will enforce, and fits the answer back."""

import re

from msgspec import Struct

from ci_parallel.core.schemas.output import declared_types
from ci_parallel.core.values import Json, to_text

_WRAPPER = "value"
_DEFINITIONS = ("$defs", "definitions")
_STRUCTURE = frozenset({"type", "description", "title", "enum", "const", "required", "pattern"})
_DROPPED = frozenset({"$schema", "$id", "$comment", "examples", "additionalProperties"})
_FORMATS = frozenset(
    {"date-time", "time", "date", "duration", "email", "hostname", "ipv4", "ipv6", "uuid"}
)
# Leaving one of these out would change what shape an answer may have, not just loosen a bound.
_UNSUPPORTED = frozenset({"allOf", "if", "patternProperties", "prefixItems", "dependentSchemas"})
# Adapting moves and renames the parts of a schema, but never these targets of a `$ref`.
_STABLE_REFERENCE = re.compile(r"#(/(\$defs|definitions)/[^/]+)?")


class Subset(Struct, frozen=True):
    """The part of JSON Schema that a provider enforces."""

    bounds: frozenset[str]
    # Every property must be listed as required, so an optional one may be null instead.
    requires_all: bool
    allows_recursion: bool


OPENAI = Subset(
    frozenset(
        {
            "minimum",
            "maximum",
            "exclusiveMinimum",
            "exclusiveMaximum",
            "multipleOf",
            "minItems",
            "maxItems",
        }
    ),
    requires_all=True,
    allows_recursion=True,
)
ANTHROPIC = Subset(frozenset(), requires_all=False, allows_recursion=False)


class _UnfitError(Exception):
    """The provider cannot enforce the schema."""


def adapt(schema: Json, subset: Subset) -> Json:
    """Rewrites the schema for the provider, or returns None if it could not enforce it.

    Bounds that the provider lacks move into the description.
    """
    try:
        if not subset.allows_recursion:
            _reject_recursion(schema, schema, ())
        adapted = _adapt(schema, subset)
        _define_targets(adapted, schema, subset)
    except _UnfitError:
        return None
    if not _needs_wrapper(schema):
        return adapted
    if '"$ref": "#"' in to_text(schema):
        return None
    definitions = {key: adapted.pop(key) for key in _DEFINITIONS if key in adapted}
    wrapper = {"type": "object", "properties": {_WRAPPER: adapted}, "required": [_WRAPPER]}
    return {**wrapper, "additionalProperties": False, **definitions}


def undo_adaptation(value: Json, schema: Json) -> Json:
    """Turns an answer to the adapted schema into an answer to the original one."""
    if _needs_wrapper(schema) and isinstance(value, dict) and list(value) == [_WRAPPER]:
        value = value[_WRAPPER]
    return _without_stand_in_nulls(value, schema, schema)


def _needs_wrapper(schema: Json) -> bool:
    return declared_types(schema) != {"object"} and "properties" not in schema


def _adapt(schema: Json, subset: Subset) -> Json:
    if not isinstance(schema, dict) or _UNSUPPORTED & schema.keys():
        raise _UnfitError
    adapted: dict[str, Json] = {
        key: {name: _adapt(inner, subset) for name, inner in schema[key].items()}
        for key in ("properties", *_DEFINITIONS)
        if key in schema
    }
    if "$ref" in schema:
        return {
            "$ref": schema["$ref"],
            **{key: adapted[key] for key in _DEFINITIONS if key in adapted},
        }
    hints = []
    for key, value in schema.items():
        if key in _STRUCTURE or key in subset.bounds or (key == "format" and value in _FORMATS):
            adapted[key] = value
        elif key in ("anyOf", "oneOf"):
            if "type" in schema or "properties" in schema:
                raise _UnfitError
            adapted["anyOf"] = [_adapt(inner, subset) for inner in value]
        elif key == "items":
            adapted[key] = _adapt(value, subset)
        elif key not in adapted and key not in _DROPPED:
            hints.append(f"{key}: {to_text(value)}")
    if hints:
        adapted["description"] = f"{schema.get('description', '')} ({', '.join(hints)})".strip()
    types = declared_types(schema)
    if "object" in types or "properties" in schema:
        _close_object(adapted, schema, subset)
    elif ("array" in types and "items" not in schema) or not adapted.keys() & {
        "type",
        "anyOf",
        "enum",
        "const",
    }:
        raise _UnfitError
    return adapted


def _close_object(adapted: Json, schema: Json, subset: Subset) -> None:
    """Forbids further properties, as providers demand, and lists the required ones."""
    properties, required = adapted.get("properties"), schema.get("required", [])
    if not properties or schema.get("additionalProperties") or set(required) - properties.keys():
        raise _UnfitError
    adapted.setdefault("type", "object")
    adapted["additionalProperties"] = False
    if subset.requires_all:
        for name in properties.keys() - required:
            properties[name] = {"anyOf": [properties[name], {"type": "null"}]}
        adapted["required"] = list(properties)


def _define_targets(adapted: Json, schema: Json, subset: Subset) -> None:
    """Copies any other target of a `$ref` into `$defs`, and points the reference there."""
    names: dict[str, str] = {}
    pending = [adapted]
    while pending:
        node = pending.pop()
        pending += _subschemas(node)
        reference = node.get("$ref", "#")
        if _STABLE_REFERENCE.fullmatch(reference):
            continue
        if not reference.startswith("#/"):  # adapting drops anchors and ids
            raise _UnfitError
        if reference not in names:
            definitions = adapted.setdefault("$defs", {})
            name = f"target{len(names)}"
            while name in definitions:
                name += "_"
            names[reference] = name
            definitions[name] = _adapt(_resolve(reference, schema), subset)
            pending.append(definitions[name])
        node["$ref"] = f"#/$defs/{names[reference]}"


def _subschemas(adapted: Json) -> list[Json]:
    named = [
        inner for key in ("properties", *_DEFINITIONS) for inner in adapted.get(key, {}).values()
    ]
    return [*named, *adapted.get("anyOf", ()), *([adapted["items"]] if "items" in adapted else ())]


def _resolve(reference: str, root: Json) -> Json:
    # This imports jsonschema, which only a plan with a schema should wait for.
    from ci_parallel.core.schemas.validation import resolve

    return resolve(root, reference) or {}


def _reject_recursion(node: Json, root: Json, following: tuple[str, ...]) -> None:
    if isinstance(node, dict) and isinstance(reference := node.get("$ref"), str):
        if reference in following:
            raise _UnfitError
        _reject_recursion(_resolve(reference, root), root, (*following, reference))
    elif isinstance(node, dict | list):
        for inner in node.values() if isinstance(node, dict) else node:
            _reject_recursion(inner, root, following)


def _without_stand_in_nulls(value: Json, schema: Json, root: Json) -> Json:
    """Drops the nulls that stand for optional properties which the model left out."""
    if not isinstance(schema, dict) or not isinstance(value, dict | list):
        return value
    if "$ref" in schema:
        schema = _resolve(schema["$ref"], root)
    for option in schema.get("anyOf", []) + schema.get("oneOf", []):
        value = _without_stand_in_nulls(value, option, root)
    if isinstance(value, list):
        return [_without_stand_in_nulls(inner, schema.get("items"), root) for inner in value]
    properties = schema.get("properties", {})
    optional = properties.keys() - schema.get("required", [])
    return {
        name: _without_stand_in_nulls(inner, properties.get(name), root)
        for name, inner in value.items()
        if inner is not None or name not in optional
    }
