"""The output directories of shards: what each holds, and whether they belong together."""

from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

from msgspec import Struct, field

from ci_parallel.core.errors import UsageError
from ci_parallel.core.events import Notice
from ci_parallel.core.results import (
    Kind,
)
from ci_parallel.core.text import chunks_of
from ci_parallel.core.values import listing
from ci_parallel.store.directory import TURN_LOG
from ci_parallel.store.log_records import FinishedRecord, PlannedRecord, RunStartedRecord
from ci_parallel.store.reading import (
    END_EVENTS,
    Record,
    line_break_in_log,
    read_turn_log,
    stored_patch,
    whole_response,
)
from ci_parallel.store.record import EndRecord, from_end_record
from ci_parallel.store.trees import RecordedEnd
from ci_parallel.system.scratch import Scratch


class RecordedShard(Struct):
    directory: Path
    start: RunStartedRecord
    # By the key of the group.
    planned: dict[str, PlannedRecord] = field(default_factory=dict)
    # By key, in the order in which they ended.
    ends: dict[str, RecordedEnd] = field(default_factory=dict)
    # None if the shard was killed.
    finish: FinishedRecord | None = None
    is_superseded: bool = False

    def keys_planned_in(self, group: str) -> Sequence[str]:
        return self.planned[group]["keys"] if group in self.planned else ()

    def about(self, group: str, key: str) -> str | None:
        """What a planned member's label adds to its key."""
        texts = self.planned[group].get("about") if group in self.planned else None
        return texts[self.planned[group]["keys"].index(key)] if texts else None

    @property
    def number(self) -> int:
        return int(self.start["shard"]["number"])

    def __str__(self) -> str:
        return f"shard {self.number} ({self.directory})"


def read_shard_directories(
    directories: Sequence[Path], identity: Record, output: Path, scratch: Scratch
) -> tuple[list[RecordedShard], list[Notice]]:
    """One of each shard, in order. `identity` is that of the run that merges. Raises UsageError."""
    found = [shard for directory in directories for shard in _shards_in(directory, output, scratch)]
    notices: list[Notice] = []
    shards = _one_of_each(found, notices)
    for shard in shards:
        _check_origin(shard, shards[0], identity)
    first = shards[0].start
    others = [shard for shard in shards if shard.start.get("checkout") != first.get("checkout")]
    if others and first.get("commit"):
        # Only a warning, since a set-up step may well stamp a tracked file with the machine.
        message = f"{shards[0]} and {others[0]} ran with different uncommitted changes"
        notices.append(Notice(message, is_warning=True))
    return shards, notices


def _shards_in(directory: Path, output: Path, scratch: Scratch) -> Iterator[RecordedShard]:
    """A shard's own directory, or one that holds several, as download-artifact makes."""
    count = 0
    for path in _directories_in(directory):
        if shard := _read(path, scratch):
            if path.resolve() == output.resolve():
                raise UsageError(f"merging would replace {shard}; choose another --output-dir")
            count += 1
            yield shard
            if path == directory:
                return
    if not count:
        raise UsageError(
            f"{directory} holds no shard's output: there is no {TURN_LOG} of a run with --shard"
        )


def _directories_in(directory: Path) -> Iterator[Path]:
    """Those that hold a run, starting with the directory itself."""
    if (directory / TURN_LOG).is_file():
        yield directory
    yield from sorted({log.parent for log in directory.rglob(TURN_LOG)} - {directory})


def _read(directory: Path, scratch: Scratch) -> RecordedShard | None:
    """None if the run was no shard."""
    records = read_turn_log(directory)
    start = next((record for record in records if record["event"] == "run_started"), {})
    if "shard" not in start:
        return None
    shard = RecordedShard(directory, cast(RunStartedRecord, start))
    for record in records:
        if record["event"] == "steps_planned":
            planned = shard.planned.setdefault(record["parent"], cast(PlannedRecord, record))
            if planned is not cast(PlannedRecord, record):  # a loop over stdin has several
                planned["keys"] += record["keys"]
        elif record["event"] in END_EVENTS:
            shard.ends[record["key"]] = _end_from(cast(EndRecord, record), directory, scratch)
        elif record["event"] == "run_finished":
            shard.finish = cast(FinishedRecord, record)
        elif record["event"] == "run_superseded":
            shard.is_superseded = True
    return shard


def _end_from(record: EndRecord, directory: Path, scratch: Scratch) -> RecordedEnd:
    exact = whole_response(record, directory) if "response_sha256" in record else None
    response = exact or record.get("response")
    if record["kind"] == Kind.RUN and "line_break" not in record and response:
        record["line_break"] = line_break_in_log(record, b"".join(chunks_of(response)), directory)
    event = from_end_record(record, response, stored_patch(record, directory))
    if event.result.last_attempt:
        scratch.keep_attempt(event.result.last_attempt)
    return RecordedEnd(
        event=event,
        member_keys=record.get("members"),
        tolerated_keys=frozenset(record.get("tolerated_members", ())),
    )


def _one_of_each(found: list[RecordedShard], notices: list[Notice]) -> list[RecordedShard]:
    total = found[0].start["shard"]["total"]
    latest: dict[int, RecordedShard] = {}
    for shard in sorted(found, key=lambda shard: shard.start["shard"]["attempt"]):
        if shard.start["shard"]["total"] != total:
            raise UsageError(
                f"{shard} is one of {shard.start['shard']['total']}, "
                f"but {found[0]} is one of {total}"
            )
        if earlier := latest.get(shard.number):
            if earlier.start["shard"]["attempt"] == shard.start["shard"]["attempt"]:
                raise UsageError(
                    f"shard {shard.number} is there twice: "
                    f"in {earlier.directory} and in {shard.directory}"
                )
            notices.append(Notice(f"{shard} replaces the earlier attempt in {earlier.directory}"))
        latest[shard.number] = shard
    if missing := [f"{number}/{total}" for number in range(1, total + 1) if number not in latest]:
        raise UsageError(f"shard {listing(missing, most=50)} is missing; merge needs all {total}")
    return [latest[number] for number in sorted(latest)]


def _check_origin(shard: RecordedShard, first: RecordedShard, identity: Record) -> None:
    if shard.is_superseded:
        raise UsageError(
            f"{shard} is left from an earlier run: the latest one there never started; "
            "run that shard again"
        )
    if shard.start.get("mock", False) != identity.get("mock", False):
        what = "was a mock run, and this is not" if "mock" in shard.start else "was a real run"
        raise UsageError(f"{shard} {what}; give --mock to all the shards and `merge`, or to none")
    digests = shard.start.keys() & {"data_digest"} | {"plan_digest"}
    if any(shard.start.get(name) != identity[name] for name in digests):
        raise UsageError(
            f"{shard} ran another plan; give merge the same plan, inputs and --set as the shards"
        )
    commit, here = shard.start["commit"], identity["commit"]
    if commit != first.start["commit"]:
        raise UsageError(
            f"{shard} ran on the commit {commit}, but {first} is on {first.start['commit']}"
        )
    if commit and here and commit != here:
        raise UsageError(f"{shard} ran on the commit {commit}, but this checkout is on {here}")
