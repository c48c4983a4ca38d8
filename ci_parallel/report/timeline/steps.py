"""Collects the lines of a turn log, which may end after any of them, into one row for each step."""

from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypedDict

import msgspec

from ci_parallel.core.results import GROUP_KINDS, Kind
from ci_parallel.core.units import parse_moment
from ci_parallel.core.values import Json
from ci_parallel.store.log_records import LogRecord, PlannedRecord, RetryingRecord, is_end
from ci_parallel.store.record import ChangesRecord, EndRecord, ErrorRecord, UsageRecord

# The statuses that only a run without an end has.
UNFINISHED = "unfinished"
UNSTARTED = "unstarted"

# Beyond this many, the steps that never started are only counted.
_MOST_UNSTARTED = 10_000


class Retry(TypedDict):
    """A failed attempt that was followed by a delay."""

    at: float
    began: float | None
    attempt: int
    delay: float
    error: str


class AttemptSpan(TypedDict, total=False):
    """The time for which one attempt held a slot."""

    start: float
    end: float
    lane: int


class Row(TypedDict, total=False):
    """A step in the timeline. `log --format json` prints these fields, and the page reads them."""

    # These are copied from the step's lines in the turn log.
    key: str
    kind: Kind
    status: str
    name: str
    item: Json
    item_key: str
    item_weights: list[int]
    item_name: str
    first_line: str
    about: str | None
    command: str
    attempts: int
    error: ErrorRecord | None
    own_fault: bool
    tolerated: bool
    reason: str
    cancelled_by: str
    flaky: bool
    reused: bool
    cached: bool
    cache_miss: str
    duration_ms: int
    usage: UsageRecord | None
    rounds: int
    changes: ChangesRecord
    request: dict[str, Json] | None
    response: str | None
    stderr: str | None
    log_file: str
    redacted: bool
    # Times are seconds since the epoch, until the timeline makes them relative to the run's start.
    ready: float | None
    start: float | None
    # This is 0 until the step has ended.
    end: float
    retries: list[Retry]
    label: str
    # The step failed in a round, or in a run of an apply's `check`, that another followed.
    superseded: bool
    # Why `until` or a check of its patch turned down this round, which had completed.
    rejection: ErrorRecord
    # A group that was stopped between its rounds has cancelled members in place of the last one's.
    stopped_between_rounds: bool
    # For a job that the run's figures count: the status under which they do.
    counted_as: str
    spans: list[AttemptSpan]
    lane: int
    # Whether a group is shown in a row of its own.
    row: bool
    # Only the page has these.
    is_trouble: bool
    printed: list[str]
    outer_item: str


