"""`--set PATH=VALUE`: values from outside that are laid over the plan before it is checked."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from ci_parallel.core.values import one_of
from ci_parallel.loader.diagnostics import Origin, Problems, Spot
from ci_parallel.loader.document import Parsed, UnreadableError, parse_yaml
from ci_parallel.loader.format import canonical
from ci_parallel.loader.tree import Map, resolve_scalar

DEFAULTS_PATH = ("defaults",)


class Assignment(NamedTuple):
    text: str
    # Where it came from, as the user would name it.
    origin: str


class Override(NamedTuple):
    path: tuple[str, ...]
    key: str
    text: str
    value: Parsed


def parse_value(text: str, origin: str, problems: Problems) -> Parsed:
    """One unquoted scalar, unless it starts like a list, a mapping or a quote."""
    spot = Spot(Origin(origin))
    if text[:1] in ("[", "{", "'", '"') and not text.startswith("{{"):
        try:
            return parse_yaml(Origin(origin, text), problems)
        except UnreadableError:
            return Parsed(text, spot)
    value = resolve_scalar(text)
    return Parsed(value, spot if isinstance(value, str) else spot._replace(written=text))


def parse_assignment(assignment: Assignment, problems: Problems) -> Override | None:
    dotted, equals, text = assignment.text.partition("=")
    *path, key = dotted.strip().split(".")
    if not (equals and key and path):
        mend = "write defaults.KEY=VALUE or STEP.KEY=VALUE, as in review.max_parallel=8"
        problems.add(Spot(Origin(assignment.origin)), "this is not PATH=VALUE", mend)
        return None
    return Override(
        tuple(path), key, text.strip(), parse_value(text.strip(), assignment.origin, problems)
    )


class Overrides:
    def __init__(self, assignments: Iterable[Assignment], problems: Problems) -> None:
        self._problems = problems
        self._by_path: dict[tuple[str, ...], list[Override]] = {}
        self._seen: set[tuple[str, ...]] = set()
        for assignment in assignments:
            if override := parse_assignment(assignment, problems):
                self._by_path.setdefault(override.path, []).append(override)

    def reaches_into(self, path: tuple[str, ...]) -> bool:
        return any(wanted[: len(path)] == path for wanted in self._by_path)

    def apply(self, path: tuple[str, ...], given: Any, spot: Spot) -> Any:
        """The mapping with its overrides in place of whichever spelling it had."""
        self._seen.add(path)
        if path not in self._by_path or not (given is None or isinstance(given, Map)):
            return given
        latest = {canonical(override.key): override for override in self._by_path.pop(path)}
        merged = Map(spot)
        given = given or Map(spot)
        for key in given:
            if canonical(key) not in latest:
                merged.take(given, key)
        for _, key, _, (value, value_spot, *_) in latest.values():
            merged.put(key, value, value_spot, Spot(Origin(value_spot.origin.name)))
        return merged

    def report_unused(self) -> None:
        for path, overrides in self._by_path.items():
            self._problems.add(overrides[0].value.spot, *no_such_step(path, self._seen))


def no_such_step(path: tuple[str, ...], known: Iterable[tuple[str, ...]]) -> tuple[str, str]:
    paths = sorted(".".join(one) for one in known)
    dotted = ".".join(path)
    nested = [one for one in paths if one.endswith(f".{dotted}")]
    return f"there is no step '{dotted}'", f"write {nested[0]}" if nested else one_of(
        dotted, paths, "steps"
    )
