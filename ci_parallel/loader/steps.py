"""Lists of steps, and what every kind of step has in common."""

from functools import lru_cache
from typing import Any

from ci_parallel.core.bounds import MAX_STEP_NESTING
from ci_parallel.core.plan import (
    Condition,
    FailureMode,
    Join,
    Loop,
    Members,
    Step,
    SubPlan,
    Tolerance,
    Work,
)
from ci_parallel.core.shapes import Shape
from ci_parallel.core.templates.expressions import parse_expression
from ci_parallel.core.times import parse_duration
from ci_parallel.core.values import did_you_mean
from ci_parallel.loader.context import Place
from ci_parallel.loader.diagnostics import Spot
from ci_parallel.loader.format import KINDS, canonical, step_shape
from ci_parallel.loader.jobs import build_work
from ci_parallel.loader.loops import build_source, variable_of
from ci_parallel.loader.ordering import arrange
from ci_parallel.loader.output_schemas import build_schema
from ci_parallel.loader.references import STATUS_FUNCTIONS, Siblings
from ci_parallel.loader.rules import build_rules
from ci_parallel.loader.runners import preferring
from ci_parallel.loader.siblings import check_siblings
from ci_parallel.loader.tree import Map

_JOB_KINDS = ("run", "http", "prompt")


def build_members(parent: Map, key: str, place: Place) -> tuple[Members, Siblings]:
    """Steps that are wrong are left out. The load then fails, so nobody runs what remains."""
    given, sequential = parent[key], key == "steps"
    if len(place.path) > MAX_STEP_NESTING:
        message = f"steps are nested more than {MAX_STEP_NESTING} deep"
        raise place.problems.fatal(parent.key_spots[key], message, "flatten the plan")
    sections = parent[key] = [
        _check_step(value, spot, position, place)
        for position, (value, spot) in enumerate(zip(given, given.spots, strict=True))
    ]
    siblings = arrange(sections, place.sight, place.problems, sequential=sequential)
    for position, section in enumerate(sections):
        here = place._replace(
            sight=place.sight.within(siblings, position), path=(*place.path, section["id"])
        )
        kinds = [kind for kind in KINDS if section.was_given(kind)]
        is_buildable = len(kinds) == 1 and kinds[0] in section
        if is_buildable and (step := _build_step(section, kinds[0], here, in_sequence=sequential)):
            siblings.built[position] = step
    check_siblings(sections, siblings, place.problems)
    return Members(tuple(siblings.built.values()), siblings.order), siblings


def id_of(given: Any, position: int) -> str:
    if isinstance(given, Map) and given.get("id") is not None:
        return str(given.spots["id"].written or given["id"])
    return f"step_{position + 1}"


@lru_cache
def _shape(kinds: tuple[str, ...], is_loop: bool) -> Shape:
    return step_shape(list(kinds or KINDS), is_loop=is_loop and kinds != ("action",))


def _check_step(given: Any, spot: Spot, position: int, place: Place) -> Map:
    step_id = id_of(given, position)
    given = place.load.overrides.apply((*place.path, step_id), given, spot)
    if not isinstance(given, Map):
        section = place.load.checker.check(given, spot, Shape("a step", KINDS["run"]))
    else:
        # The kind first: against all kinds at once, a misspelt key reads as "nothing matched".
        keys = [canonical(key) for key in given]
        kinds = tuple(kind for kind in KINDS if kind in keys)
        is_loop = any(key in ("for_each", "foreach", "matrix", "strategy") for key in keys)
        section = place.load.checker.check(given, spot, _shape(kinds, is_loop))
        _check_kind(section, kinds, keys, place)
    section.setdefault("id", step_id)
    section.spots.setdefault("id", spot)
    return section


def _check_kind(section: Map, kinds: tuple[str, ...], keys: list[str], place: Place) -> None:
    if len(kinds) > 1:
        message = f"a step does one thing, but this has `{kinds[0]}` and `{kinds[1]}`"
        spot = max((section.key_spots[kind] for kind in kinds), key=lambda spot: spot.line)
        place.problems.add(spot, message, "split it into two steps")
    unknown = [key for key in keys if not section.was_given(key)]
    is_explained = any(key == "uses" or did_you_mean(key.lower(), KINDS) for key in unknown)
    if not kinds and not is_explained:
        mend = "add one of: run, http, prompt, parallel, steps, plan, or `action: join`"
        place.problems.add(section.spot, "this step has nothing to do", mend)


