"""Recognises what earlier runs did to a workspace, so that resume applies no patch twice.

An `apply` changes the very files that its worktree steps started from, so on resume their
fingerprints would not match. A run therefore records each change of the workspace's git tree as a
link from the old tree to the new one, whether an `apply` or another step made it. A resumed run
follows those links backwards from the tree that it finds. That gives the trees that the worktree
steps started from, and the patches that are already applied.

`History` holds the records, `Recognition` compares the workspace with them, and they are stored in
`patches/applied.json`.
"""

import hashlib
import json
import os
import time
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from itertools import takewhile
from pathlib import Path

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.structs import replace
from ci_parallel.core.values import listing
from ci_parallel.features.worktrees.origin import Applied, Origin, StoredChange, reporting_os_errors
from ci_parallel.store.directory import APPLIED, read_heartbeat
from ci_parallel.system.files import atomic_write
from ci_parallel.system.git.store import path_of
from ci_parallel.system.git.writing import TreeWriter
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.tasks import in_thread

_MOST_REDUCED_TREES = 20

# How many records are compared with the workspace. Each comparison costs a call of git, and an
# output directory may be in use for years.
_MOST_COMPARED = 10

_VERSION = 1
_MOST_KEPT = 1000
# A killed run may have lived this long after its last heartbeat.
_SECONDS_TO_NEXT_BEAT = 1.25


