"""Reads CSV and TSV as spreadsheets and people save them.

Where a file could be read in two ways, it raises ValueError with a fix, and does not guess. It also
rejects the default formats of R, pandas and PowerShell that would give the wrong items.
"""

import csv
import re
import threading
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import count, islice
from math import isclose

from msgspec import Struct

from ci_parallel.core.bounds import MAX_ITEMS, MAX_TEXT_BYTES
from ci_parallel.core.values import Json, check_table_size, too_many

# Matches a cell that looks like data and not like a name: a number, date, address or path.
_VALUE = re.compile(r"\A[-+$€£]?[0-9]|\S@\S|\A\S*[/.]\w\S*\Z")
_COMMON_NAME = re.compile(
    r"(?i)(?:\w+[ _-])?(?:id|key|name|title|url|link|e-?mail|address|path|file|host|repo|cmd"
    r"|command|prompt|question|answer|text|description|input|output|value|type|status|date"
    r"|version|user|city|country|region|language|category)"
)

_R_HINT = "if R's write.table wrote it, use write.csv"

_TYPE_LINE = re.compile(r"\A#TYPE [^\s,;]+(?=[\r\n])")
# PowerShell's Format-Table starts with an empty line, and underlines the columns' names.
_SCREEN_TABLE = re.compile(r"\r?\n(?:.*\n){0,5}.*\w.*\n *-++(?: +-++)* *\r?\n")
_QUOTED_NAMES_WITH_SPACES = re.compile(r'"[^"\n]*"(?: "[^"\n]*")++\r?\n')
_NUMBERED_ROW_WITH_SPACES = re.compile(r'"[^"\n]*"(?: "[^"\n]*")*+\r?\n"[0-9]+" [^\s,;|]')

_SEPARATORS = {",": "commas", ";": "semicolons", "\t": "tabs", "|": "bars"}
_ADDRESS = re.compile(r"://|\w@[\w-]+\.[a-z]")
_DECLARED_SEPARATOR = re.compile(r'"?sep=(.)"?[^\S\r\n]*(?=[\r\n])', re.IGNORECASE)
_INDEX = re.compile(r"-?[0-9]")
_LINE = re.compile(r"[^\r\n]*+(?:\r\n?|\n)|[^\r\n]++")
_NUMBER = re.compile(r"-?[0-9]+(?:\.[0-9]+)?")
_TOTALS = ("total", "totals", "grand total", "sum")
_MOST_TITLES = 1000
_SAMPLE_ROWS = 20
_LIMIT_LOCK = threading.Lock()


class _Row(Struct, frozen=True, gc=False):
    line: int
    cells: list[str]
    empty_rows_above: int

    @property
    def filled(self) -> int:
        return sum(map(bool, self.cells))


class _Reading(Struct, frozen=True):
    """The file as it looks with one separator."""

    separator: str
    titles: list[_Row]
    header: _Row
    rows: list[_Row]

    @property
    def misfit(self) -> _Row | None:
        """The first row that has fewer cells than the header, or fills more."""
        width = max(index for index, name in enumerate(self.header.cells) if name) + 1
        return next(
            (row for row in self.rows if len(row.cells) < width or any(row.cells[width:])), None
        )


