"""`on_result`, `assert` and `until`: what a plan says about a result."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import reduce

from ci_parallel.core.errors import Code, StepError, TemplateError
from ci_parallel.core.results import Result, Status
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, describe, to_text
from ci_parallel.plan.steps import Assertion, Rule
from ci_parallel.templates.expressions import STRING_LITERAL, Expression, parse_expression, spelled
from ci_parallel.templates.lookup import DottedName, Missing, Names, member, plain
from ci_parallel.templates.strictness import check_comparable
from ci_parallel.templates.views import STATUS_FIELDS, ResultView, with_result

Redact = Callable[[str], str]

_LONGEST_VALUE = 200
_TOKEN = re.compile(
    rf"{STRING_LITERAL}|(?P<open>[(\[{{])|(?P<close>[)\]}}])"
    r"|(?P<operator>[=!<>]=|[<>]|(?<![\w.-])(?:not\s+in|in|and|or|not)(?![\w-]))",
    re.DOTALL,
)
_CONSTANT = re.compile(rf"{STRING_LITERAL}|-?[\d.]+|true|false|null|none|\[\]|")


# `on_result`: the first rule that matches decides.


def first_match(rules: Sequence[Rule], result: Result, names: Names) -> Rule | None:
    """Returns the first `on_result` rule that matches. Raises StepError."""
    names = with_result(names, result)
    for rule in rules:
        if _matches(rule, names) or (
            _aborts_on_output(rule, result) and _matches_failed_jobs(rule, result, names)
        ):
            return rule
    return None


def abort_of_failed(rules: Sequence[Rule], result: Result, names: Names) -> Rule | None:
    """Finds a rule that aborts on the output of a step whose failure no rule can accept."""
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
    """Whether the rule aborts on what the step printed, and not merely on its status."""
    if not rule.aborts or not rule.condition:
        return rule.aborts and bool(rule.pattern or rule.field)
    paths = _paths_into(rule, result)
    return any("output" in path or STATUS_FIELDS.isdisjoint(path) for path in paths)


def _paths_into(rule: Rule, result: Result) -> Iterator[DottedName]:
    for path in rule.condition.paths if rule.condition else ():
        if path[0] == "result" or path[:2] == ("step", result.step_id):
            yield path


def _matches_failed_jobs(rule: Rule, result: Result, names: Names) -> bool:
    """Tries the rule on what a group's failed jobs printed.

    The group's own response and output hold only the errors of those jobs.
    """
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
    """Looks in the output first, so that a rule's `status` means the one that the job reported."""
    try:
        return reduce(member, path, member(view, "output"))
    except Missing:
        value = reduce(member, path, view)
        return value if isinstance(value, str) else plain(value)


def _equal(left: Json, right: Json) -> bool:
    check_comparable(left, right)
    return left == right and isinstance(left, bool) == isinstance(right, bool)


# `assert` and `until`: expressions that must be true, and why one is not.


def check_assertions(assertions: Sequence[Assertion], names: Names, redact: Redact) -> None:
    """Raises StepError for the first assertion that is false."""
    for assertion in assertions:
        expression, message = assertion.expression, assertion.message
        if not is_true(expression, names):
            reason = why_false(expression, names, redact)
            text = f"{message.text(names)}: {reason}" if message else reason
            raise StepError(Code.ASSERTION_FAILED, text)


def is_true(expression: Expression, names: Names) -> bool:
    """Only a boolean counts: the string "false" would otherwise pass. Raises StepError."""
    value = expression.evaluate(names)
    if not isinstance(value, bool):
        raise TemplateError(
            f"`{expression.source}` gives {describe(value)}, not true or false; "
            "compare it with something, as in `… == 0` or `… | length > 0`"
        )
    return value


def why_false(expression: Expression, names: Names, redact: Redact) -> str:
    """Says that the expression is false, and gives the values of its operands."""
    values = _values(_operands(expression.source), names)
    if not values:
        values = _values(map(spelled, expression.paths), names)
    values.pop(expression.source, None)
    shown = [f"{source} is {_shown(value, redact)}" for source, value in values.items()]
    return "; ".join([f"`{expression.source}` is false", *shown])


def _operands(source: str) -> Iterator[str]:
    """Yields the text between the outermost comparisons and logical operators, if there are any."""
    depth = start = 0
    for token in _TOKEN.finditer(source):
        depth += bool(token["open"]) - bool(token["close"])
        if token["operator"] and not depth:
            yield source[start : token.start()].strip()
            start = token.end()
    if start:
        yield source[start:].strip()


def _values(sources: Iterator[str], names: Names) -> dict[str, Json]:
    values = {}
    for source in sources:
        with suppress(StepError):  # as on the far side of an `and`, which was never evaluated
            if not _CONSTANT.fullmatch(source):
                values[source] = parse_expression(source).evaluate(names)
    return values


def _shown(value: Json, redact: Redact) -> str:
    text = redact(to_text(value))
    text = text if len(text) <= _LONGEST_VALUE else f"{text[:_LONGEST_VALUE]}…"
    return repr(text) if isinstance(value, str) else text
