"""Loads `for_each: {diff: …}` and the `findings` step."""

from collections.abc import Iterator, Sequence

from ci_parallel.core.results import Display, Kind
from ci_parallel.core.structs import replace
from ci_parallel.core.values import one_of, to_text
from ci_parallel.features.review.diffs import DiffSource, reads_patch
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.diagnostics import Span
from ci_parallel.loader.document import Map, resolve_scalar
from ci_parallel.plan.specs import FindingsSpec
from ci_parallel.plan.steps import Condition, JobSpec, Step
from ci_parallel.plan.variables import expressions_in
from ci_parallel.templates.expressions import parse_expression

_MAX_CHARS = 40_000


def build_diff(source: Map, context: BuildContext) -> DiffSource:
    templates = context.templates()
    settings = source["diff"] if isinstance(source["diff"], Map) else Map(source.span)
    parent, key = source.place_of("diff", "base")
    if key in parent and isinstance(flag := resolve_scalar(parent.spans[key].written or ""), bool):
        parent[key] = to_text(flag)  # YAML also spells it True and TRUE
    if parent.get(key) == "false":
        hint = "write true for the event's own range, or name a base"
        context.diagnostics.add(parent.spans[key], f"'{key}' cannot be false", hint)
    return DiffSource(
        base=templates.data(parent, key) if key in parent else "true",
        include=templates.listed(settings, "include"),
        exclude=templates.listed(settings, "exclude"),
        max_chars=int(settings.get("max_chars", _MAX_CHARS)),
    )


def build_findings(section: Map, context: BuildContext) -> JobSpec | None:
    written = section["findings"]
    settings = written if isinstance(written, Map) else Map(section.span)
    parent, key = section.place_of("findings", "from")
    if key not in parent:
        return None
    sources = []
    steps: dict[str, Step] = {}
    for dotted, span in parent.entries(key):
        sources.append(path := tuple(dotted.split(".")))
        context.templates().check_step_id(path[0], span)
        if step := _step_at(path, span, context):
            steps |= dict(_by_place(step, dotted))
    spec = FindingsSpec(
        sources=tuple(sources),
        jobs=tuple(step.body for step in steps.values() if isinstance(step.body, JobSpec)),
        shown_patches=frozenset(_shown_patches(sources, context)),
        only=settings.get("only", "all"),
        summary=context.templates("findings").optional(settings, "summary"),
        sarif=context.templates().optional(settings, "sarif"),
        comments=settings.get("comment", False),
        fail_on=settings.get("fail_on"),
    )
    return JobSpec(Kind.FINDINGS, spec, retries=0, reuse=False)


def _step_at(path: Sequence[str], span: Span, context: BuildContext) -> Step | None:
    step = context.visible.step_named(path[0])
    for depth, name in enumerate(path[1:] if step else (), 1):
        assert step
        members = _members_of(step)
        if name not in members:
            outer = ".".join(path[:depth])
            hint = one_of(name, members, "steps") if members else f"write `{outer}`"
            context.diagnostics.add(span, f"'{outer}' has no step '{name}'", hint)
            return None
        step = members[name]
    return step


def _members_of(step: Step) -> dict[str, Step]:
    members = step.each.members
    return {member.id: member for member in members.steps} if members else {}


def _by_place(step: Step, place: str) -> Iterator[tuple[str, Step]]:
    """Yields the step and all within it, with their dotted ids. A loop stands for its items."""
    yield place, step.each
    for name, member in _members_of(step).items():
        yield from _by_place(member, f"{place}.{name}")


def _shown_patches(sources: Sequence[Sequence[str]], context: BuildContext) -> Iterator[str]:
    """A step has an item's text from its templates, a group around it, or another step."""
    for step in filter(None, (context.visible.step_named(path[0]) for path in sources)):
        has_reader = any(map(reads_patch, step.walk()))
        for place, inner in _by_place(step, step.id):
            details = inner.body.details if isinstance(inner.body, JobSpec) else None
            reads_step = any(expression.reads("step") for expression in expressions_in(details))
            if reads_patch(inner) or (has_reader and reads_step):
                yield from dict(_by_place(inner, place))


def run_after_failure(step: Step, section: Map, context: BuildContext, outer: BuildContext) -> Step:
    """Makes a `findings` step run if a source ran, however that ended."""
    own = step.condition
    if not isinstance(step.body, JobSpec) or step.kind is not Kind.FINDINGS:
        return step
    if own and own.checks_status:
        return step
    parts = ["success() or failure()", *([own.expression.source] if own else [])]
    expression = parse_expression(" and ".join(f"({part})" for part in parts))
    sources = tuple(dict.fromkeys(path[0] for path in step.body.details.sources))
    return replace(step, condition=Condition(expression, sources))


def quiet_linter(job: JobSpec, section: Map, context: BuildContext) -> JobSpec:
    """Hides a linter's raw output, since the `findings` step shows what is in it."""
    is_linter = job.kind is Kind.RUN and section.get("output_schema") == "findings"
    has_own_choice = job.display is not None or "quiet" in section
    return replace(job, display=Display.QUIET) if is_linter and not has_own_choice else job
