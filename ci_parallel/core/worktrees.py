"""The contract between the engine and git, for `worktree` and `apply`.

Every method that does work raises StepError if it cannot.
"""

from collections.abc import Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from ci_parallel.core.events import StepEnded
from ci_parallel.core.files import Files
from ci_parallel.core.jobs import Scope
from ci_parallel.core.plan import Step, WorktreeSpec
from ci_parallel.core.results import Changes


class Worktree(Protocol):
    """A private checkout."""

    @property
    def files(self) -> Files: ...

    @property
    def env(self) -> Mapping[str, str]:
        """The variables that make it the workspace of a process."""

    async def collect(
        self, key: str, allow: Sequence[str] | None, deny: Sequence[str]
    ) -> tuple[Changes, str | None]:
        """Stores the patch of all that has changed. Also says why it is refused, if it is."""

    async def remove(self) -> None:
        """Also ends the processes that were started in it. Raises nothing."""


class StoredStep(Struct, frozen=True):
    """A worktree step that an earlier run completed: its end, and that of each step within."""

    ends: Mapping[str, StepEnded]


class StartingPoint(Protocol):
    """The workspace as it is when this is first used. The items of a loop share one."""

    async def look_up(self, key: str, step: Step, scope: Scope) -> tuple[str, StoredStep | None]:
        """The step's fingerprint, and its stored result if that can be reused."""

    async def check_out(self, spec: WorktreeSpec) -> Worktree: ...


class Conflict(Struct, frozen=True):
    # Empty if the patch does not fit this checkout at all.
    files: tuple[str, ...]
    # The positions of the merged patches that changed those files. If none did, the workspace has.
    others: tuple[int, ...]
    # The files are ones that git ignores, and the patch would replace them.
    are_ignored: bool = False


class MergedTree(Struct, frozen=True):
    tree: str
    # By position, in order: each patch that is in it, with the tree as it was after that patch.
    steps: Mapping[int, str]
    conflicts: Mapping[int, Conflict]


class Merge(Protocol):
    """One `apply` at work. No other can change the same workspace until it is closed."""

    async def merge(self, patches: Mapping[int, Changes]) -> MergedTree:
        """Three-way and in order, leaving out those that conflict. Changes no file."""

    async def check_out(self, tree: str, spec: WorktreeSpec) -> Worktree: ...

    async def changes(self, merged: MergedTree) -> Changes:
        """What `write` would do. Stores that as a patch, until `close` if it is never done."""

    async def write(
        self, merged: MergedTree, patches: Mapping[int, Changes], messages: Mapping[int, str]
    ) -> None:
        """Changes the workspace, and makes a commit for each patch that has a message."""

    def close(self) -> None: ...


class Worktrees(Protocol):
    def starting_point(self, files: Files) -> StartingPoint: ...

    async def begin_merge(self, key: str, files: Files) -> Merge: ...

    async def finish(self) -> None:
        """After the last step. Raises nothing."""
