"""`turn-log.jsonl`: one JSON object a line, written as things happen."""

import asyncio
import os
from collections.abc import Callable, Sequence
from pathlib import Path

from ci_parallel.core.events import (
    Event,
    ItemsCancelled,
    RoundRejected,
    RunFinished,
    RunStarted,
    StepEnded,
    StepRetrying,
    StepsPlanned,
    StepStarted,
)
from ci_parallel.store import log_records
from ci_parallel.store.directory import TURN_LOG
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.log_records import RECORD_TYPES, LogRecord, expand, is_end
from ci_parallel.store.record import EndRecord, to_end_record
from ci_parallel.system.files import atomic_write, write_all

# A function that receives every line as it is written, without its line break.
LineReader = Callable[[bytes], None]

_LARGEST_BATCH = 256 * 1024


def numbered(seq: int, record: bytes) -> bytes:
    return b'{"seq":%d,%b' % (seq, record[1:])


class TurnLog:
    """An event listener that appends a line for each event, in batches."""

    def __init__(
        self, directory: Path, encoder: RecordEncoder, readers: Sequence[LineReader] = ()
    ) -> None:
        self._path = directory / TURN_LOG
        self._descriptor = os.open(self._path, os.O_RDWR | os.O_CREAT | os.O_TRUNC, 0o666)
        self._encoder = encoder
        self._loop = asyncio.get_running_loop()
        self._seq = 0
        self._batch = bytearray()
        self._is_broken = False
        self._readers = readers
        # The origins of the reused answers that a later run will find in this log.
        self.logged_again: set[str] = set()

    def __call__(self, event: Event) -> None:
        if type(event) is ItemsCancelled and not event.items.is_stored_as_range:
            records = filter(None, map(self._record_of, event.events))
            for line in expand(list(map(self._encode, records)), event.items, self._encoder):
                self._append(line)
        elif record := self._record_of(event):
            self._append(self._encode(record))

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
        self._reopen()

    def rewrite(self, change: Callable[[bytes], bytes]) -> None:
        """Puts each line through `change`. Raises OSError."""
        self.flush()
        if self._is_broken:  # its torn last line cannot be parsed
            os.truncate(self._path, self._path.read_bytes().rfind(b"\n") + 1)
        with self._path.open("rb") as lines, atomic_write(self._path) as file:
            file.writelines(map(change, lines))
        self._reopen()

    def _reopen(self) -> None:
        removed, self._descriptor = self._descriptor, os.open(self._path, os.O_RDWR | os.O_APPEND)
        os.close(removed)

    def _record_of(self, event: Event) -> LogRecord | None:
        """Returns None for an event that is not logged."""
        match event:
            case StepEnded():
                return self._end_record(event)
            case StepStarted():
                return log_records.started_record(event, self._encoder.secrets.excerpt)
            case StepsPlanned():
                return log_records.planned_record(event, self._encoder.secrets.excerpt)
            case StepRetrying():
                return log_records.retrying_record(event)
            case RoundRejected():
                return log_records.rejected_record(event)
            case ItemsCancelled():
                return log_records.items_cancelled_record(event)
            case RunStarted():
                return log_records.run_started_record(event)
            case RunFinished():
                return log_records.finished_record(event)
        return None

    def _end_record(self, event: StepEnded) -> EndRecord:
        record = to_end_record(event, self._encoder.read)
        is_own_answer = event.result.is_job and not event.result.rounds.results
        if is_own_answer and (digest := self._encoder.keep_whole(event.result)):
            record["response_sha256"] = digest
        return record

    def _encode(self, record: LogRecord) -> bytes:
        line = self._encoder.encode(record, RECORD_TYPES[record["event"]])
        # Encoding removes the fingerprint of an answer that it masks.
        if is_end(record) and "reused_from" in record and "fingerprint" in record:
            self.logged_again.add(record["reused_from"])
        return line

    def _append(self, unnumbered: bytes) -> None:
        self._seq += 1
        line = numbered(self._seq, unnumbered)
        if not self._batch:
            # The flush comes before the tasks that this turn of the scheduler starts, so no job
            # runs before the end of the job that made room for it is on disk.
            self._loop.call_soon(self.flush)
        self._batch += line
        self._batch += b"\n"
        if len(self._batch) > _LARGEST_BATCH:
            self.flush()
        for reader in self._readers:
            reader(line)

    def flush(self) -> None:
        batch, self._batch = bytes(self._batch), bytearray()
        if batch and not self._is_broken:
            try:
                write_all(self._descriptor, batch)
            except OSError as error:
                # The write may have left half a line, which would spoil any line appended to it.
                self._is_broken = True
                self._encoder.logs.on_error(TURN_LOG, error)

    def close(self) -> None:
        self.flush()
        os.close(self._descriptor)
