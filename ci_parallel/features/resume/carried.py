"""Keeps the answers of earlier runs in `carried.jsonl` until a run uses them, and loads them."""

import base64
import hashlib
import time
from collections.abc import Callable, Container, Iterable, Iterator
from contextlib import suppress
from functools import partial
from pathlib import Path

import msgspec
from msgspec import Struct

from ci_parallel.core.attempts import AttemptOutput, Timing
from ci_parallel.core.bounds import MIB
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import Kind
from ci_parallel.core.structs import replace
from ci_parallel.core.text import Text, chunks_of, whole
from ci_parallel.core.units import format_moment, parse_moment
from ci_parallel.core.values import dumps
from ci_parallel.features.resume.answers import (
    Owner,
    StoredAnswer,
    StoredArtifacts,
    StoredItem,
    StoredStep,
)
from ci_parallel.features.resume.collecting import (
    CarriedRecord,
    ExactRecord,
    FailedStep,
    answers_in,
)
from ci_parallel.store.artifact_index import KeptFile
from ci_parallel.store.directory import CARRIED
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.reading import RecordedEnd, assemble
from ci_parallel.store.rebuilding import attempt_from, from_end_record
from ci_parallel.system.files import atomic_write, reason
from ci_parallel.system.scratch import FileText, Scratch

KEPT_UNUSED_SECONDS = 30 * 86_400
MOST_KEPT_BYTES = 1024 * MIB


class _CarriedAnswer(Struct, frozen=True):
    answer: StoredAnswer
    last_used: float
    # None if the answer holds a secret of this run, and so may not be written again.
    line: Text | None


