"""Writes `results.json` a piece at a time, so that the file is never all in memory."""

from collections.abc import Iterator
from itertools import chain
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from ci_parallel.core.bounds import MAX_INLINE_BYTES
from ci_parallel.core.errors import Code
from ci_parallel.core.labels import label_of
from ci_parallel.core.merging import (
    is_altered,
    is_fan_out,
    is_merged,
    labelled_responses,
    output_of,
    response_of,
    value_of,
)
from ci_parallel.core.results import LIST_KINDS, Kind, Outcome, Result, UnstartedItems, as_tolerated
from ci_parallel.core.structs import replace
from ci_parallel.core.text import is_long, to_utf8
from ci_parallel.core.values import Json, dumps
from ci_parallel.store.directory import RESULTS
from ci_parallel.store.encoder import KEPT_AT_EACH_END, RecordEncoder, elided
from ci_parallel.store.field_types import Context, Safe
from ci_parallel.store.log_records import (
    FORMAT_VERSION,
    RangeRecord,
    Verdict,
    Version,
    expand,
    range_record,
    verdict_of,
)
from ci_parallel.store.record import ErrorRecord, ResultRecord, error_record, to_record
from ci_parallel.system.files import atomic_write
from ci_parallel.system.logs import log_name

_MASKED_VALUE = {"error": "it holds a secret", "error_type": Code.MASKED.value}


class FailureRecord(ErrorRecord):
    key: Safe[str]
    label: NotRequired[Context[str]]
    tolerated: Safe[bool]


class HeadRecord(Verdict):
    """All of `results.json` but its outputs and steps."""

    version: Version
    run_id: Safe[str]
    failures: list[FailureRecord]
    flaky: NotRequired[Safe[list[str]]]


class GroupRecord(ResultRecord):
    unstarted: NotRequired[RangeRecord]


class _Response(TypedDict):
    response: str | None
    truncated: NotRequired[bool]
    log_file: NotRequired[str]


def write_results(directory: Path, run_id: str, outcome: Outcome, encoder: RecordEncoder) -> None:
    """Raises OSError, and then leaves no file."""
    head: HeadRecord = {
        "version": FORMAT_VERSION,
        "run_id": run_id,
        **verdict_of(outcome),
        "failures": [
            {
                "key": result.key,
                "label": label_of(result, encoder.secrets.excerpt),
                **error_record(error),
                "tolerated": tolerated,
            }
            for result, error, tolerated in outcome.failures
        ],
        "flaky": list(outcome.flaky),
    }
    with atomic_write(directory / RESULTS) as file:
        file.write(encoder.encode(head, HeadRecord)[:-1])
        file.write(b',\n"outputs":' + encoder.encode_data(outcome.outputs))
        file.write(b',\n"steps":')
        file.writelines(_pieces_of_members(outcome.steps, encoder, by_id=True))
        file.write(b"}\n")


def _pieces_of_members(
    members: tuple[Result, ...],
    encoder: RecordEncoder,
    *,
    by_id: bool,
    unstarted: UnstartedItems | None = None,
) -> Iterator[bytes]:
    yield b"{" if by_id else b"["
    separator = b"\n"
    for member in members:
        label = separator + dumps(member.step_id) + b":" if by_id else separator
        if member.is_job:
            yield label + encoder.encode(to_record(member, encoder.read), ResultRecord)
        else:
            yield label
            yield from _pieces_of_group(member, encoder)
        separator = b",\n"
    if unstarted:
        template = b"".join(_pieces_of_members((unstarted.template,), encoder, by_id=False))[2:-1]
        yield separator + b",\n".join(expand([template], unstarted, encoder))
    yield b"}" if by_id else b"]"


def _pieces_of_group(result: Result, encoder: RecordEncoder) -> Iterator[bytes]:
    record = cast(GroupRecord, to_record(result, encoder.read))
    record.pop("output", None)
    if result.group.unstarted and result.group.unstarted.is_stored_as_range:
        record["unstarted"] = range_record(result.group.unstarted)
    result = _as_stored(result)
    yield encoder.encode({**record, **_response(result, encoder)}, GroupRecord)[:-1] + b',"output":'
    yield from pieces_of_output(result, encoder)
    is_loop = result.kind in LIST_KINDS
    # The failures within a tolerated group are tolerated too.
    members = tuple(map(as_tolerated, result.members)) if result.tolerated else result.members
    yield b',"results":' if is_loop else b',"steps":'
    yield from _pieces_of_members(
        members, encoder, by_id=not is_loop, unstarted=result.group.unstarted
    )
    yield b"}"


