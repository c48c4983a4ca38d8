"""`carried.jsonl`: the answers of earlier runs, which are kept until a run uses them."""

import base64
import hashlib
import json
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict, cast

from msgspec import Struct

from ci_parallel.core.bounds import MAX_TEXT_BYTES, MIB
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.keys import groups_around, item_keys_in, round_key
from ci_parallel.core.results import AttemptOutput, Kind, Timing
from ci_parallel.core.text import Text, chunks_of, whole
from ci_parallel.core.units import format_moment, parse_moment
from ci_parallel.core.values import dumps
from ci_parallel.features.resume.answers import Owner, StoredAnswer, StoredStep, item_digest
from ci_parallel.store.artifact_index import ARTIFACTS, Artifact, read_index
from ci_parallel.store.directory import CARRIED, TURN_LOG
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.field_types import Count, Safe
from ci_parallel.store.reading import (
    END_EVENTS,
    Record,
    RecordedEnd,
    assemble,
    read_lines,
    stored_patch,
    whole_response,
)
from ci_parallel.store.record import EndRecord, attempt_from, from_end_record
from ci_parallel.system.files import atomic_write, read_bounded, reason
from ci_parallel.system.scratch import FileText, Scratch

KEPT_UNUSED_SECONDS = 30 * 86_400
MOST_KEPT_BYTES = 1024 * MIB


# The answers that a run has stored, as the lines of `carried.jsonl` hold them.


class ExactRecord(EndRecord):
    """A record that needs no file beside it."""

    seq: NotRequired[Count]
    # A response that is long or not UTF-8. `Reusable` looks for secrets in the decoded bytes.
    response_base64: NotRequired[Safe[str]]
    patch_base64: NotRequired[Safe[str]]


class ArtifactRecord(TypedDict):
    path: str
    mode: Count
    content_base64: Safe[str]


class CarriedRecord(ExactRecord):
    """A line of `carried.jsonl`: a job's answer, or a whole worktree step."""

    # The commit, and the state of the checkout, unless the answer holds on any.
    checkout: NotRequired[Safe[list[str | None]]]
    # Of the item in each loop around the job, outermost first.
    item_digests: Safe[list[str]]
    # Of a worktree step: the steps within its last round, each before its group.
    inner: NotRequired[list[ExactRecord]]
    artifacts: NotRequired[list[ArtifactRecord]]


class FailedStep(NamedTuple):
    """A job or a worktree step that has failed, and left no answer."""

    key: str
    owner: Owner


def answers_in(directory: Path, completed: dict[str, int]) -> Iterator[CarriedRecord | FailedStep]:
    """Each reusable answer of a run, and each failure, oldest first.

    Adds the keys that the run completed to `completed`, in order.
    """
    if (directory / CARRIED).exists():
        for record in filter(_is_answer, read_lines(directory / CARRIED)):
            yield _with_origin(cast(CarriedRecord, record), {}, {})
    if not (directory / TURN_LOG).exists():
        return
    items = _items_of_groups(directory / TURN_LOG)
    artifacts = _artifacts_by_step(directory)
    start: Record = {}
    # By the key of the outermost step with rounds, until that ends: the ends within it.
    within: dict[str, dict[str, ExactRecord]] = {}
    for record in read_lines(directory / TURN_LOG):
        if record["event"] == "run_started":
            start = record
            if start.get("mock"):
                return
        elif record["event"] in END_EVENTS and isinstance(key := record.get("key"), str):
            if record["event"] == "step_completed":
                completed.setdefault(key, len(completed))
            outermost = key.partition("@")[0]
            if key != outermost:
                within.setdefault(outermost, {})[key] = cast(ExactRecord, dict(record))
            ends = within.pop(key, {}) if key == outermost else within[outermost]
            answer = cast(CarriedRecord, record)
            with suppress(LookupError, TypeError):  # a damaged line costs only itself
                if _is_answer(record) and _make_whole(answer, ends, directory):
                    if "changes" in answer and key in artifacts:
                        _add_artifacts(answer, artifacts[key], directory)
                    yield _with_origin(answer, start, items)
                elif record["event"] == "step_failed" and _has_run(record):
                    yield FailedStep(key, Owner.of(key, tuple(_item_digests(answer, items))))


