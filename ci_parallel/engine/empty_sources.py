"""A glob or an item file that gives no items is more often a mistake than a wish to do nothing."""

from collections.abc import Iterator

from ci_parallel.core.errors import StepError
from ci_parallel.core.plan import AXIS_SOURCE, NEEDS_ITEMS, Data, Loop, Source, SourceKind
from ci_parallel.core.results import Kind
from ci_parallel.core.templates.template import render
from ci_parallel.core.values import Json
from ci_parallel.engine.node import Node


def needs_items(node: Node, source: Source) -> bool:
    """Whether a source of this loop, or of an axis of its matrix, is an error if it is empty."""
    assert isinstance(node.step.body, Loop)
    if node.step.body.min_items == 0 or source.kind not in (SourceKind.GLOB, SourceKind.FILE):
        return False
    if node.context.is_dry_run and _follows_a_step(node):
        return False  # that step may write the files
    return source.kind is SourceKind.FILE or not _depends_on_outer_item(node, source.argument)


def with_needed_axes(node: Node, written: Data, axes: Json) -> Json:
    """The rendered axes of a matrix, with a mark on each that needs items."""
    for name, axis in written.items():
        if isinstance(axis, dict) and AXIS_SOURCE in axis:
            axes[name][NEEDS_ITEMS] = needs_items(node, Source(*axis[AXIS_SOURCE]))
    return axes


def _depends_on_outer_item(node: Node, argument: Data) -> bool:
    """The item may reach it through `env`, `with` or a step, so it is rendered without the item."""
    loops = [outer for outer in _ancestors(node) if outer.kind is Kind.FOR_EACH]
    try:
        return bool(loops) and render(argument, loops[-1].scope.names) != render(
            argument, node.scope.names
        )
    except StepError:
        return True


def _follows_a_step(node: Node) -> bool:
    return any(inner.position and not inner.item for inner in (node, *_ancestors(node)))


def _ancestors(node: Node) -> Iterator[Node]:
    while isinstance(node.parent, Node):
        node = node.parent
        yield node