def _as_stored(result: Result) -> Result:
    """Items that are stored as a range have no entry in their loop's output or response."""
    if result.kind is Kind.STEPS and result.members:
        last = result.last_step
        members = (_as_stored(step) if step is last else step for step in result.members)
        return replace(result, members=tuple(members))
    is_range = result.group.unstarted and result.group.unstarted.is_stored_as_range
    return replace(result, group=replace(result.group, unstarted=None)) if is_range else result


def pieces_of_output(
    result: Result, encoder: RecordEncoder, *, is_data: bool = False
) -> Iterator[bytes]:
    result = _last_step_of(result)
    if is_fan_out(result):
        by_id = result.kind not in LIST_KINDS
        yield from pieces_of_values(
            result.members, encoder, by_id=by_id, unstarted=result.group.unstarted, is_data=is_data
        )
    else:
        yield encoder.encode_data(output_of(result, encoder.read))


def pieces_of_values(
    members: tuple[Result, ...],
    encoder: RecordEncoder,
    *,
    by_id: bool,
    unstarted: UnstartedItems | None = None,
    is_data: bool = False,
) -> Iterator[bytes]:
    """Yields the JSON of the members' values, as an object `by_id` and otherwise as an array.

    With `is_data`, a value that would be masked is replaced by an error, like a failed step's.
    """
    yield b"{" if by_id else b"["
    separator = b""
    for member in members:
        label = separator + dumps(member.step_id) + b":" if by_id else separator
        if member.members and not member.error and is_fan_out(_last_step_of(member)):
            yield label
            yield from pieces_of_output(member, encoder, is_data=is_data)
        else:
            value = value_of(member, encoder.read)
            is_masked = is_data and not member.error and _is_masked(member, value, encoder)
            yield label + encoder.encode_data(_MASKED_VALUE if is_masked else value)
        separator = b","
    if unstarted:
        value = encoder.encode_data(value_of(unstarted.template))
        yield separator + b",".join([value] * len(unstarted.positions))
    yield b"}" if by_id else b"]"


def _is_masked(result: Result, value: Json, encoder: RecordEncoder) -> bool:
    attempt = _last_step_of(result).last_attempt
    was_masked = attempt and attempt.altered and is_altered(value)
    return bool(was_masked) or encoder.holds_secret(value)


def _last_step_of(result: Result) -> Result:
    """Finds the result that a list of steps takes its output and response from."""
    while result.kind is Kind.STEPS and not result.last_attempt and is_merged(result):
        result = result.last_step
    return result


def _response(result: Result, encoder: RecordEncoder) -> _Response:
    result = _last_step_of(result)
    if is_fan_out(result) and not (result.group.structured or result.group.joints):
        return _clipped(result.key, labelled_responses(result, encoder.read), encoder)
    text = response_of(result, encoder.read)
    if text is None:
        return {"response": None}
    if result.is_job and is_long(text):
        return {
            "response": encoder.read(text),
            "truncated": True,
            "log_file": log_name(result.key),
        }
    return _clipped(result.key, iter([encoder.read(text)]), encoder)


def _clipped(key: str, pieces: Iterator[str], encoder: RecordEncoder) -> _Response:
    """Joins the pieces. A response that is too long goes to a log, and only its ends are kept."""
    chunks = map(to_utf8, pieces)
    start = bytearray()
    for chunk in chunks:
        start += chunk
        if len(start) > MAX_INLINE_BYTES:
            break
    else:
        return {"response": start.decode()}
    name = encoder.logs.write(key, chain([bytes(start)], _batched(chunks)), encoder.secrets)
    with (encoder.logs.directory / name).open("rb") as log:
        head = log.read(KEPT_AT_EACH_END)
        left_out = log.seek(max(len(head), log.seek(0, 2) - KEPT_AT_EACH_END)) - len(head)
        text = elided(head.decode(errors="ignore"), left_out, log.read().decode(errors="ignore"))
    return {"response": text, "truncated": True, "log_file": name}


def _batched(chunks: Iterator[bytes]) -> Iterator[bytes]:
    batch = bytearray()
    for chunk in chunks:
        batch += chunk
        if len(batch) > KEPT_AT_EACH_END:
            yield bytes(batch)
            batch.clear()
    yield bytes(batch)
