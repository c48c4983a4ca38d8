"""How every report names a step: by its key, and then by its work."""

import re
from typing import Protocol

from ci_parallel.core.results import Item, Work
from ci_parallel.core.text import printable
from ci_parallel.core.values import to_text

_LONGEST = 60
_START_OF_A_PATH = 20
# These characters would reverse the direction of the text around them.
_DIRECTION_MARKS = re.compile("[\u202a-\u202e\u2066-\u2069]")


class Excerpt(Protocol):
    def __call__(self, text: str, length: int, /, *, from_end: bool = False) -> str:
        """Cuts the text to `length` on one line, with secrets masked and `…` at the cut."""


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
    """Returns what labels the step. An item omits the first line, which all items share."""
    work = step.work
    return Work(work.name, work.items or (step.item,)) if step.item else work


def about(work: Work, excerpt: Excerpt) -> str:
    return ": ".join(parts_of(work, excerpt))


def parts_of(work: Work, excerpt: Excerpt) -> list[str]:
    """Returns the parts of a label: the items, and then the name or the first line."""
    name, items, first_line = work.name, work.items, work.first_line
    if name and items and _stands_for(name, items[-1]):
        items = items[:-1]
    parts = [_name_of(item, excerpt) for item in items]
    if text := name or first_line:
        parts.append(excerpt(text, _LONGEST))
        # The cut is made between words, because a plan in a workflow may hold a secret that only
        # GitHub knows, and GitHub can mask it only whole.
        if parts[-1].endswith("…"):
            words = parts[-1].rpartition(" ")[0]
            parts[-1] = f"{words} …" if words or not name else _shortened(name, excerpt)
    return [_readable(part) for part in parts if part.strip(" …")]


def _name_of(item: Item, excerpt: Excerpt) -> str:
    if item.key or not (item.is_batch and item.value):
        return _shortened(item.key or to_text(item.value), excerpt)
    first, others = _shortened(to_text(item.value[0]), excerpt), len(item.value) - 1
    return f"{first} and {others:,} more" if others else first


def _stands_for(name: str, item: Item) -> bool:
    """Whether the step's name makes showing the item unnecessary.

    It does if the item is null, a list or a mapping, or if the name already contains it.
    """
    if not item.key and (item.value is None or isinstance(item.value, dict | list)):
        return True
    value = item.key or to_text(item.value)
    return value in name and bool(re.search(rf"(?<!\w){re.escape(value)}(?!\w)", name))


def _shortened(text: str, excerpt: Excerpt) -> str:
    """Cuts a long text. A path or a URL keeps its end, which sets it apart from the others."""
    if len(text) <= _LONGEST or "/" not in text or " " in text[:_LONGEST]:
        return excerpt(text, _LONGEST)
    end = excerpt(text, _LONGEST - _START_OF_A_PATH, from_end=True)
    return excerpt(text, _START_OF_A_PATH) + end.removeprefix("…")


def _readable(text: str) -> str:
    return _DIRECTION_MARKS.sub("", printable(text))
