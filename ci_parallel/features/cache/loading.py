"""Loads `cache`."""

from ci_parallel.core.structs import replace
from ci_parallel.loader.checks import build_paths_within
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.document import Map
from ci_parallel.plan.steps import CacheSpec, JobSpec


def add_cache(job: JobSpec, section: Map, context: BuildContext) -> JobSpec:
    if "cache" not in section:
        return job
    if "rounds" in section:
        message = "a later round would get the first one's result from the cache"
        context.diagnostics.add(section.key_spans["rounds"], message, "remove `rounds` or `cache`")
    settings = section["cache"]
    if settings.get("inputs") == []:
        hint = "name the files that the job reads, such as its sources and the lock file"
        context.diagnostics.add(settings.spans["inputs"], "'inputs' is empty", hint)
    spec = CacheSpec(
        inputs=context.templates().listed(settings, "inputs"),
        outputs=build_paths_within(settings, "outputs", context),
        env=tuple(settings.get("env", ())),
    )
    if section.get("worktree", False) is not False:
        return replace(job, cache=spec)
    if job.reuse and "reuse" in section:
        message = "`reuse` would skip the job without making the files of `cache`"
        context.diagnostics.add(section.key_spans["reuse"], message, "remove `reuse`")
    # The cache alone decides whether the job runs, whatever `reuse` it inherits.
    return replace(job, reuse=False, cache=spec)
