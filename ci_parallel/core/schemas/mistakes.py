"""Finds the parts of a schema that JSON Schema silently ignores, so that a wrong output passes."""

from collections import defaultdict
from collections.abc import Collection, Iterator
from difflib import get_close_matches
from typing import NamedTuple, TypeAlias

from jsonschema import Draft7Validator, Draft202012Validator

from ci_parallel.core.schemas.output import typed_keywords
from ci_parallel.core.schemas.validation import FORMATS, dialect_of, resolve
from ci_parallel.core.values import Json, did_you_mean

Location: TypeAlias = tuple[str | int, ...]

_ANNOTATIONS = frozenset(
    {"title", "description", "default", "examples", "deprecated", "readOnly", "writeOnly"}
    | {"contentEncoding", "contentMediaType", "contentSchema", "$comment", "$schema", "$vocabulary"}
    | {"$id", "id", "$anchor", "$dynamicAnchor", "$recursiveAnchor", "$defs", "definitions"}
    # OpenAPI and Gemini write these.
    | {"discriminator", "nullable", "example", "externalDocs", "xml", "propertyOrdering"}
    # zod writes these, and pydantic a bound on a value that is no JSON number, such as a date.
    | {"markdownDescription", "errorMessage", "ge", "gt", "le", "lt"}
)
# jsonschema reads these as a part of another keyword.
_READ_WITH = {
    "then": "if",
    "else": "if",
    "minContains": "contains",
    "maxContains": "contains",
    "exclusiveMinimum": "minimum",
    "exclusiveMaximum": "maximum",
}
_HOLD_SCHEMAS = frozenset(
    {"items", "prefixItems", "additionalItems", "unevaluatedItems", "contains", "propertyNames"}
    | {"additionalProperties", "unevaluatedProperties", "allOf", "anyOf", "oneOf", "not"}
    | {"if", "then", "else", "extends"}
)
_HOLD_NAMED_SCHEMAS = frozenset(
    {"properties", "patternProperties", "dependentSchemas", "dependencies", "$defs", "definitions"}
)
_BOUNDS = {
    "string": ("minLength", "maxLength"),
    "array": ("minItems", "maxItems"),
    "object": ("minProperties", "maxProperties"),
    "number": ("minimum", "maximum"),
}
_OTHER_SPELLINGS = {"url": "uri"}
_EXAMPLE = "{type: object, properties: {name: {type: string}}, required: [name]}"


class Mistake(NamedTuple):
    # The path of the key at fault, or nothing for the whole schema.
    location: Location
    message: str
    hint: str


def find_mistakes(document: Json) -> list[Mistake]:
    """List the mistakes in a document, which must be a valid schema."""
    checked = {*dialect_of(document).VALIDATORS}
    checked |= {name for name, other in _READ_WITH.items() if other in checked}
    schemas, targets = _all_schemas(document)
    # A key such as OpenAPI's `components` is no mistake if a `$ref` leads into it.
    parents = {target[:length] for target in targets for length in range(len(target) + 1)}
    mistakes = []
    for location, schema in schemas.items():
        for key in schema:
            is_known = key in checked or key in _ANNOTATIONS or key.startswith("x-")
            if not is_known and (*location, key) not in parents:
                mistakes.append(_unknown_keyword((*location, key), checked))
        mistakes += _keywords_of_other_types(location, schema)
        if meant := _meant_format(schema.get("format")):
            message = f"the format '{schema['format']}' is unknown, so it checks nothing"
            mistakes.append(Mistake((*location, "format"), message, f"write '{meant}'"))
    if not mistakes and not any(
        _constrains(key, value, checked) for key, value in document.items()
    ):
        hint = (
            f"describe the fields as in {_EXAMPLE}; for any JSON, write "
            '{type: [object, array, string, number, boolean, "null"]}'
        )
        mistakes.append(Mistake((), "this output_schema checks nothing", hint))
    return mistakes


