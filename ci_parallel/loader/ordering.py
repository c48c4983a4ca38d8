"""Ids and `depends_on` in one list of steps: everything that can be wrong with their order."""

from collections.abc import Sequence
from graphlib import CycleError, TopologicalSorter

from ci_parallel.core.order import Link, order_of
from ci_parallel.core.values import one_of
from ci_parallel.loader.diagnostics import Problems, Spot
from ci_parallel.loader.references import Siblings, Sight
from ci_parallel.loader.tree import Map, Seq


def arrange(
    sections: Sequence[Map], sight: Sight, problems: Problems, *, sequential: bool
) -> Siblings:
    ids = _unique_ids(sections, problems)
    named = [_named_in(section) for section in sections]
    in_cycle = _report_cycle(sections, ids, named, problems)
    links = []
    # One mistake should give one message, so a bad name excuses the async step it was meant for.
    is_sound = not any(map(_may_hide_dependencies, sections))
    for position, (section, names) in enumerate(zip(sections, named, strict=True)):
        earlier = [ids[name] for name in names if ids.get(name, position) < position]
        is_sound &= len(earlier) == len(names)
        for name, spot in names.items():
            if ids.get(name, position) >= position and position not in in_cycle:
                problems.add(spot, *_bad_reference(name, position, ids, sight))
        is_join = section.was_given("action")
        if "action" in section and not names and not _may_hide_dependencies(section):
            is_sound = False
            mend = "add `depends_on` with the ids of the steps to merge"
            problems.add(section.key_spots["action"], "a join needs `depends_on`", mend)
        links.append(Link(tuple(earlier), bool(section.get("async")), is_join))

    awaited = {position for link in links for position in link.depends_on}
    for position, section in enumerate(sections):
        if is_sound and section.get("async") and position not in awaited:
            message = f"nothing depends on the async step '{section['id']}'"
            mend = (
                f"add a later step with `action: join` and `depends_on: [{section['id']}]`, "
                "or drop `async`"
            )
            problems.add(section.key_spots["async"], message, mend)
    return Siblings(ids, order_of(links, sequential=sequential), {})


def _may_hide_dependencies(section: Map) -> bool:
    return "depends_on" not in section and (
        section.was_given("depends_on") or section.has_unknown_keys
    )


def _unique_ids(sections: Sequence[Map], problems: Problems) -> dict[str, int]:
    ids: dict[str, int] = {}
    for position, section in enumerate(sections):
        first = ids.setdefault(section["id"], position)
        if first != position:
            line = sections[first].spots["id"].line + 1
            message = f"the id '{section['id']}' is taken by the step on line {line}"
            problems.add(section.spots["id"], message, "give each step of a list its own id")
    return ids


def _named_in(section: Map) -> dict[str, Spot]:
    names = section.get("depends_on")
    if isinstance(names, Seq):
        return dict(zip(names, names.spots, strict=True))
    return {} if names is None else {names: section.spots["depends_on"]}


def _report_cycle(
    sections: Sequence[Map],
    ids: dict[str, int],
    named: Sequence[dict[str, Spot]],
    problems: Problems,
) -> list[int]:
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
        problems.add(named[cycle[start]][path[1]], message, "remove one of the dependencies")
        return cycle
    return []


def _bad_reference(name: str, position: int, ids: dict[str, int], sight: Sight) -> tuple[str, str]:
    if ids.get(name) == position:
        return f"'{name}' depends on itself", "remove it from `depends_on`"
    if name in ids:
        return (
            f"'{name}' comes later, and a step can depend only on earlier ones",
            "move it above this step",
        )
    if any(name in siblings.ids for siblings, _ in sight.frames):
        mend = "put the `depends_on` on the enclosing step that stands in the same list as it"
        return f"'{name}' is not in this list of steps", mend
    return f"there is no step '{name}' to depend on", one_of(name, ids, "steps")