class RowCollector:
    def __init__(self) -> None:
        self.by_key: dict[str, Row] = {}
        # The number of jobs that have no row, by status.
        self.unlisted: Counter[str] = Counter()
        self._planned: dict[str | None, list[PlannedRecord]] = {}
        self._unlisted_keys: set[str] = set()
        self._ranges: dict[str, range] = {}
        self._unstarted_left = _MOST_UNSTARTED
        self._has_failure = False

    def add(self, record: LogRecord, moment: float) -> None:
        if record["event"] == "steps_planned":
            self._planned.setdefault(record["parent"], []).append(record)
        elif record["event"] == "step_started":
            self.by_key[record["key"]] = {
                **msgspec.convert(record, Row),
                "status": UNFINISHED,
                "retries": [],
                "ready": None,
                "start": moment,
                "end": 0,
            }
        elif record["event"] == "step_retrying" and record["key"] in self.by_key:
            self.by_key[record["key"]]["retries"].append(_retry(record, moment))
        elif record["event"] == "round_rejected" and record["key"] in self.by_key:
            self.by_key[record["key"]]["rejection"] = record["error"]
        elif record["event"] == "items_cancelled":
            self.unlisted["cancelled"] += record["jobs"]
            span = range(record["first_index"], record["last_index"] + 1, record["stride"])
            self._ranges[record["parent"]] = span
        elif record["event"] == "run_finished" and "tolerated_members" in record:
            self._settle(self._keys_planned_in(None), record["tolerated_members"])
        elif is_end(record):
            self._add_end(record, moment)

    def add_unstarted(self) -> None:
        """Adds the steps that a run without an end had planned, and never mentioned again."""
        for key, kind, about in self._planned_steps():
            if key in self.by_key or key in self._unlisted_keys:
                continue
            if self._has_room_for_unstarted(UNSTARTED, kind):
                self.by_key[key] = {
                    "key": key,
                    "kind": kind,
                    "status": UNSTARTED,
                    "about": about,
                    "retries": [],
                    "ready": None,
                    "start": None,
                    "end": 0,
                }

    def _add_end(self, record: EndRecord, moment: float) -> None:
        key, status = record["key"], str(record["status"])
        is_unstarted = status == "cancelled" and record["launched_at"] is None
        if is_unstarted and not self._has_room_for_unstarted(status, record["kind"]):
            self._unlisted_keys.add(key)
            return
        step = self.by_key.setdefault(key, {"retries": []})
        step.update(msgspec.convert({**record, "status": status}, Row))
        step["ready"] = parse_moment(record["ready_at"])
        step["start"] = parse_moment(record["launched_at"])
        step["end"] = parse_moment(record["completed_at"]) or 0
        if record.get("reused"):  # its own times are those of the run that first made it
            step["ready"], step["start"], step["end"] = None, moment, moment
        elif record["kind"] == Kind.PATCH:  # nothing runs for it
            step["ready"] = step["start"] = None
        if record.get("rounds") and status == "cancelled" and record["kind"] in GROUP_KINDS:
            of_round = (member.startswith(f"{key}@") for member in record.get("members", ()))
            step["stopped_between_rounds"] = not any(of_round)
        self._has_failure |= status == "failed"
        if self._has_failure and "tolerated_members" in record:
            tolerated = record["tolerated_members"]
            # What a join does not tolerate may still be tolerated by the list that the join is in.
            members = tolerated if record["kind"] == Kind.JOIN else record.get("members")
            self._settle(members or self._keys_planned_in(key), tolerated)

    def _settle(self, members: Iterable[str], tolerated_members: Iterable[str]) -> None:
        """Corrects a group's members, whose own lines say only how things stood when they ended."""
        tolerated = set(tolerated_members)
        for key in members:
            if key in self.by_key and self.by_key[key]["status"] == "failed":
                self.by_key[key]["tolerated"] = key in tolerated

    def _keys_planned_in(self, group: str | None) -> Iterator[str]:
        return (key for record in self._planned.get(group, ()) for key in record["keys"])

    def _has_room_for_unstarted(self, status: str, kind: str) -> bool:
        self._unstarted_left -= 1
        if self._unstarted_left < 0 and kind not in GROUP_KINDS:
            self.unlisted[status] += 1
        return self._unstarted_left >= 0

    def _planned_steps(self) -> Iterator[tuple[str, Kind, str | None]]:
        """Yields each planned step's key, kind and `about`, except for cancelled ranges."""
        for parent, records in self._planned.items():
            cancelled = self._ranges.get(parent or "")
            for record in records:
                # `kinds` is optional, and without it `jobs` tells jobs from groups.
                kinds = record.get("kinds") or [Kind.RUN if record["jobs"] else Kind.STEPS]
                about = record.get("about", ())
                for index, key in enumerate(record["keys"]):
                    if not (cancelled and int(key.rpartition("[")[2][:-1]) in cancelled):
                        yield key, kinds[index % len(kinds)], about[index] if about else None


def _retry(record: RetryingRecord, moment: float) -> Retry:
    return {
        "at": moment,
        "began": parse_moment(record.get("began_at")),
        "attempt": record["attempt"],
        "delay": record["delay"],
        "error": record["error"]["message"],
    }