def _constrains(key: str, value: Json, checked: Collection[str]) -> bool:
    return value in FORMATS if key == "format" else key in checked and value not in ({}, [])


def _keywords_of_other_types(location: Location, schema: Json) -> Iterator[Mistake]:
    declared = schema.get("type", "any")
    names = list(map(str, declared if isinstance(declared, list) else [declared]))
    types = ["number" if name == "integer" else name for name in names]
    for key, needed in typed_keywords(schema).items():
        if needed in types or "any" in types:
            continue
        hint = "move it to the schema of the value that it is meant for, or remove it"
        if key in _BOUNDS[needed] and types[0] in _BOUNDS:
            hint = f"write '{_BOUNDS[types[0]][_BOUNDS[needed].index(key)]}', or remove it"
        message = f"'{key}' applies to {needed}s, so it checks nothing for the type {names[0]}"
        yield Mistake((*location, key), message, hint)


def _unknown_keyword(location: Location, checked: Collection[str]) -> Mistake:
    key = str(location[-1])
    if location == ("file",):
        hint = "a schema is read from a file only if `file` is its one key"
    elif key in Draft202012Validator.VALIDATORS:
        hint = "it belongs to a later draft, so change or remove `$schema`"
    elif key in Draft7Validator.VALIDATORS:
        hint = f'it belongs to draft 7, so add $schema: "{Draft7Validator.META_SCHEMA["$id"]}"'
    else:
        guess = did_you_mean(key, [*sorted(checked), "description", "examples"])
        advice = f"a field goes under `properties`, and a note of your own is written x-{key}"
        hint = f"{guess} Otherwise, {advice}" if guess else advice
    return Mistake(location, f"'{key}' is not a keyword of this schema, so it checks nothing", hint)


def _meant_format(name: Json) -> str | None:
    """The format of which the name is a misspelling, if any.

    Other unknown formats, such as OpenAPI's `int32` and pydantic's `uuid4`, only describe a value.
    """
    if not isinstance(name, str) or name in FORMATS or name.rstrip("12345678") == "uuid":
        return None
    guesses = get_close_matches(name.lower(), FORMATS, n=1, cutoff=0.8)
    return guesses[0] if guesses else _OTHER_SPELLINGS.get(name.lower())


def _all_schemas(document: Json) -> tuple[dict[Location, Json], list[Location]]:
    """Return every schema in the document by its location, and the locations that `$ref`s name."""
    # `resolve` gives a value but not its place, and a YAML alias puts one value in several places.
    places = defaultdict(list)
    for location, value in _values_in_mappings((), document):
        places[id(value)].append(location)
    schemas: dict[Location, Json] = {}
    targets: list[Location] = []
    pending: list[tuple[Location, Json]] = [((), document)]
    for location, schema in pending:
        if isinstance(schema, dict) and location not in schemas:
            schemas[location] = schema
            pending += _subschemas(location, schema)
            if isinstance(reference := schema.get("$ref"), str) and reference.startswith("#/"):
                target = resolve(document, reference)
                targets += places[id(target)]
                pending += [(place, target) for place in places[id(target)]]
    return schemas, targets


def _subschemas(location: Location, schema: Json) -> Iterator[tuple[Location, Json]]:
    for key, value in schema.items():
        if key in _HOLD_NAMED_SCHEMAS and isinstance(value, dict):
            yield from (((*location, key, name), inner) for name, inner in value.items())
        elif key in _HOLD_SCHEMAS and isinstance(value, list):
            yield from (((*location, key, index), inner) for index, inner in enumerate(value))
        elif key in _HOLD_SCHEMAS:
            yield (*location, key), value


def _values_in_mappings(location: Location, value: Json) -> Iterator[tuple[Location, Json]]:
    """Only a pointer through mappings can lead to a schema that `_subschemas` does not find."""
    yield location, value
    if isinstance(value, dict):
        for key, inner in value.items():
            yield from _values_in_mappings((*location, key), inner)
