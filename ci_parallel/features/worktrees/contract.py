"""The contract between the engine and git, for `worktree` and `apply`.

Every method that does work raises StepError if it cannot.
"""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from ci_parallel.core.errors import NotKnownError
from ci_parallel.core.files import Files
from ci_parallel.core.results import Changes
from ci_parallel.features.resume.answers import StoredStep
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.steps import Step, WorktreeSpec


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


class StartingPoint(Protocol):
    """The workspace as it is when this is first used. The items of a loop share one."""

    async def look_up(self, key: str, step: Step, scope: Scope) -> tuple[str, StoredStep | None]:
        """The step's fingerprint, and its stored result if that can be reused."""

    async def check_out(self, spec: WorktreeSpec, patches: Mapping[str, Changes]) -> Worktree:
        """With these patches merged into it, in order."""

    def failed(self, files: Iterable[str]) -> None:
        """A step has. If a person then edits its files, the others can still be reused."""


class Conflict(Struct, frozen=True):
    # Empty if the patch does not fit this checkout at all.
    files: tuple[str, ...]
    # The keys of the merged patches that changed those files. If none did, the workspace has.
    others: tuple[str, ...]
    # The files are ones that git ignores, and the patch would replace them.
    are_ignored: bool = False
    # The patch was made on top of `others`, and those are not merged.
    lacks_others: bool = False


class MergedTree(Struct, frozen=True):
    tree: str
    # By key, in order: each patch that is in it, with the tree as it was after that patch.
    steps: Mapping[str, str]
    conflicts: Mapping[str, Conflict]


class Merge(Protocol):
    """One `apply` at work. No other can change the same workspace until it is closed.

    Patches are given by the keys of the steps that made them.
    """

    async def merge(self, patches: Mapping[str, Changes]) -> MergedTree:
        """Three-way and in order, leaving out those that conflict. Changes no file."""

    async def check_out(self, tree: str, spec: WorktreeSpec) -> Worktree: ...

    def is_new(self, merged: MergedTree) -> bool:
        """Whether it differs from the workspace."""

    async def changes(self, merged: MergedTree, patches: Mapping[str, Changes]) -> Changes:
        """What `write` would do, and what an earlier run did of these patches. Stores the patch."""

    async def write(self, merged: MergedTree, patches: Mapping[str, Changes]) -> None:
        """Changes the workspace's files. Either `keep` or `undo` must follow."""

    async def keep(
        self, merged: MergedTree, patches: Mapping[str, Changes], messages: Mapping[str, str]
    ) -> None:
        """Makes a commit for each patch that has a message, and has none yet."""

    async def undo(self) -> None: ...

    def close(self, *, is_applied: bool) -> None: ...


class Worktrees(Protocol):
    def starting_point(self, key: str, files: Files) -> StartingPoint:
        """For a worktree step, or a loop of them."""

    async def begin_merge(self, key: str, files: Files, patches: Collection[Changes]) -> Merge: ...


class WorktreesInPlace:
    """In a dry run, steps that resume would not reuse read the workspace itself."""

    def __init__(self, real: Worktrees | None) -> None:
        self._real = real

    def starting_point(self, key: str, files: Files) -> "_InPlace":
        return _InPlace(files, self._real.starting_point(key, files) if self._real else None)

    async def begin_merge(self, key: str, files: Files, patches: Collection[Changes]) -> Merge:
        raise NotKnownError


class _InPlace:
    def __init__(self, files: Files, real: StartingPoint | None) -> None:
        self.files = files
        self.env = {"GITHUB_WORKSPACE": str(files.root)}
        self._real = real

    async def look_up(self, key: str, step: Step, scope: Scope) -> tuple[str, StoredStep | None]:
        return await self._real.look_up(key, step, scope) if self._real else ("", None)

    async def check_out(self, spec: WorktreeSpec, patches: Mapping[str, Changes]) -> "_InPlace":
        return self

    def failed(self, files: Iterable[str]) -> None:
        pass

    async def collect(
        self, key: str, allow: Sequence[str] | None, deny: Sequence[str]
    ) -> tuple[Changes, str | None]:
        return Changes((), ""), None

    async def remove(self) -> None:
        pass
