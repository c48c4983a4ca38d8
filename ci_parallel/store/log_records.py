"""The lines of the turn log: their fields, and how each is made from its event.

The line for a step's end is in `record.py`, since it shares its fields with `results.json`.
"""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, Literal, NotRequired, TypedDict, TypeGuard, cast, get_args

from msgspec import Meta

from ci_parallel import __version__
from ci_parallel.core.attempts import shown_request
from ci_parallel.core.events import (
    ItemsCancelled,
    RoundRejected,
    RunFinished,
    RunStarted,
    StepRetrying,
    StepsPlanned,
    StepStarted,
)
from ci_parallel.core.keys import ANY_INDEX
from ci_parallel.core.labels import Excerpt, about, work_of
from ci_parallel.core.results import GROUP_KINDS, Kind, Outcome, Status, UnstartedItems
from ci_parallel.core.units import format_moment
from ci_parallel.core.values import Json
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.field_types import Context, Count, Moment, Safe
from ci_parallel.store.record import (
    EndEventName,
    EndRecord,
    ErrorRecord,
    EventRecord,
    StepRecord,
    UsageRecord,
    error_record,
    usage_record,
)

# The version of both the turn log and `results.json`.
FORMAT_VERSION = 1
END_EVENTS = get_args(EndEventName)

_LONGEST_COMMAND = 300
# A script up to this length is kept whole, with its line breaks.
_LONGEST_SCRIPT = 4000
# `expand` replaces these in the template of an item's record.
_ANY_INDEX = ANY_INDEX.encode()
_ANY_ITEM = b'"index":-1,"item":null'

Version = Safe[Annotated[int, Meta(extra_json_schema={"const": FORMAT_VERSION})]]
_RUN_STATUSES = [status.value for status in Status if status is not Status.SKIPPED]
RunStatus = Safe[Annotated[Status, Meta(extra_json_schema={"enum": _RUN_STATUSES})]]


class ShardRecord(TypedDict):
    number: Count
    total: Count
    # GitHub's run id and attempt, which tell the later of two attempts at one shard.
    attempt: Safe[list[int]]


class Identity(TypedDict, total=False):
    """Which code, plan and shard a run had, so that resume and `merge` can compare runs."""

    commit: Safe[str] | None
    checkout: Safe[str]
    # For the shards of a pull request: its last commit.
    head: Safe[str]
    plan_digest: Safe[str]
    data_digest: Safe[str]
    shard: ShardRecord
    mock: Safe[bool]
    # Each `--input` and `--set` that `--failed` must be given again, without its value.
    options: Context[list[str]]
    partial: Safe[bool]
    # The run had `--only`.
    only: Safe[bool]
    # For a partial run: what earlier runs have left to do. It has only ids and digests.
    left_to_run: Safe[dict[str, Json]]


class RunStartedRecord(EventRecord, Identity):
    event: Safe[Literal["run_started"]]
    version: Version
    run_id: Safe[str]
    name: NotRequired[Context[str] | None]
    settings: Context[dict[str, Json]]
    tool_version: NotRequired[Safe[str]]


class PlannedRecord(EventRecord):
    event: Safe[Literal["steps_planned"]]
    parent: Safe[str] | None
    keys: Safe[list[str]]
    jobs: Count
    # The members' kinds (a single one stands for all), and what their labels add to their keys.
    kinds: NotRequired[Safe[list[Kind]]]
    about: NotRequired[Context[list[str]]]
    # These describe a sharded loop's items in all the shards.
    total_items: NotRequired[Count]
    items_digest: NotRequired[Safe[str]]
    # With `batch: auto`: for each key, the positions of that batch's items among all the items.
    batches: NotRequired[Safe[list[list[int]]]]
    # All the items, if they are files or go into batches, and are not too many.
    items: NotRequired[Context[list[Json]]]
    # Those of `keys` that this shard runs only because its own items wait for them.
    borrowed: NotRequired[Safe[list[str]]]


