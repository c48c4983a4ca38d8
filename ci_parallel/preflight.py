"""What can be known of a loaded plan before anything runs, beyond what the loader can tell."""

import hashlib
from collections.abc import Mapping

from ci_parallel.core.errors import StepError, UsageError
from ci_parallel.core.lookup import Names
from ci_parallel.core.plan import Loop, Plan, RunnerSpec, Work
from ci_parallel.core.values import Json, to_text
from ci_parallel.engine.recording import Shard
from ci_parallel.loader.load import Loaded
from ci_parallel.runners.dispatch import Dispatcher, missing_key

# Shards and their merge may well differ in these.
_LIMITS = ("max_parallel", "group_max_parallel", "failure_mode")


def key_variables(plan: Plan) -> set[str]:
    runners = [runner for inner in plan.with_sub_plans() for runner in inner.runners]
    return {name for one in runners if isinstance(name := one.settings.get("api_key_env"), str)}


def check_runners(plan: Plan, dispatcher: Dispatcher, names: Names) -> None:
    """A missing key must not come to light only after an hour of other work. Raises UsageError."""
    steps = list(plan.walk())
    used = {id(step.body.runner): step.body.runner for step in steps if isinstance(step.body, Work)}
    set_later = {name for inner in plan.with_sub_plans()[1:] for name in inner.env}
    set_later.update(name for step in steps if not isinstance(step.body, Work) for name in step.env)

    def fault_of(spec: RunnerSpec) -> str | None:
        if any(spec is own for own in plan.runners):
            try:
                dispatcher.set_up(spec, names)
            except StepError as error:
                return str(error)
            return None
        # A sub-plan's runner can be set up only once that has its inputs.
        key = spec.settings.get("api_key_env")
        if (
            not isinstance(key, str)
            or key in set_later
            or to_text(names["env"].get(key, "")).strip()
        ):
            return None
        return f"the runner '{spec.name}': {missing_key(key)}"

    if faults := [fault for spec in used.values() if spec and (fault := fault_of(spec))]:
        raise UsageError("\n".join(dict.fromkeys(faults)))


def shard_identity(
    loaded: Loaded, shard: Shard | None, environ: Mapping[str, str]
) -> dict[str, Json]:
    """What `merge` compares to tell that shards belong together. Raises UsageError."""
    if not any(isinstance(step.body, Loop) and step.body.sharded for step in loaded.plan.walk()):
        raise UsageError("no loop of this plan has `shard: true`; add it to the loop to divide")
    essence = to_text(_without_limits(loaded.document)).encode(errors="replace")
    identity: dict[str, Json] = {"plan_digest": hashlib.sha256(essence).hexdigest()}
    if shard:
        parts = [environ.get(name, "") for name in ("GITHUB_RUN_ID", "GITHUB_RUN_ATTEMPT")]
        attempt = [int(part) if part.isdecimal() else 0 for part in parts]
        identity["shard"] = {**shard._asdict(), "attempt": attempt}
    return identity


def _without_limits(document: Json) -> Json:
    if isinstance(document, dict):
        return {
            key: _without_limits(document[key]) for key in sorted(document) if key not in _LIMITS
        }
    return (
        [_without_limits(inner) for inner in document] if isinstance(document, list) else document
    )
