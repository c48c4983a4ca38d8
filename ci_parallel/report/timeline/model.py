"""A turn log as a timeline: when each job waited and ran, and what went wrong."""

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path

from ci_parallel.core.errors import UsageError
from ci_parallel.core.keys import groups_around, item_keys_in, round_key, rounds_in, step_of_round
from ci_parallel.core.labels import Excerpt, Work, about, label
from ci_parallel.core.results import GROUP_KINDS, Item, Kind
from ci_parallel.core.units import parse_moment
from ci_parallel.report.timeline.steps import UNFINISHED, Steps
from ci_parallel.store.directory import read_heartbeat
from ci_parallel.store.log_records import command_of
from ci_parallel.store.reading import Record, read_turn_log
from ci_parallel.system.logs import log_name
from ci_parallel.system.redaction import Secrets

# The last attempt's start is worked out from two rounded times.
_ROUNDING_SECONDS = 0.002

_SUPERSEDED = {
    "code": "CANCELLED",
    "message": "this is an earlier run: the latest one in this directory never started",
}


# When each job held a slot, how many did at once, and what held up what.


def assign_lanes(jobs: list[Record]) -> int:
    """Each attempt takes the lowest lane that is free, so there are as many lanes as the peak."""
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


def _spans_of(job: Record) -> list[Record]:
    """One for each attempt. Between two, the job holds no slot."""
    spans: list[Record] = []
    due = job["start"]
    for retry in job["retries"]:
        start = due if retry["began"] is None or not spans else retry["began"]
        spans.append({"start": min(start, retry["at"]), "end": retry["at"]})
        due = retry["at"] + retry["delay"]
    if spans and "duration_ms" in job:
        due = job["end"] - job["duration_ms"] / 1000 + _ROUNDING_SECONDS
    has_ended = job["status"] != UNFINISHED
    if not spans or (
        job["attempts"] > job["retries"][-1]["attempt"] if has_ended else due < job["end"]
    ):
        spans.append({"start": round(min(due, job["end"]), 3), "end": job["end"]})
    return spans


def critical_path(jobs: list[Record]) -> list[str]:
    """Back from the last job, each time to the one whose end freed it or its slot."""
    by_end = sorted(jobs, key=lambda job: job["end"])
    ends = [job["end"] for job in by_end]
    path, position = [], len(by_end) - 1
    while position >= 0:
        path.append(by_end[position]["key"])
        position = bisect_right(ends, by_end[position]["start"], hi=position) - 1
    return path[::-1]


# A turn log as a timeline: when each job waited and ran, and what went wrong.


def read_timeline(
    path: Path,
    shorten: Callable[[Record], Record] = lambda record: record,
    secrets: Secrets | None = None,
) -> Record:
    """`path` is a run's directory or its turn log. Times count from its start. Raises UsageError.

    `shorten` is applied to each record as it is read, to keep long strings out of memory.
    """
    try:
        records = map(shorten, read_turn_log(path))
        return timeline_of(records, path, (secrets or Secrets()).excerpt)
    except (KeyError, TypeError, ValueError, AttributeError):
        raise UsageError(f"the turn log in {path} was not written by ci-parallel") from None


def directory_of(path: Path) -> Path:
    return path.parent if path.is_file() else path


def is_trouble(row: Record) -> bool:
    """Whether it failed for good, or was still running when the run ended."""
    if row["status"] == "failed":
        return _is_fatal(row)
    was_stopped = row["status"] == "cancelled" and row.get("reason") in ("timeout", "signal")
    return row["status"] == UNFINISHED or (was_stopped and row["start"] is not None)


def rows_of(timeline: Record) -> list[Record]:
    """The jobs, and the groups that they do not account for, in the order of their start."""
    return sorted(
        [*timeline["jobs"], *(one for one in timeline["groups"] if one["row"])], key=_start
    )


def timeline_of(records: Iterable[Record], path: Path, excerpt: Excerpt) -> Record:
    run: Record = {"status": UNFINISHED, "error": None, "usage": None}
    found, moments = Steps(), []
    has_end = False
    for record in records:
        event, at = record["event"], parse_moment(record["at"]) or 0.0
        if event == "run_superseded":
            run.update(status="superseded", error=_SUPERSEDED)
            continue
        moments.append(at)
        if event == "run_started":
            names = ("run_id", "name", "settings", "mock", "commit", "shard")
            run.update({name: record.get(name) for name in names}, started_at=record["at"])
        elif event == "run_finished":
            run.update({name: record[name] for name in ("status", "error", "usage")})
            run["own_fault"] = record.get("own_fault", False)
            has_end = True
        else:
            found.add(record, at)
    if not moments:
        raise UsageError(f"the turn log in {path} is empty")
    if not has_end:
        found.add_unstarted()
        moments.append(max(read_heartbeat(directory_of(path)) or 0, moments[-1]))
        _add_logs(found.by_key.values(), directory_of(path))
        run["usage"] = _usage_of(found.by_key)
    return run | _figures(run, found, min(moments), max(moments), excerpt)


