"""Turns a request's `--only` or `--failed` into what the engine and the turn log need."""

from collections.abc import Sequence

import msgspec

from ci_parallel.core.errors import Failure, UsageError
from ci_parallel.core.events import Listener, Notice
from ci_parallel.core.values import Json, listing
from ci_parallel.engine.selection import EVERYTHING, Selection
from ci_parallel.features.selection.failed import Fate, FateTarget, read_fate
from ci_parallel.features.selection.only import Only
from ci_parallel.run.context import RunContext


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
        self.notices: list[Notice] = []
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
        fate, earlier_options = _left_to_run(context)
        lacking = [option for option in earlier_options if fate.has_work and option not in options]
        self.identity |= {"partial": True, "left_to_run": msgspec.to_builtins(fate)}
        if self._names:
            self.selection = Selection(tuple(part for only in self._names for part in only.targets))
            self.identity |= {"only": True, "options": [*options, *lacking]}
        elif lacking:
            raise UsageError(f"the run that failed had {listing(lacking)}; give that again")
        else:
            self.selection = Selection((FateTarget(fate, emit),))
            self.notices += [] if fate.has_work else [Notice("nothing failed in the last run")]

    def failure(self) -> Failure | None:
        """The error for a name that has matched no item, once the run has ended."""
        return next(filter(None, (only.failure(self._excerpt) for only in self._names)), None)


def _left_to_run(context: RunContext) -> tuple[Fate, Sequence[str]]:
    """A run with `--only` needs no earlier one, and only hands that one's failures on."""
    request, plan = context.request, context.loaded.plan
    try:
        return read_fate(request.output_path, plan.members, plan.name or request.source.name)
    except UsageError:
        if request.only_failed:
            raise
        return Fate(), ()
