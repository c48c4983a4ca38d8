"""Reads what a run stored into validated records, and rebuilds results from them.

A run may be killed in the middle of a line, so a line that is not a JSON object is skipped. A line
that is one, but does not fit its record type, is malformed, and the caller decides what that costs.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path
from typing import TypeVar

import msgspec
from msgspec import Struct

from ci_parallel.core.errors import UsageError
from ci_parallel.core.events import StepEnded
from ci_parallel.core.keys import item_keys_in, round_key
from ci_parallel.core.results import Result
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json
from ci_parallel.store.log_records import FORMAT_VERSION, RECORD_TYPES, LogRecord
from ci_parallel.store.record import EventRecord
from ci_parallel.store.upgrade import upgrade
from ci_parallel.system.files import reason

T = TypeVar("T")

# A line names its event within this many bytes.
_HEAD_BYTES = 100


class MalformedRecordError(ValueError):
    """What was read is not a record that any release writes."""


def read_turn_log(
    path: Path, *, only: Callable[[bytes], bool] | None = None, skip_malformed: bool = False
) -> Iterator[LogRecord]:
    """Reads the file a line at a time. Lines that `only` rejects are not even parsed.

    Raises MalformedRecordError, and UsageError if the file is unreadable or in a newer format.
    """
    for fields in _parsed_lines(path, only):
        try:
            if record_type := RECORD_TYPES.get(str(fields["event"])):
                yield _validated(fields, record_type, path.parent)
            else:  # a later release may add events
                _validated(fields, EventRecord, path.parent)
        except MalformedRecordError:
            if not skip_malformed:
                raise


def read_records(path: Path, record_type: type[T]) -> Iterator[T]:
    """Reads a file whose lines all have one type, and skips the malformed. Raises UsageError."""
    for fields in _parsed_lines(path):
        with suppress(MalformedRecordError):
            yield _validated(fields, record_type, path.parent)


def read_results(path: Path, record_type: type[T]) -> T:
    """Reads the fields of `results.json` that the type has. Raises OSError and ValueError."""
    return _validated(_parsed(path.read_bytes()), record_type, path.parent)


def is_line_of(event: str, line: bytes) -> bool:
    """Whether the line records that event. This is much faster than parsing it."""
    return b'"event":"%b"' % event.encode() in line[:_HEAD_BYTES]


def count_steps(path: Path) -> tuple[int, int]:
    """Counts the steps in a turn log that started, and those that failed."""
    started = failed = 0
    with suppress(OSError), path.open("rb") as lines:
        for line in lines:
            started += is_line_of("step_started", line)
            failed += is_line_of("step_failed", line)
    return started, failed


def _parsed_lines(
    path: Path, only: Callable[[bytes], bool] | None = None
) -> Iterator[dict[str, Json]]:
    try:
        with path.open("rb") as lines:
            for fields in map(_parsed, filter(only, lines)):
                if "event" in fields:
                    _check_version(fields, path)
                    yield fields
    except OSError as error:
        raise UsageError(f"cannot read {path}: {reason(error)}") from None


def _parsed(data: bytes) -> dict[str, Json]:
    """Returns no fields for what is not a JSON object."""
    try:
        return msgspec.json.decode(data, type=dict)
    except (msgspec.DecodeError, UnicodeError, RecursionError):
        return {}


def _check_version(fields: Mapping[str, Json], path: Path) -> None:
    if fields["event"] == "run_started" and fields.get("version") != FORMAT_VERSION:
        raise UsageError(
            f"{path} is in format {fields.get('version')}, and this ci-parallel reads "
            f"format {FORMAT_VERSION}; upgrade it"
        )


def _validated(fields: dict[str, Json], record_type: type[T], directory: Path) -> T:
    try:
        upgrade(fields, directory)
        return msgspec.convert(fields, record_type)
    except (msgspec.ValidationError, LookupError, TypeError, AttributeError, ValueError) as error:
        raise MalformedRecordError from error


class RecordedEnd(Struct, frozen=True):
    """A step's end as one record has it: the event's result has no members yet."""

    event: StepEnded
    # None if the members are those of the step's `steps_planned` line.
    member_keys: Sequence[str] | None
    tolerated_keys: frozenset[str]


def assemble(
    ends: Mapping[str, RecordedEnd], planned: Callable[[str], Sequence[str]] = lambda key: ()
) -> dict[str, StepEnded]:
    """Gives each result its members, rounds and items. `planned` lists a group's member keys.

    Members end before their group, so the order of `ends` builds each tree from its leaves.
    """
    results: dict[str, Result] = {}
    for key, end in ends.items():
        member_keys = planned(key) if end.member_keys is None else end.member_keys
        members = (
            replace(results[member_key], tolerated=member_key in end.tolerated_keys)
            for member_key in member_keys
            if member_key in results and not end.event.result.is_job
        )
        round_keys = takewhile(results.__contains__, (round_key(key, index) for index in count()))
        items = (ends[outer].event.result.item for outer in item_keys_in(key) if outer in ends)
        result = replace(
            end.event.result,
            members=tuple(members),
            rounds=replace(
                end.event.result.rounds, results=tuple(map(results.__getitem__, round_keys))
            ),
            work=replace(end.event.result.work, items=tuple(filter(None, items))),
        )
        if result.rounds.count and result.rounds.results and result.last_attempt:
            # Only the round has the log that holds a long response.
            result = replace(result, last_attempt=result.rounds.results[-1].last_attempt)
        results[key] = result
    return {key: replace(ends[key].event, result=result) for key, result in results.items()}
