"""A turn log as a timeline: when each job waited and ran, and what went wrong."""

import heapq
from bisect import bisect_right
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NotRequired, TypedDict, TypeVar

from ci_parallel.core.errors import UsageError
from ci_parallel.core.keys import groups_around, item_keys_in, round_key, rounds_in, step_of_round
from ci_parallel.core.labels import Excerpt, about, label
from ci_parallel.core.results import GROUP_KINDS, Item, Kind, Work
from ci_parallel.core.units import parse_moment
from ci_parallel.core.values import Json
from ci_parallel.report.timeline.steps import UNFINISHED, AttemptSpan, Row, RowCollector
from ci_parallel.store.directory import read_heartbeat, turn_log_in
from ci_parallel.store.log_records import LogRecord, ShardRecord
from ci_parallel.store.reading import read_turn_log
from ci_parallel.store.record import ErrorRecord, UsageRecord
from ci_parallel.system.logs import log_name
from ci_parallel.system.redaction import Secrets

_Number = TypeVar("_Number", int, float)

# The last attempt's start is worked out from two rounded times.
_ROUNDING_SECONDS = 0.002

_SUPERSEDED: ErrorRecord = {
    "code": "CANCELLED",
    "message": "this is an earlier run: the latest one in this directory never started",
}


class PatchRow(TypedDict):
    """What a worktree step changed, and what became of its patch."""

    key: str
    rounds: int
    label: str
    files: list[str]
    patch_file: str | None
    patch: str
    # Only the page has the patch's text.
    diff: NotRequired[str]


class Timeline(TypedDict, total=False):
    """What `log --format json` prints. Times are seconds since the run's start."""

    status: str
    error: ErrorRecord | None
    usage: UsageRecord | None
    run_id: str
    name: str | None
    settings: dict[str, Json]
    mock: bool | None
    commit: str | None
    shard: ShardRecord | None
    started_at: str
    own_fault: bool
    seconds: float
    # The number of jobs by status, and how many of them have no row.
    counts: dict[str, int]
    unlisted: int
    lanes: int
    critical_path: list[str]
    jobs: list[Row]
    groups: list[Row]
    changes: list[PatchRow]


def read_timeline(
    path: Path,
    shorten: Callable[[LogRecord], LogRecord] = lambda record: record,
    secrets: Secrets | None = None,
) -> Timeline:
    """`path` is a run's directory or its turn log. Raises UsageError.

    `shorten` is applied to each record as it is read, to keep long strings out of memory.
    """
    try:
        records = map(shorten, read_turn_log(turn_log_in(path)))
        return timeline_of(records, path, (secrets or Secrets()).excerpt)
    except (LookupError, ValueError):  # a line is malformed, or contradicts another
        raise UsageError(f"the turn log in {path} was not written by ci-parallel") from None


def directory_of(path: Path) -> Path:
    return path.parent if path.is_file() else path


def is_trouble(row: Row) -> bool:
    """Whether the step failed for good, or was still running when the run ended."""
    if row["status"] == "failed":
        return _is_fatal(row)
    was_stopped = row["status"] == "cancelled" and row.get("reason") in ("timeout", "signal")
    return row["status"] == UNFINISHED or (was_stopped and row["start"] is not None)


def rows_of(timeline: Timeline) -> list[Row]:
    """Lists the jobs, and the groups that they do not account for, in the order of their start."""
    groups = [group for group in timeline["groups"] if group["row"]]
    return sorted([*timeline["jobs"], *groups], key=_start)


