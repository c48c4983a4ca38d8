"""The results of all the shards of a run, put together for `merge`."""

from collections.abc import Sequence
from pathlib import Path

from ci_parallel.core.errors import Code, Failure, UsageError
from ci_parallel.core.events import Notice, StepEnded
from ci_parallel.core.keys import item_key
from ci_parallel.core.merging import is_altered
from ci_parallel.core.results import (
    Export,
    Item,
    Kind,
    Result,
    Status,
    Stop,
    StopReason,
)
from ci_parallel.core.shards import ShardResults
from ci_parallel.core.times import parse_moment
from ci_parallel.core.values import Json, listing
from ci_parallel.store.artifact_index import (
    ARTIFACT_INDEX,
    ARTIFACTS,
    artifacts_of,
    check_unchanged,
    read_left_out,
    read_warnings,
)
from ci_parallel.store.log_records import PlannedRecord
from ci_parallel.store.reading import (
    Record,
)
from ci_parallel.store.shard_coverage import owners_of
from ci_parallel.store.shard_directories import RecordedShard, read_shard_directories
from ci_parallel.store.trees import assemble
from ci_parallel.system.logs import PATCHES, log_name
from ci_parallel.system.scratch import Scratch

_OF_THE_WHOLE_SHARD = (Code.CANCELLED, Code.TIMEOUT, Code.OUTPUT_ERROR)


class Shards:
    def __init__(self, shards: list[RecordedShard], notices: list[Notice]) -> None:
        self.notices = notices
        failures = list(filter(None, map(_failure_of, shards)))
        self.failure = next(iter(failures), None)
        # Those that were killed or stopped, which a failed job elsewhere does not explain.
        self.unfinished = [one for one in failures if one.code is Code.CANCELLED]
        self.ends: dict[str, StepEnded] = {}
        self.loops: dict[str, list[Json]] = {}
        # By name in the merged directory.
        self.logs: dict[str, Path] = {}
        # By name: the job that set a variable which is stored masked, and so is not handed on.
        self.masked_variables: dict[str, str] = {}
        results = [self._take(shard) for shard in shards]
        # For each shard: its results of the jobs that all shards ran, where another's was kept.
        self.repeated = [
            {
                key: one
                for key, one in own.items()
                if one.is_job and one is not self.ends[key].result
            }
            for own in results
        ]
        for key, total in _sharded_loops(shards).items():
            owners = enumerate(owners_of(key, total, shards))
            self.loops[key] = [
                self._item(key, at, shards[number - 1], len(shards)) for at, number in owners
            ]
        # Only now, since an item that two shards had is the better explanation of a conflict.
        self.artifacts = artifacts_of({str(shard): shard.directory for shard in shards})
        # What became of each artifact that a shard could not store.
        self.left_out: list[str] = []
        for shard in shards:
            _check_artifact_index(shard)
            left_out = read_left_out(shard.directory).items()
            self.left_out += (f"{path} was left out, since {why}" for path, why in left_out)
            notices += (Notice(f"{shard}: {one}", True) for one in read_warnings(shard.directory))

        if names := list(self.masked_variables):
            message = f"the shards stored {listing(names)} masked, so this run does not set it"
            notices.append(Notice(message, is_warning=True))

    @property
    def files(self) -> dict[str, Path]:
        """What the merged directory gets a copy of, by its name there."""
        return self.logs | {f"{ARTIFACTS}/{one.path}": file for one, file in self.artifacts.items()}

    @property
    def results(self) -> ShardResults:
        return ShardResults(self.ends, self.loops, self.failure, self.repeated)

    def _take(self, shard: RecordedShard) -> dict[str, Result]:
        results: dict[str, Result] = {}
        for key, event in assemble(shard.ends, shard.keys_planned_in).items():
            results[key] = result = event.result
            rival = self.ends.get(key)
            if rival is None or _badness(result) > _badness(rival.result):
                self.ends[key] = event
                if result.changes and result.changes.path:
                    path = Path(result.changes.path)
                    self.logs[f"{PATCHES}/{path.name}"] = path
                if (shard.directory / log_name(key)).is_file() and result.is_job:
                    self.logs[log_name(key)] = shard.directory / log_name(key)
            if (attempt := result.last_attempt) and attempt.export and "exports" in attempt.altered:
                attempt.export = self._without_masks(attempt.export, key)
        return results

    def _without_masks(self, export: Export, key: str) -> Export:
        env = {name: value for name, value in export.env.items() if not is_altered(value)}
        path = tuple(entry for entry in export.path if not is_altered(entry))
        masked = [*sorted(export.env.keys() - env.keys()), *["PATH"] * (path != export.path)]
        self.masked_variables |= dict.fromkeys(masked, key)
        return Export(env, path, export.summary)

    def _item(self, loop: str, position: int, owner: RecordedShard, shards: int) -> Json:
        key = item_key(loop, position)
        if key not in self.ends:
            firsts = (self.ends.get(item_key(loop, at)) for at in range(shards))
            like = next(filter(None, firsts), None)
            result = Result(
                key=key,
                step_id=loop.rpartition("/")[2],
                kind=like.result.kind if like else Kind.RUN,
                status=Status.CANCELLED,
                completed_at=like.at if like else parse_moment(owner.start["at"]) or 0.0,
                name=owner.about(loop, key),
                item=Item(position, None),
                error=Failure(Code.CANCELLED, f"shard {owner.number} never finished it"),
                stop=Stop(StopReason.SIGNAL, f"shard {owner.number}"),
            )
            self.ends[key] = StepEnded(result.completed_at, result, loop, None, in_loop=True)
        item = self.ends[key].result.item
        return item and item.value


def _badness(result: Result) -> tuple[bool, bool, int, bool]:
    """Where shards disagree about a step that each of them ran, the worst result is kept."""
    return (
        result.status is Status.FAILED and not result.tolerated,
        result.status is Status.CANCELLED,
        sum(1 for _ in result.failures()),
        result.status is Status.COMPLETED,
    )


def _check_artifact_index(shard: RecordedShard) -> None:
    """One that has lost lines would seem to have fewer artifacts.

    A shard that did not complete fails the merge anyway, and its own error says more.
    """
    finish = shard.finish
    if finish and not finish["error"] and "artifact_index_sha256" in finish:
        check_unchanged(shard.directory / ARTIFACT_INDEX, finish["artifact_index_sha256"])


def _failure_of(shard: RecordedShard) -> Failure | None:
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
        return Shards(*read_shard_directories(directories, identity, output, scratch))
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UsageError("a shard's turn log is damaged; run that shard again") from None


def _sharded_loops(shards: list[RecordedShard]) -> dict[str, int]:
    seen: dict[str, tuple[RecordedShard, PlannedRecord]] = {}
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
