"""Which timings the action keeps for a later run."""

from collections.abc import Iterator
from pathlib import Path

from ci_parallel.core.keys import member_key
from ci_parallel.features.shards.timings import Timings, read_timings, write_timings
from ci_parallel.plan.steps import Loop, Plan, Step


def timed_loops(plan: Plan) -> list[str]:
    """The keys, without indexes, of the loops with `shard: true` or `batch: auto`.

    Timings change the order of a loop's items, and any other loop may depend on its order.
    """
    return [key for step in plan.members.steps for key in _timed_loops_in(step, step.id)]


def _timed_loops_in(step: Step, key: str) -> Iterator[str]:
    if isinstance(loop := step.body, Loop):
        if loop.sharded or loop.batch == "auto":
            yield key
        yield from _timed_loops_in(loop.each, f"{key}[]")
    elif step.members:
        for member in step.members.steps:
            yield from _timed_loops_in(member, member_key(key, member.id))


def renew_timings(file: Path, plan: Plan, run: Path) -> bytes:
    """Adds a run's times to a file of older ones, which may be empty, and returns its content.

    It returns nothing if the run timed no item. Blocks, and raises OSError.
    """
    loops = timed_loops(plan)
    new, older = ((read_timings(path, "")[0] or Timings()).of_loops(loops) for path in (run, file))
    if not new:
        return b""
    new.fill_from(older)
    write_timings(new, file)
    return file.read_bytes()
