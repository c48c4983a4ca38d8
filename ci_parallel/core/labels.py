"""How every report names a step: by its key, and then by its work."""

import re
from typing import Protocol

from ci_parallel.core.results import Item, Work
from ci_parallel.core.text import printable
from ci_parallel.core.values import to_text

_LONGEST = 60
_START_OF_A_PATH = 20
# They would turn the text around them back to front.
_DIRECTION_MARKS = re.compile("[\u202a-\u202e\u2066-\u2069]")


class Excerpt(Protocol):
    def __call__(self, text: str, length: int, /, *, from_end: bool = False) -> str:
        """At most so much of the text, on one line, with secrets masked and `…` at a cut."""


class Named(Protocol):
    """A result, or the start of a step."""

    @property
    def key(self) -> str: ...
    @property
    def item(self) -> Item | None: ...
    @property
    def work(self) -> Work: ...


def label_of(step: Named, excerpt: Excerpt) -> str:
    return label(step.key, about(work_of(step), excerpt))


def label(key: str, about: str | None) -> str:
    return f"{key} ({about})" if about else key


def work_of(step: Named) -> Work:
    """All the items of a loop have the same first line, so it tells nothing of one."""
    work = step.work
    return Work(work.name, work.items or (step.item,)) if step.item else work


def about(work: Work, excerpt: Excerpt) -> str:
    if len(work.items) == 1 and not (work.name or work.first_line):
        # A number or a word is the most common item by far, and needs no tidying.
        text = work.items[0].key or to_text(work.items[0].value)
        if text.isalnum():
            return excerpt(text, _LONGEST)
    return ": ".join(parts_of(work, excerpt))


def parts_of(work: Work, excerpt: Excerpt) -> list[str]:
    """The items, and the name or the first line."""
    name, items, first_line = work.name, work.items, work.first_line
    if name and items and _stands_for(name, items[-1]):
        items = items[:-1]
    parts = [_shortened(item.key or to_text(item.value), excerpt) for item in items]
    if text := name or first_line:
        parts.append(excerpt(text, _LONGEST))
        # A plan in a workflow may hold a secret that only GitHub knows, and can mask only whole.
        if parts[-1].endswith("…"):
            words = parts[-1].rpartition(" ")[0]
            parts[-1] = f"{words} …" if words or not name else _shortened(name, excerpt)
    return [_readable(part) for part in parts if part.strip(" …")]


def _stands_for(name: str, item: Item) -> bool:
    """It does for an item that is no word or number, and for one that it says already."""
    if not item.key and (item.value is None or isinstance(item.value, dict | list)):
        return True
    value = item.key or to_text(item.value)
    return value in name and bool(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", name))


def _shortened(text: str, excerpt: Excerpt) -> str:
    """A path or a URL keeps its end, which tells it from the others."""
    if len(text) <= _LONGEST or "/" not in text or " " in text[:_LONGEST]:
        return excerpt(text, _LONGEST)
    end = excerpt(text, _LONGEST - _START_OF_A_PATH, from_end=True)
    return excerpt(text, _START_OF_A_PATH) + end.removeprefix("…")


def _readable(text: str) -> str:
    return text if text.isprintable() else _DIRECTION_MARKS.sub("", printable(text))
