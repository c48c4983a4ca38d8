"""Rebuilds a result from its record. Fields that do not agree raise KeyError or ValueError."""

import hashlib
from contextlib import suppress
from pathlib import Path

import msgspec

from ci_parallel.core.attempts import (
    AttemptOutput,
    CacheUse,
    Case,
    Conversation,
    Export,
    HttpOutput,
    JunitReport,
    LeftOut,
    LogPart,
    ProcessOutput,
    Reuse,
    ReviewNotes,
    Usage,
)
from ci_parallel.core.errors import Code, Failure
from ci_parallel.core.events import StepEnded
from ci_parallel.core.keys import indexes_in
from ci_parallel.core.merging import is_note_on_output
from ci_parallel.core.results import (
    GROUP_KINDS,
    Changes,
    GroupDetails,
    Item,
    JobDetails,
    Joints,
    Kind,
    Result,
    RoundResults,
    Status,
    Stop,
    StopReason,
    Work,
)
from ci_parallel.core.structs import replace
from ci_parallel.core.text import StoredText, Text
from ci_parallel.core.units import parse_moment
from ci_parallel.core.values import Json
from ci_parallel.store.record import DATA_FIELDS, EndRecord, LeftOutRecord, ResultRecord
from ci_parallel.system.files import sha256_of
from ci_parallel.system.logs import PATCHES, log_name
from ci_parallel.system.scratch import FileText


def from_end_record(
    record: EndRecord, response: Text | None, patch: FileText | None = None
) -> StepEnded:
    """The result has no members yet. `response` is the record's own, or its exact bytes."""
    error, status = record["error"], Status(record["status"])
    has_attempted = record["attempts"] and record["kind"] not in GROUP_KINDS
    attempt = attempt_from(record, response) if has_attempted or response is not None else None
    if attempt:
        attempt.log = LogPart(log_name(record["key"]) if "log_file" in record else None)
        attempt.conversation = _conversation_from(record)
    is_cancelled = status is Status.CANCELLED
    result = Result(
        key=record["key"],
        step_id=record["step_id"],
        kind=Kind(record["kind"]),
        status=status,
        completed_at=parse_moment(record["completed_at"]) or 0.0,
        launched_at=parse_moment(record["launched_at"]),
        ready_at=parse_moment(record["ready_at"]),
        attempts=record["attempts"],
        work=Work(record.get("name"), first_line=record.get("first_line")),
        item=_item_from(record),
        last_attempt=attempt,
        usage=_usage_from(record),
        error=Failure(Code(error["code"]), error["message"]) if error else None,
        has_own_error=record.get("own_fault", False),
        tolerated=record.get("tolerated", False),
        stop=Stop(StopReason(record["reason"]), record["cancelled_by"]) if is_cancelled else None,
        skip_reason=record.get("reason") if status is Status.SKIPPED else None,
        job=JobDetails(record.get("runner"), record.get("flaky", False)),
        group=GroupDetails(
            structured=record.get("structured", False),
            winners=tuple(record["winners"]) if "winners" in record else None,
            left_out=_left_out_from(record.get("left_out")),
            commits=msgspec.convert(record.get("commits"), tuple[str, str] | None),
            joints=msgspec.convert(record.get("joints"), Joints | None),
            by_axis=record.get("by_axis"),
            is_partial=record.get("partial", False),
        ),
        rounds=RoundResults(
            record.get("rounds"),
            rejections=tuple(
                (entry["round"], Failure(Code(entry["code"]), entry["message"]))
                for entry in record.get("rejections", ())
            ),
        ),
        changes=_changes_from(record, patch),
    )
    return StepEnded(
        at=parse_moment(record["at"]) or 0.0,
        result=result,
        concurrent_group=record["concurrent_group"],
        request=record.get("request"),
        in_loop=bool(indexes_in(result.key)),
    )


def attempt_from(record: EndRecord, response: Text | None) -> AttemptOutput:
    """Rebuilds the part of a result that a reused job takes over."""
    exports = record.get("exports")
    output: tuple[Json] | StoredText = (record.get("output"),)
    is_whole_json = not _has_own_output(record) and record.get("output") is not None
    if is_whole_json and response is not None and not isinstance(response, str):
        output = response  # the record may have only the ends of the strings in it
    return AttemptOutput(
        response=response,
        given_output=output,
        duration_ms=record.get("duration_ms"),
        usage=_usage_from(record),
        process=ProcessOutput(
            exit_code=record.get("exit_code"),
            stderr=record.get("stderr"),
            line_break=record.get("line_break", ""),
            outputs=record.get("outputs"),
            export=Export(exports["env"], tuple(exports["path"]), exports["summary"])
            if exports
            else None,
        ),
        http=HttpOutput(
            record.get("status_code"), record.get("kept_headers"), "kept_headers" in record
        ),
        review=_review_from(record),
        tests=report_from(record),
        reuse=Reuse(record.get("fingerprint"), origin=record.get("reused_from")),
        cache=CacheUse(
            record.get("cache_key"), record.get("cached", False), record.get("cache_miss")
        ),
        altered=_altered_in(record, response),
    )


