"""The proof that the shards of a run had each item exactly once."""

from collections.abc import Sequence

from ci_parallel.core.errors import UsageError
from ci_parallel.core.keys import item_key
from ci_parallel.core.values import listing, to_text
from ci_parallel.store.shard_directories import RecordedShard

_MOST_NAMED = 50


def owners_of(loop: str, total: int, shards: Sequence[RecordedShard]) -> list[int]:
    """For each item, the number of the shard that had it. Raises UsageError.

    An item that none had is put down to a shard that never reached the loop, if there is one.
    """
    having: dict[str, list[RecordedShard]] = {item_key(loop, at): [] for at in range(total)}
    for shard in shards:
        for key in shard.keys_planned_in(loop):
            having[key].append(shard)
    absent = [shard.number for shard in shards if loop not in shard.planned]
    missing = [] if absent else [key for key, owners in having.items() if not owners]
    repeated = [_described(key, owners) for key, owners in having.items() if len(owners) > 1]
    if missing or repeated:
        problems = [f"no shard had {listing(missing, _MOST_NAMED)}"] * bool(missing)
        problems += [f"several had {listing(repeated, _MOST_NAMED)}"] * bool(repeated)
        raise UsageError(
            f"the shards divided '{loop}' differently: {'; '.join(problems)}. "
            "Re-run all the shards, with the same --timings, at a path that none of them writes to"
        )

    def likely_owner(position: int) -> int:
        in_turn = position % len(shards) + 1
        return in_turn if in_turn in absent else absent[0]

    return [
        owners[0].number if owners else likely_owner(position)
        for position, owners in enumerate(having.values())
    ]


def _described(key: str, owners: Sequence[RecordedShard]) -> str:
    items = (shard.ends[key].event.result.item for shard in owners if key in shard.ends)
    names = [f"{(item.key or to_text(item.value))[:60]}, " for item in items if item]
    return f"{key} ({''.join(names[:1])}shards {' and '.join(str(one.number) for one in owners)})"
