"""Reads back what a run left, even one that was killed in the middle of a line."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import count, takewhile
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.core.errors import UsageError
from ci_parallel.core.events import StepEnded
from ci_parallel.core.keys import item_keys_in, round_key
from ci_parallel.core.results import Result
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json
from ci_parallel.store.directory import FORMAT_VERSION, TURN_LOG
from ci_parallel.store.record import EndRecord
from ci_parallel.system.files import reason, sha256_of
from ci_parallel.system.logs import PATCHES, log_name
from ci_parallel.system.scratch import FileText

# A line names its event within this many bytes.
_HEAD_BYTES = 100
# A line as it was parsed. Its `event` tells which of the record types it should be.
Record = dict[str, Json]

END_EVENTS = frozenset({"step_completed", "step_failed", "step_cancelled", "step_skipped"})


def read_lines(path: Path, without: bytes | None = None) -> Iterator[Record]:
    """Skips damaged lines, and without parsing those that hold `without`. Raises UsageError."""
    try:
        with path.open("rb") as lines:
            for line in lines:
                if without and without in line:
                    continue
                try:
                    record = json.loads(line)
                except (ValueError, RecursionError):
                    continue
                if isinstance(record, dict) and "event" in record:
                    _check_version(record, path)
                    yield record
    except OSError as error:
        raise UsageError(f"cannot read {path}: {reason(error)}") from None


def read_turn_log(directory: Path) -> Iterator[Record]:
    return read_lines(_turn_log_in(directory))


def count_steps(directory: Path) -> tuple[int, int]:
    """How many started, and how many failed. Much faster than reading the records.

    Raises UsageError if there is no turn log.
    """
    started = failed = 0
    with suppress(OSError), _turn_log_in(directory).open("rb") as lines:
        for line in lines:
            started += b'"event":"step_started"' in line[:_HEAD_BYTES]
            failed += b'"event":"step_failed"' in line[:_HEAD_BYTES]
    return started, failed


def _turn_log_in(directory: Path) -> Path:
    path = directory if directory.is_file() else directory / TURN_LOG
    if not path.exists():
        raise UsageError(
            f"there is no {TURN_LOG} in {directory}; name the output directory of a run"
        )
    return path


def _check_version(record: Record, path: Path) -> None:
    if record["event"] == "run_started" and record.get("version") != FORMAT_VERSION:
        raise UsageError(
            f"{path} is in format {record.get('version')}, and this ci-parallel reads "
            f"format {FORMAT_VERSION}; upgrade it"
        )


def whole_response(record: EndRecord, directory: Path) -> FileText | None:
    """The true bytes of a response that its record holds only in part, if its log is just that."""
    path = directory / log_name(record["key"])
    with suppress(OSError), path.open("rb") as file:
        size = path.stat().st_size
        file.seek(max(0, size - 2))
        ending = file.read()
        for length in {size, size - ending.endswith(b"\n"), size - 2 * (ending == b"\r\n")}:
            digest = hashlib.sha256()
            file.seek(0)
            while chunk := file.read(min(1 << 20, length - file.tell())):
                digest.update(chunk)
            if digest.hexdigest() == record["response_sha256"]:
                return FileText(str(path), length)
    return None


def line_break_in_log(record: EndRecord, response: bytes, directory: Path) -> str:
    """What a command's stdout ended with. The first release kept that only in the log."""
    with suppress(OSError), (directory / log_name(record["key"])).open("rb") as log:
        data = log.read(MAX_TEXT_BYTES)
        if response and (at := data.rfind(response)) >= 0:
            rest = data[at + len(response) :]
            return next((end for end in ("\r\n", "\n") if rest.startswith(end.encode())), "")
    return ""


def stored_patch(record: EndRecord, directory: Path) -> FileText | None:
    """A step's patch, if its file still is what the record says."""
    if "changes" in record and (name := record["changes"]["patch_file"]):
        path = directory.resolve() / PATCHES / Path(name).name
        with suppress(OSError):
            if (digest := sha256_of(path)) and digest == record["patch_sha256"]:
                return FileText(str(path), path.stat().st_size)
    return None


# Puts results back together from the flat records of a turn log.


class RecordedEnd(Struct, frozen=True):
    # Its result has no members yet.
    event: StepEnded
    # None if they are those of its `steps_planned` line.
    member_keys: Sequence[str] | None
    tolerated_keys: frozenset[str]


def assemble(
    ends: Mapping[str, RecordedEnd], planned: Callable[[str], Sequence[str]] = lambda key: ()
) -> dict[str, StepEnded]:
    """Members end before their group, so the order of `ends` builds each tree from its leaves."""
    results: dict[str, Result] = {}
    for key, end in ends.items():
        keys = planned(key) if end.member_keys is None else end.member_keys
        members = (results[one] for one in keys if one in results and not end.event.result.is_job)
        round_keys = takewhile(results.__contains__, (round_key(key, index) for index in count()))
        result = replace(
            end.event.result,
            members=tuple(replace(one, tolerated=one.key in end.tolerated_keys) for one in members),
            round_results=tuple(results[one] for one in round_keys),
        )
        items = (ends[one].event.result.item for one in item_keys_in(key) if one in ends)
        result = replace(result, items=tuple(filter(None, items)))
        if result.rounds and result.round_results and result.last_attempt:
            # Only the round has the log that holds a long response.
            result = replace(result, last_attempt=result.round_results[-1].last_attempt)
        results[key] = result
    return {key: replace(ends[key].event, result=result) for key, result in results.items()}
