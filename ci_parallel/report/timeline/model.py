"""A turn log as a timeline: when each job waited and ran, and what held up what."""

import heapq
from bisect import bisect_right
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ci_parallel.core.errors import UsageError
from ci_parallel.core.keys import round_key, rounds_in
from ci_parallel.core.results import GROUP_KINDS, Kind
from ci_parallel.core.times import parse_moment
from ci_parallel.core.values import Json
from ci_parallel.store.reading import END_EVENTS, Record, read_turn_log

_KEPT = (
    "key",
    "kind",
    "status",
    "name",
    "item",
    "item_key",
    "flaky",
    "cached",
    "duration_ms",
    "own_fault",
    "attempts",
    "error",
    "tolerated",
    "reused",
    "reason",
    "cancelled_by",
    "usage",
    "request",
    "response",
    "stderr",
    "log_file",
    "rounds",
    "changes",
)
# Steps that were cancelled before they started. The rest are only counted.
_MOST_UNSTARTED = 10_000
_SUPERSEDED = {
    "code": "CANCELLED",
    "message": "this is an earlier run: the latest one in this directory never started",
}


def read_timeline(directory: Path, shorten: Callable[[Record], Record] = lambda job: job) -> Record:
    """Times count from the start, and a killed run's jobs are `unfinished`. Raises UsageError.

    `shorten` is applied to each record as it is read, to keep long strings out of memory.
    """
    try:
        return _timeline_of(map(shorten, read_turn_log(directory)), directory)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UsageError(f"the turn log in {directory} was not written by ci-parallel") from None


def _timeline_of(records: Iterable[Record], directory: Path) -> Record:
    run: Record = {"status": "unfinished", "error": None, "usage": None}
    steps: dict[str, Record] = {}
    moments = []
    counts: dict[str, int] = {}
    unstarted_left = _MOST_UNSTARTED
    for record in records:
        event, at = record["event"], parse_moment(record["at"]) or 0.0
        if event == "run_superseded":
            run.update(status="superseded", error=_SUPERSEDED)
            continue
        moments.append(at)
        if event == "items_cancelled":
            counts["cancelled"] = counts.get("cancelled", 0) + record["jobs"]
        elif event == "run_started":
            run.update(
                {name: record.get(name) for name in ("run_id", "name", "settings", "mock")},
                started_at=record["at"],
            )
        elif event == "run_finished":
            run.update({name: record[name] for name in ("status", "error", "usage")})
        elif event == "step_started":
            step = {
                "key": record["key"],
                "kind": record["kind"],
                "status": "unfinished",
                "retries": [],
            }
            steps[record["key"]] = {**step, "ready": at, "start": at, "end": None}
        elif event == "step_retrying" and record["key"] in steps:
            retry = {"at": at, "delay": record["delay"], "error": record["error"]["message"]}
            steps[record["key"]]["retries"].append(retry)
        elif event == "step_cancelled" and record["launched_at"] is None and not unstarted_left:
            counts["cancelled"] = counts.get("cancelled", 0) + (record["kind"] not in GROUP_KINDS)
        elif event in END_EVENTS:
            unstarted_left -= event == "step_cancelled" and record["launched_at"] is None
            _take_end(record, steps)
    if not moments:
        raise UsageError(f"the turn log in {directory} is empty")

    zero, last = min(moments), max(moments)
    for step in steps.values():
        _make_relative(step, zero, last)
    ordered = sorted(
        steps.values(), key=lambda step: step["end"] if step["start"] is None else step["start"]
    )
    jobs = [step for step in ordered if _is_job(step, steps)]
    ran = [job for job in jobs if job["start"] is not None]
    for job in jobs:
        if is_counted(job["key"], steps):
            counts[job["status"]] = counts.get(job["status"], 0) + 1
    return {
        **run,
        "seconds": round(last - zero, 3),
        "counts": counts,
        "lanes": _assign_lanes(ran),
        "critical_path": _critical_path(ran),
        "jobs": jobs,
        "groups": [step for step in ordered if not _is_job(step, steps)],
        "changes": list(_changes_among(steps)),
    }


def _is_job(step: Record, steps: dict[str, Record]) -> bool:
    """A job with rounds is shown as those rounds."""
    return step["kind"] not in GROUP_KINDS and round_key(step["key"], 0) not in steps


def is_counted(key: str, steps: dict[str, Record]) -> bool:
    """Whether it is within no earlier round, and is no run of a `check`."""
    for step_key, index in rounds_in(key):
        step = steps.get(step_key, {})
        if step.get("kind") == Kind.APPLY or round_key(step_key, index + 1) in steps:
            return False
    return True


def _changes_among(steps: dict[str, Record]) -> Iterator[Record]:
    """For each worktree step: its rounds, its files, and what became of its patch."""
    patches = {step.get("name"): step for step in steps.values() if step["kind"] == Kind.PATCH}
    for key, step in steps.items():
        if "changes" in step and "rounds" in step:
            last = patches.get(key, step)
            why = last["error"]["message"] if last.get("error") else last.get("reason")
            fate = "not applied" if last is step else "applied"
            yield {
                "key": key,
                "rounds": step["rounds"],
                "files": step["changes"]["files"],
                "patch": f"left out: {why.splitlines()[0]}" if why else fate,
            }


def _take_end(record: Record, steps: dict[str, Record]) -> None:
    step = steps.setdefault(record["key"], {"retries": []})
    step.update({name: record[name] for name in _KEPT if name in record})
    for name, field in (("ready", "ready_at"), ("start", "launched_at"), ("end", "completed_at")):
        step[name] = parse_moment(record.get(field))
    if record.get("reused"):  # its own times are those of the run that first made it
        step["start"] = step["end"] = parse_moment(record["at"])
    for key in record.get("tolerated_members", ()):
        steps.get(key, {})["tolerated"] = True


def _make_relative(step: Record, zero: float, last: float) -> None:
    step["end"] = step["end"] or last
    for holder, name in [
        *((step, name) for name in ("ready", "start", "end")),
        *((one, "at") for one in step["retries"]),
    ]:
        if holder[name] is not None:
            holder[name] = round(max(0, holder[name] - zero), 3)


def _assign_lanes(jobs: list[Record]) -> int:
    """Each job takes the lowest lane that is free, so there are as many lanes as the peak."""
    busy: list[tuple[float, int]] = []
    free: list[int] = []
    for job in jobs:
        while busy and busy[0][0] <= job["start"]:
            heapq.heappush(free, heapq.heappop(busy)[1])
        job["lane"] = heapq.heappop(free) if free else len(busy)
        heapq.heappush(busy, (job["end"], job["lane"]))
    return len(busy) + len(free)


def _critical_path(jobs: list[Record]) -> list[Json]:
    """Back from the last job, each time to the one whose end freed it or its slot."""
    by_end = sorted(jobs, key=lambda job: job["end"])
    ends = [job["end"] for job in by_end]
    path, position = [], len(by_end) - 1
    while position >= 0:
        path.append(by_end[position]["key"])
        position = bisect_right(ends, by_end[position]["start"], hi=position) - 1
    return path[::-1]
