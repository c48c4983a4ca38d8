"""Stored values that lack a part. A template may read what is left whole, and nothing else."""

from typing import Any

from ci_parallel.core.errors import MaskedError
from ci_parallel.core.merging import as_stored, is_altered, output_of
from ci_parallel.core.results import Result
from ci_parallel.core.templates.lookup import View, member
from ci_parallel.core.values import Json


def usable_output(result: Result) -> Any:
    try:
        return output_of(result)
    except MaskedError:
        return guarded(output_of(result, as_stored), result.key, "output")


def usable_item(result: Result) -> Any:
    item = result.item
    return (
        guarded(item.value, result.key, "item") if item and item.is_altered else item and item.value
    )


def usable(value: Json, result: Result, field: str) -> Any:
    """`value` is from that field of the job's record."""
    is_listed = result.last_attempt and field in result.last_attempt.altered
    return guarded(value, result.key, field.removeprefix("kept_")) if is_listed else value


def guarded(value: Json, key: str, field: str) -> Any:
    """`value` is, or is within, that field of that step's result. Raises StepError."""
    if not is_altered(value):
        return value
    if isinstance(value, dict | list):
        return _Altered(value, key, field)
    raise MaskedError(key, field)


class _Altered(View):
    def __init__(self, value: Json, key: str, field: str) -> None:
        self._value = value
        self._where = key, field

    def _field(self, name: str | int) -> Any:
        return guarded(member(self._value, name), *self._where)

    def _plain(self, *ignored: object) -> Json:
        raise MaskedError(*self._where)

    __bool__ = __contains__ = __eq__ = __iter__ = __len__ = __str__ = _plain
    __hash__ = object.__hash__
