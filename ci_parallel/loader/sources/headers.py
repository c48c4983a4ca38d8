"""The signs that a row of a table is its header, for when a title could be taken for it."""

import re
from collections.abc import Sequence

# A number, a date, an address or a path.
_VALUE = re.compile(r"\A[-+$€£]?[0-9]|\S@\S|\A\S*[/.]\w\S*\Z")
_COMMON_NAME = re.compile(
    r"(?i)(?:\w+[ _-])?(?:id|key|name|title|url|link|e-?mail|address|path|file|host|repo|cmd"
    r"|command|prompt|question|answer|text|description|input|output|value|type|status|date"
    r"|version|user|city|country|region|language|category)"
)


def is_common_name(cell: str) -> bool:
    return bool(_COMMON_NAME.fullmatch(cell))


def header_signs(cells: list[str], below: Sequence[list[str]]) -> int:
    """One for each common column name, and one for each word above a column of values."""
    if _VALUE.search(next(filter(None, cells))):
        return 0
    signs = 0
    for at, cell in enumerate(cells):
        column = [row[at] for row in below if at < len(row) and row[at]]
        if not cell or _VALUE.search(cell) or cell in column or (below and not column):
            continue
        signs += is_common_name(cell) + (bool(column) and all(map(_VALUE.search, column)))
    return signs
