"""What an expression compares with fixed strings, read from Jinja2's syntax tree."""

from collections.abc import Iterator

from jinja2 import nodes

from ci_parallel.core.templates.expressions import Comparison, DottedName, split_path

_EQUALITY_TESTS = frozenset({"==", "eq", "equalto", "!=", "ne", "in"})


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
