"""A turn log as a timeline: when each job waited and ran, and what went wrong."""

from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import NotRequired, TypedDict, cast

from ci_parallel.core.attempts import Spending, Usage, total_usage
from ci_parallel.core.errors import UsageError
from ci_parallel.core.keys import groups_around, item_keys_in, round_key, rounds_in, step_of_round
from ci_parallel.core.labels import Excerpt, about, label, name_of
from ci_parallel.core.results import GROUP_KINDS, Item, Kind, Work
from ci_parallel.core.units import format_moment, parse_moment
from ci_parallel.core.values import Json
from ci_parallel.report.figures import Figures, is_merge, seconds_between
from ci_parallel.report.timeline.lanes import assign_lanes, critical_path, start_of
from ci_parallel.report.timeline.steps import UNFINISHED, Row, RowCollector
from ci_parallel.store.directory import read_heartbeat, turn_log_in
from ci_parallel.store.log_records import (
    FinishedRecord,
    LogRecord,
    RunStartedRecord,
    ShardRecord,
    is_end,
)
from ci_parallel.store.reading import read_turn_log
from ci_parallel.store.record import ErrorRecord, UsageRecord
from ci_parallel.system.logs import log_name
from ci_parallel.system.redaction import Secrets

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
    # The length of the time axis, which for a merge begins with its shards.
    seconds: float
    # The run's counts, time and cost, in the words of the log.
    figures: list[str]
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
        excerpt = (secrets or Secrets()).excerpt
        records = (_with_item_name(record, excerpt) for record in read_turn_log(turn_log_in(path)))
        return timeline_of(map(shorten, records), path, excerpt)
    except (LookupError, ValueError):  # a line is malformed, or contradicts another
        raise UsageError(f"the turn log in {path} was not written by ci-parallel") from None


def _with_item_name(record: LogRecord, excerpt: Excerpt) -> LogRecord:
    """Names the item while it is still whole."""
    # A merge has null for an item that no shard recorded, and labels it by the step's name.
    if is_end(record) and (record.get("item") is not None or record.get("item_key")):
        fields, weights = record.get("item_fields", ()), record.get("item_weights")
        item = Item(
            0, record["item"], record.get("item_key"), weights=weights, naming_fields=fields
        )
        return cast(LogRecord, {**record, "item_name": name_of(item, excerpt)})
    return record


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
    return sorted([*timeline["jobs"], *groups], key=start_of)


def timeline_of(records: Iterable[LogRecord], path: Path, excerpt: Excerpt) -> Timeline:
    run: Timeline = {"status": UNFINISHED, "error": None, "usage": None}
    collector, moments = RowCollector(), []
    start: RunStartedRecord | None = None
    end: FinishedRecord | None = None
    for record in records:
        if record["event"] == "run_superseded":
            run["status"], run["error"] = "superseded", _SUPERSEDED
            continue
        moments.append(parse_moment(record["at"]) or 0.0)
        if record["event"] == "run_started":
            start = record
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
            end = record
            run |= {
                "status": record["status"],
                "error": record["error"],
                "own_fault": record.get("own_fault", False),
            }
        collector.add(record, moments[-1])
    if start is None:
        raise UsageError(f"the turn log in {path} is empty")
    steps, last = collector.by_key, max(moments)
    if end is None:
        collector.add_unstarted()
        last = max(read_heartbeat(directory_of(path)) or 0, last)
        _add_logs(steps.values(), directory_of(path))
    # What was reused has the times of an earlier run, which are no part of this one.
    starts = (step["start"] for step in steps.values() if not _is_reused(step, steps))
    zero = min([moments[0], *filter(None, starts if is_merge(start) else ())])
    run |= _lay_out(run, collector, zero, last, excerpt)
    if is_merge(start):  # no shard waited for another's jobs
        run["critical_path"] = []
    figures = figures_from(run, start, end, format_moment(last))
    run["usage"] = (
        end["usage"] if end else figures.total.figures if figures.total != Spending() else None
    )
    return run | {"figures": figures.phrases}


def figures_from(
    run: Timeline, start: RunStartedRecord, end: FinishedRecord | None, last: str
) -> Figures:
    """Counts the rows, so that the figures and the page's filters agree."""
    counted = [job for job in run["jobs"] if "counted_as" in job]
    patches = (
        row for row in run["groups"] if row["kind"] == Kind.PATCH and not row.get("superseded")
    )
    own = [job for job in run["jobs"] if not (job.get("reused") or is_merge(start))]
    return Figures(
        seconds=seconds_between(start["at"], end["at"] if end else last),
        counts=run["counts"],
        tolerated=sum(job["counted_as"] == "failed" and job["tolerated"] for job in counted),
        reused=sum(job.get("reused", False) for job in counted),
        cached=sum(job.get("cached", False) for job in counted),
        flaky=sum(job.get("flaky", False) for job in counted),
        patches_left_out=sum(row["status"] == "failed" and row["tolerated"] for row in patches),
        total=_spending([end["usage"]] if end else [job.get("usage") for job in run["jobs"]]),
        spent=_spending(
            [end.get("spent", end["usage"])] if end else [job.get("usage") for job in own]
        ),
        is_merge=is_merge(start),
        is_mock=start.get("mock", False),
        is_partial=start.get("partial", False),
    )


