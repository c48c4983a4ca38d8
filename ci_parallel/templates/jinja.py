"""Jinja2's sandboxed expression language, with our rules for names and undefined values."""

import json
import math
import posixpath
from collections.abc import Callable, Iterable, Iterator
from functools import cache, wraps
from typing import Any

from jinja2 import (
    ChainableUndefined,
    StrictUndefined,
    TemplateSyntaxError,
    Undefined,
    nodes,
    pass_context,
    pass_environment,
    pass_eval_context,
)
from jinja2.compiler import CodeGenerator, Frame
from jinja2.filters import do_float, do_int, do_urlencode, do_xmlattr, make_attrgetter, sync_do_sum
from jinja2.nodes import EvalContext
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import MAX_RANGE, ImmutableSandboxedEnvironment

from ci_parallel.core.errors import MaskedError, NotKnownError, TemplateError
from ci_parallel.core.files import FILES
from ci_parallel.core.values import Json, describe, did_you_mean, parse_json, to_text
from ci_parallel.templates.expressions import Comparison, DottedName, split_path
from ci_parallel.templates.filters import (
    ALLOWANCE,
    Allowance,
    Formatter,
    as_text,
    join,
    percent_format,
    to_json,
)
from ci_parallel.templates.lookup import Missing, Names, member
from ci_parallel.templates.strictness import FALLBACKS, check_comparable, compare, condition

_EQUALITY_TESTS = frozenset({"==", "eq", "equalto", "!=", "ne", "in"})

# Jinja2's filters that would call Python's `str` on what they are given.
_TEXT_FILTERS = frozenset(
    {"capitalize", "lower", "title", "upper", "center", "indent", "trim", "replace", "format"}
    | {"e", "escape", "forceescape", "safe", "striptags", "urlize", "wordcount", "wordwrap"}
)
_TAKE_UNDEFINED = frozenset({"default", "d", "is defined", "is undefined"})
# The tests that stand for each operator.
_COMPARISONS = {
    "eq": ("==", "eq", "equalto"),
    "ne": ("!=", "ne"),
    "lt": ("<", "lt", "lessthan"),
    "lteq": ("<=", "le"),
    "gt": (">", "gt", "greaterthan"),
    "gteq": (">=", "ge"),
    "in": ("in",),
}
_NO_DEFAULT = object()


# What an expression compares with fixed strings, read from Jinja2's syntax tree.


def find_comparisons(tree: nodes.Node) -> Iterator[Comparison]:
    """The first element of a list stands for all of them."""
    for subject, test, operand in _tests_in(tree):
        is_list = isinstance(operand, nodes.List | nodes.Tuple)
        if subject and test in _EQUALITY_TESTS and is_list == (test == "in"):
            for node in operand.iter_child_nodes() if is_list else [operand]:
                if (text := _string(node)) is not None:
                    yield subject, text


def find_fallbacks(tree: nodes.Node) -> Iterator[str]:
    """The strings that `default`, `or` and `if … else` may give in place of another value."""
    branches: list[nodes.Node | None] = [node.right for node in tree.find_all(nodes.Or)]
    for choice in tree.find_all(nodes.CondExpr):
        branches += [choice.expr1, choice.expr2]
    for call in tree.find_all(nodes.Filter):
        if call.name in ("default", "d") or (call.args and _string(call.args[0]) == "default"):
            branches += call.args
        branches += [named.value for named in call.kwargs if str(named.key).startswith("default")]
    for branch in filter(None, branches):
        values = [pair.value for pair in branch.items] if isinstance(branch, nodes.Dict) else []
        yield from (text for text in map(_string, [branch, *values]) if text is not None)


def _tests_in(tree: nodes.Node) -> Iterator[tuple[DottedName, str | None, nodes.Node]]:
    for comparison in tree.find_all(nodes.Compare):
        left, operator, right = comparison.expr, comparison.ops[0].op, comparison.ops[0].expr
        yield _path(left), "in" if operator == "notin" else operator, right
        if operator in ("eq", "ne"):
            yield _path(right), operator, left
    for test in tree.find_all(nodes.Test):
        if test.args:
            yield _path(test.node), test.name, test.args[0]
    for call in tree.find_all(nodes.Filter):
        if call.name in ("selectattr", "rejectattr") and len(call.args) == 3:
            attribute, name, operand = call.args
            if (path := _path(call.node)) and (dotted := _string(attribute)):
                yield (*path, 0, *split_path(dotted)), _string(name), operand


