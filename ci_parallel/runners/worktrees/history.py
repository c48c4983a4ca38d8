"""Tells that a workspace is what an earlier run made of it, so that nothing is applied twice."""

from collections.abc import Callable, Iterator, Sequence

from ci_parallel.core.answers import StoredApply
from ci_parallel.core.errors import Code
from ci_parallel.core.events import Notice
from ci_parallel.runners.services import Services
from ci_parallel.runners.worktrees.origin import Origin, reporting_os_errors


class History:
    def __init__(
        self,
        earlier: Sequence[StoredApply],
        save: Callable[[Sequence[StoredApply]], None],
        services: Services,
    ) -> None:
        self._all = list(earlier)
        # Those whose `apply` step has not yet had its turn in this run, by the tree that each left.
        self._pending = {one.tree: one for one in earlier}
        self._save = save
        self._services = services
        self._has_warned = False

    async def behind(self, origin: Origin) -> list[StoredApply]:
        """The changes of earlier runs that led to these very files, latest first."""
        if found := list(self._leading_to(origin.snapshot.tree)):
            return found
        for one in self._pending.values():
            if not one.is_written and await _completed_tree(origin, one) == one.tree:
                # Merging its patches again writes only what is still missing.
                return [one._replace(steps=()), *self._leading_to(one.base)]
        await self._warn_if_applied(origin)
        return []

    def add(self, change: StoredApply) -> None:
        """Raises StepError."""
        self._all = [*(one for one in self._all if one.tree != change.tree), change]
        with reporting_os_errors("record what is applied", Code.OUTPUT_ERROR):
            self._save(self._all)

    def pass_over(self, key: str) -> None:
        """From here on, what this `apply` did is a true part of what later steps start from."""
        self._pending = {tree: one for tree, one in self._pending.items() if one.key != key}

    def _leading_to(self, tree: str) -> Iterator[StoredApply]:
        pending = dict(self._pending)
        while change := pending.pop(tree, None):
            yield change
            tree = change.base

    async def _warn_if_applied(self, origin: Origin) -> None:
        if self._has_warned or not self._pending:
            return
        listed = await origin.snapshot.staged.run("ls-files", "-z", "--stage")
        entries = {entry.replace(" 0\t", "\t", 1) for entry in listed.names}
        for one in self._pending.values():
            if not self._has_warned and not entries.isdisjoint(one.entries):
                self._has_warned = True
                message = (
                    f"the workspace holds what {one.key} applied in an earlier run, and has "
                    "changed since. Worktree steps run again, on top of those changes"
                )
                self._services.emit(Notice(message, is_warning=True))


async def _completed_tree(origin: Origin, change: StoredApply) -> str:
    index = origin.snapshot.store.new_index(origin.directories.new_path())
    await index.run("read-tree", origin.snapshot.tree)
    await index.put(change.entries)
    return (await index.run("write-tree", "--missing-ok")).line
