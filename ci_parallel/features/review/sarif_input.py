"""Reads the SARIF that a linter prints, as findings."""

import os
import re
from collections.abc import Callable, Iterator
from contextlib import suppress
from functools import cache
from itertools import accumulate
from pathlib import Path
from urllib.parse import unquote, urljoin, urlsplit

from msgspec import Struct

from ci_parallel.core.results import SEVERITIES
from ci_parallel.core.values import Json, parse_json, to_text
from ci_parallel.system.files import read_text_file

_NOTIFICATIONS = ("toolConfigurationNotifications", "toolExecutionNotifications")
_PLACEHOLDER = re.compile(r"\{(\d+)\}|([{}])\2")
# Tools count such a character as one column or as two, and do not say which.
_OF_UNCERTAIN_WIDTH = re.compile("[\U00010000-\U0010ffff]")
# Some tools end a line at one of these, and git does not.
_OTHER_LINE_BREAK = re.compile("\r(?!\n)|[\u2028\u2029]")
# With these rules, ruff, flake8, pylint and golangci-lint say that they could not check a file.
_UNCHECKED_FILE = {"E902", "E999", "invalid-syntax", "syntax-error", "E0001", "typecheck"}
# Unless its rule E902 is on, ruff says this only on stderr.
_FAILED_TO_LINT = re.compile(r"^warning: Failed to lint (.+?): (.+)", re.MULTILINE)


class ToolReport(Struct):
    findings: list[Json]
    # What the tool says about its own run. With an error, it has not looked at everything.
    errors: list[str]
    warnings: list[str]


def sarif_in(text: str) -> Json:
    """Returns None if the text is not SARIF. golangci-lint prints statistics after it."""
    with suppress(ValueError):
        document = parse_json(text[: text.rfind("}") + 1])
        if isinstance(document, dict) and "runs" in document and "findings" not in document:
            return document
    return None


def read_sarif(document: Json, stderr: str, root: Path, directory: Path) -> ToolReport:
    """`root` is the workspace, and `directory` where the tool ran. Blocks. Raises ValueError."""
    report = ToolReport([], [], [])
    try:
        for run in document["runs"] or [{}]:
            _Run(run, root, directory).add_to(report)
        unread = [_unread_file(*match) for match in _FAILED_TO_LINT.findall(stderr)]
        _Run({"results": unread}, root, directory).add_to(report)
    except (LookupError, TypeError, AttributeError, ValueError) as error:
        raise ValueError(f"it is not valid SARIF ({type(error).__name__}: {error})") from None
    return report


def _unread_file(path: str, why: str) -> Json:
    place = {"physicalLocation": {"artifactLocation": {"uri": path}}}
    return {"level": "error", "message": {"text": f"not linted: {why}"}, "locations": [place]}