class History:
    """The changes that this run and earlier ones have made to the workspace's tree.

    A change of an earlier run is pending until the resumed run reaches the step that recorded it.
    Steps before that point may be matched against the tree from before the change. Methods that
    save the records raise StepError.
    """

    def __init__(
        self,
        earlier: Sequence[StoredChange],
        save: Callable[[Sequence[StoredChange]], None],
        workspace: Path,
        *,
        resumes: bool,
    ) -> None:
        self._save = save
        self._workspace = hashlib.sha256(os.fsencode(workspace)).hexdigest()[:16]
        # The changes, by the id of the tree that each produced.
        self._changes = {change.tree: change for change in earlier if change.tree}
        # The trees of the changes whose step this run has not yet reached.
        self._pending = set(self._changes) if resumes else set()
        # The record of a run in this workspace that was killed. Its `base` is the last tree that
        # the run saw. It has no `tree`, since the run never saw what its last steps did.
        self.left_open = next(
            (
                change
                for change in earlier
                if not change.tree and change.workspace == self._workspace
            ),
            None,
        )
        self._reduced_trees = {change.essence: change for change in earlier if change.essence}
        self._resumes = resumes
        # The tree that this run has seen last.
        self.latest: str | None = None

    @property
    def unfinished(self) -> list[StoredChange]:
        """The changes of each `apply` that began to write files and never completed."""
        return [change for change in self._changes.values() if not change.is_written]

    @property
    def pending_applies(self) -> list[StoredChange]:
        """The applies of earlier runs that this run has not yet reached, latest first."""
        changes = reversed(self._changes.values())
        return [change for change in changes if change.steps and change.tree in self._pending]

    @property
    def reduced_trees(self) -> list[StoredChange]:
        """The records that `add_reduced_tree` made, latest first."""
        return list(reversed(self._reduced_trees.values()))

    def leading_to(self, tree: str) -> Iterator[StoredChange]:
        """Yields the chain of changes that produced the tree, latest first."""
        changes = dict(self._changes)
        while change := changes.pop(tree, None):
            yield change
            tree = change.base

    def earlier_trees(self, tree: str) -> list[str]:
        """Returns what the tree was before each pending change that led to it, latest first."""
        ahead = takewhile(lambda change: change.tree in self._pending, self.leading_to(tree))
        return [change.base for change in ahead]

    def last_tree_after(self, tree: str) -> str:
        """Follows the changes forwards from the tree, and returns the tree at their end."""
        for change in self._changes.values():
            tree = change.tree if change.base == tree else tree
        return tree

    def has_apply_behind(self, tree: str | None) -> bool:
        """Whether an `apply` is among the changes that produced the tree."""
        return any(change.steps for change in self.leading_to(tree or ""))

    def mark_reached(self, key: str) -> None:
        """Notes that the run has reached this step, so its changes are not pending.

        Later steps start from those changes, and must not be matched against the trees before them.
        """
        self._pending -= {tree for tree, change in self._changes.items() if change.key == key}

    def observe(self, key: str, tree: str) -> None:
        """Records that the step `key` has found the workspace with this tree."""
        if tree != self.latest:
            if self.latest:
                self._link(StoredChange(key, self.latest, tree))
            self.latest = tree
            self._write()

    def link_earlier(self, earlier: str, tree: str) -> None:
        """Records `tree` as what an earlier run made of the tree `earlier`."""
        if self._link(StoredChange("", earlier, tree)) and self._resumes:
            self._pending.add(tree)

    def add_reduced_tree(self, tree: str, essence: str, without: Iterable[str]) -> None:
        """Records `essence`, the id that the tree has when the paths in `without` are left out.

        A later run can then recognise the tree even if those files have been edited.
        """
        self._reduced_trees.pop(essence, None)
        self._reduced_trees[essence] = StoredChange(
            "", tree, "", entries=sorted(without), essence=essence
        )

    def add_apply(self, change: StoredChange) -> None:
        self._changes.pop(change.tree, None)
        self._changes[change.tree] = change
        self._pending.discard(change.tree)
        self.latest = change.tree
        self._write()

    def forget_apply(self, change: StoredChange, tree: str | None) -> None:
        """Drops an `apply` that has been undone, and the changes that directly followed it.

        `tree` is the workspace's tree after the undo. It is None if the workspace also has edits
        that the run did not make.
        """
        self._changes.pop(change.tree, None)
        self._changes = {
            later.tree: later for later in self._changes.values() if later.base != change.tree
        }
        if tree:
            self.link_earlier(change.base, tree)
        self.latest = tree if self.latest else None
        self._write()

    def mark_finished(self, change: StoredChange) -> None:
        self._changes[change.tree] = change._replace(is_written=True)
        self._write()

    def mark_not_applied(self, change: StoredChange, tree: str) -> None:
        """Records that an `apply` wrote only some files, which left this tree.

        The change stays as a link between the trees, but none of its patches counts as applied.
        """
        del self._changes[change.tree]
        self._changes[tree] = change._replace(tree=tree, steps=(), entries=(), is_written=True)
        self._pending.add(tree)

    def finish(self, tree: str | None) -> None:
        """Records the tree at the end of the run.

        Without it, a later step such as a formatter would hide the `apply` from a resumed run.
        `tree` is None if git failed. The record then stays open for the next run, as after a kill.
        """
        if tree:
            self.observe("", tree)
            self.latest = None
        self._write()

    def _link(self, change: StoredChange) -> bool:
        """Adds a change unless its tree is already known, and returns whether it did.

        A return to an earlier tree is not added, since the changes that led to that tree still
        describe it.
        """
        earlier = (change.base, *(before.base for before in self.leading_to(change.base)))
        is_new = change.tree not in earlier and change.tree not in self._changes
        if is_new:
            self._changes[change.tree] = change
        return is_new

    def _write(self) -> None:
        """Saves the records. While the run goes on, they end with an open one for `latest`."""
        changes = [
            *self._changes.values(),
            *list(self._reduced_trees.values())[-_MOST_REDUCED_TREES:],
        ]
        if self.latest:
            still_open = StoredChange("", self.latest, "", workspace=self._workspace)
            changes.append(still_open._replace(opened_at=time.time()))
        with reporting_os_errors("record what is applied", Code.OUTPUT_ERROR):
            self._save(changes)


