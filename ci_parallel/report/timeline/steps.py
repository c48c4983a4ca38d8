"""The steps of a turn log, which may end after any line: one record for each key."""

import mmap
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.results import GROUP_KINDS, Kind
from ci_parallel.core.units import parse_moment
from ci_parallel.store.encoder import elided
from ci_parallel.store.reading import END_EVENTS, Record
from ci_parallel.system.logs import NEXT_ATTEMPT
from ci_parallel.system.redaction import Secrets

# The statuses that only a run without an end has.
UNFINISHED = "unfinished"
UNSTARTED = "unstarted"

_KEPT = (
    *("key", "kind", "status", "name", "item", "item_key", "first_line", "about", "command"),
    *("attempts", "error", "own_fault", "tolerated", "reason", "cancelled_by", "flaky"),
    *("reused", "cached", "cache_miss", "duration_ms", "usage", "rounds", "changes"),
    *("request", "response", "stderr", "log_file", "redacted"),
)
# Of the steps that never started, the rest are only counted.
_MOST_UNSTARTED = 10_000

# The end gets the rest, since that is where a failure is told.
_SHARE_OF_START = 0.25


class Steps:
    """Times are still seconds since the epoch."""

    def __init__(self) -> None:
        self.by_key: dict[str, Record] = {}
        # The jobs that have no record, by status.
        self.unlisted: Counter[str] = Counter()
        self._planned: dict[str | None, list[Record]] = {}
        self._unlisted_keys: set[str] = set()
        self._ranges: dict[str, range] = {}
        self._unstarted_left = _MOST_UNSTARTED
        self._has_failure = False

    def add(self, record: Record, at: float) -> None:
        event = record["event"]
        if event == "steps_planned":
            self._planned.setdefault(record["parent"], []).append(record)
        elif event == "step_started":
            times = {"ready": at, "start": at, "end": None}
            self.by_key[record["key"]] = {
                **_kept(record),
                "status": UNFINISHED,
                "retries": [],
                **times,
            }
        elif event == "step_retrying" and record["key"] in self.by_key:
            self.by_key[record["key"]]["retries"].append(_retry(record, at))
        elif event == "items_cancelled":
            self.unlisted["cancelled"] += record["jobs"]
            span = range(record["first_index"], record["last_index"] + 1, record["stride"])
            self._ranges[record["parent"]] = span
        elif event in END_EVENTS:
            self._add_end(record, at)

    def add_unstarted(self) -> None:
        """For a run without an end: all that was planned, and of which nothing more is said."""
        for key, kind, about in self._planned_steps():
            if key in self.by_key or key in self._unlisted_keys:
                continue
            if self._has_room_for_unstarted(UNSTARTED, kind):
                step = {"key": key, "kind": kind, "status": UNSTARTED, "about": about}
                self.by_key[key] = {
                    **step,
                    "retries": [],
                    "ready": None,
                    "start": None,
                    "end": None,
                }

    def _add_end(self, record: Record, at: float) -> None:
        key, status = record["key"], record["status"]
        is_unstarted = status == "cancelled" and record["launched_at"] is None
        if is_unstarted and not self._has_room_for_unstarted(status, record["kind"]):
            self._unlisted_keys.add(key)
            return
        step = self.by_key.setdefault(key, {"retries": []})
        step.update(_kept(record))
        for name, field in (
            ("ready", "ready_at"),
            ("start", "launched_at"),
            ("end", "completed_at"),
        ):
            step[name] = parse_moment(record.get(field))
        if record.get("reused"):  # its own times are those of the run that first made it
            step["start"] = step["end"] = at
        self._has_failure |= status == "failed"
        if self._has_failure and "tolerated_members" in record:
            self._settle_tolerance(record)

    def _settle_tolerance(self, group: Record) -> None:
        """A member's own line says only how things stood when it ended."""
        tolerated = set(group["tolerated_members"])
        if group["kind"] == Kind.JOIN:  # the list that it is in may still tolerate the others
            group = {**group, "members": list(tolerated)}
        planned = (key for one in self._planned.get(group["key"], ()) for key in one["keys"])
        for key in group.get("members") or planned:
            if self.by_key.get(key, {}).get("status") == "failed":
                self.by_key[key]["tolerated"] = key in tolerated

    def _has_room_for_unstarted(self, status: str, kind: str) -> bool:
        self._unstarted_left -= 1
        if self._unstarted_left < 0 and kind not in GROUP_KINDS:
            self.unlisted[status] += 1
        return self._unstarted_left >= 0

    def _planned_steps(self) -> Iterator[tuple[str, str, str | None]]:
        for parent, records in self._planned.items():
            cancelled = self._ranges.get(parent or "")
            for record in records:
                # Not every record has kinds; those of the first release never do.
                kinds = record.get("kinds") or [Kind.RUN if record["jobs"] else Kind.STEPS]
                about = record.get("about", ())
                for at, key in enumerate(record["keys"]):
                    if not (cancelled and int(key.rpartition("[")[2][:-1]) in cancelled):
                        yield key, kinds[at % len(kinds)], about[at] if about else None


def _kept(record: Record) -> Record:
    return {name: record[name] for name in _KEPT if name in record}


def _retry(record: Record, at: float) -> Record:
    return {
        "at": at,
        "began": parse_moment(record.get("began_at")),
        "attempt": record["attempt"],
        "delay": record["delay"],
        "error": record["error"]["message"],
    }


# What a job printed, cut to its two ends so that it fits a report.


def both_ends(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    start = int(most * _SHARE_OF_START)
    return elided(text[:start], len(text) - most, text[start - most :], "characters")


def printed_by(row: Record, directory: Path, most: int, secrets: Secrets) -> list[str]:
    """For each attempt. Empty if its record is the better source."""
    if not row.get("log_file"):
        return []
    texts = attempts_in(directory, row["log_file"], len(row["retries"]) + 1, most, secrets)
    # Only the record masks a secret that colour codes break up.
    return [] if row.get("redacted") and any("\x1b" in text for text in texts) else texts


def attempts_in(directory: Path, name: str, count: int, most: int, secrets: Secrets) -> list[str]:
    """A file's text for each of at most `count` attempts. Empty if it is not there."""
    path = directory / name
    with suppress(OSError, ValueError):
        # The name comes from the turn log, and a page must not publish some other file.
        if path.resolve().is_relative_to(directory.resolve()) and path.is_file():
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                spans = list(_spans(data, count))
                return [_ends_of(data, *span, most // len(spans), secrets) for span in spans]
    return []


def _spans(data: mmap.mmap, count: int) -> Iterator[tuple[int, int]]:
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
