"""URL templates, in which a value cannot change the URL's structure."""

import re
from urllib.parse import quote

from ci_parallel.core.errors import TemplateError
from ci_parallel.core.templates.lookup import Names
from ci_parallel.core.templates.template import Template
from ci_parallel.core.values import to_text

_SEGMENT_END = re.compile(r"[/?#]|$")


def render_url(template: Template, names: Names) -> str:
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
    """Looks at whole segments, since a value can complete one: `{{ name }}.{{ extension }}`.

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
