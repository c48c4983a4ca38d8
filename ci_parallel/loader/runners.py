"""`runners`: their settings, and which one a job gets."""

from collections.abc import Mapping
from itertools import takewhile

from ci_parallel.core.results import Kind
from ci_parallel.core.values import one_of
from ci_parallel.loader.context import BuildContext, LoadState, RunnerDeclaration
from ci_parallel.loader.document import Map, is_template
from ci_parallel.loader.references import VisibleNames
from ci_parallel.loader.settings import RUNNERS

# A runner, and then those to fall back on.
Chain = tuple[RunnerDeclaration, ...]


def declare(
    section: Map, state: LoadState, visible: VisibleNames, path: tuple[str, ...]
) -> dict[str, RunnerDeclaration]:
    """`path` is how --set names the plan that has these runners."""
    given = section.get("runners") or Map(section.span)
    # A copy, since a YAML alias may share the mapping with another plan.
    runners = Map(given.span)
    for name in (name for name in given if not name.startswith("x-")):
        runners.take(given, name)
        runners[name] = state.overrides.apply(
            (*path, RUNNERS, name), given[name], given.spans[name]
        )
    return {name: RunnerDeclaration(name, runners, state, visible) for name in runners}


def visible_runners(context: BuildContext) -> Mapping[str, RunnerDeclaration]:
    return {
        name: one for layer in reversed(context.inherited.runners) for name, one in layer.items()
    }


def named_in(section: Map, context: BuildContext) -> Chain:
    """Empty if a name is wrong."""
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
    return is_template(section.get("runner")) and "id" in section


def preferring(section: Map, context: BuildContext) -> BuildContext:
    """The context, with the section's `runner` as the first choice of the jobs within."""
    is_late = has_runner_template(section)
    chain = named_in(section, context) if "runner" in section and not is_late else ()
    if not (chain or is_late):
        return context
    return context.inheriting(preferred=(chain, *context.inherited.preferred))


def count_runner_templates(section: Map, kind: Kind, context: BuildContext) -> int:
    """How many templates may name the job's runner before a fixed name does."""
    if "runner" in section:
        return int(has_runner_template(section))
    before = takewhile(
        lambda chain: not chain or not _may_serve(chain[0], kind), context.inherited.preferred
    )
    return sum(not chain for chain in before)


def choose(section: Map, kind: Kind, context: BuildContext) -> Chain:
    """The job's runners, unless a template names one."""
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
    if not is_late:
        section["runner"] = [runner.name for runner in chain] if chain[1:] else chain[0].name
    return chain


def _may_serve(runner: RunnerDeclaration, kind: Kind) -> bool:
    """One of an unknown type has been reported, and may have been meant for anything."""
    return runner.kind is None or runner.kind.serves == kind


def wrong_kind(runner: RunnerDeclaration, kind: Kind) -> str:
    assert runner.kind
    return f"the runner '{runner.name}' takes `{runner.kind.serves}` steps, not `{kind}`"


def _preferred(kind: Kind, context: BuildContext) -> Chain:
    visible = visible_runners(context)
    for preferred in filter(None, context.inherited.preferred):
        # By name, so that a sub-plan's own runner replaces its parent's.
        chain = tuple(visible[runner.name] for runner in preferred)
        if all(_may_serve(runner, kind) for runner in chain):
            return chain
    return ()


def _implied(section: Map, kind: Kind, context: BuildContext) -> Chain:
    if kind is not Kind.PROMPT:
        return ()
    for layer in context.inherited.runners:
        able = [one for one in layer.values() if _may_serve(one, kind)]
        if len(able) == 1:
            return (able[0],)
        if able:
            hint = f"add `runner:` here or under `defaults`: {', '.join(one.name for one in able)}"
            context.diagnostics.add(
                section.key_spans[kind], "several runners could take this prompt", hint
            )
            return ()
    hint = "declare one, as in `runners: {ai: {type: openai, url: …, model: …}}`"
    context.diagnostics.add(
        section.key_spans[kind], "a prompt needs a runner, and there is none", hint
    )
    return ()
