"""Which code is checked out when a job starts. That is a part of a reusable job's fingerprint."""

import math
import os
from collections.abc import Callable, Mapping

from ci_parallel.core.bounds import MIB
from ci_parallel.core.keys import outermost_loop_of, without_indexes
from ci_parallel.core.structs import replace
from ci_parallel.system.git import CheckoutState, inspect_checkout, repository_of
from ci_parallel.system.untracked import untracked_digest
from ci_parallel.system.workspace import Workspace

# A plan with no `reuse` may get one later, but that is not worth reading large files for.
_MOST_UNTRACKED_WITHOUT_REUSE = 4 * MIB


class CheckoutWatch:
    """Asks git again only when something may have changed a file, since that takes a while.

    The items of a loop end in no fixed order. If each saw what the earlier ones left, reuse would
    be a matter of chance. So a loop does not see its own `save_to` files and reusable jobs.
    """

    def __init__(
        self,
        files: Workspace,
        environ: Mapping[str, str],
        *,
        is_own_file: Callable[[str], bool],
        is_left_over: Callable[[str], bool] | None,
        has_reuse: bool,
    ) -> None:
        """The functions take an absolute path, and say that the file does not count.

        `is_own_file` is asked about untracked files. `is_left_over` tells what an earlier run's
        `save_to` wrote, which was not there when that run started.
        """
        self._files = files
        self._environ = environ
        self._is_own_file = is_own_file
        self._is_left_over = is_left_over
        self._most_untracked = math.inf if has_reuse else _MOST_UNTRACKED_WITHOUT_REUSE
        self.at_start = self.latest = self._inspect(files.saves)
        # How many saves `latest` has seen in full. None if it is out of date.
        self._latest_saves: int | None = 0
        self._has_job_ended = False
        # By a step's key without indexes: whether it started before anything could change a file.
        self._came_first: dict[str, bool] = {}
        # By the key of a loop: how many saves came before it, and the state that its jobs share.
        self._saves_before: dict[str, int] = {}
        self._states: dict[str, CheckoutState] = {}

    def state_for(self, key: str) -> CheckoutState:
        """Blocks."""
        loop, files = outermost_loop_of(key), self._files
        if loop not in self._states:
            saves = self._saves_before.setdefault(loop, files.saves)
            if saves != files.saves:
                self.latest, self._latest_saves = self._inspect(saves), None
            elif saves != self._latest_saves:
                self.latest, self._latest_saves = self._inspect(saves), saves
            self._states[loop] = self.latest
        return self._states[loop]

    def sees_start(self, key: str) -> bool:
        """Whether `at_start` is what the job starts from, which takes no git to tell."""
        is_untouched = not (self._has_job_ended or self._files.saves)
        return self._came_first.setdefault(without_indexes(key), is_untouched)

    def job_ended(self, *, is_reusable: bool) -> None:
        """For a job that really ran, and may have changed files."""
        self._latest_saves, self._has_job_ended = None, True
        if not is_reusable:
            self._states.clear()

    def _inspect(self, saves: int) -> CheckoutState:
        """Sees only the first so many of this run's saves."""
        files, is_left_over = self._files, self._is_left_over

        def is_unseen(path: str) -> bool:
            return files.is_as_saved(path, after=saves) or bool(is_left_over and is_left_over(path))

        has_unseen = is_left_over or saves != files.saves
        state = inspect_checkout(files.root, self._environ, is_unseen if has_unseen else None)
        root = repository_of(files.root, self._environ)
        if root is None or state.problem:
            return state
        digest = untracked_digest(
            root,
            self._environ,
            lambda path: self._is_own_file(path) or is_unseen(path),
            self._most_untracked,
        )
        return replace(state, untracked=digest or os.urandom(16).hex())
