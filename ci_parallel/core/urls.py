"""URL templates, in which a value cannot change the URL's structure."""

from urllib.parse import quote

from ci_parallel.core.errors import TemplateError
from ci_parallel.core.lookup import Names
from ci_parallel.core.templates import Template
from ci_parallel.core.values import to_text


def render_url(template: Template, names: Names) -> str:
    url = ""
    for position, part in enumerate(template.parts):
        if isinstance(part, str):
            url += part
        else:
            text = to_text(part.evaluate(names))
            url += _encode(text, url) if position else text
    return url.strip()


def _encode(text: str, before: str) -> str:
    if text.isascii() and text.isalnum():
        return text
    if "?" in before or "#" in before:
        return quote(text, safe="", errors="replace")
    _, scheme_ended, authority = before.partition("://")
    if scheme_ended and "/" not in authority and not (authority and text.startswith("/")):
        return quote(text, safe=":[]", errors="replace")
    # Encoding is no help here: servers and clients read %2E%2E as '..' too.
    if ".." in text.split("/"):
        raise TemplateError("a value in a URL's path holds '..', which would leave that path")
    return quote(text, safe="/", errors="replace")
