"""`--set PATH=VALUE`: values from outside that are laid over the plan before it is checked."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from msgspec import Struct

from ci_parallel.core.structs import replace
from ci_parallel.core.values import one_of
from ci_parallel.loader.diagnostics import Diagnostics, SourceFile, Span
from ci_parallel.loader.document import Parsed, UnreadableError, parse_yaml
from ci_parallel.loader.format import canonical
from ci_parallel.loader.tree import Map, resolve_scalar

DEFAULTS_PATH = ("defaults",)
RUNNERS = "runners"


class Assignment(NamedTuple):
    text: str
    # Where it came from, as the user would name it.
    origin: str


class Override(Struct, frozen=True):
    path: tuple[str, ...]
    key: str
    text: str
    value: Parsed


def parse_value(text: str, origin: str, diagnostics: Diagnostics) -> Parsed:
    """One unquoted scalar, unless it starts like a list, a mapping or a quote."""
    span = Span(SourceFile(origin))
    if text[:1] in ("[", "{", "'", '"') and not text.startswith("{{"):
        try:
            return parse_yaml(SourceFile(origin, text), diagnostics)
        except UnreadableError:
            return Parsed(text, span)
    value = resolve_scalar(text)
    return Parsed(value, span if isinstance(value, str) else replace(span, written=text))


def parse_assignment(assignment: Assignment, diagnostics: Diagnostics) -> Override | None:
    dotted, equals, text = assignment.text.partition("=")
    *path, key = dotted.strip().split(".")
    if not (equals and key and path):
        hint = "PATH is defaults.KEY, runners.NAME.KEY or STEP.KEY, as in review.max_parallel=8"
        diagnostics.add(Span(SourceFile(assignment.origin)), "this is not PATH=VALUE", hint)
        return None
    return Override(
        tuple(path), key, text.strip(), parse_value(text.strip(), assignment.origin, diagnostics)
    )


class Overrides:
    def __init__(self, assignments: Iterable[Assignment], diagnostics: Diagnostics) -> None:
        self._diagnostics = diagnostics
        self._by_path: dict[tuple[str, ...], list[Override]] = {}
        self._seen: set[tuple[str, ...]] = set()
        for assignment in assignments:
            if override := parse_assignment(assignment, diagnostics):
                self._by_path.setdefault(override.path, []).append(override)

    def reaches_into(self, path: tuple[str, ...]) -> bool:
        return any(wanted[: len(path)] == path for wanted in self._by_path)

    def apply(self, path: tuple[str, ...], given: Any, span: Span) -> Any:
        """The mapping with its overrides in place of whichever spelling it had."""
        self._seen.add(path)
        if path not in self._by_path or not (given is None or isinstance(given, Map)):
            return given
        latest = {canonical(override.key): override for override in self._by_path.pop(path)}
        merged = Map(span)
        given = given or Map(span)
        for key in given:
            if canonical(key) not in latest:
                merged.take(given, key)
        for override in latest.values():
            value, span = override.value.value, override.value.span
            merged.put(override.key, value, span, Span(SourceFile(span.source_file.name)))
        return merged

    def report_unused(self) -> None:
        for path, overrides in self._by_path.items():
            self._diagnostics.add(overrides[0].value.span, *no_such_step(path, self._seen))


def no_such_step(path: tuple[str, ...], known: Iterable[tuple[str, ...]]) -> tuple[str, str]:
    is_runner = path[0] == RUNNERS
    if is_runner and len(path) != 2:
        hint = "set a mapping as a whole, as in runners.ai.price={input: 1, output: 2}"
        return "this is not runners.NAME.KEY=VALUE", hint
    paths = sorted(".".join(one) for one in known if (one[-2:-1] == (RUNNERS,)) == is_runner)
    dotted = ".".join(path)
    if is_runner:
        hint = one_of(dotted, paths, "runners") if paths else "declare it under `runners`"
        return f"there is no runner '{path[1]}'", hint
    nested = [one for one in paths if one.endswith(f".{dotted}")]
    hint = f"write {nested[0]}" if nested else one_of(dotted, paths, "steps")
    return f"there is no step '{dotted}'", hint
