"""What a set of files holds now, and whether any of it is touched later."""

import hashlib
import os
import time

from msgspec import Struct

from ci_parallel.core.path_patterns import PathPatterns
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
    # The paths that are no directories.
    files: list[str]
    last_change_ns: int

    def touched_since(self, earlier: "Snapshot") -> list[str]:
        changed = self.contents.items() ^ earlier.contents.items()
        touched = self.stamps.items() ^ earlier.stamps.items()
        return sorted({path or "." for path, _ in changed or touched})


def take_snapshot(tree: Tree, patterns: PathPatterns, digests: Digests) -> Snapshot:
    found = tree.find(patterns, follows_links=True)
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
    files = [one.path for one in found if not one.is_directory]
    last_change = max((one.status.st_ctime_ns for one in found), default=0)
    return Snapshot(contents, stamps, files, last_change)
