"""`runners`: their settings, and which one a job gets."""

from collections.abc import Mapping
from functools import cached_property
from itertools import takewhile

from ci_parallel.core.results import Kind
from ci_parallel.core.shapes import LIMIT, RunnerType
from ci_parallel.core.values import one_of
from ci_parallel.loader.context import BuildContext, LoadState
from ci_parallel.loader.document import Map, is_template
from ci_parallel.loader.format import canonical, runner_shape
from ci_parallel.loader.references import TemplateChecker, VisibleNames
from ci_parallel.loader.settings import RUNNERS
from ci_parallel.plan.steps import RunnerSpec


class RunnerDeclaration:
    """One runner. A profile's has its templates checked only if the plan uses it."""

    def __init__(self, name: str, parent: Map, state: LoadState, visible: VisibleNames) -> None:
        self.name = name
        self.is_used = False
        self.kind: RunnerType | None = None
        self.section = Map(parent.spans[name])
        self._templates = TemplateChecker(state.diagnostics, visible)
        self._late: dict[str, tuple[str, object]] = {}
        given = parent[name]
        type_name = given.get("type") if isinstance(given, Map) else None
        if not isinstance(type_name, str) or type_name not in state.runner_types:
            span = given.spans["type"] if type_name else parent.key_spans[name]
            message = (
                f"unknown runner type '{type_name}'" if type_name else f"'{name}' needs a `type`"
            )
            state.diagnostics.add(
                span, message, one_of(str(type_name), state.runner_types, "types")
            )
            return
        self.kind = state.runner_types[type_name]
        self._check(given, type_name, self.kind, state)

    def _check(self, given: Map, type_name: str, kind: RunnerType, state: LoadState) -> None:
        shape = runner_shape(type_name, kind)
        fixed, templated = Map(given.span), []
        for written, value in given.items():
            field = shape.fields.get(canonical(written))
            is_late = isinstance(value, str) and value.startswith("{{")
            if (
                is_late
                and field
                and field is not LIMIT
                and field.scalars == "json"
                and not field.shape
            ):
                self._late[canonical(written)] = (field.expected, field.schema)
                templated.append(written)
            else:
                fixed.take(given, written)
        self.section = state.checker.check(fixed, given.span, shape)
        for written in templated:
            self.section.put(canonical(written), given[written], given.spans[written])

    @cached_property
    def spec(self) -> RunnerSpec:
        settings = {key: self._templates.data(self.section, key) for key in self.section}
        return RunnerSpec(self.name, settings.pop("type", ""), settings, self._late)


# A runner, and then those to fall back on.
Chain = tuple[RunnerDeclaration, ...]


def declare(
    section: Map, state: LoadState, visible: VisibleNames, path: tuple[str, ...] | None
) -> dict[str, RunnerDeclaration]:
    """`path` is the plan's for --set, or None if that may not reach these runners."""
    given = section.get("runners") or Map(section.span)
    # A copy, since a YAML alias may share the mapping with another plan.
    runners = Map(given.span)
    for name in (name for name in given if not name.startswith("x-")):
        runners.take(given, name)
        if path is not None:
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
