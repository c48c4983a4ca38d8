"""Tells that a workspace is what earlier runs made of it, so that nothing is applied twice.

A run records a change each time that it finds the workspace's tree altered: by an `apply`, or by
the steps since it last looked. A later run follows those changes backwards from the tree that it
finds. That gives the trees that its worktree steps started from, and the patches that are applied.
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
from ci_parallel.features.resume.answers import StoredChange
from ci_parallel.features.worktrees.origin import Applied, Origin, reporting_os_errors
from ci_parallel.store.directory import APPLIED, read_heartbeat
from ci_parallel.system.files import atomic_write
from ci_parallel.system.git.store import path_of
from ci_parallel.system.git.writing import TreeWriter
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.tasks import in_thread

_MOST_ALIKE = 20

# Each costs a call of git, and an output directory may be in use for years.
_MOST_COMPARED = 10

_VERSION = 1
_MOST_KEPT = 1000
_SECONDS_TO_NEXT_BEAT = 1.25


class History:
    """The methods that record something raise StepError."""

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
        # By the tree that each led to.
        self._changes = {change.tree: change for change in earlier if change.tree}
        # Those whose step has not yet had its turn in this run.
        self._pending = set(self._changes) if resumes else set()
        # What a killed run's last steps did. It has no `tree`, since the run never saw the outcome.
        self.left_open = next(
            (
                change
                for change in earlier
                if not change.tree and change.workspace == self._workspace
            ),
            None,
        )
        self._alike = {change.essence: change for change in earlier if change.essence}
        self._resumes = resumes
        # The tree that this run has seen last.
        self.latest: str | None = None

    @property
    def unfinished(self) -> list[StoredChange]:
        return [change for change in self._changes.values() if not change.is_written]

    @property
    def pending_applies(self) -> list[StoredChange]:
        """Latest first."""
        changes = reversed(self._changes.values())
        return [change for change in changes if change.steps and change.tree in self._pending]

    @property
    def alike(self) -> list[StoredChange]:
        """The records with an `essence`, latest first."""
        return list(reversed(self._alike.values()))

    def leading_to(self, tree: str) -> Iterator[StoredChange]:
        """Latest first."""
        changes = dict(self._changes)
        while change := changes.pop(tree, None):
            yield change
            tree = change.base

    def earlier_trees(self, tree: str) -> list[str]:
        """What the tree was before the changes that this run has not yet reached."""
        ahead = takewhile(lambda change: change.tree in self._pending, self.leading_to(tree))
        return [change.base for change in ahead]

    def last_after(self, tree: str) -> str:
        """The last tree that this one went on to."""
        for change in self._changes.values():
            tree = change.tree if change.base == tree else tree
        return tree

    def has_apply_behind(self, tree: str | None) -> bool:
        return any(change.steps for change in self.leading_to(tree or ""))

    def pass_over(self, key: str) -> None:
        """From here on, what led up to this step is a true part of what later ones start from."""
        self._pending -= {tree for tree, change in self._changes.items() if change.key == key}

    def see(self, key: str, tree: str) -> None:
        """A step has found the workspace with this tree."""
        if tree != self.latest:
            if self.latest:
                self._link(StoredChange(key, self.latest, tree))
            self.latest = tree
            self._write()

    def link_earlier(self, earlier: str, tree: str) -> None:
        """The workspace is to count as what an earlier run made of that tree."""
        if self._link(StoredChange("", earlier, tree)) and self._resumes:
            self._pending.add(tree)

    def add_alike(self, tree: str, essence: str, without: Iterable[str]) -> None:
        self._alike.pop(essence, None)
        self._alike[essence] = StoredChange("", tree, "", entries=sorted(without), essence=essence)

    def add_apply(self, change: StoredChange) -> None:
        self._changes.pop(change.tree, None)
        self._changes[change.tree] = change
        self._pending.discard(change.tree)
        self.latest = change.tree
        self._write()

    def forget_apply(self, change: StoredChange, tree: str | None) -> None:
        """It has been undone. `tree` is what that left, if all else in it is the run's own work."""
        self._changes.pop(change.tree, None)
        self._changes = {
            later.tree: later for later in self._changes.values() if later.base != change.tree
        }
        if tree:
            self.link_earlier(change.base, tree)
        self.latest = tree if self.latest else None
        self._write()

    def take_as_finished(self, change: StoredChange) -> None:
        self._changes[change.tree] = change._replace(is_written=True)
        self._write()

    def take_as_not_applied(self, change: StoredChange, tree: str) -> None:
        """It was written only in part, which left this tree."""
        del self._changes[change.tree]
        self._changes[tree] = change._replace(tree=tree, steps=(), entries=(), is_written=True)
        self._pending.add(tree)

    def finish(self, tree: str | None) -> None:
        """A later step, such as a formatter, must not hide the `apply` from a resumed run.

        If git cannot tell the last tree, that is left to the next run, as after a kill.
        """
        if tree:
            self.see("", tree)
            self.latest = None
        self._write()

    def _link(self, change: StoredChange) -> bool:
        """Going back to an earlier tree is no change: what led to that tree still describes it."""
        earlier = (change.base, *(before.base for before in self.leading_to(change.base)))
        is_new = change.tree not in earlier and change.tree not in self._changes
        if is_new:
            self._changes[change.tree] = change
        return is_new

    def _write(self) -> None:
        changes = [*self._changes.values(), *list(self._alike.values())[-_MOST_ALIKE:]]
        if self.latest:
            still_open = StoredChange("", self.latest, "", workspace=self._workspace)
            changes.append(still_open._replace(opened_at=time.time()))
        with reporting_os_errors("record what is applied", Code.OUTPUT_ERROR):
            self._save(changes)


