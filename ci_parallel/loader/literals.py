"""Notices about data that is taken as written, where its author may have expected otherwise."""

from collections.abc import Iterator
from typing import Any

from ci_parallel.core.events import Notice
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.diagnostics import Span
from ci_parallel.loader.tree import Map, Seq

# Other YAML readers take these for null, true and false.
_USUAL_MEANINGS = {
    **dict.fromkeys(("", "~", "Null", "NULL"), "null"),
    **dict.fromkeys(("True", "TRUE"), "true"),
    **dict.fromkeys(("False", "FALSE"), "false"),
}


def check_literal(items: Seq, span: Span, context: BuildContext) -> None:
    """For a list of items, or of a matrix's values, that is written out in the plan."""
    templated = [text for text, _ in _strings(items, span) if "{{" in text]
    if any("${{" in text for text in templated):
        warn_of_workflow_expression(items, span, context)
    elif templated:
        message = (
            f"{span}: items are data, so the '{{{{' in this list is not expanded; to compute "
            'items, make the whole list one expression, as in "{{ [inputs.a, inputs.b] }}"'
        )
        context.state.notices.append(Notice(message))
    if notice := spelling_notice(items, span):
        context.state.notices.append(Notice(notice))


def warn_of_workflow_expression(value: Any, span: Span, context: BuildContext) -> None:
    if where := next((at for text, at in _strings(value, span) if "${{" in text), None):
        context.state.warn(
            where,
            "only a workflow evaluates `${{ }}`, so this value is passed on as written; hand "
            "workflow values in through the action's `inputs` or `env`",
        )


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
