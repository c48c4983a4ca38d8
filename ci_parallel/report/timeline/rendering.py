"""The timeline as text for a terminal, and as one HTML page that needs no network."""

import mmap
import os
from collections.abc import Iterator
from contextlib import suppress
from importlib.resources import files
from pathlib import Path
from typing import cast
from urllib.parse import quote

from ci_parallel.core.keys import item_keys_in
from ci_parallel.core.results import Finding, Kind
from ci_parallel.core.text import printable, to_utf8
from ci_parallel.core.units import format_duration
from ci_parallel.core.values import Json, dumps, listing, plural, to_text
from ci_parallel.report.timeline.model import (
    PatchRow,
    Timeline,
    directory_of,
    is_trouble,
    read_timeline,
    rows_of,
)
from ci_parallel.report.timeline.steps import UNFINISHED, Row
from ci_parallel.report.wording import clipped, visible_lines
from ci_parallel.store.directory import turn_log_in
from ci_parallel.store.encoder import elided
from ci_parallel.store.log_records import LogRecord, is_end
from ci_parallel.store.reading import count_steps
from ci_parallel.system.logs import NEXT_ATTEMPT
from ci_parallel.system.redaction import Secrets

_WIDTH = 40
_LONGEST_LABEL = 56
_MOST_FAILURES = 10
_LINES_OF_A_FAILURE = 10

# The page's budgets in characters. Its rows share them, so that a huge run still opens at once.
_FOR_FAILURES = 8_000_000
_FOR_THE_REST = 4_000_000
_MOST_FOR_A_FAILURE = 400_000
_MOST_FOR_ANOTHER = 100_000
_LEAST = 200
# An item gets more, since the page's search looks in it.
_LEAST_FOR_AN_ITEM = 1000
# A text that is cut keeps more of its end, since that is where a failure is explained.
_SHARE_OF_START = 0.25
_LONG_FIELDS = (
    "name",
    "response",
    "stderr",
    "item_key",
    "item_name",
    "cache_miss",
    "command",
    "first_line",
)
_SCRIPTS = ("format.js", "ansi.js", "chart.js", "list.js", "details.js", "main.js")


def timeline_text(path: Path, secrets: Secrets) -> str:
    """Draws the run in `path` for a terminal. Raises UsageError."""
    timeline = read_timeline(path, secrets=secrets)
    rows, seconds = rows_of(timeline), timeline["seconds"]
    critical = set(timeline["critical_path"])
    width = min(_LONGEST_LABEL, max((len(row["label"]) for row in rows), default=0))
    lines = [_heading(timeline), ""]
    for row in rows:
        mark = "*" if row["key"] in critical else " "
        bar = _bar(row, seconds or 1)
        lines.append(
            f"{mark} {_fitted(row['label'], width)} |{bar}| {_status_of(row):<10} {_details(row)}"
        )
    if timeline["unlisted"]:
        lines.append(f"  and {timeline['unlisted']:,} more that never started")
    lines += ["", "· waiting   █ running   * on the critical path"]
    if critical:
        lines.append(f"critical path: {listing(timeline['critical_path'], most=12)}")
    if timeline["changes"]:
        lines += ["", *map(_describe_changes, timeline["changes"])]
    for row in list(filter(is_trouble, rows))[:_MOST_FAILURES]:
        lines += _last_lines(row, directory_of(path), secrets)
    if error := timeline["error"]:
        lines += ["", f"error: {error['message']}"]
    elif timeline["status"] == UNFINISHED:
        lines += ["", "The run was killed, or is still running."]
    return printable("\n".join(line.rstrip() for line in lines))


def _heading(timeline: Timeline) -> str:
    figures, lanes = "; ".join(timeline["figures"]), plural(timeline["lanes"], "lane")
    return f"{timeline.get('name') or 'run'}: {timeline['status']} {figures}; {lanes}"


def _status_of(row: Row) -> str:
    if row["kind"] == Kind.PATCH and row["status"] in ("completed", "failed"):
        return "left out" if row.get("error") else "applied"
    if "rejection" in row:
        return "rejected"
    return next((word for word in ("superseded", "tolerated") if row.get(word)), row["status"])


def _fitted(label: str, width: int) -> str:
    return label.ljust(width) if len(label) <= width else f"{label[:24]}…{label[25 - width :]}"


