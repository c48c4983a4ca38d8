"""`assert` and `until`: expressions that must be true, and why one is not."""

import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

from ci_parallel.core.errors import Code, StepError, TemplateError
from ci_parallel.core.plan import Assertion
from ci_parallel.core.templates.expressions import STRING_LITERAL, Expression, parse_expression
from ci_parallel.core.templates.lookup import Names
from ci_parallel.core.templates.workflow_hints import spelled
from ci_parallel.core.values import Json, describe, to_text

Redact = Callable[[str], str]

_LONGEST_VALUE = 200
_TOKEN = re.compile(
    rf"{STRING_LITERAL}|(?P<open>[(\[{{])|(?P<close>[)\]}}])"
    r"|(?P<operator>[=!<>]=|[<>]|(?<![\w.-])(?:not\s+in|in|and|or|not)(?![\w-]))",
    re.DOTALL,
)
_CONSTANT = re.compile(rf"{STRING_LITERAL}|-?[\d.]+|true|false|null|none|\[\]|")


def check_assertions(assertions: Sequence[Assertion], names: Names, redact: Redact) -> None:
    """Raises StepError for the first that is false."""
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
    values = _values(_operands(expression.source), names)
    if not values:
        values = _values(map(spelled, expression.paths), names)
    values.pop(expression.source, None)
    shown = [f"{source} is {_shown(value, redact)}" for source, value in values.items()]
    return "; ".join([f"`{expression.source}` is false", *shown])


def _operands(source: str) -> Iterator[str]:
    """What stands between the outermost comparisons and logical operators, if there are any."""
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


def reads_changes(assertion: Assertion) -> bool:
    return any("changes" in path[1:3] for path in assertion.expression.paths)
