"""Loads `runners`, and decides which runner each job gets."""

from collections.abc import Mapping
from itertools import takewhile

from ci_parallel.core.events import Notice
from ci_parallel.core.results import Kind
from ci_parallel.core.values import one_of
from ci_parallel.loader.context import BuildContext, LoadState, ModelDeclaration, RunnerDeclaration
from ci_parallel.loader.document import Map, is_template
from ci_parallel.loader.references import VisibleNames
from ci_parallel.loader.settings import RUNNERS_KEY

# A runner, and then those to fall back on.
Chain = tuple[RunnerDeclaration, ...]


def declare(
    section: Map, state: LoadState, visible: VisibleNames, path: tuple[str, ...]
) -> dict[str, RunnerDeclaration]:
    """Loads the section's `runners`. `path` is how --set names the plan that has them."""
    declared = section.get("runners") or Map(section.span)
    # The mapping is copied, since a YAML alias may share it with another plan.
    runners = Map(declared.span)
    for name in (name for name in declared if not name.startswith("x-")):
        runners.take(declared, name)
        runners[name] = state.overrides.apply(
            (*path, RUNNERS_KEY, name), declared[name], declared.spans[name]
        )
    return {name: RunnerDeclaration(name, runners, state, visible) for name in runners}


def visible_runners(context: BuildContext) -> Mapping[str, RunnerDeclaration]:
    return {
        name: runner
        for layer in reversed(context.inherited.runners)
        for name, runner in layer.items()
    }


def named_in(section: Map, context: BuildContext) -> Chain:
    """Returns the runners that the section's `runner` names, or none if a name is wrong."""
    entries, visible = section.entries("runner"), visible_runners(context)
    chain = []
    for name, span in entries:
        runner = visible.get(name)
        if runner is None:
            hint = one_of(name, visible, "runners") if visible else "declare it under `runners`"
            context.diagnostics.add(span, f"there is no runner '{name}'", hint)
        elif len(entries) > 1 and runner.kind and runner.kind.serves is not Kind.PROMPT:
            message = (
                f"only prompts fall back, since other work may be half done; '{name}' takes none"
            )
            context.diagnostics.add(span, message, "name one runner")
        else:
            chain.append(runner)
    return tuple(chain) if len(chain) == len(entries) else ()


def has_runner_template(section: Map) -> bool:
    """Whether a step's `runner` is a template. `defaults`, which has no id, cannot have one."""
    return is_template(section.get("runner")) and "id" in section


def preferring(section: Map, context: BuildContext) -> BuildContext:
    """Returns the context in which the section's `runner` is the first choice of the jobs."""
    is_late = has_runner_template(section)
    chain = named_in(section, context) if "runner" in section and not is_late else ()
    if not (chain or is_late):
        return context
    return context.inheriting(preferred=(chain, *context.inherited.preferred))


def count_runner_templates(section: Map, kind: Kind, context: BuildContext) -> int:
    """Counts the templates that may name the job's runner before a fixed name does."""
    if "runner" in section:
        return int(has_runner_template(section))
    before = takewhile(
        lambda chain: not chain or not _may_serve(chain[0], kind), context.inherited.preferred
    )
    return sum(not chain for chain in before)


def choose(section: Map, kind: Kind, context: BuildContext) -> Chain:
    """Returns the job's runner and its fallbacks, or nothing if its `runner` is a template."""
    if has_runner_template(section):
        return ()
    is_late = count_runner_templates(section, kind, context) > 0
    if "runner" in section:
        chain = named_in(section, context)
    else:
        chain = _preferred(kind, context) or (() if is_late else _implied(section, kind, context))
    if not chain or any(runner.kind is None for runner in chain):
        return ()
    if not _may_serve(chain[0], kind):
        hint = "name another runner, or remove `runner`"
        context.diagnostics.add(section.spans["runner"], wrong_kind(chain[0], kind), hint)
        return ()
    for runner in chain:
        runner.is_used = True
    if not (is_late or isinstance(chain[0], ModelDeclaration)):
        section["runner"] = [runner.name for runner in chain] if chain[1:] else chain[0].name
    return chain


def _may_serve(runner: RunnerDeclaration, kind: Kind) -> bool:
    """A runner of an unknown type has been reported already, so it is taken to serve any job."""
    return runner.kind is None or runner.kind.serves == kind


def wrong_kind(runner: RunnerDeclaration, kind: Kind) -> str:
    assert runner.kind
    return f"the runner '{runner.name}' takes `{runner.kind.serves}` steps, not `{kind}`"


def _preferred(kind: Kind, context: BuildContext) -> Chain:
    visible = visible_runners(context)
    for preferred in filter(None, context.inherited.preferred):
        # They are looked up by name, so that a sub-plan's own runner replaces its parent's.
        chain = tuple(visible[runner.name] for runner in preferred)
        if all(_may_serve(runner, kind) for runner in chain):
            return chain
    return ()


def _implied(section: Map, kind: Kind, context: BuildContext) -> Chain:
    """A prompt that names no runner gets the nearest one that takes prompts, if it is alone.

    If there is none, or `defaults.model` is as near, its model names a provider.
    """
    if kind is not Kind.PROMPT:
        return ()
    layers, default_model = context.inherited.runners, context.inherited.model
    for layer in layers[: len(layers) - context.inherited.layers_under_model]:
        candidates = [runner for runner in layer.values() if _may_serve(runner, kind)]
        if len(candidates) == 1:
            return (candidates[0],)
        if candidates:
            names = ", ".join(runner.name for runner in candidates)
            hint = f"add `runner:` here or under `defaults`: {names}"
            context.diagnostics.add(
                section.key_spans[kind], "several runners could take this prompt", hint
            )
            return ()
    if "model" in section:
        return (ModelDeclaration(section, context.state, context.templates()),)
    if default_model:
        return (default_model,)
    if not section.was_given("model"):
        hint = "add `model: PROVIDER/NAME`, as in `model: ollama/llama3.2`, or declare a runner"
        context.diagnostics.add(section.key_spans[kind], "a prompt needs a model", hint)
    return ()


def with_default_model(defaults: Map, context: BuildContext, *, is_own: bool) -> BuildContext:
    """Adds `defaults.model`. If it is the profile's, the plan's runners win."""
    if "model" not in defaults:
        return context
    if chain := _preferred(Kind.PROMPT, context):
        message = f"`defaults.model` is not used, since the runner '{chain[0].name}' is the default"
        context.state.notices += [Notice(message, is_warning=True)] if is_own else []
    return context.inheriting(
        model=ModelDeclaration(defaults, context.state, context.templates()),
        layers_under_model=len(context.inherited.runners) - (not is_own),
    )
