"""A shard, and what all the shards of a run have recorded."""

import hashlib
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from msgspec import Struct

from ci_parallel.core.errors import Failure, UsageError
from ci_parallel.core.events import StepEnded
from ci_parallel.core.keys import is_within
from ci_parallel.core.results import Result
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, to_text


class Shard(NamedTuple):
    number: int
    total: int


class ShardResults(Struct, frozen=True):
    """What the shards of a run have recorded, which `merge` takes instead of running it again."""

    # By key: the items of the sharded loops, and each step beside or before such a loop.
    ends: Mapping[str, StepEnded]
    # The items of each sharded loop that a shard reached.
    loops: Mapping[str, Sequence[Json]]
    # Why a shard as a whole failed: it was killed, or it timed out, for example.
    failure: Failure | None
    # For each shard, by key: its own result of each job that several shards ran.
    repeated: Sequence[Mapping[str, Result]]

    def has_loop_within(self, key: str) -> bool:
        return any(is_within(loop, key) for loop in self.loops)

    def versions_of(self, result: Result) -> Iterator[Result]:
        """A group's result for each shard, with that shard's own results of its jobs."""
        for own in self.repeated:
            if any(key in own for key in _keys_in(result)):
                yield _with_jobs(result, own)


def _keys_in(result: Result) -> Iterator[str]:
    for member in result.members:
        yield member.key
        yield from _keys_in(member)


def _with_jobs(result: Result, jobs: Mapping[str, Result]) -> Result:
    if result.is_job:
        return jobs.get(result.key, result)
    return replace(result, members=tuple(_with_jobs(member, jobs) for member in result.members))


def parse_shard(text: str) -> Shard:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text.replace(" ", ""))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"a shard is I/N with I from 1 to N, as in 2/4, not '{text}'")
    return Shard(int(match[1]), int(match[2]))


def digest_of(value: Json) -> str:
    """For what all the shards of a run must agree on."""
    return hashlib.sha256(to_text(value).encode(errors="replace")).hexdigest()
