"""The vocabulary in which the plan format, and each runner's settings, are declared."""

from collections.abc import Callable, Mapping
from typing import Literal

from msgspec import Struct

from ci_parallel.core.bounds import HIGHEST_CEILING
from ci_parallel.core.results import Kind
from ci_parallel.core.units import DURATION_PATTERN
from ci_parallel.core.values import Json


class Field(Struct, frozen=True):
    # Completes the sentence "KEY must be …".
    expected: str
    schema: Json
    # How the YAML scalars in the value are read:
    # - "json": as numbers, booleans and null where they look like those, so 3.10 is 3.1.
    # - "text": each stays the string that was written.
    # - "typed": as for "json", unless that would print differently, so 3.10 stays a string.
    # - "kept": not at all, since the value holds steps or the like, which are checked later.
    scalars: Literal["text", "typed", "json", "kept"] = "json"
    # The keys of the value, where that is a mapping.
    shape: "Shape | None" = None


class Shape(Struct, frozen=True):
    noun: str
    fields: Mapping[str, Field]
    required: tuple[str, ...] = ()


class RunnerType(Struct, frozen=True):
    """What the loader needs to know about a runner `type`."""

    serves: Kind
    settings: Mapping[str, Field]
    required: tuple[str, ...] = ()
    # The keys of a prompt step that this runner can honour, beyond `system` and `resume`.
    options: frozenset[str] = frozenset()
    # Whether, with these settings, it can tell what a prompt cost.
    knows_cost: Callable[[Mapping[str, Json]], bool] = lambda settings: "price" in settings
    # The runner has a model of its own, so `model` is optional for its prompts.
    has_default_model: bool = False
    # The variables in which the runner looks for its key if `api_key_env` is not set.
    key_variables: tuple[str, ...] = ()
    # The provider whose URL and key it gets if it has no `url`.
    provider: str | None = None
    # Each job is a process on this machine.
    is_local: bool = False


def mapping(shape: Shape) -> Field:
    return Field(f"a mapping of {', '.join(shape.fields)}", {"type": "object"}, shape=shape)


def choice(*words: str) -> Field:
    *others, last = (f"'{word}'" for word in words)
    return Field(f"{', '.join(others)} or {last}" if others else last, {"enum": list(words)})


def whole_number(least: int) -> Field:
    return Field(f"a whole number, {least} or more", {"type": "integer", "minimum": least})


SCALAR: Json = {"type": ["string", "number", "boolean"]}
VARIABLE_NAME: Json = {"type": "string", "pattern": r"^[^=\s\u0000]+$"}

TEXT = Field("a string", {**SCALAR, "minLength": 1}, "text")
ANY_TEXT = Field("a string", SCALAR, "text")
TEXTS = Field(
    "a mapping of names to strings", {"type": "object", "additionalProperties": SCALAR}, "text"
)
ARGV = Field(
    "a list: the program, then its arguments",
    {"type": "array", "minItems": 1, "items": SCALAR},
    "text",
)
ARGUMENTS = Field("a list of arguments", {"type": "array", "items": SCALAR}, "text")
FLAG = Field("true or false", {"type": "boolean"})
DATA = Field("a mapping", {"type": "object"})
AMOUNT = Field("a number, 0 or more", {"type": "number", "minimum": 0})
POSITIVE = Field("a number above 0", {"type": "number", "exclusiveMinimum": 0})
PRICE = mapping(
    Shape("price", dict.fromkeys(("input", "output", "cached_input"), AMOUNT), ("input", "output"))
)
VARIABLE = Field("the name of an environment variable", VARIABLE_NAME)
DURATION = Field(
    "a duration above 0: seconds, or a string such as 500ms, 90s, 10m or 1h30m",
    {
        "type": ["number", "string"],
        "exclusiveMinimum": 0,
        "maximum": 10**9,
        "pattern": DURATION_PATTERN,
    },
)
# The loader lowers the maximum to the ceiling in force.
LIMIT = Field(
    "a limit",
    {"type": ["integer", "string"], "minimum": 1, "maximum": HIGHEST_CEILING, "pattern": "^auto$"},
)

RATE_SETTINGS = {"max_parallel": LIMIT, "requests_per_minute": POSITIVE}
ENDPOINT_SETTINGS = {"url": TEXT, "api_key_env": VARIABLE, "headers": TEXTS}