def _figures(run: Record, found: Steps, zero: float, last: float, excerpt: Excerpt) -> Record:
    steps = found.by_key
    for step in steps.values():
        _make_relative(step, zero, last)
        step["label"] = _label_of(step, steps, excerpt)
    ordered = sorted(steps.values(), key=_start)
    jobs = [step for step in ordered if _is_job(step, steps)]
    groups = [step for step in ordered if not _is_job(step, steps)]
    failed = [step for step in ordered if step["status"] == "failed"]
    for step in failed:
        outer = (steps.get(key, {}) for key in groups_around(step["key"]))
        step["tolerated"] = step.get("tolerated") or any(one.get("tolerated") for one in outer)
        step["superseded"] = not is_counted(step["key"], steps)
    _choose_rows(groups, jobs, failed)
    shows_failure = any(_is_fatal(step) and step.get("row", True) for step in failed)
    if run["status"] == "failed" and (run["own_fault"] or not shows_failure):
        groups.append(_row_for_the_run(run, round(last - zero, 3)))
    ran = [job for job in jobs if job["start"] is not None]
    counts = Counter(_verdict_on(job, steps) for job in jobs if is_counted(job["key"], steps))
    return {
        "seconds": round(last - zero, 3),
        "counts": dict(counts + found.unlisted),
        "unlisted": found.unlisted.total(),
        "lanes": assign_lanes(ran),
        "critical_path": critical_path(ran),
        "jobs": jobs,
        "groups": groups,
        "changes": list(_changes_among(steps)),
    }


def _verdict_on(job: Record, steps: dict[str, Record]) -> str:
    """A job whose last round passed may still fail, by its `until` or its patch."""
    step = step_of_round(job["key"])
    has_failed = step and steps.get(step, {}).get("status") == "failed"
    return "failed" if has_failed else job["status"]


def _start(step: Record) -> float:
    start: float = step["end"] if step["start"] is None else step["start"]
    return start


def _is_fatal(failed: Record) -> bool:
    return not (failed["tolerated"] or failed["superseded"])


def _choose_rows(groups: list[Record], jobs: list[Record], failed: list[Record]) -> None:
    """A group gets one if it was skipped as a whole, or if no row within it tells how it went."""
    explained = {
        key for one in failed if not one["superseded"] for key in groups_around(one["key"])
    }
    with_members = {key for one in (*jobs, *groups) for key in groups_around(one["key"])}
    for group in groups:
        key, status = group["key"], group["status"]
        if status == "failed":
            is_explained = key in explained or group["kind"] == Kind.JOIN
            group["row"] = bool(group.get("own_fault")) or not is_explained
        else:
            group["row"] = status == "skipped" or (
                status != "completed" and key not in with_members
            )


def _row_for_the_run(run: Record, seconds: float) -> Record:
    """For a failure that is no step's, such as the plan's timeout."""
    row = {"key": "", "label": "the run", "kind": Kind.PLAN, "status": "failed", "row": True}
    times: Record = {"ready": None, "start": 0.0, "end": seconds, "retries": []}
    return row | times | {"error": run["error"], "tolerated": False, "superseded": False}


def _label_of(step: Record, steps: dict[str, Record], excerpt: Excerpt) -> str:
    key = step["key"]
    if step.get("about"):
        return label(key, excerpt(step["about"], 500))
    holders = [steps.get(one, {}) for one in item_keys_in(key)]
    items = tuple(Item(0, one["item"], one.get("item_key")) for one in holders if "item" in one)
    first_line = step.get("first_line")
    # The first release wrote no first lines.
    if not (first_line or "item" in step) and key.rpartition("/")[2].startswith("step_"):
        first_line = command_of(step.get("request") or {})
    return label(key, about(Work(step.get("name"), items, first_line), excerpt))


def _add_logs(steps: Iterable[Record], directory: Path) -> None:
    for step in steps:
        if step["status"] == UNFINISHED and (directory / log_name(step["key"])).is_file():
            step["log_file"] = log_name(step["key"])


def _usage_of(steps: dict[str, Record]) -> Record | None:
    """What a run without an end had paid for."""
    usages = [one["usage"] for one in steps.values() if one.get("usage") and _is_job(one, steps)]
    names = ("input_tokens", "output_tokens", "cost_usd")
    known = {name: [one[name] for one in usages if one.get(name) is not None] for name in names}
    return (
        {name: sum(parts) if parts else None for name, parts in known.items()} if usages else None
    )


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
                "label": step["label"],
                "files": step["changes"]["files"],
                "patch_file": step["changes"]["patch_file"],
                "patch": f"left out: {why.splitlines()[0]}" if why else fate,
            }


def _make_relative(step: Record, zero: float, last: float) -> None:
    step["end"] = step["end"] or last
    for holder, name in [
        *((step, name) for name in ("ready", "start", "end")),
        *((one, name) for one in step["retries"] for name in ("at", "began")),
    ]:
        if holder[name] is not None:
            holder[name] = round(max(0, holder[name] - zero), 3)
