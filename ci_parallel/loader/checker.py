"""Checks one mapping against its shape, key by key, so that one mistake hides no other."""

from typing import Any

from ci_parallel.core.bounds import DEFAULT_CEILING, HIGHEST_CEILING
from ci_parallel.core.shapes import LIMIT, Field, Shape
from ci_parallel.core.values import describe, did_you_mean
from ci_parallel.loader.diagnostics import Problems, Spot
from ci_parallel.loader.format import (
    DEFAULTS,
    FAILURE_MODE,
    GROUP_KEYS,
    HABITS,
    HTTP,
    KINDS,
    LOOP_KEYS,
    PLAN,
    SPELLINGS,
    canonical,
)
from ci_parallel.loader.quick_check import is_surely_valid
from ci_parallel.loader.tree import Map, retyped

WORKFLOW_EXPRESSION = "only a workflow evaluates `${{ }}`"


class Checker:
    def __init__(self, problems: Problems) -> None:
        self.problems = problems
        self.ceiling = DEFAULT_CEILING

    def check(self, value: Any, spot: Spot, shape: Shape) -> Map:
        """The entries that are right, under their first spelling."""
        checked = Map(spot)
        if not isinstance(value, Map):
            example = f"{(shape.required or tuple(shape.fields))[0]}: …"
            message = f"{shape.noun} must be a mapping, not {describe(value)}"
            self.problems.add(spot, message, f"write it as `{example}`")
            return checked
        guessed = set()
        for written in value:
            key, key_spot = canonical(written), value.key_spots[written]
            if written.startswith(("x-", "x_")):
                continue
            if key not in shape.fields:
                mend = _mend_for_unknown(written, shape)
                guessed.add(mend)
                checked.has_unknown_keys = True
                self.problems.add(key_spot, f"unknown key '{written}' in {shape.noun}", mend)
            elif checked.was_given(key):
                message = f"'{written}' repeats '{key}' of line {checked.key_spots[key].line + 1}"
                self.problems.add(key_spot, message, "they are one setting; keep one")
            else:
                checked.key_spots[key] = key_spot
                self._check_entry(value, written, checked, shape.fields[key])
        for key in shape.required:
            if not checked.was_given(key) and not any(
                f"'{key}'?" in m or f"`{key}`" in m for m in guessed
            ):
                mend = f"add '{key}': {shape.fields[key].wants}"
                self.problems.add(spot, f"{shape.noun} needs '{key}'", mend)
        return checked

    def accepts(self, name: str, value: Any, spot: Spot, field: Field) -> bool:
        if field is LIMIT:
            return self._accepts_limit(name, value, spot)
        if is_surely_valid(value, field.schema):
            return True
        from jsonschema import Draft202012Validator

        errors = list(Draft202012Validator(field.schema).iter_errors(value))
        for error in errors:
            where, inner = spot, value
            for step in error.absolute_path:
                where, inner = inner.spots[step], inner[step]
            if "propertyNames" in error.absolute_schema_path:
                where = inner.key_spots[error.instance]
            self._refuse(name, error.instance, where, field, within=error.instance is not value)
        return not errors

    def _check_entry(self, given: Map, written: str, checked: Map, field: Field) -> None:
        value, spot = given[written], given.spots[written]
        if spelling := SPELLINGS.get(written.replace("-", "_")):
            if spelling.field and not self.accepts(written, value, spot, spelling.field):
                return
            value, spot = (
                spelling.convert(value),
                spot._replace(written=None) if spelling.field else spot,
            )
        if field is FAILURE_MODE and isinstance(value, str):
            value = value.replace("-", "_")
        if field.shape and isinstance(value, Map):
            value = self.check(value, spot, field.shape)
        else:
            # Checked as text where it is wanted as text, but a value left empty is no text.
            if field.scalars != "kept" and (value is not None or field.scalars != "text"):
                value = retyped(value, spot, field.scalars)
            if not self.accepts(written, value, spot, field):
                return
            if field.schema.get("type") == "integer":
                value = int(value)
        checked[canonical(written)] = value
        checked.spots[canonical(written)] = spot

    def _accepts_limit(self, name: str, value: Any, spot: Spot) -> bool:
        if type(value) is int and 1 <= value <= self.ceiling:
            return True
        mend = (
            f"use 1 to {self.ceiling}; --max-parallel-ceiling N (a flag, action input or profile "
            f"key) raises the top, up to {HIGHEST_CEILING}"
        )
        message = f"'{name}' must be a whole number from 1 to {self.ceiling}, not {describe(value)}"
        self.problems.add(spot, message, mend)
        return False

    def _refuse(self, name: str, value: Any, spot: Spot, field: Field, *, within: bool) -> None:
        if isinstance(value, str) and "${{" in value:
            self.problems.add(
                spot, WORKFLOW_EXPRESSION, f"give '{name}' a fixed value, or use --set"
            )
            return
        mend = f"it must be {field.wants}"
        if isinstance(value, str) and "{{" in value:
            mend = f"'{name}' takes no template; to vary it, use --set"
        elif isinstance(value, str) and "enum" in field.schema:
            guess = did_you_mean(value, map(str, field.schema["enum"]))
            mend += f"; {guess}" if guess else ""
        elif isinstance(value, Map) and field.scalars == "text":
            mend = "a text that holds ': ' or starts with '{' needs quotes"
        found = f"cannot {'hold' if within else 'be'} {describe(value)}"
        self.problems.add(spot, f"'{name}' {'is empty' if value in (None, '') else found}", mend)


def _mend_for_unknown(written: str, shape: Shape) -> str:
    plain, key = written.replace("-", "_"), canonical(written)
    if plain in HABITS:
        return HABITS[plain]
    if "id" in shape.fields:
        owners = [kind for kind, fields in KINDS.items() if key in fields]
        if key in GROUP_KEYS:
            return "it belongs on a group: a step with for_each, parallel, steps or plan"
        if key in LOOP_KEYS:
            return "it needs `for_each` on the same step, and a join cannot loop"
        if owners:
            return f"it belongs on a `{owners[0]}` step"
        if key in HTTP.fields and "http" in shape.fields:
            return "indent it under `http`, beside `url`"
    if shape is PLAN and key in DEFAULTS.fields:
        return "put it under `defaults`"
    known = [
        *shape.fields,
        *(name for name, other in SPELLINGS.items() if other.key in shape.fields),
    ]
    if "id" in shape.fields:
        known.append("for_each")
    return did_you_mean(plain.lower(), known) or f"the keys are: {', '.join(shape.fields)}"
