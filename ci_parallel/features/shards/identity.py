"""What `merge` compares to tell that shards belong together."""

import json
from collections.abc import Mapping

from ci_parallel.core.errors import UsageError
from ci_parallel.core.values import Json
from ci_parallel.features.shards.division import Shard, agreement_digest
from ci_parallel.loader.load import Loaded
from ci_parallel.plan.steps import Loop
from ci_parallel.store.log_records import Identity

# These keys may differ between the shards and their merge, so no digest covers them.
_LIMITS = ("max_parallel", "group_max_parallel", "failure_mode")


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
