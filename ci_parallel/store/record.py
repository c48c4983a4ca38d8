"""A result as it is stored: its fields, and how they are filled in."""

from collections.abc import Callable
from typing import Literal, NotRequired, TypedDict, cast

import msgspec

from ci_parallel.core.attempts import (
    AttemptOutput,
    LeftOut,
    NamedRequest,
    Spending,
    Usage,
    shown_request,
)
from ci_parallel.core.errors import Failure
from ci_parallel.core.events import StepEnded
from ci_parallel.core.keys import is_in_round
from ci_parallel.core.merging import reported_output
from ci_parallel.core.results import (
    ByAxis,
    Changes,
    Kind,
    Result,
    Status,
)
from ci_parallel.core.text import Text, is_long
from ci_parallel.core.units import format_moment
from ci_parallel.core.values import Json
from ci_parallel.store.field_types import Context, Count, Moment, Safe
from ci_parallel.system.logs import log_name

# Returns a response or stderr whole if it is short enough to store, and otherwise its two ends.
ReadText = Callable[[Text], str]
EndEventName = Literal["step_completed", "step_failed", "step_cancelled", "step_skipped"]
# The fields whose values later steps use.
DATA_FIELDS = ("response", "output", "stderr", "outputs", "exports", "kept_headers")


class ErrorRecord(TypedDict):
    code: Safe[str]
    message: Context[str]


class UsageRecord(TypedDict):
    input_tokens: Count | None
    output_tokens: Count | None
    cost_usd: Safe[float] | None
    cost_is_partial: NotRequired[Safe[bool]]


class ExportRecord(TypedDict):
    env: dict[str, str]
    path: list[str]
    summary: str


class ChangesRecord(TypedDict):
    files: Context[list[str]]
    patch_file: Safe[str] | None


class LeftOutRecord(TypedDict):
    path: Context[str]
    reason: Context[str]


class JointsRecord(TypedDict):
    separators: Safe[list[str]]
    has_crlf: Safe[bool]


class CasePartRecord(TypedDict):
    tag: Safe[str]
    type: Context[str]
    message: Context[str]
    details: Context[str]


class CaseRecord(TypedDict):
    classname: Context[str]
    name: Context[str]
    duration_ms: NotRequired[Count]
    file: NotRequired[Context[str]]
    line: NotRequired[Count]
    item: NotRequired[Count]
    parts: NotRequired[list[CasePartRecord]]


class RejectionRecord(ErrorRecord):
    round: Count


class StepRecord(TypedDict):
    key: Safe[str]
    step_id: Safe[str]
    kind: Safe[Kind]


class ResultRecord(StepRecord):
    """The fields of a result that `results.json` and the turn log share."""

    status: Safe[Status]
    attempts: Count
    launched_at: Moment | None
    completed_at: Moment
    error: ErrorRecord | None
    usage: UsageRecord | None
    index: NotRequired[Count]
    item: NotRequired[Context[Json]]
    item_key: NotRequired[Context[str]]
    # For each item of a batch: its expected share of the time, and its time by the `junit` report.
    item_weights: NotRequired[Safe[list[int]]]
    item_ms: NotRequired[Safe[list[int]]]
    name: NotRequired[Context[str]]
    tolerated: NotRequired[Safe[bool]]
    duration_ms: NotRequired[Count]
    rounds: NotRequired[Count]
    rejections: NotRequired[list[RejectionRecord]]
    winners: NotRequired[Safe[list[str]]]
    changes: NotRequired[ChangesRecord]
    flaky: NotRequired[Safe[bool]]
    runner: NotRequired[Context[str]]
    left_out: NotRequired[list[LeftOutRecord]]
    by_axis: NotRequired[Context[ByAxis]]
    partial: NotRequired[Safe[bool]]
    not_reviewed: NotRequired[list[LeftOutRecord]]
    hidden: NotRequired[Count]
    summary: NotRequired[Context[str]]
    cancelled_by: NotRequired[Safe[str]]
    reason: NotRequired[Context[str]]
    response: NotRequired[str | None]
    output: NotRequired[Json]
    exit_code: NotRequired[Safe[int] | None]
    stderr: NotRequired[str | None]
    outputs: NotRequired[dict[str, str]]
    status_code: NotRequired[Count | None]
    log_file: NotRequired[Safe[str]]
    reused: NotRequired[Safe[bool]]
    cached: NotRequired[Safe[bool]]
    cache_miss: NotRequired[Context[str]]
    truncated: NotRequired[Safe[bool]]
    redacted: NotRequired[Safe[bool]]


class EventRecord(TypedDict):
    """The fields that every line of the turn log has, beside its `seq` and `event`."""

    at: Moment