def read_table(text: str, usual_separator: str) -> list[dict[str, str]]:
    """Returns a mapping for each row, keyed by the header. Every cell stays a string."""
    if text.lstrip().startswith("```") and text.rstrip().endswith("```"):
        raise ValueError("it is inside a Markdown code fence; remove the first and the last line")
    separators = [usual_separator, *(other for other in _SEPARATORS if other != usual_separator)]
    if declared := _DECLARED_SEPARATOR.match(text):
        separators, text = [declared[1]], text[declared.end() :]
    with _long_cells_allowed():
        reading = _best_reading(text, separators)
    if reading is None:
        raise ValueError("it is empty; a table with no rows still has its header")
    _check_titles(reading)
    _check_title_is_no_header(reading)
    _check_header_is_no_title(reading)
    names = _column_names(reading.header)
    if misfit := reading.misfit:
        if len(reading.rows) > 1 and all(
            len(row.cells) == len(names) + 1 and row.cells[-1] for row in reading.rows
        ):
            raise ValueError(
                f"line {misfit.line} has {len(misfit.cells)} cells, like every row, but the header "
                f"on line {reading.header.line} has {len(names)}; name every column, or {_R_HINT}"
            )
        raise ValueError(
            f"line {misfit.line} has {len(misfit.cells)} cells, but the header on line "
            f"{reading.header.line} has {len(names)}; remove the line if it is no row, and quote "
            f"any cell that holds {_SEPARATORS.get(reading.separator, 'the separator')}"
        )
    _check_totals(reading.rows)
    # The unnamed columns before the first name are an index.
    first = next(index for index, name in enumerate(names) if name)
    for row in reading.rows:
        if row.cells[: len(names)] == names:
            raise ValueError(f"line {row.line} repeats the header; remove it")
        if any(
            cell and not name for name, cell in zip(names[first:], row.cells[first:], strict=False)
        ):
            raise ValueError(
                f"line {row.line} has a value in a column with no name on line "
                f"{reading.header.line}"
            )
    names[:first] = _index_names(names, first, reading.rows)
    return [
        {name: cell for name, cell in zip(names, row.cells, strict=False) if name}
        for row in reading.rows
    ]


@contextmanager
def _long_cells_allowed() -> Iterator[None]:
    """Raises csv's limit on cells for a while. It is global, and the process may not be ours."""
    with _LIMIT_LOCK:
        before = csv.field_size_limit(MAX_TEXT_BYTES)
        try:
            yield
        finally:
            csv.field_size_limit(before)


def _best_reading(text: str, separators: list[str]) -> _Reading | None:
    """Tries each separator, and returns the reading that fits best, or None for an empty file."""
    readings, failures = [], []
    for separator in separators:
        try:
            rows = _split(text, separator) if separator in text else []
        except ValueError as failure:
            failures.append(failure)
            continue
        start = _header_position(rows)
        if start is not None:
            readings.append(_Reading(separator, rows[:start], rows[start], rows[start + 1 :]))

    fitting = [
        reading
        for reading in readings
        if not reading.misfit and (reading.rows or not reading.titles)
    ]
    if fitting:
        first_line = min(reading.header.line for reading in fitting)
        best = [reading for reading in fitting if reading.header.line == first_line]
        if len(best) > 1 and best[0].separator != "\t":
            either = " or by ".join(_SEPARATORS[reading.separator] for reading in best)
            raise ValueError(
                f"its cells could be separated by {either}; add a first line such as sep=;"
            )
        return best[0]
    if failures and not readings:
        raise failures[0]
    plausible = [
        reading
        for reading in readings
        if not reading.titles or reading.separator == separators[0] or _mostly_fits(reading)
    ]
    if plausible:
        return max(plausible, key=lambda reading: (_mostly_fits(reading), -reading.header.line))
    return _single_column(_split(text, separators[0]), separators[0])


def _header_position(rows: list[_Row]) -> int | None:
    """A title fills one cell, so the header is the first row that fills more.

    The exception is a single name beside a numbered index, as pandas and R write it.
    """
    for index, row in enumerate(rows):
        if row.filled > 1:
            return index
        has_index = index + 1 < len(rows) and _may_head_an_index(row, rows[index + 1])
        if has_index and all(
            _INDEX.match(below.cells[0]) for below in islice(rows, index + 1, None)
        ):
            return index
    return None


def _may_head_an_index(row: _Row, below: _Row) -> bool:
    """Whether only its last cell has a name, as in `,url` directly above `0,a`."""
    is_adjacent = row.line + 1 == below.line and len(row.cells) == len(below.cells) > 1
    return is_adjacent and bool(row.cells[-1] and below.cells[0])