class Reusable:
    """The answers of earlier runs, from when they are read until the unused ones are pruned."""

    def __init__(self, scratch: Scratch, encoder: RecordEncoder, *, is_rerun: bool = False) -> None:
        """Only a re-run reads, and so carries on, the whole items of sharded loops."""
        self._is_rerun = is_rerun
        self._scratch = scratch
        self._encoder = encoder
        # The answers by origin. A job that ran again has only its latest answer here.
        self._entries: dict[str, _CarriedAnswer] = {}
        self._origins: dict[tuple[str, str, Owner], str] = {}
        # The origins of the answers that no model or agent was paid for, by key and owner.
        self._unpaid: dict[tuple[str, Owner], list[str]] = {}
        # The keys that have completed, each with its rank in time.
        self.completed: dict[str, int] = {}

    def read(
        self, *directories: Path, only: Callable[[CarriedRecord], bool] = lambda record: True
    ) -> list[StoredAnswer]:
        """Reads every answer at once, because a directory may be the one that this run replaces."""
        origins = []
        for directory in directories:
            for record in answers_in(directory, self.completed, with_items=self._is_rerun):
                if isinstance(record, FailedStep):
                    # Otherwise resuming a red run would bring back the pass of an older one.
                    for origin in self._unpaid.pop(record, ()):
                        self._entries.pop(origin, None)
                    continue
                with suppress(IndexError, ValueError):  # a damaged value costs only its own answer
                    if only(record):
                        self._add(record)
                        origins.append(record["reused_from"])
        answers = [
            self._entries[origin].answer
            for origin in dict.fromkeys(origins)
            if origin in self._entries
        ]
        for answer in answers:
            self.completed.setdefault(answer.key, len(self.completed))
        return answers

    def carry_into(self, directory: Path) -> None:
        """Puts every answer on disk before the old turn log goes, so that a kill loses none."""
        _write(directory, self._entries.values())

    def prune(self, directory: Path, logged_again: Container[str]) -> None:
        """Drops the answers that the new turn log has, the expired ones, and then the oldest.

        `logged_again` has the origins of the answers that this run reused, and so logged itself.
        """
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

    def _add(self, record: CarriedRecord) -> None:
        key, origin = record["key"], record["reused_from"]
        owner = Owner.of(key, tuple(record["item_digests"]))
        last_used = parse_moment(record["at"]) or 0.0
        timing = Timing(
            record["attempts"],
            parse_moment(record["launched_at"]),
            parse_moment(record["completed_at"]) or 0.0,
            record.get("flaky", False),
        )
        fingerprint, true_line = record["fingerprint"], dumps(record)
        masked_line = _encode_masked(record, self._encoder)
        checkout = record.get("checkout")
        text = self._scratch.keep(true_line.decode())
        answer = StoredAnswer(
            fingerprint=fingerprint,
            key=key,
            owner=owner,
            origin=origin,
            checkout=(checkout[0], checkout[1]) if checkout else None,
            load=partial(self._load, text, timing),
            load_step=partial(self._load_step, text) if "inner" in record else None,
            similar_fingerprint=record.get("similar_fingerprint"),
            files=record["changes"]["files"] if "changes" in record else (),
            is_converted="changes" in record and "patch_is_exact" not in record,
            load_item=partial(self._load_item, text) if "item_steps" in record else None,
            artifacts=self._stored_artifacts(record, text),
        )
        line: Text | None = (
            text if masked_line == true_line else self._scratch.keep(masked_line.decode())
        )
        self._entries.pop(self._origins.get((fingerprint, key, owner), ""), None)
        self._origins[fingerprint, key, owner] = origin
        if not is_paid_for(record):
            self._unpaid.setdefault((key, owner), []).append(origin)
        self._entries[origin] = _CarriedAnswer(
            answer, last_used, line if "fingerprint" in record else None
        )

    def _load(self, line: Text, timing: Timing) -> AttemptOutput:
        record = msgspec.json.decode(whole(line), type=CarriedRecord)
        attempt = attempt_from(record, self._response_of(record))
        attempt.reuse = replace(attempt.reuse, timing=timing)
        return attempt

    def _load_step(self, line: Text, key: str) -> StoredStep:
        step = msgspec.json.decode(whole(line), type=CarriedRecord)
        old_key, ends = step["key"], {}

        def moved(keys: Iterable[str]) -> list[str]:
            """Puts keys under the step's new key, since its item may be at another position."""
            return [key + inner.removeprefix(old_key) for inner in keys]

        for record in (*step["inner"], step):
            (record["key"],) = moved([record["key"]])
            if record["concurrent_group"]:
                (record["concurrent_group"],) = moved([record["concurrent_group"]])
            if "winners" in record:
                record["winners"] = moved(record["winners"])
            if record is not step:
                record.pop("fingerprint", None)
                record["reused_from"] = step["reused_from"]
            record.pop("log_file", None)
            record["at"], record["request"] = format_moment(time.time()), None
            ends[record["key"]] = RecordedEnd(
                from_end_record(record, self._response_of(record), self._patch_of(record)),
                moved(record.get("members", ())),
                frozenset(moved(record.get("tolerated_members", ()))),
            )
        return StoredStep(assemble(ends), self._artifacts_of(step))

    def _load_item(self, line: Text) -> StoredItem:
        item = msgspec.json.decode(whole(line), type=CarriedRecord)
        ends, logs = {}, {}
        for record in item["item_steps"]:
            # The answers of the single jobs are carried on by themselves.
            record.pop("fingerprint", None)
            record["reused_from"], record["at"] = item["reused_from"], format_moment(time.time())
            if "log_base64" in record:
                logs[record["key"]] = base64.b64decode(record["log_base64"])
            event = from_end_record(record, self._response_of(record))
            ends[record["key"]] = RecordedEnd(event, record.get("members", ()), frozenset())
        return StoredItem(assemble(ends), logs)

    def _stored_artifacts(self, record: CarriedRecord, line: Text) -> StoredArtifacts:
        digests = {file["path"]: file["sha256"] for file in record.get("artifact_digests", ())}
        steps = frozenset(record.get("artifact_steps", ()))
        return StoredArtifacts(steps, digests, partial(self._load_files, line) if digests else list)

    def _load_files(self, line: Text) -> list[KeptFile]:
        record = msgspec.json.decode(whole(line), type=CarriedRecord)
        files = {
            file["path"]: KeptFile(file["path"], file["sha256"], 0, None)
            for file in record["artifact_digests"]
        }
        for artifact in record.get("artifacts", ()):
            path, content = artifact["path"], base64.b64decode(artifact["content_base64"])
            if path in files and hashlib.sha256(content).hexdigest() == files[path].sha256:
                with suppress(OSError):  # the job then runs again
                    source = Path(self._scratch.write(content))
                    files[path] = files[path]._replace(mode=artifact["mode"] & 0o777, source=source)
        return list(files.values())

    def _artifacts_of(self, step: CarriedRecord) -> Path | None:
        """Writes the step's artifacts into a new directory. Raises StepError."""
        if "artifacts" not in step:
            return None
        directory = Path(self._scratch.new_path())
        try:
            for artifact in step["artifacts"]:
                path = directory / artifact["path"]
                if path.resolve().is_relative_to(directory.resolve()):
                    path.parent.mkdir(parents=True, exist_ok=True)
                    path.write_bytes(base64.b64decode(artifact["content_base64"]))
                    path.chmod(artifact["mode"] & 0o777 | 0o600)
        except OSError as error:
            raise StepError(Code.OUTPUT_ERROR, f"cannot write {path}: {reason(error)}") from None
        return directory

    def _response_of(self, record: ExactRecord) -> Text | None:
        if "response_base64" in record:
            return self._scratch.text_of(base64.b64decode(record["response_base64"]))
        return record.get("response")

    def _patch_of(self, record: ExactRecord) -> FileText | None:
        patch = base64.b64decode(record.get("patch_base64", ""))
        return FileText(self._scratch.write(patch), len(patch)) if patch else None


