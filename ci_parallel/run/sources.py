"""Reads a loop's items. Slow sources run apart, so that a signal can still stop the run."""

import asyncio
import os
from functools import partial
from pathlib import Path
from typing import Any

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.plan import AXIS_SOURCE, ItemsOfDiff, Source, SourceKind
from ci_parallel.core.results import LeftOut
from ci_parallel.core.values import Json, to_text
from ci_parallel.engine.context import Items
from ci_parallel.loader.sources.items import items_from
from ci_parallel.loader.sources.stdin import StdinItems
from ci_parallel.runners.diffs.items import diff_items
from ci_parallel.runners.services import Services
from ci_parallel.system.git_access import NO_FETCH, fetch_variables
from ci_parallel.system.tasks import in_thread


class ItemReader:
    def __init__(self, services: Services) -> None:
        self._services = services
        self._has_read_stdin = False
        # Two fetches at once would fail on git's lock.
        self._lock = asyncio.Lock()

    def __call__(
        self, root: Path, kind: SourceKind, argument: Json
    ) -> Items | asyncio.Future[Items]:
        if kind is SourceKind.STDIN:
            return self.read_stdin(argument)
        if kind is SourceKind.DIFF:
            return asyncio.ensure_future(self.read_diff(root, argument))
        if Source(kind, argument).has_diff:
            return asyncio.ensure_future(self._matrix(root, argument))
        read = partial(self.read_files, root, kind, argument)
        return read() if kind in (SourceKind.LIST, SourceKind.RANGE) else in_thread(read)

    def read_stdin(self, settings: Json) -> asyncio.Future[Any]:

        if self._has_read_stdin:
            raise StepError(Code.ITEMS_ERROR, "stdin has been read already; only one loop can")
        self._has_read_stdin = True
        if os.isatty(0):
            self._services.emit(Notice("items are read from the terminal; Ctrl-D ends them", True))
        items = StdinItems(settings["separator"])
        return items.read_part() if settings["in_parts"] else items.read_all()

    def read_files(self, root: Path, kind: SourceKind, argument: Json) -> Items:
        """Blocks."""

        return items_from(root, kind, argument)

    async def read_diff(self, root: Path, settings: Json) -> ItemsOfDiff:

        token = to_text(settings["env"].get("GITHUB_TOKEN", ""))
        access = fetch_variables(self._services.environ, token)
        git = self._services.new_git(access if settings.get("may_fetch", True) else NO_FETCH)
        async with self._lock:
            items = await diff_items(git, root, settings)
        # They are committed, though perhaps not in the commit that is checked out.
        for item in items:
            self._services.secrets.add_samples(item["patch"])
        return items

    async def _matrix(self, root: Path, axes: Json) -> Items:
        left_out: list[LeftOut] = []
        for name, axis in axes.items():
            if isinstance(axis, dict) and axis.get(AXIS_SOURCE, [None])[0] is SourceKind.DIFF:
                axes[name] = await self.read_diff(root, axis[AXIS_SOURCE][1])
                left_out += axes[name].left_out
        items = await in_thread(partial(self.read_files, root, SourceKind.MATRIX, axes))
        return ItemsOfDiff(items, left_out)