def _path(node: nodes.Node | None) -> DottedName:
    """Empty for anything but a dotted name."""
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        parent = _path(node.node)
        return parent and (*parent, node.arg.value)
    return (node.name,) if isinstance(node, nodes.Name) else ()


def _string(node: nodes.Node) -> str | None:
    return node.value if isinstance(node, nodes.Const) and isinstance(node.value, str) else None


# Jinja2's sandboxed expression language, with our rules for names and undefined values.


class _Undefined(ChainableUndefined, StrictUndefined):
    """An error wherever it is used, but `a.b.c | default(…)` gets as far as the filter."""

    __slots__ = ()


def _check_defined(values: Iterable[Any]) -> None:
    for value in values:
        if isinstance(value, Undefined):
            value._fail_with_undefined_error()


def _compare(left: Any, *names_and_operands: Any) -> bool:
    """A chain such as `a < b <= c`."""
    names, operands = names_and_operands[::2], (left, *names_and_operands[1::2])
    _check_defined(operands)
    return all(map(compare, operands, names, operands[1:]))


class _CodeGenerator(CodeGenerator):
    def visit_Concat(self, node: nodes.Concat, frame: Frame) -> None:  # noqa: N802
        """Unlike the other operators, `~` cannot be intercepted."""
        self.write("environment.join_as_text(")
        self.visit(nodes.List(node.nodes), frame)
        self.write(")")

    def visit_Compare(self, node: nodes.Compare, frame: Frame) -> None:  # noqa: N802
        self.write("environment.compare(")
        self.visit(node.expr, frame)
        for operand in node.ops:
            self.write(f", {operand.op!r}, ")
            self.visit(operand.expr, frame)
        self.write(")")

    def visit_Not(self, node: nodes.UnaryExpr, frame: Frame) -> None:  # noqa: N802
        self._write_code(frame, "(not environment.condition(", node.node, "))")

    def visit_And(self, node: nodes.BinExpr, frame: Frame) -> None:  # noqa: N802
        """`or` needs no such check, since it passes a true value on to whatever tests it."""
        self._write_code(frame, "(environment.condition(", node.left, ") and ", node.right, ")")

    def visit_CondExpr(self, node: nodes.CondExpr, frame: Frame) -> None:  # noqa: N802
        otherwise = node.expr2 or "environment.undefined('the `if` is false, and has no `else`')"
        self._write_code(
            frame,
            "(",
            node.expr1,
            " if environment.condition(",
            node.test,
            ") else ",
            otherwise,
            ")",
        )

    def _write_code(self, frame: Frame, *parts: str | nodes.Node) -> None:
        for part in parts:
            if isinstance(part, str):
                self.write(part)
            else:
                self.visit(part, frame)


class _Environment(ImmutableSandboxedEnvironment):
    code_generator_class = _CodeGenerator
    intercepted_binops = frozenset({"*", "**", "+", "%"})
    join_as_text = staticmethod(join)
    compare = staticmethod(_compare)
    condition = staticmethod(condition)

    def getitem(self, obj: Any, argument: Any) -> Any:
        if isinstance(obj, Undefined):
            return obj
        try:
            return member(obj, argument)
        except Missing as missing:
            return _undefined_for(missing)

    def call_binop(self, context: Context, operator: str, left: Any, right: Any) -> Any:
        if operator == "%" and isinstance(left, str):
            return percent_format(left, right)
        if operator == "%" and isinstance(left, bytes):
            raise ValueError("only a string can be a format")
        ALLOWANCE.get().before_operator(operator, left, right)
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        allowance = ALLOWANCE.get()
        if isinstance(function, Undefined):
            function._fail_with_undefined_error()
        name, subject = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        args = tuple(map(_unrolled, args))
        if name == "join" and isinstance(subject, str) and len(args) == 1:
            return join(args[0], subject)
        if name == "join" and isinstance(subject, bytes):
            raise ValueError("only a string can join a list")
        call = super().call
        return allowance.call(
            name, subject, lambda: call(context, function, *args, **kwargs), args, kwargs
        )

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if super().wrap_str_format(value) is None:
            return None
        template, formatter = value.__self__, Formatter(self)
        if value.__name__ == "format_map":
            return lambda mapping: formatter.vformat(template, (), mapping)
        return lambda *args, **kwargs: formatter.vformat(template, args, kwargs)


def _undefined_for(missing: Missing) -> Undefined:
    """Using it raises that very exception, which knows the name and where it was looked for."""
    return _Undefined("missing", exc=lambda _: missing)  # type: ignore[arg-type]


