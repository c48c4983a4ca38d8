"""The environment variables that a plan's templates read."""

from collections.abc import Collection, Iterator, Mapping
from contextlib import suppress
from typing import Any, TypeVar

from msgspec import Struct
from msgspec.structs import astuple

from ci_parallel.core.errors import StepError
from ci_parallel.core.structs import replace
from ci_parallel.core.values import to_text
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.providers import PROVIDERS, is_built_in
from ci_parallel.plan.steps import Data, RunnerSpec
from ci_parallel.templates.expressions import Expression
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.scripts import Placeholder, Script
from ci_parallel.templates.template import Template, render

T = TypeVar("T")

# The key, among a sub-plan's names, of the set of its inputs whose values come from variables.
INPUTS_FROM_VARIABLES = "<inputs from variables>"


def names_for_runner(runner: RunnerSpec, scope: Scope) -> Names:
    """Returns the names for the templates in a runner's settings.

    They are the names of the plan that declares the runner. A variable that is unset there takes
    the job's value, since an earlier step may be the first to set it. A variable that has a value
    keeps it, so that no job can send the key elsewhere.
    """
    if is_built_in(runner):
        return scope.names
    names = scope.runner_names[runner.name]
    if not scope.env:
        return names
    late = {name: scope.env[name] for name in unset_variables(runner, names) if name in scope.env}
    return {**names, "env": {**names["env"], **late}} if late else names


def unset_variables(runner: RunnerSpec, names: Names) -> set[str]:
    """Returns the unset or empty variables that the runner needs for its settings or its key."""
    needed = set(variables_in(dict(runner.settings)))
    if runner.provider:
        provider = PROVIDERS[runner.provider]
        needed.update(provider.url_variables, provider.key_variables)
    with suppress(StepError):
        needed.add(to_text(render(runner.settings.get("api_key_env", ""), names)))
    return {name for name in needed if name and not to_text(names["env"].get(name, "")).strip()}


def variables_in(data: Data) -> Iterator[str]:
    paths = (path for expression in expressions_in(data) for path in expression.paths)
    return (str(path[1]) for path in paths if path[0] == "env" and len(path) > 1)


def expressions_in(data: Data) -> Iterator[Expression]:
    """Finds them in templates, scripts and the records of a job, at any depth."""
    if isinstance(data, Expression):
        yield data
    elif isinstance(data, Struct):
        yield from expressions_in(astuple(data))
    elif isinstance(data, Mapping | list | tuple):
        for inner in data.values() if isinstance(data, Mapping) else data:
            yield from expressions_in(inner)


def naming_variables(data: T, names: Names) -> T:
    """Turns each expression that reads a variable into plain text, such as `{{ env.NAME }}`.

    Returns the same object if it has no such expression.
    """
    named: T = _named(data, names.get(INPUTS_FROM_VARIABLES, ()))
    return named


def inputs_from_variables(inputs: Mapping[str, Data], names: Names) -> frozenset[str]:
    """Returns the inputs of a sub-plan whose values come from variables.

    `inputs` are the sub-plan's `with`, and `names` those of the plan around it.
    """
    return frozenset(
        name for name, data in inputs.items() if naming_variables(data, names) is not data
    )


def _named(data: Any, inputs: Collection[str]) -> Any:
    if isinstance(data, Template | Script):
        parts = tuple(_named_part(part, inputs) for part in data.parts)
        return data if _are_same(parts, data.parts) else _with(data, {"parts": parts})
    if isinstance(data, Struct) and not isinstance(data, Expression):
        fields = {name: getattr(data, name) for name in data.__struct_fields__}
        named = _named(fields, inputs)
        return data if named is fields else _with(data, named)
    if isinstance(data, dict):
        values = [_named(value, inputs) for value in data.values()]
        return data if _are_same(values, data.values()) else dict(zip(data, values, strict=True))
    if isinstance(data, list | tuple):
        values = [_named(value, inputs) for value in data]
        return data if _are_same(values, data) else type(data)(values)
    return data


def _with(struct: Any, fields: dict[str, Any]) -> Any:
    return replace(struct, **fields)


def _named_part(
    part: str | Expression | Placeholder, inputs: Collection[str]
) -> str | Expression | Placeholder:
    if isinstance(part, str):
        return part
    expression = part.expression if isinstance(part, Placeholder) else part
    for root, *rest in expression.paths:
        if root == "env" or (root == "inputs" and inputs and (not rest or rest[0] in inputs)):
            return f"{{{{ {expression.source} }}}}"
    return part


def _are_same(new: Collection[object], old: Collection[object]) -> bool:
    return all(left is right for left, right in zip(new, old, strict=True))
