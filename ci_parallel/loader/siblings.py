"""Checks one list of steps as a whole: its ids, its `depends_on`, and what its joins expect."""

from collections.abc import Iterator, Sequence
from graphlib import CycleError, TopologicalSorter

from ci_parallel.core.schemas.output import declared_types
from ci_parallel.core.values import Json, one_of
from ci_parallel.loader.diagnostics import Diagnostics, Span
from ci_parallel.loader.document import Map
from ci_parallel.loader.references import Siblings, VisibleNames, schema_of
from ci_parallel.plan.steps import JobSpec, Join, Link, Loop, Step, order_of


def arrange(
    sections: Sequence[Map], visible: VisibleNames, diagnostics: Diagnostics, *, sequential: bool
) -> Siblings:
    """Works out the order of the steps, before any is built, and reports what is wrong with it."""
    ids = _unique_ids(sections, diagnostics)
    named = [dict(section.entries("depends_on")) for section in sections]
    in_cycle = _report_cycle(sections, ids, named, diagnostics)
    links = []
    # One mistake gives one message: an async step whose name was misspelt is not reported too.
    is_sound = not any(map(_may_hide_dependencies, sections))
    for position, (section, names) in enumerate(zip(sections, named, strict=True)):
        earlier = [ids[name] for name in names if ids.get(name, position) < position]
        is_sound &= len(earlier) == len(names)
        for name, span in names.items():
            if ids.get(name, position) >= position and position not in in_cycle:
                diagnostics.add(span, *_bad_reference(name, position, ids, visible))
        is_join = section.was_given("action")
        if "action" in section and not names and not _may_hide_dependencies(section):
            is_sound = False
            hint = "add `depends_on` with the ids of the steps to merge"
            diagnostics.add(section.key_spans["action"], "a join needs `depends_on`", hint)
        links.append(Link(tuple(earlier), bool(section.get("async")), is_join))

    awaited = {position for link in links for position in link.depends_on}
    for position, section in enumerate(sections):
        if is_sound and section.get("async") and position not in awaited:
            message = f"nothing depends on the async step '{section['id']}'"
            hint = (
                f"add a later step with `action: join` and `depends_on: [{section['id']}]`, "
                "or drop `async`"
            )
            diagnostics.add(section.key_spans["async"], message, hint)
    return Siblings(ids, order_of(links, sequential=sequential), {})


def _may_hide_dependencies(section: Map) -> bool:
    """Whether the step's `depends_on` was rejected, or may have been misspelt."""
    return "depends_on" not in section and (
        section.was_given("depends_on") or section.has_unknown_keys
    )


def _unique_ids(sections: Sequence[Map], diagnostics: Diagnostics) -> dict[str, int]:
    ids: dict[str, int] = {}
    in_lower_case: dict[str, int] = {}
    for position, section in enumerate(sections):
        step_id = section["id"]
        first = in_lower_case.setdefault(step_id.lower(), position)
        if (same := ids.setdefault(step_id, position)) != position:
            line = sections[same].spans["id"].line + 1
            message = f"the id '{step_id}' is taken by the step on line {line}"
            diagnostics.add(section.spans["id"], message, "give each step of a list its own id")
        elif first != position:
            other, line = sections[first]["id"], sections[first].spans["id"].line + 1
            message = f"the id '{step_id}' differs only in case from '{other}' on line {line}"
            hint = "rename one: on macOS and Windows their logs and patches would be one file"
            diagnostics.add(section.spans["id"], message, hint)
    return ids


def _report_cycle(
    sections: Sequence[Map],
    ids: dict[str, int],
    named: Sequence[dict[str, Span]],
    diagnostics: Diagnostics,
) -> list[int]:
    """Reports one cycle, if there is any, and returns the positions of its steps."""
    graph = {
        position: [ids[name] for name in names if ids.get(name, position) != position]
        for position, names in enumerate(named)
        if names
    }
    try:
        TopologicalSorter(graph).prepare()
    except CycleError as error:
        cycle: list[int] = error.args[1][:0:-1]
        start = cycle.index(min(cycle))
        path = [sections[position]["id"] for position in cycle[start:] + cycle[: start + 1]]
        message = f"these steps wait for each other in a cycle: {' -> '.join(path)}"
        diagnostics.add(named[cycle[start]][path[1]], message, "remove one of the dependencies")
        return cycle
    return []