def _unrolled(value: Any) -> Any:
    """A generator as a list, whose cost can be estimated."""
    return list(value) if isinstance(value, Iterator) else value


def _range(*args: int) -> range:
    numbers = range(*args)
    if numbers[MAX_RANGE:]:
        raise ValueError(f"the range is too large: it may have {MAX_RANGE:,} numbers")
    return numbers


@pass_environment
def _join(environment: _Environment, values: Any, d: Any = "", attribute: Any = None) -> str:
    if attribute is not None:
        values = map(make_attrgetter(environment, attribute), values)
    return join(values, d)


@pass_environment
def _sum(environment: _Environment, values: Any, attribute: Any = None, start: Any = 0) -> Any:
    def timed() -> Iterator[Any]:
        # Summing lists takes quadratic time.
        for value in values:
            ALLOWANCE.get().check_time()
            yield value

    return sync_do_sum(environment, timed(), attribute, start)


def _format(template: str, *args: Any, **kwargs: Any) -> str:
    if args and kwargs:
        raise ValueError("format takes positional or named values, not both")
    return percent_format(template, kwargs or args)


def _urlencode(value: Any) -> str:
    if isinstance(value, str) or not isinstance(value, Iterable):
        return do_urlencode(as_text(value))
    pairs = value.items() if isinstance(value, dict) else value
    return do_urlencode([(as_text(key), as_text(item)) for key, item in pairs])


@pass_eval_context
def _xmlattr(context: EvalContext, mapping: Any, autospace: bool = True) -> str:
    given = {
        key: as_text(value)
        for key, value in mapping.items()
        if value is not None and not isinstance(value, Undefined)
    }
    return do_xmlattr(context, given, autospace)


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
        return parse_json(value) if isinstance(value, str) else to_json(value)
    except ValueError as error:
        raise ValueError(f"fromjson was given text that is not JSON: {error}") from None


def _to_number(name: str, convert: Callable[..., Any]) -> Callable[..., Any]:
    """Jinja2's `int` and `float` give 0 for what is not a number."""

    def to_number(value: Any, default: Any = _NO_DEFAULT, *args: Any, **kwargs: Any) -> Any:
        number = convert(value, default, *args, **kwargs)
        if isinstance(number, float) and not math.isfinite(number):
            number = default
        if number is _NO_DEFAULT:
            raise ValueError(
                f"{describe(to_json(value))} is not a number; fix the value, "
                f"or give a default, as in `| {name}(0)`"
            )
        return number

    return to_number


def _testing_truth(function: Callable[..., Any], test_at: int) -> Callable[..., Any]:
    """Without a test's name at `test_at`, a filter such as `select` tests each value's truth."""

    @wraps(function)
    def selecting(context: Context, values: Any, *args: Any, **kwargs: Any) -> Any:
        if len(args) == test_at:
            args = (*args, "<attribute holds>" if test_at else "<element holds>")
        return function(context, values, *args, **kwargs)

    return selecting


def _element_holds(value: Any) -> bool:
    """A bare `select` mostly drops empty strings from a list of names, where '0' is one too."""
    is_false = isinstance(value, str) and value.lower() == "false"
    return bool(condition(value) if is_false else value)


def _comparing(operator: str) -> Callable[[Any, Any], bool]:
    return lambda left, right: compare(left, operator, right)


def _is_same(left: Any, right: Any) -> bool:
    check_comparable(left, right)
    return left is right


def _basename(path: Any) -> str:
    return posixpath.basename(as_text(path).rstrip("/"))


@pass_context
def _read(context: Context, path: Any) -> str:
    text: str = context[FILES].read(as_text(path))
    return text


_environment = _Environment(undefined=_Undefined, optimized=False)
_environment.globals = {"range": _range, "null": None}
_environment.filters.update(
    flatten=lambda values: list(_flatten(values)),
    fromjson=_fromjson,
    # Jinja2's own escapes for HTML, and knows nothing of views.
    tojson=lambda value: to_text([to_json(value)])[1:-1],
    string=lambda value: str(as_text(value)),
    pprint=lambda value: json.dumps(to_json(value), ensure_ascii=False, indent=2),
    join=_join,
    sum=_sum,
    format=_format,
    urlencode=_urlencode,
    xmlattr=_xmlattr,
    basename=_basename,
    dirname=lambda path: posixpath.dirname(as_text(path).rstrip("/")),
    stem=lambda path: posixpath.splitext(_basename(path))[0],
    read=_read,
    int=_to_number("int", do_int),
    float=_to_number("float", do_float),
)
_environment.filters.update(
    (name, _testing_truth(_environment.filters[name], int(name.endswith("attr"))))
    for name in ("select", "reject", "selectattr", "rejectattr")
)
_environment.tests.update(
    {name: _comparing(operator) for operator, names in _COMPARISONS.items() for name in names},
    sameas=_is_same,
    true=lambda value: _is_same(value, True),
    false=lambda value: _is_same(value, False),
)
_environment.tests["<attribute holds>"] = lambda value: bool(condition(value))
_environment.tests["<element holds>"] = _element_holds


