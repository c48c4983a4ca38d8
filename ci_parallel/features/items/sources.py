"""The kinds of source that `for_each` has, and how each is read."""

import asyncio
import itertools
import math
import os
import re
import select
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any

from ci_parallel.core.bounds import MAX_ITEMS, MAX_TEXT_BYTES, MIB
from ci_parallel.core.errors import Code, NotKnownError, StepError, with_hint
from ci_parallel.core.events import Listener, Notice
from ci_parallel.core.results import GroupDetails
from ci_parallel.core.structs import replace
from ci_parallel.core.text import LineSplitter
from ci_parallel.core.values import Json, describe, to_text
from ci_parallel.features.items.files import read_items
from ci_parallel.plan.steps import Data, ItemQuery, Items, ItemSource, Reading
from ci_parallel.system.files import reason
from ci_parallel.system.tasks import in_thread
from ci_parallel.system.tree import GlobPart, find_paths
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.template import Template, render

_CHUNK = 64 * 1024


class ListSource(ItemSource, frozen=True):
    values: Data
    # The name of the axis, if this list is one in a matrix.
    axis: str | None = None


class RangeSource(ItemSource, frozen=True):
    count: Data


class GlobSource(ItemSource, frozen=True):
    pattern: Template


class FileSource(ItemSource, frozen=True):
    path: Data


class StdinSource(ItemSource, frozen=True):
    separator: bytes

    @property
    def description(self) -> str:
        return "the items on stdin"


class MatrixSource(ItemSource, frozen=True):
    # `include` and `exclude` are among these, since they are read in the same way.
    axes: Mapping[str, ItemSource]

    @property
    def leaves_out_files(self) -> bool:
        return any(axis.leaves_out_files for axis in self.axes.values())

    @property
    def axis_names(self) -> Sequence[str]:
        return [name for name in self.axes if name not in ("include", "exclude")]

    @property
    def description(self) -> str | None:
        return next(filter(None, (axis.description for axis in self.axes.values())), None)


class SourceReader:
    """The `ItemReader` of one run."""

    def __init__(
        self,
        others: Mapping[type[ItemSource], Callable[[Any, ItemQuery], Reading]],
        emit: Listener,
        run_blocking: Callable[[Callable[[], Items]], asyncio.Future[Items]] = in_thread,
    ) -> None:
        """`others` read the kinds of source that other features add."""
        self._emit = emit
        self._run_blocking = run_blocking
        self._has_read_stdin = False
        self._readers: Mapping[type[ItemSource], Callable[[Any, ItemQuery], Reading]] = {
            ListSource: self._list,
            RangeSource: self._range,
            GlobSource: self._glob,
            FileSource: self._file,
            StdinSource: self._stdin,
            MatrixSource: lambda source, query: asyncio.ensure_future(self._matrix(source, query)),
            **others,
        }

    def __call__(self, source: ItemSource, query: ItemQuery) -> Reading:
        return self._readers[type(source)](source, query)

    def _list(self, source: ListSource, query: ItemQuery) -> Items:
        values = render(source.values, query.names)
        if isinstance(values, list):
            return Items(values)
        if source.axis is not None:
            message = f"the matrix's '{source.axis}' must be a list, not {describe(values)}"
            raise StepError(Code.ITEMS_ERROR, message)
        message = f"for_each needs a list, not {describe(values)}"
        if isinstance(values, str):
            message += "; `.lines` splits a response, and `| fromjson` parses JSON"
        raise StepError(Code.TEMPLATE_ERROR, message)

    def _range(self, source: RangeSource, query: ItemQuery) -> Items:
        return Items(_range(render(source.count, query.names)))

    def _glob(self, source: GlobSource, query: ItemQuery) -> Reading:
        parts = _glob_parts(source.pattern, query.names)
        needs_items = _needs_items(query) and not _depends_on_outer_item(source, parts, query)

        def read() -> Items:
            paths = find_paths(query.root, parts)
            if needs_items and not paths:
                raise _no_items(
                    f"the glob '{''.join(part.text for part in parts)}' matches nothing"
                )
            return Items(paths)

        return self._run_blocking(read)

    def _file(self, source: FileSource, query: ItemQuery) -> Reading:
        path = render(source.path, query.names)
        name = to_text(path)

        def read() -> Items:
            if query.is_dry_run and not (query.root / name).exists():
                raise NotKnownError(f"there is no file {describe(path)} yet")
            items = _file_items(query.root, name)
            if _needs_items(query) and not items.values:
                raise _no_items(f"{name} has no items")
            return items

        return self._run_blocking(read)

    def _stdin(self, source: StdinSource, query: ItemQuery) -> Reading:
        if query.is_dry_run:
            raise NotKnownError("a dry run does not read stdin")
        if self._has_read_stdin:
            raise StepError(Code.ITEMS_ERROR, "stdin has been read already; only one loop can")
        self._has_read_stdin = True
        if os.isatty(0):
            self._emit(Notice("items are read from the terminal; Ctrl-D ends them", True))
        stdin = _Stdin(source.separator)
        return stdin.read_part() if query.in_parts else stdin.read_all()

    async def _matrix(self, source: MatrixSource, query: ItemQuery) -> Items:
        # `min_items` counts the combinations. Only its value 0 also allows an empty axis.
        query = replace(query, min_items=0 if query.min_items == 0 else None)
        axes = {}
        for name, axis in source.axes.items():
            reading = self(axis, query)
            axes[name] = reading if isinstance(reading, Items) else await reading
        diffs = [axis.details for axis in axes.values() if axis.details.left_out is not None]
        left_out = tuple(entry for diff in diffs for entry in diff.left_out or ())
        details = replace(diffs[0], left_out=left_out) if diffs else GroupDetails()
        values = {name: axis.values for name, axis in axes.items()}
        return await self._run_blocking(lambda: Items(_combinations(values), details=details))