def _spending(records: Iterable[UsageRecord | None]) -> Spending:
    known = list(filter(None, records))
    usages = [Usage(one["input_tokens"], one["output_tokens"], one["cost_usd"]) for one in known]
    has_unpriced = any(one["cost_usd"] is None or one.get("cost_is_partial") for one in known)
    total = total_usage(usages) or Usage()
    return Spending(total, has_unpriced and total.cost_usd is not None)


def _is_reused(step: Row, steps: dict[str, Row]) -> bool:
    around = (steps[key] for key in groups_around(step["key"]) if key in steps)
    return any(row.get("reused") for row in (step, *around))


def _lay_out(
    run: Timeline, collector: RowCollector, zero: float, last: float, excerpt: Excerpt
) -> Timeline:
    """Makes the timeline's rows and figures, for a run that lasted from `zero` to `last`."""
    steps = collector.by_key
    for step in steps.values():
        _make_relative(step, zero, last)
        if step["start"] is not None and _is_reused(step, steps):
            step["ready"], step["start"], step["retries"] = None, step["end"], []
        step["label"] = _label_of(step, steps, excerpt)
    ordered = sorted(steps.values(), key=start_of)
    jobs = [step for step in ordered if _is_job(step, steps)]
    groups = [step for step in ordered if not _is_job(step, steps)]
    failed = [step for step in ordered if step["status"] == "failed"]
    for job in jobs:
        if is_counted(job["key"], steps):
            job["counted_as"] = _verdict_on(job, steps)
    for step in ordered:
        if "failed" in (step["status"], step.get("counted_as")):
            around = [steps[key] for key in groups_around(step["key"]) if key in steps]
            step["tolerated"] = any(row.get("tolerated") for row in (step, *around))
            step["superseded"] = _is_superseded(step["key"], steps)
    _choose_rows(groups, jobs, failed)
    shows_failure = any(_is_fatal(step) and step.get("row", True) for step in failed)
    if run["status"] == "failed" and (run["own_fault"] or not shows_failure):
        groups.append(_row_for_the_run(run, round(last - zero, 3)))
    ran = [job for job in jobs if job["start"] is not None]
    counts = Counter(job["counted_as"] for job in jobs if "counted_as" in job)
    return {
        "seconds": round(last - zero, 3),
        "counts": dict(counts + collector.unlisted),
        "unlisted": collector.unlisted.total(),
        "lanes": assign_lanes(ran),
        "critical_path": critical_path(ran),
        "jobs": jobs,
        "groups": groups,
        "changes": list(_changes_among(steps)),
    }


def _verdict_on(job: Row, steps: dict[str, Row]) -> str:
    """After its last round, a job may still be stopped, or fail by its `until` or its patch."""
    status = steps.get(step_of_round(job["key"]) or "", job)["status"]
    return status if status in ("failed", "cancelled") else job["status"]


def _is_fatal(failed: Row) -> bool:
    return not (failed["tolerated"] or failed["superseded"])


def _choose_rows(groups: list[Row], jobs: list[Row], failed: list[Row]) -> None:
    """A group has a row if it is a patch, was skipped or rejected, or no row within explains it."""
    explained = {
        key for step in failed if not step["superseded"] for key in groups_around(step["key"])
    }
    with_members = {key for step in (*jobs, *groups) for key in groups_around(step["key"])}
    for group in groups:
        key, status = group["key"], group["status"]
        if group["kind"] == Kind.PATCH or "rejection" in group:
            group["row"] = True
        elif status == "failed":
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
    items = tuple(Item(0, row["item"], row.get("item_name")) for row in around if "item" in row)
    return label(key, about(Work(step.get("name"), items, step.get("first_line")), excerpt))


def _add_logs(steps: Iterable[Row], directory: Path) -> None:
    for step in steps:
        if step["status"] == UNFINISHED and (directory / log_name(step["key"])).is_file():
            step["log_file"] = log_name(step["key"])


def _is_job(step: Row, steps: dict[str, Row]) -> bool:
    """A job with rounds is shown as those rounds."""
    return step["kind"] not in GROUP_KINDS and round_key(step["key"], 0) not in steps


def is_counted(key: str, steps: dict[str, Row]) -> bool:
    """Whether a step counts in the totals, as it does not in an earlier round or a `check`."""
    for step_key, index in rounds_in(key):
        outer = steps.get(step_key, {})
        is_earlier = outer.get("stopped_between_rounds") or round_key(step_key, index + 1) in steps
        if is_earlier or outer.get("kind") == Kind.APPLY:
            return False
    return True


def _is_superseded(key: str, steps: dict[str, Row]) -> bool:
    """Whether another round followed, or an `apply` has passed without what this `check` had."""
    for step_key, index in rounds_in(key):
        outer = steps.get(step_key, {})
        has_applied = outer.get("kind") == Kind.APPLY and outer["status"] == "completed"
        if has_applied or round_key(step_key, index + 1) in steps:
            return True
    return False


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
