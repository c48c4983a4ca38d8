"""Collects the answers of an earlier run, from its turn log and from its own `carried.jsonl`.

Each record is self-contained, because the next run removes the logs, patches and artifacts that it
came with.
"""

import base64
import hashlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple, NotRequired, TypedDict

import msgspec

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.core.keys import groups_around, item_keys_in, round_key
from ci_parallel.core.results import Kind
from ci_parallel.features.resume.answers import (
    Owner,
    item_digest,
)
from ci_parallel.features.resume.stored_artifacts import ClaimedFiles
from ci_parallel.store.artifact_index import ARTIFACTS, Artifact, read_index
from ci_parallel.store.directory import CARRIED, TURN_LOG
from ci_parallel.store.field_types import Count, Safe
from ci_parallel.store.log_records import RunStartedRecord, is_end
from ci_parallel.store.reading import read_records, read_turn_log
from ci_parallel.store.rebuilding import stored_patch, whole_response
from ci_parallel.store.record import EndRecord
from ci_parallel.system.files import read_bounded
from ci_parallel.system.logs import log_name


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


def answers_in(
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
