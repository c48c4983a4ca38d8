"""`live`, `quiet`, `idle_timeout` and `stop_grace`, which jobs inherit from around them."""

from collections.abc import Iterator

from ci_parallel.core.results import Display, Kind
from ci_parallel.core.times import parse_duration
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.diagnostics import Span
from ci_parallel.loader.runners import RunnerDeclaration
from ci_parallel.loader.tree import Map

_DURATIONS = ("idle_timeout", "stop_grace")


def with_process_keys(section: Map, context: BuildContext) -> BuildContext:
    durations = {key: parse_duration(section[key]) for key in _DURATIONS if key in section}
    if not (durations or "live" in section or "quiet" in section):
        return context
    return context.inheriting(display=_display(section, context), **durations)


def _display(section: Map, context: BuildContext) -> Display | None:
    live, quiet = section.get("live"), section.get("quiet")
    if live and quiet:
        message = "output cannot be both `live` and `quiet`"
        context.diagnostics.add(section.key_spans["quiet"], message, "keep one of them")
    if live or quiet:
        return Display.LIVE if live else Display.QUIET
    inherited = context.inherited.display
    if inherited is Display.QUIET and quiet is None:
        return inherited
    return Display.AT_END if live is False else None if inherited is Display.QUIET else inherited


def without_effect(section: Map, runner: RunnerDeclaration) -> Iterator[tuple[Span, str, str]]:
    """Each key of the job that its runner cannot honour, as a place, a message and a hint."""
    assert runner.kind
    keys = (*_DURATIONS, "cache") if runner.kind.serves is Kind.RUN else ("live", *_DURATIONS)
    for key in () if runner.kind.is_local else keys:
        if section.get(key):
            message = f"`{key}` is for a process on this machine, and '{runner.name}' starts none"
            yield section.key_spans[key], message, "remove it"
