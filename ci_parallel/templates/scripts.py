"""Shell scripts whose template values arrive as variables, never as script text."""

import re

from msgspec import Struct

from ci_parallel.core.errors import TemplateError
from ci_parallel.core.values import Json, to_text
from ci_parallel.templates.expressions import Expression
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.shell_evaluation import Check, Quoting, Site
from ci_parallel.templates.shell_syntax import find_sites
from ci_parallel.templates.template import Template, TemplateSyntaxError

_VARIABLE = "CI_PARALLEL_VALUE_"
# The option that gives a shell its script, as in `bash -lc SCRIPT`.
SCRIPT_OPTION = re.compile(r"-[a-z]*c[a-z]*")


class Placeholder(Struct, frozen=True):
    """One template in a script, with all that is needed to pass its value safely."""

    expression: Expression
    # The `%` format that wraps the variable's expansion in the script.
    form: str
    # The format for each piece of code that the shell parses later, innermost first.
    later_forms: tuple[str, ...]
    splits_lists: bool
    checks: tuple[Check, ...]
    list_checks: tuple[Check, ...]

    def words(self, names: Names) -> list[str]:
        """Evaluate the template. Raises TemplateError if the shell could run the value."""
        value = self.expression.evaluate(names)
        if self.splits_lists and isinstance(value, list):
            words, checks = [argument(element) for element in value], self.checks + self.list_checks
        else:
            words, checks = [argument(value)], self.checks
        for check in checks:
            if not all(map(check.accepts, words)):
                raise TemplateError(f"{{{{ {self.expression.source} }}}} {check.reason}")
        return words

    def reference(self, word: str, variables: dict[str, str]) -> str:
        """Store a word among the variables, and return the script text that expands to it."""
        # Code that is parsed later is given a reference to the value, and never the value itself.
        for form in (*self.later_forms, self.form):
            name = f"{_VARIABLE}{len(variables)}"
            variables[name] = word
            word = form % f"${{{name}}}"
        return word


class BoundScript(Struct, frozen=True):
    """A script that is ready to run, and the variables that carry its values."""

    text: str
    variables: dict[str, str]
    # The script as a person would have typed it. It is logged and matched on resume, but never run.
    shown: str


class Script(Struct, frozen=True):
    parts: tuple[str | Placeholder, ...]

    def bind(self, names: Names) -> BoundScript:
        text = shown = ""
        variables: dict[str, str] = {}
        for part in self.parts:
            if isinstance(part, str):
                text += part
                shown += part
                continue
            words = part.words(names)
            text += " ".join([part.reference(word, variables) for word in words])
            shown += " ".join([_show(word, part.form) for word in words])
        return BoundScript(text, variables, shown)


def argument(value: Json) -> str:
    """Convert a value to a string that a process can be given. Raises TemplateError."""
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

    pieces = [""]
    for part in template.parts:
        if isinstance(part, str):
            pieces[-1] += part
        else:
            pieces.append("")
    try:
        sites = find_sites(pieces)
    except RecursionError:
        raise TemplateSyntaxError("the script is nested too deeply to be read", "") from None

    parts: list[str | Placeholder] = [pieces[0]]
    for expression, site, piece in zip(expressions, sites, pieces[1:], strict=True):
        if site.quoting.is_error:
            message = f"{{{{ {expression.source} }}}} cannot stand {site.quoting.value}"
            raise TemplateSyntaxError(message, expression.source)
        if site.quoting is not Quoting.COMMENT:
            parts.append(_placeholder(expression, site))
        parts.append(piece)
    return Script(tuple(parts))


def _placeholder(expression: Expression, site: Site) -> Placeholder:
    return Placeholder(
        expression,
        site.quoting.form,
        tuple(quoting.form for quoting in reversed(site.later_quotings)),
        site.quoting is Quoting.WORD,
        tuple(dict.fromkeys(site.checks)),
        tuple(site.list_checks),
    )
