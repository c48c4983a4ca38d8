"""Jinja2's sandboxed expression language, with our rules for names, truth and undefined values."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from typing import Any

from jinja2 import (
    ChainableUndefined,
    StrictUndefined,
    Template,
    TemplateSyntaxError,
    Undefined,
    nodes,
    pass_context,
)
from jinja2.parser import Parser
from jinja2.runtime import Context
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.visitor import NodeTransformer

from ci_parallel.core.errors import MaskedError, NotKnownError, NotSelectedError, TemplateError
from ci_parallel.core.values import Json, did_you_mean
from ci_parallel.templates.filters import (
    ALLOWANCE,
    ELEMENT_BYTES,
    FILTERS,
    TESTS,
    Allowance,
    Formatter,
    as_text,
    check_defined,
    join,
    percent_format,
    require_bits,
    to_json,
)
from ci_parallel.templates.lookup import Comparison, DottedName, Missing, Names, member, split_path
from ci_parallel.templates.strictness import FALLBACKS, compare, condition

_MAX_RANGE = 100_000
_EQUALITY_TESTS = frozenset({"==", "eq", "equalto", "!=", "ne", "in"})
# Jinja2's filters that would call Python's `str` on what they are given.
_TEXT_FILTERS = frozenset(
    {"capitalize", "lower", "title", "upper", "center", "indent", "trim", "replace", "format"}
    | {"e", "escape", "forceescape", "safe", "striptags", "urlize", "wordcount", "wordwrap"}
)
# Jinja2's filters that return a generator, which has no `length` and is true even when empty.
_LAZY_FILTERS = frozenset(
    {"map", "select", "reject", "selectattr", "rejectattr", "unique", "batch", "slice", "items"}
)


def compile_expression(
    source: str,
) -> tuple[tuple[DottedName, ...], Callable[[Names], Json], tuple[Comparison, ...]]:
    """Return the names that it reads, a function that evaluates it, and what it compares."""
    try:
        parser = Parser(_environment, source, state="variable")
        tree = parser.parse_expression()
        if not parser.stream.eos:
            raise TemplateError("text follows the end of the expression")
        root = nodes.Template([nodes.Assign(nodes.Name("value", "store"), tree)])
        _check_filters(root)
        comparisons, fallbacks = tuple(_comparisons(root)), frozenset(_fallbacks(root))
    except TemplateSyntaxError as error:
        reason = str(error.message).replace("end of template", "end of the expression")
        raise TemplateError(reason) from None
    except (RecursionError, ValueError):
        raise TemplateError("the expression is too long or too deeply nested") from None

    paths = tuple(path for path in _paths(tree) if path[0] != "null")
    if any(path[0] == "self" for path in paths):  # Jinja2 would give its own template
        raise TemplateError("'self' cannot be used in an expression; name the item otherwise")

    # Compiling costs more than all the rest of loading, and `validate` has no need of it.
    @cache
    def compiled() -> Template:
        _StrictOperators().visit(root).set_lineno(1).set_environment(_environment)
        return _environment.from_string(root)

    def evaluate(names: Names) -> Json:
        ALLOWANCE.set(Allowance())
        token = FALLBACKS.set(fallbacks)
        try:
            return to_json(vars(compiled().make_module(dict(names)))["value"])
        except (NotKnownError, NotSelectedError, MaskedError, Missing):
            raise
        except Exception as error:  # filters and operators can raise anything
            raise TemplateError(str(error) or type(error).__name__) from None
        finally:
            FALLBACKS.reset(token)

    return paths, evaluate, comparisons


# Reading the syntax tree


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
    """Every dotted name that the expression reads, up to its first part that is not fixed."""
    tail: list[str | int] = []
    while isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        tail.insert(0, node.arg.value)
        node = node.node
    if isinstance(node, nodes.Name):
        yield (node.name, *tail)
    calls_range = isinstance(node, nodes.Call) and getattr(node.node, "name", "") == "range"
    for child in node.iter_child_nodes(exclude=("node",) if calls_range else None):
        yield from _paths(child)


def _comparisons(tree: nodes.Node) -> Iterator[Comparison]:
    """Each dotted name that is compared with a fixed string, and that string.

    Where `selectattr` compares every element of a list, the name is that of the first element.
    """
    for subject, test, operand in _tests_in(tree):
        is_list = isinstance(operand, nodes.List | nodes.Tuple)
        if subject and test in _EQUALITY_TESTS and is_list == (test == "in"):
            for node in operand.iter_child_nodes() if is_list else [operand]:
                if (text := _string(node)) is not None:
                    yield subject, text


def _fallbacks(tree: nodes.Node) -> Iterator[str]:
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
    """The subject, the operator or test, and the operand of every comparison."""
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
    """The dotted name that the node is, or an empty tuple if it is anything else."""
    if isinstance(node, nodes.Getitem) and isinstance(node.arg, nodes.Const):
        parent = _path(node.node)
        return parent and (*parent, node.arg.value)
    return (node.name,) if isinstance(node, nodes.Name) else ()


def _string(node: nodes.Node) -> str | None:
    return node.value if isinstance(node, nodes.Const) and isinstance(node.value, str) else None


# Evaluating it


class _StrictOperators(NodeTransformer):
    """Routes the operators that the sandbox cannot intercept through our own functions."""

    def visit(self, node: nodes.Node, *args: Any, **kwargs: Any) -> nodes.Node:
        self.generic_visit(node)
        match node:
            case nodes.Concat():
                return _call("join_as_text", nodes.List(node.nodes))
            case nodes.Compare():
                chain = [part for link in node.ops for part in (nodes.Const(link.op), link.expr)]
                return _call("compare", node.expr, *chain)
            case nodes.Not():
                return nodes.Not(_call("condition", node.node))
            case nodes.And():
                # `or` needs no such check, since it passes a true value on to whatever tests it.
                return nodes.And(_call("condition", node.left), node.right)
            case nodes.CondExpr():
                no_else = _call("undefined", nodes.Const("the `if` is false, and has no `else`"))
                test = _call("condition", node.test)
                return nodes.CondExpr(test, node.expr1, node.expr2 or no_else)
        return node


def _call(attribute: str, *args: nodes.Node) -> nodes.Call:
    """A node that calls an attribute of the environment."""
    return nodes.Call(nodes.EnvironmentAttribute(attribute), list(args), [], None, None)


class _Undefined(ChainableUndefined, StrictUndefined):
    """Raises an error wherever it is used, but lets `a.b.c | default(…)` reach the filter."""

    __slots__ = ()


class _Environment(ImmutableSandboxedEnvironment):
    intercepted_binops = frozenset({"*", "**", "%"})
    join_as_text = staticmethod(join)
    condition = staticmethod(condition)

    @staticmethod
    def compare(left: Any, *operators_and_operands: Any) -> bool:
        """Evaluate a chain such as `a < b <= c`."""
        operators, operands = operators_and_operands[::2], (left, *operators_and_operands[1::2])
        check_defined(*operands)
        return all(map(compare, operands, operators, operands[1:]))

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
        if isinstance(left, int) and isinstance(right, int):
            if operator == "*":
                require_bits(left.bit_length() + right.bit_length())
            elif operator == "**" and abs(left) > 1:
                require_bits(left.bit_length() * right)
        elif operator == "*":
            _spend_repetition(*((left, right) if isinstance(right, int) else (right, left)))
        return super().call_binop(context, operator, left, right)

    def call(self, context: Context, function: Any, /, *args: Any, **kwargs: Any) -> Any:
        check_defined(function)
        name, subject = getattr(function, "__name__", ""), getattr(function, "__self__", None)
        if name == "join" and isinstance(subject, str) and len(args) == 1:
            return join(args[0], subject)
        run = partial(super().call, context, function, *args, **kwargs)
        return ALLOWANCE.get().call(name, subject, args, kwargs, run)

    def wrap_str_format(self, value: Any) -> Callable[..., str] | None:
        if super().wrap_str_format(value) is None:
            return None
        template, formatter = value.__self__, Formatter(self)
        if value.__name__ == "format_map":
            return lambda mapping: formatter.vformat(template, (), mapping)
        return lambda *args, **kwargs: formatter.vformat(template, args, kwargs)


def _undefined_for(missing: Missing) -> Undefined:
    """An undefined value that raises `missing`, which knows the name and where it was sought."""
    return _Undefined("missing", exc=lambda _: missing)  # type: ignore[arg-type]


def _spend_repetition(sequence: object, times: object) -> None:
    if isinstance(sequence, str | bytes) and isinstance(times, int):
        ALLOWANCE.get().spend(len(sequence) * times)
    elif isinstance(sequence, list | tuple) and isinstance(times, int):
        # The copies of an element share its memory, but are written out one by one.
        ALLOWANCE.get().spend((len(sequence) * ELEMENT_BYTES + len(as_text(sequence))) * times)


def _range(*args: int) -> range:
    numbers = range(*args)
    if numbers[_MAX_RANGE:]:
        raise ValueError(f"the range is too large: it may have {_MAX_RANGE:,} numbers")
    return numbers


def _checked_filter(name: str) -> Callable[..., Any]:
    @pass_context
    def apply(context: Context, subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        if name not in ("default", "d"):
            check_defined(subject)
        if name in _TEXT_FILTERS:
            subject = as_text(subject)
        if name == "replace":
            args = (*map(as_text, args[:2]), *args[2:])
            kwargs |= {key: as_text(kwargs[key]) for key in ("old", "new") if key in kwargs}
        run = partial(_unchecked.call_filter, name, subject, args, kwargs, context)
        result = ALLOWANCE.get().call(name, subject, args, kwargs, run)
        return list(result) if name in _LAZY_FILTERS else result

    return apply


def _checked_test(name: str) -> Callable[..., Any]:
    def apply(subject: Any, /, *args: Any, **kwargs: Any) -> Any:
        if name not in ("defined", "undefined"):
            # Otherwise `is not false` would hold for a mistyped name.
            check_defined(subject, *args)
        ALLOWANCE.get().check_time()
        return _unchecked.call_test(name, subject, args, kwargs)

    return apply


# This environment holds the filters and tests themselves. Expressions are compiled in the second
# one, which reaches them through the two functions above.
_unchecked = _Environment(undefined=_Undefined)
_unchecked.filters.update(FILTERS)
_unchecked.tests.update(TESTS)

_environment = _Environment(undefined=_Undefined, optimized=False)
_environment.globals = {"range": _range, "null": None}
_environment.filters = {name: _checked_filter(name) for name in _unchecked.filters}
_environment.tests = {name: _checked_test(name) for name in _unchecked.tests}
