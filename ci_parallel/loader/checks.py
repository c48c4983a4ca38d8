"""Loads the keys that judge a step's result, and checks the data that a plan holds literally."""

import re
from collections.abc import Iterable, Iterator

from msgspec import Struct

from ci_parallel.core.errors import StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json
from ci_parallel.loader.checker import WORKFLOW_EXPRESSION
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.diagnostics import Span
from ci_parallel.loader.document import Key, Map, Seq, bare, is_template
from ci_parallel.loader.format import ASSERTION, RULE
from ci_parallel.plan.paths import WITHIN_HINT, why_not_within
from ci_parallel.plan.steps import Assertion, Data, Join, Loop, Pattern, Rounds, Rule, Step
from ci_parallel.templates.lookup import DottedName, split_path
from ci_parallel.templates.strictness import FIELD_VALUES, why_never
from ci_parallel.templates.template import TemplateSyntaxError, parse_template

_NOT_WITH_PARTS = {"batch": "raise `max_chars` instead", "first": "remove `first`"}
_NOT_WITH_AUTO_BATCHES = {
    "first": "set `batch` to a number",
    "key": "label the batches with `name`; timings know each item by its value",
    "tolerate": "write `tolerate: all`, or set `batch` to a number",
}

_TESTS = ("contains", "matches", "field", "if", "always")

# Other YAML readers take these for null, true and false.
_USUAL_MEANINGS = {
    **dict.fromkeys(("", "~", "Null", "NULL"), "null"),
    **dict.fromkeys(("True", "TRUE"), "true"),
    **dict.fromkeys(("False", "FALSE"), "false"),
}


def build_assertions(
    section: Map, context: BuildContext, *, is_gate: bool
) -> tuple[Assertion, ...]:
    """Loads `assert`. A gate has no result of its own, so its assertions cannot read one."""
    if "assert" not in section:
        return ()
    templates = context.templates() if is_gate else context.templates("result", sees_itself=True)
    written = section["assert"]
    places: list[tuple[Map | Seq, Key]]
    places = (
        [(written, index) for index in range(len(written))]
        if isinstance(written, Seq)
        else [(section, "assert")]
    )
    assertions = []
    for parent, key in places:
        message = None
        if isinstance(parent[key], Map):
            entry = parent[key] = context.state.checker.check(
                parent[key], parent.spans[key], ASSERTION
            )
            expression, message = (
                templates.expression(entry, "that"),
                templates.optional(entry, "message"),
            )
        else:
            expression = templates.expression(parent, key)
        if expression:
            assertions.append(Assertion(expression, message))
    return tuple(assertions)


def within_rounds(section: Map, context: BuildContext) -> BuildContext:
    """Returns the context for the keys that are evaluated in each round, or in the worktree."""
    if section.was_given("rounds"):
        context = replace(context, visible=context.visible.adding("round"))
        context = context.inheriting(in_rounds=True)
    return (
        context.inheriting(in_worktree=True)
        if section.get("worktree", False) is not False
        else context
    )


def build_rounds(section: Map, outer: BuildContext, inner: BuildContext) -> Rounds | None:
    """Loads `rounds`. Its `max` is evaluated before the first round, and `until` within each."""
    parent, key = section.place_of("rounds", "max")
    if key not in parent:
        return None
    most = (
        outer.templates().template(parent, key)
        if isinstance(parent[key], str)
        else int(parent[key])
    )
    until = inner.templates("result", sees_itself=True).expression(parent, "until")
    return Rounds(most, until)


def check_combinations(section: Map, step: Step, context: BuildContext) -> None:
    """Rejects the keys that cannot work together."""

    def reject(key: str, message: str, hint: str) -> None:
        context.diagnostics.add(section.key_spans[key], message, hint)

    inherited = context.inherited
    for key, hint in _NOT_WITH_AUTO_BATCHES.items() if section.get("batch") == "auto" else ():
        if key in section and not (key == "tolerate" and section[key] in (0, "all", "100%")):
            why = "each machine makes other batches"
            reject(key, f"`batch: auto` cannot work with this `{key}`: {why}", hint)
    is_joined = isinstance(step.body, Loop) and step.body.source.joins_responses
    for key, hint in _NOT_WITH_PARTS.items() if is_joined else ():
        if key in section:
            reject(key, f"`parts` cannot work with `{key}`: it joins one response for each", hint)
    if isinstance(step.body, Loop) and step.body.sharded:
        if step.first or inherited.in_race:
            reject(
                "shard",
                "a shard cannot know who has finished first in the others",
                "remove `shard` or `first`",
            )
        elif inherited.in_worktree or inherited.in_rounds:
            message = "a sharded loop cannot be inside a step that has `worktree` or `rounds`"
            reject("shard", message, "move that key onto the loop itself, so that each item has it")
    if not step.first:
        return
    if "tolerate" in section:
        message = "`first` tolerates failures for as long as enough others can complete"
        reject("tolerate", message, "remove `tolerate`")
    if not isinstance(step.body, Loop) and step.members:
        members = step.members.steps
        if step.first > len(section["parallel"]):
            reject("first", "`first` is more than the number of steps", "lower `first`")
        if any(isinstance(member.body, Join) for member in members):
            hint = "put the join and its steps into a `steps` group, which then competes as one"
            reject("first", "a join cannot compete with the steps that it waits for", hint)


