"""`carried.jsonl`: the answers of earlier runs, which are kept until a run uses them."""

import base64
import json
import time
from collections.abc import Container, Iterable, Iterator
from contextlib import suppress
from functools import partial
from itertools import chain
from pathlib import Path
from typing import NamedTuple, NotRequired, cast

from ci_parallel.core.answers import Owner, StoredAnswer, item_digest
from ci_parallel.core.bounds import MAX_TEXT_BYTES, MIB
from ci_parallel.core.keys import item_keys_in
from ci_parallel.core.results import AttemptOutput, Kind, Timing
from ci_parallel.core.text import Text, chunks_of, to_bytes, whole
from ci_parallel.core.times import parse_moment
from ci_parallel.store.directory import CARRIED, TURN_LOG
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.field_types import Count, Safe
from ci_parallel.store.reading import Record, line_break_in_log, read_lines, whole_response
from ci_parallel.store.record import EndRecord, attempt_from
from ci_parallel.system.files import atomic_write
from ci_parallel.system.jsonio import dumps
from ci_parallel.system.scratch import Scratch

KEPT_UNUSED_SECONDS = 30 * 86_400
MOST_KEPT_BYTES = 1024 * MIB


class CarriedRecord(EndRecord):
    """A line of `carried.jsonl`. It is whole in itself, and has no request."""

    seq: NotRequired[Count]
    # The commit, and the state of the checkout, unless the answer holds on any.
    checkout: NotRequired[Safe[list[str | None]]]
    # Of the item in each loop around the job, outermost first.
    item_digests: Safe[list[str]]
    # A response that is long or not UTF-8. `Reusable` looks for secrets in the decoded bytes.
    response_base64: NotRequired[Safe[str]]


class _Entry(NamedTuple):
    answer: StoredAnswer
    last_used: float
    # None if the answer holds a secret of this run, and so may not be written again.
    line: Text | None


class Reusable:
    """The answers of earlier runs, from when they are read until the unused ones are pruned."""

    def __init__(self, scratch: Scratch, encoder: RecordEncoder) -> None:
        self._scratch = scratch
        self._encoder = encoder
        # By origin. A job that ran again has only its latest answer here.
        self._entries: dict[str, _Entry] = {}
        self._origins: dict[tuple[str, str, Owner], str] = {}

    def read(self, *directories: Path) -> list[StoredAnswer]:
        """Reads all of it now, because the directory may be the one that this run replaces."""
        origins = []
        for record in chain.from_iterable(map(_records_in, directories)):
            with suppress(LookupError, TypeError, ValueError):  # a damaged line costs only itself
                origins.append(self._add(record))
        return [self._entries[one].answer for one in dict.fromkeys(origins) if one in self._entries]

    def carry_into(self, directory: Path) -> None:
        """Put every answer on disk before the old turn log goes, so that a kill loses none."""
        _write(directory, self._entries.values())

    def prune(self, directory: Path, logged_again: Container[str]) -> None:
        """Drop the answers that the new turn log has, the expired ones, and then the oldest."""
        oldest, room, kept = time.time() - KEPT_UNUSED_SECONDS, MOST_KEPT_BYTES, []
        for entry in sorted(self._entries.values(), key=lambda entry: -entry.last_used):
            line = entry.line
            if line and entry.answer.origin not in logged_again and entry.last_used >= oldest:
                room -= len(line) if isinstance(line, str) else line.size
                if room < 0:
                    break
                kept.append(entry)
        if len(kept) < len(self._entries) or not (directory / CARRIED).exists():
            _write(directory, kept[::-1])

    def _add(self, record: CarriedRecord) -> str:
        key, origin = record["key"], record["reused_from"]
        owner = Owner.of(key, tuple(record["item_digests"]))
        last_used = parse_moment(record["at"]) or 0.0
        timing = Timing(
            int(record["attempts"]),
            parse_moment(record["launched_at"]),
            parse_moment(record["completed_at"]) or 0.0,
        )
        fingerprint, true_line = record["fingerprint"], dumps(record)
        masked_line = self._encoder.encode(record, CarriedRecord)
        if any(self._encoder.secrets.find(base64.b64decode(record.get("response_base64", "")))):
            record.pop("fingerprint", None)
        checkout = record.get("checkout")
        text = self._scratch.keep(true_line.decode())
        answer = StoredAnswer(
            fingerprint=fingerprint,
            key=key,
            owner=owner,
            origin=origin,
            checkout=(checkout[0], checkout[1]) if checkout else None,
            load=partial(self._load, text, timing),
        )
        line: Text | None = (
            text if masked_line == true_line else self._scratch.keep(masked_line.decode())
        )
        self._entries.pop(self._origins.get((fingerprint, key, owner), ""), None)
        self._origins[fingerprint, key, owner] = origin
        self._entries[origin] = _Entry(answer, last_used, line if "fingerprint" in record else None)
        return origin

    def _load(self, line: Text, timing: Timing) -> AttemptOutput:
        record = json.loads(whole(line))
        response = record["response"]
        if "response_base64" in record:
            response = self._scratch.text_of(base64.b64decode(record["response_base64"]))
        attempt = attempt_from(record, response)
        attempt.original = timing
        return attempt


