"""Checks one mapping against its shape, key by key, so that one mistake hides no other."""

import re
from collections.abc import Callable
from typing import Any

from ci_parallel.core.bounds import DEFAULT_CEILING, HIGHEST_CEILING
from ci_parallel.core.shapes import LIMIT, Field, Shape
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, closest, describe, did_you_mean
from ci_parallel.loader.diagnostics import Diagnostics, Span
from ci_parallel.loader.document import Map, is_template, retyped
from ci_parallel.loader.format import (
    ALIASES,
    DEFAULTS,
    FAILURE_MODE,
    GROUP_KEYS,
    HTTP,
    KEY_HINTS,
    KEYS_BY_KIND,
    LOOP_KEYS,
    PLAN,
    ROUND_KEYS,
    WITHOUT_EFFECT,
    canonical,
)
from ci_parallel.system.process.resources import usable_cpus

_TYPES = {
    "string": str,
    "boolean": bool,
    "array": list,
    "object": dict,
    "integer": int,
    "number": int | float,
}

# The keywords that `is_surely_valid` knows, each with the type that it applies to and its test.
_KEYWORDS: dict[str, tuple[str | None, Callable[[Json, Json], bool]]] = {
    "type": (None, lambda value, names: _has_type(value, names)),
    "enum": (None, lambda value, options: any(_is_same(value, option) for option in options)),
    "const": (None, lambda value, wanted: _is_same(value, wanted)),
    "minimum": ("number", lambda value, least: value >= least),
    "exclusiveMinimum": ("number", lambda value, bound: value > bound),
    "maximum": ("number", lambda value, most: value <= most),
    "minLength": ("string", lambda value, least: len(value) >= least),
    "maxLength": ("string", lambda value, most: len(value) <= most),
    "pattern": ("string", lambda value, pattern: bool(re.search(pattern, value))),
    "minItems": ("array", lambda value, least: len(value) >= least),
    "items": ("array", lambda value, schema: _all_valid(value, schema)),
    "minProperties": ("object", lambda value, least: len(value) >= least),
    "propertyNames": ("object", lambda value, schema: _all_valid(value, schema)),
    "additionalProperties": ("object", lambda value, schema: _all_valid(value.values(), schema)),
}

WORKFLOW_EXPRESSION = "only a workflow evaluates `${{ }}`"
# The keys of KEY_HINTS that are written in place of one of ours, which is then not missed.
_REPLACED_KEYS = {"jobs": "steps", "on": "steps", "needs": "depends_on"}
_UNQUOTE = "remove the quotes, which make it a string"


