"""Parses templates and conditions, and checks them against the names that they can read."""

import json
import re
from collections.abc import Callable, Collection, Sequence

from msgspec import Struct

from ci_parallel.core.errors import TemplateError
from ci_parallel.core.results import Kind
from ci_parallel.core.schemas.output import OutputSchema
from ci_parallel.core.structs import replace
from ci_parallel.core.values import did_you_mean, one_of
from ci_parallel.loader.checker import WORKFLOW_EXPRESSION
from ci_parallel.loader.diagnostics import Diagnostics, Span
from ci_parallel.loader.document import Key, Map, Seq, is_template
from ci_parallel.plan.steps import STATUS_FUNCTIONS, Data, Join, Loop, Order, Step, SubPlan
from ci_parallel.templates.expressions import (
    STRING_LITERAL,
    Expression,
    hint_for_result_field,
    parse_expression,
)
from ci_parallel.templates.lookup import DottedName
from ci_parallel.templates.strictness import FIELD_VALUES, why_never
from ci_parallel.templates.template import Template, TemplateSyntaxError, parse_template
from ci_parallel.templates.views import fields_of

_LONGEST_REWRITE = 120
_OPERATORS = {"&&": " and ", "||": " or ", "!": "not "}
_WORKFLOW_TOKEN = re.compile(
    rf"{STRING_LITERAL}|\s*(?P<binary>&&|\|\|)\s*|(?P<unary>!)(?!=)\s*"
    r"|(?<![\w.])(?P<context>secrets|vars|runner)\.(?P<name>\w+)"
)
_WORKFLOW_EXPRESSION = re.compile(r"\$\{\{\s*(.*?)\s*\}\}")
_HAND_IN = "hand it in through the workflow step's `env:`"
_NAME_HINTS = {
    "matrix": "the item of a for_each is `item`, unless `as` names it otherwise",
    "strategy": "within a for_each, write loop.index or loop.total",
    "job": "in an `if`, write success() or failure()",
    "needs": "read another step's result as step.ID",
    "contains": "write `'text' in value`",
    "startsWith": "write value.startswith('text')",
    "endsWith": "write value.endswith('text')",
    "fromJSON": "write `value | fromjson`",
    "toJSON": "write `value | tojson`",
    "len": "write `value | length`",
    "round": "`round` exists only within a step that has `rounds`",
    "loop": "`loop` exists only within a for_each",
    **dict.fromkeys(STATUS_FUNCTIONS, "it can be called only in a step's `if`"),
}

PLAN_NAMES = frozenset({"inputs", "env", "github", "run"})

_ROUND_FIELDS = ("index", "previous", "feedback")
_LISTS_OF_RESULTS = ("results", "completed", "failed", "started")
_IS_GUARDED = re.compile(r"\|\s*(default|d)\b|\bis\s+(not\s+)?(un)?defined\b")
_WORKFLOW_OPERATOR = re.compile(r"&&|\|\||!(?!=)")
_UNCALLED = re.compile(r"(?<![\w.-])(success|failure|always|cancelled)\b(?!\s*\()")


class Siblings(Struct, frozen=True):
    """One list of steps, while it is being built."""

    ids: dict[str, int]
    order: Order
    built: dict[int, Step]


class VisibleNames(Struct, frozen=True):
    """The names that a template at one place in the plan can read."""

    inputs: Collection[str]
    names: frozenset[str] = PLAN_NAMES
    # The lists of steps around the template, innermost first, and its position in each. The
    # position is None if the template is evaluated after the list has ended.
    frames: tuple[tuple[Siblings, int | None], ...] = ()
    # A rule may read the result of its own step.
    sees_itself: bool = False

    def adding(self, *names: str) -> "VisibleNames":
        return replace(self, names=self.names.union(names))

    def within(self, siblings: Siblings, position: int | None) -> "VisibleNames":
        frames = ((siblings, position), *self.frames)
        return replace(self, names=self.names | {"step"}, frames=frames, sees_itself=False)

    def step_named(self, step_id: str) -> Step | None:
        for siblings, _ in self.frames:
            if step_id in siblings.ids:
                return siblings.built.get(siblings.ids[step_id])
        return None