def _write(directory: Path, entries: Iterable[_Entry]) -> None:
    lines = [entry.line for entry in entries if entry.line]
    if not lines:
        (directory / CARRIED).unlink(missing_ok=True)
        return
    with atomic_write(directory / CARRIED) as file:
        for line in lines:
            file.writelines([*chunks_of(line), b"\n"])


def _records_in(directory: Path) -> Iterator[CarriedRecord]:
    """Each reusable answer of a run."""
    if (directory / CARRIED).exists():
        for record in filter(_is_answer, read_lines(directory / CARRIED)):
            yield _completed(cast(CarriedRecord, record), {}, {})
    if not (directory / TURN_LOG).exists():
        return
    items = _items_of_groups(directory / TURN_LOG)
    start: Record = {}
    for record in read_lines(directory / TURN_LOG):
        if record["event"] == "run_started":
            start = record
        elif _is_answer(record):
            answer = cast(CarriedRecord, record)
            if _add_exact_response(answer, directory):
                yield _completed(answer, start, items)


def _is_answer(record: Record) -> bool:
    names = ("fingerprint", "key", "kind", "response")
    lacks_headers = record.get("kind") == Kind.HTTP and "kept_headers" not in record
    return all(isinstance(record.get(name), str) for name in names) and not lacks_headers


def _items_of_groups(turn_log: Path) -> dict[str, str]:
    """The digest of the item of each group in a loop. A job's own record has only its own item."""
    return {
        record["key"]: item_digest(record["item"])
        for record in read_lines(turn_log, without=b'"request":')
        if "item" in record and isinstance(record.get("key"), str)
    }


def _completed(record: CarriedRecord, start: Record, items: dict[str, str]) -> CarriedRecord:
    record.setdefault("reused_from", f"{start.get('run_id', '')}:{record.get('seq')}")
    request = record.pop("request", None)
    if start and not (record["kind"] == Kind.PROMPT and request and "model" in request):
        record["checkout"] = [start.get("commit"), start.get("checkout")]
    if "item_digests" not in record:
        digests = [items.get(key, "") for key in item_keys_in(record["key"])]
        if digests and "item" in record:
            digests[-1] = item_digest(record["item"])
        record["item_digests"] = digests if all(digests) else []
    return record


def _add_exact_response(record: CarriedRecord, directory: Path) -> bool:
    """Takes from the job's log what the record lacks. Says whether the answer is then whole."""
    if "response_sha256" in record:
        text = whole_response(record, directory)
        if text is None or text.size > MAX_TEXT_BYTES:
            return False
        response = text.slice(0, text.size)
        record["response"], record["response_base64"] = "", base64.b64encode(response).decode()
    else:
        response = to_bytes(record["response"] or "")
    if record["kind"] == Kind.RUN and "line_break" not in record:
        record["line_break"] = line_break_in_log(record, response, directory)
    return True
