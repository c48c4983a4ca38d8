"""Finds a step's artifacts, without every item of a loop looking at the files of all the others.

In a large directory, an item passes over the entries that were found before it started. The loop
looks at all of them once more when it ends.
"""

from collections.abc import Callable
from functools import partial
from pathlib import Path

from msgspec import Struct, field

from ci_parallel.core.keys import item_keys_in, without_indexes
from ci_parallel.core.path_patterns import PathPatterns
from ci_parallel.run.artifact_writers import StartedStep
from ci_parallel.system.file_sets.tree import Found, Tree

_LARGE_DIRECTORY = 100


class Search(Struct, frozen=True):
    step: StartedStep
    is_beside: Callable[[str], bool]
    globs: list[str]


class _Seen(Struct):
    """What the items have found with one pattern of one step."""

    # By directory.
    names: dict[str, set[str]] = field(default_factory=dict)
    # Each directory and name in the order found, with the number of the search that found it.
    log: list[tuple[int, str, str]] = field(default_factory=list)
    # The latest search that passed over something.
    incomplete: Search | None = None


class LoopSearches:
    """For an outermost loop and all within it. Only `started` may run beside another method."""

    def __init__(self, root: Path) -> None:
        self.root = root
        self._count = 0
        # By the key of an item: how many searches had begun when it started.
        self._starts: dict[str, int] = {}
        self._seen: dict[tuple[str, ...], _Seen] = {}

    def started(self, key: str) -> None:
        self._starts.setdefault(item_keys_in(key)[-1], self._count)

    def find(self, tree: Tree, search: Search) -> tuple[list[Found], list[str]]:
        """As `find_all`. A pattern that has passed over something is not reported as unmatched."""
        self._count += 1
        patterns = PathPatterns(search.globs)
        exclusions = [glob for glob in search.globs if glob.startswith("!")]
        files: dict[str, Found] = {}
        unmatched = []
        for pattern in patterns.included:
            part = Search(search.step, search.is_beside, [pattern, *exclusions])
            identity = (without_indexes(search.step.key), *part.globs)
            seen = self._seen.get(identity) or _Seen()
            found, missing = find_all(tree, part.globs, partial(self._choose, seen, part))
            files |= {file.path: file for file in found}
            unmatched += [] if seen.incomplete is part else missing
            if seen.names:
                self._seen[identity] = seen
        return [files[path] for path in sorted(files)], unmatched

    def incomplete(self) -> list[Search]:
        return [seen.incomplete for seen in self._seen.values() if seen.incomplete]

    def _choose(self, seen: _Seen, search: Search, directory: str, names: list[str]) -> list[str]:
        if len(names) <= _LARGE_DIRECTORY:
            return names
        present, known = set(names), seen.names.setdefault(directory, set())
        seen.log += [(self._count, directory, name) for name in present - known]
        known |= present
        start, chosen = self._starts[item_keys_in(search.step.key)[-1]], []
        for number, parent, name in reversed(seen.log):
            if number <= start:
                break
            if parent == directory and name in present:
                chosen.append(name)
        if len(chosen) < len(names):
            seen.incomplete = search
        return chosen


def find_all(
    tree: Tree, globs: list[str], choose: Callable[[str, list[str]], list[str]] | None = None
) -> tuple[list[Found], list[str]]:
    """The files, and the patterns that match none. Raises OSError and StepError."""
    patterns = PathPatterns(globs)
    found = tree.find(patterns, follows_links=True, choose=choose)
    files = [file for file in found if file.is_file]
    return files, patterns.unmatched([file.path for file in files])
