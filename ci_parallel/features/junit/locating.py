"""Works out where each test case is: its item of the batch, its file and its line.

Few reports name a case's file. Most have a dotted name, such as `tests.test_a.TestB`, or an import
path, so paths and names are compared as lists of words.
"""

import os
import re
from collections.abc import Sequence
from functools import cache

from ci_parallel.core.attempts import Case, JunitReport
from ci_parallel.core.results import Item
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json
from ci_parallel.features.junit.parsing import ParsedCase

_WORD = re.compile(r"[^./\\$:]+")
_EXTENSION = re.compile(r"\.[a-z]{1,6}$")
_LONGEST_NAME = 1000
_MOST_WORDS = 40

_Words = tuple[str, ...]


def locate(
    parsed: Sequence[ParsedCase], item: Item | None, root: str, directory: str
) -> JunitReport:
    """`item` is the job's own, `root` its workspace, and `directory` where it ran. Blocks."""
    weights = item.weights if item else None
    values = [] if item is None else [item.value] if weights is None else item.value
    item_named = cache(_ItemIndex(values).item_named)

    @cache
    def existing(path: str) -> str | None:
        files = (os.path.join(base, path) for base in (directory, root))
        file = next(filter(os.path.isfile, files), None)
        return os.path.normpath(file).removeprefix(f"{root}/") if file else None

    cases = []
    for entry in parsed:
        case = entry.case
        # For a file that it could not import, pytest gives the module as the name.
        names = [case.file, case.classname or case.name, entry.suite]
        # For an inherited test, pytest gives the file of the base class.
        if (case.file or "").endswith(".py"):
            names.insert(0, case.classname)
        found = (item_named(name) for name in names if name)
        position = next((position for position in found if position is not None), None)
        file = case.file and (existing(case.file) or case.file)
        if not file and position is not None:
            file = existing(values[position])
        position = None if weights is None else position
        cases.append(replace(case, file=file, line=_line_in(case, file), item=position))
    return JunitReport(tuple(cases), _item_times(cases, weights) if weights else ())


class _ItemIndex:
    def __init__(self, values: Sequence[Json]) -> None:
        # The positions of the items with exactly these words, and of those that end with them.
        self._whole: dict[_Words, set[int]] = {}
        self._endings: dict[_Words, set[int]] = {}
        for position, value in enumerate(values):
            for text in {value, _EXTENSION.sub("", value)} if isinstance(value, str) else ():
                words = _words_of(text)
                self._whole.setdefault(words, set()).add(position)
                for start in range(1, len(words)):
                    self._endings.setdefault(words[start:], set()).add(position)

    def item_named(self, name: str) -> int | None:
        """Finds the one item that has the most words in common with the name.

        The name may hold all of the item, as a Go import path does. Or it may start with the item's
        end, as a Java class does, and a module whose root is a subdirectory.
        """
        words = _words_of(name)
        for length in range(len(words), 0, -1):
            runs = (words[start : start + length] for start in range(len(words) - length, -1, -1))
            positions = next(filter(None, map(self._whole.get, runs)), None)
            if positions := positions or self._endings.get(words[:length]):
                return min(positions) if len(positions) == 1 else None
        return None


def _words_of(text: str) -> _Words:
    return tuple(_WORD.findall(text[:_LONGEST_NAME])[-_MOST_WORDS:])


def _line_in(case: Case, file: str | None) -> int | None:
    """Prefers the line that a failure's stack trace names to the line of the test's start."""
    if file and (failure := case.failure):
        name = re.escape(os.path.basename(file)[:_LONGEST_NAME])
        if match := re.search(rf"(?<![\w.-]){name}:([1-9][0-9]{{0,6}})", failure.details):
            return int(match[1])
    return case.line


def _item_times(cases: Sequence[Case], weights: Sequence[int]) -> tuple[int, ...]:
    """The time of the cases that belong to no known item goes to the items that have no case."""
    times, unclaimed = [0] * len(weights), 0
    for case in cases:
        if case.item is None:
            unclaimed += case.duration_ms
        else:
            times[case.item] = max(1, times[case.item] + case.duration_ms)
    pairs = list(zip(times, weights, strict=True))
    idle_weight = sum(weight for time, weight in pairs if not time)
    return tuple(time or unclaimed * weight // idle_weight for time, weight in pairs)
