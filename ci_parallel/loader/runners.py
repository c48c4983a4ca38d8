"""`runners`: their settings, and which one a job gets."""

from collections.abc import Mapping
from functools import cached_property
from itertools import takewhile

from ci_parallel.core.plan import RunnerSpec
from ci_parallel.core.results import Kind
from ci_parallel.core.shapes import LIMIT, RunnerType
from ci_parallel.core.values import one_of
from ci_parallel.loader.context import BuildContext, LoadState
from ci_parallel.loader.format import canonical, runner_shape
from ci_parallel.loader.references import TemplateChecker, VisibleNames
from ci_parallel.loader.tree import Map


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
            is_template = isinstance(value, str) and value.startswith("{{")
            if (
                is_template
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


def declare(section: Map, state: LoadState, visible: VisibleNames) -> dict[str, RunnerDeclaration]:
    given = section.get("runners") or Map(section.span)
    return {
        name: RunnerDeclaration(name, given, state, visible)
        for name in given
        if not name.startswith("x-")
    }


def visible_runners(context: BuildContext) -> Mapping[str, RunnerDeclaration]:
    return {
        name: one for layer in reversed(context.inherited.runners) for name, one in layer.items()
    }


def named_in(section: Map, context: BuildContext) -> RunnerDeclaration | None:
    name, visible = section["runner"], visible_runners(context)
    if name not in visible:
        hint = one_of(name, visible, "runners") if visible else "declare it under `runners`"
        context.diagnostics.add(section.spans["runner"], f"there is no runner '{name}'", hint)
    return visible.get(name)


def has_runner_template(section: Map) -> bool:
    return "{{" in section.get("runner", "") and "id" in section


def preferring(section: Map, context: BuildContext) -> BuildContext:
    """The context, with the section's `runner` as the first choice of the jobs within."""
    if has_runner_template(section):
        return context.inheriting(preferred=(None, *context.inherited.preferred))
    runner = named_in(section, context) if "runner" in section else None
    return (
        context.inheriting(preferred=(runner, *context.inherited.preferred)) if runner else context
    )


def count_runner_templates(section: Map, kind: Kind, context: BuildContext) -> int:
    """How many templates may name the job's runner before a fixed name does."""
    if "runner" in section:
        return int(has_runner_template(section))
    before = takewhile(
        lambda one: one is None or (one.kind is not None and one.kind.serves != kind),
        context.inherited.preferred,
    )
    return sum(one is None for one in before)


def choose(section: Map, kind: Kind, context: BuildContext) -> RunnerDeclaration | None:
    """The job's runner, unless a template names one."""
    if has_runner_template(section):
        return None
    is_late = count_runner_templates(section, kind, context) > 0
    if "runner" in section:
        runner = named_in(section, context)
    else:
        runner = _preferred(kind, context) or (
            None if is_late else _implied(section, kind, context)
        )
    if runner is None or runner.kind is None:
        return None
    if runner.kind.serves != kind:
        hint = "name another runner, or remove `runner`"
        context.diagnostics.add(section.spans["runner"], wrong_kind(runner, kind), hint)
        return None
    runner.is_used = True
    if not is_late:
        section["runner"] = runner.name
    return runner


def wrong_kind(runner: RunnerDeclaration, kind: Kind) -> str:
    assert runner.kind
    return f"the runner '{runner.name}' takes `{runner.kind.serves}` steps, not `{kind}`"


def _preferred(kind: Kind, context: BuildContext) -> RunnerDeclaration | None:
    visible = visible_runners(context)
    # By name, so that a sub-plan's own runner replaces its parent's.
    runners = (visible[one.name] for one in context.inherited.preferred if one)
    return next((one for one in runners if one.kind is None or one.kind.serves == kind), None)


def _implied(section: Map, kind: Kind, context: BuildContext) -> RunnerDeclaration | None:
    if kind is not Kind.PROMPT:
        return None
    for layer in context.inherited.runners:
        able = [one for one in layer.values() if one.kind is None or one.kind.serves == kind]
        if len(able) == 1:
            return able[0]
        if able:
            hint = f"add `runner:` here or under `defaults`: {', '.join(one.name for one in able)}"
            context.diagnostics.add(
                section.key_spans[kind], "several runners could take this prompt", hint
            )
            return None
    hint = "declare one, as in `runners: {ai: {type: openai, url: …, model: …}}`"
    context.diagnostics.add(
        section.key_spans[kind], "a prompt needs a runner, and there is none", hint
    )
    return None
