"""The annotations that say how a stored field is treated.

A field with no annotation is part of a job's answer. It is redacted and clipped, and an answer that
this has changed is not reused.
"""

from enum import Enum, auto
from functools import cache
from types import GenericAlias
from typing import Annotated, Any, TypeAlias, TypeVar, get_args, is_typeddict

from msgspec import Struct

from ci_parallel.core.values import Json

T = TypeVar("T")


class Treatment(Enum):
    # Holds only our own words, ids and numbers, which a short mask must not mangle.
    SAFE = auto()
    # Redacted and clipped, but no part of the answer.
    CONTEXT = auto()
    ANSWER = auto()


class Keyword(Struct, frozen=True):
    """Goes into the field's JSON Schema."""

    name: str
    value: Json


Safe: TypeAlias = Annotated[T, Treatment.SAFE]
Context: TypeAlias = Annotated[T, Treatment.CONTEXT]
Count: TypeAlias = Safe[Annotated[int, Keyword("minimum", 0)]]
Moment: TypeAlias = Safe[
    Annotated[str, Keyword("pattern", r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z$")]
]


@cache
def treatments_of(record_type: type) -> dict[str, Treatment | type]:
    """By field: its treatment, or the type of the record or list of records that it holds."""
    return {name: _treatment(hint) for name, hint in record_type.__annotations__.items()}


def _treatment(hint: Any) -> Treatment | type:
    if isinstance(hint, Treatment) or is_typeddict(hint):
        found: Treatment | type = hint
        return found
    if isinstance(hint, GenericAlias):  # a mark within a list or a mapping does not cover all of it
        element = get_args(hint)[0]
        return element if is_typeddict(element) else Treatment.ANSWER
    marked = (one for one in map(_treatment, get_args(hint)) if one is not Treatment.ANSWER)
    return next(marked, Treatment.ANSWER)