class TemplateChecker:
    """Parses the templates at one place in the plan, and reports their mistakes.

    Each method also writes the normalized template back into the tree, for `materialize`.
    """

    def __init__(
        self,
        diagnostics: Diagnostics,
        visible: VisibleNames,
        on_read: Callable[[Sequence[DottedName]], None] = lambda names: None,
    ) -> None:
        """`on_read` is given the names that each template reads."""
        self._on_read = on_read
        self._diagnostics = diagnostics
        self._visible = visible

    def optional(self, parent: Map, key: str) -> Template | None:
        return self.template(parent, key) if key in parent else None

    def template(self, parent: Map | Seq, key: Key) -> Template:
        text, span = parent[key], parent.spans[key]
        if "${{" in text:
            hint = _hint_for_workflow_template(text)
            self._diagnostics.add(span.narrowed_to("${{"), WORKFLOW_EXPRESSION, hint)
            return Template(text, ())
        try:
            template = parse_template(text)
        except TemplateSyntaxError as error:
            literal = _hint_for_literal_braces(error.snippet.partition("\n")[0], span)
            hint = _operator_hint(error.snippet) or f"fix the expression; {literal}"
            self._diagnostics.add(span.narrowed_to(error.snippet), str(error), hint)
            return Template(text, ())
        for expression in template.expressions:
            self._check(expression, span, within=text)
        parent[key] = template.source
        return template

    def data(self, parent: Map | Seq, key: Key) -> Data:
        """Parses every template within a value of any shape."""
        value = parent[key]
        if isinstance(value, Map):
            return {name: self.data(value, name) for name in value}
        if isinstance(value, Seq):
            return [self.data(value, index) for index in range(len(value))]
        return self.template(parent, key) if is_template(value) else value

    def listed(self, parent: Map, key: str) -> list[Data]:
        """Parses a key that takes one value or a list, and returns a list."""
        data = self.data(parent, key) if key in parent else []
        return data if isinstance(data, list) else [data]

    def mapping(self, parent: Map, key: str) -> dict[str, Data]:
        return dict(self.data(parent, key)) if key in parent else {}

    def expression(self, parent: Map | Seq, key: Key) -> Expression | None:
        """Parses an `if`, an `until` or an assertion, in which the braces are optional."""
        if isinstance(key, str) and key not in parent:
            return None
        source, span = parent[key].strip(), parent.spans[key]
        if "${{" in source:
            self._diagnostics.add(span, WORKFLOW_EXPRESSION, _hint_for_workflow_condition(source))
            return None
        if source.startswith("{{") and source.endswith("}}") and source.count("{{") == 1:
            source = source[2:-2].strip()
        aliases = {"never": "false", "always": "always()", "TRUE": "true", "FALSE": "false"}
        source = aliases.get(source, source)
        code = re.sub(STRING_LITERAL, "''", source)
        try:
            if "{{" in code or re.fullmatch(r"""(['"])\{\{.*\}\}\1""", source):
                raise TemplateError("it is one expression, not a string with templates in it")
            if uncalled := _UNCALLED.search(code):
                raise TemplateError(f"{uncalled[0]} needs its parentheses: {uncalled[0]}()")
            expression = parse_expression(source)
        except TemplateError as error:
            hint = (
                _operator_hint(source) or "write it as in: step.test.exit_code == 0 and item != 'x'"
            )
            self._diagnostics.add(
                span,
                f"'{'assert' if isinstance(key, int) else key}' is not a valid expression: {error}",
                hint,
            )
            return None
        self._check(expression, span)
        parent[key] = expression.source
        return expression

    def check_step_id(self, step_id: str, span: Span) -> None:
        """Checks a key that names a step whose result it needs."""
        self._on_read([("step", step_id)])
        if error := self._error_in_step(step_id, ()):
            self._diagnostics.add(span, *error)

    def _check(self, expression: Expression, span: Span, within: str = "") -> None:
        """`within` is the string that holds the expression, if that is a template."""
        self._on_read(expression.paths)
        is_guarded = bool(_IS_GUARDED.search(expression.source))
        for path in expression.paths:
            if error := self._error_in(path, is_guarded=is_guarded):
                message, hint = error
                if path[0] not in self._visible.names and not _hint_for_name(path):
                    braced = re.search(rf"\{{\{{\s*{re.escape(expression.source)}\s*\}}\}}", within)
                    if braced:
                        joint = " Or" if hint.endswith("?") else "; or"
                        hint += f"{joint}, {_hint_for_literal_braces(braced[0], span)}"
                dotted = ".".join(map(str, path[:2]))
                where = span.narrowed_to(expression.source).narrowed_to(dotted)
                self._diagnostics.add(where, message, hint)
        for path, text in expression.comparisons:
            values = FIELD_VALUES.get(self._within_result(path))
            if values and (mistake := why_never(values, text)):
                self._diagnostics.add(span.narrowed_to(expression.source), *mistake)

    def _within_result(self, path: DottedName) -> DottedName:
        """Returns the rest of the path, after the last result that it is known to lead through."""
        if path[0] == "result" and self._visible.sees_itself:
            return path[1:]
        if path[0] != "step" or len(path) < 2:
            return ()
        step, rest = self._visible.step_named(str(path[1])), path[2:]
        while step and len(rest) > 1:
            is_field = rest[0] in fields_of(step.kind)
            if is_field and rest[0] in _LISTS_OF_RESULTS and isinstance(rest[1], int):
                return rest[2:]
            members = {inner.id: inner for inner in step.members.steps} if step.members else {}
            if is_field or step.kind is Kind.FOR_EACH or rest[0] not in members:
                break
            step, rest = members[str(rest[0])], rest[1:]
        return rest

    def _error_in(self, path: DottedName, *, is_guarded: bool) -> tuple[str, str] | None:
        """Returns a message and a hint if the path cannot be read here."""
        root, visible = str(path[0]), self._visible
        name = str(path[1]) if len(path) > 1 else None
        if root not in visible.names:
            name_hint = _hint_for_name(path)
            if is_guarded and not name_hint:
                return None
            guess = name_hint or did_you_mean(root, visible.names)
            known = f"a template here can read: {', '.join(sorted(visible.names))}"
            return f"'{root}' is not defined here", guess or known
        if root == "inputs" and name and name not in visible.inputs and not is_guarded:
            guess = did_you_mean(name, visible.inputs)
            return f"the plan has no input '{name}'", guess or "declare it under `inputs`"
        if root == "round" and name not in (None, *_ROUND_FIELDS):
            return f"`round` has no '{name}'", f"it has: {', '.join(_ROUND_FIELDS)}"
        if root == "loop" and name not in (None, "index", "total"):
            return f"`loop` has no '{name}'", "it has `index`, from 0, and `total`"
        return self._error_in_step(name, path[2:]) if root == "step" and name else None

    def _error_in_step(self, name: str, rest: DottedName) -> tuple[str, str] | None:
        for depth, (siblings, position) in enumerate(self._visible.frames):
            target = siblings.ids.get(name)
            if target is None:
                continue
            if target == position and depth == 0 and self._visible.sees_itself:
                return None
            if target == position:
                hint = "read a member by its own id" if depth else "read it in a later step"
                return f"'{name}' reads its own result, which does not exist yet", hint
            if position is not None and target > position:
                return f"'{name}' comes later, so it has no result yet", "move it above this step"
            if position is not None and not siblings.order.upstream[position] >> target & 1:
                reader = next(
                    (key for key, index in siblings.ids.items() if index == position), "this step"
                )
                message = f"'{name}' may still be running: nothing makes this step wait for it"
                return message, f"add `depends_on: [{name}]` to '{reader}'"
            return _error_within(siblings, target, f"step.{name}", rest)
        known = [key for siblings, _ in self._visible.frames for key in siblings.ids]
        for siblings, _ in self._visible.frames:
            for step in siblings.built.values():
                if step.members and any(inner.id == name for inner in step.members.steps):
                    return f"there is no step '{name}' here", f"write step.{step.id}.{name}"
        return f"there is no step '{name}'", one_of(name, known, "steps")


