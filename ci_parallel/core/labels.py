"""How every report names a step: by its key, and then by its work."""

import re
from collections.abc import Sequence
from itertools import islice
from typing import Protocol

from ci_parallel.core.results import Item, Work
from ci_parallel.core.text import printable
from ci_parallel.core.values import Json, to_text

NAMING_KEYS = ("name", "id", "path")
_LONGEST = 60
_MOST_FIELDS = 4
_MOST_COMPARED = 200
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
    parts = [name_of(item, excerpt) for item in items]
    if text := name or first_line:
        parts.append(excerpt(text, _LONGEST))
        # The cut is made between words, because a plan in a workflow may hold a secret that only
        # GitHub knows, and GitHub can mask it only whole.
        if parts[-1].endswith("…"):
            words = parts[-1].rpartition(" ")[0]
            parts[-1] = f"{words} …" if words or not name else _shortened(name, excerpt)
    return [_readable(part) for part in parts if part.strip(" …")]


def naming_fields(values: Sequence[Json]) -> tuple[str, ...]:
    """Finds the fields that tell a loop's mappings apart: a name, or else those that differ."""
    # A matrix's first axis changes most slowly, so the sample is spread over all the items.
    stride = len(values) // _MOST_COMPARED + 1
    positions = {*range(0, len(values), stride), *range(min(len(values), _MOST_COMPARED))}
    rows = [value for position in sorted(positions) if isinstance(value := values[position], dict)]
    columns = {
        name: {to_text(row.get(name)) for row in rows}
        for name in islice(dict.fromkeys(name for row in rows for name in row), _MOST_COMPARED)
    }
    unique = [name for name in NAMING_KEYS if len(columns.get(name, ())) == len(rows) > 0]
    differing = [name for name in columns if len(columns[name]) > 1]
    return tuple(unique[:1] or differing or columns)[:_MOST_FIELDS]


def name_of(item: Item, excerpt: Excerpt) -> str:
    if item.key:
        return _shortened(item.key, excerpt)
    if item.is_batch and item.value:
        first, others = _shortened(_text_of(item.value[0]), excerpt), len(item.value) - 1
        return f"{first} and {others:,} more" if others else first
    fields = item.naming_fields if isinstance(item.value, dict) else ()
    texts = [_text_of(item.value[name]) for name in fields if name in item.value]
    if len(texts) < 2:
        return _shortened(texts[0] if texts else _text_of(item.value), excerpt)
    most = max(_LONGEST // len(texts), _START_OF_A_PATH + 10)
    return ", ".join(
        excerpt(text, most, from_end="/" in text and " " not in text) for text in texts
    )


def _text_of(value: Json) -> str:
    """A mapping goes by the field that names it, or else by its values."""
    if not (isinstance(value, dict) and value):
        return to_text(value)
    names = [name for name in NAMING_KEYS if name in value][:1] or islice(value, _MOST_FIELDS)
    return ", ".join(to_text(value[name]) for name in names)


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
