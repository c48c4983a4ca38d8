"""Loads a loop's `key` and `after`, for which its source may have defaults."""

from ci_parallel.core.values import one_of
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.document import Map
from ci_parallel.plan.steps import Data, ItemSource, Step
from ci_parallel.templates.template import Template, parse_template

_NOT_WITH_AFTER = {
    "shard": "an item cannot wait for one on another machine",
    "batch": "a batch could hold an item and one that it waits for",
    "first": "an item cannot compete with those that it waits for",
}


def build_order(
    section: Map, source: ItemSource, variable: str, each: Step, context: BuildContext
) -> tuple[Template | None, Data, str | None]:
    """Returns the key, the keys that an item waits for, and the step that it waits for in those."""
    templates = context.templates()
    key = templates.optional(section, "key")
    if not (key or "batch" in section) and (default := source.default_key(variable)):
        key = parse_template(default)

    parent, name = section.place_of("after", "items")
    default = source.default_after(variable)
    after = [parse_template(default)] if default else None
    if name in parent:
        after = templates.listed(parent, name) or None
    elif parent is not section and not (
        default or parent.was_given(name) or parent.has_unknown_keys
    ):
        hint = 'add `items`, as in {step: build, items: "{{ item.needs }}"}'
        context.diagnostics.add(parent.span, "`after` does not say which items to wait for", hint)
    step_id = None if parent is section else parent.get("step")
    if step_id is not None:
        _check_step(section, parent, each, context)

    for other, why in _NOT_WITH_AFTER.items() if after else ():
        if section.get(other) and not (other == "shard" and step_id):
            hint = "remove one of them" if "after" in section else "for no order, write `after: []`"
            if other == "shard":
                hint += (
                    ", or name the step that each shard may repeat, as in `after: {step: build}`"
                )
            message = f"`after` cannot work with `{other}`: {why}"
            context.diagnostics.add(section.key_spans[other], message, hint)
    return key, after, step_id


def _check_step(section: Map, after: Map, each: Step, context: BuildContext) -> None:
    ids = [step.id for step in each.members.steps] if each.members else []
    span = after.spans["step"]
    # A step that has an error of its own is not among the members.
    written = section.get("steps") or section.get("parallel") or ids
    if after["step"] not in ids and len(written) == len(ids):
        hint = one_of(after["step"], ids, "steps") if ids else "give the loop `steps`"
        context.diagnostics.add(span, f"the items have no step '{after['step']}'", hint)
    elif each.has_rounds:
        message = "an item with `rounds` or `worktree` has no step that others can wait for"
        context.diagnostics.add(span, message, "remove `step`, or move that key onto the step")
