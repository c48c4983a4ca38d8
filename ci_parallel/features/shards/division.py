"""Divides a plan between shards and their `merge`.

A shard runs its share of each sharded loop, and skips the steps that wait for such a loop. `merge`
replays what the shards recorded, and runs the steps that they skipped.
"""

import hashlib
import json
import os
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ci_parallel.core.attempts import Usage
from ci_parallel.core.bounds import MAX_INLINE_BYTES
from ci_parallel.core.errors import Failure, UsageError
from ci_parallel.core.events import StepEnded
from ci_parallel.core.keys import is_within
from ci_parallel.core.results import GroupDetails, Kind, Result, Status
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, dumps, to_text
from ci_parallel.engine.extensions import Division, ListDivision, RecordedLoop
from ci_parallel.engine.node import Node
from ci_parallel.engine.replay import replay
from ci_parallel.features.shards.timings import pack
from ci_parallel.loader.load import Loaded
from ci_parallel.plan.steps import Loop, Step
from ci_parallel.store.log_records import Identity

# These keys may differ between the shards and their merge, so no digest covers them.
_LIMITS = ("max_parallel", "group_max_parallel", "failure_mode")


class Shard(NamedTuple):
    """The shard `number` of `total`, counted from 1."""

    number: int
    total: int


class ShardResults(Struct, frozen=True):
    """What the shards of a run have recorded, which `merge` takes instead of running it again."""

    # The end events of the sharded loops' items and of the steps beside or before them, by key.
    ends: Mapping[str, StepEnded]
    # The items of each sharded loop that a shard reached, by position.
    loops: Mapping[str, Mapping[int, Json]]
    # Why a shard as a whole failed: it was killed, or it timed out, for example.
    failure: Failure | None
    # For each shard, its own results of the jobs that several shards ran, by key.
    repeated: Sequence[Mapping[str, Result]]

    def has_loop_within(self, key: str) -> bool:
        return any(is_within(loop, key) for loop in self.loops)

    def versions_of(self, result: Result) -> Iterator[Result]:
        """Yields a group's result as each shard had it, with that shard's results of the jobs."""
        for own in self.repeated:
            if any(key in own for key in _keys_in(result)):
                yield _with_jobs(result, own)


class ShardDivision(Division):
    """The part of a plan that one shard runs."""

    def __init__(self, shard: Shard) -> None:
        self._shard = shard

    def of_list(self, steps: Sequence[Step], *, follows_shard: bool) -> ListDivision:
        return _ListInShard(steps, follows_shard)

    def place_of(self, loop: Loop) -> tuple[int, int]:
        return (self._shard.number - 1, self._shard.total) if loop.sharded else (0, 1)

    def balanced_share_of(self, loop: Loop, durations: Sequence[int]) -> Sequence[int]:
        index, machines = self.place_of(loop)
        shares = pack(durations, machines)
        return shares[index] if index < len(shares) else ()

    def identify_items(self, loop: Loop, items: Sequence[Json]) -> tuple[int, str] | None:
        return (len(items), agreement_digest(list(items))) if loop.sharded else None

    def items_to_record(
        self, loop: Loop, items: Sequence[Json], root: Path
    ) -> Sequence[Json] | None:
        """Other items are left out, since one may hold a secret that only its own shard masks."""
        if not loop.sharded or len(dumps(list(items))) > MAX_INLINE_BYTES:
            return None
        are_files = (isinstance(item, str) and os.path.exists(root / item) for item in items)
        return items if loop.batch == "auto" or all(are_files) else None

    def budget_shares(self, step: Step) -> int:
        return self._shard.total if step.has_sharded_loop else 1


class MergeDivision(Division):
    """The part of a plan that `merge` runs. It takes the rest from the shards' results."""

    def __init__(self, shards: ShardResults) -> None:
        self._shards = shards

    def of_list(self, steps: Sequence[Step], *, follows_shard: bool) -> ListDivision:
        return _ListInMerge(steps, follows_shard, self._shards)

    def recorded_loop(self, loop: Loop, key: str) -> RecordedLoop | None:
        ends = self._shards.ends
        if not loop.sharded or key not in self._shards.loops:
            return None
        details = ends[key].result.group if key in ends else GroupDetails()
        return RecordedLoop(self._shards.loops[key], details, ends)

    def spent_elsewhere(self, key: str) -> Iterator[Usage]:
        for result in (*(ended.result for ended in self._shards.ends.values()), *self._repeats()):
            is_inside = not key or is_within(result.key, key)
            if _is_call(result) and is_inside and result.usage and not result.is_reused:
                yield result.usage

    def usage_of_repeats(self) -> Iterator[Usage]:
        return (result.usage for result in self._repeats() if _is_call(result) and result.usage)

    def _repeats(self) -> Iterator[Result]:
        return (result for results in self._shards.repeated for result in results.values())

    def other_versions(self, result: Result) -> Iterator[Result]:
        return self._shards.versions_of(result)


class _DividedList(ListDivision):
    def __init__(self, steps: Sequence[Step], follows_shard: bool) -> None:
        """With `follows_shard`, the list itself waits for a sharded loop."""
        self._follows_shard = follows_shard
        # A bit mask of the steps that are a sharded loop, or have one within.
        self._sharded = sum(
            step.has_sharded_loop << position for position, step in enumerate(steps)
        )

    def follows_shard(self, upstream: int) -> bool:
        return self._follows_shard or bool(upstream & self._sharded)


