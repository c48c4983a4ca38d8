"""Tells that a workspace is what earlier runs made of it, so that nothing is applied twice.

A run records a change each time that it finds the workspace's tree altered: by an `apply`, or by
the steps since it last looked. A later run follows those changes backwards from the tree that it
finds. That gives the trees that its worktree steps started from, and the patches that are applied.
"""

import hashlib
import os
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import takewhile
from pathlib import Path

from ci_parallel.core.answers import StoredChange
from ci_parallel.core.errors import Code
from ci_parallel.runners.worktrees.origin import reporting_os_errors

_MOST_ALIKE = 20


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
