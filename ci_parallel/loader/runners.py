"""`runners`: their settings, and which one a job gets."""

from collections.abc import Mapping
from functools import cached_property

from ci_parallel.core.plan import RunnerSpec
from ci_parallel.core.shapes import LIMIT, RunnerKind
from ci_parallel.core.values import one_of
from ci_parallel.loader.context import Load, Place
from ci_parallel.loader.format import canonical, runner_shape
from ci_parallel.loader.references import Reader, Sight
from ci_parallel.loader.tree import Map


class Declared:
    """One runner. A profile's has its templates checked only if the plan uses it."""

    def __init__(self, name: str, parent: Map, load: Load, sight: Sight) -> None:
        self.name = name
        self.is_used = False
        self.kind: RunnerKind | None = None
        self.section = Map(parent.spots[name])
        self._reader = Reader(load.problems, sight)
        self._late: dict[str, tuple[str, object]] = {}
        given = parent[name]
        type_name = given.get("type") if isinstance(given, Map) else None
        if not isinstance(type_name, str) or type_name not in load.kinds:
            spot = given.spots["type"] if type_name else parent.key_spots[name]
            message = (
                f"unknown runner type '{type_name}'" if type_name else f"'{name}' needs a `type`"
            )
            load.problems.add(spot, message, one_of(str(type_name), load.kinds, "types"))
            return
        self.kind = load.kinds[type_name]
        self._check(given, type_name, self.kind, load)

    def _check(self, given: Map, type_name: str, kind: RunnerKind, load: Load) -> None:
        shape = runner_shape(type_name, kind)
        fixed, templated = Map(given.spot), []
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
                self._late[canonical(written)] = (field.wants, field.schema)
                templated.append(written)
            else:
                fixed.take(given, written)
        self.section = load.checker.check(fixed, given.spot, shape)
        for written in templated:
            self.section.put(canonical(written), given[written], given.spots[written])

    @cached_property
    def spec(self) -> RunnerSpec:
        settings = {key: self._reader.data(self.section, key) for key in self.section}
        return RunnerSpec(self.name, settings.pop("type", ""), settings, self._late)


def declare(section: Map, load: Load, sight: Sight) -> dict[str, Declared]:
    given = section.get("runners") or Map(section.spot)
    return {name: Declared(name, given, load, sight) for name in given if not name.startswith("x-")}


def _visible(place: Place) -> Mapping[str, Declared]:
    return {name: one for layer in reversed(place.inherited.runners) for name, one in layer.items()}


def named_in(section: Map, place: Place) -> Declared | None:
    name, visible = section["runner"], _visible(place)
    if name not in visible:
        mend = one_of(name, visible, "runners") if visible else "declare it under `runners`"
        place.problems.add(section.spots["runner"], f"there is no runner '{name}'", mend)
    return visible.get(name)


def preferring(section: Map, place: Place) -> Place:
    """The place, with the section's `runner` as the first choice of the jobs within."""
    runner = named_in(section, place) if "runner" in section else None
    return place.inheriting(preferred=(runner, *place.inherited.preferred)) if runner else place


def choose(section: Map, kind: str, place: Place) -> Declared | None:
    runner = named_in(section, place) if "runner" in section else _implied(section, kind, place)
    if runner is None or runner.kind is None:
        return None
    if runner.kind.serves != kind:
        message = f"the runner '{runner.name}' takes `{runner.kind.serves}` steps, not `{kind}`"
        place.problems.add(
            section.spots["runner"], message, "name another runner, or remove `runner`"
        )
        return None
    runner.is_used = True
    section["runner"] = runner.name
    return runner


def _implied(section: Map, kind: str, place: Place) -> Declared | None:
    visible = _visible(place)
    # By name, so that a sub-plan's own runner replaces its parent's.
    for runner in (visible[one.name] for one in place.inherited.preferred):
        if runner.kind is None or runner.kind.serves == kind:
            return runner
    if kind != "prompt":
        return None
    for layer in place.inherited.runners:
        able = [one for one in layer.values() if one.kind is None or one.kind.serves == kind]
        if len(able) == 1:
            return able[0]
        if able:
            mend = f"add `runner:` here or under `defaults`: {', '.join(one.name for one in able)}"
            place.problems.add(
                section.key_spots[kind], "several runners could take this prompt", mend
            )
            return None
    mend = "declare one, as in `runners: {ai: {type: openai, url: …, model: …}}`"
    place.problems.add(section.key_spots[kind], "a prompt needs a runner, and there is none", mend)
    return None
