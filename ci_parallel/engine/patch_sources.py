"""Finds the patches that an `apply` is to merge."""

from collections.abc import Iterator, Mapping, Sequence

from msgspec import Struct

from ci_parallel.core.errors import TemplateError
from ci_parallel.core.plan import Apply, Step
from ci_parallel.core.results import Changes, Kind, Result, Status
from ci_parallel.core.structs import replace
from ci_parallel.core.templates.lookup import Names
from ci_parallel.core.templates.views import results_in
from ci_parallel.core.values import Json, describe

_LISTS = (Kind.STEPS, Kind.PLAN)
# The id of each loop, with the name of its item.
_Variables = Sequence[tuple[str, str]]


class Source(Struct, frozen=True):
    """A worktree step, or a group with one in it that did not complete."""

    result: Result
    # The names of the loops around it, for a commit's message.
    names: Mapping[str, Json]
    item: Json

    @property
    def patch(self) -> Changes | None:
        """None unless it completed, and changed something."""
        changes = self.result.changes
        is_completed = self.result.status is Status.COMPLETED
        return changes if is_completed and changes and changes.files else None

    @property
    def label(self) -> str:
        is_short = isinstance(self.item, str) and len(self.item) <= 80
        return f"{self.result.key} ({self.item})" if is_short else self.result.key


def find_sources(spec: Apply, names: Names) -> list[Source]:
    """Each once, in input order, except that those it was made on come first. Raises StepError."""
    steps = results_in(names["step"])
    known = {
        source.result.key: source
        for step in steps.values()
        for source in _walk(Source(step, {}, None), spec.variables)
    }
    if isinstance(spec.source, str):
        found = list(_sources_in(Source(steps[spec.source], {}, None), spec.variables))
    else:
        value = spec.source.value(names)
        found = [_picked(one, known) for one in (value if isinstance(value, list) else [value])]
    ordered: dict[str, Source] = {}
    for source in found:
        after = source.patch.after if source.patch else ()
        ordered |= {key: known[key] for key in after if key in known and key not in ordered}
        ordered[source.result.key] = source
    return list(ordered.values())


def leaves_patches(step: Step) -> bool:
    """Whether it has a worktree whose patch it does not itself apply."""
    has_apply = any(inner.kind is Kind.APPLY for inner in step.walk())
    return bool(step.worktree) or (any(inner.worktree for inner in step.walk()) and not has_apply)


def patches_in(result: Result) -> dict[str, Changes]:
    """By key: those that an `apply` of the step would merge."""
    sources = _sources_in(Source(result, {}, None), ())
    return {source.result.key: source.patch for source in sources if source.patch}


def _sources_in(source: Source, variables: _Variables) -> Iterator[Source]:
    result = source.result
    # A patch must not get past a later step of its own list that failed, such as a review.
    is_unfinished = result.status is not Status.COMPLETED
    if _has_worktree(result) or not result.members or (is_unfinished and result.kind in _LISTS):
        if _has_worktree(result) or result.status is Status.FAILED:
            yield source
        return
    for member in _members_of(source, variables):
        if not result.winners or member.result.key in result.winners:
            yield from _sources_in(member, variables)


def _has_worktree(result: Result) -> bool:
    return result.changes is not None and result.rounds is not None


def _walk(source: Source, variables: _Variables) -> Iterator[Source]:
    yield source
    for member in _members_of(source, variables):
        yield from _walk(member, variables)


def _members_of(source: Source, variables: _Variables) -> Iterator[Source]:
    group = source.result
    for member in group.members:
        if group.kind is Kind.FOR_EACH and member.item:
            position, item = member.item.position, member.item.value
            total = len(group.members) + len(group.unstarted.positions if group.unstarted else ())
            names = {name: item for loop, name in variables if loop == group.step_id}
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