def _check_titles(reading: _Reading) -> None:
    """Rejects titles that could be something else: the header or the rows of a single column."""
    titles, header = reading.titles, reading.header
    if titles and _may_head_an_index(titles[-1], header):
        raise ValueError(
            f"line {titles[-1].line} could be a title, or a header whose first column has no "
            "name; name that column, or put an empty line below the title"
        )
    is_below_one_name = titles and titles[-1].line + 1 == header.line and len(titles[-1].cells) == 1
    if is_below_one_name and len(titles) > 1:
        raise ValueError(
            f"line {header.line} could be a header under titles, or a row of one column; put an "
            "empty line above it if it is the header, and quotes around it if it is a row"
        )
    if is_below_one_name and len(header.cells) == 2 and any(map(_NUMBER.fullmatch, header.cells)):
        raise ValueError(
            f"line {titles[-1].line} could be a title, or the header of one column whose rows have "
            "row names or decimal commas; put an empty line below a title, add a first line sep=; "
            f"for decimal commas, and {_R_HINT}"
        )


def _check_title_is_no_header(reading: _Reading) -> None:
    """Rejects a title that could be a header with one name, which also fills just one cell."""
    titles, header = reading.titles, reading.header
    if not titles:
        return
    if header.empty_rows_above:
        has_address = any(map(_ADDRESS.search, header.cells))
        if not has_address and (len(titles) == 1 or not _is_common_name(titles[0].cells[0])):
            return
        title_fix = "remove a title"
    else:
        is_name = _is_common_name(titles[0].cells[0])
        # Many titles end like a name, as "Build status" does, so two words need a second sign.
        needed = 1 + is_name + (is_name and " " not in titles[0].cells[0])
        if _header_signs(header.cells, _sample(reading.rows)) >= needed:
            return
        title_fix = "remove a title" if titles[1:] else "put an empty line below a title"
    raise ValueError(
        f"line {titles[0].line} could be a title, or a header with one name, though line "
        f"{header.line} fills {header.filled} cells; {title_fix}, or else name every column, or "
        f"quote any cell that holds {_SEPARATORS.get(reading.separator, 'the separator')}"
    )


def _check_header_is_no_title(reading: _Reading) -> None:
    """Rejects a header that could be a title of several cells, set apart by an empty row."""
    header, rows = reading.header, reading.rows
    index = next(
        (index for index, row in enumerate(rows[:_SAMPLE_ROWS]) if row.empty_rows_above), None
    )
    if index is None or header.filled < 2:
        return
    rival, below = rows[index], _sample(rows, index + 1)
    signs = _header_signs(header.cells, below or [rival.cells])
    rival_signs = _header_signs(rival.cells, below)
    is_set_apart = index == 0 and below and rival.empty_rows_above > rows[1].empty_rows_above
    if rival_signs > signs or (is_set_apart and rival_signs == signs):
        raise ValueError(
            f"line {header.line} could be the header, or a title above a header on line "
            f"{rival.line}; remove the title, or the empty rows above line {rival.line}"
        )


def _is_common_name(cell: str) -> bool:
    return bool(_COMMON_NAME.fullmatch(cell))


def _header_signs(cells: list[str], below: Sequence[list[str]]) -> int:
    """Counts the signs that a row is a header: common column names, and words above values."""
    if _VALUE.search(next(filter(None, cells))):
        return 0
    signs = 0
    for index, cell in enumerate(cells):
        column = [row[index] for row in below if index < len(row) and row[index]]
        if not cell or _VALUE.search(cell) or cell in column or (below and not column):
            continue
        signs += _is_common_name(cell) + (bool(column) and all(map(_VALUE.search, column)))
    return signs


def _sample(rows: list[_Row], start: int = 0) -> list[list[str]]:
    return [row.cells for row in rows[start : start + _SAMPLE_ROWS]]


def _index_names(names: list[str], width: int, rows: list[_Row]) -> list[str]:
    """Names the index columns, except those that are empty or only count the rows."""
    candidates = (f"index_{number}" if number > 1 else "index" for number in count(1))
    free_names = (name for name in candidates if name not in names)
    columns = ([row.cells[index] for row in rows] for index in range(width))
    return [
        next(free_names) if any(cells) and not _is_row_count(cells) else "" for cells in columns
    ]


def _is_row_count(cells: list[str]) -> bool:
    start = 0 if cells[0] == "0" else 1
    return all(cell == str(number) for number, cell in enumerate(cells, start))


