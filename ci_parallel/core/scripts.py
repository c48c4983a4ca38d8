"""Shell scripts whose template values arrive as variables, never as script text."""

from typing import NamedTuple

from ci_parallel.core.errors import TemplateError
from ci_parallel.core.expressions import Expression
from ci_parallel.core.lookup import Names
from ci_parallel.core.templates import Template, TemplateSyntaxError
from ci_parallel.core.values import Json, to_text

_VARIABLE = "CI_PARALLEL_VALUE_"


class Gap(NamedTuple):
    expression: Expression
    # What stands in the script instead, around the variable's expansion.
    form: str
    splits_lists: bool


class BoundScript(NamedTuple):
    text: str
    variables: dict[str, str]
    # As a person would have typed it. For the log and for matching on resume; never run.
    shown: str


class Script(NamedTuple):
    parts: tuple[str | Gap, ...]

    def bind(self, names: Names) -> BoundScript:
        text = shown = ""
        variables: dict[str, str] = {}
        for part in self.parts:
            if isinstance(part, str):
                text += part
                shown += part
                continue
            value = part.expression.evaluate(names)
            values = value if part.splits_lists and isinstance(value, list) else [value]
            words = {
                f"{_VARIABLE}{number}": argument(value)
                for number, value in enumerate(values, len(variables))
            }
            variables.update(words)
            text += " ".join([part.form % f"${{{name}}}" for name in words])
            shown += " ".join([_show(word, part.form) for word in words.values()])
        return BoundScript(text, variables, shown)


def argument(value: Json) -> str:
    """A value as text that a process can be given."""
    text = to_text(value)
    if "\0" in text:
        raise TemplateError("a value holds a NUL character, which no command can be given")
    if not text.isascii():
        try:
            text.encode(errors="surrogateescape")
        except UnicodeEncodeError:
            raise TemplateError("a value holds half of a surrogate pair") from None
    return text


def quoted(word: str) -> str:
    return "'" + word.replace("'", "'\\''") + "'"


def _show(word: str, form: str) -> str:
    if word.replace("_", "").replace("-", "").replace(".", "").replace("/", "").isalnum():
        return word
    if form == '"%s"':
        return quoted(word)
    if form == "%s":
        return word.translate({ord(char): "\\" + char for char in '\\"$`'})
    return quoted(word)[1:-1]


def parse_script(template: Template) -> Script:
    """Raises TemplateSyntaxError where a value could not arrive as data."""
    expressions = template.expressions
    if not expressions:
        return Script(tuple(str(part) for part in template.parts))

    from ci_parallel.core.shell_syntax import Quoting, quoting_of_gaps

    forms = {
        Quoting.WORD: '"%s"',
        Quoting.BARE: '"%s"',
        Quoting.DOUBLE: "%s",
        Quoting.SINGLE: "'\"%s\"'",
        Quoting.ANSI: "'\"%s\"$'",
    }
    pieces = [""]
    for part in template.parts:
        if isinstance(part, str):
            pieces[-1] += part
        else:
            pieces.append("")
    try:
        quotings = quoting_of_gaps(pieces)
    except RecursionError:
        raise TemplateSyntaxError("the script is nested too deeply to be read", "") from None

    parts: list[str | Gap] = [pieces[0]]
    for expression, quoting, piece in zip(expressions, quotings, pieces[1:], strict=True):
        if quoting in forms:
            parts.append(Gap(expression, forms[quoting], quoting is Quoting.WORD))
        elif quoting is not Quoting.COMMENT:
            message = f"{{{{ {expression.source} }}}} cannot stand {quoting.value}"
            raise TemplateSyntaxError(message, expression.source)
        parts.append(piece)
    return Script(tuple(parts))