def masked_answer_line(line: bytes, encoder: RecordEncoder) -> bytes:
    """Masks a line of this run's `carried.jsonl`, and drops it if its answer holds a secret."""
    if not encoder.may_change(line) and b'_base64":' not in line:
        return line
    record = msgspec.json.decode(line, type=CarriedRecord)
    masked = _encode_masked(record, encoder)
    return masked + b"\n" if "fingerprint" in record else b""


def _encode_masked(record: CarriedRecord, encoder: RecordEncoder) -> bytes:
    """Masks the record in place. It loses its fingerprint if the answer holds a secret."""
    line = encoder.encode(record, CarriedRecord)
    if any(encoder.secrets.occur_in([part]) for part in _base64_parts(record)):
        record.pop("fingerprint", None)
    return line


def is_paid_for(record: CarriedRecord) -> bool:
    """Whether a model or an agent made the answer, or a part of it."""
    steps = () if "item_steps" in record else (record, *record.get("inner", ()))
    return any(step["kind"] == Kind.PROMPT for step in steps)


def is_wanted(record: CarriedRecord) -> bool:
    """Whether it is anything but a command or a request without `reuse: true`."""
    return is_paid_for(record) or "reuse" in record or "changes" in record


def _base64_parts(record: CarriedRecord) -> Iterator[bytes]:
    """Decodes what the record holds as base64, where masking cannot see a secret."""
    for step in (record, *record.get("inner", ()), *record.get("item_steps", ())):
        yield base64.b64decode(step.get("response_base64", ""))
        yield base64.b64decode(step.get("log_base64", ""))
        yield base64.b64decode(step.get("patch_base64", ""))
    for artifact in record.get("artifacts", ()):
        yield base64.b64decode(artifact["content_base64"])


def _write(directory: Path, entries: Iterable[_CarriedAnswer]) -> None:
    lines = [entry.line for entry in entries if entry.line]
    if not lines:
        (directory / CARRIED).unlink(missing_ok=True)
        return
    with atomic_write(directory / CARRIED) as file:
        for line in lines:
            file.writelines([*chunks_of(line), b"\n"])