def _check_totals(rows: list[_Row]) -> None:
    """Rejects a last row that is labelled as a total and holds the sum of a column."""
    if len(rows) < 3 or next(filter(None, rows[-1].cells)).lower().rstrip(":") not in _TOTALS:
        return
    for *cells, total in zip(*(row.cells for row in rows), strict=False):
        numbers = [float(cell) for cell in cells if _NUMBER.fullmatch(cell)]
        if len(numbers) > 1 and _NUMBER.fullmatch(total) and isclose(sum(numbers), float(total)):
            raise ValueError(f"line {rows[-1].line} holds the totals of the rows above; remove it")


def _mostly_fits(reading: _Reading) -> bool:
    alike = sum(len(row.cells) == len(reading.header.cells) for row in reading.rows)
    return alike * 2 > len(reading.rows)


def _single_column(rows: list[_Row], separator: str) -> _Reading | None:
    if len(rows) > 1 and re.match(r"#.*\n#|#.*: ", f"{rows[0].cells[0]}\n{rows[1].cells[0]}"):
        raise ValueError(
            f"line {rows[0].line} could be a comment or the header of its one column; remove the "
            "comments, or the # of the header"
        )
    if len(rows) > 2 and rows[1].line - rows[0].line > max(1, rows[2].line - rows[1].line):
        raise ValueError(
            f"line {rows[0].line} could be a title or the header of its one column; remove the "
            "title, or the empty line after the header"
        )
    return _Reading(separator, [], rows[0], rows[1:]) if rows else None


def _split(text: str, separator: str) -> list[_Row]:
    check_table_size(text, separator)
    lines = (match[0] for match in _LINE.finditer(text))
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=True)
    rows: list[_Row] = []
    line, empty_rows = 1, 0
    try:
        for cells in reader:
            row = _Row(line, [cell.strip().replace("\r\n", "\n") for cell in cells], empty_rows)
            empty_rows += 1
            if any(row.cells):
                rows.append(row)
                empty_rows = 0
            if len(rows) > MAX_ITEMS + _MOST_TITLES:
                raise too_many("the table", "rows", MAX_ITEMS)
            line = reader.line_num + 1
    except csv.Error:
        raise ValueError(
            f'the quotes on line {line} do not pair up; within quotes, write " as "", not as \\"'
        ) from None
    return rows


def _column_names(header: _Row) -> list[str]:
    names = header.cells[: max(index for index, name in enumerate(header.cells) if name) + 1]
    for name, times in Counter(filter(None, names)).items():
        if times > 1:
            raise ValueError(f"the header on line {header.line} has '{name}' twice; rename one")
    return names


def without_type_line(text: str) -> str:
    """Empties the `#TYPE` line of Windows PowerShell's Export-Csv, keeping the line numbers."""
    return _TYPE_LINE.sub("", text)


def check_layout(text: str, *, is_table: bool) -> None:
    """Raises ValueError for columns that are separated by spaces."""
    if _SCREEN_TABLE.match(text):
        raise ValueError(
            "it is a table that PowerShell laid out for the screen; write it with Export-Csv, "
            "or write one property with Select-Object -ExpandProperty"
        )
    if _NUMBERED_ROW_WITH_SPACES.match(text) or (
        is_table and _QUOTED_NAMES_WITH_SPACES.match(text)
    ):
        raise ValueError(f"its cells are separated by spaces; {_R_HINT}, and end its name in .csv")


def check_not_pandas(value: Json) -> None:
    """Raises ValueError for a table that `to_json` wrote as one mapping, as it does by default."""
    if not (isinstance(value, dict) and value):
        return
    first = next(iter(value.values()))
    is_by_column = _has_row_numbers(first) and all(
        isinstance(column, dict) and column.keys() == first.keys() for column in value.values()
    )
    if is_by_column:
        raise ValueError(
            "it holds a table by column, as pandas writes by default; write a .json file with "
            'to_json(orient="records"), or add lines=True to that for .jsonl'
        )


def _has_row_numbers(column: Json) -> bool:
    return isinstance(column, dict) and bool(column) and all(map(str.isdecimal, column))
