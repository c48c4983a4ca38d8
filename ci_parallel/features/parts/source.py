"""Loads `parts`, and reads its file or its text."""

import json
import posixpath

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.files import FILES, Files
from ci_parallel.core.results import GroupDetails
from ci_parallel.core.values import check_line_count, describe
from ci_parallel.features.parts.cutting import cut
from ci_parallel.loader.context import BuildContext
from ci_parallel.loader.document import Map
from ci_parallel.plan.steps import ItemQuery, Items, ItemSource, Reading
from ci_parallel.system.files import decode_file
from ci_parallel.system.tasks import in_thread
from ci_parallel.templates.template import Template

_MAX_CHARS = 8000
_MARKDOWN = (".md", ".markdown", ".mdx", ".mdown", ".mkd", ".qmd", ".rmd")


class PartsSource(ItemSource, frozen=True):
    # The path of the file, or else the text itself.
    template: Template
    is_file: bool
    max_chars: int

    @property
    def joins_responses(self) -> bool:
        return True


def build_parts(source: Map, context: BuildContext) -> PartsSource:
    settings = source["parts"] if isinstance(source["parts"], Map) else Map(source.span)
    parent, key = source.place_of("parts", "text" if "text" in settings else "file")
    is_unclear = parent is settings and settings.was_given("file") == settings.was_given("text")
    if is_unclear and not settings.has_unknown_keys:
        message = "`parts` cuts either a `file` or a `text`"
        context.diagnostics.add(settings.span, message, "give it one of the two")
    template = context.templates().optional(parent, key) or Template("", ())
    return PartsSource(template, key != "text", int(settings.get("max_chars", _MAX_CHARS)))


def read_parts(source: PartsSource, query: ItemQuery) -> Reading:
    value = source.template.text(query.names)
    is_markdown = not source.is_file or posixpath.splitext(value)[1].lower() in _MARKDOWN
    text = _text_of(value, query.names[FILES]) if source.is_file else value
    check_line_count(text, "\n\r")

    def read() -> Items:
        parts, joints = cut(text, source.max_chars, is_markdown=is_markdown)
        return Items(parts, details=GroupDetails(joints=joints))

    return in_thread(read)


def _text_of(path: str, files: Files) -> str:
    """Keeps a UTF-8 byte order mark, so that the joined parts have it too."""
    data = files.read_bytes(path)
    try:
        return "\ufeff" * (json.detect_encoding(data) == "utf-8-sig") + decode_file(data)
    except ValueError as error:
        raise StepError(Code.ITEMS_ERROR, f"cannot read {describe(path)}: {error}") from None
