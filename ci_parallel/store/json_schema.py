"""The JSON Schemas of `results.json` and of a line of the turn log, made from the record types.

They allow fields that they do not name, since a later release may add some.
"""

from enum import Enum
from types import NoneType, UnionType
from typing import (
    Annotated,
    Any,
    NotRequired,
    Union,
    get_args,
    get_origin,
    is_typeddict,
)

from ci_parallel.core.results import StopReason
from ci_parallel.core.values import Json
from ci_parallel.store import log_records
from ci_parallel.store.field_types import Count, Keyword
from ci_parallel.store.log_records import ItemsCancelledRecord
from ci_parallel.store.record import EndRecord, ErrorRecord, EventRecord
from ci_parallel.store.results_file import GroupRecord, HeadRecord

_DRAFT = "https://json-schema.org/draft/2020-12/schema"
_TYPE_NAMES = {str: "string", bool: "boolean", int: "integer", float: "number"}


def schema_of(hint: Any) -> Json:
    origin, arguments = get_origin(hint), get_args(hint)
    if hint is Any:
        return {}
    if is_typeddict(hint):
        return {
            "type": "object",
            "required": [name for name in hint.__annotations__ if name in hint.__required_keys__],
            "properties": {name: schema_of(one) for name, one in hint.__annotations__.items()},
        }
    if origin is NotRequired:
        return schema_of(arguments[0])
    if origin is Annotated:
        keywords = {
            one.name: list(one.value) if isinstance(one.value, tuple) else one.value
            for one in arguments
            if isinstance(one, Keyword)
        }
        return {**schema_of(arguments[0]), **keywords}
    if origin in (Union, UnionType):
        (schema,) = [schema_of(one) for one in arguments if one is not NoneType]
        return {**schema, "type": [schema["type"], "null"]}
    if origin is list:
        return {"type": "array", "items": schema_of(arguments[0])}
    if origin is dict:
        return {"type": "object", "additionalProperties": schema_of(arguments[1])}
    if issubclass(hint, Enum):
        return {"enum": [member.value for member in hint]}
    return {"type": _TYPE_NAMES[hint]}


def _extended(record_type: type, *also_required: str, **properties: Json) -> Json:
    schema = schema_of(record_type)
    schema["required"] += also_required
    schema["properties"].update(properties)
    return schema


_RESULT = {"$ref": "#/$defs/result"}
_BY_ID = {"type": "object", "additionalProperties": _RESULT}

RESULTS_SCHEMA: Json = {
    "$schema": _DRAFT,
    "title": "ci-parallel's results.json",
    **_extended(HeadRecord, "outputs", "steps", outputs={"type": "object"}, steps=_BY_ID),
    "$defs": {
        "result": _extended(
            GroupRecord,
            "response",
            "output",
            results={"type": "array", "items": _RESULT},
            steps=_BY_ID,
        )
    },
}

_EVENTS = {
    "run_started": schema_of(log_records.RunStartedRecord),
    "steps_planned": schema_of(log_records.PlannedRecord),
    "step_started": schema_of(log_records.StartedRecord),
    "step_retrying": schema_of(log_records.RetryingRecord),
    "step_completed": schema_of(EndRecord),
    "step_failed": _extended(EndRecord, error=schema_of(ErrorRecord)),
    "step_cancelled": _extended(EndRecord, "cancelled_by", reason=schema_of(StopReason)),
    "step_skipped": _extended(EndRecord, "reason"),
    "items_cancelled": schema_of(ItemsCancelledRecord),
    "run_finished": schema_of(log_records.FinishedRecord),
    "run_superseded": schema_of(EventRecord),
}
TURN_LOG_SCHEMA: Json = {
    "$schema": _DRAFT,
    "title": "A line of ci-parallel's turn-log.jsonl",
    **_extended(EventRecord, "seq", seq=schema_of(Count), event={"enum": list(_EVENTS)}),
    "allOf": [
        {"if": {"properties": {"event": {"const": name}}}, "then": fields}
        for name, fields in _EVENTS.items()
    ],
}
