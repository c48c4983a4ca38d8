"""The layers of settings, strongest first: --set, the plan, the action's inputs, the profile."""

import os
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

from msgspec import Struct

from ci_parallel.core.bounds import MAX_PLAN_BYTES
from ci_parallel.core.errors import UsageError
from ci_parallel.core.events import Setting
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, as_typed, one_of, parse_json
from ci_parallel.loader.checker import Checker
from ci_parallel.loader.diagnostics import Diagnostics, SourceFile, Span
from ci_parallel.loader.document import Map, Parsed, UnreadableError, parse_yaml, resolve_scalar
from ci_parallel.loader.format import CEILING, DEFAULTS, PROFILE, canonical
from ci_parallel.plan.steps import NOTHING, FailureMode
from ci_parallel.system.files import decode_file, read_text_file, reason
from ci_parallel.system.git.status import GitError, privileged_event, read_at_workflow_commit

DEFAULTS_PATH = ("defaults",)
RUNNERS_KEY = "runners"

BUILT_IN = Span(SourceFile("built in"))
_PROFILE_VARIABLE = "CI_PARALLEL_PROFILE"
_USUAL_PROFILE = ".github/ci-parallel.yml"


class Assignment(NamedTuple):
    """A setting as the user typed it."""

    text: str
    # Where it came from, as the user would name it.
    origin: str


class Options(Struct, frozen=True):
    """Everything that comes from outside the plan file."""

    inputs: Mapping[str, Json] = NOTHING
    assignments: Sequence[Assignment] = ()
    # The action's `max-parallel` and `failure-mode`, by those names.
    action_inputs: Mapping[str, str] = NOTHING
    ceiling: Assignment | None = None
    profile: str | None = None
    # This is off for commands that read a plan but do not run it.
    needs_inputs: bool = True
    # This is off for `each` and `all`, which do the same in any directory.
    reads_profile: bool = True


def parse_inputs(pairs: Iterable[str]) -> dict[str, Json]:
    """Parses `K=V` pairs. V stays a string unless it is a JSON number, boolean, list or object."""
    inputs = {}
    for pair in pairs:
        name, equals, text = pair.partition("=")
        if not equals or not name:
            raise UsageError(f"an input is NAME=VALUE, and '{pair[:60]}' has no name or no '='")
        inputs[name] = as_typed(text)
        if text.startswith(("[", "{")):
            with suppress(ValueError):
                inputs[name] = parse_json(text)
    return inputs


def load_profile(
    options: Options, workspace: Path, environ: Mapping[str, str], checker: Checker
) -> tuple[Map, Span]:
    """Returns the profile and where the ceiling came from, and sets the checker's ceiling."""
    document, span = _read_profile(options, workspace, environ, checker)
    ceiling = BUILT_IN
    # The ceiling is read first, since the profile's own limits are checked against it.
    for key, value in document.items() if isinstance(document, Map) else ():
        if canonical(key) == "max_parallel_ceiling" and checker.accepts(
            key, value, document.spans[key], CEILING
        ):
            checker.ceiling, ceiling = int(value), document.spans[key]
    if options.ceiling:
        parsed = parse_value(*options.ceiling, checker.diagnostics)
        if checker.accepts("max-parallel-ceiling", parsed.value, parsed.span, CEILING):
            checker.ceiling, ceiling = int(parsed.value), parsed.span
    return Map(span) if document is None else checker.check(document, span, PROFILE), ceiling


def profile_name(profile: Map) -> str | None:
    return None if profile.span is BUILT_IN else profile.span.source_file.name


def _read_profile(
    options: Options, workspace: Path, environ: Mapping[str, str], checker: Checker
) -> tuple[Json, Span]:
    if not options.reads_profile:
        return None, BUILT_IN
    name = options.profile or environ.get(_PROFILE_VARIABLE)
    if not name and (event := privileged_event(environ)):
        source_file = _trusted_profile(workspace, environ, event, checker)
    else:
        source_file = _checked_out_profile(name, workspace, environ, checker)
    if source_file is None:
        return None, BUILT_IN
    try:
        parsed = parse_yaml(source_file, checker.diagnostics)
    except UnreadableError:
        return None, BUILT_IN
    return parsed.value, parsed.span


def _usual_directories(workspace: Path, environ: Mapping[str, str]) -> list[Path]:
    checkout = environ.get("GITHUB_WORKSPACE")
    is_within = checkout and workspace.is_relative_to(checkout) and workspace != Path(checkout)
    return [workspace, Path(checkout)] if checkout and is_within else [workspace]


def _checked_out_profile(
    name: str | None, workspace: Path, environ: Mapping[str, str], checker: Checker
) -> SourceFile | None:
    usual = (directory / _USUAL_PROFILE for directory in _usual_directories(workspace, environ))
    path = workspace / name if name else next(filter(Path.exists, usual), None)
    if path is None:
        return None
    label = name or os.path.relpath(path, workspace)
    try:
        return SourceFile(label, read_text_file(path, MAX_PLAN_BYTES))
    except (OSError, ValueError) as error:
        hint = f"check the path in --profile, the action's `profile` or ${_PROFILE_VARIABLE}"
        checker.diagnostics.add(
            Span(SourceFile(label)), f"cannot read the profile: {reason(error)}", hint
        )
        return None