def _last_lines(row: Row, directory: Path, secrets: Secrets) -> list[str]:
    log, printed = row.get("log_file"), _printed_by(row, directory, 16_000, secrets)[-1:]
    text = "\n".join(printed or filter(None, (row.get("response"), row.get("stderr")))).rstrip()
    lines = visible_lines(to_utf8(text))[-_LINES_OF_A_FAILURE:] if text else []
    command = row.get("command", "").strip().replace("\n", "\n       ")
    facts = [f"  runs {command}"] if row["status"] == UNFINISHED and command else []
    facts += [
        *(f"  | {clipped(line)}" for line in lines),
        *([f"  log {directory / log}"] if log else []),
    ]
    return ["", f"{row['status']} {row['label']}", *facts] if facts else []


def _describe_changes(step: PatchRow) -> str:
    files = listing(step["files"]) or "nothing"
    return f"{step['label']}: {plural(step['rounds'], 'round')}; changed {files}; {step['patch']}"


def _bar(job: Row, seconds: float) -> str:
    def column(moment: float) -> int:
        return min(_WIDTH - 1, int(moment / seconds * _WIDTH))

    cells = [" "] * _WIDTH
    if job["ready"] is not None:
        waits = range(column(job["ready"]), column(job["end"]))
        cells[waits.start : waits.stop] = "·" * len(waits)
    for span in job.get("spans", ()):
        first = column(span["start"])
        length = max(1, round(span["end"] / seconds * _WIDTH) - first)
        cells[first : first + length] = "█" * length
    return "".join(cells)


def _details(job: Row) -> str:
    least = "at least " if job["status"] == UNFINISHED else ""
    parts = [] if job["start"] is None else [least + format_duration(job["end"] - job["start"])]
    if (
        job["start"] is not None
        and job["ready"] is not None
        and job["start"] - job["ready"] >= 0.05
    ):
        parts.append(f"queued {format_duration(job['start'] - job['ready'])}")
    if job["retries"] and job["status"] == UNFINISHED:
        parts.append(plural(len(job["retries"]), "failed attempt"))
    elif job["retries"]:
        parts.append(plural(len(job["retries"]) + 1, "attempt"))
    parts += [word for word in ("reused", "cached", "flaky") if job.get(word)]
    error = job.get("error") or job.get("rejection")
    if why := error["message"] if error else job.get("reason"):
        parts.append(why.partition("\n")[0][:120].removesuffix(":"))
    return ", ".join(parts)


def timeline_page(path: Path, secrets: Secrets, saved_in: Path) -> str:
    """Makes the HTML page, for the directory that it will be in. Raises UsageError."""
    texts = _PageTexts(path, secrets)
    timeline = read_timeline(path, texts.shorten, secrets)
    rows = list(map(texts.with_output, rows_of(timeline)))
    items = {group["key"]: group["item"] for group in timeline["groups"] if "item" in group}
    for row in rows if items else ():
        if around := [items[key] for key in item_keys_in(row["key"]) if key in items]:
            row["outer_item"] = _both_ends("\n".join(around), _LEAST_FOR_AN_ITEM)
    texts.add_patches(timeline["changes"])
    directory = directory_of(path).resolve()
    relative = os.path.relpath(directory, saved_in.resolve())
    # A page that is served cannot link to a file, and one that is opened as a file may have moved.
    bases = {"served": f"{quote(relative)}/", "file": f"{directory.as_uri()}/"}
    bases = dict.fromkeys(bases, "") if relative == "." else bases
    shown = {name: value for name, value in timeline.items() if name not in ("jobs", "groups")}
    # No text may close the script element that it stands in, or be a workflow command.
    data = dumps({**shown, "rows": rows, "bases": bases}).decode()
    data = data.replace("<", "\\u003c").replace("#", "\\u0023")
    assets = files("ci_parallel.report.timeline") / "assets"
    script = "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS)
    html = (assets / "page.html").read_text("utf-8")
    html = html.replace("/* style */", (assets / "page.css").read_text("utf-8"))
    return html.replace("/* script */", script).replace("/* data */", data)


