"""Compares the items of a matrix by the values of each axis."""

from collections.abc import Sequence
from statistics import median

from ci_parallel.core.attempts import Usage, total_usage
from ci_parallel.core.labels import NAMING_KEYS
from ci_parallel.core.results import AxisFigures, ByAxis, Result, Status, jobs_in
from ci_parallel.core.values import Json, to_text

# An axis with more values holds the cases, and not the things that are compared.
MOST_VALUES = 12


def by_axis(axes: Sequence[str], members: Sequence[Result]) -> ByAxis:
    """A matrix that has only `include` has no `axes`, so each of its keys counts as one."""
    rows = [
        (member.item.value, member)
        for member in members
        if member.item and isinstance(member.item.value, dict)
    ]
    axes = axes or list(dict.fromkeys(axis for row, _ in rows for axis in row))
    return {axis: figures for axis in axes if (figures := _figures_by_value(axis, rows))}


def _figures_by_value(axis: str, rows: Sequence[tuple[Json, Result]]) -> dict[str, AxisFigures]:
    values: dict[str, Json] = {}
    members: dict[str, list[Result]] = {}
    for row, member in rows:
        if axis in row:
            text = to_text(row[axis])
            values[text] = row[axis]
            members.setdefault(text, []).append(member)
            if len(values) > MOST_VALUES:
                return {}
    names = [_name_of(value) or text for text, value in values.items()]
    names = names if len(set(names)) == len(names) else list(values)
    return dict(zip(names, map(_figures_of, members.values()), strict=True))


def _name_of(value: Json) -> str | None:
    keys = NAMING_KEYS if isinstance(value, dict) else ()
    return next((to_text(value[key]) for key in keys if key in value), None)


def _figures_of(members: Sequence[Result]) -> AxisFigures:
    """An item has not passed if it was cancelled, or if a failure within it was tolerated."""
    counted = list(filter(_has_verdict, members))
    passed = sum(map(_has_passed, counted))
    # An item's own time would include its waits for a slot, and lack the time of reused jobs.
    times = [
        sum(job.duration_ms or 0 for job in jobs_in([member]))
        for member in counted
        if member.status is not Status.CANCELLED
    ]
    usages = [job.usage for job in jobs_in(counted) if job.usage]
    usage = total_usage(usages) or Usage()
    has_unpriced = any(each.tokens and each.cost_usd is None for each in usages)
    return {
        "total": len(counted),
        "passed": passed,
        "cancelled": len(counted) - len(times),
        "pass_rate": passed / len(counted) if counted else None,
        "median_ms": round(median(times)) if times else None,
        "tokens": usage.tokens,
        "cost_usd": None if has_unpriced else usage.cost_usd,
    }


def _has_passed(item: Result) -> bool:
    return item.status is Status.COMPLETED and not any(item.failures())


def _has_verdict(item: Result) -> bool:
    """An item that ran in part has not passed yet, since its check may be among the rest."""
    return item.status is not Status.SKIPPED and not (item.is_partial and _has_passed(item))