class StartedRecord(EventRecord, StepRecord):
    event: Safe[Literal["step_started"]]
    index: NotRequired[Count]
    item: NotRequired[Context[Json]]
    # What the label adds to the key, and what the job runs. Reports need them if it never ends.
    about: NotRequired[Context[str]]
    command: NotRequired[Context[str]]


class RetryingRecord(EventRecord, StepRecord):
    event: Safe[Literal["step_retrying"]]
    attempt: Count
    error: ErrorRecord
    delay: Safe[float]
    began_at: NotRequired[Moment]


class RejectedRecord(EventRecord):
    event: Safe[Literal["round_rejected"]]
    key: Safe[str]
    error: ErrorRecord


class CountsRecord(TypedDict):
    completed: Count
    failed: Count
    cancelled: Count
    skipped: Count


class Verdict(TypedDict):
    """How a run ended, as both `results.json` and the turn log have it."""

    status: RunStatus
    error: ErrorRecord | None
    counts: CountsRecord
    usage: UsageRecord
    spent: NotRequired[UsageRecord]
    reused_count: NotRequired[Count]
    cached_count: NotRequired[Count]
    mock: NotRequired[Safe[bool]]
    partial: NotRequired[Safe[bool]]


class FinishedRecord(EventRecord, Verdict):
    event: Safe[Literal["run_finished"]]
    own_fault: NotRequired[Safe[bool]]
    # As for a group, if any of the plan's own steps has failed.
    tolerated_members: NotRequired[Safe[list[str]]]
    artifact_index_sha256: NotRequired[Safe[str]]


class RangeRecord(TypedDict):
    """A loop's items that were cancelled before they started, if too many for a record each."""

    parent: Safe[str]
    first_index: Count
    last_index: Count
    stride: Count
    count: Count
    jobs: Count
    status: Safe[Literal["cancelled"]]
    error: ErrorRecord
    cancelled_by: Safe[str]
    reason: Context[str]


class ItemsCancelledRecord(EventRecord, RangeRecord):
    event: Safe[Literal["items_cancelled"]]


class SupersededRecord(EventRecord):
    """A later run has claimed the directory, so this run is not the latest."""

    event: Safe[Literal["run_superseded"]]


LogRecord = (
    RunStartedRecord
    | PlannedRecord
    | StartedRecord
    | RetryingRecord
    | RejectedRecord
    | EndRecord
    | ItemsCancelledRecord
    | FinishedRecord
    | SupersededRecord
)
RECORD_TYPES: dict[str, type[LogRecord]] = {
    "run_started": RunStartedRecord,
    "steps_planned": PlannedRecord,
    "step_started": StartedRecord,
    "step_retrying": RetryingRecord,
    "round_rejected": RejectedRecord,
    **dict.fromkeys(END_EVENTS, EndRecord),
    "items_cancelled": ItemsCancelledRecord,
    "run_finished": FinishedRecord,
    "run_superseded": SupersededRecord,
}


def is_end(record: LogRecord) -> TypeGuard[EndRecord]:
    return record["event"] in END_EVENTS


def run_started_record(event: RunStarted) -> RunStartedRecord:
    return {
        "at": format_moment(event.at),
        "event": "run_started",
        "version": FORMAT_VERSION,
        "run_id": event.run_id,
        "name": event.name,
        "settings": dict(event.settings),
        "tool_version": __version__,
        **cast(Identity, event.identity),
    }


def planned_record(event: StepsPlanned, excerpt: Excerpt) -> PlannedRecord:
    record: PlannedRecord = {
        "at": format_moment(event.at),
        "event": "steps_planned",
        "parent": event.group or None,
        "keys": list(event.keys),
        "jobs": event.jobs,
    }
    if event.kinds:
        record["kinds"] = list(event.kinds)
    if any(texts := [about(work, excerpt) for work in event.work]):
        record["about"] = texts
    if event.all_items:
        record["total_items"], record["items_digest"] = event.all_items
    if event.batches is not None:
        record["batches"] = [list(batch) for batch in event.batches]
    if event.values is not None:
        record["items"] = list(event.values)
    if event.borrowed:
        record["borrowed"] = list(event.borrowed)
    return record


