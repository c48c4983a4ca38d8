"""Steps that have not started: their announcement, and their results if they never do."""

from collections.abc import Callable
from typing import Any

from ci_parallel.core.events import StepEnded, StepsPlanned
from ci_parallel.core.keys import member_key
from ci_parallel.core.labels import Work
from ci_parallel.core.plan import JobSpec, Step
from ci_parallel.core.results import Item, Kind, Result, Status


def planned_list(
    now: float, key: str, step: Step, items: tuple[Item, ...], *, in_loop: bool
) -> StepsPlanned:
    assert step.members
    steps = step.members.steps
    keys = [member_key(key, member.id) for member in steps]
    kinds = [member.kind for member in steps]
    work = [Work(None, items, one.name.source if one.name else one.first_line) for one in steps]
    jobs = sum(isinstance(member.body, JobSpec) for member in steps)
    return StepsPlanned(now, key, step.kind, keys, jobs, in_loop, kinds=kinds, work=work)


def unstarted_members(
    step: Step,
    key: str,
    status: Status,
    now: float,
    emit: Callable[[StepsPlanned | StepEnded], None],
    in_loop: bool,
    **why: Any,
) -> tuple[Result, ...]:
    """Each gets its one result too."""
    if step.members is None:
        return ()
    emit(planned := planned_list(now, key, step, (), in_loop=in_loop))
    results = []
    for member, inner_key in zip(step.members.steps, planned.keys, strict=True):
        inner = unstarted_members(member, inner_key, status, now, emit, in_loop, **why)
        result = Result(
            key=inner_key,
            step_id=member.id,
            kind=member.kind,
            status=status,
            completed_at=now,
            members=inner,
            first_line=member.first_line,
            **why,
        )
        emit(StepEnded(now, result, key if step.kind is Kind.PARALLEL else None, None, in_loop))
        results.append(result)
    return tuple(results)
