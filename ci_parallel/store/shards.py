"""The folders of shards: whether they belong together, and the results that they hold."""

import shutil
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from ci_parallel.core.errors import Code, Failure, UsageError
from ci_parallel.core.events import Notice, StepEnded
from ci_parallel.core.keys import indexes_in
from ci_parallel.core.results import (
    GROUP_KINDS,
    Conversation,
    Item,
    Kind,
    Result,
    Status,
    Stop,
    StopReason,
)
from ci_parallel.core.text import Text, chunks_of
from ci_parallel.core.times import parse_moment
from ci_parallel.core.values import Json, listing
from ci_parallel.store.directory import TURN_LOG
from ci_parallel.store.reading import (
    END_EVENTS,
    attempt_from,
    line_break_in_log,
    read_turn_log,
    usage_from,
    whole_response,
)
from ci_parallel.store.record import Record
from ci_parallel.system.logs import log_name
from ci_parallel.system.scratch import Scratch

_OF_THE_WHOLE_SHARD = (Code.CANCELLED, Code.TIMEOUT, Code.OUTPUT_ERROR)


class _Shard(NamedTuple):
    directory: Path
    start: Record
    # By group, and by key.
    planned: dict[str, Record]
    ends: dict[str, Record]
    # The `run_finished` line; empty if the shard was killed.
    finish: Record

    @property
    def number(self) -> int:
        return int(self.start["shard"]["number"])

    def __str__(self) -> str:
        return f"shard {self.number} ({self.directory})"


class Shards:
    def __init__(self, shards: list[_Shard], notices: list[Notice]) -> None:
        self.notices = notices
        self.failure = next(filter(None, map(_failure_of, shards)), None)
        self.ends: dict[str, StepEnded] = {}
        self.loops: dict[str, list[Json]] = {}
        self._logs: dict[str, Path] = {}
        results = [self._take(shard) for shard in shards]
        self.repeated = [
            {
                key: one
                for key, one in own.items()
                if one.is_job and one is not self.ends[key].result
            }
            for own in results
        ]
        for key, total in _sharded_loops(shards).items():
            self.loops[key] = [self._item(key, position, len(shards)) for position in range(total)]

    def copy_logs(self, directory: Path) -> None:
        for name, source in self._logs.items():
            shutil.copyfile(source, directory / name)

    def _take(self, shard: _Shard) -> dict[str, Result]:
        """Members end before their group, so the log's order builds each tree from its leaves."""
        results: dict[str, Result] = {}
        for key, record in shard.ends.items():
            keys = record.get("members") or shard.planned.get(key, {}).get("keys", ())
            tolerated = set(record.get("tolerated_members", ()))
            members = tuple(
                results[one]._replace(tolerated=one in tolerated) for one in keys if one in results
            )
            results[key] = result = _result_from(record, members)
            rival = self.ends.get(key)
            if rival is None or _badness(result) > _badness(rival.result):
                self.ends[key] = StepEnded(
                    parse_moment(record["at"]) or 0.0,
                    result,
                    record["concurrent_group"],
                    record.get("request"),
                    in_loop=bool(indexes_in(key)),
                )
                if (shard.directory / log_name(key)).is_file() and result.is_job:
                    self._logs[log_name(key)] = shard.directory / log_name(key)
        if altered := [key for key, record in shard.ends.items() if _is_altered(record)]:
            message = (
                f"later steps and on_result rules get {listing(altered)} as {shard} stored them: "
                "with secrets masked, or cut to their ends"
            )
            self.notices.append(Notice(message, is_warning=True))
        return results

    def _item(self, loop: str, position: int, shards: int) -> Json:
        key = f"{loop}[{position}]"
        if key not in self.ends:
            number = position % shards + 1
            like = next(
                (
                    self.ends[one]
                    for one in (f"{loop}[{at}]" for at in range(shards))
                    if one in self.ends
                ),
                None,
            )
            result = Result(
                key,
                loop.rpartition("/")[2],
                like.result.kind if like else Kind.RUN,
                Status.CANCELLED,
                like.at if like else 0.0,
                item=Item(position, None),
                error=Failure(Code.CANCELLED, f"shard {number} never finished it"),
                stop=Stop(StopReason.SIGNAL, f"shard {number}"),
            )
            self.ends[key] = StepEnded(result.completed_at, result, loop, None, in_loop=True)
        item = self.ends[key].result.item
        return item and item.value


def _badness(result: Result) -> tuple[bool, bool, int, bool]:
    """Where shards disagree about a step that each of them ran, the worst result stands."""
    return (
        result.status is Status.FAILED and not result.tolerated,
        result.status is Status.CANCELLED,
        sum(1 for _ in result.failures()),
        result.status is Status.COMPLETED,
    )


def _failure_of(shard: _Shard) -> Failure | None:
    if not shard.finish:
        return Failure(
            Code.CANCELLED, f"{shard} never finished: it was killed, or is still running"
        )
    if not (error := shard.finish["error"]):
        return None
    code = Code(error["code"])
    # The first release also failed a shard for what a later join would tolerate.
    if "data_digest" not in shard.start and code not in _OF_THE_WHOLE_SHARD:
        return None
    return Failure(code, f"{shard} did not complete: {error['message']}")


