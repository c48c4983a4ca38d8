"""The lines of the turn log, other than a step's end: their fields, and how each is made."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Annotated, NotRequired, TypedDict, cast

from ci_parallel import __version__
from ci_parallel.core.events import (
    ItemsCancelled,
    RunFinished,
    RunStarted,
    StepRetrying,
    StepsPlanned,
    StepStarted,
)
from ci_parallel.core.keys import ANY_INDEX
from ci_parallel.core.labels import Excerpt, about, work_of
from ci_parallel.core.results import GROUP_KINDS, Kind, Outcome, Status, UnstartedItems, shown
from ci_parallel.core.units import format_moment
from ci_parallel.core.values import Json
from ci_parallel.store.directory import FORMAT_VERSION
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.field_types import Context, Count, Keyword, Moment, Safe
from ci_parallel.store.record import (
    ErrorRecord,
    EventRecord,
    StepRecord,
    UsageRecord,
    error_record,
    usage_record,
)

_LONGEST_COMMAND = 300

Version = Safe[Annotated[int, Keyword("const", FORMAT_VERSION)]]

_ANY_INDEX = ANY_INDEX.encode()
_ANY_ITEM = b'"index":-1,"item":null'


class ShardRecord(TypedDict):
    number: Count
    total: Count
    # GitHub's run id and attempt, by which the later of two attempts is known.
    attempt: Safe[list[int]]


class Identity(TypedDict, total=False):
    """Which code, plan and shard a run had, so that resume and `merge` can compare runs."""

    commit: Safe[str] | None
    checkout: Safe[str]
    plan_digest: Safe[str]
    data_digest: Safe[str]
    shard: ShardRecord
    mock: Safe[bool]


class RunStartedRecord(EventRecord, Identity):
    version: Version
    run_id: Safe[str]
    name: NotRequired[Context[str] | None]
    settings: Context[dict[str, Json]]
    tool_version: NotRequired[Safe[str]]


class PlannedRecord(EventRecord):
    parent: Safe[str] | None
    keys: Safe[list[str]]
    jobs: Count
    # Of the members. One kind stands for all, and `about` is what their labels add to their keys.
    kinds: NotRequired[Safe[list[Kind]]]
    about: NotRequired[Context[list[str]]]
    # Of a sharded loop, over all the shards.
    total_items: NotRequired[Count]
    items_digest: NotRequired[Safe[str]]


class StartedRecord(EventRecord, StepRecord):
    index: NotRequired[Count]
    item: NotRequired[Context[Json]]
    # For the report of a job that never ends: what its label adds to its key, and what it runs.
    about: NotRequired[Context[str]]
    command: NotRequired[Context[str]]


class RetryingRecord(EventRecord, StepRecord):
    attempt: Count
    error: ErrorRecord
    delay: Safe[float]
    began_at: NotRequired[Moment]


class CountsRecord(TypedDict):
    completed: Count
    failed: Count
    cancelled: Count
    skipped: Count


class Verdict(TypedDict):
    status: Safe[Annotated[str, Keyword("enum", ("completed", "failed", "cancelled"))]]
    error: ErrorRecord | None
    counts: CountsRecord
    usage: UsageRecord
    spent: NotRequired[UsageRecord]
    reused_count: NotRequired[Count]
    cached_count: NotRequired[Count]
    mock: NotRequired[Safe[bool]]


class FinishedRecord(EventRecord, Verdict):
    own_fault: NotRequired[Safe[bool]]
    artifact_index_sha256: NotRequired[Safe[str]]


def run_started_record(event: RunStarted) -> RunStartedRecord:
    return {
        "at": format_moment(event.at),
        "event": "run_started",
        "version": FORMAT_VERSION,
        "run_id": event.run_id,
        "name": event.name,
        "settings": event.settings,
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
    return record


def started_record(event: StepStarted, excerpt: Excerpt) -> StartedRecord:
    # `OutputDirectory` finds our logs by a search for these fields in this order.
    record: StartedRecord = {
        "at": format_moment(event.at),
        "event": "step_started",
        "key": event.key,
        "step_id": event.step_id,
        "kind": event.kind,
    }
    if event.item and (event.kind in GROUP_KINDS or event.has_rounds):
        # Resume needs it to tell whose answers are within, even if the group never ends.
        record["index"], record["item"] = event.item.position, event.item.value
    if text := about(work_of(event), excerpt):
        record["about"] = text
    if event.request and (command := command_of(shown(event.request))):
        record["command"] = excerpt(command, _LONGEST_COMMAND)
    return record


def command_of(request: Mapping[str, Json]) -> str | None:
    """The script, URL or prompt."""
    asked = request.get("run") or request.get("url") or request.get("prompt")
    return " ".join(asked) if isinstance(asked, list) else asked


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


def verdict_of(outcome: Outcome) -> Verdict:
    verdict: Verdict = {
        "status": outcome.status.value,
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
    return verdict


def finished_record(event: RunFinished) -> FinishedRecord:
    at, verdict = format_moment(event.at), verdict_of(event.outcome)
    record = cast(FinishedRecord, {"at": at, "event": "run_finished", **verdict})
    if event.outcome.has_own_error:
        record["own_fault"] = True
    if event.artifact_index_sha256:
        record["artifact_index_sha256"] = event.artifact_index_sha256
    return record


# The records of a loop's items that were cancelled together, before they started.


class RangeRecord(TypedDict):
    """Stands for all the items, where there are too many for a record each."""

    parent: Safe[str]
    first_index: Count
    last_index: Count
    stride: Count
    count: Count
    jobs: Count
    status: Safe[Annotated[str, Keyword("const", "cancelled")]]
    error: ErrorRecord
    cancelled_by: Safe[str]
    reason: Context[str]


class ItemsCancelledRecord(EventRecord, RangeRecord):
    pass


def expand(
    templates: Sequence[bytes], items: UnstartedItems, encoder: RecordEncoder
) -> Iterator[bytes]:
    """The encoded templates, once for each item. This is ten times as fast as encoding each."""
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
        "status": Status.CANCELLED,
        "error": error_record(template.error),
        "cancelled_by": template.stop.by,
        "reason": template.stop.reason.value,
    }


def items_cancelled_record(event: ItemsCancelled) -> ItemsCancelledRecord:
    return {"at": format_moment(event.at), "event": "items_cancelled", **range_record(event.items)}
