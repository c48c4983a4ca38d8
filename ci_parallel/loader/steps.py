"""Builds lists of steps, and the keys that every kind of step has."""

import re
from collections.abc import Sequence
from functools import lru_cache

from ci_parallel.core.bounds import MAX_STEP_NESTING
from ci_parallel.core.results import Kind
from ci_parallel.core.shapes import Shape
from ci_parallel.core.structs import replace
from ci_parallel.core.units import parse_duration
from ci_parallel.core.values import did_you_mean
from ci_parallel.loader.checks import (
    build_assertions,
    build_rounds,
    build_rules,
    check_combinations,
    within_rounds,
)
from ci_parallel.loader.context import BuildContext, StepReads
from ci_parallel.loader.diagnostics import Span
from ci_parallel.loader.document import Map, is_template
from ci_parallel.loader.format import KEYS_BY_KIND, canonical, kinds_among, step_shape
from ci_parallel.loader.included_files import build_schema
from ci_parallel.loader.item_order import build_order
from ci_parallel.loader.jobs import build_job, with_process_keys
from ci_parallel.loader.references import PLAN_NAMES, Siblings
from ci_parallel.loader.runners import has_runner_template, preferring
from ci_parallel.loader.settings import RUNNERS_KEY
from ci_parallel.loader.siblings import arrange, check_siblings
from ci_parallel.plan.steps import (
    STATUS_FUNCTIONS,
    Body,
    Condition,
    FailureMode,
    Gate,
    JobSpec,
    Join,
    Loop,
    Members,
    Step,
    SubPlan,
    Tolerance,
)
from ci_parallel.templates.expressions import KEYWORDS, parse_expression
from ci_parallel.templates.lookup import DottedName
from ci_parallel.templates.template import Template, parse_template

_CREDENTIALS = re.compile(r"(?<=://)[^/\s@]*@")
_RESERVED_NAMES = PLAN_NAMES | STATUS_FUNCTIONS | KEYWORDS | {"step", "steps", "loop", "round"}
_JOB_KINDS = ("run", "http", "prompt")


def build_members(parent: Map, key: str, context: BuildContext) -> tuple[Members, Siblings]:
    """Builds a list of steps. Invalid steps are left out, and the load then fails as a whole."""
    steps, sequential = parent[key], key == "steps"
    if len(context.path) > MAX_STEP_NESTING:
        message = f"steps are nested more than {MAX_STEP_NESTING} deep"
        raise context.diagnostics.fatal(parent.key_spans[key], message, "flatten the plan")
    sections = parent[key] = [
        _check_step(value, span, position, context)
        for position, (value, span) in enumerate(zip(steps, steps.spans, strict=True))
    ]
    siblings = arrange(sections, context.visible, context.diagnostics, sequential=sequential)
    for position, section in enumerate(sections):
        here = replace(
            context,
            visible=context.visible.within(siblings, position),
            path=(*context.path, section["id"]),
        )
        kinds = kinds_among(section.key_spans)
        is_buildable = len(kinds) == 1 and kinds[0] in section
        if is_buildable and (step := _build_step(section, kinds[0], here, in_sequence=sequential)):
            check_combinations(section, step, here)
            siblings.built[position] = step
    check_siblings(sections, siblings, context.diagnostics)
    return Members(tuple(siblings.built.values()), siblings.order), siblings


def id_of(step: object, position: int) -> str:
    if isinstance(step, Map) and step.get("id") is not None:
        return str(step.spans["id"].written or step["id"])
    return f"step_{position + 1}"


@lru_cache
def _shape(kinds: tuple[str, ...], is_loop: bool) -> Shape:
    return step_shape(list(kinds or KEYS_BY_KIND), is_loop=is_loop and kinds != ("action",))


def _check_step(written: object, span: Span, position: int, context: BuildContext) -> Map:
    step_id = id_of(written, position)
    written = _as_run_step(written, span)
    written = context.state.overrides.apply((*context.path, step_id), written, span)
    if not isinstance(written, Map):
        section = context.state.checker.check(written, span, Shape("a step", KEYS_BY_KIND["run"]))
    else:
        # The kind is found first. Checked against all kinds, a typo would give only "nothing
        # matched".
        keys = [canonical(key) for key in written]
        kinds = kinds_among(keys)
        is_loop = any(key in ("for_each", "foreach", "matrix", "strategy") for key in keys)
        section = context.state.checker.check(written, span, _shape(kinds, is_loop))
        _check_kind(section, kinds, keys, context)
    if step_id == RUNNERS_KEY:
        message = (
            f"'{RUNNERS_KEY}' is how --set names the plan's runners, so no step can have that id"
        )
        context.diagnostics.add(section.spans.get("id", span), message, "choose another id")
    section.setdefault("id", step_id)
    section.spans.setdefault("id", span)
    return section