def started_record(event: StepStarted, excerpt: Excerpt) -> StartedRecord:
    record: StartedRecord = {
        "at": format_moment(event.at),
        "event": "step_started",
        "key": event.key,
        "step_id": event.step_id,
        "kind": event.kind,
    }
    if event.item and (event.kind in GROUP_KINDS or event.has_rounds):
        # Resume matches the answers within a group by its item, even if the group never ends.
        record["index"], record["item"] = event.item.position, event.item.value
    if text := about(work_of(event), excerpt):
        record["about"] = text
    if event.request and (command := command_of(shown_request(event.request))):
        is_short_script = "run" in event.request and len(command) <= _LONGEST_SCRIPT
        record["command"] = command if is_short_script else excerpt(command, _LONGEST_COMMAND)
    return record


def command_of(request: Mapping[str, Json]) -> str | None:
    """Returns the request's script, URL or prompt."""
    command = request.get("run") or request.get("url") or request.get("prompt")
    return " ".join(command) if isinstance(command, list) else command


def retrying_record(event: StepRetrying) -> RetryingRecord:
    return {
        "at": format_moment(event.at),
        "event": "step_retrying",
        "key": event.key,
        "step_id": event.step_id,
        "kind": event.kind,
        "attempt": event.attempt,
        "error": error_record(event.error),
        "delay": round(event.delay, 3),
        "began_at": format_moment(event.began_at or event.at),
    }


def rejected_record(event: RoundRejected) -> RejectedRecord:
    at, error = format_moment(event.at), error_record(event.error)
    return {"at": at, "event": "round_rejected", "key": event.key, "error": error}


def verdict_of(outcome: Outcome) -> Verdict:
    verdict: Verdict = {
        "status": outcome.status,
        "error": error_record(outcome.error) if outcome.error else None,
        "counts": cast(CountsRecord, outcome.counts),
        "usage": usage_record(outcome.total),
        "spent": usage_record(outcome.spent),
        "reused_count": outcome.reused_count,
    }
    if outcome.cached_count:
        verdict["cached_count"] = outcome.cached_count
    if outcome.is_mock:
        verdict["mock"] = True
    if outcome.is_partial:
        verdict["partial"] = True
    return verdict


def finished_record(event: RunFinished) -> FinishedRecord:
    head = {"at": format_moment(event.at), "event": "run_finished"}
    record = cast(FinishedRecord, {**head, **verdict_of(event.outcome)})
    if event.outcome.has_own_error:
        record["own_fault"] = True
    if failed := [step for step in event.outcome.steps if step.status is Status.FAILED]:
        record["tolerated_members"] = [step.key for step in failed if step.tolerated]
    if event.artifact_index_sha256:
        record["artifact_index_sha256"] = event.artifact_index_sha256
    return record


def expand(
    templates: Sequence[bytes], items: UnstartedItems, encoder: RecordEncoder
) -> Iterator[bytes]:
    """Fills in the encoded templates for each item, which is ten times as fast as encoding each."""
    for position in items.positions:
        index = b"[%d]" % position
        item = b'"index":%d,"item":%b' % (position, encoder.encode_data(items.items[position]))
        for template in templates:
            yield template.replace(_ANY_INDEX, index).replace(_ANY_ITEM, item)


def range_record(items: UnstartedItems) -> RangeRecord:
    template, positions = items.template, items.positions
    assert template.error
    assert template.stop
    return {
        "parent": template.key.removesuffix(ANY_INDEX),
        "first_index": positions[0],
        "last_index": positions[-1],
        "stride": positions.step,
        "count": len(positions),
        "jobs": items.jobs,
        "status": "cancelled",
        "error": error_record(template.error),
        "cancelled_by": template.stop.by,
        "reason": template.stop.reason.value,
    }


def items_cancelled_record(event: ItemsCancelled) -> ItemsCancelledRecord:
    return {"at": format_moment(event.at), "event": "items_cancelled", **range_record(event.items)}
