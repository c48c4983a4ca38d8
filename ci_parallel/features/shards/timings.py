"""`--timings`: how long each item took in an earlier run, and how to divide items by that."""

import hashlib
import heapq
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain
from pathlib import Path
from typing import Annotated, Literal, NotRequired, TypedDict

import msgspec
from msgspec import Struct

from ci_parallel.core.bounds import MAX_REORDERED_ITEMS
from ci_parallel.core.errors import UsageError
from ci_parallel.core.events import Notice
from ci_parallel.core.keys import is_in_round, item_keys_in, without_indexes, without_rounds
from ci_parallel.core.results import GROUP_KINDS, Item, Kind, Status
from ci_parallel.core.text import to_utf8
from ci_parallel.core.values import Json, to_text
from ci_parallel.store.directory import PREVIOUS_RESULTS, RESULTS, TURN_LOG
from ci_parallel.store.log_records import is_end
from ci_parallel.store.reading import read_results, read_turn_log
from ci_parallel.system.files import atomic_write, reason

_FALLBACK = "items run in input order"
_START_OF_TIMINGS_FILE = re.compile(rb'\{"version":\d+,"loops":')

_Milliseconds = Annotated[int, msgspec.Meta(ge=1)]


class _LoopTimings(Struct, frozen=True):
    """Items are known by digests, which are short and show nothing in a shared cache."""

    by_key: dict[str, _Milliseconds]
    by_value: dict[str, _Milliseconds]

    def of(self, key: str | None, value: Json) -> int | None:
        by_key = self.by_key.get(_digest(key)) if key is not None else None
        return by_key or self.by_value.get(_digest(value))


class _TimingsFile(Struct, frozen=True):
    version: Literal[1]
    loops: dict[str, _LoopTimings]


