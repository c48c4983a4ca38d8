"""The timeline, for a terminal."""

from ci_parallel.core.text import printable
from ci_parallel.core.times import format_duration
from ci_parallel.core.values import listing, plural
from ci_parallel.report.wording import describe_counts
from ci_parallel.store.reading import Record

_WIDTH = 40
_LONGEST_KEY = 48


def timeline_text(timeline: Record) -> str:
    jobs, seconds = timeline["jobs"], timeline["seconds"]
    critical = set(timeline["critical_path"])
    width = min(_LONGEST_KEY, max((len(job["key"]) for job in jobs), default=0))
    lines = [
        f"{timeline.get('name') or 'run'}: {timeline['status']} after {format_duration(seconds)}; "
        f"{describe_counts(timeline['counts'])}; {plural(timeline['lanes'], 'lane')}"
        + "; a mock run"
        * bool(timeline.get("mock")),
        "",
    ]
    for job in jobs:
        mark = "*" if job["key"] in critical else " "
        lines.append(
            f"{mark} {job['key']:<{width}} |{_bar(job, seconds or 1)}| "
            f"{job['status']:<10} {_about(job)}"
        )
    lines += ["", "· queued   █ running   * on the critical path"]
    if critical:
        lines.append(f"critical path: {listing(timeline['critical_path'], most=12)}")
    if timeline["changes"]:
        lines += ["", *map(_describe_changes, timeline["changes"])]
    if timeline["error"]:
        lines.append(f"error: {timeline['error']['message']}")
    return printable("\n".join(line.rstrip() for line in lines))


def _describe_changes(step: Record) -> str:
    files = listing(step["files"]) or "nothing"
    return f"{step['key']}: {plural(step['rounds'], 'round')}; changed {files}; {step['patch']}"


def _bar(job: Record, seconds: float) -> str:
    def column(moment: float) -> int:
        return min(_WIDTH - 1, int(moment / seconds * _WIDTH))

    start = column(job["end"] if job["start"] is None else job["start"])
    ready = start if job["ready"] is None else min(start, column(job["ready"]))
    running = 0 if job["start"] is None else max(1, round(job["end"] / seconds * _WIDTH) - start)
    return (" " * ready + "·" * (start - ready) + "█" * running).ljust(_WIDTH)


def _about(job: Record) -> str:
    parts = [] if job["start"] is None else [format_duration(job["end"] - job["start"])]
    if (
        job["start"] is not None
        and job["ready"] is not None
        and job["start"] - job["ready"] >= 0.05
    ):
        parts.append(f"queued {format_duration(job['start'] - job['ready'])}")
    if job["retries"]:
        parts.append(plural(len(job["retries"]) + 1, "attempt"))
    parts += [word for word in ("reused", "cached", "tolerated") if job.get(word)]
    if why := job["error"]["message"] if job.get("error") else job.get("reason"):
        parts.append(why.partition("\n")[0][:120])
    return ", ".join(parts)
