"""Reads a plan, and turns it into a checked `Plan`."""

import os
import select
import sys
from collections.abc import Mapping
from functools import partial
from pathlib import Path
from typing import Any

from msgspec import Struct

from ci_parallel.core.bounds import MAX_PLAN_BYTES, MAX_PLAN_NODES
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import Notice, RunSettings
from ci_parallel.core.shapes import RunnerType
from ci_parallel.core.structs import replace
from ci_parallel.core.units import parse_duration
from ci_parallel.core.values import Json, one_of
from ci_parallel.loader.checker import Checker
from ci_parallel.loader.checks import check_default
from ci_parallel.loader.context import (
    BuildContext,
    Builders,
    Inherited,
    LoadState,
    RunnerDeclaration,
)
from ci_parallel.loader.diagnostics import Diagnostics, SourceFile, Span
from ci_parallel.loader.document import Map, Parsed, Seq, UnreadableError, bare, parse_yaml
from ci_parallel.loader.format import INPUT, PLAN
from ci_parallel.loader.included_files import has_changed
from ci_parallel.loader.jobs import shell_of, with_process_keys
from ci_parallel.loader.references import VisibleNames
from ci_parallel.loader.runners import declare, preferring, with_default_model
from ci_parallel.loader.settings import (
    DEFAULTS_PATH,
    Options,
    Overrides,
    layer_defaults,
    load_profile,
    profile_name,
)
from ci_parallel.loader.steps import build_members
from ci_parallel.plan.steps import (
    BUILT_IN_OUTPUTS,
    Budget,
    FailureMode,
    Members,
    Plan,
    SubPlan,
    order_of,
)
from ci_parallel.system.files import decode_file, read_at_most, read_text_file, reason

DEFAULT_PLANS = ("ci-parallel.yml", "ci-parallel.yaml")
_NAMES_OF_STDIN = ("/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")


class PlanText(Struct, frozen=True):
    """The text of a plan, and where it came from."""

    name: str
    text: str
    # This is None for stdin and for a plan that is written in a workflow.
    path: Path | None = None
    is_stdin: bool = False


class Loaded(Struct, frozen=True):
    """A checked plan, with the inputs and the settings that it runs with."""

    plan: Plan
    inputs: dict[str, Json]
    settings: RunSettings
    notices: list[Notice]
    # The effective plan as plain data, with each alias replaced by its key.
    document: Map


def default_plan(workspace: Path) -> str | None:
    return next((name for name in DEFAULT_PLANS if (workspace / name).exists()), None)


def read_plan(name: str, workspace: Path) -> PlanText:
    """Reads a plan's file, or stdin for `-`. Raises PlanError."""
    try:
        if name == "-":
            # A signal that comes just before a blocking read would be handled only after it.
            while not select.select([sys.stdin], [], [], 0.2)[0]:
                pass
            text = decode_file(read_at_most(sys.stdin.buffer, MAX_PLAN_BYTES))
            return PlanText("<stdin>", text, is_stdin=True)
        path = workspace / name
        text = read_text_file(path, MAX_PLAN_BYTES)
        return PlanText(name, text, path.resolve(), is_stdin=name in _NAMES_OF_STDIN)
    except OSError as error:
        why, hint = reason(error), f"give the path of a YAML or JSON file, relative to {workspace}"
    except ValueError as error:
        why, hint = str(error), "a plan is a text file; long lists belong in `for_each: {file: …}`"
    raise Diagnostics().fatal(Span(SourceFile(name)), f"cannot read the plan: {why}", hint)


