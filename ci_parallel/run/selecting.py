"""Turns a request's `--only` or `--failed` into what the engine and the turn log need."""

from collections.abc import Iterator, Sequence

import msgspec

from ci_parallel.core.errors import Failure, UsageError
from ci_parallel.core.events import Listener, Notice
from ci_parallel.core.results import Result
from ci_parallel.core.values import Json, listing
from ci_parallel.engine.selection import EVERYTHING, Selection
from ci_parallel.features.selection.failed import (
    Fate,
    FateTarget,
    LeftToRun,
    blocked_steps,
    read_fate,
    skipped_though_due,
)
from ci_parallel.features.selection.only import Only
from ci_parallel.plan.steps import Plan
from ci_parallel.run.context import RunContext
from ci_parallel.run.request import RunRequest


class Choice:
    """The part of the plan that a run has been asked for."""

    selection = EVERYTHING

    def __init__(self, context: RunContext, emit: Listener) -> None:
        """Reads the output directory, so it must come before that is cleared. Raises UsageError."""
        request, plan = context.request, context.loaded.plan
        if request.only and request.only_failed:
            raise UsageError("--only and --failed each choose what runs; give one of them")
        if request.only and request.merge:
            raise UsageError("a merge is of the whole plan; remove `only`")
        self._excerpt = context.secrets.excerpt
        self._names = [Only(text, plan.members) for text in request.only]
        self._plan = plan
        # It is None without `--failed`.
        self._fate: Fate | None = None
        options = [f"--input {name}" for name in request.options.inputs]
        options += (
            assignment.origin.partition("=")[0]
            for assignment in request.options.assignments
            if assignment.origin.startswith("--set ")
        )
        # The fields that it adds to the turn log's first line.
        self.identity: dict[str, Json] = {"options": options} if options else {}
        if not request.is_partial:
            return
        fate, earlier_options, _ = _left_to_run(request, plan)
        lacking = [option for option in earlier_options if fate.has_work and option not in options]
        self.identity |= {"partial": True, "left_to_run": msgspec.to_builtins(fate)}
        if self._names:
            self.selection = Selection(tuple(part for only in self._names for part in only.targets))
            self.identity |= {"only": True, "options": [*options, *lacking]}
        elif lacking:
            raise UsageError(f"the run that failed had {listing(lacking)}; give that again")
        else:
            self.selection = Selection((FateTarget(fate, emit),))
            self._fate = fate

    def notices_after_pass(self, results: Sequence[Result]) -> Iterator[Notice]:
        """Keeps a pass of `--failed` from being taken for one of the whole plan."""
        if self._fate is None:
            return
        if not self._fate.has_work:
            yield Notice("nothing failed in the last run")
        if keys := list(skipped_though_due(self._fate, results)):
            yield Notice(f"not passed yet, since `if` was false: {listing(keys)}", is_warning=True)
        if text := _describe_blocked(self._fate, self._plan):
            yield Notice(text, is_warning=True)

    def failure(self) -> Failure | None:
        """The error for a name that has matched no item, once the run has ended."""
        return next(filter(None, (only.failure(self._excerpt) for only in self._names)), None)


def why_nothing_is_left(request: RunRequest, plan: Plan) -> str | None:
    """Says so if `--failed` has nothing to run. Raises UsageError."""
    fate, _, origin = _left_to_run(request, plan)
    if fate.has_work:
        return None
    text = f"nothing failed in the last run in {request.output_dir}, which {origin}"
    return "\n".join(filter(None, (text, _describe_blocked(fate, plan))))


def _describe_blocked(fate: Fate, plan: Plan) -> str | None:
    if keys := list(dict.fromkeys(blocked_steps(fate, plan.members))):
        return (
            f"not run yet, since a failure had skipped that: {listing(keys)}. "
            "To finish, run the whole plan with --resume"
        )
    return None


def _left_to_run(request: RunRequest, plan: Plan) -> LeftToRun:
    """A run with `--only` needs no earlier one, and only hands that one's failures on."""
    try:
        return read_fate(request.output_path, plan.members, plan.name or request.source.name)
    except UsageError:
        if request.only_failed:
            raise
        return LeftToRun()
