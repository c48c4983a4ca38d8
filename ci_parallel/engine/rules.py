"""`on_result`: the first rule that matches decides."""

from collections.abc import Sequence
from functools import reduce

from ci_parallel.core.lookup import Missing, Names, member, plain
from ci_parallel.core.plan import Rule
from ci_parallel.core.values import Json
from ci_parallel.core.views import ResultView, Steps


def first_match(
    rules: Sequence[Rule], step_id: str, view: ResultView, names: Names
) -> tuple[Rule, str | None] | None:
    """The rule and its rendered message. Raises StepError."""
    names = {**names, "result": view, "step": Steps({**names["step"], step_id: view})}
    for rule in rules:
        if _matches(rule, view, names):
            return rule, rule.message.text(names) if rule.message else None
    return None


def _matches(rule: Rule, view: ResultView, names: Names) -> bool:
    try:
        if rule.pattern:
            return bool(rule.pattern.search(member(view, "response")))
        if rule.field:
            return _equal(_field(view, rule.field), rule.equals)
    except Missing:
        return False
    return bool(rule.condition.evaluate(names)) if rule.condition else True


def _field(view: ResultView, path: Sequence[str | int]) -> Json:
    """The output comes first: in a rule, `status` means the one that the job reported."""
    try:
        return reduce(member, path, member(view, "output"))
    except Missing:
        return plain(reduce(member, path, view))


def _equal(left: Json, right: Json) -> bool:
    return left == right and isinstance(left, bool) == isinstance(right, bool)