def timeline_of(records: Iterable[LogRecord], path: Path, excerpt: Excerpt) -> Timeline:
    run: Timeline = {"status": UNFINISHED, "error": None, "usage": None}
    collector, moments = RowCollector(), []
    has_end = False
    for record in records:
        if record["event"] == "run_superseded":
            run["status"], run["error"] = "superseded", _SUPERSEDED
            continue
        moments.append(parse_moment(record["at"]) or 0.0)
        if record["event"] == "run_started":
            run |= {
                "run_id": record["run_id"],
                "name": record.get("name"),
                "settings": record["settings"],
                "mock": record.get("mock"),
                "commit": record.get("commit"),
                "shard": record.get("shard"),
                "started_at": record["at"],
            }
        elif record["event"] == "run_finished":
            run |= {
                "status": record["status"],
                "error": record["error"],
                "usage": record["usage"],
                "own_fault": record.get("own_fault", False),
            }
            has_end = True
        else:
            collector.add(record, moments[-1])
    if not moments:
        raise UsageError(f"the turn log in {path} is empty")
    if not has_end:
        collector.add_unstarted()
        moments.append(max(read_heartbeat(directory_of(path)) or 0, moments[-1]))
        _add_logs(collector.by_key.values(), directory_of(path))
        run["usage"] = _usage_of(collector.by_key)
    return run | _lay_out(run, collector, min(moments), max(moments), excerpt)


def _lay_out(
    run: Timeline, collector: RowCollector, zero: float, last: float, excerpt: Excerpt
) -> Timeline:
    """Makes the timeline's rows and figures, for a run that lasted from `zero` to `last`."""
    steps = collector.by_key
    for step in steps.values():
        _make_relative(step, zero, last)
        step["label"] = _label_of(step, steps, excerpt)
    ordered = sorted(steps.values(), key=_start)
    jobs = [step for step in ordered if _is_job(step, steps)]
    groups = [step for step in ordered if not _is_job(step, steps)]
    failed = [step for step in ordered if step["status"] == "failed"]
    for step in failed:
        around = [steps[key] for key in groups_around(step["key"]) if key in steps]
        step["tolerated"] = any(row.get("tolerated") for row in (step, *around))
        step["superseded"] = not is_counted(step["key"], steps)
    _choose_rows(groups, jobs, failed)
    shows_failure = any(_is_fatal(step) and step.get("row", True) for step in failed)
    if run["status"] == "failed" and (run["own_fault"] or not shows_failure):
        groups.append(_row_for_the_run(run, round(last - zero, 3)))
    ran = [job for job in jobs if job["start"] is not None]
    counts = Counter(_verdict_on(job, steps) for job in jobs if is_counted(job["key"], steps))
    return {
        "seconds": round(last - zero, 3),
        "counts": dict(counts + collector.unlisted),
        "unlisted": collector.unlisted.total(),
        "lanes": _assign_lanes(ran),
        "critical_path": _critical_path(ran),
        "jobs": jobs,
        "groups": groups,
        "changes": list(_changes_among(steps)),
    }


def _verdict_on(job: Row, steps: dict[str, Row]) -> str:
    """A job whose last round passed may still fail, by its `until` or its patch."""
    step = step_of_round(job["key"])
    has_failed = step and step in steps and steps[step]["status"] == "failed"
    return "failed" if has_failed else job["status"]


def _start(step: Row) -> float:
    return step["end"] if step["start"] is None else step["start"]


def _is_fatal(failed: Row) -> bool:
    return not (failed["tolerated"] or failed["superseded"])


def _choose_rows(groups: list[Row], jobs: list[Row], failed: list[Row]) -> None:
    """Gives a group a row if it was skipped as a whole, or if no row within tells how it went."""
    explained = {
        key for step in failed if not step["superseded"] for key in groups_around(step["key"])
    }
    with_members = {key for step in (*jobs, *groups) for key in groups_around(step["key"])}
    for group in groups:
        key, status = group["key"], group["status"]
        if status == "failed":
            is_explained = key in explained or group["kind"] == Kind.JOIN
            group["row"] = bool(group.get("own_fault")) or not is_explained
        else:
            group["row"] = status == "skipped" or (
                status != "completed" and key not in with_members
            )