class Checker:
    """Reports the keys and values that the plan format does not allow."""

    def __init__(self, diagnostics: Diagnostics) -> None:
        self.diagnostics = diagnostics
        self.ceiling = DEFAULT_CEILING

    def check(self, value: object, span: Span, shape: Shape) -> Map:
        """Returns the valid entries, with each alias replaced by its key, and reports the rest."""
        checked = Map(span)
        if not isinstance(value, Map):
            example = f"{(shape.required or tuple(shape.fields))[0]}: …"
            message = f"{shape.noun} must be a mapping, not {describe(value)}"
            self.diagnostics.add(span, message, f"write it as `{example}`")
            return checked
        # The keys that the unknown ones were probably meant to be. They are not reported as
        # missing.
        meant = set()
        for written in value:
            key, key_span = canonical(written), value.key_spans[written]
            if written.startswith(("x-", "x_")):
                continue
            if key not in shape.fields:
                hint = _hint_for_unknown(written, shape)
                meant.add(_meant_key(written, shape))
                checked.has_unknown_keys = True
                self.diagnostics.add(key_span, f"unknown key '{written}' in {shape.noun}", hint)
            elif checked.was_given(key):
                message = f"'{written}' repeats '{key}' of line {checked.key_spans[key].line + 1}"
                self.diagnostics.add(key_span, message, "they are one setting; keep one")
            else:
                checked.key_spans[key] = key_span
                self._check_entry(value, written, checked, shape.fields[key])
        for key in shape.required:
            if not checked.was_given(key) and key not in meant:
                hint = f"add '{key}': {shape.fields[key].expected}"
                self.diagnostics.add(span, f"{shape.noun} needs '{key}'", hint)
        return checked

    def accepts(self, name: str, value: Any, span: Span, field: Field) -> bool:
        """Whether the value is valid for the field. Each reason why it is not is reported."""
        if field is LIMIT:
            return self._accepts_limit(name, value, span)
        if is_surely_valid(value, field.schema):
            return True
        from jsonschema import Draft202012Validator

        errors = list(Draft202012Validator(field.schema).iter_errors(value))
        for error in errors:
            where, inner = span, value
            for step in error.absolute_path:
                where, inner = inner.spans[step], inner[step]
            if "propertyNames" in error.absolute_schema_path:
                where = inner.key_spans[error.instance]
            self._reject(name, error.instance, where, field, within=error.instance is not value)
        return not errors

    def _check_entry(self, mapping: Map, written: str, checked: Map, field: Field) -> None:
        value, span = mapping[written], mapping.spans[written]
        if alias := ALIASES.get(written.replace("-", "_")):
            if alias.field and not self.accepts(written, value, span, alias.field):
                return
            value, span = (
                alias.convert(value),
                replace(span, written=None) if alias.field else span,
            )
        if field is FAILURE_MODE and isinstance(value, str):
            value = value.replace("-", "_")
        if field is LIMIT and value == "auto":
            value, span = min(usable_cpus(), self.ceiling), replace(span, written=None)
        if field.shape and isinstance(value, Map):
            value = self.check(value, span, field.shape)
        else:
            # A scalar counts as a string where one is expected, unless it was left empty.
            if field.scalars != "kept" and (value is not None or field.scalars != "text"):
                value = retyped(value, span, field.scalars)
            if not self.accepts(written, value, span, field):
                return
            if field.schema.get("type") == "integer":
                value = int(value)
        checked[canonical(written)] = value
        checked.spans[canonical(written)] = span

    def _accepts_limit(self, name: str, value: object, span: Span) -> bool:
        if type(value) is int and 1 <= value <= self.ceiling:
            return True
        hint = (
            f"use 1 to {self.ceiling}, or auto; --max-parallel-ceiling N (a flag, action input or "
            f"profile key) raises the top, up to {HIGHEST_CEILING}"
        )
        if isinstance(value, str) and value.isdecimal():
            hint = _UNQUOTE
        message = f"'{name}' must be a whole number from 1 to {self.ceiling}, not {describe(value)}"
        self.diagnostics.add(span, message, hint)
        return False

    def _reject(self, name: str, value: object, span: Span, field: Field, *, within: bool) -> None:
        if isinstance(value, str) and "${{" in value:
            self.diagnostics.add(
                span, WORKFLOW_EXPRESSION, f"give '{name}' a fixed value, or use --set"
            )
            return
        hint = f"it must be {field.expected}"
        if is_template(value):
            hint = f"'{name}' takes no template; to vary it, use --set"
        elif isinstance(value, str) and "enum" in field.schema:
            guess = did_you_mean(value, map(str, field.schema["enum"]))
            hint += f"; {guess}" if guess else ""
        elif isinstance(value, str) and value.isdecimal() and field.schema.get("type") == "integer":
            hint = _UNQUOTE
        elif isinstance(value, Map) and field.scalars == "text":
            hint = "a string that holds ': ' or starts with '{' needs quotes"
        problem = f"cannot {'hold' if within else 'be'} {describe(value)}"
        self.diagnostics.add(
            span, f"'{name}' {'is empty' if value in (None, '') else problem}", hint
        )


def _hint_for_unknown(written: str, shape: Shape) -> str:
    plain, key = written.replace("-", "_"), canonical(written)
    if plain in KEY_HINTS:
        return KEY_HINTS[plain]
    if "id" in shape.fields:
        if " " in written:
            return "a command that holds ': ' needs quotes"
        if key == "lock":
            return "it belongs on a job: a run, http or prompt step"
        owners = [kind for kind, fields in KEYS_BY_KIND.items() if key in fields]
        if any(key in keys for keys in WITHOUT_EFFECT.values()):
            return f"remove it: {shape.noun} takes only {', '.join(shape.fields)}"
        if key == "first":
            return "it belongs on a step with `for_each` or `parallel`"
        if key in ROUND_KEYS or key == "artifacts":
            return "it belongs on a job, or on a step with steps, parallel or plan"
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
    return (
        did_you_mean(plain.lower(), _known_keys(shape))
        or f"the keys are: {', '.join(shape.fields)}"
    )


def _meant_key(written: str, shape: Shape) -> str | None:
    plain = written.replace("-", "_")
    if plain in KEY_HINTS:
        return _REPLACED_KEYS.get(plain)
    return closest(plain.lower(), _known_keys(shape))


def _known_keys(shape: Shape) -> list[str]:
    aliases = (name for name, other in ALIASES.items() if other.key in shape.fields)
    return [*shape.fields, *aliases, *(["for_each"] if "id" in shape.fields else [])]


def is_surely_valid(value: Json, schema: Json) -> bool:
    """Accepts the valid values of a plan's keys without jsonschema, which is slow to import.

    It knows only the keywords that the plan format uses. jsonschema decides about whatever this
    does not accept, and explains what is wrong with it.
    """
    for keyword, argument in schema.items():
        if keyword not in _KEYWORDS:
            return False
        applies_to, test = _KEYWORDS[keyword]
        if (applies_to is None or _has_type(value, applies_to)) and not test(value, argument):
            return False
    return True


def _all_valid(values: Json, schema: Json) -> bool:
    return all(is_surely_valid(value, schema) for value in values)


def _has_type(value: Json, names: str | list[str]) -> bool:
    return any(
        isinstance(value, _TYPES[name]) and isinstance(value, bool) == (name == "boolean")
        for name in ([names] if isinstance(names, str) else names)
    )


def _is_same(left: Json, right: Json) -> bool:
    return type(left) is type(right) and bool(left == right)
