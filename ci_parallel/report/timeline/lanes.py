"""Puts the attempts of a timeline's jobs into lanes, and finds its critical path."""

import heapq
from bisect import bisect_right

from ci_parallel.report.timeline.steps import UNFINISHED, AttemptSpan, Row

# The last attempt's start is worked out from two rounded times.
_ROUNDING_SECONDS = 0.002


def start_of(step: Row) -> float:
    return step["end"] if step["start"] is None else step["start"]


def assign_lanes(jobs: list[Row]) -> int:
    """Puts each attempt in the lowest free lane, and returns how many ran at once at the peak."""
    for job in jobs:
        job["spans"] = _spans_of(job)
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    spans = (span for job in jobs for span in job["spans"])
    for span in sorted(spans, key=lambda span: span["start"]):
        while busy and busy[0][0] <= span["start"]:
            heapq.heappush(free, heapq.heappop(busy)[1])
        span["lane"] = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (span["end"], span["lane"]))
    for job in jobs:
        job["lane"] = job["spans"][0]["lane"]
    return len(busy) + len(free)


def _spans_of(job: Row) -> list[AttemptSpan]:
    """Returns a span for each attempt. Between two attempts, the job holds no slot."""
    spans: list[AttemptSpan] = []
    due = start_of(job)
    for retry in job["retries"]:
        start = due if retry["began"] is None or not spans else retry["began"]
        spans.append({"start": min(start, retry["at"]), "end": retry["at"]})
        due = retry["at"] + retry["delay"]
    if spans and "duration_ms" in job:
        # The last attempt may have waited for a slot after its delay.
        due = max(due, job["end"] - job["duration_ms"] / 1000 + _ROUNDING_SECONDS)
    has_ended = job["status"] != UNFINISHED
    if not spans or (
        job["attempts"] > job["retries"][-1]["attempt"] if has_ended else due < job["end"]
    ):
        spans.append({"start": round(min(due, job["end"]), 3), "end": job["end"]})
    return spans


def critical_path(jobs: list[Row]) -> list[str]:
    """Walks back from the last job, each time to the job whose end let the later one start."""
    by_end = sorted(jobs, key=lambda job: job["end"])
    ends = [job["end"] for job in by_end]
    path, position = [], len(by_end) - 1
    while position >= 0:
        path.append(by_end[position]["key"])
        position = bisect_right(ends, start_of(by_end[position]), hi=position) - 1
    return path[::-1]
