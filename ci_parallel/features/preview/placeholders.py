"""A small value that fits a JSON Schema, for a mock run to answer with."""

import math
import re
import string
from contextlib import suppress
from itertools import islice

from ci_parallel.core.bounds import PLACEHOLDER
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.patterns import RegularExpression
from ci_parallel.core.schemas.output import OutputSchema, declared_types, typed_keywords
from ci_parallel.core.schemas.validation import FORMATS, resolve
from ci_parallel.core.values import Json

_MOST_TRIES = 50
# Below this depth a value has only what is required, so that a recursive schema comes to an end.
_DEEPEST_OPTIONAL = 4
_DEEPEST = 30
_LONGEST = 10_000

_PATTERN_TOKEN = re.compile(
    r"""
      (?P<look_around> \(\?<?[=!] )
    | (?P<open> \( (?: \?P?<\w+> | \?[a-zA-Z-]*[:>]? )? )
    | (?P<repeat> [*+?] | \{(?=[0-9,])(?P<minimum>[0-9]*)(?:,[0-9]*)?\} ) [?+]?
    | (?P<anchor> [$^] | \\[AbBZz] )
    | (?P<set> \[\^?\]?(?:\\.|[^]\\])*\] | \. | \\(?:[NpPu]\{[^}]*\}|u\w{4}|x\w{2}|.) )
    | .
    """,
    re.VERBOSE | re.DOTALL,
)
_CODE_POINT = re.compile(r"\\[ux]\{?([0-9A-Fa-f]{2,5})")


def placeholder_for(schema: OutputSchema) -> Json:
    """Build candidates until one passes the schema. Raises StepError if none does."""
    for choice in range(_MOST_TRIES):
        with suppress(StepError, RecursionError):
            value = _CandidateBuilder(schema.document, choice).build(schema.document, 0)
            schema.check(value)
            return value
    message = "no placeholder was found that fits output_schema; add `examples` to the schema"
    raise StepError(Code.SCHEMA_MISMATCH, message)


class _CandidateBuilder:
    """Builds one candidate.

    `choice` picks among a schema's alternatives, and an odd number leaves out all that is optional.
    """

    def __init__(self, root: Json, choice: int) -> None:
        self._root = root
        self._choice, self._is_minimal = choice // 2, bool(choice % 2)

    def build(self, schema: Json, depth: int, position: int = 0) -> Json:
        """`position` is the value's index in its list, whose elements may have to differ."""
        if depth > _DEEPEST:
            raise RecursionError
        schema = self._flattened(schema)
        if "const" in schema:
            return schema["const"]
        if listed := schema.get("examples") or schema.get("enum"):
            return listed[(self._choice + position) % len(listed)]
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
        """Merge the schema's `$ref`, its `allOf` and one of its alternatives into it."""
        merged = dict(schema) if isinstance(schema, dict) else {}
        parts = [resolve(self._root, merged.pop("$ref"))] if "$ref" in merged else []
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
        return [self.build(inner, depth + 1, index) for index, inner in enumerate(schemas[:size])]


def _implied_types(schema: Json) -> list[str]:
    return sorted(declared_types(schema) or set(typed_keywords(schema).values())) or ["string"]


def _number(schema: Json, position: int, *, is_whole: bool) -> float:
    """Pick the allowed number nearest to 0, so that a plan can also use it as an index."""
    step: float = schema.get("multipleOf", 1)
    low = max(schema.get("minimum", -math.inf), schema.get("exclusiveMinimum", -math.inf))
    high = min(schema.get("maximum", math.inf), schema.get("exclusiveMaximum", math.inf))
    start = math.floor(min(max(0, low), high) / step)
    excluded = (schema.get("exclusiveMinimum"), schema.get("exclusiveMaximum"))
    near = ((start + offset) * step for offset in (*range(position + 3), -1))
    fitting = (number for number in near if low <= number <= high and number not in excluded)
    return next(islice(fitting, position, None), 0 if is_whole else (low + high) / 2)


def _string(schema: Json, position: int) -> str:
    if known := FORMATS.get(str(schema.get("format"))):
        return known.example
    pattern = schema.get("pattern")
    text = PLACEHOLDER + str(position or "") if pattern is None else _short_match(pattern)
    least = min(schema.get("minLength", 0), _LONGEST)
    return text.ljust(least, text[-1:] or "x")[: schema.get("maxLength")]


def _short_match(pattern: str) -> str:
    """Guess a string that matches, from each first alternative and each repeat's minimum count.

    Look-arounds and back-references are ignored, so the caller must check the guess.
    """
    # For each open group: whether it adds to the string, and the pieces of each alternative.
    groups: list[tuple[bool, list[list[str]]]] = [(True, [[]])]
    for token in _PATTERN_TOKEN.finditer(pattern):
        alternatives = groups[-1][1]
        pieces = alternatives[-1]
        if token["open"] or token["look_around"]:
            groups.append((not token["look_around"], [[]]))
        elif token[0] == ")" and len(groups) > 1:
            is_kept, _ = groups.pop()
            groups[-1][1][-1].append("".join(alternatives[0]) if is_kept else "")
        elif token[0] == "|":
            alternatives.append([])
        elif token["repeat"] and pieces:
            count = 1 if token["repeat"] == "+" else int(token["minimum"] or 0)
            pieces[-1] *= min(count, _LONGEST)
        elif not token["anchor"]:
            pieces.append(_character_in(token[0]) if token["set"] else token[0])
    return "".join(groups[0][1][0])


def _character_in(character_set: str) -> str:
    """Find a character that matches a class such as `[a-z]`, or an escape such as `\\d`."""
    try:
        expression = RegularExpression(character_set)
    except ValueError:  # a back-reference means nothing by itself
        return ""
    escaped = "".join(chr(int(digits, 16)) for digits in _CODE_POINT.findall(character_set))
    return next(filter(expression.search, string.printable + character_set + escaped), "")
