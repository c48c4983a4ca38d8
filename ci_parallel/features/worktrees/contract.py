"""What the `worktree` and `apply` steps need from git, and a stand-in for dry runs.

`service.py` has the real implementation. Unless a method says otherwise, it raises StepError if it
cannot do its work.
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
        """Stores all changes as a patch. Returns them, and why they are rejected if they are."""

    async def remove(self) -> None:
        """Ends the processes that were started in the checkout, and deletes it. Raises nothing."""


class StartingPoint(Protocol):
    """A snapshot of the workspace, taken on first use. The items of a loop share one."""

    async def look_up(self, key: str, step: Step, scope: Scope) -> tuple[str, StoredStep | None]:
        """Returns the step's fingerprint, and its stored result if that can be reused."""

    async def check_out(self, spec: WorktreeSpec, patches: Mapping[str, Changes]) -> Worktree:
        """Makes a worktree of the snapshot with these patches merged into it, in order."""

    def note_failure(self, files: Iterable[str]) -> None:
        """Notes the files of a failed step.

        If a person edits them before resuming, the other steps can still be reused.
        """


class Conflict(Struct, frozen=True):
    """Why a patch could not be merged."""

    # The files that conflict. There are none if the patch does not fit this checkout at all.
    files: tuple[str, ...]
    # The keys of the merged patches that changed those files. If there are none, the files were
    # changed in the workspace.
    others: tuple[str, ...]
    # The files are ones that git ignores, and the patch would replace them.
    are_ignored: bool = False
    # The patch was made on top of `others`, and those are not merged.
    lacks_others: bool = False


class MergedTree(Struct, frozen=True):
    """The git tree that results from merging patches, and the patches that were left out."""

    tree: str
    # The tree after each merged patch, by the patch's key, in the order of merging.
    steps: Mapping[str, str]
    conflicts: Mapping[str, Conflict]


class Merge(Protocol):
    """One running `apply`. No other can change the same workspace until this one is closed.

    Patches are indexed by the keys of the steps that made them.
    """

    async def merge(self, patches: Mapping[str, Changes]) -> MergedTree:
        """Merges the patches three-way and in order, leaving out conflicts. Writes no file."""

    async def check_out(self, tree: str, spec: WorktreeSpec) -> Worktree:
        """Makes a worktree of a merged tree, for `check` to run in."""

    def is_new(self, merged: MergedTree) -> bool:
        """Whether the merged tree differs from the workspace."""

    async def changes(self, merged: MergedTree, patches: Mapping[str, Changes]) -> Changes:
        """Stores and returns what `write` would change.

        The result includes what an earlier run has already applied of these patches.
        """

    async def write(self, merged: MergedTree, patches: Mapping[str, Changes]) -> None:
        """Changes the workspace's files. Either `keep` or `undo` must follow."""

    async def keep(
        self, merged: MergedTree, patches: Mapping[str, Changes], messages: Mapping[str, str]
    ) -> None:
        """Makes the change final, and commits each uncommitted patch that has a message."""

    async def undo(self) -> None:
        """Reverts what `write` did, except in files that have been edited since."""

    def close(self, *, is_applied: bool) -> None:
        """Lets the next `apply` start. Unless `is_applied`, it deletes the stored patch."""


class Worktrees(Protocol):
    """The entry point to git for all the `worktree` and `apply` steps of a run."""

    def starting_point(self, key: str, files: Files) -> StartingPoint:
        """Returns the starting point for a worktree step, or for a loop of them."""

    async def begin_merge(self, key: str, files: Files, patches: Collection[Changes]) -> Merge:
        """Waits until no other `apply` is changing the workspace, and takes a snapshot of it."""


class WorktreesInPlace:
    """Stands in for git in a dry run, where a worktree step reads the workspace itself.

    `real` is used only to find the steps that resume would reuse.
    """

    def __init__(self, real: Worktrees | None) -> None:
        self._real = real

    def starting_point(self, key: str, files: Files) -> "_InPlace":
        return _InPlace(files, self._real.starting_point(key, files) if self._real else None)

    async def begin_merge(self, key: str, files: Files, patches: Collection[Changes]) -> Merge:
        raise NotKnownError


class _InPlace:
    """A starting point that is also its own worktree, and never has changes."""

    def __init__(self, files: Files, real: StartingPoint | None) -> None:
        self.files = files
        self.env = {"GITHUB_WORKSPACE": str(files.root)}
        self._real = real

    async def look_up(self, key: str, step: Step, scope: Scope) -> tuple[str, StoredStep | None]:
        return await self._real.look_up(key, step, scope) if self._real else ("", None)

    async def check_out(self, spec: WorktreeSpec, patches: Mapping[str, Changes]) -> "_InPlace":
        return self

    def note_failure(self, files: Iterable[str]) -> None:
        pass

    async def collect(
        self, key: str, allow: Sequence[str] | None, deny: Sequence[str]
    ) -> tuple[Changes, str | None]:
        return Changes((), ""), None

    async def remove(self) -> None:
        pass