# The rules of `on_result`.


class _Substring(Struct, frozen=True):
    """The pattern of a `contains` rule."""

    wanted: str

    def search(self, text: str) -> bool:
        return self.wanted in text


def build_rules(section: Map, context: BuildContext) -> tuple[Rule, ...]:
    if "on_result" not in section:
        return ()
    rules = section["on_result"]
    check = context.state.checker.check
    section["on_result"] = [check(*entry, RULE) for entry in zip(rules, rules.spans, strict=True)]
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
    """Returns the path that a `field` rule reads.

    A name such as `status` may be both a result's field and a property of the schema. If the
    result's field can never have the wanted value, the rule is about the output's property. Naming
    that explicitly keeps the rule from being an error when a failed job has no output.
    """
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


# Checks of data that is taken as written, where its author may have expected otherwise.


def check_items(items: Seq, span: Span, context: BuildContext) -> None:
    """Checks a list of items, or of a matrix's values, that is written out in the plan."""
    hint = (
        'make the whole list one expression, as in "{{ [inputs.a, inputs.b] }}"; '
        "if the braces are data, put the items in a file"
    )
    _check_for_templates(items, span, context, "an item", hint)
    if notice := spelling_notice(items, span):
        context.state.notices.append(Notice(notice))


def check_default(value: object, span: Span, context: BuildContext) -> None:
    hint = "write a fixed default, and the template where the input is used"
    _check_for_templates(value, span, context, "an input's default", hint)


def _check_for_templates(
    value: object, span: Span, context: BuildContext, noun: str, hint: str
) -> None:
    for text, where in _strings(value, span):
        if "${{" in text:
            how = (
                "hand the workflow's value in through the action's `inputs` or `env`; "
                "if the braces are data, give them in an item file or with --input"
            )
            context.diagnostics.add(where.narrowed_to("${{"), WORKFLOW_EXPRESSION, how)
        elif "{{" in text and _reads_any(text, context.visible.names):
            message = f"{noun} is data, so this template would not be expanded"
            context.diagnostics.add(where.narrowed_to("{{"), message, hint)


def _reads_any(text: str, names: Iterable[str]) -> bool:
    """Whether the text is a template that reads one of the names.

    Other braces, as in `{{.Id}}` or `Hello {{ name }}`, are data for some other program.
    """
    try:
        return any(expression.reads(*names) for expression in parse_template(text).expressions)
    except TemplateSyntaxError:
        return False


def spelling_notice(value: object, span: Span) -> str | None:
    """Describes the first unquoted value, such as `~`, that is a string here but not elsewhere."""
    for text, where in _strings(value, span):
        if where.written in _USUAL_MEANINGS:
            meaning = _USUAL_MEANINGS[text]
            return (
                f"{where}: {f'`{text}`' if text else 'a value left empty'} is the string "
                f'"{text}", not {meaning}; write {meaning}, or "{text}" in quotes'
            )
    return None


def _strings(value: object, span: Span) -> Iterator[tuple[str, Span]]:
    if isinstance(value, Map):
        for key, inner in value.items():
            yield from _strings(inner, value.spans[key])
    elif isinstance(value, Seq):
        for inner, where in zip(value, value.spans, strict=True):
            yield from _strings(inner, where)
    elif isinstance(value, str):
        yield value, span


def build_paths_within(parent: Map, key: str, context: BuildContext) -> Data:
    """Loads a list of paths that must stay within the workspace.

    A path with a template in it is checked later, once the template has a value.
    """
    if key not in parent:
        return ()

    for path, span in parent.entries(key):
        try:
            problem = None if is_template(path) else why_not_within(path)
        except StepError as error:
            context.diagnostics.add(span, str(error), "write fewer braces")
            continue
        if problem:
            context.diagnostics.add(span, f"`{key}` cannot take '{path}': {problem}", WITHIN_HINT)
    return context.templates().listed(parent, key)