class _Run:
    def __init__(self, run: Json, root: Path, directory: Path) -> None:
        self._run = run
        self._root = root
        self._directory = directory
        tool = run.get("tool", {})
        self._driver_rules = tool.get("driver", {}).get("rules") or []
        extensions = (rule for part in tool.get("extensions", ()) for rule in part.get("rules", ()))
        self._rules = {rule["id"]: rule for rule in (*extensions, *self._driver_rules)}
        self._path_of: Callable[[str], str] = cache(self._find)
        self._lines_of: Callable[[str], list[str]] = cache(self._read_lines)
        self._has_lines_of_git: Callable[[str], bool] = cache(self._counts_lines_as_git)

    def add_to(self, report: ToolReport) -> None:
        for invocation in self._run.get("invocations", ()):
            notes = [note for key in _NOTIFICATIONS for note in invocation.get(key, ())]
            errors = [self._said_in(note) for note in notes if note.get("level") == "error"]
            if invocation.get("executionSuccessful") is False and not errors:
                errors = [*map(self._said_in, notes)] or ["its run was not successful"]
            report.errors += errors
            report.warnings += (
                self._said_in(note) for note in notes if note.get("level") == "warning"
            )
        # An empty list says that nothing was found, and none that nothing was looked at.
        if self._run.get("results") is None:
            report.errors.append("its SARIF has no `results`")
        report.findings += map(self._finding, filter(_counts, self._run.get("results") or ()))

    def _said_in(self, notification: Json) -> str:
        path, _ = self._place_of(notification)
        return ": ".join(filter(None, (path, _message_in(notification, {}))))

    def _finding(self, result: Json) -> Json:
        rule_id, index = (
            result.get("ruleId") or result.get("rule", {}).get("id"),
            result.get("ruleIndex", -1),
        )
        rule = self._rules.get(rule_id) or dict(enumerate(self._driver_rules)).get(index, {})
        level = result.get("level") or rule.get("defaultConfiguration", {}).get("level", "warning")
        path, region = self._place_of(result)
        line = max(1, int(region.get("startLine", 1)))
        # A region that ends at the start of a line has nothing of that line.
        last = max(line, int(region.get("endLine", line)) - (region.get("endColumn") == 1))
        name = rule_id or rule.get("id")
        has_lines = bool(path and "startLine" in region and self._has_lines_of_git(path))
        finding = {
            "path": path,
            "line": line,
            "end_line": last if last > line else None,
            "severity": level if level in SEVERITIES else "note",
            "message": _message_in(result, rule) + (f" ({name})" if name else ""),
            "suggestion": self._suggestion(result, path, line, last)
            if path and has_lines
            else None,
            "whole_file": True if not has_lines or name in _UNCHECKED_FILE else None,
        }
        return {key: value for key, value in finding.items() if value is not None}

    def _place_of(self, holder: Json) -> tuple[str | None, Json]:
        location = (holder.get("locations") or [{}])[0].get("physicalLocation", {})
        return self._path_in(location.get("artifactLocation", {})), location.get("region", {})

    def _path_in(self, location: Json) -> str | None:
        if "uri" not in location and "index" in location:
            location = self._run["artifacts"][location["index"]]["location"]
        base = self._run.get("originalUriBaseIds", {}).get(location.get("uriBaseId"), {})
        uri = location.get("uri")
        return uri and self._path_of(urljoin(base["uri"], uri) if "uri" in base else uri)

    def _find(self, uri: str) -> str:
        """Some tools encode a relative path as a URI, and some do not."""
        names = [unquote(urlsplit(uri).path)] if uri.startswith("file:") else [uri, unquote(uri)]
        paths = [base / name for base in (self._directory, self._root) for name in names]
        path = next(filter(os.path.lexists, paths), paths[0])
        return os.path.relpath(Path(os.path.realpath(path.parent), path.name), self._root)

    def _read_lines(self, path: str) -> list[str]:
        with suppress(OSError, ValueError):
            if not path.startswith("../") and (self._root / path).is_file():
                return re.findall(r".*\n|.+", read_text_file(self._root / path))
        return []

    def _counts_lines_as_git(self, path: str) -> bool:
        """In a notebook, tools count the lines of each cell."""
        lines = self._lines_of(path)
        return not (path.endswith(".ipynb") or any(map(_OTHER_LINE_BREAK.search, lines)))

    def _suggestion(self, result: Json, path: str, first: int, last: int) -> str | None:
        """Applies the first fix to the finding's lines, if it changes nothing outside them."""
        changes = (result.get("fixes") or [{}])[0].get("artifactChanges", ())
        if len(changes) != 1 or self._path_in(changes[0]["artifactLocation"]) != path:
            return None
        lines = self._lines_of(path)[first - 1 : last]
        text = "".join(lines)
        spans = list(_spans_in(changes[0]["replacements"], lines, first))
        if not lines or len(spans) < len(changes[0]["replacements"]):
            return None
        if _OF_UNCERTAIN_WIDTH.search(text):
            return None
        for start, end, inserted in sorted(spans, reverse=True):
            text = text[:start] + inserted + text[end:]
        joins_next_line = text and lines[-1].endswith("\n") and not text.endswith("\n")
        return None if joins_next_line else text


def _spans_in(replacements: Json, lines: list[str], first: int) -> Iterator[tuple[int, int, str]]:
    """Yields those replacements that are within the lines, with their offsets there."""
    starts = dict(enumerate(accumulate(map(len, lines), initial=0), first))
    for replacement in replacements:
        region = replacement["deletedRegion"]
        start_line = region.get("startLine")
        end_line = region.get("endLine", start_line)
        if start_line in starts and end_line in starts and "endColumn" in region:
            start = starts[start_line] + region.get("startColumn", 1) - 1
            end = starts[end_line] + region["endColumn"] - 1
            if start <= end <= starts[first + len(lines)]:
                yield start, end, replacement.get("insertedContent", {}).get("text", "")


def _counts(result: Json) -> bool:
    """ESLint and semgrep also list what a comment in the code has turned off."""
    statuses = (entry.get("status", "accepted") for entry in result.get("suppressions") or ())
    is_problem = result.get("kind") not in ("pass", "notApplicable")
    return is_problem and "accepted" not in statuses and result.get("baselineState") != "absent"


def _message_in(holder: Json, rule: Json) -> str:
    message = holder.get("message", {})
    text = message.get("text") or rule.get("messageStrings", {}).get(message.get("id"), {}).get(
        "text"
    )
    arguments = dict(enumerate(message.get("arguments", ())))
    # Tools that have no arguments do not double their braces.
    if not arguments:
        return to_text(text or "")
    return _PLACEHOLDER.sub(
        lambda match: match[2] or to_text(arguments.get(int(match[1]), match[0])), text or ""
    )
