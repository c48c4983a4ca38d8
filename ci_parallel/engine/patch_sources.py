"""Finds the patches that an `apply` is to merge."""

from collections.abc import Iterator, Mapping

from msgspec import Struct

from ci_parallel.core.errors import TemplateError
from ci_parallel.core.plan import Apply
from ci_parallel.core.results import Kind, Result, Status
from ci_parallel.core.structs import replace
from ci_parallel.core.templates.lookup import Names
from ci_parallel.core.templates.views import results_in
from ci_parallel.core.values import Json, describe

_LISTS = (Kind.STEPS, Kind.PLAN)


class Source(Struct, frozen=True):
    """A worktree step, or a group with one in it that did not complete."""

    result: Result
    # The names of the loops around it, for a commit's message.
    names: Mapping[str, Json]
    item: Json

    @property
    def label(self) -> str:
        is_short = isinstance(self.item, str) and len(self.item) <= 80
        return f"{self.result.key} ({self.item})" if is_short else self.result.key


def find_sources(spec: Apply, names: Names) -> list[Source]:
    """In input order, each once. Raises StepError."""
    steps = results_in(names["step"])
    if isinstance(spec.source, str):
        found = list(_sources_in(Source(steps[spec.source], {}, None), spec))
    else:
        known = {
            source.result.key: source
            for step in steps.values()
            for source in _walk(Source(step, {}, None), spec)
        }
        value = spec.source.value(names)
        found = [_picked(one, known) for one in (value if isinstance(value, list) else [value])]
    return list({source.result.key: source for source in found}.values())


def _sources_in(source: Source, spec: Apply) -> Iterator[Source]:
    result = source.result
    # A patch must not get past a later step of its own list that failed, such as a review.
    is_unfinished = result.status is not Status.COMPLETED
    if _has_worktree(result) or not result.members or (is_unfinished and result.kind in _LISTS):
        if _has_worktree(result) or result.status is Status.FAILED:
            yield source
        return
    for member in _members_of(source, spec):
        if not result.winners or member.result.key in result.winners:
            yield from _sources_in(member, spec)


def _has_worktree(result: Result) -> bool:
    return result.changes is not None and result.rounds is not None


def _walk(source: Source, spec: Apply) -> Iterator[Source]:
    yield source
    for member in _members_of(source, spec):
        yield from _walk(member, spec)


def _members_of(source: Source, spec: Apply) -> Iterator[Source]:
    group = source.result
    for member in group.members:
        if group.kind is Kind.FOR_EACH and member.item:
            position, item = member.item.position, member.item.value
            total = len(group.members) + len(group.unstarted.positions if group.unstarted else ())
            names = {name: item for loop, name in spec.variables if loop == group.step_id}
            names["loop"] = {"index": position, "total": total}
            yield Source(member, {**source.names, **names}, item)
        else:
            yield replace(source, result=member)


def _picked(value: Json, known: Mapping[str, Source]) -> Source:
    key = value.get("key") if isinstance(value, dict) else None
    if not isinstance(key, str) or key not in known:
        raise TemplateError(
            f"`from` must give results of worktree steps, not {describe(value)}; "
            'write it as in "{{ step.ID.completed[0] }}"'
        )
    result = known[key].result
    if result.status is not Status.COMPLETED:
        raise TemplateError(f"`from` gives {key}, which is {result.status}")
    if not _has_worktree(result):
        raise TemplateError(f"`from` gives {key}, which has no `worktree`")
    return known[key]
