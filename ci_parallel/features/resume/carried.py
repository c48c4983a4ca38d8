"""Collects the answers of earlier runs, and keeps them in `carried.jsonl` until a run uses them.

An answer is read from a run's turn log or from its own `carried.jsonl`. A carried line is
self-contained, because the next run removes the logs, patches and artifacts that it came with.
"""

import base64
import hashlib
import time
from collections.abc import Container, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import msgspec
from msgspec import Struct

from ci_parallel.core.attempts import AttemptOutput, Timing
from ci_parallel.core.bounds import MAX_TEXT_BYTES, MIB
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.keys import groups_around, item_keys_in, round_key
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
    item_digest,
)
from ci_parallel.features.resume.stored_artifacts import ClaimedFiles
from ci_parallel.store.artifact_index import ARTIFACTS, Artifact, KeptFile, read_index
from ci_parallel.store.directory import CARRIED, TURN_LOG
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.field_types import Count, Safe
from ci_parallel.store.log_records import RunStartedRecord, is_end
from ci_parallel.store.reading import RecordedEnd, assemble, read_records, read_turn_log
from ci_parallel.store.record import (
    EndRecord,
    attempt_from,
    from_end_record,
    stored_patch,
    whole_response,
)
from ci_parallel.system.files import atomic_write, read_bounded, reason
from ci_parallel.system.logs import log_name
from ci_parallel.system.scratch import FileText, Scratch

KEPT_UNUSED_SECONDS = 30 * 86_400
MOST_KEPT_BYTES = 1024 * MIB


class ExactRecord(EndRecord):
    """A record that needs no file beside it."""

    # A response that is long or not UTF-8. `Reusable` looks for secrets in the decoded bytes.
    response_base64: NotRequired[Safe[str]]
    patch_base64: NotRequired[Safe[str]]
    # The log of a job within an item.
    log_base64: NotRequired[Safe[str]]


class ArtifactRecord(TypedDict):
    path: str
    mode: Count
    content_base64: Safe[str]


class DigestRecord(TypedDict):
    path: str
    sha256: Safe[str]


class CarriedRecord(ExactRecord):
    """A line of `carried.jsonl`: a job's answer, a whole worktree step, or a whole item."""

    # The commit, and the state of the checkout, unless the answer holds on any.
    checkout: NotRequired[Safe[list[str | None]]]
    # The digest of the item in each loop around the job, outermost first.
    item_digests: NotRequired[Safe[list[str]]]
    # The steps within a worktree step's last round, each before its group.
    inner: NotRequired[list[ExactRecord]]
    # An item of a sharded loop: the steps within it, and then the item itself.
    item_steps: NotRequired[list[ExactRecord]]
    artifacts: NotRequired[list[ArtifactRecord]]
    # For a command or an item: see `StoredArtifacts`. `artifacts` may lack some of these files.
    artifact_steps: NotRequired[Safe[list[str]]]
    artifact_digests: NotRequired[list[DigestRecord]]


class FailedStep(NamedTuple):
    """A job or a worktree step that has failed, and left no answer."""

    key: str
    owner: Owner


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

    def read(self, *directories: Path, only_wanted: bool = False) -> list[StoredAnswer]:
        """Reads every answer at once, because a directory may be the one that this run replaces.

        `only_wanted` leaves out the commands and requests that had no `reuse: true`.
        """
        origins = []
        for directory in directories:
            for record in _answers_in(directory, self.completed, with_items=self._is_rerun):
                if isinstance(record, FailedStep):
                    # Otherwise resuming a red run would bring back the pass of an older one.
                    for origin in self._unpaid.pop(record, ()):
                        self._entries.pop(origin, None)
                    continue
                with suppress(IndexError, ValueError):  # a damaged value costs only its own answer
                    is_wanted = _is_paid_for(record) or "reuse" in record or "changes" in record
                    if is_wanted or not only_wanted:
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
        if not _is_paid_for(record):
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


def _answers_in(
    directory: Path, completed: dict[str, int], *, with_items: bool
) -> Iterator[CarriedRecord | FailedStep]:
    """Yields each reusable answer of a run, and each failure, oldest first.

    Adds the keys that the run completed to `completed`, in order.
    """
    if (directory / CARRIED).exists():
        for record in filter(_is_answer, read_records(directory / CARRIED, CarriedRecord)):
            if with_items or "item_steps" not in record:
                yield _with_origin(record, None, {})
    if (directory / TURN_LOG).exists():
        claimed = ClaimedFiles(directory)
        yield from _logged_answers(directory, completed, claimed)
        if with_items:
            yield from _logged_items(directory, claimed)


