"""Reads a plan, and turns it into a checked `Plan`."""

import select
import sys
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.bounds import MAX_PLAN_BYTES
from ci_parallel.core.events import Notice
from ci_parallel.core.plan import BUILT_IN_OUTPUTS, FailureMode, Plan
from ci_parallel.core.shapes import RunnerType
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, one_of
from ci_parallel.loader.checker import Checker
from ci_parallel.loader.context import BuildContext, Inherited, LoadState
from ci_parallel.loader.diagnostics import Diagnostics, SourceFile, Span
from ci_parallel.loader.document import Parsed, UnreadableError, parse_yaml
from ci_parallel.loader.overrides import DEFAULTS_PATH, Overrides
from ci_parallel.loader.plans import SubPlans, as_mapping, build_plan, check_plan, required_inputs
from ci_parallel.loader.references import VisibleNames
from ci_parallel.loader.runners import declare
from ci_parallel.loader.settings import Options, layer_defaults, load_profile, profile_name
from ci_parallel.loader.tree import Map
from ci_parallel.system.files import decode_file, read_at_most, read_text_file, reason

_NAMES_OF_STDIN = ("/dev/stdin", "/dev/fd/0", "/proc/self/fd/0")


class PlanText(Struct, frozen=True):
    name: str
    text: str
    # None for stdin and for a plan written in a workflow.
    path: Path | None = None
    is_stdin: bool = False


class Loaded(Struct, frozen=True):
    plan: Plan
    inputs: dict[str, Json]
    # Each setting's value and origin.
    settings: dict[str, Json]
    notices: list[Notice]
    # The effective plan as plain data, with each alias replaced by its key.
    document: Map


def read_plan(name: str, workspace: Path) -> PlanText:
    """Raises PlanError."""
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
) -> Loaded:
    """Raises PlanError, with every problem."""
    diagnostics, sub_plans = Diagnostics(), SubPlans()
    checker = Checker(diagnostics)
    profile, ceiling = load_profile(options, workspace, environ, checker)
    state = LoadState(
        diagnostics,
        checker,
        Overrides(options.assignments, diagnostics),
        runner_types,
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
    plan = build_plan(section, context.inheriting(runners=(from_profile,)), from_profile)
    _check_outputs(section, diagnostics)
    _check_inputs(section, options, diagnostics)
    state.overrides.report_unused()
    diagnostics.raise_any()

    settings: dict[str, Json] = {
        key: layered.origin_of(key) for key in ("max_parallel", "failure_mode")
    }
    widest = max(state.widest, defaults.get("group_max_parallel", 0))
    if not layered.has_hard_limit and widest > defaults["max_parallel"]:
        defaults.setdefault("group_max_parallel", defaults["max_parallel"])
        defaults["max_parallel"] = widest
    settings["run_limit"] = defaults["max_parallel"]
    settings["max_parallel_ceiling"] = {"value": checker.ceiling, "from": str(ceiling)}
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
    given = as_mapping(parsed)
    if isinstance(given, Map):
        span = given.spans.get("defaults", parsed.span)
        if (
            defaults := state.overrides.apply(DEFAULTS_PATH, given.get("defaults"), span)
        ) is not None:
            given.put("defaults", defaults, span, given.key_spans.get("defaults"))
    return given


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
