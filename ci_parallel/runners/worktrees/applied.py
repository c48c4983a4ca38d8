"""What is left in the workspace of an `apply`, and taking it out or putting it back."""

import os
from collections.abc import Container, Iterable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from ci_parallel.core.answers import StoredChange
from ci_parallel.core.errors import StepError
from ci_parallel.runners.worktrees.origin import Origin, reporting_os_errors
from ci_parallel.system.repository.store import path_of
from ci_parallel.system.repository.writing import TreeWriter
from ci_parallel.system.tasks import in_thread


async def entries_before(origin: Origin, change: StoredChange) -> list[str] | None:
    """The changed paths as they were. None if git no longer has the two trees."""
    with suppress(StepError):
        return await origin.snapshot.store.changed_entries(change.tree, change.base)
    return None


async def is_in_place(origin: Origin, change: StoredChange) -> bool:
    """Whether the workspace still has any of it."""
    if origin.snapshot.tree == change.base:
        return False
    before = await entries_before(origin, change)
    return before is None or await origin.tree_with(before) != origin.snapshot.tree


async def undone_paths(origin: Origin, change: StoredChange) -> set[str]:
    """The changed paths that are as they were before it, or as `git checkout .` leaves them."""

    async def differing(first: str, second: str) -> set[str]:
        return set(map(path_of, await origin.snapshot.store.changed_entries(first, second)))

    undone: set[str] = set()
    with suppress(StepError):  # git no longer has the trees
        changed = await differing(change.base, change.tree)
        changed_again = changed & await differing(change.tree, origin.snapshot.tree)
        for earlier in filter(None, (change.base, change.head)):
            undone |= changed_again - await differing(earlier, origin.snapshot.tree)
    return undone


async def entries_at(origin: Origin, change: StoredChange, paths: Container[str]) -> list[str]:
    """From git, since those of the record have their secrets masked. Raises StepError."""
    entries = await origin.snapshot.store.changed_entries(change.base, change.tree)
    return [entry for entry in entries if path_of(entry) in paths]


async def write_entries(origin: Origin, entries: Sequence[str]) -> str:
    """Changes the workspace, and gives its new tree. Raises StepError."""
    snapshot, tree = origin.snapshot, await origin.tree_with(entries)
    if differing := await snapshot.store.changed_entries(snapshot.tree, tree):
        with reporting_os_errors("change the workspace"):
            await TreeWriter(snapshot, origin.directories).write(tree, differing)
    return tree


async def has_changed_since(origin: Origin, moment: float) -> bool:
    """Whether a file has been written since then, or a tracked one removed."""
    present = (await origin.snapshot.staged.run("ls-files", "-z")).names
    removed = (await origin.snapshot.store.git.run(origin.root, "ls-files", "-z", "-d")).names
    paths = [origin.root / name for name in (*present, *removed)]
    return await in_thread(partial(_latest_change, paths)) > moment


def _latest_change(paths: Iterable[Path]) -> float:
    """A file that is gone has left its time on the nearest directory above it."""
    existing = (next(filter(os.path.lexists, (path, *path.parents))) for path in paths)
    return max((path.lstat().st_ctime for path in existing), default=0)
