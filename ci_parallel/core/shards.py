"""A shard, and what all the shards of a run have recorded."""

import re
from typing import NamedTuple

from ci_parallel.core.errors import UsageError


class Shard(NamedTuple):
    number: int
    total: int


def parse_shard(text: str) -> Shard:
    match = re.fullmatch(r"([0-9]{1,6})/([0-9]{1,6})", text.replace(" ", ""))
    if not match or not 1 <= int(match[1]) <= int(match[2]):
        raise UsageError(f"a shard is I/N with I from 1 to N, as in 2/4, not '{text}'")
    return Shard(int(match[1]), int(match[2]))
