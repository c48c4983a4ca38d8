"""The timeline, for a terminal."""

from pathlib import Path

from ci_parallel.core.text import printable, to_utf8
from ci_parallel.core.times import format_duration
from ci_parallel.core.values import listing, plural
from ci_parallel.report.timeline.model import directory_of, is_trouble, read_timeline, rows_of
from ci_parallel.report.timeline.outputs import printed_by
from ci_parallel.report.timeline.steps import UNFINISHED
from ci_parallel.report.wording import clipped, describe_counts, visible_lines
from ci_parallel.store.reading import Record
from ci_parallel.system.redaction import Secrets

_WIDTH = 40
_LONGEST_LABEL = 56
_MOST_FAILURES = 10
_LINES_OF_A_FAILURE = 10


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