def load_plan(
    source: PlanText,
    options: Options,
    *,
    workspace: Path,
    environ: Mapping[str, str],
    runner_types: Mapping[str, RunnerType],
    builders: Builders,
) -> Loaded:
    """Checks and builds the plan. Raises a PlanError that lists every problem."""
    diagnostics, sub_plans = Diagnostics(), SubPlans()
    checker = Checker(diagnostics)
    profile, ceiling = load_profile(options, workspace, environ, checker)
    state = LoadState(
        diagnostics,
        checker,
        Overrides(options.assignments, diagnostics),
        runner_types,
        builders,
        workspace,
        sub_plans,
        is_stdin_used=source.is_stdin,
    )
    parsed = _parse(source, diagnostics)
    sub_plans.nodes = parsed.nodes
    context = BuildContext(
        state,
        Inherited(1, FailureMode.FAIL_FAST),
        VisibleNames(()),
        source.path.parent if source.path else workspace,
        (source.path,) if source.path else (),
    )

    section = check_plan(_with_set_defaults(parsed, state), parsed.span, context)
    layered = layer_defaults(section.get("defaults") or Map(parsed.span), profile, options, checker)
    defaults = section["defaults"] = layered.defaults
    for name in section.get("runners", ()):  # the plan's own replaces the profile's
        profile.get("runners", {}).pop(name, None)
    from_profile = declare(profile, state, VisibleNames(section.get("inputs", {})), ())
    context = context.inheriting(runners=(from_profile,))
    has_own_model = layered.layers.get("model") != "profile"
    plan = build_plan(section, context, from_profile, has_own_model=has_own_model)
    _check_outputs(section, diagnostics)
    _check_inputs(section, options, diagnostics)
    state.overrides.report_unused()
    diagnostics.raise_any()

    # The setting is noted before a wider step raises it.
    max_parallel = layered.origin_of("max_parallel")
    widest = max(state.widest, defaults.get("group_max_parallel", 0))
    if not layered.has_hard_limit and widest > defaults["max_parallel"]:
        defaults.setdefault("group_max_parallel", defaults["max_parallel"])
        defaults["max_parallel"] = widest
    settings = RunSettings(
        max_parallel=max_parallel,
        failure_mode=layered.origin_of("failure_mode"),
        run_limit=defaults["max_parallel"],
        max_parallel_ceiling={"value": checker.ceiling, "from": str(ceiling)},
    )
    if name := profile_name(profile):
        settings["profile"] = name
    return Loaded(
        plan=replace(plan, max_jobs=defaults["max_parallel"]),
        inputs={**plan.input_defaults, **options.inputs},
        settings=settings,
        notices=[*map(Notice, layered.notices), *dict.fromkeys(state.notices)],
        document=section,
    )


def _parse(source: PlanText, diagnostics: Diagnostics) -> Parsed:
    source_file = SourceFile(source.name, source.text)
    try:
        parsed = parse_yaml(source_file, diagnostics)
    except UnreadableError:
        raise diagnostics.error() from None
    if parsed.value is None:
        raise diagnostics.fatal(
            Span(source_file), "the plan is empty", "write a list of steps, as in `- run: make`"
        )
    return parsed


def _with_set_defaults(parsed: Parsed, state: LoadState) -> Json:
    """Returns the plan's mapping, with each `--set defaults.KEY` laid over it."""
    document = as_mapping(parsed)
    if isinstance(document, Map):
        span = document.spans.get("defaults", parsed.span)
        if (
            defaults := state.overrides.apply(DEFAULTS_PATH, document.get("defaults"), span)
        ) is not None:
            document.put("defaults", defaults, span, document.key_spans.get("defaults"))
    return document


def _check_outputs(section: Map, diagnostics: Diagnostics) -> None:
    for name in section.get("outputs", ()):
        if name.lower() in BUILT_IN_OUTPUTS:
            hint = f"choose a name other than {', '.join(BUILT_IN_OUTPUTS)}"
            diagnostics.add(
                section["outputs"].key_spans[name],
                f"'{name}' is the name of a built-in output",
                hint,
            )


def _check_inputs(section: Map, options: Options, diagnostics: Diagnostics) -> None:
    inputs = section.get("inputs", {})
    for name, value in options.inputs.items():
        if name in inputs:
            inputs[name]["default"] = value
        else:
            hint = one_of(name, inputs, "inputs") if inputs else "declare it under `inputs`"
            diagnostics.add(
                Span(SourceFile(f"input {name}")), f"the plan has no input '{name}'", hint
            )
    for name in required_inputs(section) if options.needs_inputs else ():
        hint = f"pass --input {name}=VALUE or the action's `inputs`, or give it a `default`"
        diagnostics.add(inputs.key_spans[name], f"the input '{name}' is missing", hint)


# What follows loads one plan file, which may be a sub-plan.


