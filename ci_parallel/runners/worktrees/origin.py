"""A workspace within its repository, and what the worktrees of a run share."""

import posixpath
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path

from msgspec import Struct, field

from ci_parallel.core.answers import StoredChange
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import Changes
from ci_parallel.runners.services import Services
from ci_parallel.system.files import reason
from ci_parallel.system.repository.directories import Directories
from ci_parallel.system.repository.snapshots import Snapshot


class Applied(Struct, frozen=True):
    """An `apply` of an earlier run, of which something is still in the workspace."""

    change: StoredChange
    # If the workspace is not as that run left it: the paths that differ, and the trees from which
    # the applied steps may have started.
    edited: frozenset[str] = frozenset()
    earlier_trees: Sequence[str] = ()


class Origin(Struct, frozen=True):
    """A snapshot of the repository that a workspace is in."""

    services: Services
    directories: Directories
    snapshot: Snapshot
    # From the top of the repository to the workspace: "." if that is the top.
    prefix: str
    # Our own output, from the top of the repository.
    own_paths: Sequence[str]
    # Latest first.
    applies: Sequence[Applied] = ()
    # What the tree was at earlier points of the runs that led to these very files, latest first.
    earlier_trees: Sequence[str] = ()
    # By the patterns of a `copy` or a `link`: what they match. All the items share one search.
    matches: dict[tuple[str, ...], list[str]] = field(default_factory=dict)
    # The directories from which Python imports the repository's code.
    import_paths: Sequence[str] = ()

    @property
    def root(self) -> Path:
        return self.snapshot.store.root

    def holds(self, applied: Applied, fingerprint: str | None, files: Iterable[str]) -> bool:
        """Whether that applied the step's patch, and nobody has edited its files since."""
        is_untouched = applied.edited.isdisjoint(map(self.from_top, files))
        return fingerprint in applied.change.steps and is_untouched

    def is_applied(self, patch: Changes) -> bool:
        return any(self.holds(applied, patch.fingerprint, patch.files) for applied in self.applies)

    def paths_applied_by(self, applied: Applied, patches: Iterable[Changes]) -> set[str]:
        held = (patch for patch in patches if self.holds(applied, patch.fingerprint, patch.files))
        return {self.from_top(path) for patch in held for path in patch.files}

    async def tree_with(self, entries: Sequence[str], base: str | None = None) -> str:
        """The snapshot's tree, or else `base`, with these entries in place of its own."""
        store, index_path = self.snapshot.store, self.directories.new_path()
        return await store.tree_with(base or self.snapshot.tree, entries, index_path)

    def from_top(self, path: str) -> str:
        return posixpath.normpath(posixpath.join(self.prefix, path))

    def from_workspace(self, path: str) -> str:
        return posixpath.relpath(f"/{path}", f"/{self.prefix}")


@contextmanager
def reporting_os_errors(action: str, code: Code = Code.GIT_ERROR) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise StepError(code, f"cannot {action}: {reason(error)}") from None
