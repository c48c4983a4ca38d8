"""What a dotted name means: always data, never a Python attribute."""

from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping
from enum import StrEnum
from functools import cached_property
from typing import Any, TypeAlias

from ci_parallel.core.values import Json, describe, did_you_mean

Names: TypeAlias = Mapping[str, Any]


class Missing(Exception):  # noqa: N818 - a state that `default` covers, not always an error
    """A name has no value."""


class MissingKey(Missing):
    """Finding a similar key is slow and `default` discards the message, so it is made on demand."""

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
        """Raises Missing. The underscore hides it from the expression sandbox."""

    @abstractmethod
    def _plain(self) -> Json: ...


def member(value: Any, name: Any) -> Any:
    """`value.name` or `value[name]`. Raises Missing."""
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
