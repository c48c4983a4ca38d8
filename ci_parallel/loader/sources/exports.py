"""What R, pandas and PowerShell write by default, where that would read as the wrong items."""

import re

from ci_parallel.core.values import Json

R_HINT = "if R's write.table wrote it, use write.csv"

_TYPE_LINE = re.compile(r"\A#TYPE [^\s,;]+(?=[\r\n])")
# An empty line comes first, and dashes underline the names of the columns.
_SCREEN_TABLE = re.compile(r"\r?\n(?:.*\n){0,5}.*\w.*\n *-++(?: +-++)* *\r?\n")
_QUOTED_NAMES_WITH_SPACES = re.compile(r'"[^"\n]*"(?: "[^"\n]*")++\r?\n')
_NUMBERED_ROW_WITH_SPACES = re.compile(r'"[^"\n]*"(?: "[^"\n]*")*+\r?\n"[0-9]+" [^\s,;|]')


def without_type_line(text: str) -> str:
    """Export-Csv starts with it in Windows PowerShell. Its line break stays, for line numbers."""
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
        raise ValueError(f"its cells are separated by spaces; {R_HINT}, and end its name in .csv")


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