def is_paid_for(record: CarriedRecord) -> bool:
    """Whether a model or an agent made the answer, or a part of it."""
    return any(step["kind"] == Kind.PROMPT for step in (record, *record.get("inner", ())))


def encoded_parts(record: CarriedRecord) -> Iterator[bytes]:
    """What it holds as base64, where the masking of a record cannot see a secret."""
    for step in (record, *record.get("inner", ())):
        yield base64.b64decode(step.get("response_base64", ""))
        yield base64.b64decode(step.get("patch_base64", ""))
    for artifact in record.get("artifacts", ()):
        yield base64.b64decode(artifact["content_base64"])


def _artifacts_by_step(directory: Path) -> dict[str, list[Artifact]]:
    """Those from worktrees, under the key of each step around them."""
    found: dict[str, list[Artifact]] = {}
    for artifact in read_index(directory).values():
        for key in (*groups_around(artifact.key), artifact.key) if artifact.key else ():
            found.setdefault(key, []).append(artifact)
    return found


def _add_artifacts(record: CarriedRecord, artifacts: Sequence[Artifact], directory: Path) -> None:
    """All of them or none, so that a reused step can say that it lacks them."""
    room, records = MAX_TEXT_BYTES, list[ArtifactRecord]()
    with suppress(OSError, ValueError):
        for artifact in artifacts:
            content = read_bounded(directory / ARTIFACTS / artifact.path, room)
            if artifact.masked or hashlib.sha256(content).hexdigest() != artifact.sha256:
                return
            room -= len(content)
            encoded = base64.b64encode(content).decode()
            records.append(
                {"path": artifact.path, "mode": artifact.mode, "content_base64": encoded}
            )
        record["artifacts"] = records


def _make_whole(record: CarriedRecord, ends: Mapping[str, ExactRecord], directory: Path) -> bool:
    """Adds what the record only points to. Says whether all of that is still as it was."""
    if "changes" not in record:
        return _add_exact_response(record, directory)
    last_round = ends.get(round_key(record["key"], record["rounds"] - 1))
    if last_round and "request" in last_round:  # the step is a job, whose log is its round's
        if not _add_exact_response(last_round, directory):
            return False
        if "response_base64" in last_round:
            record["response"], record["response_base64"] = "", last_round["response_base64"]
    elif not _add_exact_response(record, directory):
        return False
    record["inner"] = list({one["key"]: one for one in _ends_within(record, ends)}.values())
    for inner in record["inner"]:
        if inner.get("redacted") or not _add_exact_response(inner, directory):
            return False
        inner["request"] = None
    return all(_add_patch(one, directory) for one in (record, *record["inner"]))


def _ends_within(record: EndRecord, ends: Mapping[str, ExactRecord]) -> Iterator[ExactRecord]:
    for key in record.get("members", ()):
        yield from _ends_within(ends[key], ends)
        yield ends[key]


def _add_patch(record: ExactRecord, directory: Path) -> bool:
    if not record.get("patch_sha256"):
        return True
    patch = stored_patch(record, directory)
    if patch is None or patch.size > MAX_TEXT_BYTES:
        return False
    record["patch_base64"] = base64.b64encode(patch.slice(0, patch.size)).decode()
    return True


def _has_run(record: Record) -> bool:
    """A step that could not even start says nothing about an earlier pass."""
    return bool(record.get("rounds") or record.get("request"))


def _is_answer(record: Record) -> bool:
    if "changes" in record:
        return isinstance(record.get("fingerprint"), str)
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


def _with_origin(record: CarriedRecord, start: Record, items: dict[str, str]) -> CarriedRecord:
    record.setdefault("reused_from", f"{start.get('run_id', '')}:{record.get('seq')}")
    request = record.pop("request", None)
    if start and not (record["kind"] == Kind.PROMPT and request and "model" in request):
        record["checkout"] = [start.get("commit"), start.get("checkout")]
    if "item_digests" not in record:
        record["item_digests"] = _item_digests(record, items)
    return record


def _item_digests(record: EndRecord, items: Mapping[str, str]) -> list[str]:
    digests = [items.get(key, "") for key in item_keys_in(record["key"])]
    if digests and "item" in record:
        digests[-1] = item_digest(record["item"])
    return digests if all(digests) else []