def _as_run_step(written: object, span: Span) -> object:
    """Turns a bare string into a `run` step, which is named after its first line."""
    if not isinstance(written, str | bool):
        return written
    step, script = Map(span), str(span.written or written)
    first_line = script.strip().partition("\n")[0]
    if first_line and "{{" not in first_line:
        step.put("name", first_line, span)
    step.put("run", script, span)
    return step


def _check_kind(
    section: Map, kinds: tuple[str, ...], keys: list[str], context: BuildContext
) -> None:
    if len(kinds) > 1:
        message = f"a step does one thing, but this has `{kinds[0]}` and `{kinds[1]}`"
        span = max((section.key_spans[kind] for kind in kinds), key=lambda span: span.line)
        context.diagnostics.add(span, message, "split it into two steps")
    unknown = [key for key in keys if not section.was_given(key) and not key.startswith("x_")]
    is_explained = any(key == "uses" or did_you_mean(key.lower(), KEYS_BY_KIND) for key in unknown)
    if not kinds and not is_explained:
        hint = (
            "add one of: run, http, prompt, parallel, steps, plan, apply, findings, assert, "
            "or `action: join`"
        )
        context.diagnostics.add(section.span, "this step has nothing to do", hint)


def _build_step(
    section: Map, kind: str, context: BuildContext, *, in_sequence: bool
) -> Step | None:
    """Builds a step, and the loop around it if it has `for_each`."""
    context.state.widest = max(context.state.widest, section.get("max_parallel", 0))
    if "first" in section:
        context = context.inheriting(in_race=True)
    if not section.was_given("for_each"):
        # A misspelt `for_each` has been reported, so `item` is not reported as undefined too.
        loose = (
            replace(context, visible=context.visible.adding("item", "loop"))
            if section.has_unknown_keys
            else context
        )
        step = _build_single(section, kind, loose, in_sequence=in_sequence)
        return _with_group_keys(step, section) if step else None

    variable = _variable_of(section, context)
    within = replace(context, visible=context.visible.adding(variable, "loop"))
    within = replace(within, reads=StepReads(context.reads))
    each = _build_single(section, kind, within, in_sequence=False)
    source = context.state.builders.item_source(section, context)
    if each is None:
        return None
    if (item_name := source.default_name(variable)) and not each.name and "batch" not in section:
        each = replace(each, name=parse_template(item_name))
    whole, per_item = _split_condition(each.condition, variable)
    each = replace(each, condition=per_item)
    save_to, artifacts = None, ()
    if source.joins_responses and _saves_whole_text(each, variable):
        save_to, artifacts = each.save_to, each.artifacts
        each = replace(each, save_to=None, artifacts=())
    batch = section.get("batch")
    key, after, after_step = build_order(section, source, variable, each, within)
    loop = Loop(
        source,
        variable,
        each,
        batch=int(batch) if isinstance(batch, float) else batch,
        sharded=section.get("shard", False),
        min_items=section.get("min_items"),
        key=key,
        after=after,
        after_step=after_step,
        can_start_early=not key and _can_start_early(section, each, within.reads.names),
    )
    name = each.name if each.name and not each.name.expressions else None
    limit, mode = context.inherited.group_limit, context.inherited.failure_mode
    if loop.batch == "auto" and mode is FailureMode.FAIL_FAST:
        # Stopping the other batches would lose the results of all the items that they have done.
        mode = FailureMode.DRAIN
    step = Step(
        each.id,
        loop,
        name,
        whole,
        save_to=save_to,
        artifacts=artifacts,
        max_parallel=limit,
        failure_mode=mode,
        first_line=each.first_line,
    )
    return _with_group_keys(step, section)


def _saves_whole_text(each: Step, variable: str) -> bool:
    """Whether the `save_to` of a loop over parts names one file, and not one for each part."""
    data = [each.save_to, *each.artifacts]
    templates = (entry for entry in data if isinstance(entry, Template))
    expressions = (expression for template in templates for expression in template.expressions)
    return bool(each.save_to) and not any(part.reads(variable, "loop") for part in expressions)


def _variable_of(section: Map, context: BuildContext) -> str:
    name: str = section.get("as", "item")
    if name in _RESERVED_NAMES:
        message = f"'{name}' already means something in templates"
        context.diagnostics.add(section.spans["as"], message, "choose another name for the item")
    return name


def _can_start_early(section: Map, each: Step, reads: Sequence[DottedName]) -> bool:
    """Whether items may run before the last has been read, since nothing needs them all."""
    is_command = each.kind is Kind.RUN and not each.has_rounds
    is_reusable = isinstance(each.body, JobSpec) and each.body.reuse
    return (
        is_command
        and not is_reusable
        and isinstance(section.get("tolerate", 0), int)
        and section.keys().isdisjoint(("batch", "shard", "first", "min_items", "key", "after"))
        and not any(path[0] == "loop" and path[1:] != ("index",) for path in reads)
    )