class _PageTexts:
    """Masks each text again, and cuts it to its share of the page."""

    def __init__(self, path: Path, secrets: Secrets) -> None:
        self._directory = directory_of(path)
        self._secrets = secrets
        started, failed = count_steps(turn_log_in(path))
        self._usual = min(_MOST_FOR_ANOTHER, max(_LEAST, _FOR_THE_REST // (2 * started or 1)))
        # Jobs that never ended count as failures. There are seldom more than 32.
        self._for_a_failure = min(_MOST_FOR_A_FAILURE, max(_LEAST, _FOR_FAILURES // (failed + 32)))

    def shorten(self, record: LogRecord) -> LogRecord:
        most = self._room_for(has_failed=record["event"] == "step_failed")
        # Several types of line have each of these fields, and any of them may be long.
        fields = cast(dict[str, Json], record)
        if fields.get("kind") == Kind.FINDINGS and fields.get("output"):
            findings = (Finding(**entry) for entry in fields["output"])
            fields["response"] = "\n".join(
                f"{one.severity} {one.place}: {one.message}" for one in findings
            )
        for name in _LONG_FIELDS:
            if fields.get(name) is not None:
                fields[name] = self._shown(fields[name], most)
        if "item" in fields:
            fields["item"] = self._shown(fields["item"], max(most, _LEAST_FOR_AN_ITEM))
        if error := fields.get("error"):
            error["message"] = self._shown(error["message"], self._for_a_failure)
        if is_end(record):
            if request := record.get("request"):
                record["request"] = {name: self._shown(request[name], most) for name in request}
            if changes := record.get("changes"):
                changes["files"] = list(map(self._secrets.redact, changes["files"]))
        return record

    def with_output(self, row: Row) -> Row:
        """Adds the job's log, which alone has both streams in order and the earlier attempts."""
        is_plain = row["status"] == "completed" and not (row["retries"] or row.get("stderr"))
        row["is_trouble"] = is_trouble(row)
        if row["kind"] != "http" and not is_plain:
            most = self._room_for(has_failed=row["status"] == "failed" or row["is_trouble"])
            row["printed"] = _printed_by(row, self._directory, most, self._secrets)
        if row.get("printed") and row["kind"] == "run":
            row["response"] = row["stderr"] = None
        return row

    def add_patches(self, changes: list[PatchRow]) -> None:
        most = min(_MOST_FOR_A_FAILURE, max(_LEAST, _FOR_THE_REST // (len(changes) or 1)))
        for step in changes:
            if name := step["patch_file"]:
                step["diff"] = "".join(_attempts_in(self._directory, name, 1, most, self._secrets))

    def _room_for(self, *, has_failed: bool) -> int:
        return max(self._usual, self._for_a_failure) if has_failed else self._usual

    def _shown(self, value: Json, most: int) -> str:
        return _both_ends(self._secrets.redact(to_text(value)), most)


def _both_ends(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    start = int(most * _SHARE_OF_START)
    return elided(text[:start], len(text) - most, text[start - most :], "characters")


def _printed_by(row: Row, directory: Path, most: int, secrets: Secrets) -> list[str]:
    """Reads what each attempt printed. Returns nothing if the record is the better source."""
    if not row.get("log_file"):
        return []
    texts = _attempts_in(directory, row["log_file"], len(row["retries"]) + 1, most, secrets)
    # Only the record masks a secret that colour codes break up.
    return [] if row.get("redacted") and any("\x1b" in text for text in texts) else texts


def _attempts_in(directory: Path, name: str, count: int, most: int, secrets: Secrets) -> list[str]:
    """Reads a file as at most `count` attempts' texts. Returns nothing if the file is missing."""
    path = directory / name
    with suppress(OSError, ValueError):
        # The name comes from the turn log, and a page must not publish some other file.
        if path.resolve().is_relative_to(directory.resolve()) and path.is_file():
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                spans = list(_byte_ranges(data, count))
                return [_ends_of(data, *span, most // len(spans), secrets) for span in spans]
    return []


def _byte_ranges(data: mmap.mmap, count: int) -> Iterator[tuple[int, int]]:
    start = 0
    for _ in range(count - 1):
        if (end := data.find(NEXT_ATTEMPT, start)) < 0:
            break
        yield start, end
        start = end + len(NEXT_ATTEMPT)
    yield start, len(data)


def _ends_of(data: mmap.mmap, start: int, end: int, most: int, secrets: Secrets) -> str:
    def part(first: int, last: int) -> str:
        margin = min(first, secrets.longest)
        around = data[first - margin : last + secrets.longest]
        data_shown = secrets.redact_part(around, margin, margin + last - first)
        return secrets.redact(data_shown.decode(errors="replace"))

    if end - start <= most:
        return part(start, end)
    size = int(most * _SHARE_OF_START)
    return elided(part(start, start + size), end - start - most, part(end - most + size, end))
