"""The items of a `for_each`, from each kind of source."""

import asyncio
import itertools
import math
import os
import re
import select
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

from ci_parallel.core.bounds import MAX_ITEMS, MAX_TEXT_BYTES, MIB
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.results import LeftOut
from ci_parallel.core.values import Json, describe, to_text
from ci_parallel.engine.context import Items
from ci_parallel.features.items.files import read_items
from ci_parallel.features.items.globs import Part, find_paths
from ci_parallel.features.review.diffs import diff_items
from ci_parallel.plan.steps import (
    AXIS_SOURCE,
    NEEDS_ITEMS,
    ItemsOfDiff,
    ItemsSoFar,
    Source,
    SourceKind,
    no_items_error,
)
from ci_parallel.runners.services import Services
from ci_parallel.system.files import reason
from ci_parallel.system.git.status import NO_FETCH, fetch_variables
from ci_parallel.system.tasks import in_thread

_SEPARATORS = {"lines": b"\n", "nul": b"\0"}
_CHUNK = 64 * 1024


def items_from(workspace: Path, kind: SourceKind, argument: Json) -> Sequence[Json]:
    """Raises StepError."""
    if kind == SourceKind.GLOB:
        return find_paths(workspace, _glob_parts(argument))
    if kind == SourceKind.FILE:
        return _file_items(workspace, to_text(argument))
    if kind == SourceKind.RANGE:
        return _range(argument)
    if kind == SourceKind.MATRIX:
        return _matrix({name: _axis(workspace, axis) for name, axis in argument.items()})
    if not isinstance(argument, list):
        hint = "; `.lines` splits a response, and `| fromjson` parses JSON" * isinstance(
            argument, str
        )
        raise StepError(
            Code.TEMPLATE_ERROR, f"for_each needs a list, not {describe(argument)}{hint}"
        )
    return argument


def _axis(workspace: Path, axis: Json) -> Json:
    if not (isinstance(axis, dict) and AXIS_SOURCE in axis):
        return axis
    values = list(items_from(workspace, *axis[AXIS_SOURCE]))
    if not values and axis.get(NEEDS_ITEMS):
        raise no_items_error(*axis[AXIS_SOURCE])
    return values


def _glob_parts(argument: Json) -> list[Part]:
    """A pattern with templates arrives as a list, in which each value is `{"value": …}`."""
    return [
        Part(to_text(part["value"]), is_value=True) if isinstance(part, dict) else Part(part)
        for part in (argument if isinstance(argument, list) else [argument])
    ]


def _file_items(workspace: Path, name: str) -> Sequence[Json]:

    try:
        return read_items(workspace / name, name)
    except (OSError, ValueError) as error:
        raise StepError(
            Code.ITEMS_ERROR, f"cannot read items from {name}: {reason(error)}"
        ) from None
    except StepError as error:
        raise StepError(error.failure.code, f"cannot read items from {name}: {error}") from None


def _range(count: Json) -> range:
    text = to_text(count).strip().removesuffix(".0")
    if not re.fullmatch(r"[0-9]{1,100}", text):
        raise StepError(
            Code.ITEMS_ERROR, f"range needs a whole number, 0 or more, not {describe(count)}"
        )
    return range(_within_limit(int(text)))


def _within_limit(count: int) -> int:
    if count > MAX_ITEMS:
        raise StepError(
            Code.TOO_LARGE, f"{count:,} items are past the limit of {MAX_ITEMS:,} in one run"
        )
    return count


def _matrix(given: dict[str, Json]) -> list[Json]:
    for name, values in given.items():
        if not isinstance(values, list):
            raise StepError(
                Code.ITEMS_ERROR, f"the matrix's '{name}' must be a list, not {describe(values)}"
            )
        if name in ("include", "exclude") and not all(isinstance(one, dict) for one in values):
            raise StepError(
                Code.ITEMS_ERROR, f"each entry of the matrix's '{name}' must be a mapping"
            )
    axes = {name: values for name, values in given.items() if name not in ("include", "exclude")}
    excluded = given.get("exclude", [])
    if unknown := [name for entry in excluded for name in entry if name not in axes]:
        raise StepError(
            Code.ITEMS_ERROR, f"the matrix's 'exclude' names '{unknown[0]}', which is not in it"
        )

    _within_limit(math.prod(map(len, axes.values())))
    product = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    combinations = [
        one for one in product if axes and not any(_fits(entry, one) for entry in excluded)
    ]
    added = []
    for entry in given.get("include", []):
        # As on GitHub: it extends each combination that it does not contradict, or stands alone.
        fixed = {name: value for name, value in entry.items() if name in axes}
        extended = [one for one in combinations if _fits(fixed, one)]
        for one in extended:
            one.update({name: value for name, value in entry.items() if name not in axes})
        if not extended:
            added.append(dict(entry))
    return combinations + added


def _fits(part: Json, whole: Json) -> bool:
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(name in whole and _fits(value, whole[name]) for name, value in part.items())
    return to_text(part) == to_text(whole)


# `for_each: {stdin: …}`. The items are the exact bytes, as a file's name may be any.


class StdinItems:
    def __init__(self, separator: str) -> None:
        self._separator = _SEPARATORS[separator]
        self._unfinished = bytearray()
        self._has_ended = False

    def read_all(self) -> asyncio.Future[list[Json]]:
        def read() -> list[Json]:
            items: list[Json] = []
            while not self._has_ended and len(items) <= MAX_ITEMS:
                items += self._next_items()
            return items

        return in_thread(read)

    def read_part(self) -> asyncio.Future[list[Json]]:
        def read() -> list[Json]:
            items = self._next_items()
            return items if self._has_ended else ItemsSoFar(items, self.read_part)

        return in_thread(read)

    def _next_items(self) -> list[Json]:
        """Blocks until there is one, or stdin ends. Raises StepError."""
        while True:
            chunk = _read_chunk()
            self._has_ended = not chunk
            self._unfinished += chunk or self._separator
            if len(self._unfinished) > MAX_TEXT_BYTES:
                message = f"an item on stdin is longer than {MAX_TEXT_BYTES // MIB} MiB"
                raise StepError(Code.TOO_LARGE, message)
            if self._separator in chunk or self._has_ended:
                *whole, self._unfinished = self._unfinished.split(self._separator)
                items = [one.decode(errors="surrogateescape") for one in whole if one]
                if items or self._has_ended:
                    return items


def _read_chunk() -> bytes:
    try:
        select.select([0], [], [])  # another program may have made it non-blocking
        return os.read(0, _CHUNK)
    except OSError as error:
        raise StepError(Code.ITEMS_ERROR, f"cannot read stdin: {reason(error)}") from None


# Reads a loop's items. Slow sources run apart, so that a signal can still stop the run.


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