def _row_for_the_run(run: Timeline, seconds: float) -> Row:
    """Shows a failure that belongs to no step, such as the plan's timeout."""
    return {
        "key": "",
        "label": "the run",
        "kind": Kind.PLAN,
        "status": "failed",
        "row": True,
        "ready": None,
        "start": 0.0,
        "end": seconds,
        "retries": [],
        "error": run["error"],
        "tolerated": False,
        "superseded": False,
    }


def _label_of(step: Row, steps: dict[str, Row], excerpt: Excerpt) -> str:
    key = step["key"]
    if text := step.get("about"):
        return label(key, excerpt(text, 500))
    around = [steps[item_key] for item_key in item_keys_in(key) if item_key in steps]
    items = tuple(
        Item(0, row["item"], row.get("item_key"), weights=row.get("item_weights"))
        for row in around
        if "item" in row
    )
    return label(key, about(Work(step.get("name"), items, step.get("first_line")), excerpt))


def _add_logs(steps: Iterable[Row], directory: Path) -> None:
    for step in steps:
        if step["status"] == UNFINISHED and (directory / log_name(step["key"])).is_file():
            step["log_file"] = log_name(step["key"])


def _usage_of(steps: dict[str, Row]) -> UsageRecord | None:
    """Adds up what a run without an end had paid for."""
    usages = [
        usage for job in steps.values() if (usage := job.get("usage")) and _is_job(job, steps)
    ]
    if not usages:
        return None
    return {
        "input_tokens": _sum_of_known(usage["input_tokens"] for usage in usages),
        "output_tokens": _sum_of_known(usage["output_tokens"] for usage in usages),
        "cost_usd": _sum_of_known(usage["cost_usd"] for usage in usages),
    }


def _sum_of_known(parts: Iterable[_Number | None]) -> _Number | None:
    known = [part for part in parts if part is not None]
    return sum(known) if known else None


def _is_job(step: Row, steps: dict[str, Row]) -> bool:
    """A job with rounds is shown as those rounds."""
    return step["kind"] not in GROUP_KINDS and round_key(step["key"], 0) not in steps


def is_counted(key: str, steps: dict[str, Row]) -> bool:
    """Whether a step counts in the totals, as it does not in an earlier round or a `check`."""
    for step_key, index in rounds_in(key):
        is_check = step_key in steps and steps[step_key]["kind"] == Kind.APPLY
        if is_check or round_key(step_key, index + 1) in steps:
            return False
    return True


def _changes_among(steps: dict[str, Row]) -> Iterator[PatchRow]:
    patches = {step.get("name"): step for step in steps.values() if step["kind"] == Kind.PATCH}
    for key, step in steps.items():
        if "changes" in step and "rounds" in step:
            last = patches.get(key, step)
            why = error["message"] if (error := last.get("error")) else last.get("reason")
            fate = "not applied" if last is step else "applied"
            yield {
                "key": key,
                "rounds": step["rounds"],
                "label": step["label"],
                "files": step["changes"]["files"],
                "patch_file": step["changes"]["patch_file"],
                "patch": f"left out: {why.splitlines()[0]}" if why else fate,
            }


def _make_relative(step: Row, zero: float, last: float) -> None:
    def relative(moment: float) -> float:
        return round(max(0, moment - zero), 3)

    step["end"] = relative(step["end"] or last)
    for name in ("ready", "start"):
        if (moment := step[name]) is not None:
            step[name] = relative(moment)
    for retry in step["retries"]:
        retry["at"] = relative(retry["at"])
        if retry["began"] is not None:
            retry["began"] = relative(retry["began"])


def _assign_lanes(jobs: list[Row]) -> int:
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
    due = _start(job)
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


def _critical_path(jobs: list[Row]) -> list[str]:
    """Walks back from the last job, each time to the job whose end let the later one start."""
    by_end = sorted(jobs, key=lambda job: job["end"])
    ends = [job["end"] for job in by_end]
    path, position = [], len(by_end) - 1
    while position >= 0:
        path.append(by_end[position]["key"])
        position = bisect_right(ends, _start(by_end[position]), hi=position) - 1
    return path[::-1]