class Recognition:
    """Compares the workspace with the history, and adds to that what this run finds.

    Its methods raise StepError.
    """

    def __init__(self, history: History, incidental: Sequence[str]) -> None:
        """`incidental` are files whose edits do not count: the plan, and this run's log.

        Their paths are relative to the workspace.
        """
        self.history = history
        self._incidental = set(incidental)
        # Edits to the files of failed steps do not count either, since a person may fix those by
        # hand before resuming.
        self._failed_steps_files: set[str] = set()

    def add_failed_step(self, files: Iterable[str]) -> None:
        self._failed_steps_files.update(files)

    async def recover(self, origin: Origin, *, may_write: bool) -> None:
        """Completes a killed run's records, and with `may_write` undoes its unfinished `apply`.

        If no file has changed since the kill, the workspace counts as that run's own work.
        """
        history, tree = self.history, origin.snapshot.tree
        left_open = history.left_open
        if left_open and not await _has_changed_since(origin, left_open.killed_at):
            history.link_earlier(left_open.base, tree)
        for change in history.unfinished[-1:] if may_write else ():
            try:
                edited = await edited_paths(origin, change)
            except StepError:  # git lacks its trees
                if await origin.tree_with(change.entries) == change.tree:
                    # Merging its patches again writes only what is still missing.
                    history.mark_not_applied(change, tree)
            else:
                await self._settle_unfinished(origin, change, edited)

    async def with_history(self, key: str, origin: Origin, *, marks_reached: bool) -> Origin:
        """Records the tree that a step finds, and adds the earlier trees and applies to `origin`.

        With `marks_reached`, the changes that an earlier run recorded at this step stop being
        pending. An `apply` marks itself only when it ends, since it must see its own earlier
        change.
        """
        history, tree = self.history, origin.snapshot.tree
        for earlier in origin.earlier_trees:
            history.link_earlier(earlier, tree)
        if history.latest is None:
            await self._link_equivalent_tree(origin)
        if tree != history.latest:
            await self._record_reduced_tree(origin, self._incidental)
        history.observe(key, tree)
        if marks_reached:
            history.mark_reached(key)
        applies = [
            applied
            for change in history.pending_applies[:_MOST_COMPARED]
            if (applied := await self._still_applied(origin, change))
        ]
        return replace(origin, applies=applies, earlier_trees=history.earlier_trees(tree))

    async def finish(self, origin: Origin | None) -> None:
        """Records the tree at the end of the run. `origin` is None if git failed."""
        history = self.history
        if origin:
            await self._record_reduced_tree(origin, self._incidental | self._failed_steps_files)
            if history.latest != origin.snapshot.tree and history.has_apply_behind(history.latest):
                await origin.snapshot.store.keep_trees([origin.snapshot.tree])
        history.finish(origin.snapshot.tree if origin else None)

    async def _settle_unfinished(
        self, origin: Origin, change: StoredChange, edited: set[str]
    ) -> None:
        """Undoes the change of a killed `apply`, unless somebody has edited or committed since."""
        emit, killed = origin.services.emit, f"{change.key} was killed before it had finished"
        is_as_left = change in self.history.leading_to(origin.snapshot.tree)
        if not await _is_in_place(origin, change):
            self.history.forget_apply(change, origin.snapshot.tree if is_as_left else None)
        elif edited or origin.snapshot.head != change.head:
            self.history.mark_finished(change)
            since = listing(sorted(map(origin.from_workspace, edited))) or "the branch"
            emit(Notice(f"{killed}. Its change stays, since {since} has changed after it", True))
        else:
            tree = await undo(origin, change)
            self.history.forget_apply(change, tree if is_as_left else None)
            emit(Notice(f"{killed}, so its change is undone"))

    async def _still_applied(self, origin: Origin, change: StoredChange) -> Applied | None:
        """Returns None if nothing of an earlier `apply` is left, or if git cannot tell what is."""
        history = self.history
        if not await _is_in_place(origin, change):
            return None
        if change in history.leading_to(origin.snapshot.tree):
            return Applied(change)
        trees = [earlier.base for earlier in history.leading_to(change.tree)]
        for left in (history.last_tree_after(change.tree), change.tree):
            with suppress(StepError):  # git does not have that tree
                return Applied(change, frozenset(await _differing_paths(origin, left)), trees)
        return None

    async def _link_equivalent_tree(self, origin: Origin) -> None:
        """Links the workspace to a recorded tree that differs only in files that do not count."""
        digests: dict[frozenset[str], str] = {}
        for record in self.history.reduced_trees[:_MOST_COMPARED]:
            paths = frozenset(self._incidental.union(record.entries))
            if paths not in digests:
                digests[paths] = await _tree_without(origin, paths)
            if digests[paths] == record.essence:
                self.history.link_earlier(record.base, origin.snapshot.tree)
                return

    async def _record_reduced_tree(self, origin: Origin, paths: set[str]) -> None:
        self.history.add_reduced_tree(
            origin.snapshot.tree, await _tree_without(origin, paths), paths
        )


# The functions below compare the workspace with a recorded `apply`, and undo or restore its files.
# Unless they say otherwise, they raise StepError if git has pruned the change's trees.


async def _differing_paths(origin: Origin, first: str, second: str | None = None) -> set[str]:
    """Returns the paths that differ between two trees. The second defaults to the workspace's."""
    snapshot = origin.snapshot
    return set(map(path_of, await snapshot.store.changed_entries(first, second or snapshot.tree)))


async def _is_in_place(origin: Origin, change: StoredChange) -> bool:
    """Whether the workspace still has any part of the change. Raises nothing."""
    with suppress(StepError):
        changed = await _differing_paths(origin, change.base, change.tree)
        return bool(changed & await _differing_paths(origin, change.base))
    return origin.snapshot.tree != change.base


