"""Expressions: what stands between `{{` and `}}`, and in `if`."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from msgspec import Struct

from ci_parallel.core.errors import NotKnownError, StepError, TemplateError, with_hint
from ci_parallel.core.values import Json
from ci_parallel.templates.lookup import (
    Comparison,
    DottedName,
    Missing,
    Names,
    View,
    member,
    missing_key,
    parse_segment,
    plain,
    split_path,
)
from ci_parallel.templates.strictness import condition

_STATUS_HINT = (
    "write {step}.status, as in `{step}.status == 'completed'`; "
    "it may also be 'failed', 'cancelled' or 'skipped'"
)
_HINTS_BY_FIELD = {
    **dict.fromkeys(("outcome", "conclusion", "result"), _STATUS_HINT),
    "stdout": "write {step}.response",
}

# A dry run puts this key among the names where a variable that is not set may well be set in the
# real run. Reading such a variable is then no error.
UNSET_IS_UNKNOWN = "<unset is unknown>"

STRING_LITERAL = r"""'(?:[^'\\]|\\.)*'|"(?:[^"\\]|\\.)*\""""
KEYWORDS = frozenset({"true", "false", "none", "null", "True", "False", "None", "not"})

_SEGMENT = r"\w+(?:-+\w+)*"
_DOTTED_NAME = re.compile(rf"(?!loop\..*-)[A-Za-z_]\w*(?:\.{_SEGMENT})*")
_STEPS = re.compile(rf"{STRING_LITERAL}|(?<![\w.-])(?P<steps>steps)(?=[.\[])", re.DOTALL)
_HAS_TEST = re.compile(r"\sis\s|\b(select|reject)(attr)?\b")
_TOKEN = re.compile(
    rf"{STRING_LITERAL}|(?<![\w.])(?:\d[\d.]*|loop\.\w+)|\.(?P<name>(?>{_SEGMENT}))(?!\s*\()",
    re.DOTALL,
)


class EvaluationError(TemplateError):
    def __init__(self, expression: "Expression", reason: str, cause: Exception) -> None:
        super().__init__(f"{{{{ {expression.source} }}}}: {reason}")
        self.paths = expression.paths
        self.cause = cause


class Expression(Struct, frozen=True):
    source: str
    # The dotted names it reads, as far as they are fixed. Functions count as names.
    paths: tuple[DottedName, ...]
    function: Callable[[Names], Json]
    comparisons: tuple[Comparison, ...] = ()

    def evaluate(self, names: Names) -> Json:
        try:
            return self.function(names)
        except (Missing, TemplateError) as error:
            if UNSET_IS_UNKNOWN in names:
                self._check_variables(names)
            reason = self._explained(str(error), names)
            if (
                isinstance(error, Missing)
                and _HAS_TEST.search(self.source)
                and "default(" not in reason
            ):
                hint = "if it may be absent, test `is defined` first, or use `| default(…)`"
                reason = with_hint(reason, hint)
            raise EvaluationError(self, reason, error) from None

    def holds(self, names: Names) -> bool:
        """Evaluate the expression as a condition. Raises StepError."""
        value = self.evaluate(names)
        try:
            return bool(condition(value))
        except TemplateError as error:
            raise EvaluationError(self, str(error), error) from None

    def _check_variables(self, names: Names) -> None:
        """Raise NotKnownError if the expression reads a variable that is not set."""
        for path in self.paths:
            depth, parent, missing = _first_missing(names, path)
            if missing and path[0] in ("env", "github") and isinstance(parent, dict):
                raise NotKnownError(f"{spelled(path[: depth + 1])} is not set")

    def _explained(self, reason: str, names: Names) -> str:
        """The reason for a failure, with a hint if it is a path that a workflow would accept."""
        for path in self.paths:
            depth, parent, missing = _first_missing(names, path)
            if missing is None or str(missing) != reason:
                continue
            if isinstance(parent, View) and not isinstance(parent, dict):
                if hint := hint_for_result_field(spelled(path[:depth]), path[depth]):
                    return f"'{path[depth]}' is not defined; {hint}"
            elif hint := hint_for_optional(path, depth):
                return f"{reason} Or, {hint}" if reason.endswith("?") else f"{reason}; {hint}"
        return reason

    def reads(self, *names: str) -> bool:
        return any(path[0] in names for path in self.paths)


@lru_cache(maxsize=1024)
def parse_expression(source: str) -> Expression:
    source = normalize(source).strip()
    if _DOTTED_NAME.fullmatch(source) and source not in KEYWORDS:
        # Most expressions are this simple, and need neither Jinja2's import nor its call cost.
        path = split_path(source)
        return Expression(source, (path,), lambda names: _follow(names, path))

    from ci_parallel.templates.jinja import compile_expression

    return Expression(source, *compile_expression(_TOKEN.sub(_as_subscript, source)))


def normalize(source: str) -> str:
    """Replace `steps.`, as workflows write it, by `step.`."""
    return _STEPS.sub(lambda token: "step" if token["steps"] else token[0], source)


def _as_subscript(token: re.Match[str]) -> str:
    """`.unit-tests` becomes `['unit-tests']`, so that it is neither a method nor a subtraction."""
    return f"[{parse_segment(token['name'])!r}]" if token["name"] else token[0]


def _first_missing(names: Names, path: DottedName) -> tuple[int, Any, Missing | None]:
    """How many of the names can be followed, the value that they lead to, and what stops it."""
    value: Any = dict(names)
    for depth, name in enumerate(path):
        try:
            value = member(value, name)
        except Missing as missing:
            return depth, value, missing
        except StepError:  # a stored text that cannot be read, which needs no hint
            break
    return len(path), value, None


def _follow(names: Names, path: DottedName) -> Json:
    root = str(path[0])
    if root not in names:
        raise missing_key(root, names)
    value: Any = names[root]
    for name in path[1:]:
        value = member(value, name)
    return plain(value)


# Hints for names that a GitHub workflow would understand, or would read as an empty string.


def hint_for_result_field(step: str, name: object) -> str | None:
    """The hint for reading `name`, which is not a field, from the result that `step` spells."""
    hint = _HINTS_BY_FIELD.get(str(name))
    return hint and hint.format(step=step)


def hint_for_optional(path: Sequence[str | int], missing_at: int) -> str | None:
    """The hint for a path that is spelled correctly, but whose value may be absent."""
    parent = tuple(path[:missing_at])
    is_output = len(parent) > 2 and parent[0] == "step" and parent[-1] == "outputs"
    if is_output or parent == ("env",) or parent[:2] == ("github", "event"):
        # Without the parentheses, a method after it would be read as part of the filter.
        start = "set it, or " if parent == ("env",) else ""
        return f"{start}if it may be absent, write `({spelled(path)} | default(''))`"
    return None


def spelled(path: Sequence[str | int]) -> str:
    """The path as it is written in an expression."""
    root, *names = path
    return str(root) + "".join(
        f".{name}" if re.fullmatch(r"\w+(-+\w+)*", str(name)) else f"[{name!r}]" for name in names
    )