def read_shards(
    directories: Sequence[Path], identity: Record, output: Path, scratch: Scratch
) -> Shards:
    """`identity` is that of the run that merges. Raises UsageError, saying which shard is wrong."""
    try:
        found = [
            shard for directory in directories for shard in _shards_in(directory, output, scratch)
        ]
        notices: list[Notice] = []
        shards = _one_of_each(found, notices)
        for shard in shards:
            _check_origin(shard, shards[0], identity)
        return Shards(shards, notices)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UsageError("a shard's turn log is damaged; run that shard again") from None


def _shards_in(directory: Path, output: Path, scratch: Scratch) -> Iterator[_Shard]:
    """A shard's own folder, or one with a folder for each artifact, as download-artifact makes."""
    is_one = (directory / TURN_LOG).is_file()
    count = 0
    for path in [directory] if is_one else sorted(log.parent for log in directory.rglob(TURN_LOG)):
        shard = _read(path, scratch)
        if "shard" in shard.start:
            if path.resolve() == output.resolve():
                raise UsageError(f"merging would replace {shard}; choose another --output-dir")
            count += 1
            yield shard
    if not count:
        raise UsageError(
            f"{directory} holds no shard's output: there is no {TURN_LOG} of a run with --shard"
        )


def _read(directory: Path, scratch: Scratch) -> _Shard:
    shard = _Shard(directory, {}, {}, {}, {})
    for record in read_turn_log(directory):
        if record["event"] == "run_started":
            shard.start.update(record)
        elif record["event"] == "steps_planned":
            shard.planned[record["parent"]] = record
        elif record["event"] in END_EVENTS:
            shard.ends[record["key"]] = _with_reply(record, directory, scratch)
        elif record["event"] == "run_finished":
            shard.finish.update(record)
        elif record["event"] == "run_superseded":
            shard.start["is_superseded"] = True
    return shard


def _one_of_each(found: list[_Shard], notices: list[Notice]) -> list[_Shard]:
    total = found[0].start["shard"]["total"]
    latest: dict[int, _Shard] = {}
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


def _check_origin(shard: _Shard, first: _Shard, identity: Record) -> None:
    if shard.start.get("is_superseded"):
        raise UsageError(
            f"{shard} is left from an earlier run: the latest one there never started; "
            "run that shard again"
        )
    digests = shard.start.keys() & {"data_digest"} | {"plan_digest"}
    if any(shard.start[name] != identity[name] for name in digests):
        raise UsageError(
            f"{shard} ran another plan; give merge the same plan, inputs and --set as the shards"
        )
    for other, name in ((first.start["commit"], str(first)), (identity["commit"], "this checkout")):
        if shard.start["commit"] != other and (
            name != "this checkout" or (other and shard.start["commit"])
        ):
            raise UsageError(
                f"{shard} ran on the commit {shard.start['commit']}, but {name} is on {other}"
            )


def _sharded_loops(shards: list[_Shard]) -> dict[str, int]:
    seen: dict[str, tuple[_Shard, Record]] = {}
    for shard in shards:
        for key, planned in shard.planned.items():
            if "items_digest" in planned:
                other, theirs = seen.setdefault(key, (shard, planned))
                if planned["items_digest"] != theirs["items_digest"]:
                    raise UsageError(
                        f"{shard} had another list of items for '{key}' than {other}: "
                        f"{planned['total_items']:,} items against "
                        f"{theirs['total_items']:,}, or in another order"
                    )
    return {key: planned["total_items"] for key, (_, planned) in seen.items()}


def _is_altered(record: Record) -> bool:
    return bool(record.get("redacted") or record.get("is_cut"))


def _with_reply(record: Record, directory: Path, scratch: Scratch) -> Record:
    """The record with a `AttemptOutput` in place of its texts, which need not stay in memory."""
    text = record.get("response")
    has_asked = record.get("attempts") and "request" in record
    if text is None and not record.get("status_code") and not has_asked:
        return record
    response: Text | None = text
    if "response_sha256" in record:
        exact = whole_response(record, directory)
        response, record["is_cut"] = exact or text, exact is None
    if record["kind"] == "run" and "line_break" not in record and response:
        record["line_break"] = line_break_in_log(record, b"".join(chunks_of(response)), directory)
    attempt = record["reply"] = attempt_from(record, response)
    attempt.log_file = log_name(record["key"]) if "log_file" in record else None
    is_answer = record["kind"] == "prompt" and record["status"] == Status.COMPLETED
    if is_answer and "index" not in record:
        attempt.conversation = Conversation.after(record["request"], record["response"])
    scratch.keep_attempt(attempt)
    for name in ("response", "output", "stderr"):
        record.pop(name, None)
    return record


def _result_from(record: Record, members: tuple[Result, ...]) -> Result:
    error, status = record["error"], Status(record["status"])
    return Result(
        record["key"],
        record["step_id"],
        Kind(record["kind"]),
        status,
        parse_moment(record["completed_at"]) or 0.0,
        parse_moment(record["launched_at"]),
        parse_moment(record["ready_at"]),
        record["attempts"],
        record.get("name"),
        Item(record["index"], record["item"]) if "index" in record else None,
        record.get("reply"),
        members if record["kind"] in GROUP_KINDS else (),
        usage_from(record),
        error and Failure(Code(error["code"]), error["message"]),
        record.get("own_fault", False),
        record.get("tolerated", False),
        Stop(StopReason(record["reason"]), record["cancelled_by"])
        if status is Status.CANCELLED
        else None,
        record.get("reason") if status is Status.SKIPPED else None,
        record.get("structured", False),
    )