def _logged_answers(
    directory: Path, completed: dict[str, int], claimed: ClaimedFiles
) -> Iterator[CarriedRecord | FailedStep]:
    items = _items_of_groups(directory / TURN_LOG)
    artifacts = _artifacts_by_step(directory)
    start: RunStartedRecord | None = None
    # The ends within each outermost step that has rounds, which are kept until that step ends.
    within: dict[str, dict[str, ExactRecord]] = {}
    for record in read_turn_log(directory / TURN_LOG, skip_malformed=True):
        if record["event"] == "run_started":
            start = record
            if start.get("mock"):
                return
        elif is_end(record):
            key = record["key"]
            if record["event"] == "step_completed":
                completed.setdefault(key, len(completed))
            outermost = key.partition("@")[0]
            if key != outermost:
                within.setdefault(outermost, {})[key] = msgspec.convert(record, ExactRecord)
            ends = within.pop(key, {}) if key == outermost else within[outermost]
            answer = msgspec.convert(record, CarriedRecord)
            with suppress(KeyError):  # a lost line costs only the step that it was within
                if _is_answer(answer) and _make_whole(answer, ends, directory):
                    if "changes" in answer and key in artifacts:
                        _add_artifacts(answer, artifacts[key], directory)
                    elif "reuse" in answer and answer["kind"] == Kind.RUN:
                        _add_claimed(answer, (), claimed)
                    yield _with_origin(answer, start, items)
                elif record["event"] == "step_failed" and _has_run(record):
                    yield FailedStep(key, Owner.of(key, tuple(_item_digests(answer, items))))


def _logged_items(directory: Path, claimed: ClaimedFiles) -> Iterator[CarriedRecord | FailedStep]:
    """Yields each item of a sharded loop in which every step passed, and each that failed."""
    run_id, members = "", dict[str, list[str]]()
    checkout: list[str | None] = [None, None]
    # The ends within each item that is under way.
    within: dict[str, list[ExactRecord]] = {}
    for record in read_turn_log(directory / TURN_LOG, skip_malformed=True):
        if record["event"] == "run_started":
            run_id, checkout = record["run_id"], [record.get("commit"), record.get("checkout")]
            if record.get("mock"):
                return
        elif record["event"] == "steps_planned":
            members.setdefault(record["parent"] or "", []).extend(record["keys"])
        elif is_end(record):
            key, end = record["key"], msgspec.convert(record, ExactRecord)
            if "request" not in end:
                end.setdefault("members", members.pop(key, []))
            for item in item_keys_in(key):
                within.setdefault(item, []).append(end)
            steps = within.pop(key, [])
            if "item_fingerprint" not in end:
                continue
            if any(step["event"] == "step_failed" for step in steps):
                yield FailedStep(key, Owner(key))
            elif end["event"] == "step_completed" and _make_item_whole(steps, directory):
                passed = _item_record(steps, run_id, claimed)
                passed["checkout"] = checkout
                yield passed


def _make_item_whole(steps: Sequence[ExactRecord], directory: Path) -> bool:
    """Copies in the logs and the exact responses. Returns whether the item then lacks nothing."""
    room, keys = MAX_TEXT_BYTES, {step["key"] for step in steps}
    for step in steps:
        is_lacking = step.get("redacted") or not keys.issuperset(step.get("members", ()))
        if is_lacking or not _add_exact_response(step, directory):
            return False
        if "log_file" in step and "rounds" not in step:
            try:
                log = read_bounded(directory / log_name(step["key"]), room)
            except (OSError, ValueError):
                return False
            room -= len(log)
            step["log_base64"] = base64.b64encode(log).decode()
    return True


def _item_record(steps: list[ExactRecord], run_id: str, claimed: ClaimedFiles) -> CarriedRecord:
    end = steps[-1]
    record = msgspec.convert(
        {name: value for name, value in end.items() if name in EndRecord.__required_keys__},
        CarriedRecord,
    )
    record["fingerprint"], record["item_steps"] = end["item_fingerprint"], steps
    record["reused_from"], record["item_digests"] = f"{run_id}:{end.get('seq')}:item", []
    _add_claimed(record, [step["key"] for step in steps], claimed)
    return record


