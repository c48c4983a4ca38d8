"""`assert`, `rounds` and `first`."""

from typing import Any

from ci_parallel.core.plan import Assertion, Join, Loop, Rounds, Step
from ci_parallel.core.structs import replace
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.format import ASSERTION
from ci_parallel.loader.tree import Map, Seq

_NOT_WITH_AFTER = {
    "shard": "an item cannot wait for one on another machine",
    "batch": "a batch could hold an item and one that it waits for",
    "first": "an item cannot compete with those that it waits for",
}


def build_assertions(
    section: Map, context: BuildContext, *, is_gate: bool
) -> tuple[Assertion, ...]:
    if "assert" not in section:
        return ()
    templates = context.templates() if is_gate else context.templates("result", sees_itself=True)
    given = section["assert"]
    places: list[tuple[Any, str | int]]
    places = (
        [(given, at) for at in range(len(given))]
        if isinstance(given, Seq)
        else [(section, "assert")]
    )
    assertions = []
    for parent, key in places:
        message = None
        if isinstance(parent[key], Map):
            entry = parent[key] = context.state.checker.check(
                parent[key], parent.spans[key], ASSERTION
            )
            expression, message = (
                templates.expression(entry, "that"),
                templates.optional(entry, "message"),
            )
        else:
            expression = templates.expression(parent, key)
        if expression:
            assertions.append(Assertion(expression, message))
    return tuple(assertions)


def within_rounds(section: Map, context: BuildContext) -> BuildContext:
    """The context of what each round runs."""
    if section.was_given("rounds"):
        visible = context.visible
        has_rounds = visible.has_rounds or "round" not in visible.names
        context = replace(context, visible=replace(visible.adding("round"), has_rounds=has_rounds))
        context = context.inheriting(in_rounds=True)
    return (
        context.inheriting(in_worktree=True)
        if section.get("worktree", False) is not False
        else context
    )


def build_rounds(section: Map, outer: BuildContext, inner: BuildContext) -> Rounds | None:
    parent, key = section.place_of("rounds", "max")
    if key not in parent:
        return None
    most = (
        outer.templates().template(parent, key)
        if isinstance(parent[key], str)
        else int(parent[key])
    )
    until = inner.templates("result", sees_itself=True).expression(parent, "until")
    return Rounds(most, until)


def check_combinations(section: Map, step: Step, context: BuildContext) -> None:
    """Rejects the keys that cannot work together."""

    def reject(key: str, message: str, hint: str) -> None:
        context.diagnostics.add(section.key_spans[key], message, hint)

    inherited = context.inherited
    for key, why in _NOT_WITH_AFTER.items() if "after" in section else ():
        if section.get(key):
            reject(key, f"`after` cannot work with `{key}`: {why}", "remove one of them")
    if isinstance(step.body, Loop) and step.body.sharded:
        if step.first or inherited.in_race:
            reject(
                "shard",
                "a shard cannot know who has finished first in the others",
                "remove `shard` or `first`",
            )
        elif inherited.in_worktree or inherited.in_rounds:
            message = "a sharded loop cannot be inside a step that has `worktree` or `rounds`"
            reject("shard", message, "move that key onto the loop itself, so that each item has it")
    if not step.first:
        return
    if "tolerate" in section:
        message = "`first` tolerates failures for as long as enough others can complete"
        reject("tolerate", message, "remove `tolerate`")
    if not isinstance(step.body, Loop) and step.members:
        members = step.members.steps
        if step.first > len(section["parallel"]):
            reject("first", "`first` is more than the number of steps", "lower `first`")
        if any(isinstance(member.body, Join) for member in members):
            hint = "put the join and its steps into a `steps` group, which then competes as one"
            reject("first", "a join cannot compete with the steps that it waits for", hint)
