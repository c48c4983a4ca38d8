"""Loads `junit`."""

from ci_parallel.core.structs import replace
from ci_parallel.loader.checks import build_paths_within
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.document import Map
from ci_parallel.plan.steps import JobSpec, RunnerSpec

_REMOTE_HINT = "a pod's files stay in the pod; remove `junit`, or run the job on this machine"


def add_junit(job: JobSpec, section: Map, context: BuildContext) -> JobSpec:
    if "junit" not in section:
        return job
    span, report = section.key_spans["junit"], context.diagnostics.add
    if section["junit"] == []:
        report(span, "'junit' is empty", "name the report that the job writes")
    for runner in filter(None, (job.runner, *job.fallbacks)):
        report(span, _not_local(runner), _REMOTE_HINT)
    if choice := job.runner_choice:
        options = {
            name: f"{_not_local(option)}; {_REMOTE_HINT}"
            if isinstance(option, RunnerSpec)
            else option
            for name, option in choice.options.items()
        }
        job = replace(job, runner_choice=replace(choice, options=options))
    paths = build_paths_within(section, "junit", context)
    if job.cache:
        # A hit then restores the report, and the cases are read from it again.
        job = replace(job, cache=replace(job.cache, outputs=(*job.cache.outputs, *paths)))
    return replace(job, junit=paths)


def _not_local(runner: RunnerSpec) -> str:
    return f"`junit` is for a process on this machine, and '{runner.name}' starts none"