def _with_group_keys(step: Step, section: Map) -> Step:
    """Adds the keys that on a loop belong to the loop itself, and not to each item."""
    return replace(
        step,
        tolerance=_tolerance(section.get("tolerate", 0)),
        max_parallel=section.get("max_parallel", step.max_parallel),
        failure_mode=FailureMode(section.get("failure_mode", step.failure_mode)),
        first=section.get("first"),
    )


def _build_single(
    section: Map, kind: str, context: BuildContext, *, in_sequence: bool
) -> Step | None:
    """Builds a step without its `for_each`. In a loop, this is what each item runs."""
    condition = context.templates(*STATUS_FUNCTIONS).expression(section, "if")
    name = within_rounds(section, context).templates().optional(section, "name")
    # `if` and `name` do not change what the step does, so they are not among its own reads.
    outer = replace(context, reads=StepReads(context.reads))
    context = within_rounds(section, outer)
    templates, inherited = context.templates(), context.inherited
    body = _build_body(section, kind, context, in_sequence=in_sequence)
    late_timeout = (
        templates.template(section, "timeout") if is_template(section.get("timeout")) else None
    )
    timeout = (
        parse_duration(section["timeout"]) if "timeout" in section and not late_timeout else None
    )
    if isinstance(body, JobSpec):
        timeout = timeout or (None if late_timeout else inherited.timeout)
    elif isinstance(body, SubPlan):
        timeout = min(filter(None, (timeout, body.plan.timeout)), default=None)
        limit = body.plan.max_jobs or inherited.group_limit
        inherited = replace(inherited, failure_mode=body.plan.failure_mode, group_limit=limit)
    step = Step(
        id=section["id"],
        body=Join() if body is None else body,
        name=name,
        condition=Condition(condition) if condition else None,
        env=templates.mapping(section, "env"),
        working_directory=templates.optional(section, "working_directory"),
        timeout=timeout,
        schema=build_schema(section, context),
        rules=build_rules(section, context),
        save_to=templates.optional(section, "save_to"),
        max_parallel=inherited.group_limit,
        failure_mode=inherited.failure_mode,
        assertions=build_assertions(section, context, is_gate=kind == "assert"),
        rounds=build_rounds(section, outer, context),
        late_timeout=late_timeout,
        late_runner=templates.template(section, "runner") if has_runner_template(section) else None,
        first_line=None if section.was_given("id") else _first_line(section[kind]),
    )
    for add_keys in context.state.builders.step_keys:
        step = add_keys(step, section, context, outer)
    return None if body is None else replace(step, file_checks=tuple(context.reads.file_checks))


def _first_line(body: object) -> str | None:
    """Returns the first line of a script, a list of arguments, a URL, a prompt or a file's path."""
    if isinstance(body, Map):
        body = body.get("url") or body.get("file")
    elif isinstance(body, list) and all(isinstance(word, str) for word in body):
        body = " ".join(body)
    lines = _CREDENTIALS.sub("", body).split("\n") if isinstance(body, str) else ()
    return next((line for line in map(str.strip, lines) if line and line[0] != "#"), None)


def _build_body(
    section: Map, kind: str, context: BuildContext, *, in_sequence: bool
) -> Body | None:
    if kind in _JOB_KINDS:
        return build_job(section, Kind(kind), context, in_sequence=in_sequence)
    # On a group, these are what the jobs within get unless they say otherwise.
    inherited_keys = {key: section[key] for key in ("retries", "reuse") if key in section}
    context = with_process_keys(section, context)
    context = preferring(
        section, context.inheriting(**inherited_keys) if inherited_keys else context
    )
    if kind == "action":
        return Join()
    if kind == "assert":
        return Gate()
    if kind == "plan":
        return context.state.sub_plan(section, context)
    if kind in ("steps", "parallel"):
        return build_members(section, kind, context)[0]
    return context.state.builders.bodies[kind](section, context)


def _split_condition(
    condition: Condition | None, variable: str
) -> tuple[Condition | None, Condition | None]:
    """Splits a loop's `if` into the condition of the whole loop and that of each item."""
    if condition is None or not condition.expression.reads(variable, "loop"):
        return condition, None
    if not condition.checks_status:
        return None, condition
    # The items decide what an earlier failure means, so the loop must get as far as them.
    limiter = "always()" if condition.expression.reads("always") else "success() or failure()"
    if condition.expression.reads("cancelled"):
        limiter += " or cancelled()"
    return Condition(parse_expression(limiter)), condition


def _tolerance(tolerate: float | str) -> Tolerance:
    text = "100%" if tolerate == "all" else str(tolerate)
    if text.endswith("%"):
        return Tolerance(share=round(float(text[:-1]) * 10_000))
    return Tolerance(failures=int(tolerate))