def as_mapping(parsed: Parsed) -> Any:
    """Returns the plan as a mapping. A bare list stands for a plan that has only `steps`."""
    if not isinstance(parsed.value, Seq):
        return parsed.value
    plan = Map(parsed.span)
    plan.put("steps", parsed.value, parsed.span)
    return plan


def check_plan(document: object, span: Span, context: BuildContext) -> Map:
    """Checks the plan's top-level keys and its inputs, but not yet its steps."""
    checker = context.state.checker
    section = checker.check(document, span, PLAN)
    if "inputs" in section:
        declared = section["inputs"]
        section["inputs"] = inputs = Map(declared.span)
        for name, value in declared.items():
            where = declared.spans[name]
            checked = Map(where) if value is None else checker.check(value, where, INPUT)
            checked.has_unknown_keys |= not (value is None or isinstance(value, Map))
            if "default" in checked:
                check_default(checked["default"], checked.spans["default"], context)
            inputs.put(name, checked, where, declared.key_spans[name])
    return section


def required_inputs(section: Map) -> list[str]:
    inputs = section.get("inputs", {})
    return [
        name
        for name, declaration in inputs.items()
        if "default" not in declaration and not declaration.has_unknown_keys
    ]


def build_plan(
    section: Map,
    context: BuildContext,
    profile: Mapping[str, RunnerDeclaration] | None = None,
    *,
    has_own_model: bool = True,
) -> Plan:
    """Builds what `check_plan` returned, and leaves `section` as `materialize` should print it."""
    inputs, defaults = section.get("inputs", {}), section.get("defaults") or Map(section.span)
    context = replace(context, visible=VisibleNames(inputs))
    runners = declare(section, context.state, context.visible, context.path)
    context = _with_defaults(
        section, defaults, context.inheriting(runners=(runners, *context.inherited.runners))
    )
    context = with_default_model(defaults, context, is_own=has_own_model)
    templates = context.templates()
    env = templates.mapping(section, "env")
    members, outputs = Members((), order_of([], sequential=True)), {}
    if "steps" in section:
        members, siblings = build_members(section, "steps", context)
        ended = replace(context, visible=context.visible.within(siblings, None))
        outputs = ended.templates().mapping(section, "outputs")

    runners = {
        **{name: runner for name, runner in (profile or {}).items() if runner.is_used},
        **runners,
    }
    specs = tuple(runner.spec for runner in runners.values())
    if "model" in defaults and context.inherited.model:
        specs += (context.inherited.model.spec,)
    if runners:
        section["runners"] = {name: runner.section for name, runner in runners.items()}
    budget = section.get("budget")
    return Plan(
        members,
        name=section.get("name"),
        input_defaults={
            name: bare(declaration["default"])
            for name, declaration in inputs.items()
            if "default" in declaration
        },
        env=env,
        working_directory=templates.optional(defaults, "working_directory"),
        secrets=tuple(section.get("secrets", ())),
        runners=specs,
        outputs=outputs,
        budget=Budget(budget.get("tokens"), budget.get("usd")) if budget else None,
        timeout=parse_duration(section["timeout"]) if "timeout" in section else None,
        max_jobs=defaults.get("max_parallel"),
        failure_mode=context.inherited.failure_mode,
    )


def _with_defaults(section: Map, defaults: Map, context: BuildContext) -> BuildContext:
    inherited = context.inherited
    limit = defaults.get("group_max_parallel") or defaults.get("max_parallel")
    if context.path:
        context.state.widest = max(context.state.widest, limit or 0)
    budget = section.get("budget") or Map(section.span)
    return preferring(defaults, with_process_keys(defaults, context)).inheriting(
        group_limit=limit or inherited.group_limit,
        failure_mode=FailureMode(defaults.get("failure_mode", inherited.failure_mode)),
        timeout=parse_duration(defaults["timeout"]) if "timeout" in defaults else inherited.timeout,
        retries=defaults.get("retries", inherited.retries),
        reuse=defaults.get("reuse", inherited.reuse),
        shell=shell_of(defaults, context),
        usd_budget=budget.key_spans["usd"] if "usd" in budget else inherited.usd_budget,
    )


