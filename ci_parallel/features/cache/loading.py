"""`cache` and `artifacts`."""

from ci_parallel.core.errors import StepError
from ci_parallel.core.globs import WITHIN_HINT, why_not_within
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.document import Map, is_template
from ci_parallel.plan.steps import CacheSpec, Data


def reuse_of(section: Map, context: BuildContext) -> bool | None:
    """A command whose files are wanted is never reused, since only its answer would come back."""
    reuse: bool | None = section.get("reuse", context.inherited.reuse)
    key = next((key for key in ("cache", "artifacts") if key in section), None)
    if key is None or "run" not in section or section.get("worktree", False) is not False:
        return reuse
    if section.get("reuse"):
        message = f"`reuse` would skip the job without making the files of `{key}`"
        context.diagnostics.add(section.key_spans["reuse"], message, "remove `reuse`")
    return False


def build_cache(section: Map, context: BuildContext) -> CacheSpec | None:
    if "cache" not in section:
        return None
    if "rounds" in section:
        message = "a later round would get the first one's result from the cache"
        context.diagnostics.add(section.key_spans["rounds"], message, "remove `rounds` or `cache`")
    given = section["cache"]
    if given.get("inputs") == []:
        hint = "name the files that the job reads, such as its sources and the lock file"
        context.diagnostics.add(given.spans["inputs"], "'inputs' is empty", hint)
    return CacheSpec(
        inputs=context.templates().listed(given, "inputs"),
        outputs=build_paths_within(given, "outputs", context),
        env=tuple(given.get("env", ())),
    )


def build_paths_within(parent: Map, key: str, context: BuildContext) -> Data:
    """A path with a template in it is checked once that has a value."""
    if key not in parent:
        return ()

    for path, span in parent.entries(key):
        try:
            problem = None if is_template(path) else why_not_within(path)
        except StepError as error:
            context.diagnostics.add(span, str(error), "write fewer braces")
            continue
        if problem:
            context.diagnostics.add(span, f"`{key}` cannot take '{path}': {problem}", WITHIN_HINT)
    return context.templates().listed(parent, key)
