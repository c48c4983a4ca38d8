"""Mappings and lists that remember where each of their entries was written."""

import re
from typing import Any, TypeAlias

from ci_parallel.core.values import Json, as_typed
from ci_parallel.loader.diagnostics import Spot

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
    def __init__(self, spot: Spot) -> None:
        self.spot = spot
        self.spots: dict[str, Spot] = {}
        # Also holds the keys whose values were refused.
        self.key_spots: dict[str, Spot] = {}
        # A key that seems to be missing may only have been misspelt, which has been reported.
        self.has_unknown_keys = False

    def put(self, key: str, value: Any, spot: Spot, key_spot: Spot | None = None) -> None:
        self[key] = value
        self.spots[key] = spot
        self.key_spots[key] = key_spot or spot

    def take(self, other: "Map", key: str) -> None:
        self.put(key, other[key], other.spots[key], other.key_spots[key])

    def was_given(self, key: str) -> bool:
        return key in self.key_spots


class Seq(list[Any]):
    def __init__(self, spot: Spot) -> None:
        self.spot = spot
        self.spots: list[Spot] = []

    def put(self, value: Any, spot: Spot) -> None:
        self.append(value)
        self.spots.append(spot)


Container: TypeAlias = Map | Seq


def resolve_scalar(text: str) -> Json:
    """An unquoted scalar, as YAML 1.2 reads it: `NO`, `on`, `0755` and `12:30` are texts."""
    if text in _WORDS:
        return _WORDS[text]
    if _INTEGER.fullmatch(text):
        return int(text)
    return float(text) if _FLOAT.fullmatch(text) else text


def retyped(value: Any, spot: Spot, scalars: str) -> Any:
    """A copy in which scalars are as `Field.scalars` asks."""
    if isinstance(value, Map):
        mapping = Map(value.spot)
        for key, inner in value.items():
            where = value.spots[key]
            mapping.put(key, retyped(inner, where, scalars), where, value.key_spots[key])
        return mapping
    if isinstance(value, Seq):
        sequence = Seq(value.spot)
        for inner, where in zip(value, value.spots, strict=True):
            sequence.put(retyped(inner, where, scalars), where)
        return sequence
    if spot.written is None or scalars == "json":
        return value
    return spot.written if scalars == "text" else as_typed(spot.written)


def bare(value: Any) -> Json:
    """Plain JSON, without the positions."""
    if isinstance(value, dict):
        return {key: bare(inner) for key, inner in value.items()}
    return [bare(inner) for inner in value] if isinstance(value, list) else value
