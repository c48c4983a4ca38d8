"""Checks of data that is taken as written, where its author may have expected otherwise."""

from collections.abc import Iterable, Iterator
from typing import Any

from ci_parallel.core.events import Notice
from ci_parallel.core.templates.template import TemplateSyntaxError, parse_template
from ci_parallel.loader.checker import WORKFLOW_EXPRESSION
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.diagnostics import Span
from ci_parallel.loader.tree import Map, Seq

# Other YAML readers take these for null, true and false.
_USUAL_MEANINGS = {
    **dict.fromkeys(("", "~", "Null", "NULL"), "null"),
    **dict.fromkeys(("True", "TRUE"), "true"),
    **dict.fromkeys(("False", "FALSE"), "false"),
}


def check_items(items: Seq, span: Span, context: BuildContext) -> None:
    """For a list of items, or of a matrix's values, that is written out in the plan."""
    hint = (
        'make the whole list one expression, as in "{{ [inputs.a, inputs.b] }}"; '
        "if the braces are data, put the items in a file"
    )
    _check_for_templates(items, span, context, "an item", hint)
    if notice := spelling_notice(items, span):
        context.state.notices.append(Notice(notice))


def check_default(value: Any, span: Span, context: BuildContext) -> None:
    hint = "write a fixed default, and the template where the input is used"
    _check_for_templates(value, span, context, "an input's default", hint)


def _check_for_templates(
    value: Any, span: Span, context: BuildContext, noun: str, hint: str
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
    """Other braces, as in `{{.Id}}` or `Hello {{ name }}`, are data for some other program."""
    try:
        return any(expression.reads(*names) for expression in parse_template(text).expressions)
    except TemplateSyntaxError:
        return False


def spelling_notice(value: Any, span: Span) -> str | None:
    """About the first unquoted value, such as `~`, that stays a string here but not elsewhere."""
    for text, where in _strings(value, span):
        if where.written in _USUAL_MEANINGS:
            meaning = _USUAL_MEANINGS[text]
            return (
                f"{where}: {f'`{text}`' if text else 'a value left empty'} is the string "
                f'"{text}", not {meaning}; write {meaning}, or "{text}" in quotes'
            )
    return None


def _strings(value: Any, span: Span) -> Iterator[tuple[str, Span]]:
    if isinstance(value, Map):
        for key, inner in value.items():
            yield from _strings(inner, value.spans[key])
    elif isinstance(value, Seq):
        for inner, where in zip(value, value.spans, strict=True):
            yield from _strings(inner, where)
    elif isinstance(value, str):
        yield value, span
