"""Strings with `{{ expressions }}` in them. Each is parsed once, so a value is never expanded."""

import re
from collections.abc import Iterator
from typing import Any
from urllib.parse import quote

from msgspec import Struct

from ci_parallel.core.errors import TemplateError
from ci_parallel.core.values import Json, to_text
from ci_parallel.templates.expressions import (
    STRING_LITERAL,
    Expression,
    normalize,
    parse_expression,
)
from ci_parallel.templates.lookup import Names

_BRACE_OR_STRING = re.compile(rf"[{{}}]|{STRING_LITERAL}", re.DOTALL)
# `{{.Names}}` and `{{json .Config}}` are for docker, go or kubectl.
_GO_TEMPLATE = re.compile(r"\{\{-?\s*(?:\.|[a-z]+\s+(?:\"[^\"]*\"\s+)?\(?[.$])")
_GO_KEYWORD = re.compile(r"\{\{-?\s*(?:end|else|println|\$\w*[\w.]*|\"\\[nt]\")\s*-?\}\}")
_LITERAL_BRACES = re.compile(r"""\s*(['"])([{}$]+)\1\s*""")

_SEGMENT_END = re.compile(r"[/?#]|$")


class TemplateSyntaxError(TemplateError):
    def __init__(self, message: str, snippet: str) -> None:
        super().__init__(message)
        self.snippet = snippet


class Template(Struct, frozen=True):
    source: str
    parts: tuple[str | Expression, ...]

    @property
    def expressions(self) -> list[Expression]:
        return [part for part in self.parts if isinstance(part, Expression)]

    def text(self, names: Names) -> str:
        text = ""
        for part in self.parts:
            text += part if isinstance(part, str) else to_text(part.evaluate(names))
        return text

    def value(self, names: Names) -> Json:
        """Like `text`, but a template that is exactly one expression keeps its type."""
        if len(self.parts) == 1 and isinstance(self.parts[0], Expression):
            return self.parts[0].evaluate(names)
        return self.text(names)


def parse_template(source: str) -> Template:
    """Raises TemplateSyntaxError."""
    parts: list[str | Expression] = []
    text = normalized = ""
    done = 0
    for start, end in _find_expressions(source):
        inside = source[start + 2 : end - 2]
        text += source[done:start]
        normalized += f"{source[done:start]}{{{{{normalize(inside)}}}}}"
        done = end
        if literal := _LITERAL_BRACES.fullmatch(inside):
            text += literal[2]
            continue
        try:
            parts += [text, parse_expression(inside)]
        except TemplateError as error:
            raise TemplateSyntaxError(f"{source[start:end]}: {error}", source[start:end]) from None
        text = ""
    parts.append(text + source[done:])
    return Template(normalized + source[done:], tuple(part for part in parts if part))


def _find_expressions(source: str) -> Iterator[tuple[int, int]]:
    end = 0
    has_go_template = "{{" in source and _GO_TEMPLATE.search(source)
    while (start := source.find("{{", end)) >= 0:
        while source.startswith("{{{", start):
            start += 1
        if has_go_template and (
            _GO_TEMPLATE.match(source, start) or _GO_KEYWORD.match(source, start)
        ):
            end = start + 2
        else:
            end = _closing_braces(source, start) + 2
            yield start, end


def _closing_braces(source: str, start: int) -> int:
    depth = 0
    for token in _BRACE_OR_STRING.finditer(source, start + 2):
        if token[0] == "{":
            depth += 1
        elif token[0] == "}" and depth:
            depth -= 1
        elif source.startswith("}}", token.start()):
            return token.start()
    raise TemplateSyntaxError("this '{{' is never closed", source[start:].splitlines()[0])


def render(data: object, names: Names) -> Json:
    """JSON data with each template in it replaced by its value."""
    if isinstance(data, Template):
        return data.value(names)
    if isinstance(data, dict):
        return {key: render(value, names) for key, value in data.items()}
    if isinstance(data, list):
        return [render(value, names) for value in data]
    return data


def render_list(data: Any, names: Names) -> list[Json]:
    """Render a list, and splice in the elements of each template that gives a list of its own."""
    values = render(list(data), names)
    return [leaf for value in values for leaf in (value if isinstance(value, list) else [value])]


def render_url(template: Template, names: Names) -> str:
    """Fill in a URL, encoding each value so that it cannot change the URL's structure."""
    url = ""
    path_values: list[tuple[int, int]] = []
    for position, part in enumerate(template.parts):
        if isinstance(part, str):
            url += part
            continue
        text = to_text(part.evaluate(names))
        if not position or (text.isascii() and text.isalnum()):
            url += text
        elif "?" in url or "#" in url:
            url += quote(text, safe="", errors="replace")
        elif _is_in_host(text, url):
            url += quote(text, safe=":[]", errors="replace")
        else:
            start = len(url)
            url += quote(text, safe="/", errors="replace")
            path_values.append((start, len(url)))
    url = url.rstrip()
    for start, end in path_values:
        _check_segments(url, start, end)
    return url.lstrip()


def _is_in_host(text: str, before: str) -> bool:
    _, scheme_ended, authority = before.partition("://")
    return bool(scheme_ended) and "/" not in authority and not (authority and text.startswith("/"))


def _check_segments(url: str, start: int, end: int) -> None:
    """Reject a value, at `url[start:end]`, that makes a segment of the path `.` or `..`.

    Whole segments are checked, since a value can complete one: `{{ name }}.{{ extension }}`.
    Encoding the dots is no help, because servers read %2E as '.' too.
    """
    boundary = _SEGMENT_END.search(url, end)
    assert boundary
    segments = set(url[url.rfind("/", 0, start) + 1 : boundary.start()].split("/"))
    if ".." in segments or ".." in url[start:end].split("/"):
        raise TemplateError("a value in a URL's path holds '..', which would leave that path")
    # `./a.txt`, as `find` prints it, still names a file.
    if segments - {""} == {"."}:
        raise TemplateError("a value in a URL's path is '.', which would drop that segment")
