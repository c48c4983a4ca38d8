"""The `findings` step."""

from ci_parallel.core.plan import Condition, JobSpec
from ci_parallel.core.results import Kind
from ci_parallel.core.specs import FindingsSpec
from ci_parallel.core.templates.expressions import Expression, parse_expression
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.tree import Map


def build_findings(section: Map, context: BuildContext) -> JobSpec | None:
    given = section["findings"]
    settings = given if isinstance(given, Map) else Map(section.span)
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


def also_after_failure(own: Expression | None, job: JobSpec) -> Expression:
    """The step's condition: it runs if its source ran, however that ended."""
    if own and Condition(own).checks_status:
        return own
    has_run = f"step[{job.details.source!r}].status in ['completed', 'failed']"
    parts = ["success() or failure()", has_run, *([own.source] if own else [])]
    return parse_expression(" and ".join(f"({part})" for part in parts))
