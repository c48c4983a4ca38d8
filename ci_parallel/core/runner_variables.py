"""The variables that a runner needs, which an earlier step may be the first to set."""

from collections.abc import Iterator
from contextlib import suppress

from ci_parallel.core.errors import StepError
from ci_parallel.core.jobs import Scope
from ci_parallel.core.plan import Data, RunnerSpec
from ci_parallel.core.templates.lookup import Names
from ci_parallel.core.templates.template import Template, render
from ci_parallel.core.values import to_text


def names_for_runner(runner: RunnerSpec, scope: Scope) -> Names:
    """Those of the plan that declares it, and the job's values for the variables that it lacks.

    A variable that has a value there keeps it, so that no job can send the key elsewhere.
    """
    names = scope.runner_names[runner.name]
    if not scope.env:
        return names
    late = {name: scope.env[name] for name in unset_variables(runner, names) if name in scope.env}
    return {**names, "env": {**names["env"], **late}} if late else names


def unset_variables(runner: RunnerSpec, names: Names) -> set[str]:
    """Those that its settings read, and the one that holds its key. An empty one counts."""
    needed = set(variables_in(dict(runner.settings)))
    with suppress(StepError):
        needed.add(to_text(render(runner.settings.get("api_key_env", ""), names)))
    return {name for name in needed if name and not to_text(names["env"].get(name, "")).strip()}


def variables_in(data: Data) -> Iterator[str]:
    if isinstance(data, Template):
        paths = (path for expression in data.expressions for path in expression.paths)
        yield from (str(path[1]) for path in paths if path[0] == "env" and len(path) > 1)
    elif isinstance(data, dict | list):
        for inner in data.values() if isinstance(data, dict) else data:
            yield from variables_in(inner)
