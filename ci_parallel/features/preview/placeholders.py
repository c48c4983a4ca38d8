"""A small value that fits a JSON Schema, for a mock run to answer with."""

import math
import re
import string
from collections.abc import Iterator
from contextlib import suppress
from importlib import import_module
from itertools import islice
from typing import Any
from urllib.parse import unquote

from ci_parallel.core.bounds import PLACEHOLDER
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.schemas.output import OutputSchema, declared_types, typed_keywords
from ci_parallel.core.schemas.validation import FORMATS
from ci_parallel.core.values import Json

_MOST_TRIES = 50
# Below this depth a value has only what is required, so that a recursive schema comes to an end.
_DEEPEST_OPTIONAL = 4
_DEEPEST = 30
_LONGEST = 10_000


def placeholder_for(schema: OutputSchema) -> Json:
    """Raises StepError if none is found."""
    for choice in range(_MOST_TRIES):
        with suppress(StepError, RecursionError):
            value = _Builder(schema.document, choice).build(schema.document, 0)
            schema.check(value)
            return value
    message = "no placeholder was found that fits output_schema; add `examples` to the schema"
    raise StepError(Code.SCHEMA_MISMATCH, message)


class _Builder:
    """`choice` picks among a schema's alternatives. An odd one leaves out all that is optional."""

    def __init__(self, root: Json, choice: int) -> None:
        self._root = root
        self._choice, self._is_minimal = choice // 2, bool(choice % 2)

    def build(self, schema: Json, depth: int, position: int = 0) -> Json:
        """`position` is that in a list, whose elements may have to differ."""
        if depth > _DEEPEST:
            raise RecursionError
        schema = self._flattened(schema)
        if "const" in schema:
            return schema["const"]
        if given := schema.get("examples") or schema.get("enum"):
            return given[(self._choice + position) % len(given)]
        types = sorted(declared_types(schema) - {"null"}) or _implied_types(schema)
        kind = types[self._choice % len(types)]
        if kind == "object":
            return self._object(schema, depth)
        if kind == "array":
            return self._array(schema, depth)
        if kind in ("integer", "number"):
            return _number(schema, position, is_whole=kind == "integer")
        return {"boolean": not position % 2, "null": None}.get(kind, _string(schema, position))

    def _flattened(self, schema: Json) -> dict[str, Json]:
        """With its `$ref`, its `allOf` and one of its alternatives merged into it."""
        merged = dict(schema) if isinstance(schema, dict) else {}
        parts = [self._resolved(merged.pop("$ref"))] if "$ref" in merged else []
        parts += merged.pop("allOf", ())
        for options in filter(None, (merged.pop("anyOf", None), merged.pop("oneOf", None))):
            parts.append(options[self._choice % len(options)])
        for part in map(self._flattened, parts):
            properties = part.get("properties", {}) | merged.get("properties", {})
            required = [*part.get("required", ()), *merged.get("required", ())]
            merged = part | merged
            if properties or required:
                merged |= {"properties": properties, "required": required}
        return merged

    def _resolved(self, reference: str) -> Json:
        target = self._root
        with suppress(LookupError, TypeError, ValueError):
            for token in unquote(reference).split("/")[1:]:
                name = token.replace("~1", "/").replace("~0", "~")
                target = target[int(name) if isinstance(target, list) else name]
        return target

    def _object(self, schema: Json, depth: int) -> Json:
        properties = schema.get("properties", {})
        optional = properties if depth < _DEEPEST_OPTIONAL and not self._is_minimal else ()
        names = dict.fromkeys([*optional, *schema.get("required", ())])
        while len(names) < min(schema.get("minProperties", 0), _LONGEST):
            names[f"{PLACEHOLDER}{len(names)}"] = None
        other = schema.get("additionalProperties")
        return {name: self.build(properties.get(name, other), depth + 1) for name in names}

    def _array(self, schema: Json, depth: int) -> Json:
        items = schema.get("items")
        first = items if isinstance(items, list) else schema.get("prefixItems", [])
        wanted = int(depth < _DEEPEST_OPTIONAL and not self._is_minimal)
        size = max(schema.get("minItems", 0), len(first), wanted)
        schemas = [*first, *[schema.get("contains", items)] * min(size, _LONGEST)]
        size = min(size, schema.get("maxItems", size))
        return [self.build(one, depth + 1, at) for at, one in enumerate(schemas[:size])]


def _implied_types(schema: Json) -> list[str]:
    return sorted(declared_types(schema) or set(typed_keywords(schema).values())) or ["string"]


def _number(schema: Json, position: int, *, is_whole: bool) -> float:
    """The one nearest to 0, which is also a valid index."""
    step: float = schema.get("multipleOf", 1)
    low = max(schema.get("minimum", -math.inf), schema.get("exclusiveMinimum", -math.inf))
    high = min(schema.get("maximum", math.inf), schema.get("exclusiveMaximum", math.inf))
    start = math.floor(min(max(0, low), high) / step)
    excluded = (schema.get("exclusiveMinimum"), schema.get("exclusiveMaximum"))
    near = ((start + offset) * step for offset in (*range(position + 3), -1))
    fitting = (one for one in near if low <= one <= high and one not in excluded)
    return next(islice(fitting, position, None), 0 if is_whole else (low + high) / 2)


def _string(schema: Json, position: int) -> str:
    if known := FORMATS.get(str(schema.get("format"))):
        return known.example
    text = PLACEHOLDER + str(position or "")
    with suppress(KeyError, re.error):
        # The standard library has no public parser for patterns.
        text = "".join(_matching(import_module("re._parser").parse(schema["pattern"])))
    least = min(schema.get("minLength", 0), _LONGEST)
    return text.ljust(least, text[-1:] or "x")[: schema.get("maxLength")]


def _matching(pattern: Any) -> Iterator[str]:
    """The shortest text that matches a parsed pattern, leaving aside any look-around."""
    for operation, argument in pattern:
        name = str(operation)
        if name == "LITERAL":
            yield chr(argument)
        elif name in ("ANY", "NOT_LITERAL", "IN"):
            compiled = import_module("re._compiler").compile(
                type(pattern)(pattern.state, [(operation, argument)])
            )
            yield next((one for one in string.printable if compiled.match(one)), "")
        elif name.endswith("_REPEAT"):
            yield "".join(_matching(argument[2])) * min(argument[0], _LONGEST)
        elif name in ("SUBPATTERN", "BRANCH"):
            yield from _matching(argument[-1] if name == "SUBPATTERN" else argument[1][0])
