"""Whether the steps that `merge` runs would get all that the shards' jobs made."""

from collections.abc import Iterator, Mapping

from ci_parallel.core.errors import Code, Failure
from ci_parallel.core.plan import Members, Plan, Step
from ci_parallel.core.results import Kind
from ci_parallel.core.values import listing
from ci_parallel.run.artifacts import Artifacts
from ci_parallel.store.shards import Shards

# Nobody can tell which files and variables these use.
_OPAQUE = (Kind.RUN, Kind.PROMPT, Kind.APPLY)


def what_merge_lacks(
    plan: Plan, shards: Shards, artifacts: Artifacts | None, environ: Mapping[str, str]
) -> Failure | None:
    """Ask once the artifacts have been put back."""
    files = [*shards.left_out, *(artifacts.not_put_back if artifacts else ())]
    steps, variables = list(_after_shards(plan.members)), shards.masked_variables
    if files and (user := next((step for step in steps if step.kind in _OPAQUE), None)):
        return Failure(
            Code.MASKED,
            f"'{user.id}' would run without an artifact: {listing(files, most=5)}. Keep the secret "
            "out of that file, or leave the file out of `artifacts` if no later step needs it",
        )
    unset = [name for name in variables if name not in environ or name == "PATH"]
    if unset and steps:
        return Failure(
            Code.MASKED,
            f"'{steps[0].id}' would run without {listing(unset)}, which {variables[unset[0]]} set "
            "and the shards stored masked. Set it in the environment of `merge`: empty, if no "
            "later step needs it",
        )
    return None


def _after_shards(members: Members) -> Iterator[Step]:
    sharded = 0
    for position, step in enumerate(members.steps):
        if members.order.upstream[position] & sharded:
            yield from step.walk()
        elif step.members:
            yield from _after_shards(step.members)
        if step.has_sharded_loop:
            sharded |= 1 << position
