"""`--timings`: how long each item took, from an earlier run's turn log or `results.json`."""

import heapq
import json
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.errors import UsageError
from ci_parallel.core.events import Notice
from ci_parallel.core.keys import is_in_round, item_keys_in, without_indexes
from ci_parallel.core.results import GROUP_KINDS, Item, Kind, Status
from ci_parallel.core.units import parse_moment
from ci_parallel.core.values import to_text
from ci_parallel.store.directory import PREVIOUS_RESULTS, RESULTS, TURN_LOG
from ci_parallel.store.reading import END_EVENTS, Record, read_lines
from ci_parallel.system.files import reason

_WITHOUT = "items run in input order"


# How long the items of an earlier run took, and how to divide items by that.


class _OfOneLoop(Struct, frozen=True):
    by_key: dict[str, int]
    by_value: dict[str, int]


class Timings:
    """In whole milliseconds, so that every machine does the same sums."""

    def __init__(self) -> None:
        self._loops: dict[str, _OfOneLoop] = {}

    def __bool__(self) -> bool:
        return bool(self._loops)

    def add(self, loop: str, item: Item, milliseconds: int) -> None:
        """Of several times for one item, the longest counts, whatever their order."""
        known = self._loops.setdefault(without_indexes(loop), _OfOneLoop({}, {}))
        for table, name in ((known.by_key, item.key), (known.by_value, to_text(item.value))):
            if name is not None:
                table[name] = max(table.get(name, 1), milliseconds)

    def has_loop(self, loop: str) -> bool:
        return without_indexes(loop) in self._loops

    def of(self, loop: str, items: Sequence[Item]) -> list[int] | None:
        """An unknown item gets the median of the known ones. None if none is known."""
        known = self._loops.get(without_indexes(loop), _OfOneLoop({}, {}))
        found = [
            (item.key is not None and known.by_key.get(item.key))
            or known.by_value.get(to_text(item.value))
            for item in items
        ]
        if not any(found):
            return None
        known_times = sorted(filter(None, found))
        usual = known_times[len(known_times) // 2]
        return [one or usual for one in found]


def pack(durations: Sequence[int], shards: int) -> list[list[int]]:
    """The positions for each shard that gets any: longest first, each to the least loaded."""
    loads = [(0, number) for number in range(min(shards, len(durations)))]
    shares: list[list[int]] = [[] for _ in loads]
    for position in sorted(range(len(durations)), key=lambda at: -durations[at]):
        load, number = loads[0]
        heapq.heapreplace(loads, (load + durations[position], number))
        shares[number].append(position)
    return [sorted(share) for share in shares]


# `--timings`: how long each item took, from an earlier run's turn log or `results.json`.


def read_timings(path: Path, shown_as: str) -> tuple[Timings | None, Notice]:
    """Timings only save time, so nothing that is wrong with them stops a run."""
    timings = Timings()
    try:
        files = _files_in(path)
        for file in files:
            _add(timings, _ends_in(file))
    except (OSError, UsageError) as error:
        return None, Notice(f"cannot read the timings in {shown_as}: {reason(error)}", True)
    except (KeyError, TypeError, ValueError, AttributeError, RecursionError):
        message = f"{shown_as} is not a run's output directory or {RESULTS}; {_WITHOUT}"
        return None, Notice(message, is_warning=True)
    if not timings:
        return None, Notice(f"there are no timings in {shown_as}; {_WITHOUT}")
    return timings, Notice(f"using the timings in {shown_as}")


def _files_in(path: Path) -> list[Path]:
    """One for each run. This run may have put the results of the one before it aside already."""
    if not path.is_dir():
        aside = [path.with_name(PREVIOUS_RESULTS)] if path.name == RESULTS else []
        return [file for file in (path, *aside) if file.exists()][:1]
    files = []
    for directory in (path, *sorted(path.glob("*/"))):
        names = (TURN_LOG, RESULTS, PREVIOUS_RESULTS)
        files += [directory / name for name in names if (directory / name).is_file()][:1]
    return files


def _ends_in(file: Path) -> Iterator[Record]:
    if file.suffix == ".jsonl":
        yield from (record for record in read_lines(file) if record["event"] in END_EVENTS)
        return
    pending = list(json.loads(file.read_bytes())["steps"].values())
    while pending:
        yield (record := pending.pop())
        if record["kind"] != Kind.JOIN:  # its members are those of its list again
            pending += [*record.get("steps", {}).values(), *record.get("results", ())]


def _add(timings: Timings, ends: Iterable[Record]) -> None:
    """A group's own time includes its waits for slots, so that of its jobs is taken."""
    of_jobs: Counter[str] = Counter()
    items: dict[str, tuple[Item, int]] = {}
    for end in ends:
        key, milliseconds = end["key"], int(end.get("duration_ms") or _span_of(end))
        if is_in_round(key) or end["status"] not in (Status.COMPLETED, Status.FAILED):
            continue
        if end["kind"] not in GROUP_KINDS:
            of_jobs.update(dict.fromkeys(item_keys_in(key), milliseconds))
        if "item" in end and end["attempts"]:
            items[key] = Item(end["index"], end["item"], end.get("item_key")), milliseconds
    for key, (item, own) in items.items():
        timings.add(key.rpartition("[")[0], item, of_jobs.get(key, own))


def _span_of(end: Record) -> float:
    """The first release stored no `duration_ms`."""
    start, finish = parse_moment(end["launched_at"]), parse_moment(end["completed_at"])
    return (finish - start) * 1000 if start and finish else 0