class _BuiltSubPlan(Struct, frozen=True):
    plan: Plan
    section: Map
    nodes: int
    inherited: Inherited
    depth: int
    source_file: SourceFile


class SubPlans:
    """Loads `plan:` steps.

    A file that many steps name is built once, but counts towards the limit on nodes each time.
    """

    def __init__(self) -> None:
        self.nodes = 0
        self._built: dict[Path, _BuiltSubPlan] = {}

    def __call__(self, step: Map, context: BuildContext) -> SubPlan | None:
        target, span = step["plan"], step.spans["plan"]
        check_unchanged = None
        if isinstance(target, Map):
            section = check_plan(target, span, context)
            plan = build_plan(section, context)
        elif built := self._load_file(target, span, context):
            plan, section = built.plan, built.section
            check_unchanged = partial(
                _check_unchanged, context.directory / target, built.source_file
            )
        else:
            return None
        step["plan"] = section
        _check_arguments(step, section, context)
        return SubPlan(plan, context.templates().mapping(step, "with"), check_unchanged)

    def _load_file(self, name: str, span: Span, context: BuildContext) -> _BuiltSubPlan | None:
        if "{{" in name or "\0" in name:
            hint = "name one file, and vary what it does through `with`"
            context.diagnostics.add(
                span, "a sub-plan's path is fixed, so that it can be checked", hint
            )
            return None
        path = Path(os.path.realpath(context.directory / name))
        if path in context.files:
            cycle = " -> ".join(
                file.name for file in (*context.files[context.files.index(path) :], path)
            )
            context.diagnostics.add(
                span, f"these plans include each other in a cycle: {cycle}", "remove this step"
            )
            return None

        built = self._built.get(path)
        # In a worktree it is built anew, since the step there must learn which names it reads.
        is_shareable = not context.state.overrides.reaches_into(context.path)
        is_shareable &= not context.inherited.in_worktree
        if (
            built
            and is_shareable
            and (built.inherited, built.depth) == (context.inherited, len(context.path))
        ):
            self.nodes += built.nodes
        elif (built := self._build(path, span, context)) and is_shareable:
            self._built[path] = built
        if self.nodes > MAX_PLAN_NODES:
            message = (
                f"with its sub-plans written out, the plan is more than {MAX_PLAN_NODES:,} nodes"
            )
            raise context.diagnostics.fatal(
                span, message, "repeat a sub-plan with for_each instead"
            )
        return built

    def _build(self, path: Path, span: Span, context: BuildContext) -> _BuiltSubPlan | None:
        name, before = os.path.relpath(path, context.state.workspace), self.nodes
        try:
            source_file = SourceFile(name, read_text_file(path, MAX_PLAN_BYTES))
            parsed = parse_yaml(source_file, context.diagnostics)
        except UnreadableError:
            return None
        except (OSError, ValueError) as error:
            context.diagnostics.add(
                span,
                f"cannot read the plan '{name}': {reason(error)}",
                "give a path relative to this file; sub-plans are read before any step runs",
            )
            return None
        self.nodes += parsed.nodes
        inner = replace(context, directory=path.parent, files=(*context.files, path))
        section = check_plan(as_mapping(parsed), parsed.span, inner)
        plan = build_plan(section, inner)
        return _BuiltSubPlan(
            plan, section, self.nodes - before, context.inherited, len(context.path), source_file
        )


def _check_unchanged(path: Path, source_file: SourceFile) -> None:
    if has_changed(path, source_file):
        raise StepError(
            Code.START_FAILED,
            f"{source_file.name} has changed, but sub-plans are read at the start of the run; "
            "write it before the run, or let a step print items and loop over them with for_each",
        )


def _check_arguments(step: Map, section: Map, context: BuildContext) -> None:
    arguments, inputs = step.get("with", {}), section.get("inputs", {})
    unknown = [name for name in arguments if name not in inputs]
    for name in unknown:
        context.diagnostics.add(
            arguments.key_spans[name],
            f"the sub-plan has no input '{name}'",
            one_of(name, inputs, "inputs"),
        )
    for name in required_inputs(section):
        if name not in arguments and not unknown:
            message = f"the sub-plan's input '{name}' is missing"
            context.diagnostics.add(step.key_spans["plan"], message, f"add `with: {{{name}: …}}`")
