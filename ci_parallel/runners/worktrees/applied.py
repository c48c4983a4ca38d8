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

# Unless they say otherwise, these raise StepError if git no longer has a change's trees.


async def differing(origin: Origin, first: str, second: str | None = None) -> set[str]:
    """The paths that differ between two trees. The second is by default the workspace's."""
    snapshot = origin.snapshot
    return set(map(path_of, await snapshot.store.changed_entries(first, second or snapshot.tree)))


async def is_in_place(origin: Origin, change: StoredChange) -> bool:
    """Whether the workspace still has any of it. Raises nothing."""
    with suppress(StepError):
        changed = await differing(origin, change.base, change.tree)
        return bool(changed & await differing(origin, change.base))
    return origin.snapshot.tree != change.base


async def undone_paths(origin: Origin, change: StoredChange) -> set[str]:
    """Its paths that are as before it, or as `git checkout .` leaves them. Raises nothing."""
    undone: set[str] = set()
    with suppress(StepError):
        changed = await differing(origin, change.base, change.tree)
        changed_again = changed & await differing(origin, change.tree)
        for earlier in filter(None, (change.base, change.head)):
            undone |= changed_again - await differing(origin, earlier)
    return undone


async def edited_paths(origin: Origin, change: StoredChange) -> set[str]:
    """Its paths that are neither as it wrote them nor as they were before."""
    changed = await differing(origin, change.base, change.tree)
    return changed & await differing(origin, change.tree) & await differing(origin, change.base)


async def undo(origin: Origin, change: StoredChange, *, sparing: Container[str] = ()) -> str:
    """Gives the workspace's new tree."""
    before = await origin.snapshot.store.changed_entries(change.tree, change.base)
    return await write_entries(origin, [entry for entry in before if path_of(entry) not in sparing])


async def entries_at(origin: Origin, change: StoredChange, paths: Container[str]) -> list[str]:
    """From git, since those of the record have their secrets masked."""
    entries = await origin.snapshot.store.changed_entries(change.base, change.tree)
    return [entry for entry in entries if path_of(entry) in paths]


async def write_entries(origin: Origin, entries: Sequence[str]) -> str:
    """Changes the workspace, and gives its new tree."""
    snapshot, tree = origin.snapshot, await origin.tree_with(entries)
    if changed := await snapshot.store.changed_entries(snapshot.tree, tree):
        with reporting_os_errors("change the workspace"):
            await TreeWriter(snapshot, origin.directories).write(tree, changed)
    return tree


async def has_changed_since(origin: Origin, moment: float) -> bool:
    """Whether a file has been written since then, or a tracked one removed."""
    present = (await origin.snapshot.staged.run("ls-files", "-z")).names
    removed = (await origin.snapshot.store.git.run(origin.root, "ls-files", "-z", "-d")).names
    paths = [origin.root / name for name in {*present, *removed} - {*origin.own_paths}]
    return await in_thread(partial(_latest_change, paths)) > moment


def _latest_change(paths: Iterable[Path]) -> float:
    """A file that is gone has left its time on the nearest directory above it."""
    existing = (next(filter(os.path.lexists, (path, *path.parents))) for path in paths)
    return max((path.lstat().st_ctime for path in existing), default=0)
