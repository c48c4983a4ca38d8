"""`--timings`: how long each item took in an earlier run, and how to divide items by that."""

import heapq
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import NotRequired, TypedDict

import msgspec
from msgspec import Struct

from ci_parallel.core.errors import UsageError
from ci_parallel.core.events import Notice
from ci_parallel.core.keys import is_in_round, item_keys_in, without_indexes
from ci_parallel.core.results import GROUP_KINDS, Item, Kind, Status
from ci_parallel.core.values import Json, to_text
from ci_parallel.store.directory import PREVIOUS_RESULTS, RESULTS, TURN_LOG
from ci_parallel.store.log_records import is_end
from ci_parallel.store.reading import read_results, read_turn_log
from ci_parallel.system.files import reason

_FALLBACK = "items run in input order"


class _LoopTimings(Struct, frozen=True):
    by_key: dict[str, int]
    by_value: dict[str, int]


class Timings:
    """The durations of each loop's items, in whole milliseconds so that all machines agree."""

    def __init__(self) -> None:
        self._loops: dict[str, _LoopTimings] = {}

    def __bool__(self) -> bool:
        return bool(self._loops)

    def add(self, loop: str, item: Item, milliseconds: int) -> None:
        """Keeps the longest of several durations for one item, so their order does not matter."""
        known = self._loops.setdefault(without_indexes(loop), _LoopTimings({}, {}))
        for table, name in ((known.by_key, item.key), (known.by_value, to_text(item.value))):
            if name is not None:
                table[name] = max(table.get(name, 1), milliseconds)

    def has_loop(self, loop: str) -> bool:
        return without_indexes(loop) in self._loops

    def of(self, loop: str, items: Sequence[Item]) -> list[int] | None:
        """Returns each item's duration, with the median for unknown items, or None if all are."""
        known = self._loops.get(without_indexes(loop), _LoopTimings({}, {}))
        durations = [
            (item.key is not None and known.by_key.get(item.key))
            or known.by_value.get(to_text(item.value))
            for item in items
        ]
        if not any(durations):
            return None
        known_times = sorted(filter(None, durations))
        median = known_times[len(known_times) // 2]
        return [duration or median for duration in durations]


def pack(durations: Sequence[int], shards: int) -> list[list[int]]:
    """Gives each item, longest first, to the least loaded shard.

    Returns the positions of the items for each shard that gets any.
    """
    loads = [(0, number) for number in range(min(shards, len(durations)))]
    shares: list[list[int]] = [[] for _ in loads]
    for position in sorted(range(len(durations)), key=durations.__getitem__, reverse=True):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + durations[position], number))
        shares[number].append(position)
    return [sorted(share) for share in shares]


class _TimedStep(TypedDict):
    """The fields of a stored result that timings are made from."""

    key: str
    kind: Kind
    status: Status
    attempts: int
    duration_ms: NotRequired[float]
    index: NotRequired[int]
    item: NotRequired[Json]
    item_key: NotRequired[str]
    steps: NotRequired[dict[str, "_TimedStep"]]
    results: NotRequired[list["_TimedStep"]]


class _TimedRun(TypedDict):
    steps: dict[str, _TimedStep]


def read_timings(path: Path, shown_as: str) -> tuple[Timings | None, Notice]:
    """Timings only save time, so nothing that is wrong with them stops a run."""
    timings = Timings()
    try:
        for file in _files_in(path):
            _add(timings, _ends_in(file))
    except (OSError, UsageError) as error:
        return None, Notice(f"cannot read the timings in {shown_as}: {reason(error)}", True)
    except (ValueError, RecursionError):
        message = f"{shown_as} is not a run's output directory or {RESULTS}; {_FALLBACK}"
        return None, Notice(message, is_warning=True)
    if not timings:
        return None, Notice(f"there are no timings in {shown_as}; {_FALLBACK}")
    return timings, Notice(f"using the timings in {shown_as}")


def _files_in(path: Path) -> list[Path]:
    """Picks one file for each run. This run may have renamed the last `results.json` already."""
    if not path.is_dir():
        aside = [path.with_name(PREVIOUS_RESULTS)] if path.name == RESULTS else []
        return [file for file in (path, *aside) if file.exists()][:1]
    files = []
    for directory in (path, *sorted(path.glob("*/"))):
        names = (TURN_LOG, RESULTS, PREVIOUS_RESULTS)
        files += [directory / name for name in names if (directory / name).is_file()][:1]
    return files


def _ends_in(file: Path) -> Iterator[_TimedStep]:
    if file.suffix == ".jsonl":
        yield from (msgspec.convert(end, _TimedStep) for end in filter(is_end, read_turn_log(file)))
        return
    pending = list(read_results(file, _TimedRun)["steps"].values())
    while pending:
        yield (record := pending.pop())
        if record["kind"] != Kind.JOIN:  # a join repeats the steps that it waited for
            pending += [*record.get("steps", {}).values(), *record.get("results", ())]


def _add(timings: Timings, ends: Iterable[_TimedStep]) -> None:
    """An item takes the sum of its jobs' times, since a group's own includes waits for slots."""
    job_times: Counter[str] = Counter()
    items: dict[str, tuple[Item, int]] = {}
    for end in ends:
        key, milliseconds = end["key"], int(end.get("duration_ms", 0))
        if is_in_round(key) or end["status"] not in (Status.COMPLETED, Status.FAILED):
            continue
        if end["kind"] not in GROUP_KINDS:
            job_times.update(dict.fromkeys(item_keys_in(key), milliseconds))
        if "index" in end and "item" in end and end["attempts"]:
            items[key] = Item(end["index"], end["item"], end.get("item_key")), milliseconds
    for key, (item, own_time) in items.items():
        timings.add(key.rpartition("[")[0], item, job_times.get(key, own_time))
