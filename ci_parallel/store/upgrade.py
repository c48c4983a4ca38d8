"""All that is known of how older releases wrote the turn log, `results.json` and `carried.jsonl`.

Readers see a record only after `upgrade` has given it the fields that this release writes. Each
release has written format version 1, so an older record is recognised by a field that it lacks.
The digest by which older shards are compared is in `features/shards/identity.py`.
"""

from contextlib import suppress
from pathlib import Path

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.core.errors import Code
from ci_parallel.core.merging import is_altered
from ci_parallel.core.results import Kind
from ci_parallel.core.text import chunks_of
from ci_parallel.core.units import parse_moment
from ci_parallel.core.values import Json
from ci_parallel.store.log_records import END_EVENTS, RunStartedRecord, command_of
from ci_parallel.store.rebuilding import whole_response
from ci_parallel.store.record import DATA_FIELDS, ErrorRecord
from ci_parallel.system.logs import log_name

_ERRORS_OF_A_WHOLE_SHARD = (Code.CANCELLED, Code.TIMEOUT, Code.OUTPUT_ERROR)


def upgrade(record: dict[str, Json], directory: Path) -> None:
    """Adds what an older release left out of a line, or of `results.json`, in `directory`.

    The record is not validated yet, so a malformed one raises LookupError, TypeError,
    AttributeError or ValueError.
    """
    if record.get("event") in END_EVENTS:
        _add_altered_fields(record)
        _add_line_break(record, directory)
        _add_first_line(record)
    _add_duration(record)
    # A carried worktree step holds other records, and so does a group in `results.json`.
    if "event" in record:
        nested = record.get("inner", [])
    else:
        nested = [*record.get("steps", {}).values(), *record.get("results", ())]
    for inner in nested:
        upgrade(inner, directory)


def fails_the_merge(start: RunStartedRecord, error: ErrorRecord) -> bool:
    """Whether the error with which a shard ended must fail `merge`.

    The first release, which wrote no `data_digest`, also failed a shard for a job whose failure a
    later join would tolerate.
    """
    return "data_digest" in start or error["code"] in _ERRORS_OF_A_WHOLE_SHARD


def _add_altered_fields(record: dict[str, Json]) -> None:
    """Version 1 said only that a record was masked or cut somewhere, and not in which field."""
    if "altered" in record or not (record.get("redacted") or record.get("truncated")):
        return
    altered = [name for name in DATA_FIELDS if is_altered(record.get(name))]
    if "response_sha256" in record and not record.get("redacted"):
        # The response was only cut, and the job's log has all of it.
        altered = [name for name in altered if name != "response"]
    if altered:
        record["altered"] = altered


def _add_line_break(record: dict[str, Json], directory: Path) -> None:
    """The first release kept the line break at the end of a command's stdout only in its log."""
    if record["kind"] != Kind.RUN or "line_break" in record or not record.get("response"):
        return
    exact = whole_response(directory, record["key"], record.get("response_sha256"))
    response = b"".join(chunks_of(exact or record["response"]))
    with suppress(OSError), (directory / log_name(record["key"])).open("rb") as log:
        _, match, rest = log.read(MAX_TEXT_BYTES).rpartition(response)
        endings = (end for end in ("\r\n", "\n") if match and rest.startswith(end.encode()))
        record["line_break"] = next(endings, "")


def _add_first_line(record: dict[str, Json]) -> None:
    """The first release, which wrote no `duration_ms`, also wrote no label for an unnamed job."""
    is_unlabelled = not record.keys() & {"duration_ms", "first_line", "item"}
    has_default_id = record["step_id"].startswith("step_")
    if is_unlabelled and has_default_id and (command := command_of(record.get("request") or {})):
        record["first_line"] = command


def _add_duration(record: dict[str, Json]) -> None:
    """The first release wrote only when a step was launched and when it ended."""
    if "duration_ms" not in record and (start := parse_moment(record.get("launched_at"))):
        end = parse_moment(record["completed_at"]) or start
        record["duration_ms"] = max(0, round((end - start) * 1000))
