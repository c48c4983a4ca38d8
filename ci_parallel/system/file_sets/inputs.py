"""What a set of files holds now, and whether any of it is touched later."""

import hashlib
import os
import time
from collections.abc import Iterable, Mapping, Set

from msgspec import Struct

from ci_parallel.core.path_patterns import PathPatterns, parents_of
from ci_parallel.system.file_sets.tree import Found, Tree

# A file that was written this lately can be written again without getting another time.
_COARSEST_CLOCK_NS = 2_000_000_000


class Digests:
    """Shared by a run's jobs, so that a lock file that they all name is read once."""

    def __init__(self) -> None:
        self._known: dict[tuple[int, ...], str] = {}

    def of(self, tree: Tree, file: Found) -> str:
        if known := self._known.get(file.stamp):
            return known
        is_settled = time.time_ns() - file.status.st_ctime_ns > _COARSEST_CLOCK_NS
        digest = hashlib.sha256()
        for chunk in tree.read(file.path):
            digest.update(chunk)
        if is_settled:
            self._known[file.stamp] = digest.hexdigest()
        return digest.hexdigest()


class Snapshot(Struct, frozen=True):
    # By path: all that is the same in any copy. A directory is here only if it is empty.
    contents: dict[str, str]
    stamps: dict[str, tuple[int, ...]]
    # The paths that the patterns match, and that are no directories.
    files: list[str]
    last_change_ns: int

    def without(self, paths: Set[str]) -> dict[str, str]:
        return {path: content for path, content in self.contents.items() if path not in paths}

    def touched_since(self, earlier: "Snapshot", ignoring: Set[str]) -> list[str]:
        # Writing a file also changes the time of its directory.
        ignored = {other for path in ignoring for other in ("", *parents_of(path), path)}
        changed = _differences(self.contents, earlier.contents) - ignored
        touched = changed or _differences(self.stamps, earlier.stamps) - ignored
        return sorted(path or "." for path in touched)


def _differences(first: Mapping[str, object], second: Mapping[str, object]) -> set[str]:
    return {path for path in first.keys() | second.keys() if first.get(path) != second.get(path)}


def take_snapshot(
    tree: Tree, patterns: PathPatterns, digests: Digests, also: Iterable[str] = ()
) -> Snapshot:
    """`also` are the paths of further files, which need not exist."""
    found = tree.find(patterns, follows_links=True)
    files = [file.path for file in found if not file.is_directory]
    further = (tree.look_at(path, follows_links=True) for path in set(also).difference(files))
    found += filter(None, further)
    contents, stamps = {}, {}
    for one in found:
        absolute = tree.absolute(one.path)
        facts = [] if one.target is None else [f"link to {one.target}"]
        try:
            if one.is_file:
                facts.append(f"{one.mode:o} {digests.of(tree, one)}")
            elif not (one.is_directory and os.listdir(absolute)):
                facts.append("directory" if one.is_directory else "other")
            # A directory's time shows a file that came and went, but also any that is no input.
            if not (one.is_directory and patterns.may_exclude_within(one.path)):
                link_time = () if one.target is None else (os.lstat(absolute).st_ctime_ns,)
                stamps[one.path] = (*one.stamp, *link_time)
        except FileNotFoundError:
            continue
        if facts:
            contents[one.path] = " ".join(facts)
    last_change = max((one.status.st_ctime_ns for one in found), default=0)
    return Snapshot(contents, stamps, files, last_change)
