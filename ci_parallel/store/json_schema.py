"""The JSON Schemas of `results.json` and of a line of the turn log, made from the record types.

They allow fields that they do not name, since a later release may add some.
"""

from typing import NotRequired

import msgspec

from ci_parallel.core.results import StopReason
from ci_parallel.core.values import Json
from ci_parallel.store.field_types import Count
from ci_parallel.store.log_records import RECORD_TYPES
from ci_parallel.store.record import EventRecord
from ci_parallel.store.results_file import GroupRecord, HeadRecord

_DRAFT = "https://json-schema.org/draft/2020-12/schema"

# What the end of a step must have because of its status, beyond what `EndRecord` declares.
_RULES_BY_EVENT: dict[str, dict[str, Json]] = {
    "step_failed": {"properties": {"error": {"type": "object"}}},
    "step_cancelled": {
        "required": ["cancelled_by"],
        "properties": {"reason": {"enum": [reason.value for reason in StopReason]}},
    },
    "step_skipped": {"required": ["reason"]},
}


class StepResult(GroupRecord):
    """How a step ended. A loop has its items in `results`, and any other group has `steps`."""

    results: NotRequired[list["StepResult"]]
    steps: NotRequired[dict[str, "StepResult"]]


class ResultsFile(HeadRecord):
    """How a run ended, with the plan's outputs and the result of each of its steps."""

    outputs: dict[str, Json]
    steps: dict[str, StepResult]


def _results_schema() -> dict[str, Json]:
    definitions = msgspec.json.schema(ResultsFile)["$defs"]
    definitions["StepResult"]["required"] += ["response", "output"]
    return {
        "$schema": _DRAFT,
        **definitions.pop("ResultsFile"),
        "title": "ci-parallel's results.json",
        "$defs": definitions,
    }


def _turn_log_schema() -> dict[str, Json]:
    (any_line, *references), definitions = msgspec.json.schema_components(
        [EventRecord, *RECORD_TYPES.values()]
    )
    return {
        "$schema": _DRAFT,
        "title": "A line of ci-parallel's turn-log.jsonl",
        **any_line,
        "required": ["seq", "event"],
        "properties": {"seq": msgspec.json.schema(Count), "event": {"enum": list(RECORD_TYPES)}},
        "allOf": [
            {
                "if": {"properties": {"event": {"const": event}}},
                "then": reference | _RULES_BY_EVENT.get(event, {}),
            }
            for event, reference in zip(RECORD_TYPES, references, strict=True)
        ],
        "$defs": definitions,
    }


RESULTS_SCHEMA = _results_schema()
TURN_LOG_SCHEMA = _turn_log_schema()
