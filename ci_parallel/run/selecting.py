"""Turns a request's `--only` or `--failed` into what the engine and the turn log need."""

import msgspec

from ci_parallel.core.errors import Failure, UsageError
from ci_parallel.core.events import Listener, Notice
from ci_parallel.core.values import Json
from ci_parallel.engine.selection import EVERYTHING, Selection
from ci_parallel.features.selection.failed import FateTarget, read_fate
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
        # The fields that it adds to the turn log's first line.
        self.identity: dict[str, Json] = {"partial": True} if request.is_partial else {}
        if self._names:
            self.selection = Selection(tuple(part for only in self._names for part in only.targets))
        elif request.only_failed:
            fate = read_fate(request.output_path, plan.members, plan.name or request.source.name)
            self.selection = Selection((FateTarget(fate, emit),))
            self.identity["left_to_run"] = msgspec.to_builtins(fate)
            if not fate.has_work:
                self.notices.append(Notice("nothing failed in the last run"))

    def failure(self) -> Failure | None:
        """The error for a name that has matched no item, once the run has ended."""
        return next(filter(None, (only.failure(self._excerpt) for only in self._names)), None)