class _ListInShard(_DividedList):
    def __init__(self, steps: Sequence[Step], follows_shard: bool) -> None:
        super().__init__(steps, follows_shard)
        self.is_partial = bool(self._sharded)
        self._left_to_merge: set[int] = set()

    def end_if_elsewhere(self, node: Node, upstream: int) -> bool:
        if node.is_cleanup or not upstream & self._sharded:
            return False
        self._left_to_merge.add(node.position)
        node.skip("it waits for a sharded loop, so `merge` runs it")
        return True

    def will_run_elsewhere(self, position: int) -> bool:
        return position in self._left_to_merge


class _ListInMerge(_DividedList):
    def __init__(self, steps: Sequence[Step], follows_shard: bool, shards: ShardResults) -> None:
        super().__init__(steps, follows_shard)
        self._shards = shards
        self.failure_elsewhere = shards.failure if self._sharded and not follows_shard else None

    def has_started_elsewhere(self, node: Node, upstream: int) -> bool:
        if self.follows_shard(upstream):
            return False
        return self._is_sharded(node) and self._shards.has_loop_within(node.key)

    def end_if_elsewhere(self, node: Node, upstream: int) -> bool:
        ended = self._shards.ends.get(node.key)
        if ended is None or self.follows_shard(upstream):
            return False
        # If the shards skipped or completed a step with a sharded loop, and none reached the loop,
        # the step is decided again here. Otherwise the loop could pass without having run.
        if self._is_sharded(node) and ended.result.status in (Status.SKIPPED, Status.COMPLETED):
            return False
        replay(node, self._shards.ends)
        return True

    def _is_sharded(self, node: Node) -> bool:
        return bool(self._sharded >> node.position & 1)


def parse_shard(text: str) -> Shard:
    """Parses `I/N`. Raises UsageError."""
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text.replace(" ", ""))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"a shard is I/N with I from 1 to N, as in 2/4, not '{text}'")
    return Shard(int(match[1]), int(match[2]))


def agreement_digest(value: Json) -> str:
    """Returns the digest of a value that all the shards of a run must agree on."""
    return hashlib.sha256(to_text(value).encode(errors="replace")).hexdigest()


def _keys_in(result: Result) -> Iterator[str]:
    for member in result.members:
        yield member.key
        yield from _keys_in(member)


def _with_jobs(result: Result, jobs: Mapping[str, Result]) -> Result:
    if result.is_job:
        return jobs.get(result.key, result)
    return replace(result, members=tuple(_with_jobs(member, jobs) for member in result.members))


# What `merge` compares to tell that shards belong together.


def shard_identity(
    loaded: Loaded, shard: Shard | None, environ: Mapping[str, str]
) -> dict[str, Json]:
    """Returns the fields that a shard or a merge adds to its first line. Raises UsageError."""
    if not any(isinstance(step.body, Loop) and step.body.sharded for step in loaded.plan.walk()):
        raise UsageError("no loop of this plan has `shard: true`; add it to the loop to divide")
    identity: dict[str, Json] = {
        "plan_digest": agreement_digest(_without_limits(loaded.document)),
        "data_digest": agreement_digest(_without_own_limits(loaded.document)),
    }
    if shard:
        parts = [environ.get(name, "") for name in ("GITHUB_RUN_ID", "GITHUB_RUN_ATTEMPT")]
        attempt = [int(part) if part.isdecimal() else 0 for part in parts]
        identity["shard"] = {**shard._asdict(), "attempt": attempt}
    return identity


def ran_same_plan(shard: Identity, merge: Mapping[str, Json]) -> bool:
    """Whether a shard ran the plan of the merge that has this identity, limits aside.

    Shards of the first release have only `plan_digest`. It misses a difference in data that is
    named like a limit, such as an input `max_parallel`, so later shards go by `data_digest`.
    """
    digest = "data_digest" if "data_digest" in shard else "plan_digest"
    return bool(shard.get(digest) == merge[digest])


def _without_own_limits(part: Json) -> Json:
    """Drops the limits of a plan, its defaults, a runner or a step, but not those in its data."""
    kept = {key: part[key] for key in part if key not in _LIMITS}
    for key in kept.keys() & {"plan", "defaults", "per_host"}:
        kept[key] = _without_own_limits(kept[key])
    for key in kept.keys() & {"steps", "parallel"}:
        kept[key] = [_without_own_limits(step) for step in kept[key]]
    if "runners" in kept:
        kept["runners"] = {
            name: _without_own_limits(runner) for name, runner in kept["runners"].items()
        }
    return json.loads(json.dumps(kept, sort_keys=True))


def _without_limits(document: Json) -> Json:
    """Drops the limits at any depth, also within data, as the first release did."""
    if isinstance(document, dict):
        return {
            key: _without_limits(document[key]) for key in sorted(document) if key not in _LIMITS
        }
    return (
        [_without_limits(inner) for inner in document] if isinstance(document, list) else document
    )


def _is_call(result: Result) -> bool:
    """A prompt with rounds only adds up the usage of those."""
    return result.kind is Kind.PROMPT and not result.rounds.results