class Timings:
    """The durations of each loop's items, in whole milliseconds so that all machines agree."""

    def __init__(self, loops: dict[str, _LoopTimings] | None = None) -> None:
        self._loops = loops or {}

    def __bool__(self) -> bool:
        return bool(self._loops)

    def add(self, loop: str, item: Item, milliseconds: int) -> None:
        """Keeps the longest of several durations for one item, so their order does not matter."""
        known = self._loops.setdefault(without_indexes(loop), _LoopTimings({}, {}))
        for table, name in ((known.by_key, item.key), (known.by_value, to_text(item.value))):
            if name is not None:
                digest = _digest(name)
                table[digest] = max(table.get(digest, 1), milliseconds)

    def fill_from(self, older: "Timings") -> None:
        """Takes the older times of the items that have none here.

        Items that are long gone sink to the end of their table, where its limit drops them.
        """
        for loop, theirs in older._loops.items():
            ours = self._loops.setdefault(loop, _LoopTimings({}, {}))
            for table, times in ((ours.by_key, theirs.by_key), (ours.by_value, theirs.by_value)):
                lacking = [entry for entry in times.items() if entry[0] not in table]
                table.update(lacking[:MAX_REORDERED_ITEMS])

    def of_loops(self, loops: Iterable[str]) -> "Timings":
        """Keeps only these loops, whose keys have no indexes."""
        return Timings({loop: self._loops[loop] for loop in loops if loop in self._loops})

    def has_loop(self, loop: str) -> bool:
        return without_indexes(loop) in self._loops

    def of(self, loop: str, items: Sequence[Item]) -> list[int] | None:
        """Returns each item's duration, with the median for unknown items, or None if all are.

        A batch takes the sum of its items' durations.
        """
        known = self._loops.get(without_indexes(loop), _LoopTimings({}, {}))
        durations = [
            [known.of(item.key, item.value)]
            if item.weights is None
            else [known.of(None, value) for value in item.value]
            for item in items
        ]
        known_times = sorted(filter(None, chain.from_iterable(durations)))
        if not known_times:
            return None
        median = known_times[len(known_times) // 2]
        return [sum(duration or median for duration in parts) for parts in durations]


def write_timings(timings: Timings, path: Path) -> None:
    """Writes a file that `read_timings` takes. Raises OSError."""
    with atomic_write(path) as file:
        file.write(msgspec.json.encode(_TimingsFile(1, timings._loops)))


def _digest(value: Json) -> str:
    return hashlib.sha256(to_utf8(to_text(value))).hexdigest()[:16]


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
    item_weights: NotRequired[list[int]]
    item_ms: NotRequired[list[int]]
    steps: NotRequired[dict[str, "_TimedStep"]]
    results: NotRequired[list["_TimedStep"]]


class _TimedRun(TypedDict):
    steps: dict[str, _TimedStep]


def read_timings(path: Path, shown_as: str) -> tuple[Timings | None, Notice]:
    """Timings only save time, so nothing that is wrong with them stops a run."""
    timings = Timings()
    try:
        for file in _files_in(path):
            if file == path and _is_timings_file(file):
                timings = Timings(msgspec.json.decode(file.read_bytes(), type=_TimingsFile).loops)
            else:
                _add(timings, _ends_in(file))
    except (OSError, UsageError) as error:
        return None, Notice(f"cannot read the timings in {shown_as}: {reason(error)}", True)
    except (ValueError, RecursionError, msgspec.DecodeError):
        message = f"{shown_as} is not a run's output directory or {RESULTS}; {_FALLBACK}"
        return None, Notice(message, is_warning=True)
    if not timings:
        return None, Notice(f"there are no timings in {shown_as}; {_FALLBACK}")
    return timings, Notice(f"using the timings in {shown_as}")


def _is_timings_file(path: Path) -> bool:
    with path.open("rb") as file:
        return bool(_START_OF_TIMINGS_FILE.match(file.read(100)))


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
    items: dict[str, _TimedStep] = {}
    # By batch, and then by job: the times that reports give. A later round replaces an earlier.
    reported: dict[str, dict[str, list[int]]] = {}
    for end in ends:
        key = end["key"]
        if end["status"] not in (Status.COMPLETED, Status.FAILED):
            continue
        if "item_ms" in end and (around := item_keys_in(key)):
            reported.setdefault(around[-1], {})[without_rounds(key)] = end["item_ms"]
        if is_in_round(key):
            continue
        if end["kind"] not in GROUP_KINDS:
            job_times.update(dict.fromkeys(item_keys_in(key), int(end.get("duration_ms", 0))))
        if "index" in end and "item" in end and end["attempts"]:
            items[key] = end
    for key, end in items.items():
        loop, total = key.rpartition("[")[0], job_times.get(key, int(end.get("duration_ms", 0)))
        if "item_weights" in end and isinstance(end["item"], list):
            for value, milliseconds in _times_in_batch(end, total, reported.get(key, {}).values()):
                timings.add(loop, Item(0, value), milliseconds)
        else:
            timings.add(loop, Item(end["index"], end["item"], end.get("item_key")), total)


def _times_in_batch(
    batch: _TimedStep, total: int, reports: Iterable[list[int]]
) -> list[tuple[Json, int]]:
    """Shares out a batch's time among its items.

    Each gets what the reports say, and an equal part of the rest, which went on starting and on
    loading the files. Without reports, the items keep the proportions that were expected of them.
    """
    values, weights = batch["item"], batch["item_weights"]
    reported = [sum(times) for times in zip(*reports, strict=True)]
    if not any(reported):
        whole = sum(weights) or 1
        return list(zip(values, (total * weight // whole for weight in weights), strict=True))
    # A batch that failed may never have reached the items that have no cases.
    timed = [
        (value, milliseconds)
        for value, milliseconds in zip(values, reported, strict=True)
        if milliseconds or batch["status"] is Status.COMPLETED
    ]
    rest = max(0, total - sum(reported)) // len(timed)
    return [(value, milliseconds + rest) for value, milliseconds in timed]
