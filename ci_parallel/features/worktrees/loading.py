"""Loads `worktree` and `apply`."""

import hashlib
import json
import posixpath
from collections.abc import Iterator

from ci_parallel.core.errors import StepError
from ci_parallel.core.globs import expand_braces, is_git_directory
from ci_parallel.core.results import Kind
from ci_parallel.core.structs import replace
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.document import Map, bare, is_template
from ci_parallel.loader.jobs import build_job
from ci_parallel.plan.steps import Apply, Loop, Step, WorktreeSpec
from ci_parallel.templates.template import Template

# These keys decide whether and when a step runs but not what it does, so no fingerprint has them.
_INCIDENTAL = frozenset(
    {"name", "if", "async", "depends_on", "for_each", "shard", "first", "max_parallel", "reuse"}
    | {"live", "quiet", "idle_timeout", "stop_grace", "lock", "min_items", "key", "after"}
)


def add_worktree(step: Step, section: Map, inner: BuildContext, context: BuildContext) -> Step:
    """Loads `worktree`.

    It must be called after the step's other keys are loaded, since the step's fingerprint covers
    every name that their templates read.
    """
    value = section.get("worktree", False)
    if value is False:
        return step
    settings = value if isinstance(value, Map) else Map(section.spans["worktree"])
    allow, deny = (context.templates().listed(settings, key) for key in ("allow", "deny"))
    loop_keys = {"tolerate", "failure_mode"} if "for_each" in section else set()
    significant = {key: bare(section[key]) for key in section.keys() - _INCIDENTAL - loop_keys}
    require_changes = settings.get("require_changes", context.inherited.in_race)
    definition = json.dumps([significant, context.inherited.shell, require_changes], sort_keys=True)
    spec = WorktreeSpec(
        copy=_fixed_paths(settings, "copy", context),
        link=_fixed_paths(settings, "link", context),
        allow=allow if "allow" in settings else None,
        deny=deny,
        require_changes=require_changes,
        reuse=section.get("reuse", context.inherited.reuse) is not False,
        definition=hashlib.sha256(definition.encode()).hexdigest(),
        reads=tuple(dict.fromkeys(context.reads.names)),
    )
    return replace(step, worktree=spec)


def _fixed_paths(settings: Map, key: str, context: BuildContext) -> tuple[str, ...]:
    """Loads the globs of `copy` or `link`, which take no templates and stay in the workspace."""
    paths = []
    for path, span in settings.entries(key):
        name = posixpath.normpath(path.removeprefix("!"))
        paths.append(f"!{name}" if path.startswith("!") else name)
        if is_template(path):
            context.diagnostics.add(span, f"`{key}` takes no template", "write a path or a glob")
        elif not _is_within_workspace(name):
            hint = "name an ignored file or directory, relative to the workspace"
            context.diagnostics.add(span, f"`{key}` cannot take '{path}'", hint)
    return tuple(paths)


def _is_within_workspace(pattern: str) -> bool:
    try:
        firsts = {posixpath.normpath(path).partition("/")[0] for path in expand_braces(pattern)}
    except StepError:  # too many braces
        return False
    is_outside = not firsts.isdisjoint({"", ".", ".."})
    return not ("\0" in pattern or is_outside or any(map(is_git_directory, firsts)))


def build_apply(section: Map, context: BuildContext) -> Apply | None:
    """Loads `apply`. Its `check` gets the `copy` and `link` of every step that it may take from."""
    value = section["apply"]
    settings = value if isinstance(value, Map) else Map(section.span)
    parent, key = section.place_of("apply", "from")
    if key not in parent:
        return None
    source: str | Template = parent[key]
    if is_template(source):
        source = context.templates().template(parent, key)
        steps = [step for siblings, _ in context.visible.frames for step in siblings.built.values()]
        named = {
            path[1]
            for expression in source.expressions
            for path in expression.paths
            if path[0] == "step" and path[1:]
        }
        steps = [step for step in steps if step.id in named and _has_worktree(step)] or steps
    else:
        steps = list(_named_steps(parent, key, context))
    inner = [descendant for step in steps for descendant in step.walk()]
    specs = [step.worktree for step in inner if step.worktree]
    variables = tuple(
        (step.id, step.body.variable)
        for step in inner
        if isinstance(step.body, Loop) and _has_worktree(step)
    )
    loop_names = ["loop", *(name for _, name in variables)] if variables else []
    return Apply(
        source=source,
        check=_check_step(settings, context),
        commit=context.templates(*loop_names).optional(settings, "commit"),
        worktree=WorktreeSpec(
            copy=tuple(dict.fromkeys(path for spec in specs for path in spec.copy)),
            link=tuple(dict.fromkeys(path for spec in specs for path in spec.link)),
        ),
        variables=variables,
    )


def _named_steps(parent: Map, key: str, context: BuildContext) -> Iterator[Step]:
    """Yields the steps whose patches a step id in `from` may give. For a join, that is any step."""
    step_id, span = parent[key], parent.spans[key]
    context.templates().check_step_id(step_id, span)
    step = context.visible.step_named(step_id)
    if step and step.kind is Kind.JOIN:
        yield from (
            visible for siblings, _ in context.visible.frames for visible in siblings.built.values()
        )
    elif step and _has_worktree(step):
        yield step
    elif step:
        hint = f"add `worktree: true` to '{step_id}', or name the step that has it"
        context.diagnostics.add(span, f"'{step_id}' has no worktree, so it gives no patch", hint)


def _has_worktree(step: Step) -> bool:
    return any(inner.worktree for inner in step.walk())


def _check_step(settings: Map, context: BuildContext) -> Step | None:
    """Builds the step for `check`.

    It runs on this machine whichever runner is preferred, since the merged tree exists only here.
    """
    if "check" not in settings:
        return None
    section = Map(settings.span)
    section.put("run", settings["check"], settings.spans["check"])
    local = context.inheriting(preferred=(), reuse=False)
    job = build_job(section, Kind.RUN, local, in_sequence=False)
    settings["check"] = section["run"]
    return Step("check", job, timeout=context.inherited.timeout)
