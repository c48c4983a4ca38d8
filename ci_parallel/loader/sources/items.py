"""The items of a `for_each`, from each kind of source."""

import itertools
import math
import re
from collections.abc import Sequence
from pathlib import Path

from ci_parallel.core.bounds import MAX_ITEMS
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.plan import AXIS_SOURCE, NEEDS_ITEMS, SourceKind, no_items_error
from ci_parallel.core.values import Json, describe, to_text
from ci_parallel.loader.sources.globs import Part, find_paths
from ci_parallel.loader.sources.item_files import read_items
from ci_parallel.system.files import reason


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
