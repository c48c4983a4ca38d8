"""`output_schema`: a user's JSON Schema, and what a response must be to pass it."""

from collections.abc import Container

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.text import Text, whole
from ci_parallel.core.values import Json, parse_json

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


class OutputSchema:
    def __init__(self, document: Json) -> None:
        """Raises ValueError if the document is not a usable JSON Schema."""
        # It imports jsonschema, which only a plan with a schema should wait for.
        from ci_parallel.core.schemas.validation import Validator, check_document

        check_document(document)
        self.document = document
        self._validator = Validator(with_implied_types(document))

    @property
    def properties(self) -> dict[str, Json]:
        return dict(self.document.get("properties", {}))

    def check(self, value: Json, *, ignoring: Container[str] = ()) -> None:
        """Raises StepError. Errors beneath the keys in `ignoring` do not count."""
        if reason := self._validator.find_mismatch(value, ignoring):
            raise _mismatch(reason)


def declared_types(schema: Json) -> set[str]:
    declared = schema.get("type", []) if isinstance(schema, dict) else []
    return {declared} if isinstance(declared, str) else set(declared)


def parse_output(response: Text, schema: OutputSchema | None) -> Json:
    """A result's `output`. Raises StepError if the response is too large, or fails the schema."""
    if schema is None:
        try:
            return parse_json(whole(response)) if looks_structured(response) else None
        except ValueError:
            return None
    try:
        output = parse_json(whole(response))
    except ValueError as error:
        raise _mismatch(f"the response is not JSON ({error})") from None
    schema.check(output)
    return output


def looks_structured(text: Text) -> bool:
    """Whether the text may be a JSON object or list, judging by its ends alone."""
    if isinstance(text, str):
        return text.lstrip("\ufeff \t\r\n")[:1] in ("{", "[")
    head, tail = text.slice(0, 1024), text.slice(max(0, text.size - 1024), text.size)
    ends = head.lstrip(b"\xef\xbb\xbf \t\r\n")[:1] + tail.rstrip()[-1:]
    return ends in (b"{}", b"[]")


def _mismatch(reason: str) -> StepError:
    return StepError(Code.SCHEMA_MISMATCH, f"the output does not match output_schema: {reason}")


# Most keywords apply to one type of value, and JSON Schema lets every other type pass them.


def typed_keywords(schema: Json) -> dict[str, str]:
    """Map each keyword of the schema that applies to only one type to that type."""
    types = {key: _TYPE_OF_KEYWORD[key] for key in schema if key in _TYPE_OF_KEYWORD}
    if isinstance(schema.get("required"), bool):  # draft 3 writes it in the property's own schema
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
