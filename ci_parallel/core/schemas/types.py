"""Most keywords apply to one type of value, and JSON Schema lets every other type pass them."""

from ci_parallel.core.values import Json

_KEYWORDS_BY_TYPE = {
    "object": (
        *("properties", "required", "additionalProperties", "patternProperties", "propertyNames"),
        *("minProperties", "maxProperties", "dependentRequired", "dependentSchemas"),
        *("dependencies", "unevaluatedProperties"),
    ),
    "array": (
        *("items", "prefixItems", "additionalItems", "unevaluatedItems", "uniqueItems"),
        *("minItems", "maxItems", "contains", "minContains", "maxContains"),
    ),
    "string": ("minLength", "maxLength", "pattern"),
    "number": ("minimum", "maximum", "exclusiveMinimum", "exclusiveMaximum", "multipleOf"),
}
_TYPE_OF_KEYWORD = {key: name for name, keys in _KEYWORDS_BY_TYPE.items() for key in keys}
_DECIDE_THE_TYPE = frozenset({"type", "enum", "const", "$ref", "$dynamicRef", "$recursiveRef"})


def typed_keywords(schema: Json) -> dict[str, str]:
    """The type that each of its keywords applies to, as far as there is one."""
    types = {key: _TYPE_OF_KEYWORD[key] for key in schema if key in _TYPE_OF_KEYWORD}
    if isinstance(schema.get("required"), bool):  # in draft 3, a property says so of itself
        del types["required"]
    return types


def with_implied_types(schema: Json) -> Json:
    """A copy in which the schema of each value has the `type` that its keywords imply.

    The branches of `anyOf`, `if` and the like stay as they are, since they describe only a part.
    """
    if isinstance(schema, list):
        return list(map(with_implied_types, schema))
    if not isinstance(schema, dict):
        return schema
    typed = dict(schema)
    for key in schema.keys() & {"items", "prefixItems", "additionalProperties"}:
        typed[key] = with_implied_types(schema[key])
    for key in schema.keys() & {"properties", "patternProperties"}:
        typed[key] = {name: with_implied_types(inner) for name, inner in schema[key].items()}
    implied = sorted(set(typed_keywords(schema).values()))
    if implied and not _decides_type(schema):
        implied += ["null"] if schema.get("nullable") else []
        return {"type": implied, **typed}
    return typed


def _decides_type(schema: Json) -> bool:
    if not isinstance(schema, dict):
        return False
    branches = (schema.get(key) for key in ("allOf", "anyOf", "oneOf"))
    return not _DECIDE_THE_TYPE.isdisjoint(schema) or any(
        _decides_type(branch)
        for listed in branches
        if isinstance(listed, list)
        for branch in listed
    )
