"""Finds a loaded plan's secrets and checks its runners, before any job runs."""

from collections.abc import Iterator, Mapping
from contextlib import suppress

from ci_parallel.core.errors import Code, StepError, UsageError
from ci_parallel.core.results import Kind
from ci_parallel.core.values import Json, to_text
from ci_parallel.github.commands import is_in_workflow
from ci_parallel.github.workflow_secrets import WORKFLOW_SECRET, values_in_workflow
from ci_parallel.loader.load import Loaded
from ci_parallel.plan.providers import (
    BY_MODEL,
    PROVIDERS,
    is_built_in,
    possible_runners,
    split_model,
)
from ci_parallel.plan.steps import JobSpec, Members, Plan, RunnerSpec, Step, SubPlan
from ci_parallel.plan.variables import unset_variables, variables_in
from ci_parallel.runners.dispatch import RUNNER_TYPES, Dispatcher, missing_key
from ci_parallel.runners.late_variables import LATE_VARIABLE_HINT, LateVariables
from ci_parallel.system.redaction import Secrets
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.template import render


def check_runners(
    plan: Plan, dispatcher: Dispatcher, names: Names, variables: LateVariables
) -> None:
    """Sets up or checks every runner that a job uses. Raises UsageError.

    Otherwise a missing key might come to light only after an hour of other work.
    """
    # Only the outermost plan's inputs are known yet.
    inner = {id(job) for sub_plan in plan.with_sub_plans()[1:] for job in sub_plan.jobs()}

    def runners_of(job: JobSpec) -> list[RunnerSpec]:
        return _runners_of(job, {} if id(job) in inner else {"inputs": names["inputs"]})

    used = {id(runner): runner for job in plan.jobs() for runner in runners_of(job)}

    def is_set_in_time(variable: str, spec: RunnerSpec) -> bool:
        lacking = variables.jobs_without(variable)
        return not any(runner is spec for job in lacking for runner in runners_of(job))

    def error_of(spec: RunnerSpec) -> str | None:
        unset = unset_variables(spec, names)
        late = {variable for variable in unset if is_set_in_time(variable, spec)}
        # A sub-plan's runner can be set up only once that has its inputs.
        is_own = is_built_in(spec) or any(spec is own for own in plan.runners)
        try:
            if is_own and not late:
                dispatcher.set_up(spec, names)
            elif not dispatcher.is_offline(spec):
                _check_known_settings(spec, names, late, is_own=is_own)
        except StepError as error:
            is_due_to_variable = any(variable in str(error) for variable in unset - late)
            has_commands = any(job.kind is Kind.RUN for job in plan.jobs())
            needs_hint = is_due_to_variable and has_commands
            return f"{error}. {LATE_VARIABLE_HINT}" if needs_hint else str(error)
        return None

    if failures := [failure for spec in used.values() if (failure := error_of(spec))]:
        raise UsageError("\n".join(dict.fromkeys(failures)))


def _runners_of(job: JobSpec, names: Names) -> list[RunnerSpec]:
    """Leaves out a provider that cannot be told from `names`. Raises UsageError."""
    if not (job.runner and job.runner.type == BY_MODEL):
        return [runner for runner in (job.runner, *job.fallbacks) if runner]
    model = job.runner.settings["model"]
    paths = (path for expression in model.expressions for path in expression.paths)
    if all(path[0] in names for path in paths):
        try:
            return [split_model(model.text(names))[0]]
        except StepError as error:
            raise UsageError(str(error)) from None
    possible = possible_runners(job.runner)
    return [] if possible[1:] else possible


def _check_known_settings(spec: RunnerSpec, names: Names, late: set[str], *, is_own: bool) -> None:
    """Checks the settings that need no `late` variable or sub-plan input. Raises StepError."""
    known = {
        name: data
        for name, data in spec.settings.items()
        if isinstance(data, str) or (is_own and late.isdisjoint(variables_in(data)))
    }
    try:
        key = to_text(render(known, names).get("api_key_env", ""))
        if key in unset_variables(spec, names) - late:
            raise StepError(Code.AUTH, missing_key(key))
    except StepError as error:
        raise StepError(error.failure.code, f"the runner '{spec.name}': {error}") from None


def key_variables(plan: Plan, names: Names) -> set[str]:
    """Returns the variables that hold the runners' keys, as far as `names` tells before the run."""
    variables: set[str] = set()
    declared = (*plan.runners, *(job.runner for job in plan.jobs() if job.runner))
    for runner in (runner for each in declared for runner in possible_runners(each)):
        if runner.provider and "api_key_env" not in runner.settings:
            variables.update(PROVIDERS[runner.provider].key_variables)
    for runner in (runner for runner in plan.runners if runner.type != BY_MODEL):
        variables.update(RUNNER_TYPES[runner.type].key_variables)
        with suppress(StepError):  # it is added later, when the runner is set up
            variables.add(to_text(render(runner.settings.get("api_key_env", ""), names)))
    for step in plan.members.steps:
        for body in _sub_plans_in(step):
            inputs = dict(body.plan.input_defaults)
            for name, template in body.inputs.items():
                with suppress(StepError):
                    inputs[name] = render(template, names)
            variables |= key_variables(body.plan, {**names, "inputs": inputs})
    return variables - {""}


def _sub_plans_in(step: Step) -> Iterator[SubPlan]:
    """Yields the sub-plans in a step, but not those within other sub-plans."""
    body = step.each.body
    if isinstance(body, SubPlan):
        yield body
    elif isinstance(body, Members):
        for member in body.steps:
            yield from _sub_plans_in(member)


def add_workflow_secrets(
    secrets: Secrets, environ: Mapping[str, str], action_inputs: Mapping[str, str]
) -> None:
    """Adds the values of the workflow's `secrets`, and marks its literal values as public.

    It must be called before secrets are guessed from names or shapes, so that no literal is taken
    for one.
    """
    if is_in_workflow(environ):
        values = values_in_workflow(environ, action_inputs)
        for value in values.secrets:
            secrets.add(value, WORKFLOW_SECRET)
        for value in values.literals:
            secrets.add_literal(value)


def add_secrets(
    secrets: Secrets, loaded: Loaded, key_names: set[str], environ: Mapping[str, str]
) -> None:
    """Adds the secrets among the environment variables and the plan's inputs."""
    secrets.names = key_names.union(*(plan.secrets for plan in loaded.plan.with_sub_plans()))
    secrets.add_from(environ)
    secrets.add_from(loaded.inputs)


def mask_secret_inputs(
    loaded: Loaded, given: Mapping[str, Json], environ: Mapping[str, str]
) -> list[str]:
    """Masks secret inputs in the plan's document, where they are defaults. Returns their names."""
    key_names = key_variables(loaded.plan, {"inputs": loaded.inputs, "env": environ})
    secrets = Secrets()
    add_workflow_secrets(secrets, environ, {})
    add_secrets(secrets, loaded, key_names, environ)
    masked = {name: secrets.redact_data(value) for name, value in given.items()}
    for name, value in masked.items():
        loaded.document["inputs"][name]["default"] = value
    return [name for name in given if masked[name] != given[name]]