class EndRecord(EventRecord, ResultRecord):
    """A result in the turn log, with what resume and `merge` need to rebuild it."""

    # The line's number, which `TurnLog` adds as it writes the line.
    seq: NotRequired[Count]
    event: Safe[EndEventName]
    ready_at: Moment | None
    concurrent_group: Safe[str] | None
    first_line: NotRequired[Context[str]]
    # The fields of the item that its label shows.
    item_fields: NotRequired[Context[list[str]]]
    # Only a group has the next four fields. `own_fault` is `Result.has_own_error`.
    own_fault: NotRequired[Safe[bool]]
    structured: NotRequired[Safe[bool]]
    tolerated_members: NotRequired[Safe[list[str]]]
    members: NotRequired[Safe[list[str]]]
    # For a loop over a diff: the ids of its start and its head.
    commits: NotRequired[Safe[list[str]]]
    # For a loop over the parts of a text.
    joints: NotRequired[JointsRecord]
    # The patch fields come with `changes`. This is the tree that the patch was made against.
    patch_base: NotRequired[Safe[str]]
    patch_sha256: NotRequired[Safe[str] | None]
    # The patch is of the bytes on disk, and not of the files as git converts them.
    patch_is_exact: NotRequired[Safe[bool]]
    patch_after: NotRequired[Safe[list[str]]]
    # Only a job has a request.
    request: NotRequired[Context[dict[str, Json] | None]]
    fingerprint: NotRequired[Safe[str]]
    similar_fingerprint: NotRequired[Safe[str]]
    # For an item of a sharded loop: what a re-run recognises the whole item by.
    item_fingerprint: NotRequired[Safe[str]]
    # The job has `reuse: true`.
    reuse: NotRequired[Safe[bool]]
    # Set if `response` is not exact. The job's log then has the bytes with this digest.
    response_sha256: NotRequired[Safe[str]]
    line_break: NotRequired[Safe[str]]
    cache_key: NotRequired[Safe[str]]
    exports: NotRequired[ExportRecord]
    kept_headers: NotRequired[str]
    # The cases of the job's `junit` report.
    tests: NotRequired[list[CaseRecord]]
    # The origin of a reused answer: the run and the line that first gave it, as `run_id:seq`.
    reused_from: NotRequired[Safe[str]]
    # The fields that lack a part of their true value, and so must not be used as data.
    altered: NotRequired[Safe[list[str]]]


# From a result to its record


def error_record(error: Failure) -> ErrorRecord:
    return {"code": error.code.value, "message": error.message}


def usage_record(usage: Usage | Spending) -> UsageRecord:
    return usage.figures


def to_record(result: Result, read: ReadText) -> ResultRecord:
    """The record is not redacted yet; `RecordEncoder.encode` does that."""
    record: ResultRecord = {
        "key": result.key,
        "step_id": result.step_id,
        "kind": result.kind,
        "status": result.status,
        "attempts": result.attempts,
        "launched_at": format_moment(result.launched_at),
        "completed_at": format_moment(result.completed_at),
        "error": error_record(result.error) if result.error else None,
        "usage": usage_record(result.usage) if result.usage else None,
    }
    if item := result.item:
        record["index"], record["item"] = item.position, item.value
        if item.key is not None:
            record["item_key"] = item.key
        if item.weights is not None:
            record["item_weights"] = list(item.weights)
    if result.work.name is not None:
        record["name"] = result.work.name
    if result.status is Status.FAILED:
        record["tolerated"] = result.tolerated
    elif result.stop:
        record["cancelled_by"], record["reason"] = result.stop.by, result.stop.reason.value
    elif result.skip_reason:
        record["reason"] = result.skip_reason
    if (duration := result.duration_ms) is not None:
        record["duration_ms"] = duration
    if result.last_attempt or result.is_job:
        _add_attempt(record, result.last_attempt or _NO_ATTEMPT, read)
    if result.rounds.count is not None:
        record["rounds"] = result.rounds.count
    if rejections := result.rounds.rejections:
        record["rejections"] = [{"round": index, **error_record(why)} for index, why in rejections]
    if result.group.winners is not None:
        record["winners"] = list(result.group.winners)
    if result.job.is_flaky:
        record["flaky"] = True
    if result.job.runner is not None:
        record["runner"] = result.job.runner
    if result.group.left_out is not None:
        record["left_out"] = _left_out_records(result.group.left_out)
    if result.group.by_axis is not None:
        record["by_axis"] = result.group.by_axis
    if result.group.is_partial:
        record["partial"] = True
    if changes := result.changes:
        record["changes"] = {"files": list(changes.files), "patch_file": changes.patch_file}
        if changes.reused_from:
            record["reused"] = True
    return record


def _left_out_records(entries: tuple[LeftOut, ...]) -> list[LeftOutRecord]:
    return [{"path": path, "reason": reason} for path, reason in entries]


_NO_ATTEMPT = AttemptOutput()