# What is left in the workspace of an `apply`, and taking it out or putting it back.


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


# Compares the workspace with what earlier runs recorded, and records what this run finds.


class Recognition:
    """Its methods raise StepError."""

    def __init__(self, history: History, incidental: Sequence[str]) -> None:
        """`incidental` are the plan and this run's log, relative to the workspace."""
        self.history = history
        self._incidental = set(incidental)
        # The files of the steps that have failed, which a person may put right before resuming.
        self._of_failed_steps: set[str] = set()

    def add_failed_step(self, files: Iterable[str]) -> None:
        self._of_failed_steps.update(files)

    async def recover(self, origin: Origin, *, may_write: bool) -> None:
        """From a run that was killed."""
        history, tree = self.history, origin.snapshot.tree
        left_open = history.left_open
        if left_open and not await has_changed_since(origin, left_open.killed_at):
            history.link_earlier(left_open.base, tree)
        for change in history.unfinished[-1:] if may_write else ():
            try:
                edited = await edited_paths(origin, change)
            except StepError:  # git lacks its trees
                if await origin.tree_with(change.entries) == change.tree:
                    # Merging its patches again writes only what is still missing.
                    history.take_as_not_applied(change, tree)
            else:
                await self._undo(origin, change, edited)

    async def recognised(self, key: str, origin: Origin, *, passes: bool) -> Origin:
        """With what earlier runs did to lead to it. `passes`: the step's turn ends with this."""
        history, tree = self.history, origin.snapshot.tree
        for earlier in origin.earlier_trees:
            history.link_earlier(earlier, tree)
        if history.latest is None:
            await self._find_alike(origin)
        if tree != history.latest:
            await self._add_alike(origin, self._incidental)
        history.see(key, tree)
        if passes:
            history.pass_over(key)
        applies = [
            found
            for change in history.pending_applies[:_MOST_COMPARED]
            if (found := await self._what_is_left(origin, change))
        ]
        return replace(origin, applies=applies, earlier_trees=history.earlier_trees(tree))

    async def finish(self, origin: Origin | None) -> None:
        """There is no `origin` if git failed."""
        history = self.history
        if origin:
            await self._add_alike(origin, self._incidental | self._of_failed_steps)
            if history.latest != origin.snapshot.tree and history.has_apply_behind(history.latest):
                await origin.snapshot.store.keep_trees([origin.snapshot.tree])
        history.finish(origin.snapshot.tree if origin else None)

    async def _undo(self, origin: Origin, change: StoredChange, edited: set[str]) -> None:
        """Unless somebody has built on the change since."""
        emit, killed = origin.services.emit, f"{change.key} was killed before it had finished"
        is_as_left = change in self.history.leading_to(origin.snapshot.tree)
        if not await is_in_place(origin, change):
            self.history.forget_apply(change, origin.snapshot.tree if is_as_left else None)
        elif edited or origin.snapshot.head != change.head:
            self.history.take_as_finished(change)
            since = listing(sorted(map(origin.from_workspace, edited))) or "the branch"
            emit(Notice(f"{killed}. Its change stays, since {since} has changed after it", True))
        else:
            tree = await undo(origin, change)
            self.history.forget_apply(change, tree if is_as_left else None)
            emit(Notice(f"{killed}, so its change is undone"))

    async def _what_is_left(self, origin: Origin, change: StoredChange) -> Applied | None:
        history = self.history
        if not await is_in_place(origin, change):
            return None
        if change in history.leading_to(origin.snapshot.tree):
            return Applied(change)
        trees = [earlier.base for earlier in history.leading_to(change.tree)]
        for left in (history.last_after(change.tree), change.tree):
            with suppress(StepError):  # git does not have that tree
                return Applied(change, frozenset(await differing(origin, left)), trees)
        return None

    async def _find_alike(self, origin: Origin) -> None:
        """An earlier tree from which this one differs only in files that need not count."""
        digests: dict[frozenset[str], str] = {}
        for record in self.history.alike[:_MOST_COMPARED]:
            paths = frozenset(self._incidental.union(record.entries))
            if paths not in digests:
                digests[paths] = await _tree_without(origin, paths)
            if digests[paths] == record.essence:
                self.history.link_earlier(record.base, origin.snapshot.tree)
                return

    async def _add_alike(self, origin: Origin, paths: set[str]) -> None:
        self.history.add_alike(origin.snapshot.tree, await _tree_without(origin, paths), paths)


