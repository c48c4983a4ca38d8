"""What can be known of a loaded plan before anything runs, beyond what the loader can tell."""

import json
import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.bounds import MIB
from ci_parallel.core.errors import Code, StepError, UsageError
from ci_parallel.core.results import Kind
from ci_parallel.core.values import Json, to_text
from ci_parallel.features.shards.recorded import Shard, digest_of
from ci_parallel.github.commands import TOKEN_HINT, is_in_workflow, pull_request_in
from ci_parallel.github.workflow_secrets import values_in_workflow
from ci_parallel.loader.load import Loaded
from ci_parallel.plan.specs import RunSpec
from ci_parallel.plan.steps import JobSpec, Loop, Members, Plan, RunnerSpec, Step, SubPlan
from ci_parallel.plan.variables import unset_variables, variables_in
from ci_parallel.runners.dispatch import RUNNER_TYPES, Dispatcher, missing_key
from ci_parallel.system.files import read_bounded
from ci_parallel.system.redaction import Secrets
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.template import render

LATE_VARIABLE_HINT = (
    "If an earlier step writes it to $GITHUB_ENV, mention GITHUB_ENV in that step's script; "
    "a comment is enough"
)
_PATH = re.compile(r"[\w./-]+")
# The usual way to write one variable, which shows that the line writes no other.
_ASSIGNMENT = re.compile(r"""\becho +["']?(\w+)=[^\n;&|>\\]*>> *"?\$\{?GITHUB_ENV""")

# Shards and their merge may well differ in these.
_LIMITS = ("max_parallel", "group_max_parallel", "failure_mode")


# Which jobs will lack a variable that is not set when the run starts.


class LateVariables:
    """Any program could write to $GITHUB_ENV, and then no missing key would be reported early.

    So a step counts only if its script, or a file that the script names, mentions GITHUB_ENV.
    """

    def __init__(self, plan: Plan, workspace: Path) -> None:
        self._plan = plan
        self._workspace = workspace
        self._lacking: dict[str, list[JobSpec]] = {}
        holders: list[Plan | Step] = [*plan.with_sub_plans(), *plan.walk()]
        directories = (holder.working_directory for holder in holders)
        self._directories = {"", *(directory.source for directory in directories if directory)}

    def jobs_without(self, variable: str) -> list[JobSpec]:
        """Those that no `env` around them, and no step that they wait for, can give it to."""
        if variable not in self._lacking:
            self._lacking[variable] = list(self._among(self._plan.members, variable))
        return self._lacking[variable]

    def _among(self, members: Members, variable: str) -> Iterator[JobSpec]:
        writers = 0
        for position, step in enumerate(members.steps):
            if not members.order.upstream[position] & writers:
                yield from self._within(step, variable)
                writers |= (
                    any(self._may_write(inner, variable) for inner in step.walk()) << position
                )

    def _within(self, step: Step, variable: str) -> Iterator[JobSpec]:
        body = step.body
        if variable in step.env or (isinstance(body, SubPlan) and variable in body.plan.env):
            return
        if isinstance(body, JobSpec):
            yield body
        elif isinstance(body, Loop):
            yield from self._within(body.each, variable)
        elif step.members:
            yield from self._among(step.members, variable)

    def _may_write(self, step: Step, variable: str) -> bool:
        if not (isinstance(step.body, JobSpec) and isinstance(step.body.details, RunSpec)):
            return False
        command = step.body.details.command
        if isinstance(command, tuple):
            script = " ".join(word.source for word in command)
        else:
            script = "".join(part if isinstance(part, str) else "$value" for part in command.parts)

        def unless_another(assignment: re.Match[str]) -> str:
            return assignment[0] if assignment[1] == variable else ""

        return any(
            "GITHUB_ENV" in text and "GITHUB_ENV" in _ASSIGNMENT.sub(unless_another, text)
            for text in self._with_named_files(script)
        )

    def _with_named_files(self, script: str) -> Iterator[str]:
        yield script
        for word in set(_PATH.findall(script)):
            for directory in self._directories:
                with suppress(OSError, ValueError):
                    if (path := self._workspace / directory / word).is_file():
                        yield read_bounded(path, MIB).decode(errors="replace")


# What can be known of a loaded plan before anything runs, beyond what the loader can tell.


def key_variables(plan: Plan, names: Names) -> set[str]:
    """The variables that hold the runners' keys, as far as `names` can tell before the run."""
    found: set[str] = set()
    for runner in plan.runners:
        found.update(RUNNER_TYPES[runner.type].key_variables)
        with suppress(StepError):  # it is named once its template has a value
            found.add(to_text(render(runner.settings.get("api_key_env", ""), names)))
    for step in plan.members.steps:
        for body in _sub_plans_in(step):
            inputs = dict(body.plan.input_defaults)
            for name, given in body.inputs.items():
                with suppress(StepError):
                    inputs[name] = render(given, names)
            found |= key_variables(body.plan, {**names, "inputs": inputs})
    return found - {""}


def _sub_plans_in(step: Step) -> Iterator[SubPlan]:
    """Only the outermost ones."""
    body = step.body.each.body if isinstance(step.body, Loop) else step.body
    if isinstance(body, SubPlan):
        yield body
    elif isinstance(body, Members):
        for member in body.steps:
            yield from _sub_plans_in(member)


def add_workflow_secrets(
    secrets: Secrets, environ: Mapping[str, str], action_inputs: Mapping[str, str]
) -> None:
    """Before any guess is made, since the workflow's literals are not to be guessed."""
    if is_in_workflow(environ):
        found = values_in_workflow(environ, action_inputs)
        for value in found.secrets:
            secrets.add(value, "one of the workflow's `secrets`")
        for value in found.literals:
            secrets.add_literal(value)


