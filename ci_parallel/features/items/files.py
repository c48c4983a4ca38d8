"""Reads the items of `for_each: {file: …}`, in the format that the file's extension names.

A malformed file raises ValueError, with the line and a fix. Too many items raise StepError.
"""

import json
import re
from itertools import islice
from pathlib import Path

import yaml

from ci_parallel.core.bounds import MAX_ITEMS, MAX_PLAN_NODES, MAX_TEXT_BYTES
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.values import (
    Json,
    check_json_size,
    check_line_count,
    describe,
    parse_json,
    too_many,
)
from ci_parallel.features.items.tables import (
    check_layout,
    check_not_pandas,
    read_table,
    without_type_line,
)
from ci_parallel.loader.checks import spelling_notice
from ci_parallel.loader.diagnostics import Diagnostics, SourceFile
from ci_parallel.loader.document import UnreadableError, bare, parse_yaml, retyped
from ci_parallel.plan.steps import Items
from ci_parallel.system.files import decode_file, read_bounded

_LINE_END = re.compile(r"\r\n|\r|\n")
# The output of `find . -print0` starts like UTF-16, and would be decoded as that.
_FIND_PRINT0 = re.compile(rb"([^\0])\0\1/")
_FILLED_LINE = re.compile(r"\S[^\r\n]*")


def read_items(path: Path, name: str) -> Items:
    suffix = path.suffix.lower()
    if suffix in (".xlsx", ".xls", ".ods", ".numbers"):
        raise ValueError("it is a spreadsheet; save it as CSV")
    data = read_bounded(path, MAX_TEXT_BYTES)
    if _FIND_PRINT0.match(data):
        raise ValueError("line 1 has NUL characters between its items; write one item on each line")
    text = decode_file(data).removesuffix("\x1a")
    check_line_count(text, "\r\n")
    if "\0" in text:
        line = len(_LINE_END.findall(text, 0, text.index("\0"))) + 1
        raise ValueError(
            f"line {line} has a NUL character, so it is not a text file, or has UTF-16 appended, "
            "as by >> in Windows PowerShell; write all of it as UTF-8, with one item on each line "
            "(in PowerShell, with Add-Content -Encoding UTF8)"
        )
    if suffix == ".json":
        value = _parse_json(text, 1)
        check_not_pandas(value)
        return Items(_as_list(value))
    if suffix in (".jsonl", ".ndjson"):
        check_json_size(text)
        if any(islice(_FILLED_LINE.finditer(text), MAX_ITEMS, None)):
            raise too_many("the text", "items", MAX_ITEMS)
        lines = enumerate(_LINE_END.split(text), 1)
        values = [_parse_json(line, number) for number, line in lines if line.strip()]
        return _only_line(values) if len(values) == 1 else Items(values)
    if suffix in (".yml", ".yaml"):
        return _yaml_items(text, name)
    is_table = suffix in (".csv", ".tsv")
    check_layout(text, is_table=is_table)
    if is_table:
        separator = "\t" if suffix == ".tsv" else ","
        return Items(read_table(without_type_line(text), usual_separator=separator))
    return Items([line.strip() for line in _LINE_END.split(text) if line.strip()])


def _only_line(values: list[Json]) -> Items:
    """Checks a JSON Lines file with one line, which may really be a whole JSON document."""
    check_not_pandas(values[0])
    notice = "its only line is a list, which is one item; for its elements, end the name in .json"
    return Items(values, notice if isinstance(values[0], list) else None)


def _parse_json(text: str, first_line: int) -> Json:
    try:
        return parse_json(text)
    except json.JSONDecodeError as error:
        where = f"line {first_line + error.lineno - 1}, column {error.colno}"
        raise ValueError(f"{where} is not valid JSON: {_cause_of(error)}") from None
    except ValueError as error:  # NaN and the like come with no position
        if "\n" in text.strip():
            raise
        raise ValueError(f"line {first_line}: {error}") from None


def _cause_of(error: json.JSONDecodeError) -> str:
    before, after = error.doc[: error.pos].strip(), error.doc[error.pos :].strip()
    causes = {
        "it is empty; for no items, write [] and set `min_items: 0`": not before and not after,
        "remove the Markdown code fence": after.startswith("```"),
        "JSON has no comments": after.startswith(("//", "/*", "#")),
        "remove the last comma": re.match(r",\s*[\]}]", before[-1:] + after) or after[:1] == ",",
        "a file with one value on each line must end in .jsonl": error.msg == "Extra data",
        "a file that is one list must end in .json": before == "[" and not after,
    }
    return next((cause for cause, holds in causes.items() if holds), error.msg)


def _yaml_items(text: str, name: str) -> Items:
    if _has_too_many_nodes(text):
        raise StepError(
            Code.TOO_LARGE,
            f"it has more than {MAX_PLAN_NODES:,} nodes, which is the limit for YAML; "
            "save it as JSON, JSON Lines or CSV",
        )
    diagnostics = Diagnostics()
    try:
        parsed = parse_yaml(SourceFile(name, text), diagnostics)
    except UnreadableError:
        parsed = None
    if problems := diagnostics.error().diagnostics:
        first = problems[0]
        raise ValueError(f"line {first.span.line + 1}: {first.message}; {first.hint}")
    assert parsed
    if parsed.value is None:
        return Items([])
    tree = retyped(parsed.value, parsed.span, "typed")
    items, notice = _as_list(bare(tree)), spelling_notice(tree, parsed.span)
    return Items(items, notice)


def _has_too_many_nodes(text: str) -> bool:
    """Counts the parser's events, since building the nodes would take many times as long."""
    if len(text) <= MAX_PLAN_NODES:
        return False
    events = yaml.parse(text, Loader=getattr(yaml, "CSafeLoader", yaml.SafeLoader))
    nodes = (event for event in events if isinstance(event, yaml.NodeEvent))
    try:
        return any(islice(nodes, MAX_PLAN_NODES, None))
    except (yaml.YAMLError, UnicodeError):  # `parse_yaml` explains it
        return False


def _as_list(value: Json) -> list[Json]:
    if isinstance(value, list):
        return value
    problem = f"it holds {describe(value)}, not a list"
    if isinstance(value, dict):
        problem += (
            "; for a list within it, write \"{{ ('FILE' | read | fromjson).KEY }}\". pandas writes "
            'a list with orient="records", and PowerShell\'s ConvertTo-Json with -InputObject @(…)'
        )
    raise ValueError(problem)
