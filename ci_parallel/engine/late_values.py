"""The settings of a job that are templates, but that its runner takes as fixed values."""

from ci_parallel.core.errors import TemplateError
from ci_parallel.core.jobs import Scope
from ci_parallel.core.plan import JobSpec, RunnerChoice, RunnerSpec
from ci_parallel.core.results import Kind
from ci_parallel.core.structs import replace
from ci_parallel.core.values import describe, one_of


def resolved(spec: JobSpec, scope: Scope) -> JobSpec:
    """Raises StepError."""
    details = spec.details
    for late in spec.late_values:
        details = replace(details, **late.convert(late.template.value(scope.names), scope.names))
    runner = (spec.runner_choice and _chosen(spec.runner_choice, scope)) or spec.runner
    if runner is None and spec.kind is Kind.PROMPT:
        raise TemplateError(f"the runner '{scope.chosen_runners[0]}' takes no prompts")
    fallbacks = spec.fallbacks if runner is spec.runner else ()
    return replace(spec, details=details, runner=runner, fallbacks=fallbacks)


def _chosen(choice: RunnerChoice, scope: Scope) -> RunnerSpec | None:
    for name in scope.chosen_runners[: choice.depth]:
        if name not in choice.options:
            hint = one_of(name, choice.options, "runners")
            raise TemplateError(f"there is no runner {describe(name)}; {hint}")
        option = choice.options[name]
        if isinstance(option, str):
            raise TemplateError(option)
        if option:
            return option
    return None
