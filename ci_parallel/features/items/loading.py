"""`for_each`: where the items come from, and which keys belong to the loop."""

from collections.abc import Sequence

from ci_parallel.core.bounds import MAX_ITEMS
from ci_parallel.core.results import Kind
from ci_parallel.core.values import to_text
from ci_parallel.loader.checks import check_items
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.document import Map, Seq, bare, resolve_scalar
from ci_parallel.loader.format import SOURCE
from ci_parallel.loader.references import PLAN_NAMES
from ci_parallel.plan.steps import (
    AXIS_SOURCE,
    STATUS_FUNCTIONS,
    Data,
    JobSpec,
    Source,
    SourceKind,
    Step,
)
from ci_parallel.templates.expressions import KEYWORDS, DottedName
from ci_parallel.templates.template import Template, parse_template

_RESERVED = PLAN_NAMES | STATUS_FUNCTIONS | KEYWORDS | {"step", "steps", "loop"}
_MAX_CHARS = 40_000
_NO_ITEMS = Source(SourceKind.LIST, [])


def variable_of(section: Map, context: BuildContext) -> str:
    name: str = section.get("as", "item")
    if name in _RESERVED:
        message = f"'{name}' already means something in templates"
        context.diagnostics.add(section.spans["as"], message, "choose another name for the item")
    return name


def build_source(section: Map, context: BuildContext) -> Source:
    if "for_each" not in section:
        return _NO_ITEMS
    given, span = section["for_each"], section.spans["for_each"]
    if isinstance(given, Map):
        return _named_source(given, context)
    if isinstance(given, Seq):
        check_items(given, span, context)
        return Source(SourceKind.LIST, bare(given))

    section["for_each"] = given.strip()
    template = context.templates().template(section, "for_each")
    if (
        any(isinstance(part, str) for part in template.parts)
        or len(template.parts) > 1
        or not given.strip()
    ):
        hint = (
            'write a list, one expression such as "{{ step.ID.lines }}", or {glob: …} or {file: …}'
        )
        context.diagnostics.add(span, "for_each needs a list, and this is a string", hint)
    return Source(SourceKind.LIST, template)


def can_start_early(section: Map, each: Step, reads: Sequence[DottedName]) -> bool:
    """Whether items may run before the last has been read, since nothing needs them all."""
    is_command = each.kind is Kind.RUN and not each.has_rounds
    is_reusable = isinstance(each.body, JobSpec) and each.body.reuse
    return (
        is_command
        and not is_reusable
        and isinstance(section.get("tolerate", 0), int)
        and section.keys().isdisjoint(("batch", "shard", "first", "min_items", "key", "after"))
        and not any(path[0] == "loop" and path[1:] != ("index",) for path in reads)
    )


def _named_source(given: Map, context: BuildContext) -> Source:
    if len(given.key_spans) != 1 or not given:
        if len(given.key_spans) > 1 or (not given.has_unknown_keys and not given.key_spans):
            hint = f"give it one of: {', '.join(SOURCE.fields)}"
            context.diagnostics.add(given.span, "for_each has exactly one source", hint)
        return _NO_ITEMS
    ((kind, value),) = given.items()
    templates = context.templates()
    if kind == "glob":
        return Source(SourceKind.GLOB, _glob_parts(templates.template(given, kind)))
    if kind == "diff":
        return Source(SourceKind.DIFF, _diff_settings(given, context))
    if kind == "stdin":
        if context.state.is_stdin_used:
            message = "stdin holds the plan, so it cannot hold the items too"
            context.diagnostics.add(given.spans[kind], message, "put the plan in a file")
        return Source(SourceKind.STDIN, {"separator": value, "in_parts": False})
    if kind == "matrix":
        for name, axis in value.items():
            if isinstance(axis, Seq):
                check_items(axis, value.spans[name], context)
        axes = {name: _axis(value, name, context) for name in value}
        return Source(SourceKind.MATRIX, axes)
    if kind == "range" and not isinstance(value, str) and value > MAX_ITEMS:
        message = f"{int(value):,} items are past the limit of {MAX_ITEMS:,} in one run"
        context.diagnostics.add(
            given.spans[kind], message, "let each job handle a part of the range"
        )
    return Source(SourceKind(kind), templates.data(given, kind))


def _diff_settings(source: Map, context: BuildContext) -> Data:
    templates = context.templates()
    settings = source["diff"] if isinstance(source["diff"], Map) else Map(source.span)
    parent, key = source.place_of("diff", "base")
    if key in parent and isinstance(flag := resolve_scalar(parent.spans[key].written or ""), bool):
        parent[key] = to_text(flag)  # YAML also spells it True and TRUE
    if parent.get(key) == "false":
        hint = "write true for the event's own range, or name a base"
        context.diagnostics.add(parent.spans[key], f"'{key}' cannot be false", hint)
    return {
        "base": templates.data(parent, key) if key in parent else "true",
        "include": templates.listed(settings, "include"),
        "exclude": templates.listed(settings, "exclude"),
        "max_chars": int(settings.get("max_chars", _MAX_CHARS)),
        "github": parse_template("{{ github }}"),
        "env": parse_template("{{ env }}"),
    }


def _axis(matrix: Map, name: str, context: BuildContext) -> Data:
    """A source in place of a list becomes a mapping with the key AXIS_SOURCE."""
    axis = matrix[name]
    if not isinstance(axis, Map):
        return bare(axis) if isinstance(axis, Seq) else context.templates().data(matrix, name)
    matrix[name] = checked = context.state.checker.check(axis, matrix.spans[name], SOURCE)
    source = _named_source(checked, context)
    kind, argument = source.kind, source.argument
    if kind is SourceKind.STDIN:
        hint = "read it with a `for_each` of its own, around the matrix"
        context.diagnostics.add(matrix.spans[name], "stdin cannot be an axis of a matrix", hint)
    return {AXIS_SOURCE: [kind, argument]}


def _glob_parts(template: Template) -> Data:
    """Values are kept apart from the text around them, since one may be a path such as `[id]`."""
    return [
        part if isinstance(part, str) else {"value": Template(template.source, (part,))}
        for part in template.parts
    ]
