"""The annotations that say how a stored field is treated.

A field with no annotation is part of a job's answer. It is redacted and clipped, and an answer that
this has changed is not reused.
"""

from enum import Enum, auto
from functools import cache
from types import GenericAlias
from typing import Annotated, TypeAlias, TypeVar, get_args, is_typeddict

from msgspec import Meta

T = TypeVar("T")


class Treatment(Enum):
    # The field holds only our own words, ids and numbers, which a short mask must not mangle.
    SAFE = auto()
    # The field is redacted and clipped, but is not part of the answer.
    CONTEXT = auto()
    ANSWER = auto()


Safe: TypeAlias = Annotated[T, Treatment.SAFE]
Context: TypeAlias = Annotated[T, Treatment.CONTEXT]
Count: TypeAlias = Safe[Annotated[int, Meta(ge=0)]]
Moment: TypeAlias = Safe[Annotated[str, Meta(pattern=r"^\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d\.\d{3}Z$")]]


@cache
def treatments_of(record_type: type) -> dict[str, Treatment | type]:
    """Maps each field to its treatment, or to the type of the records that it holds."""
    return {name: _treatment(hint) for name, hint in record_type.__annotations__.items()}


def _treatment(hint: object) -> Treatment | type:
    if isinstance(hint, GenericAlias):  # a mark within a list or a mapping does not cover all of it
        element = get_args(hint)[0]
        return element if is_typeddict(element) else Treatment.ANSWER
    if isinstance(hint, Treatment) or (isinstance(hint, type) and is_typeddict(hint)):
        return hint
    marks = (mark for mark in map(_treatment, get_args(hint)) if mark is not Treatment.ANSWER)
    return next(marks, Treatment.ANSWER)