def _error_within(
    siblings: Siblings, position: int, dotted: str, path: DottedName
) -> tuple[str, str] | None:
    """Follows a path into a step's members, as far as the plan alone can tell what is there."""
    step = siblings.built.get(position)
    if step is None or not path:
        return None
    name = str(path[0])
    outputs = step.body.plan.outputs if isinstance(step.body, SubPlan) else ()
    if name in fields_of(step.kind):
        schema = schema_of(step)
        if name != "output" and (name in outputs or (schema and name in schema.properties)):
            message = (
                f"{dotted}.{name} is the result's own field, which hides the output's '{name}'"
            )
            return message, f"write {dotted}.output.{name}, or rename the property"
        return None
    members = _members_of(siblings, position, step)
    if name in members.ids:
        return _error_within(members, members.ids[name], f"{dotted}.{name}", path[1:])
    added = {
        "rounds": step.has_rounds,
        "changes": step.worktree,
        "completed": step.first,
        "left_out": isinstance(step.body, Loop) and step.body.source.leaves_out_files,
        "by_axis": isinstance(step.body, Loop) and step.body.source.axis_names is not None,
    }
    if added.get(name):
        return None
    is_index = step.kind is Kind.FOR_EACH and isinstance(path[0], int)
    if (
        step.kind in (Kind.PARALLEL, Kind.JOIN, Kind.PLAN, Kind.FOR_EACH)
        and name not in outputs
        and not is_index
    ):
        known = [*members.ids, *outputs, *sorted(fields_of(step.kind))]
        hint = hint_for_result_field(dotted, name) or one_of(name, known, "names")
        return f"{dotted} has no '{name}'", hint
    return None


