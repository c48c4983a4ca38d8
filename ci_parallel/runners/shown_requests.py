"""Makes the form of a request that is stored and shown, with variables' names for their values."""

from typing import TypeVar

from ci_parallel.core.attempts import NamedRequest
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json
from ci_parallel.plan.jobs import Job
from ci_parallel.plan.specs import PromptSpec, RunSpec
from ci_parallel.plan.variables import INPUTS_FROM_VARIABLES, naming_variables
from ci_parallel.runners.shell.invocation import bind
from ci_parallel.templates.lookup import Names

T = TypeVar("T")
_MOST_REMEMBERED = 256
# Each spec and its named form, by the spec's id. The entry keeps the spec alive, and so its id.
_remembered: dict[tuple[int, object], tuple[object, object]] = {}


def named_spec(spec: T, names: Names) -> T:
    """Calls `naming_variables`, and caches the result for all the items of a loop."""
    key = id(spec), names.get(INPUTS_FROM_VARIABLES)
    if (entry := _remembered.get(key)) is None:
        if len(_remembered) >= _MOST_REMEMBERED:
            _remembered.clear()
        entry = _remembered[key] = spec, naming_variables(spec, names)
    return entry[1]  # type: ignore[return-value]


def with_shown_form(request: dict[str, Json], job: Job) -> dict[str, Json]:
    """Adds the shown form to a command's or a prompt's request, if it differs. Raises StepError."""
    spec, changed = job.spec.details, {}
    if isinstance(spec, RunSpec) and (named := named_spec(spec, job.scope.names)) is not spec:
        changed = bind(replace(job, spec=replace(job.spec, details=named))).request
    elif isinstance(spec, PromptSpec):
        changed = _named_prompt(request, spec, job)
    return NamedRequest(request, changed) if changed else request


def _named_prompt(request: dict[str, Json], spec: PromptSpec, job: Job) -> dict[str, Json]:
    """The fields of a prompt's request that are shown differently from how they are sent."""
    names = job.scope.names
    changed: dict[str, Json] = {}
    if "history" in request:
        earlier = job.scope.conversations[job.spec.in_place_of or request["runner"]]
        if earlier.is_altered:
            raise StepError(
                Code.MASKED,
                "the conversation was stored without the value of a variable or a secret, so it "
                "cannot go on here; pass an input in place of the variable, or ask in the shards",
            )
        if messages := earlier.shown_messages:
            changed["history"] = [message for message in messages if message["role"] != "system"]
            if messages[0]["role"] == "system" and not spec.system:
                changed["system"] = messages[0]["content"]
    named = named_spec(spec, names)
    if named.text is not spec.text:
        changed["prompt"] = named.text.text(names)
    if named.system and named.system is not spec.system:
        changed["system"] = named.system.text(names)
    return changed