def _build_step(section: Map, kind: str, place: Place, *, in_sequence: bool) -> Step | None:
    place.load.widest = max(place.load.widest, section.get("max_parallel", 0))
    if not section.was_given("for_each"):
        # A misspelt `for_each` has been reported; its item need not be as well.
        loose = (
            place._replace(sight=place.sight.adding("item", "loop"))
            if section.has_unknown_keys
            else place
        )
        step = _build_single(section, kind, loose, in_sequence=in_sequence)
        return _with_policy(step, section) if step else None

    variable = variable_of(section, place)
    within = place._replace(sight=place.sight.adding(variable, "loop"))
    each = _build_single(section, kind, within, in_sequence=False)
    source = build_source(section, place)
    if each is None:
        return None
    whole, per_item = _split_condition(each.condition, variable)
    each = each._replace(condition=per_item)
    loop = Loop(source, variable, each, section.get("batch"), section.get("shard", False))
    name = each.name if each.name and not each.name.expressions else None
    limit, mode = place.inherited.group_limit, place.inherited.failure_mode
    step = Step(each.id, loop, name, whole, max_parallel=limit, failure_mode=mode)
    return _with_policy(step, section)


def _with_policy(step: Step, section: Map) -> Step:
    """The keys that on a loop belong to the loop, not to each item."""
    return step._replace(
        tolerance=_tolerance(section.get("tolerate", 0)),
        max_parallel=section.get("max_parallel", step.max_parallel),
        failure_mode=FailureMode(section.get("failure_mode", step.failure_mode)),
    )


def _build_single(section: Map, kind: str, place: Place, *, in_sequence: bool) -> Step | None:
    reader, inherited = place.reader(), place.inherited
    body = _build_body(section, kind, place, in_sequence=in_sequence)
    timeout = parse_duration(section["timeout"]) if "timeout" in section else None
    if isinstance(body, Work):
        timeout = timeout or inherited.timeout
    elif isinstance(body, SubPlan):
        timeout = min(filter(None, (timeout, body.plan.timeout)), default=None)
        limit = body.plan.max_jobs or inherited.group_limit
        inherited = inherited._replace(failure_mode=body.plan.failure_mode, group_limit=limit)
    condition = place.reader(*STATUS_FUNCTIONS).expression(section, "if")
    step = Step(
        section["id"],
        Join() if body is None else body,
        name=reader.optional(section, "name"),
        condition=Condition(condition) if condition else None,
        env=reader.mapping(section, "env"),
        working_directory=reader.optional(section, "working_directory"),
        timeout=timeout,
        schema=build_schema(section, place),
        rules=build_rules(section, place),
        save_to=reader.optional(section, "save_to"),
        max_parallel=inherited.group_limit,
        failure_mode=inherited.failure_mode,
    )
    return None if body is None else step


def _build_body(
    section: Map, kind: str, place: Place, *, in_sequence: bool
) -> Work | Members | Join | SubPlan | None:
    if kind in _JOB_KINDS:
        return build_work(section, kind, place, in_sequence=in_sequence)
    # On a group, these are what the jobs within get unless they say otherwise.
    handed_down = {key: section[key] for key in ("retries", "reuse") if key in section}
    place = preferring(section, place.inheriting(**handed_down) if handed_down else place)
    if kind == "action":
        return Join()
    if kind == "plan":
        return place.load.sub_plan(section, place)
    return build_members(section, kind, place)[0]


def _split_condition(
    condition: Condition | None, variable: str
) -> tuple[Condition | None, Condition | None]:
    """The loop's condition and each item's."""
    if condition is None or not condition.expression.reads(variable, "loop"):
        return condition, None
    if not condition.checks_status:
        return None, condition
    # The items decide what an earlier failure means, so the loop must get as far as them.
    gate = "always()" if condition.expression.reads("always") else "success() or failure()"
    return Condition(parse_expression(gate)), condition


def _tolerance(given: float | str) -> Tolerance:
    text = "100%" if given == "all" else str(given)
    if text.endswith("%"):
        return Tolerance(share=round(float(text[:-1]) * 10_000))
    return Tolerance(failures=int(given))
