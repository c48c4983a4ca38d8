"""The timeline as text for a terminal, and as one HTML page that needs no network."""

from importlib.resources import files
from pathlib import Path

from ci_parallel.core.keys import item_keys_in
from ci_parallel.core.text import printable, to_utf8
from ci_parallel.core.units import format_duration
from ci_parallel.core.values import Json, dumps, listing, plural, to_text
from ci_parallel.report.timeline.model import directory_of, is_trouble, read_timeline, rows_of
from ci_parallel.report.timeline.steps import UNFINISHED, attempts_in, both_ends, printed_by
from ci_parallel.report.wording import clipped, describe_counts, visible_lines
from ci_parallel.store.reading import Record, count_steps
from ci_parallel.system.redaction import Secrets

_WIDTH = 40
_LONGEST_LABEL = 56
_MOST_FAILURES = 10
_LINES_OF_A_FAILURE = 10

# In characters. They are shared out, so that the page of a huge run still opens at once.
_FOR_FAILURES = 8_000_000
_FOR_THE_REST = 4_000_000
_MOST_FOR_A_FAILURE = 400_000
_MOST_FOR_ANOTHER = 100_000
_LEAST = 200
# Items are searched.
_LEAST_FOR_AN_ITEM = 1000
_SCRIPTS = ("format.js", "ansi.js", "chart.js", "list.js", "details.js", "main.js")


# The timeline, for a terminal.


