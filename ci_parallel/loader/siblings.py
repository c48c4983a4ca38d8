"""Checks that need a whole list of steps to have been built."""

from collections.abc import Iterator, Sequence

from ci_parallel.core.plan import JobSpec, Join, Loop, Step
from ci_parallel.core.schemas.output import declared_types
from ci_parallel.core.values import Json
from ci_parallel.loader.diagnostics import Diagnostics
from ci_parallel.loader.references import Siblings, schema_of
from ci_parallel.loader.tree import Map


def check_siblings(sections: Sequence[Map], siblings: Siblings, diagnostics: Diagnostics) -> None:
    _check_conversations(sections, siblings, diagnostics)
    for position, step in siblings.built.items():
        if isinstance(step.body, Join) and step.schema:
            named = siblings.order.links[position].depends_on
            members = [siblings.built[at] for at in named if _is_sound(sections[at], at, siblings)]
            for message, hint in _join_errors(step.schema.document, members):
                diagnostics.add(sections[position].key_spans["output_schema"], message, hint)


def _is_sound(section: Map, position: int, siblings: Siblings) -> bool:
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
        for path, theirs, ours in _contradictions(promised, expected, member.id):
            message = f"the join expects {path} to be {ours}, but '{member.id}' declares {theirs}"
            yield message, "make the two schemas agree"


def _promised_by(step: Step) -> Json:
    if isinstance(step.body, Loop):
        each = _promised_by(step.body.each)
        return None if each is None else {"type": "array", "items": each}
    schema = schema_of(step)
    return schema.document if schema else None


def _contradictions(promised: Json, expected: Json, path: str) -> Iterator[tuple[str, str, str]]:
    if not isinstance(promised, dict) or not isinstance(expected, dict):
        return
    theirs, ours = declared_types(promised), declared_types(expected)
    if _are_disjoint(theirs, ours):
        yield path, " or ".join(sorted(theirs)), " or ".join(sorted(ours))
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
