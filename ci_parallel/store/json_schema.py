"""The JSON Schemas of `results.json` and of a line of the turn log. Fields may be added."""

from ci_parallel.core.results import GROUP_KINDS, Status, StopReason
from ci_parallel.core.values import Json
from ci_parallel.store.directory import FORMAT_VERSION

_DRAFT = "https://json-schema.org/draft/2020-12/schema"
_TEXT = {"type": "string"}
_FLAG = {"type": "boolean"}
_COUNT = {"type": "integer", "minimum": 0}
_MOMENT = {"type": "string", "pattern": r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z$"}
_RESULT = {"$ref": "#/$defs/result"}


def _object(required: dict[str, Json], optional: dict[str, Json] | None = None) -> Json:
    return {
        "type": "object",
        "required": list(required),
        "properties": {**required, **(optional or {})},
    }


def _or_null(schema: Json) -> Json:
    return {**schema, "type": [schema["type"], "null"]}


def _list(schema: Json) -> Json:
    return {"type": "array", "items": schema}


_ERROR = _object({"code": _TEXT, "message": _TEXT})
_USAGE = _object(
    {
        "input_tokens": _or_null(_COUNT),
        "output_tokens": _or_null(_COUNT),
        "cost_usd": _or_null({"type": "number"}),
    }
)
_VERDICT = {
    "status": {"enum": ["completed", "failed", "cancelled"]},
    "error": _or_null(_ERROR),
    "counts": _object({str(status): _COUNT for status in Status}),
    "usage": _USAGE,
}
_STEP = {
    "key": _TEXT,
    "step_id": _TEXT,
    "kind": {"enum": ["run", "http", "prompt", *sorted(GROUP_KINDS)]},
}
_ENDED = {
    **_STEP,
    "status": {"enum": [str(status) for status in Status]},
    "attempts": _COUNT,
    "launched_at": _or_null(_MOMENT),
    "completed_at": _MOMENT,
    "error": _or_null(_ERROR),
    "usage": _or_null(_USAGE),
}
_ANSWER = {"response": _or_null(_TEXT), "output": {}}
_DETAILS = {
    "name": _TEXT,
    "index": _COUNT,
    "item": {},
    "exit_code": _or_null({"type": "integer"}),
    "stderr": _or_null(_TEXT),
    "outputs": {"type": "object", "additionalProperties": _TEXT},
    "status_code": _or_null(_COUNT),
    "log_file": _TEXT,
    "cancelled_by": _TEXT,
    "reason": _TEXT,
    **dict.fromkeys(("tolerated", "reused", "truncated", "redacted"), _FLAG),
}
_UNSTARTED = _object(
    {
        "parent": _TEXT,
        **dict.fromkeys(("first_index", "last_index", "stride", "count", "jobs"), _COUNT),
        "status": {"const": "cancelled"},
        "error": _ERROR,
        "cancelled_by": _TEXT,
        "reason": _TEXT,
    }
)
_BY_ID = {"type": "object", "additionalProperties": _RESULT}

RESULTS_SCHEMA: Json = {
    "$schema": _DRAFT,
    "title": "ci-parallel's results.json",
    **_object(
        {
            "version": {"const": FORMAT_VERSION},
            "run_id": _TEXT,
            **_VERDICT,
            "failures": _list(
                _object({"key": _TEXT, "code": _TEXT, "message": _TEXT, "tolerated": _FLAG})
            ),
            "outputs": {"type": "object"},
            "steps": _BY_ID,
        }
    ),
    "$defs": {
        "result": _object(
            {**_ENDED, **_ANSWER},
            {**_DETAILS, "results": _list(_RESULT), "steps": _BY_ID, "unstarted": _UNSTARTED},
        )
    },
}

_END_EVENT = {**_ENDED, "ready_at": _or_null(_MOMENT), "concurrent_group": _or_null(_TEXT)}
_TURN = {**_ANSWER, **_DETAILS, "request": _or_null({"type": "object"}), "fingerprint": _TEXT}
_EVENTS = {
    "run_started": _object(
        {"version": {"const": FORMAT_VERSION}, "run_id": _TEXT, "settings": {"type": "object"}}
    ),
    "steps_planned": _object({"parent": _or_null(_TEXT), "keys": _list(_TEXT), "jobs": _COUNT}),
    "step_started": _object(_STEP),
    "step_retrying": _object(
        {**_STEP, "attempt": _COUNT, "error": _ERROR, "delay": {"type": "number"}}
    ),
    "step_completed": _object(_END_EVENT, _TURN),
    "step_failed": _object({**_END_EVENT, "error": _ERROR}, _TURN),
    "step_cancelled": _object(
        {**_END_EVENT, "cancelled_by": _TEXT},
        {**_TURN, "reason": {"enum": [str(reason) for reason in StopReason]}},
    ),
    "step_skipped": _object({**_END_EVENT, "reason": _TEXT}, _TURN),
    "items_cancelled": _UNSTARTED,
    "run_finished": _object(_VERDICT),
    "run_superseded": _object({}),
}
TURN_LOG_SCHEMA: Json = {
    "$schema": _DRAFT,
    "title": "A line of ci-parallel's turn-log.jsonl",
    **_object({"seq": _COUNT, "at": _MOMENT, "event": {"enum": list(_EVENTS)}}),
    "allOf": [
        {"if": {"properties": {"event": {"const": name}}}, "then": fields}
        for name, fields in _EVENTS.items()
    ],
}
