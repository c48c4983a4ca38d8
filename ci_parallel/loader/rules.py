"""`on_result`."""

import re

from ci_parallel.core.expressions import split_path
from ci_parallel.core.plan import Rule
from ci_parallel.loader.context import Place
from ci_parallel.loader.format import RULE
from ci_parallel.loader.references import Reader
from ci_parallel.loader.tree import Map, bare

_TESTS = ("contains", "matches", "field", "if", "always")


def build_rules(section: Map, place: Place) -> tuple[Rule, ...]:
    if "on_result" not in section:
        return ()
    given = section["on_result"]
    check = place.load.checker.check
    section["on_result"] = [check(*entry, RULE) for entry in zip(given, given.spots, strict=True)]
    return tuple(_build_rule(rule, place) for rule in section["on_result"] if rule.key_spots)


def _build_rule(rule: Map, place: Place) -> Rule:
    problems = place.problems
    tests = [test for test in _TESTS if rule.was_given(test)]
    if len(tests) != 1:
        message = f"a rule has one test, not {' and '.join(tests) or 'none'}"
        problems.add(rule.spot, message, f"give it one of: {', '.join(_TESTS)}")
    elif rule.was_given("field") != rule.was_given("equals"):
        problems.add(
            rule.spot, "`field` and `equals` go together", "give the rule both, or neither"
        )

    pattern = None
    try:
        if "contains" in rule or "matches" in rule:
            pattern = re.compile(rule.get("matches") or re.escape(rule["contains"]))
    except (re.error, RecursionError, OverflowError) as error:
        mend = "mend it, or use `contains` for plain text"
        problems.add(rule.spots["matches"], f"not a valid regular expression: {error}", mend)
    for key in ("contains", "field", "equals"):
        if isinstance(rule.get(key), str) and re.search(r"\{\{.*\}\}", rule[key]):
            problems.add(rule.spots[key], f"`{key}` takes no template", "use an `if` rule")

    reader = Reader(problems, place.sight.adding("result")._replace(sees_itself=True))
    return Rule(
        aborts=rule.get("action") == "abort_pipeline",
        message=reader.optional(rule, "message"),
        pattern=pattern,
        field=split_path(rule["field"]) if "field" in rule else None,
        equals=bare(rule.get("equals")),
        condition=reader.expression(rule, "if"),
    )