def _needs_items(query: ItemQuery) -> bool:
    """Whether an empty glob or item file is an error, as it is more often a mistake than not.

    In a dry run it is none after another step, which might have written the files.
    """
    return query.min_items is None and not (query.is_dry_run and query.follows_a_step)


def _no_items(problem: str) -> StepError:
    hint = "if the loop may be empty, set `min_items: 0`"
    return StepError(Code.ITEMS_ERROR, with_hint(problem, hint))


def _glob_parts(pattern: Template, names: Names) -> list[GlobPart]:
    """Keeps values apart from the pattern around them, since one may be a path such as `[id]`."""
    return [
        GlobPart(part)
        if isinstance(part, str)
        else GlobPart(to_text(part.evaluate(names)), is_value=True)
        for part in pattern.parts
    ]


def _depends_on_outer_item(source: GlobSource, parts: list[GlobPart], query: ItemQuery) -> bool:
    """Whether the glob differs between the items of an outer loop, so that some may match nothing.

    The item may reach the glob through `env`, `with` or a step, so the glob is evaluated again with
    the names from outside the loops.
    """
    names = query.names_outside_loops
    try:
        return names is not None and _glob_parts(source.pattern, names) != parts
    except StepError:
        return True


class _Stdin:
    """Reads items from stdin. They keep their exact bytes, since a file's name may have any."""

    def __init__(self, separator: bytes) -> None:
        self._splitter = LineSplitter(separator)
        self._has_ended = False

    def read_all(self) -> asyncio.Future[Items]:
        def read() -> Items:
            values: list[str] = []
            while not self._has_ended and len(values) <= MAX_ITEMS:
                values += self._next_values()
            return Items(values)

        return in_thread(read)

    def read_part(self) -> asyncio.Future[Items]:
        def read() -> Items:
            values = self._next_values()
            return Items(values, read_more=None if self._has_ended else self.read_part)

        return in_thread(read)

    def _next_values(self) -> list[str]:
        """Blocks until there is an item, or stdin ends. Raises StepError."""
        while True:
            chunk = _read_chunk()
            self._has_ended = not chunk
            if self._splitter.unfinished_size + len(chunk) > MAX_TEXT_BYTES:
                message = f"an item on stdin is longer than {MAX_TEXT_BYTES // MIB} MiB"
                raise StepError(Code.TOO_LARGE, message)
            lines = self._splitter.feed(chunk, final=self._has_ended)
            values = [line.decode(errors="surrogateescape") for line in lines if line]
            if values or self._has_ended:
                return values


def _file_items(workspace: Path, name: str) -> Items:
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


def _combinations(matrix: Mapping[str, Sequence[Json]]) -> list[Json]:
    """Returns the product of the axes, with `exclude` and `include` applied as GitHub does."""
    for name, values in matrix.items():
        if name in ("include", "exclude") and not all(isinstance(row, dict) for row in values):
            raise StepError(
                Code.ITEMS_ERROR, f"each entry of the matrix's '{name}' must be a mapping"
            )
    axes = {name: values for name, values in matrix.items() if name not in ("include", "exclude")}
    excluded = matrix.get("exclude", [])
    if unknown := [name for entry in excluded for name in entry if name not in axes]:
        raise StepError(
            Code.ITEMS_ERROR, f"the matrix's 'exclude' names '{unknown[0]}', which is not in it"
        )

    _within_limit(math.prod(map(len, axes.values())))
    product = (dict(zip(axes, values, strict=True)) for values in itertools.product(*axes.values()))
    combinations = [
        combination
        for combination in product
        if axes and not any(_fits(entry, combination) for entry in excluded)
    ]
    added = []
    for entry in matrix.get("include", []):
        # An entry extends each combination that it does not contradict, or else stands alone.
        fixed = {name: value for name, value in entry.items() if name in axes}
        extended = [combination for combination in combinations if _fits(fixed, combination)]
        for combination in extended:
            combination.update({name: value for name, value in entry.items() if name not in axes})
        if not extended:
            added.append(dict(entry))
    return combinations + added


def _fits(part: Json, whole: Json) -> bool:
    """Whether `whole` has everything that `part` has. Scalars are compared as strings."""
    if isinstance(part, dict) and isinstance(whole, dict):
        return all(name in whole and _fits(value, whole[name]) for name, value in part.items())
    return to_text(part) == to_text(whole)


def _read_chunk() -> bytes:
    try:
        select.select([0], [], [])  # another program may have made it non-blocking
        return os.read(0, _CHUNK)
    except OSError as error:
        raise StepError(Code.ITEMS_ERROR, f"cannot read stdin: {reason(error)}") from None
