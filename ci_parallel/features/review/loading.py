"""Loads `for_each: {diff: …}` and the `findings` step."""

from ci_parallel.core.results import Kind
from ci_parallel.core.structs import replace
from ci_parallel.core.values import to_text
from ci_parallel.features.review.diffs import DiffSource
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.document import Map, resolve_scalar
from ci_parallel.plan.specs import FindingsSpec
from ci_parallel.plan.steps import Condition, JobSpec, Step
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
    templates = context.templates()
    templates.check_step_id(parent[key], parent.spans[key])
    spec = FindingsSpec(
        source=parent[key],
        sarif=templates.optional(settings, "sarif"),
        comments=settings.get("comment", False),
        fail_on=settings.get("fail_on"),
    )
    return JobSpec(Kind.FINDINGS, spec, retries=0, reuse=False)


def run_after_failure(step: Step, section: Map, context: BuildContext, outer: BuildContext) -> Step:
    """Makes a `findings` step run if its source ran, however that ended."""
    own = step.condition
    if not isinstance(step.body, JobSpec) or step.kind is not Kind.FINDINGS:
        return step
    if own and own.checks_status:
        return step
    has_run = f"step[{step.body.details.source!r}].status in ['completed', 'failed']"
    parts = ["success() or failure()", has_run, *([own.expression.source] if own else [])]
    expression = parse_expression(" and ".join(f"({part})" for part in parts))
    return replace(step, condition=Condition(expression))
