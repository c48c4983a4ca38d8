"""Builds the JSON Schemas of a plan and of a profile, for editors, from the loader's own tables."""

from collections.abc import Mapping

from ci_parallel.core.shapes import LIMIT, Field, RunnerType, Shape
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json
from ci_parallel.loader import format as plan_format
from ci_parallel.loader.format import (
    ALIASES,
    INPUT,
    KEYS_BY_KIND,
    PLAN,
    PROFILE,
    RULE,
    runner_shape,
    step_shape,
)

_DRAFT = "https://json-schema.org/draft/2020-12/schema"
_SCRIPT = {"description": "a script to run", "type": "string", "minLength": 1}
_TEMPLATE = {"type": "string", "pattern": r"^\{\{"}


def plan_schema(runner_types: Mapping[str, RunnerType]) -> Json:
    definitions = {
        "plan": _object(PLAN),
        "step": {"anyOf": [_SCRIPT, *({"$ref": f"#/$defs/{kind}_step"} for kind in KEYS_BY_KIND)]},
        **{f"{kind}_step": _step(kind) for kind in KEYS_BY_KIND},
        "runner": _runner(runner_types),
    }
    whole = [{"$ref": "#/$defs/plan"}, _field("steps", plan_format.STEPS)]
    return {"$schema": _DRAFT, "title": "A ci-parallel plan", "anyOf": whole, "$defs": definitions}


def profile_schema(runner_types: Mapping[str, RunnerType]) -> Json:
    return {
        "$schema": _DRAFT,
        "title": "A ci-parallel profile",
        **_object(PROFILE),
        "$defs": {"runner": _runner(runner_types)},
    }


def _step(kind: str) -> Json:
    return _object(replace(step_shape([kind], is_loop=kind != "action"), required=(kind,)))


def _runner(runner_types: Mapping[str, RunnerType]) -> Json:
    options = [_object(runner_shape(name, kind)) for name, kind in runner_types.items()]
    for option in options:
        for key, schema in option["properties"].items():
            if key != "type":
                option["properties"][key] = {"anyOf": [schema, _TEMPLATE]}
    return {"anyOf": options}


def _object(shape: Shape) -> Json:
    properties = {key: _field(key, field) for key, field in shape.fields.items()}
    for name, alias in ALIASES.items():
        if alias.key in shape.fields:
            properties[name] = _field(name, alias.field or shape.fields[alias.key])
    return {
        "type": "object",
        "properties": {
            **properties,
            **{key.replace("_", "-"): schema for key, schema in properties.items()},
        },
        "patternProperties": {"^x[-_]": True},
        "additionalProperties": False,
        "required": list(shape.required),
    }


def _field(key: str, field: Field) -> Json:
    schema = {
        "description": "how many at once" if field is LIMIT else field.expected,
        **field.schema,
    }
    if field.shape:
        inner = _object(field.shape)
        del inner["type"]
        schema.update(inner)
    elif key == "parallelism":
        schema["minimum"] = 0
    elif field is plan_format.FAILURE_MODE:
        schema["enum"] = [*schema["enum"], *(mode.replace("_", "-") for mode in schema["enum"])]
    elif field.scalars == "kept":
        schema.update(_contents(key))
    return schema


def _contents(key: str) -> Json:
    """Describes the entries of a key whose contents the loader checks one by one."""
    if key == "inputs":
        return {"additionalProperties": {**_object(INPUT), "type": ["object", "null"]}}
    if key == "runners":
        return {
            "patternProperties": {"^x-": True},
            "additionalProperties": {"$ref": "#/$defs/runner"},
        }
    if key == "plan":
        return {"anyOf": [{"type": "string"}, {"$ref": "#/$defs/plan"}]}
    return {"items": _object(RULE) if key == "on_result" else {"$ref": "#/$defs/step"}}
