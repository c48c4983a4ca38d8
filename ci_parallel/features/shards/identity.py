"""What `merge` compares to tell that shards belong together."""

import json
from collections.abc import Mapping

from ci_parallel.core.errors import UsageError
from ci_parallel.core.values import Json
from ci_parallel.features.shards.division import Shard, digest_of
from ci_parallel.loader.load import Loaded
from ci_parallel.plan.steps import Loop

# Shards and their merge may well differ in these.
_LIMITS = ("max_parallel", "group_max_parallel", "failure_mode")


def shard_identity(
    loaded: Loaded, shard: Shard | None, environ: Mapping[str, str]
) -> dict[str, Json]:
    """What `merge` compares to tell that shards belong together. Raises UsageError."""
    if not any(isinstance(step.body, Loop) and step.body.sharded for step in loaded.plan.walk()):
        raise UsageError("no loop of this plan has `shard: true`; add it to the loop to divide")
    identity: dict[str, Json] = {
        # Shards of the first release have only `plan_digest`. It misses a difference in data that
        # is named like a limit, such as an input `max_parallel`, which `data_digest` sees.
        "plan_digest": digest_of(_without_limits(loaded.document)),
        "data_digest": digest_of(_without_own_limits(loaded.document)),
    }
    if shard:
        parts = [environ.get(name, "") for name in ("GITHUB_RUN_ID", "GITHUB_RUN_ATTEMPT")]
        attempt = [int(part) if part.isdecimal() else 0 for part in parts]
        identity["shard"] = {**shard._asdict(), "attempt": attempt}
    return identity


def _without_own_limits(part: Json) -> Json:
    """`part` is a plan, its defaults, a runner or a step. The data within stays as it is."""
    kept = {key: part[key] for key in part if key not in _LIMITS}
    for key in kept.keys() & {"plan", "defaults", "per_host"}:
        kept[key] = _without_own_limits(kept[key])
    for key in kept.keys() & {"steps", "parallel"}:
        kept[key] = [_without_own_limits(step) for step in kept[key]]
    if "runners" in kept:
        kept["runners"] = {name: _without_own_limits(one) for name, one in kept["runners"].items()}
    return json.loads(json.dumps(kept, sort_keys=True))


def _without_limits(document: Json) -> Json:
    """Drops those keys at any depth, also within data."""
    if isinstance(document, dict):
        return {
            key: _without_limits(document[key]) for key in sorted(document) if key not in _LIMITS
        }
    return (
        [_without_limits(inner) for inner in document] if isinstance(document, list) else document
    )