def _add_attempt(record: ResultRecord, attempt: AttemptOutput, read: ReadText) -> None:
    record["response"] = _text(record, attempt.response, read)
    record["output"] = reported_output(attempt)
    if record["kind"] is Kind.RUN:
        record["exit_code"] = attempt.process.exit_code
        record["stderr"] = _text(record, attempt.process.stderr, read)
        record["outputs"] = dict(attempt.process.outputs or {})
    elif record["kind"] is Kind.HTTP:
        record["status_code"] = attempt.http.status_code
    if notes := attempt.review:
        record["not_reviewed"] = _left_out_records(notes.not_reviewed)
        if notes.hidden is not None:
            record["hidden"] = notes.hidden
        if notes.summary is not None:
            record["summary"] = notes.summary
    if attempt.tests and attempt.tests.item_ms:
        record["item_ms"] = list(attempt.tests.item_ms)
    if attempt.log.file:
        record["log_file"] = attempt.log.file
    if attempt.reuse.origin:
        record["reused"] = True
    if attempt.cache.is_hit:
        record["cached"] = True
    if attempt.cache.miss:
        record["cache_miss"] = attempt.cache.miss


def _text(record: ResultRecord, text: Text | None, read: ReadText) -> str | None:
    if text is None or type(text) is str:
        return text
    if is_long(text):
        record["truncated"], record["log_file"] = True, log_name(record["key"])
    return read(text)


def to_end_record(event: StepEnded, read: ReadText) -> EndRecord:
    result, attempt = event.result, event.result.last_attempt
    head = {"at": format_moment(event.at), "event": f"step_{result.status}"}
    record = cast(EndRecord, {**head, **to_record(result, read)})
    record["ready_at"] = format_moment(result.ready_at)
    record["concurrent_group"] = event.concurrent_group
    if result.work.first_line and not result.item:
        record["first_line"] = result.work.first_line
    if result.item and result.item.naming_fields:
        record["item_fields"] = list(result.item.naming_fields)
    if altered := _altered_fields(event):
        record["altered"] = altered
    if result.item and result.item.fingerprint and not is_in_round(result.key):
        record["item_fingerprint"] = result.item.fingerprint
    if result.changes:
        _add_changes(record, result.changes)
    if not result.is_job:
        record["own_fault"], record["structured"] = result.has_own_error, result.group.structured
        # When a member ended, it was not yet sure whether its failure would be tolerated.
        record["tolerated_members"] = [member.key for member in result.members if member.tolerated]
        if result.group.commits:
            record["commits"] = list(result.group.commits)
        if joints := result.group.joints:
            record["joints"] = {"separators": list(joints.separators), "has_crlf": joints.has_crlf}
        # Any other group's members are those of its `steps_planned` line.
        if result.kind in (Kind.JOIN, Kind.APPLY) or result.rounds.count or is_in_round(result.key):
            record["members"] = [member.key for member in result.members]
        return record
    record["request"] = event.request and shown_request(event.request)
    if attempt is None:
        return record
    # The answer of a job's last round is stored with that round.
    is_own = result.rounds.count is None
    if (
        is_own
        and attempt.reuse.fingerprint
        and not (attempt.altered or is_long(attempt.process.stderr))
    ):
        record["fingerprint"] = attempt.reuse.fingerprint
        if attempt.reuse.similar_fingerprint:
            record["similar_fingerprint"] = attempt.reuse.similar_fingerprint
    if attempt.reuse.is_wanted:
        record["reuse"] = True
    if result.kind is Kind.RUN:
        record["line_break"] = attempt.process.line_break
    if attempt.cache.key:
        record["cache_key"] = attempt.cache.key
    if attempt.process.export:
        env, path, summary = attempt.process.export
        record["exports"] = {"env": dict(env), "path": list(path), "summary": summary}
    if attempt.tests:
        record["tests"] = msgspec.convert(
            msgspec.to_builtins(attempt.tests.cases), list[CaseRecord]
        )
    if attempt.http.logs_headers:
        lines = (attempt.http.headers or "").split("\n")
        record["kept_headers"] = "\n".join(
            line for line in lines if not line.lower().startswith("set-cookie")
        )
    if is_own and attempt.reuse.origin:
        record["reused_from"] = attempt.reuse.origin
    return record


def _altered_fields(event: StepEnded) -> list[str]:
    """Lists the fields that are already incomplete. `RecordEncoder` adds what it masks or clips."""
    attempt, item = event.result.last_attempt, event.result.item
    fields = list(attempt.altered) if attempt else []
    if attempt and is_long(attempt.process.stderr):
        fields.append("stderr")
    if item and item.is_altered:
        fields.append("item")
    if isinstance(event.request, NamedRequest):
        fields.append("request")
    return list(dict.fromkeys(fields))


def _add_changes(record: EndRecord, changes: Changes) -> None:
    record["patch_base"], record["patch_sha256"] = changes.base, changes.sha256
    if not changes.is_converted:
        record["patch_is_exact"] = True
    if changes.after:
        record["patch_after"] = list(changes.after)
    if changes.fingerprint:
        record["fingerprint"] = changes.fingerprint
    if changes.reused_from:
        record["reused_from"] = changes.reused_from
