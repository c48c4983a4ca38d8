"""Mappings and lists that remember where each of their entries was written."""

import re
from typing import Any, TypeAlias

from ci_parallel.core.values import Json, as_typed
from ci_parallel.loader.diagnostics import Span

_WORDS = {
    **dict.fromkeys(("true", "True", "TRUE"), True),
    **dict.fromkeys(("false", "False", "FALSE"), False),
    **dict.fromkeys(("", "~", "null", "Null", "NULL"), None),
}
_INTEGER = re.compile(r"[-+]?(?:0|[1-9][0-9]{0,99})")
_FLOAT = re.compile(
    r"[-+]?(?:(?:0|[1-9][0-9]{0,99})(?:\.[0-9]*)?|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?"
)


class Map(dict[str, Any]):
    def __init__(self, span: Span) -> None:
        self.span = span
        self.spans: dict[str, Span] = {}
        # Also holds the keys whose values were rejected.
        self.key_spans: dict[str, Span] = {}
        # A key that seems to be missing may only have been misspelt, which has been reported.
        self.has_unknown_keys = False

    def put(self, key: str, value: Any, span: Span, key_span: Span | None = None) -> None:
        self[key] = value
        self.spans[key] = span
        self.key_spans[key] = key_span or span

    def take(self, other: "Map", key: str) -> None:
        self.put(key, other[key], other.spans[key], other.key_spans[key])

    def was_given(self, key: str) -> bool:
        return key in self.key_spans

    def place_of(self, key: str, main_key: str) -> tuple["Map", str]:
        """Where the main value is, for a key that takes either that value or a mapping."""
        given = self.get(key)
        return (given, main_key) if isinstance(given, Map) else (self, key)

    def entries(self, key: str) -> list[tuple[Any, Span]]:
        """For a key that takes one value, or a list of them."""
        given = self.get(key)
        if isinstance(given, Seq):
            return list(zip(given, given.spans, strict=True))
        return [] if given is None else [(given, self.spans[key])]


class Seq(list[Any]):
    def __init__(self, span: Span) -> None:
        self.span = span
        self.spans: list[Span] = []

    def put(self, value: Any, span: Span) -> None:
        self.append(value)
        self.spans.append(span)


Container: TypeAlias = Map | Seq


def is_template(value: Json) -> bool:
    return isinstance(value, str) and "{{" in value


def resolve_scalar(text: str) -> Json:
    """An unquoted scalar, as YAML 1.2 reads it: `NO`, `on`, `0755` and `12:30` are strings."""
    if text in _WORDS:
        return _WORDS[text]
    if text[0] not in "+-.0123456789":
        return text
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def retyped(value: Any, span: Span, scalars: str) -> Any:
    """A copy in which scalars are as `Field.scalars` asks."""
    if isinstance(value, Map):
        mapping = Map(value.span)
        for key, inner in value.items():
            where = value.spans[key]
            mapping.put(key, retyped(inner, where, scalars), where, value.key_spans[key])
        return mapping
    if isinstance(value, Seq):
        sequence = Seq(value.span)
        for inner, where in zip(value, value.spans, strict=True):
            sequence.put(retyped(inner, where, scalars), where)
        return sequence
    if span.written is None or scalars == "json":
        return value
    return span.written if scalars == "text" else as_typed(span.written)


def bare(value: Any) -> Json:
    """Plain JSON, without the positions."""
    if isinstance(value, dict):
        return {key: bare(inner) for key, inner in value.items()}
    return [bare(inner) for inner in value] if isinstance(value, list) else value