async def _tree_without(origin: Origin, paths: Iterable[str]) -> str:
    zeros, from_top = "0" * len(origin.snapshot.tree), map(origin.from_top, paths)
    inside = (path for path in from_top if not path.startswith(("../", "/")))
    return await origin.tree_with([f"0 {zeros}\t{path}" for path in inside])


# `patches/applied.json`: what earlier runs put into the workspace, so that none does it twice.


def read_applies(directory: Path) -> "list[StoredChange]":
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads((directory / APPLIED).read_bytes())
        if stored["version"] == _VERSION:
            changes = (StoredChange(**fields) for fields in stored["applies"])
            return [_with_time_of_kill(change, directory) for change in changes]
    return []


def _with_time_of_kill(change: "StoredChange", directory: Path) -> "StoredChange":
    if not change.opened_at or change.killed_at:
        return change
    last_alive = max(change.opened_at, read_heartbeat(directory) or 0)
    return change._replace(killed_at=last_alive + _SECONDS_TO_NEXT_BEAT)


def write_applies(directory: Path, applies: "Sequence[StoredChange]", secrets: Secrets) -> None:
    """Raises OSError."""
    path = directory / APPLIED
    if not applies:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
        return
    records = [
        one._replace(entries=secrets.redact_data(list(one.entries)))._asdict()
        for one in applies[-_MOST_KEPT:]
    ]
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        file.write(json.dumps({"version": _VERSION, "applies": records}).encode())
