"""Finds a step's artifacts, and tells which step wrote each."""

import hashlib
import os
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct, field

from ci_parallel.core.globs import PathPatterns, shown
from ci_parallel.core.keys import item_keys_in, without_indexes
from ci_parallel.core.structs import replace
from ci_parallel.system.tree import ChooseNames, Tree, TreeEntry

# A file's times come from a clock that lags by up to this much.
_CLOCK_LAG_SECONDS = 0.01

_LARGE_DIRECTORY = 100


class StartedStep(Struct, frozen=True):
    """A step with `artifacts`, and the state at its start that shows which files it wrote."""

    key: str
    root: Path
    in_worktree: bool
    started_at: float
    # Each glob, read as a plain path, with the stamp of the file that was there at the start.
    stamps: dict[str, tuple[int, ...] | None]

    @classmethod
    def now(cls, key: str, root: Path, globs: list[str], *, in_worktree: bool) -> "StartedStep":
        stamps: dict[str, tuple[int, ...] | None] = dict.fromkeys(map(shown, globs))
        for path in stamps:
            with suppress(OSError, ValueError):
                stamps[path] = TreeEntry(path, os.stat(root / path)).stamp
        return cls(key, root, in_worktree, time.time(), stamps)

    def may_have_written(self, file: TreeEntry) -> bool:
        if self.in_worktree:
            return True
        if file.path in self.stamps:
            return file.stamp != self.stamps[file.path]
        return file.status.st_ctime >= self.started_at - _CLOCK_LAG_SECONDS


class _Written(Struct, frozen=True):
    key: str
    file: TreeEntry
    sha256: bytes


class Writers:
    """Records which step wrote each artifact, so that another item cannot replace it unnoticed.

    The methods block. They read `content`, the file's chunks, only if they have to.
    """

    def __init__(self) -> None:
        self._latest: dict[str, _Written] = {}

    def add(self, step: StartedStep, file: TreeEntry, content: Iterable[bytes]) -> None:
        if step.may_have_written(file):
            digest = _digest_of_start(content, file.status.st_size)
            self._latest[file.path] = _Written(step.key, file, digest)

    def clash(
        self,
        step: StartedStep,
        file: TreeEntry,
        content: Iterable[bytes],
        is_beside: Callable[[str], bool],
    ) -> str | None:
        """Says why the step may not keep the file. A file that has only grown is no clash."""
        other = self._latest.get(file.path)
        if other is None or (other.file.stamp == file.stamp and file.path not in step.stamps):
            return None
        if not is_beside(other.key):
            return None
        if other.file.stamp == file.stamp and step.may_have_written(file):
            return f"{other.key} was writing {file.path} at the same time"
        length = file.status.st_size if step.in_worktree else other.file.status.st_size
        if _digest_of_start(content, length) != other.sha256:
            return f"{other.key} has already kept other content as {file.path}"
        return None


def _digest_of_start(content: Iterable[bytes], length: int) -> bytes:
    digest = hashlib.sha256()
    for chunk in content:
        digest.update(chunk[: max(length, 0)])
        length -= len(chunk)
    return digest.digest()


class Search(Struct, frozen=True):
    """One step's search for its artifacts."""

    step: StartedStep
    # Takes another step's key, and tells whether that step is in another item or branch.
    is_beside: Callable[[str], bool]
    globs: list[str]
    # Whether a loop repeats an item's search at its end.
    is_repeat: bool = False


class _Seen(Struct):
    """What the items have found with one pattern of one step."""

    # The names that have been found, by directory.
    names: dict[str, set[str]] = field(default_factory=dict)
    # Each directory and name in the order found, with the number of the search that found it.
    log: list[tuple[int, str, str]] = field(default_factory=list)
    # The latest search that skipped a name.
    incomplete: Search | None = None


class LoopSearches:
    """Finds the artifacts of the steps in one outermost loop, nested loops included.

    If every item looked at the files of all the others, the time would be quadratic. So in a large
    directory an item skips the names that were found before it started, and the loop repeats those
    searches in full when it ends. Only `started` may run concurrently with another method.
    """

    def __init__(self, root: Path) -> None:
        self.root = root
        self._count = 0
        # By the key of an item: how many searches had begun when it started.
        self._starts: dict[str, int] = {}
        self._seen: dict[tuple[str, ...], _Seen] = {}

    def started(self, key: str) -> None:
        self._starts.setdefault(item_keys_in(key)[-1], self._count)

    def find(self, tree: Tree, search: Search) -> tuple[list[TreeEntry], list[str]]:
        """Like `find_all`, but a pattern whose search skipped a name never counts as unmatched."""
        self._count += 1
        patterns = PathPatterns(search.globs)
        exclusions = [glob for glob in search.globs if glob.startswith("!")]
        files: dict[str, TreeEntry] = {}
        unmatched = []
        for pattern in patterns.included:
            part = Search(search.step, search.is_beside, [pattern, *exclusions])
            identity = (without_indexes(search.step.key), *part.globs)
            seen = self._seen.get(identity) or _Seen()
            matches, missing = find_all(tree, part.globs, partial(self._choose, seen, part))
            files |= {file.path: file for file in matches}
            if seen.incomplete is not part:
                unmatched += missing
            if seen.names:
                self._seen[identity] = seen
        return [files[path] for path in sorted(files)], unmatched

    def incomplete(self) -> list[Search]:
        return [
            replace(seen.incomplete, is_repeat=True)
            for seen in self._seen.values()
            if seen.incomplete
        ]

    def _choose(self, seen: _Seen, search: Search, directory: str, names: list[str]) -> list[str]:
        """Returns the names that were first found after the search's item started."""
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
    tree: Tree, globs: list[str], choose: ChooseNames | None = None
) -> tuple[list[TreeEntry], list[str]]:
    """Returns the files, and the patterns that match none. Raises OSError and StepError."""
    patterns = PathPatterns(globs)
    entries = tree.find(patterns, follows_links=True, choose=choose)
    files = [entry for entry in entries if entry.is_file]
    return files, patterns.unmatched([file.path for file in files])
