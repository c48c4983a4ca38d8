"""Jinja2's sandboxed expression language, taught our rules for names and undefined values."""

import math
import posixpath
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

from jinja2 import (
    ChainableUndefined,
    StrictUndefined,
    TemplateSyntaxError,
    Undefined,
    nodes,
    pass_context,
)
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.core.errors import TemplateError
from ci_parallel.core.expressions import Path
from ci_parallel.core.files import FILES
from ci_parallel.core.lookup import Missing, Names, View, member
from ci_parallel.core.values import Json, did_you_mean, parse_json, to_text


class _Undefined(ChainableUndefined, StrictUndefined):
    """An error wherever it is used, but `a.b.c | default(…)` gets as far as the filter."""

    __slots__ = ()


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**"})

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, Undefined):
            return obj
        try:
            return member(obj, argument)
        except Missing as missing:
            return self.undefined(hint=str(missing))

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        # Python would work for minutes on these, and no timeout could interrupt it.
        if operator == "**" and abs(right) > 1024:
            raise ValueError("the power is too large")
        for sequence, times in ((left, right), (right, left)):
            repeats = isinstance(sequence, str | list) and isinstance(times, int)
            if repeats and len(sequence) * times > MAX_TEXT_BYTES:
                raise ValueError("the result is too large")
        return super().call_binop(context, operator, left, right)


def _to_json(value: Any) -> Json:
    if isinstance(value, Undefined):
        value._fail_with_undefined_error()
    if isinstance(value, str):
        return str(value)  # not Markup, which would escape what is added to it
    if isinstance(value, float) and not math.isfinite(value):
        raise ValueError(f"{value} is not a JSON number")
    if value is None or isinstance(value, int | float):
        return value
    if isinstance(value, View):
        return value._plain()
    if isinstance(value, dict):
        return {to_text(key): _to_json(item) for key, item in value.items()}
    if isinstance(value, Iterable) and not isinstance(value, bytes):
        return [_to_json(item) for item in value]
    raise ValueError("the result is not data (a function needs its parentheses)")


def _flatten(values: Any) -> Iterator[Any]:
    if isinstance(values, str | dict):
        raise ValueError("flatten takes a list")
    for value in values:
        if isinstance(value, list | tuple | Iterator):
            yield from _flatten(value)
        else:
            yield value


def _fromjson(value: Any) -> Json:
    try:
        return parse_json(value) if isinstance(value, str) else _to_json(value)
    except ValueError as error:
        raise ValueError(f"fromjson was given text that is not JSON: {error}") from None


def _text(value: Any) -> str:
    return to_text(_to_json(value))


def _basename(path: Any) -> str:
    return posixpath.basename(_text(path).rstrip("/"))


@pass_context
def _read(context: Context, path: Any) -> str:
    text: str = context[FILES].read(_text(path))
    return text


_environment = _Environment(undefined=_Undefined, optimized=False)
_environment.globals = {"range": _environment.globals["range"], "null": None}
_environment.filters.update(
    flatten=lambda values: list(_flatten(values)),
    fromjson=_fromjson,
    # Jinja2's own escapes for HTML, and knows nothing of views.
    tojson=lambda value: to_text([_to_json(value)])[1:-1],
    string=_text,
    basename=_basename,
    dirname=lambda path: posixpath.dirname(_text(path).rstrip("/")),
    stem=lambda path: posixpath.splitext(_basename(path))[0],
    read=_read,
)


def _as_list(function: Callable[..., Any]) -> Callable[..., Any]:
    @pass_context
    def listed(*args: Any, **kwargs: Any) -> list[Any]:
        return list(function(*args, **kwargs))

    return listed


# As generators these would have no `length`, and would be true even when empty.
for _name in ("map", "select", "reject", "selectattr", "rejectattr"):
    _environment.filters[_name] = _as_list(_environment.filters[_name])


def compile_expression(source: str) -> tuple[tuple[Path, ...], Callable[[Names], Json]]:
    """The names that the expression reads, and a function that evaluates it."""
    try:
        parser = Parser(_environment, source, state="variable")
        tree = parser.parse_expression()
        if not parser.stream.eos:
            raise TemplateError("text follows the end of the expression")
        _check_filters(nodes.Output([tree]))
    except TemplateSyntaxError as error:
        reason = str(error.message).replace("end of template", "end of the expression")
        raise TemplateError(reason) from None
    except (RecursionError, ValueError):
        raise TemplateError("the expression is too long or too deeply nested") from None

    # Compiling costs more than all the rest of loading, and `validate` has no need of it.
    compiled = cache(lambda: _environment.compile_expression(source, undefined_to_none=False))

    def evaluate(names: Names) -> Json:
        try:
            return _to_json(compiled()(names))
        except Exception as error:  # filters and operators can raise anything
            raise TemplateError(str(error) or type(error).__name__) from None

    return tuple(path for path in _paths(tree) if path[0] not in _environment.globals), evaluate


def _check_filters(tree: nodes.Node) -> None:
    for kind, known in ((nodes.Filter, _environment.filters), (nodes.Test, _environment.tests)):
        for node in tree.find_all(kind):
            name = node.name
            if name not in known:
                guess = did_you_mean(name, known)
                noun = kind.__name__.lower()
                raise TemplateError(
                    f"there is no {noun} '{name}'" + (f"; {guess}" if guess else "")
                )


def _paths(node: nodes.Node) -> Iterator[Path]:
    tail: list[str | int] = []
    while isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        tail.insert(0, node.arg.value)
        node = node.node
    if isinstance(node, nodes.Name):
        yield (node.name, *tail)
    for child in node.iter_child_nodes():
        yield from _paths(child)
