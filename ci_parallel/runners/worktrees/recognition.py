"""Compares the workspace with what earlier runs recorded, and records what this run finds."""

from collections.abc import Iterable, Sequence
from contextlib import suppress

from ci_parallel.core.answers import StoredChange
from ci_parallel.core.errors import StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.structs import replace
from ci_parallel.core.values import listing
from ci_parallel.runners.worktrees import applied
from ci_parallel.runners.worktrees.history import History
from ci_parallel.runners.worktrees.origin import Applied, Origin

# Each costs a call of git, and an output directory may be in use for years.
_MOST_COMPARED = 10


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
        if left_open and not await applied.has_changed_since(origin, left_open.killed_at):
            history.link_earlier(left_open.base, tree)
        for change in history.unfinished[-1:] if may_write else ():
            try:
                edited = await applied.edited_paths(origin, change)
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
        if not await applied.is_in_place(origin, change):
            self.history.forget_apply(change, origin.snapshot.tree if is_as_left else None)
        elif edited or origin.snapshot.head != change.head:
            self.history.take_as_finished(change)
            since = listing(sorted(map(origin.from_workspace, edited))) or "the branch"
            emit(Notice(f"{killed}. Its change stays, since {since} has changed after it", True))
        else:
            tree = await applied.undo(origin, change)
            self.history.forget_apply(change, tree if is_as_left else None)
            emit(Notice(f"{killed}, so its change is undone"))

    async def _what_is_left(self, origin: Origin, change: StoredChange) -> Applied | None:
        history = self.history
        if not await applied.is_in_place(origin, change):
            return None
        if change in history.leading_to(origin.snapshot.tree):
            return Applied(change)
        trees = [earlier.base for earlier in history.leading_to(change.tree)]
        for left in (history.last_after(change.tree), change.tree):
            with suppress(StepError):  # git does not have that tree
                return Applied(change, frozenset(await applied.differing(origin, left)), trees)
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