async def undone_paths(origin: Origin, change: StoredChange) -> set[str]:
    """Returns the change's paths that have been reverted since. Raises nothing.

    A reverted file is as it was before the change, or as `git checkout .` leaves it.
    """
    undone: set[str] = set()
    with suppress(StepError):
        changed = await _differing_paths(origin, change.base, change.tree)
        changed_again = changed & await _differing_paths(origin, change.tree)
        for earlier in filter(None, (change.base, change.head)):
            undone |= changed_again - await _differing_paths(origin, earlier)
    return undone


async def edited_paths(origin: Origin, change: StoredChange) -> set[str]:
    """Returns the change's paths whose files are neither as it wrote them nor as it found them."""
    changed = await _differing_paths(origin, change.base, change.tree)
    return (
        changed
        & await _differing_paths(origin, change.tree)
        & await _differing_paths(origin, change.base)
    )


async def undo(origin: Origin, change: StoredChange, *, sparing: Container[str] = ()) -> str:
    """Reverts the change in the workspace, except at `sparing`. Returns the new tree."""
    before = await origin.snapshot.store.changed_entries(change.tree, change.base)
    return await write_entries(origin, [entry for entry in before if path_of(entry) not in sparing])


async def entries_at(origin: Origin, change: StoredChange, paths: Container[str]) -> list[str]:
    """Returns the index entries that the change made at these paths.

    They are read from git, since secrets are masked in the record's own entries.
    """
    entries = await origin.snapshot.store.changed_entries(change.base, change.tree)
    return [entry for entry in entries if path_of(entry) in paths]


async def write_entries(origin: Origin, entries: Sequence[str]) -> str:
    """Writes the files of these index entries to the workspace, and returns its new tree."""
    snapshot, tree = origin.snapshot, await origin.tree_with(entries)
    if changed := await snapshot.store.changed_entries(snapshot.tree, tree):
        with reporting_os_errors("change the workspace"):
            await TreeWriter(snapshot, origin.directories).write(tree, changed)
    return tree


async def _has_changed_since(origin: Origin, moment: float) -> bool:
    """Whether a file has been written since then, or a tracked one removed."""
    present = (await origin.snapshot.staged.run("ls-files", "-z")).names
    removed = (await origin.snapshot.store.git.run(origin.root, "ls-files", "-z", "-d")).names
    paths = [origin.root / name for name in {*present, *removed} - {*origin.own_paths}]
    return await in_thread(partial(_latest_change, paths)) > moment


def _latest_change(paths: Iterable[Path]) -> float:
    """Returns the latest ctime. For a removed file, that of its nearest existing parent counts."""
    existing = (next(filter(os.path.lexists, (path, *path.parents))) for path in paths)
    return max((path.lstat().st_ctime for path in existing), default=0)


async def _tree_without(origin: Origin, paths: Iterable[str]) -> str:
    """Returns the id of the workspace's tree without these workspace-relative paths."""
    zeros, from_top = "0" * len(origin.snapshot.tree), map(origin.from_top, paths)
    inside = (path for path in from_top if not path.startswith(("../", "/")))
    return await origin.tree_with([f"0 {zeros}\t{path}" for path in inside])


# The functions below read and write `patches/applied.json`.


def read_applies(directory: Path) -> list[StoredChange]:
    """Returns the changes that a run recorded, or none if the file is missing or damaged."""
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads((directory / APPLIED).read_bytes())
        if stored["version"] == _VERSION:
            changes = (StoredChange(**fields) for fields in stored["applies"])
            return [_with_time_of_kill(change, directory) for change in changes]
    return []


def _with_time_of_kill(change: StoredChange, directory: Path) -> StoredChange:
    """Adds to an open record the latest time at which its run may still have been alive."""
    if not change.opened_at or change.killed_at:
        return change
    last_alive = max(change.opened_at, read_heartbeat(directory) or 0)
    return change._replace(killed_at=last_alive + _SECONDS_TO_NEXT_BEAT)


def write_applies(directory: Path, applies: Sequence[StoredChange], secrets: Secrets) -> None:
    """Replaces the file, or removes it if there are no changes. Raises OSError."""
    path = directory / APPLIED
    if not applies:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
        return
    records = [
        change._replace(entries=secrets.redact_data(list(change.entries)))._asdict()
        for change in applies[-_MOST_KEPT:]
    ]
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        file.write(json.dumps({"version": _VERSION, "applies": records}).encode())
