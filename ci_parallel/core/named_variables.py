"""Templates that name the variables which they read, in place of their values."""

from collections.abc import Collection, Mapping
from typing import Any, TypeVar

from msgspec import Struct

from ci_parallel.core.named_requests import INPUTS_FROM_VARIABLES
from ci_parallel.core.structs import replace
from ci_parallel.core.templates.expressions import Expression
from ci_parallel.core.templates.lookup import Names
from ci_parallel.core.templates.shell.script import Placeholder, Script
from ci_parallel.core.templates.template import Template

T = TypeVar("T")


def naming_variables(data: T, names: Names) -> T:
    """The data with each expression that reads a variable as plain text. Itself if it has none."""
    named: T = _named(data, names.get(INPUTS_FROM_VARIABLES, ()))
    return named


def inputs_from_variables(inputs: Mapping[str, Any], names: Names) -> frozenset[str]:
    """`inputs` are a sub-plan's `with`, and `names` those of the plan around it."""
    return frozenset(
        name for name, data in inputs.items() if naming_variables(data, names) is not data
    )


def _named(data: Any, inputs: Collection[str]) -> Any:
    if isinstance(data, Template | Script):
        parts = tuple(_named_part(part, inputs) for part in data.parts)
        return data if _are_same(parts, data.parts) else _with(data, {"parts": parts})
    if isinstance(data, Struct) and not isinstance(data, Expression):
        fields = {name: getattr(data, name) for name in data.__struct_fields__}
        named = _named(fields, inputs)
        return data if named is fields else _with(data, named)
    if isinstance(data, dict):
        values = [_named(value, inputs) for value in data.values()]
        return data if _are_same(values, data.values()) else dict(zip(data, values, strict=True))
    if isinstance(data, list | tuple):
        values = [_named(value, inputs) for value in data]
        return data if _are_same(values, data) else type(data)(values)
    return data


def _with(struct: Any, fields: dict[str, Any]) -> Any:
    return replace(struct, **fields)


def _named_part(part: str | Expression | Placeholder, inputs: Collection[str]) -> Any:
    if isinstance(part, str):
        return part
    expression = part.expression if isinstance(part, Placeholder) else part
    for root, *rest in expression.paths:
        if root == "env" or (root == "inputs" and inputs and (not rest or rest[0] in inputs)):
            return f"{{{{ {expression.source} }}}}"
    return part


def _are_same(new: Collection[Any], old: Collection[Any]) -> bool:
    return all(left is right for left, right in zip(new, old, strict=True))