def timeline_text(path: Path, secrets: Secrets) -> str:
    """Raises UsageError."""
    timeline = read_timeline(path, secrets=secrets)
    rows, seconds = rows_of(timeline), timeline["seconds"]
    critical = set(timeline["critical_path"])
    width = min(_LONGEST_LABEL, max((len(row["label"]) for row in rows), default=0))
    lines = [_heading(timeline), ""]
    for row in rows:
        mark = "*" if row["key"] in critical else " "
        bar = _bar(row, seconds or 1)
        lines.append(
            f"{mark} {_fitted(row['label'], width)} |{bar}| {_status_of(row):<10} {_about(row)}"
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
    if timeline["error"]:
        lines += ["", f"error: {timeline['error']['message']}"]
    elif timeline["status"] == UNFINISHED:
        lines += ["", "The run was killed, or is still running."]
    return printable("\n".join(line.rstrip() for line in lines))


def _heading(timeline: Record) -> str:
    name, status = timeline.get("name") or "run", timeline["status"]
    count = sum(_status_of(job) == "tolerated" for job in timeline["jobs"])
    counts = describe_counts(timeline["counts"]) + f" ({count:,} tolerated)" * bool(count)
    return (
        f"{name}: {status} after {format_duration(timeline['seconds'])}; "
        f"{counts}; {plural(timeline['lanes'], 'lane')}"
        + "; a mock run"
        * bool(timeline.get("mock"))
    )


def _status_of(row: Record) -> str:
    return next((word for word in ("superseded", "tolerated") if row.get(word)), row["status"])


def _fitted(label: str, width: int) -> str:
    return label.ljust(width) if len(label) <= width else f"{label[:24]}…{label[25 - width :]}"


def _last_lines(row: Record, directory: Path, secrets: Secrets) -> list[str]:
    log, printed = row.get("log_file"), printed_by(row, directory, 16_000, secrets)[-1:]
    text = "\n".join(printed or filter(None, (row.get("response"), row.get("stderr")))).rstrip()
    lines = visible_lines(to_utf8(text))[-_LINES_OF_A_FAILURE:] if text else []
    facts = [f"  runs {row['command']}"] if row["status"] == UNFINISHED and "command" in row else []
    facts += [
        *(f"  | {clipped(line)}" for line in lines),
        *([f"  log {directory / log}"] if log else []),
    ]
    return ["", f"{row['status']} {row['label']}", *facts] if facts else []


def _describe_changes(step: Record) -> str:
    files = listing(step["files"]) or "nothing"
    return f"{step['label']}: {plural(step['rounds'], 'round')}; changed {files}; {step['patch']}"


def _bar(job: Record, seconds: float) -> str:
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


def _about(job: Record) -> str:
    least = "at least " * (job["status"] == UNFINISHED)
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
    if why := job["error"]["message"] if job.get("error") else job.get("reason"):
        parts.append(why.partition("\n")[0][:120].removesuffix(":"))
    return ", ".join(parts)


# The timeline as one HTML page that needs no network.


def timeline_page(path: Path, secrets: Secrets, *, is_beside_logs: bool = False) -> str:
    """Its links are relative if it `is_beside_logs`. Raises UsageError."""
    texts = _Texts(path, secrets)
    timeline = read_timeline(path, texts.shorten, secrets)
    rows = list(map(texts.with_output, rows_of(timeline)))
    items = {one["key"]: one["item"] for one in timeline["groups"] if "item" in one}
    for row in rows if items else ():
        if around := [items[key] for key in item_keys_in(row["key"]) if key in items]:
            row["outer_item"] = both_ends("\n".join(around), _LEAST_FOR_AN_ITEM)
    texts.add_patches(timeline["changes"])
    base = "" if is_beside_logs else f"{directory_of(path).resolve().as_uri()}/"
    shown = {name: value for name, value in timeline.items() if name not in ("jobs", "groups")}
    # No text may close the script element that it stands in, or be a workflow command.
    data = dumps({**shown, "rows": rows, "base": base}).decode()
    data = data.replace("<", "\\u003c").replace("#", "\\u0023")
    assets = files("ci_parallel.report.timeline") / "assets"
    script = "\n".join((assets / name).read_text("utf-8") for name in _SCRIPTS)
    html = (assets / "page.html").read_text("utf-8")
    html = html.replace("/* style */", (assets / "page.css").read_text("utf-8"))
    return html.replace("/* script */", script).replace("/* data */", data)


class _Texts:
    """Masks each text again, and cuts it to its share of the page."""

    def __init__(self, path: Path, secrets: Secrets) -> None:
        self._directory = directory_of(path)
        self._secrets = secrets
        started, failed = count_steps(path)
        self._usual = min(_MOST_FOR_ANOTHER, max(_LEAST, _FOR_THE_REST // (2 * started or 1)))
        # Jobs that never ended count as failures. There are seldom more than 32.
        self._for_a_failure = min(_MOST_FOR_A_FAILURE, max(_LEAST, _FOR_FAILURES // (failed + 32)))

    def shorten(self, record: Record) -> Record:
        most = self._room_for(record)
        for name in (
            "name",
            "response",
            "stderr",
            "item_key",
            "cache_miss",
            "command",
            "first_line",
        ):
            if record.get(name) is not None:
                record[name] = self._shown(record[name], most)
        if "item" in record:
            record["item"] = self._shown(record["item"], max(most, _LEAST_FOR_AN_ITEM))
        if request := record.get("request"):
            record["request"] = {name: self._shown(one, most) for name, one in request.items()}
        if error := record.get("error"):
            error["message"] = self._shown(error["message"], self._for_a_failure)
        if changes := record.get("changes"):
            changes["files"] = list(map(self._secrets.redact, changes["files"]))
        return record

    def with_output(self, row: Record) -> Record:
        """Only the log has both streams in their order, and the earlier attempts."""
        is_plain = row["status"] == "completed" and not (row["retries"] or row.get("stderr"))
        row["is_trouble"] = is_trouble(row)
        if row["kind"] != "http" and not is_plain:
            row["printed"] = printed_by(row, self._directory, self._room_for(row), self._secrets)
        if row.get("printed") and row["kind"] == "run":
            row["response"] = row["stderr"] = None
        return row

    def add_patches(self, changes: list[Record]) -> None:
        most = min(_MOST_FOR_A_FAILURE, max(_LEAST, _FOR_THE_REST // (len(changes) or 1)))
        for one in filter(lambda one: one["patch_file"], changes):
            one["diff"] = "".join(
                attempts_in(self._directory, one["patch_file"], 1, most, self._secrets)
            )

    def _room_for(self, step: Record) -> int:
        has_failed = step.get("status") in ("failed", UNFINISHED) or step.get("is_trouble")
        return max(self._usual, self._for_a_failure) if has_failed else self._usual

    def _shown(self, value: Json, most: int) -> str:
        return both_ends(self._secrets.redact(to_text(value)), most)