def _members_of(siblings: Siblings, position: int, step: Step) -> Siblings:
    if isinstance(step.body, Join):
        named = siblings.order.links[position].depends_on
        return replace(
            siblings, ids={key: index for key, index in siblings.ids.items() if index in named}
        )
    steps: Sequence[Step] = step.members.steps if step.members else ()
    order = step.members.order if step.members else siblings.order
    return Siblings(
        {inner.id: index for index, inner in enumerate(steps)}, order, dict(enumerate(steps))
    )


def schema_of(step: Step) -> OutputSchema | None:
    """Returns the schema that the step's `output` is known to match."""
    if step.schema is None and step.kind is Kind.STEPS and step.members and step.members.steps:
        steps = [member for member in step.members.steps if member.kind is not Kind.ASSERT]
        return schema_of(steps[-1]) if steps else None
    return step.schema


def _operator_hint(source: str) -> str | None:
    if _WORKFLOW_OPERATOR.search(re.sub(STRING_LITERAL, "", source)):
        return "write `and`, `or` and `not` instead of `&&`, `||` and `!`"
    return None


# Hints for text that was written for a workflow or another tool. Each works when it is pasted.


def _hint_for_name(path: DottedName) -> str | None:
    """Explains a name that means something in a workflow, or in another place in a plan."""
    root = str(path[0])
    if root not in ("runner", "secrets", "vars"):
        return _NAME_HINTS.get(root)
    variable = _variable(root, str(path[1]) if len(path) > 1 else "NAME")
    return f"write {variable}" if root == "runner" else f"{_HAND_IN}, and write {variable}"


def _hint_for_workflow_template(text: str) -> str:
    """Says how to rewrite a string that has `${{ … }}` in it."""
    rewritten = _WORKFLOW_EXPRESSION.sub(lambda match: _braced(match[1]), text)
    first = _WORKFLOW_EXPRESSION.search(text)
    if first is None:
        hint = "write {{ … }} without the '$'"
    elif "\n" in text or len(text) > _LONGEST_REWRITE or not text.startswith("${{"):
        quotes = ", and put the whole value in quotes unless it is a | block"
        hint = f"write `{_braced(first[1])}`{quotes if text.startswith('${{') else ''}"
    else:
        hint = f"write the value as `{_quoted(rewritten)}`"
    return hint + _note_on_secrets(text) + " (for a dollar sign before a value: {{ '$' }}{{ … }})"


def _hint_for_workflow_condition(source: str) -> str:
    """Says how to rewrite an `if` or an `until` that has `${{ … }}` in it."""
    bare = _WORKFLOW_EXPRESSION.sub(lambda match: _translated(match[1]), source)
    if "${{" in bare or len(bare) > _LONGEST_REWRITE:
        return "write the expression bare, without `${{ }}`"
    return f"write the value as `{_quoted(bare)}`{_note_on_secrets(source)}"


def _hint_for_literal_braces(braced: str, span: Span) -> str:
    """Says how to write `{{…}}` so that it reaches another tool, in the value's own YAML quotes."""
    lines = span.source_file.lines
    in_single_quotes = span.line < len(lines) and lines[span.line].startswith("'", span.column)
    opening = '{{ "{{" }}' if in_single_quotes else "{{ '{{' }}"
    return f"if the braces are for another tool, write `{opening}{braced[2:]}`"


def _variable(context: str, name: str) -> str:
    return f"env.RUNNER_{name.upper()}" if context == "runner" else f"env.{name}"


def _translated(expression: str) -> str:
    def translate(token: re.Match[str]) -> str:
        if token["context"]:
            return _variable(token["context"], token["name"])
        return _OPERATORS.get(token["binary"] or token["unary"], token[0])

    return _WORKFLOW_TOKEN.sub(translate, expression)


def _braced(expression: str) -> str:
    return f"{{{{ {_translated(expression)} }}}}"


def _quoted(text: str) -> str:
    """YAML would read a leading brace as a mapping, and a leading quote as the whole string."""
    return json.dumps(text, ensure_ascii=False)


def _note_on_secrets(text: str) -> str:
    reads_secret = re.search(r"\$\{\{[^}]*(?<![\w.])(secrets|vars)\.", text)
    return f", and {_HAND_IN}" if reads_secret else ""
