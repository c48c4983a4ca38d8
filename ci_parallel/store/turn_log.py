"""`turn-log.jsonl`: one JSON object a line, written as things happen."""

import asyncio
import os
from collections.abc import Callable
from pathlib import Path

from ci_parallel import __version__
from ci_parallel.core.events import (
    Event,
    ItemsCancelled,
    RunFinished,
    RunStarted,
    StepEnded,
    StepRetrying,
    StepsPlanned,
    StepStarted,
)
from ci_parallel.core.results import GROUP_KINDS, Kind
from ci_parallel.core.times import format_moment
from ci_parallel.store.directory import FORMAT_VERSION, TURN_LOG
from ci_parallel.store.record import Record, RecordEncoder, error_record, is_long
from ci_parallel.store.unstarted import expand, range_fields
from ci_parallel.system.files import atomic_write, write_all

_LARGEST_BATCH = 256 * 1024


class TurnLog:
    def __init__(self, directory: Path, encoder: RecordEncoder) -> None:
        self._path = directory / TURN_LOG
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666)
        self._encoder = encoder
        self._loop = asyncio.get_running_loop()
        self._seq = 0
        self._batch = bytearray()
        self._is_broken = False
        # Each is given every line, without its line break.
        self.readers: list[Callable[[bytes], None]] = []
        # The origins of the reused answers that a later run will find in this log.
        self.logged_again: set[str] = set()

    def __call__(self, event: Event) -> None:
        if type(event) is ItemsCancelled and not event.items.is_stored_as_range:
            lines = [self._encode(one) for one in event.events]
            for line in expand(lines, event.items, self._encoder):
                self._append(line)
        elif type(event) in _DESCRIBERS:
            self._append(self._encode(event))

    @property
    def is_removed(self) -> bool:
        try:
            return not os.path.samestat(os.stat(self._path), os.fstat(self._descriptor))
        except OSError:
            return True

    def restore(self) -> None:
        """Writes the file again, from the removed one that is still open. Raises OSError."""
        with atomic_write(self._path) as file:
            while chunk := os.pread(self._descriptor, _LARGEST_BATCH, file.tell()):
                file.write(chunk)
        removed, self._descriptor = self._descriptor, os.open(self._path, os.O_RDWR | os.O_APPEND)
        os.close(removed)

    def _encode(self, event: Event) -> bytes:
        record: Record = {"at": format_moment(event[0])}  # type: ignore[arg-type]
        _DESCRIBERS[type(event)](self._encoder, record, event)
        line = self._encoder.encode(record)
        if "reused_from" in record and "fingerprint" in record:
            self.logged_again.add(record["reused_from"])
        return line

    def _append(self, unnumbered: bytes) -> None:
        self._seq += 1
        line = b'{"seq":%d,%b' % (self._seq, unnumbered[1:])
        if not self._batch:
            # Ahead of the tasks that this turn of the scheduler starts: no job runs before the
            # end of the one that made room for it is on disk.
            self._loop.call_soon(self.flush)
        self._batch += line
        self._batch += b"\n"
        if len(self._batch) > _LARGEST_BATCH:
            self.flush()
        for reader in self.readers:
            reader(line)

    def flush(self) -> None:
        batch, self._batch = bytes(self._batch), bytearray()
        if batch and not self._is_broken:
            try:
                write_all(self._descriptor, batch)
            except OSError as error:
                # A line may be torn. That is readable only while it stays the last.
                self._is_broken = True
                self._encoder.logs.on_error(TURN_LOG, error)

    def close(self) -> None:
        self.flush()
        os.close(self._descriptor)


def _run_started(encoder: RecordEncoder, record: Record, event: RunStarted) -> None:
    record.update(event="run_started", version=FORMAT_VERSION, run_id=event.run_id, name=event.name)
    record.update(settings=event.settings, tool_version=__version__, **event.identity)


def _planned(encoder: RecordEncoder, record: Record, event: StepsPlanned) -> None:
    record.update(
        event="steps_planned", parent=event.group or None, keys=event.keys, jobs=event.jobs
    )
    if event.all_items:
        record["total_items"], record["items_digest"] = event.all_items


def _started(encoder: RecordEncoder, record: Record, event: StepStarted) -> None:
    record["event"] = "step_started"
    record["key"] = event.key
    record["step_id"] = event.step_id
    record["kind"] = event.kind
    if event.item and event.kind in GROUP_KINDS:
        # Resume needs it to tell whose answers are within, even if the group never ends.
        record["index"], record["item"] = event.item


def _retrying(encoder: RecordEncoder, record: Record, event: StepRetrying) -> None:
    record.update(event="step_retrying", key=event.key, step_id=event.step_id, kind=event.kind)
    record.update(
        attempt=event.attempt, error=error_record(event.error), delay=round(event.delay, 3)
    )


def _ended(encoder: RecordEncoder, record: Record, event: StepEnded) -> None:
    result, attempt = event.result, event.result.last_attempt
    record["event"] = "step_" + result.status
    record.update(encoder.fields(result))
    record["ready_at"] = format_moment(result.ready_at)
    record["concurrent_group"] = event.concurrent_group
    if not result.is_job:
        record["own_fault"], record["structured"] = result.has_own_error, result.structured
        # A member's own event could not know this yet.
        record["tolerated_members"] = [member.key for member in result.members if member.tolerated]
        if result.kind is Kind.JOIN:
            record["members"] = [member.key for member in result.members]
        return
    record["request"] = event.request
    if attempt is None:
        return
    if attempt.fingerprint and not is_long(attempt.stderr):
        record["fingerprint"] = attempt.fingerprint
    if type(attempt.response) is not str and (digest := encoder.keep_whole(result)):
        record["response_sha256"] = digest
    if result.kind is Kind.RUN:
        record["line_break"] = attempt.line_break
    if attempt.export:
        record["exports"] = attempt.export._asdict()
    if attempt.logs_headers:
        lines = (attempt.headers or "").split("\n")
        record["kept_headers"] = "\n".join(
            line for line in lines if not line.lower().startswith("set-cookie")
        )
    if attempt.reused_from:
        record["reused_from"] = attempt.reused_from


def _items_cancelled(encoder: RecordEncoder, record: Record, event: ItemsCancelled) -> None:
    record.update(event="items_cancelled", **range_fields(event.items, encoder))


def _finished(encoder: RecordEncoder, record: Record, event: RunFinished) -> None:
    outcome = event.outcome
    record.update(
        event="run_finished", status=outcome.status.value, error=error_record(outcome.error)
    )
    record.update(counts=outcome.counts, usage=outcome.usage._asdict())


_DESCRIBERS: dict[type, Callable[..., None]] = {
    RunStarted: _run_started,
    StepsPlanned: _planned,
    StepStarted: _started,
    StepRetrying: _retrying,
    StepEnded: _ended,
    ItemsCancelled: _items_cancelled,
    RunFinished: _finished,
}