def report_from(record: EndRecord) -> JunitReport | None:
    if "tests" not in record:
        return None
    cases = msgspec.convert(record["tests"], tuple[Case, ...])
    return JunitReport(cases, tuple(record.get("item_ms", ())))


def _item_from(record: EndRecord) -> Item | None:
    if "index" not in record:
        return None
    is_altered, weights = "item" in record.get("altered", ()), record.get("item_weights")
    return Item(
        record["index"],
        record["item"],
        record.get("item_key"),
        is_altered,
        weights=weights,
        naming_fields=tuple(record.get("item_fields", ())),
    )


def _has_own_output(record: EndRecord) -> bool:
    """A model's output may be taken from within its reply, so only the record has it."""
    return record["kind"] == Kind.PROMPT and not is_note_on_output(record.get("output"))


def _altered_in(record: EndRecord, response: Text | None) -> tuple[str, ...]:
    """Lists the data fields of the rebuilt attempt that lack a part of their true value."""
    altered = [name for name in record.get("altered", ()) if name in DATA_FIELDS]
    # A record may have only a part of the response, and the job's log may have supplied the rest.
    is_whole = response is not record.get("response")
    if is_whole or "response_sha256" in record:
        replaced = ["response"] if _has_own_output(record) else ["response", "output"]
        altered = [name for name in altered if name not in replaced]
        altered += [] if is_whole else replaced
    return tuple(altered)


def _changes_from(record: EndRecord, patch: FileText | None) -> Changes | None:
    if "changes" not in record:
        return None
    return Changes(
        files=tuple(record["changes"]["files"]),
        base=record["patch_base"],
        patch=patch,
        sha256=record["patch_sha256"],
        patch_file=record["changes"]["patch_file"],
        path=patch.path if patch else None,
        after=tuple(record.get("patch_after", ())),
        is_converted="patch_is_exact" not in record,
        fingerprint=record.get("fingerprint"),
        reused_from=record.get("reused_from"),
    )


def _left_out_from(records: list[LeftOutRecord] | None) -> tuple[LeftOut, ...] | None:
    if records is None:
        return None
    return tuple(LeftOut(record["path"], record["reason"]) for record in records)


def _review_from(record: ResultRecord) -> ReviewNotes | None:
    entries = _left_out_from(record.get("not_reviewed"))
    return (
        None
        if entries is None
        else ReviewNotes(entries, record.get("hidden"), record.get("summary"))
    )


def _usage_from(record: ResultRecord) -> Usage | None:
    usage = record.get("usage")
    if not usage:
        return None
    return Usage(usage["input_tokens"], usage["output_tokens"], usage["cost_usd"])


def _conversation_from(record: EndRecord) -> Conversation | None:
    """Rebuilds a prompt's conversation, except for an item, which no later step can continue."""
    request, response = record.get("request"), record.get("response")
    is_answer = record["kind"] == Kind.PROMPT and record["status"] == Status.COMPLETED
    if is_answer and "index" not in record and request and response is not None:
        conversation = Conversation.after(request, response)
        altered = record.get("altered", ())
        return replace(conversation, is_altered="request" in altered or "response" in altered)
    return None


def whole_response(directory: Path, key: str, sha256: str | None) -> FileText | None:
    """Finds the exact bytes of a response that its record holds only in part.

    They are the job's log, less any final line break, if that has the record's `response_sha256`.
    """
    if sha256 is None:
        return None
    path = directory / log_name(key)
    with suppress(OSError), path.open("rb") as file:
        size = path.stat().st_size
        file.seek(max(0, size - 2))
        ending = file.read()
        for length in {size - len(end) for end in (b"", b"\n", b"\r\n") if ending.endswith(end)}:
            digest = hashlib.sha256()
            file.seek(0)
            while chunk := file.read(min(1 << 20, length - file.tell())):
                digest.update(chunk)
            if digest.hexdigest() == sha256:
                return FileText(str(path), length)
    return None


def stored_patch(record: EndRecord, directory: Path) -> FileText | None:
    """Finds a step's patch, if its file still has the digest that the record gives."""
    if "changes" in record and (name := record["changes"]["patch_file"]):
        path = directory.resolve() / PATCHES / Path(name).name
        with suppress(OSError):
            if (digest := sha256_of(path)) and digest == record.get("patch_sha256"):
                return FileText(str(path), path.stat().st_size)
    return None
