"""Hints for text that was written for a workflow or another tool. Each works when it is pasted."""

import json
import re

from ci_parallel.core.plan import STATUS_FUNCTIONS
from ci_parallel.core.templates.expressions import STRING_LITERAL, DottedName
from ci_parallel.loader.diagnostics import Span

_LONGEST_REWRITE = 120
_OPERATORS = {"&&": " and ", "||": " or ", "!": "not "}
_WORKFLOW_TOKEN = re.compile(
    rf"{STRING_LITERAL}|\s*(?P<binary>&&|\|\|)\s*|(?P<unary>!)(?!=)\s*"
    r"|(?<![\w.])(?P<context>secrets|vars|runner)\.(?P<name>\w+)"
)
_WORKFLOW_EXPRESSION = re.compile(r"\$\{\{\s*(.*?)\s*\}\}")
_HAND_IN = "hand it in through the workflow step's `env:`"
_NAMES = {
    "matrix": "the item of a for_each is `item`, unless `as` names it otherwise",
    "strategy": "within a for_each, write loop.index or loop.total",
    "job": "in an `if`, write success() or failure()",
    "needs": "read another step's result as step.ID",
    "cancelled": "write cancelled(), in a step's `if`",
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
# Unlike the other names that have a hint, these are no error under `| default(…)`.
MAY_BE_GUARDED = frozenset({"runner", "strategy", "job", "round"})


def for_name(path: DottedName) -> str | None:
    """For a name that means something in a workflow, or in another place in a plan."""
    root = str(path[0])
    if root not in ("runner", "secrets", "vars"):
        return _NAMES.get(root)
    variable = _variable(root, str(path[1]) if len(path) > 1 else "NAME")
    return f"write {variable}" if root == "runner" else f"{_HAND_IN}, and write {variable}"


def for_workflow_template(text: str) -> str:
    """For a string with `${{ … }}` in it."""
    rewritten = _WORKFLOW_EXPRESSION.sub(lambda found: _braced(found[1]), text)
    first = _WORKFLOW_EXPRESSION.search(text)
    if first is None:
        hint = "write {{ … }} without the '$'"
    elif "\n" in text or len(text) > _LONGEST_REWRITE or not text.startswith("${{"):
        quotes = ", and put the whole value in quotes unless it is a | block"
        hint = f"write `{_braced(first[1])}`{quotes if text.startswith('${{') else ''}"
    else:
        hint = f"write the value as `{_quoted(rewritten)}`"
    return hint + _note_on_secrets(text) + " (for a dollar sign before a value: {{ '$' }}{{ … }})"


def for_workflow_condition(source: str) -> str:
    """For an `if` or an `until` with `${{ … }}` in it."""
    bare = _WORKFLOW_EXPRESSION.sub(lambda found: _translated(found[1]), source)
    if "${{" in bare or len(bare) > _LONGEST_REWRITE:
        return "write the expression bare, without `${{ }}`"
    return f"write the value as `{_quoted(bare)}`{_note_on_secrets(source)}"


def for_literal_braces(braced: str, span: Span) -> str:
    """How to write `{{…}}` so that it reaches another tool, within the value's own YAML quotes."""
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
    reads_one = re.search(r"\$\{\{[^}]*(?<![\w.])(secrets|vars)\.", text)
    return f", and {_HAND_IN}" if reads_one else ""
