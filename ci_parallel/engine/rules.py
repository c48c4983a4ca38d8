"""`on_result`: the first rule that matches decides."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import reduce

from ci_parallel.core.errors import StepError
from ci_parallel.core.plan import Rule
from ci_parallel.core.results import Result, Status
from ci_parallel.core.structs import replace
from ci_parallel.core.templates.expressions import DottedName
from ci_parallel.core.templates.lookup import Missing, Names, member, plain
from ci_parallel.core.templates.strictness import check_comparable
from ci_parallel.core.templates.views import STATUS_FIELDS, ResultView, with_result
from ci_parallel.core.values import Json


def first_match(rules: Sequence[Rule], result: Result, names: Names) -> Rule | None:
    """Raises StepError."""
    names = with_result(names, result)
    for rule in rules:
        if _matches(rule, names) or (
            _aborts_on_output(rule, result) and _matches_failed_jobs(rule, result, names)
        ):
            return rule
    return None


def abort_of_failed(rules: Sequence[Rule], result: Result, names: Names) -> Rule | None:
    """For a failure that no rule can accept: a rule that aborts on what it printed still holds."""
    for rule in rules:
        with suppress(StepError):  # it may read a part that a failed step lacks
            if first_match([rule], result, names):
                return rule if _aborts_on_output(rule, result) else None
    return None


def _matches(rule: Rule, names: Names) -> bool:
    try:
        if rule.pattern:
            return bool(rule.pattern.search(member(names["result"], "response")))
        if rule.field:
            return _equal(_field(names["result"], rule.field), rule.equals)
    except Missing:
        return False
    return rule.condition.holds(names) if rule.condition else True


def _aborts_on_output(rule: Rule, result: Result) -> bool:
    if not rule.aborts or not rule.condition:
        return rule.aborts and bool(rule.pattern or rule.field)
    paths = _paths_into(rule, result)
    return any("output" in path or STATUS_FIELDS.isdisjoint(path) for path in paths)


def _paths_into(rule: Rule, result: Result) -> Iterator[DottedName]:
    for path in rule.condition.paths if rule.condition else ():
        if path[0] == "result" or path[:2] == ("step", result.step_id):
            yield path


def _matches_failed_jobs(rule: Rule, result: Result, names: Names) -> bool:
    """A group's response and output have a failed member's error, not what it printed."""
    failed = list(_failed_jobs_in(result))
    if rule.pattern:
        return any(_matches(rule, with_result(names, job)) for job in failed)
    if not failed or any("error" in path for path in _paths_into(rule, result)):
        return False
    with suppress(StepError):
        return _matches(rule, with_result(names, _without_errors(result)))
    return False


def _failed_jobs_in(result: Result) -> Iterator[Result]:
    for inner in result.members:
        if inner.is_job and inner.status is Status.FAILED:
            yield inner
        yield from _failed_jobs_in(inner)


def _without_errors(result: Result) -> Result:
    error = None if result.status is Status.FAILED else result.error
    return replace(result, error=error, members=tuple(map(_without_errors, result.members)))


def _field(view: ResultView, path: Sequence[str | int]) -> Json:
    """The output comes first: in a rule, `status` means the one that the job reported."""
    try:
        return reduce(member, path, member(view, "output"))
    except Missing:
        value = reduce(member, path, view)
        return value if isinstance(value, str) else plain(value)


def _equal(left: Json, right: Json) -> bool:
    check_comparable(left, right)
    return left == right and isinstance(left, bool) == isinstance(right, bool)
