"""The effective plan as YAML that reads back as the same values."""

import re
from collections.abc import Callable
from typing import Any

import yaml

from ci_parallel.core.values import Json, to_text
from ci_parallel.loader.format import PLAN
from ci_parallel.loader.tree import bare, resolve_scalar

_TAG = "tag:yaml.org,2002:"
_OTHER_LINE_BREAKS = re.compile("[\x85\u2028\u2029]")


class _Dumper(yaml.SafeDumper):
    def ignore_aliases(self, data: Any) -> bool:
        return True

    def increase_indent(self, flow: bool = False, indentless: bool = False) -> None:
        super().increase_indent(flow, False)

    def resolve(self, kind: Any, value: Any, implicit: Any) -> Any:
        """A string is quoted if we, or a YAML 1.1 reader, would take it for something else."""
        if kind is yaml.ScalarNode and implicit[0] and isinstance(resolve_scalar(value), float):
            return f"{_TAG}float"
        return super().resolve(kind, value, implicit)  # type: ignore[no-untyped-call]

    def represent_text(self, text: str) -> yaml.ScalarNode:
        style = '"' if _OTHER_LINE_BREAKS.search(text) else "|" if "\n" in text else None
        return self.represent_scalar(f"{_TAG}str", text, style)

    def represent_number(self, number: float) -> yaml.ScalarNode:
        return self.represent_scalar(f"{_TAG}float", to_text(number))


_Dumper.add_representer(str, _Dumper.represent_text)
_Dumper.add_representer(float, _Dumper.represent_number)


def as_yaml(document: dict[str, Json]) -> str:
    plan = _tidied({**bare(document), "version": 1})
    return yaml.dump(plan, Dumper=_Dumper, sort_keys=False, allow_unicode=True, width=1 << 30)


def _tidied(plan: dict[str, Json]) -> dict[str, Json]:
    """Top-level keys in the order of the reference, and each step's id first."""
    return {
        key: _steps(plan[key]) if key == "steps" else plan[key]
        for key in PLAN.fields
        if key in plan
    }


def _steps(steps: list[dict[str, Json]]) -> list[dict[str, Json]]:
    nested: dict[str, Callable[[Json], Json]] = {
        "steps": _steps,
        "parallel": _steps,
        "plan": _tidied,
    }
    return [
        {
            "id": step["id"],
            **{key: nested[key](value) if key in nested else value for key, value in step.items()},
        }
        for step in steps
    ]
