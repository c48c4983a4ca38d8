"""How every report names a step: by its key, and then by its work."""

import re
from collections.abc import Callable
from typing import NamedTuple, Protocol, TypeAlias

from ci_parallel.core.results import Item
from ci_parallel.core.text import printable
from ci_parallel.core.values import to_text

# Gives at most so many characters of a text, on one line and with secrets masked.
Excerpt: TypeAlias = Callable[[str, int], str]

_LONGEST = 60


class Work(NamedTuple):
    name: str | None = None
    # Its own item, or else the one that it is within.
    item: Item | None = None
    # Of a step that has no id of its own: its script, URL or prompt as written.
    first_line: str | None = None


class Named(Protocol):
    """A result, or the start of a step."""

    @property
    def key(self) -> str: ...
    @property
    def name(self) -> str | None: ...
    @property
    def item(self) -> Item | None: ...
    @property
    def outer_item(self) -> Item | None: ...
    @property
    def first_line(self) -> str | None: ...


def label_of(step: Named, excerpt: Excerpt) -> str:
    return label(step.key, about(work_of(step), excerpt))


def label(key: str, about: str | None) -> str:
    return f"{key} ({about})" if about else key


def work_of(step: Named) -> Work:
    """All the items of a loop have the same first line, so it tells nothing of one."""
    return Work(step.name, step.item or step.outer_item, None if step.item else step.first_line)


def about(work: Work, excerpt: Excerpt) -> str:
    return ": ".join(parts_of(work, excerpt))


def parts_of(work: Work, excerpt: Excerpt) -> list[str]:
    """The item, and the name or the first line. A name may well say the item already."""
    name, item, first_line = work
    parts = []
    if item and not (name and not item.key and isinstance(item.value, dict | list)):
        value = item.key or to_text(item.value)
        parts += [] if name and _says(name, value) else [excerpt(value, _LONGEST)]
    if text := name or first_line:
        parts.append(excerpt(text, _LONGEST))
        # A plan in a workflow may hold a secret that only GitHub knows, and can mask only whole.
        if parts[-1].endswith("…") and (" " in parts[-1] or not name):
            parts[-1] = parts[-1].rpartition(" ")[0] + " …"
    return [printable(part) for part in parts if part.strip(" …")]


def _says(name: str, value: str) -> bool:
    return value in name and bool(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", name))
