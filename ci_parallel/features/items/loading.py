"""Loads `for_each`."""

from collections.abc import Callable, Mapping
from functools import partial

from ci_parallel.core.bounds import MAX_ITEMS
from ci_parallel.features.items.sources import (
    FileSource,
    GlobSource,
    ListSource,
    MatrixSource,
    RangeSource,
    StdinSource,
)
from ci_parallel.loader.checks import check_items
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.document import Map, Seq, bare
from ci_parallel.loader.format import SOURCE
from ci_parallel.plan.steps import ItemSource

_NO_ITEMS = ListSource([])

# A builder is given the mapping that has its source's key, such as {glob: …}.
SourceBuilder = Callable[[Map, BuildContext], ItemSource]


def build_source(
    others: Mapping[str, SourceBuilder], section: Map, context: BuildContext
) -> ItemSource:
    """`others` are the kinds of source that other features add, by key."""
    if "for_each" not in section:
        return _NO_ITEMS
    written, span = section["for_each"], section.spans["for_each"]
    if isinstance(written, Map):
        return _named_source(others, written, context)
    if isinstance(written, Seq):
        check_items(written, span, context)
        return ListSource(bare(written))

    section["for_each"] = written.strip()
    template = context.templates().template(section, "for_each")
    if (
        any(isinstance(part, str) for part in template.parts)
        or len(template.parts) > 1
        or not written.strip()
    ):
        hint = (
            'write a list, one expression such as "{{ step.ID.lines }}", or {glob: …} or {file: …}'
        )
        context.diagnostics.add(span, "for_each needs a list, and this is a string", hint)
    return ListSource(template)


def _named_source(
    others: Mapping[str, SourceBuilder], source: Map, context: BuildContext
) -> ItemSource:
    """Builds a source that is written as a mapping with one key."""
    if len(source.key_spans) != 1 or not source:
        if len(source.key_spans) > 1 or (not source.has_unknown_keys and not source.key_spans):
            hint = f"give it one of: {', '.join(SOURCE.fields)}"
            context.diagnostics.add(source.span, "for_each has exactly one source", hint)
        return _NO_ITEMS
    builders: Mapping[str, SourceBuilder] = {
        "glob": _glob,
        "file": _file,
        "range": _range,
        "stdin": _stdin,
        "matrix": partial(_matrix, others),
        **others,
    }
    (key,) = source
    return builders[key](source, context)


def _glob(source: Map, context: BuildContext) -> GlobSource:
    return GlobSource(context.templates().template(source, "glob"))


def _file(source: Map, context: BuildContext) -> FileSource:
    return FileSource(context.templates().data(source, "file"))


def _range(source: Map, context: BuildContext) -> RangeSource:
    if not isinstance(count := source["range"], str) and count > MAX_ITEMS:
        message = f"{int(count):,} items are past the limit of {MAX_ITEMS:,} in one run"
        hint = "let each job handle a part of the range"
        context.diagnostics.add(source.spans["range"], message, hint)
    return RangeSource(context.templates().data(source, "range"))


def _stdin(source: Map, context: BuildContext) -> StdinSource:
    if context.state.is_stdin_used:
        message = "stdin holds the plan, so it cannot hold the items too"
        context.diagnostics.add(source.spans["stdin"], message, "put the plan in a file")
    return StdinSource(b"\0" if source["stdin"] == "nul" else b"\n")


def _matrix(
    others: Mapping[str, SourceBuilder], source: Map, context: BuildContext
) -> MatrixSource:
    matrix = source["matrix"]
    return MatrixSource({name: _axis(others, matrix, name, context) for name in matrix})


def _axis(
    others: Mapping[str, SourceBuilder], matrix: Map, name: str, context: BuildContext
) -> ItemSource:
    axis, span = matrix[name], matrix.spans[name]
    if isinstance(axis, Seq):
        check_items(axis, span, context)
        return ListSource(bare(axis))
    if not isinstance(axis, Map):
        return ListSource(context.templates().data(matrix, name), axis=name)
    matrix[name] = checked = context.state.checker.check(axis, span, SOURCE)
    source = _named_source(others, checked, context)
    if isinstance(source, StdinSource):
        hint = "read it with a `for_each` of its own, around the matrix"
        context.diagnostics.add(span, "stdin cannot be an axis of a matrix", hint)
    return source