def _add_claimed(record: CarriedRecord, inner: Sequence[str], claimed: ClaimedFiles) -> None:
    """Adds the artifacts of a command or an item, with the content of those that are intact."""
    steps, digests = claimed.of(record["key"], inner)
    if steps:
        record["artifact_steps"] = steps
        record["artifact_digests"] = [{"path": path, "sha256": digests[path]} for path in digests]
        record["artifacts"] = [
            {"path": path, "mode": mode, "content_base64": base64.b64encode(content).decode()}
            for path, mode, content in claimed.contents(record["key"], digests)
        ]


def _is_paid_for(record: CarriedRecord) -> bool:
    """Whether a model or an agent made the answer, or a part of it."""
    steps = () if "item_steps" in record else (record, *record.get("inner", ()))
    return any(step["kind"] == Kind.PROMPT for step in steps)


def _base64_parts(record: CarriedRecord) -> Iterator[bytes]:
    """Decodes what the record holds as base64, where masking cannot see a secret."""
    for step in (record, *record.get("inner", ()), *record.get("item_steps", ())):
        yield base64.b64decode(step.get("response_base64", ""))
        yield base64.b64decode(step.get("log_base64", ""))
        yield base64.b64decode(step.get("patch_base64", ""))
    for artifact in record.get("artifacts", ()):
        yield base64.b64decode(artifact["content_base64"])


def _artifacts_by_step(directory: Path) -> dict[str, list[Artifact]]:
    """Lists the artifacts from worktrees under the key of each step around them."""
    by_step: dict[str, list[Artifact]] = {}
    for artifact in read_index(directory).values():
        for key in (*groups_around(artifact.key), artifact.key) if artifact.key else ():
            by_step.setdefault(key, []).append(artifact)
    return by_step


def _add_artifacts(record: CarriedRecord, artifacts: Sequence[Artifact], directory: Path) -> None:
    """Adds all the artifacts or none, so that a reused step can say that it lacks them."""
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
    """Copies in the files that the record refers to. Returns whether all are still intact."""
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
    record["inner"] = list({end["key"]: end for end in _ends_within(record, ends)}.values())
    for inner in record["inner"]:
        if inner.get("redacted") or not _add_exact_response(inner, directory):
            return False
        inner["request"] = None
    return all(_add_patch(step, directory) for step in (record, *record["inner"]))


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


def _has_run(record: EndRecord) -> bool:
    """A step that could not even start says nothing about an earlier pass."""
    return bool(record.get("rounds") or record.get("request"))


def _is_answer(record: CarriedRecord) -> bool:
    if "changes" in record or "item_steps" in record:
        return "fingerprint" in record
    lacks_headers = record["kind"] == Kind.HTTP and "kept_headers" not in record
    return "fingerprint" in record and record.get("response") is not None and not lacks_headers


def _items_of_groups(turn_log: Path) -> dict[str, str]:
    """Maps each group in a loop to the digest of its item, which its jobs' records do not have."""

    def is_not_a_jobs_end(line: bytes) -> bool:
        return b'"request":' not in line

    return {
        record["key"]: item_digest(record["item"])
        for record in read_turn_log(turn_log, only=is_not_a_jobs_end, skip_malformed=True)
        if (record["event"] == "step_started" or is_end(record)) and "item" in record
    }


def _with_origin(
    record: CarriedRecord, start: RunStartedRecord | None, items: Mapping[str, str]
) -> CarriedRecord:
    """Replaces the request by where the answer came from: its run, checkout and items."""
    run_id = start["run_id"] if start else ""
    record.setdefault("reused_from", f"{run_id}:{record.get('seq')}")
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
    """Takes from the job's log what the record lacks. Returns whether the answer is then whole."""
    if "response_base64" in record or "response_sha256" not in record:
        return True
    text = whole_response(directory, record["key"], record["response_sha256"])
    if text is None or text.size > MAX_TEXT_BYTES:
        return False
    encoded = base64.b64encode(text.slice(0, text.size)).decode()
    record["response"], record["response_base64"] = "", encoded
    return True


def _write(directory: Path, entries: Iterable[_CarriedAnswer]) -> None:
    lines = [entry.line for entry in entries if entry.line]
    if not lines:
        (directory / CARRIED).unlink(missing_ok=True)
        return
    with atomic_write(directory / CARRIED) as file:
        for line in lines:
            file.writelines([*chunks_of(line), b"\n"])