def _add_exact_response(record: ExactRecord, directory: Path) -> bool:
    """Takes from the job's log what the record lacks. Says whether the answer is then whole."""
    if "response_base64" in record or "response_sha256" not in record:
        return True
    text = whole_response(record, directory)
    if text is None or text.size > MAX_TEXT_BYTES:
        return False
    encoded = base64.b64encode(text.slice(0, text.size)).decode()
    record["response"], record["response_base64"] = "", encoded
    return True


# `carried.jsonl`: the answers of earlier runs, which are kept until a run uses them.


class _Entry(Struct, frozen=True):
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
        # By key and owner: the origins of the answers that no model or agent was paid for.
        self._unpaid: dict[tuple[str, Owner], list[str]] = {}
        # The keys that have completed, each with its rank in time.
        self.completed: dict[str, int] = {}

    def read(self, *directories: Path, only_wanted: bool = False) -> list[StoredAnswer]:
        """Reads all of it now, because the directory may be the one that this run replaces.

        `only_wanted` leaves out the commands and requests that had no `reuse: true`.
        """
        origins = []
        for directory in directories:
            for record in answers_in(directory, self.completed):
                if isinstance(record, FailedStep):
                    # Else resuming a red run would bring back the pass of an older one.
                    for origin in self._unpaid.pop(record, ()):
                        self._entries.pop(origin, None)
                    continue
                # A damaged line costs only itself.
                with suppress(LookupError, TypeError, ValueError):
                    is_wanted = is_paid_for(record) or "reuse" in record or "changes" in record
                    if is_wanted or not only_wanted:
                        self._add(record)
                        origins.append(record["reused_from"])
        answers = [
            self._entries[one].answer for one in dict.fromkeys(origins) if one in self._entries
        ]
        for answer in answers:
            self.completed.setdefault(answer.key, len(self.completed))
        return answers

    def carry_into(self, directory: Path) -> None:
        """Put every answer on disk before the old turn log goes, so that a kill loses none."""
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
            int(record["attempts"]),
            parse_moment(record["launched_at"]),
            parse_moment(record["completed_at"]) or 0.0,
            bool(record.get("flaky")),
        )
        fingerprint, true_line = record["fingerprint"], dumps(record)
        masked_line = self._encoder.encode(record, CarriedRecord)
        if any(self._encoder.secrets.occur_in([part]) for part in encoded_parts(record)):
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
            load_step=partial(self._load_step, text) if "inner" in record else None,
            similar_fingerprint=record.get("similar_fingerprint"),
            files=record["changes"]["files"] if "changes" in record else (),
            is_converted="changes" in record and "patch_is_exact" not in record,
        )
        line: Text | None = (
            text if masked_line == true_line else self._scratch.keep(masked_line.decode())
        )
        self._entries.pop(self._origins.get((fingerprint, key, owner), ""), None)
        self._origins[fingerprint, key, owner] = origin
        if not is_paid_for(record):
            self._unpaid.setdefault((key, owner), []).append(origin)
        self._entries[origin] = _Entry(answer, last_used, line if "fingerprint" in record else None)

    def _load(self, line: Text, timing: Timing) -> AttemptOutput:
        record = json.loads(whole(line))
        attempt = attempt_from(record, self._response_of(record))
        attempt.original = timing
        return attempt

    def _load_step(self, line: Text, key: str) -> StoredStep:
        step: CarriedRecord = json.loads(whole(line))
        old_key, ends = step["key"], {}

        def moved(keys: Iterable[str]) -> list[str]:
            """The step's item may be at another position by now."""
            return [key + one.removeprefix(old_key) for one in keys]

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

    def _artifacts_of(self, step: CarriedRecord) -> Path | None:
        """Raises StepError."""
        if "artifacts" not in step:
            return None
        directory = Path(self._scratch.new_path())
        try:
            for artifact in step["artifacts"]:
                if (
                    (path := directory / artifact["path"])
                    .resolve()
                    .is_relative_to(directory.resolve())
                ):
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


def _write(directory: Path, entries: Iterable[_Entry]) -> None:
    lines = [entry.line for entry in entries if entry.line]
    if not lines:
        (directory / CARRIED).unlink(missing_ok=True)
        return
    with atomic_write(directory / CARRIED) as file:
        for line in lines:
            file.writelines([*chunks_of(line), b"\n"])
