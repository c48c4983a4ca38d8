"""`on_result`."""

import re

from msgspec import Struct

from ci_parallel.core.plan import Pattern, Rule
from ci_parallel.core.templates.expressions import DottedName, split_path
from ci_parallel.core.templates.statuses import FIELD_VALUES, why_never
from ci_parallel.core.values import Json
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.format import RULE
from ci_parallel.loader.tree import Map, bare

_TESTS = ("contains", "matches", "field", "if", "always")


class _Substring(Struct, frozen=True):
    wanted: str

    def search(self, text: str) -> bool:
        return self.wanted in text


def build_rules(section: Map, context: BuildContext) -> tuple[Rule, ...]:
    if "on_result" not in section:
        return ()
    given = section["on_result"]
    check = context.state.checker.check
    section["on_result"] = [check(*entry, RULE) for entry in zip(given, given.spans, strict=True)]
    return tuple(
        _build_rule(rule, section.get("output_schema"), context)
        for rule in section["on_result"]
        if rule.key_spans
    )


def _build_rule(rule: Map, schema: Json, context: BuildContext) -> Rule:
    diagnostics = context.diagnostics
    tests = [test for test in _TESTS if rule.was_given(test)]
    if len(tests) != 1:
        message = f"a rule has one test, not {' and '.join(tests) or 'none'}"
        diagnostics.add(rule.span, message, f"give it one of: {', '.join(_TESTS)}")
    elif rule.was_given("field") != rule.was_given("equals"):
        diagnostics.add(
            rule.span, "`field` and `equals` go together", "give the rule both, or neither"
        )

    for key in ("contains", "field", "equals"):
        if isinstance(rule.get(key), str) and re.search(r"\{\{.*\}\}", rule[key]):
            diagnostics.add(rule.spans[key], f"`{key}` takes no template", "use an `if` rule")

    templates = context.templates("result", sees_itself=True)
    return Rule(
        aborts=rule.get("action") == "abort_pipeline",
        message=templates.optional(rule, "message"),
        pattern=_pattern(rule, context),
        field=_field(rule, schema) if "field" in rule else None,
        equals=bare(rule.get("equals")),
        condition=templates.expression(rule, "if"),
    )


def _field(rule: Map, schema: Json) -> DottedName:
    """A rule about the schema's own `status` is no mistake when a failed job has no output."""
    path, wanted = split_path(rule["field"]), rule.get("equals")
    properties = schema.get("properties") if isinstance(schema, dict) else None
    is_declared = isinstance(properties, dict) and path[0] in properties
    if is_declared and path in FIELD_VALUES and why_never(FIELD_VALUES[path], str(wanted)):
        return ("output", *path)
    return path


def _pattern(rule: Map, context: BuildContext) -> Pattern | None:
    if "matches" not in rule:
        return _Substring(rule["contains"]) if "contains" in rule else None
    from ci_parallel.core.patterns import RegularExpression

    try:
        return RegularExpression(rule["matches"])
    except ValueError as error:
        hint = "fix it, or use `contains` for plain text"
        context.diagnostics.add(
            rule.spans["matches"], f"not a valid regular expression: {error}", hint
        )
        return None