def add_secrets(
    secrets: Secrets, loaded: Loaded, key_names: set[str], environ: Mapping[str, str]
) -> None:
    secrets.names = key_names.union(*(plan.secrets for plan in loaded.plan.with_sub_plans()))
    secrets.add_from(environ)
    secrets.add_from(loaded.inputs)


def mask_secret_inputs(
    loaded: Loaded, given: Mapping[str, Json], environ: Mapping[str, str]
) -> list[str]:
    """Masks them in the document, which has the given inputs as defaults. Returns their names."""
    key_names = key_variables(loaded.plan, {"inputs": loaded.inputs, "env": environ})
    secrets = Secrets()
    add_workflow_secrets(secrets, environ, {})
    add_secrets(secrets, loaded, key_names, environ)
    masked = {name: secrets.redact_data(value) for name, value in given.items()}
    for name, value in masked.items():
        loaded.document["inputs"][name]["default"] = value
    return [name for name in given if masked[name] != given[name]]


def check_runners(plan: Plan, dispatcher: Dispatcher, names: Names, workspace: Path) -> None:
    """A missing key must not come to light only after an hour of other work. Raises UsageError."""
    used = {id(runner): runner for job in plan.jobs() for runner in _runners_of(job)}
    variables = LateVariables(plan, workspace)

    def is_set_in_time(variable: str, spec: RunnerSpec) -> bool:
        lacking = variables.jobs_without(variable)
        return not any(runner is spec for job in lacking for runner in _runners_of(job))

    def error_of(spec: RunnerSpec) -> str | None:
        unset = unset_variables(spec, names)
        late = {variable for variable in unset if is_set_in_time(variable, spec)}
        # A sub-plan's runner can be set up only once that has its inputs.
        is_own = any(spec is own for own in plan.runners)
        try:
            if is_own and not late:
                dispatcher.set_up(spec, names)
            elif not dispatcher.is_offline(spec):
                _check_in_part(spec, names, late, is_own=is_own)
        except StepError as error:
            is_due_to_variable = any(variable in str(error) for variable in unset - late)
            has_commands = any(job.kind is Kind.RUN for job in plan.jobs())
            return str(error) + f". {LATE_VARIABLE_HINT}" * (is_due_to_variable and has_commands)
        return None

    if failures := [failure for spec in used.values() if (failure := error_of(spec))]:
        raise UsageError("\n".join(dict.fromkeys(failures)))


def _runners_of(job: JobSpec) -> list[RunnerSpec]:
    return [runner for runner in (job.runner, *job.fallbacks) if runner]


def _check_in_part(spec: RunnerSpec, names: Names, late: set[str], *, is_own: bool) -> None:
    """The settings that do not wait for a `late` variable, or for inputs. Raises StepError."""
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


def check_review_token(plan: Plan, names: Names, workspace: Path) -> None:
    """Before the review is paid for. Raises UsageError."""
    if names["env"].get("GITHUB_TOKEN") or not pull_request_in(names["github"]):
        return

    def comments(job: JobSpec) -> bool:
        return job.kind is Kind.FINDINGS and bool(job.details.comments)

    if any(map(comments, plan.jobs())) and any(
        map(comments, LateVariables(plan, workspace).jobs_without("GITHUB_TOKEN"))
    ):
        raise UsageError(f"{TOKEN_HINT}. {LATE_VARIABLE_HINT}")


def shard_identity(
    loaded: Loaded, shard: Shard | None, environ: Mapping[str, str]
) -> dict[str, Json]:
    """What `merge` compares to tell that shards belong together. Raises UsageError."""
    if not any(isinstance(step.body, Loop) and step.body.sharded for step in loaded.plan.walk()):
        raise UsageError("no loop of this plan has `shard: true`; add it to the loop to divide")
    identity: dict[str, Json] = {
        # Shards of the first release have only `plan_digest`. It misses a difference in data that
        # is named like a limit, such as an input `max_parallel`, which `data_digest` sees.
        "plan_digest": digest_of(_without_limits(loaded.document)),
        "data_digest": digest_of(_without_own_limits(loaded.document)),
    }
    if shard:
        parts = [environ.get(name, "") for name in ("GITHUB_RUN_ID", "GITHUB_RUN_ATTEMPT")]
        attempt = [int(part) if part.isdecimal() else 0 for part in parts]
        identity["shard"] = {**shard._asdict(), "attempt": attempt}
    return identity


def _without_own_limits(part: Json) -> Json:
    """`part` is a plan, its defaults, a runner or a step. The data within stays as it is."""
    kept = {key: part[key] for key in part if key not in _LIMITS}
    for key in kept.keys() & {"plan", "defaults", "per_host"}:
        kept[key] = _without_own_limits(kept[key])
    for key in kept.keys() & {"steps", "parallel"}:
        kept[key] = [_without_own_limits(step) for step in kept[key]]
    if "runners" in kept:
        kept["runners"] = {name: _without_own_limits(one) for name, one in kept["runners"].items()}
    return json.loads(json.dumps(kept, sort_keys=True))


def _without_limits(document: Json) -> Json:
    """Drops those keys at any depth, also within data."""
    if isinstance(document, dict):
        return {
            key: _without_limits(document[key]) for key in sorted(document) if key not in _LIMITS
        }
    return (
        [_without_limits(inner) for inner in document] if isinstance(document, list) else document
    )
