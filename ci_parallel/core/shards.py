"""A shard, and what all the shards of a run have recorded."""

import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ci_parallel.core.errors import Failure, UsageError
from ci_parallel.core.events import StepEnded
from ci_parallel.core.keys import is_within
from ci_parallel.core.values import Json


class Shard(NamedTuple):
    number: int
    total: int


class ShardResults(NamedTuple):
    """What the shards of a run have recorded, which `merge` takes instead of running it again."""

    # By key: the items of the sharded loops, and each step beside or before such a loop.
    ends: Mapping[str, StepEnded]
    # The items of each sharded loop that a shard reached.
    loops: Mapping[str, Sequence[Json]]
    # Why a shard as a whole failed: it was killed, or it timed out, for example.
    failure: Failure | None = None

    def has_loop_within(self, key: str) -> bool:
        return any(is_within(loop, key) for loop in self.loops)


def parse_shard(text: str) -> Shard:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text.replace(" ", ""))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"a shard is I/N with I from 1 to N, as in 2/4, not '{text}'")
    return Shard(int(match[1]), int(match[2]))