def _bad_reference(
    name: str, position: int, ids: dict[str, int], visible: VisibleNames
) -> tuple[str, str]:
    if ids.get(name) == position:
        return f"'{name}' depends on itself", "remove it from `depends_on`"
    if name in ids:
        return (
            f"'{name}' comes later, and a step can depend only on earlier ones",
            "move it above this step",
        )
    if any(name in siblings.ids for siblings, _ in visible.frames):
        hint = "put the `depends_on` on the enclosing step that stands in the same list as it"
        return f"'{name}' is not in this list of steps", hint
    return f"there is no step '{name}' to depend on", one_of(name, ids, "steps")


# Checks that need a whole list of steps to have been built.


def check_siblings(sections: Sequence[Map], siblings: Siblings, diagnostics: Diagnostics) -> None:
    _check_conversations(sections, siblings, diagnostics)
    for position, step in siblings.built.items():
        if isinstance(step.body, Join) and step.schema:
            named = siblings.order.links[position].depends_on
            members = [
                siblings.built[index]
                for index in named
                if _is_sound(sections[index], index, siblings)
            ]
            for message, hint in _join_errors(step.schema.document, members):
                diagnostics.add(sections[position].key_spans["output_schema"], message, hint)


def _is_sound(section: Map, position: int, siblings: Siblings) -> bool:
    """Whether the step was built, and its schema, if it has one, was accepted."""
    has_bad_schema = section.was_given("output_schema") and "output_schema" not in section
    return position in siblings.built and not has_bad_schema


def _join_errors(schema: Json, members: Sequence[Step]) -> Iterator[tuple[str, str]]:
    if _are_disjoint(declared_types(schema), {"object"}):
        yield "a join's output is an object, with a key for each dependency", "write `type: object`"
    for member in members:
        promised = _promised_by(member)
        if promised is None:
            message = f"this join has an output_schema, but its dependency '{member.id}' has none"
            yield message, f"give '{member.id}' an output_schema, or remove the join's"
            continue
        expected = schema.get("properties", {}).get(member.id)
        for path, declared, wanted in _contradictions(promised, expected, member.id):
            message = (
                f"the join expects {path} to be {wanted}, but '{member.id}' declares {declared}"
            )
            yield message, "make the two schemas agree"


def _promised_by(step: Step) -> Json:
    """Returns the schema of the step's output, or None if it declares none."""
    if isinstance(step.body, Loop):
        each = _promised_by(step.body.each)
        return None if each is None else {"type": "array", "items": each}
    schema = schema_of(step)
    return schema.document if schema else None


def _contradictions(promised: Json, expected: Json, path: str) -> Iterator[tuple[str, str, str]]:
    """Yields each path at which two schemas share no type, with the types of each."""
    if not isinstance(promised, dict) or not isinstance(expected, dict):
        return
    promised_types, expected_types = declared_types(promised), declared_types(expected)
    if _are_disjoint(promised_types, expected_types):
        yield path, " or ".join(sorted(promised_types)), " or ".join(sorted(expected_types))
    yield from _contradictions(promised.get("items"), expected.get("items"), f"{path}[]")
    for name, inner in promised.get("properties", {}).items():
        yield from _contradictions(
            inner, expected.get("properties", {}).get(name), f"{path}.{name}"
        )


def _are_disjoint(left: set[str], right: set[str]) -> bool:
    numbers = {"integer", "number"}
    return bool(left and right) and not left & right and not (left & numbers and right & numbers)


def _check_conversations(
    sections: Sequence[Map], siblings: Siblings, diagnostics: Diagnostics
) -> None:
    """Reports two async prompts that could continue one conversation at the same time."""
    latest: dict[str, int] = {}
    for position, step in siblings.built.items():
        section, spec = sections[position], step.body
        if not (
            section.get("async")
            and section.get("resume")
            and isinstance(spec, JobSpec)
            and spec.runner
        ):
            continue
        earlier = latest.get(spec.runner.name)
        if earlier is not None and not siblings.order.upstream[position] >> earlier & 1:
            other = sections[earlier]["id"]
            message = (
                f"'{other}' and '{step.id}' can run at once, and both continue the conversation "
                f"with '{spec.runner.name}'"
            )
            hint = (
                f"remove `resume: true`, so that each gets a copy, or add `depends_on: [{other}]`"
            )
            diagnostics.add(section.key_spans["resume"], message, hint)
        latest[spec.runner.name] = position