def _as_list(function: Callable[..., Any]) -> Callable[..., Any]:
    @wraps(function)
    def listed(*args: Any, **kwargs: Any) -> list[Any]:
        return list(function(*args, **kwargs))

    return listed


# As generators these would have no `length`, and would be true even when empty.
for _name in (
    "map",
    "select",
    "reject",
    "selectattr",
    "rejectattr",
    "unique",
    "batch",
    "slice",
    "items",
):
    _environment.filters[_name] = _as_list(_environment.filters[_name])


def _limited(name: str, function: Any) -> Callable[..., Any]:
    """A filter or a test that keeps within the allowance."""
    # Jinja2 passes some of them a context or an environment before the value.
    at = int(hasattr(function, "jinja_pass_arg"))

    @wraps(function)
    def limited(*args: Any, **kwargs: Any) -> Any:
        subject, rest = args[at], args[at + 1 :]
        if name in _TEXT_FILTERS:
            subject = as_text(subject)
        if name not in _TAKE_UNDEFINED:
            # Otherwise `is not false` would hold for a mistyped name.
            _check_defined((subject, *rest) if name.startswith("is ") else (subject,))
        if name == "map":
            subject = _unrolled(subject)
        if name == "replace":
            rest = (*map(as_text, rest[:2]), *rest[2:])
            kwargs |= {key: as_text(kwargs[key]) for key in ("old", "new") if key in kwargs}
        return ALLOWANCE.get().call(
            name, subject, lambda: function(*args[:at], subject, *rest, **kwargs), rest, kwargs
        )

    return limited


_environment.filters = {name: _limited(name, one) for name, one in _environment.filters.items()}
_environment.tests = {name: _limited(f"is {name}", one) for name, one in _environment.tests.items()}


def compile_expression(
    source: str,
) -> tuple[tuple[DottedName, ...], Callable[[Names], Json], tuple[Comparison, ...]]:
    """The names that the expression reads, a function that evaluates it, and what it compares."""
    try:
        parser = Parser(_environment, source, state="variable")
        tree = parser.parse_expression()
        if not parser.stream.eos:
            raise TemplateError("text follows the end of the expression")
        root = nodes.Output([tree])
        _check_filters(root)
        comparisons, fallbacks = tuple(find_comparisons(root)), frozenset(find_fallbacks(root))
    except TemplateSyntaxError as error:
        reason = str(error.message).replace("end of template", "end of the expression")
        raise TemplateError(reason) from None
    except (RecursionError, ValueError):
        raise TemplateError("the expression is too long or too deeply nested") from None

    # Compiling costs more than all the rest of loading, and `validate` has no need of it.
    compiled = cache(lambda: _environment.compile_expression(source, undefined_to_none=False))

    def evaluate(names: Names) -> Json:
        ALLOWANCE.set(Allowance())
        token = FALLBACKS.set(fallbacks)
        try:
            return to_json(compiled()(names))
        except (NotKnownError, MaskedError, Missing):
            raise
        except Exception as error:  # filters and operators can raise anything
            raise TemplateError(str(error) or type(error).__name__) from None
        finally:
            FALLBACKS.reset(token)

    paths = tuple(path for path in _paths(tree) if path[0] != "null")
    if any(path[0] == "self" for path in paths):  # Jinja2 would give its own template
        raise TemplateError("'self' cannot be used in an expression; name the item otherwise")
    return paths, evaluate, comparisons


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


def _paths(node: nodes.Node) -> Iterator[DottedName]:
    tail: list[str | int] = []
    while isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        tail.insert(0, node.arg.value)
        node = node.node
    if isinstance(node, nodes.Name):
        yield (node.name, *tail)
    calls_range = isinstance(node, nodes.Call) and getattr(node.node, "name", "") == "range"
    for child in node.iter_child_nodes(exclude=("node",) if calls_range else None):
        yield from _paths(child)
