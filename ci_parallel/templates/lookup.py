"""Dotted names, and looking them up. A name always means data, never a Python attribute."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from enum import StrEnum
from functools import cached_property
from typing import Any, TypeAlias

from ci_parallel.core.values import Json, describe, did_you_mean

# The values that an expression can read, by name: data, views and functions.
Names: TypeAlias = Mapping[str, Any]
DottedName: TypeAlias = tuple[str | int, ...]
# A dotted name, and a fixed string that an expression compares it with.
Comparison: TypeAlias = tuple[DottedName, str]


class Missing(Exception):  # noqa: N818 - a state that `default` covers, not always an error
    """A name has no value."""


class MissingKey(Missing):
    """A mapping or a result has no such key.

    The message is made on demand, since finding a similar key is slow and `default` discards it.
    """

    def __init__(
        self, name: str, known: Iterable[object], owner: object, message: str = ""
    ) -> None:
        super().__init__(name)
        self.name = name
        # The value in which the name was looked for.
        self.owner = owner
        self._known = known
        if message:
            self._message = message

    def __str__(self) -> str:
        return self._message

    @cached_property
    def _message(self) -> str:
        keys = [key for key in self._known if isinstance(key, str)]
        before, hyphen, _ = self.name.partition("-")
        if hyphen and before in keys:
            return f"'{self.name}' is not defined; to subtract, put spaces around the '-'"
        # Comparing long strings takes quadratic time, and nobody mistypes one.
        guess = len(self.name) <= 200 and did_you_mean(self.name, keys[:500])
        return f"'{self.name}' is not defined" + (f"; {guess}" if guess else "")


class View(ABC):
    """Data that is worked out only when a template asks for it."""

    @abstractmethod
    def _field(self, name: str | int) -> Any:
        """Return one field, or raise Missing. The underscore hides a method from the sandbox."""

    @abstractmethod
    def _plain(self) -> Json:
        """Return the whole value as JSON data."""


def split_path(dotted: str) -> DottedName:
    return tuple(map(parse_segment, dotted.split(".")))


def parse_segment(text: str) -> str | int:
    """One part of a dotted name, as a number if it can be an index."""
    is_index = text.isdecimal() and len(text) < 10 and str(int(text)) == text
    return int(text) if is_index else text


def member(value: Any, name: Any) -> Any:
    """Look up what a template writes as `value.name` or `value[name]`. Raises Missing."""
    if isinstance(value, View):
        return value._field(name)
    if isinstance(value, dict):
        for key in (name, str(name)):
            if isinstance(key, str | int) and key in value:
                return value[key]
        raise missing_key(name, value)
    if isinstance(value, list | tuple | str | range) and isinstance(name, int):
        if -len(value) <= name < len(value):
            return value[name]
        raise Missing(f"there is no element {name}: the length is {len(value)}")
    if isinstance(value, tuple) and name in getattr(value, "_fields", ()):
        return getattr(value, name)  # the pairs that the `groupby` filter makes
    kind = "a string" if isinstance(value, str) else "null" if value is None else describe(value)
    raise MissingKey(str(name), (), value, f"{kind} has no '{name}'")


def missing_key(name: object, known: Iterable[object]) -> Missing:
    return MissingKey(str(name), known, owner=known)


def plain(value: Any) -> Json:
    """The value with every view in it worked out."""
    if isinstance(value, View):
        return value._plain()
    if isinstance(value, list) and value and isinstance(value[0], View):
        return [view._plain() for view in value]
    return str(value) if isinstance(value, StrEnum) else value