def _trusted_profile(
    workspace: Path, environ: Mapping[str, str], event: str, checker: Checker
) -> SourceFile | None:
    """Reads the profile from the workflow's own commit.

    A stranger's change may be checked out, and a profile says where the API keys are sent.
    """
    for directory in _usual_directories(workspace, environ):
        label = os.path.relpath(directory / _USUAL_PROFILE, workspace)
        try:
            data = read_at_workflow_commit(directory, _USUAL_PROFILE, environ)
            if data is not None:
                return SourceFile(f"{label} at the workflow's commit", decode_file(data))
        except (GitError, ValueError) as error:
            if (directory / _USUAL_PROFILE).exists():
                checker.diagnostics.add(
                    Span(SourceFile(label)),
                    f"under {event} the profile comes from the workflow's own commit, "
                    f"and cannot be read there: {error}",
                    "check out that commit too, or name a file that you trust in `profile`",
                )
                return None
    return None


class LayeredDefaults(Struct, frozen=True):
    defaults: Map
    # Which layer each default came from.
    layers: dict[str, str]
    notices: list[str]

    @property
    def has_hard_limit(self) -> bool:
        """Whether `max_parallel` was chosen for this plan, so that no step may exceed it."""
        return self.layers["max_parallel"] in ("set", "plan")

    def origin_of(self, key: str) -> Setting:
        layer, span = self.layers[key], self.defaults.spans[key]
        return {"value": self.defaults[key], "origin": layer, "from": str(span)}


def layer_defaults(own: Map, profile: Map, options: Options, checker: Checker) -> LayeredDefaults:
    """Merges the layers. `own` is the plan's `defaults`, with --set already laid over it."""
    from_action, built_in = Map(BUILT_IN), Map(BUILT_IN)
    for name, text in options.action_inputs.items():
        parsed = parse_value(text, f"the action's input {name}", checker.diagnostics)
        from_action.put(name, parsed.value, parsed.span)
    from_action = checker.check(from_action, BUILT_IN, DEFAULTS)
    built_in.put("max_parallel", min(4, checker.ceiling), BUILT_IN)
    built_in.put("failure_mode", str(FailureMode.FAIL_FAST), BUILT_IN)

    merged, layers, notices = Map(own.span), {}, []
    strongest_first = {
        "plan": own,
        "action input": from_action,
        "profile": profile.get("defaults", {}),
        "built in": built_in,
    }
    for layer, values in strongest_first.items():
        for key in values:
            if key not in merged:
                merged.take(values, key)
                layers[key] = (
                    "set" if values is own and not own.spans[key].source_file.text else layer
                )
            elif values is from_action and values[key] != merged[key]:
                notices.append(
                    f"{values.spans[key]} ({values[key]}) is overridden by {merged.spans[key]} "
                    f"({merged[key]}); the `set` input, as defaults.{key}={values[key]}, "
                    "wins over a plan"
                )
    return LayeredDefaults(merged, layers, notices)


# `--set PATH=VALUE` lays values from outside over the plan before it is checked.


class Override(Struct, frozen=True):
    path: tuple[str, ...]
    key: str
    text: str
    value: Parsed


def parse_value(text: str, origin: str, diagnostics: Diagnostics) -> Parsed:
    """Reads the text as one unquoted scalar, unless it starts like a list, a mapping or a quote."""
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
    """The --set options of one load. Each is removed when it is applied, so that the rest are
    errors.
    """

    def __init__(self, assignments: Iterable[Assignment], diagnostics: Diagnostics) -> None:
        self._diagnostics = diagnostics
        self._by_path: dict[tuple[str, ...], list[Override]] = {}
        self._seen: set[tuple[str, ...]] = set()
        for assignment in assignments:
            if override := parse_assignment(assignment, diagnostics):
                self._by_path.setdefault(override.path, []).append(override)

    def reaches_into(self, path: tuple[str, ...]) -> bool:
        """Whether an override is left for the step at this path, or for a step within it."""
        return any(wanted[: len(path)] == path for wanted in self._by_path)

    def apply(self, path: tuple[str, ...], mapping: Any, span: Span) -> Any:
        """Returns the mapping with its overrides, which replace a key however it was spelt."""
        self._seen.add(path)
        if path not in self._by_path or not (mapping is None or isinstance(mapping, Map)):
            return mapping
        latest = {canonical(override.key): override for override in self._by_path.pop(path)}
        merged = Map(span)
        mapping = mapping or Map(span)
        for key in mapping:
            if canonical(key) not in latest:
                merged.take(mapping, key)
        for override in latest.values():
            value, span = override.value.value, override.value.span
            merged.put(override.key, value, span, Span(SourceFile(span.source_file.name)))
        return merged

    def report_unused(self) -> None:
        for path, overrides in self._by_path.items():
            self._diagnostics.add(overrides[0].value.span, *no_such_step(path, self._seen))


def no_such_step(path: tuple[str, ...], known: Iterable[tuple[str, ...]]) -> tuple[str, str]:
    """Returns the message and the hint for a path that names no step and no runner."""
    is_runner = path[0] == RUNNERS_KEY
    if is_runner and len(path) != 2:
        hint = "set a mapping as a whole, as in runners.ai.price={input: 1, output: 2}"
        return "this is not runners.NAME.KEY=VALUE", hint
    paths = sorted(
        ".".join(candidate)
        for candidate in known
        if (candidate[-2:-1] == (RUNNERS_KEY,)) == is_runner
    )
    dotted = ".".join(path)
    if is_runner:
        hint = one_of(dotted, paths, "runners") if paths else "declare it under `runners`"
        return f"there is no runner '{path[1]}'", hint
    nested = [candidate for candidate in paths if candidate.endswith(f".{dotted}")]
    hint = f"write {nested[0]}" if nested else one_of(dotted, paths, "steps")
    return f"there is no step '{dotted}'", hint
