"""Which code is checked out when a job starts. That is a part of a reusable job's fingerprint."""

from collections.abc import Mapping
from functools import partial

from ci_parallel.core.keys import outermost_loop_of
from ci_parallel.system.git import CheckoutState, inspect_checkout
from ci_parallel.system.workspace import Workspace


class CheckoutWatch:
    """Asks git again only when something may have changed a tracked file, since that takes a while.

    The items of a loop end in no fixed order. If each saw what the earlier ones left, reuse would
    be a matter of chance. So a loop does not see its own `save_to` files and reusable jobs.
    """

    def __init__(self, files: Workspace, environ: Mapping[str, str]) -> None:
        self._files = files
        self._environ = environ
        self.at_start = self.latest = inspect_checkout(files.root, environ)
        # How many saves `latest` has seen in full. None if it is out of date.
        self._latest_saves: int | None = 0
        # By the key of a loop: how many saves came before it, and the state that its jobs share.
        self._saves_before: dict[str, int] = {}
        self._states: dict[str, CheckoutState] = {}

    def state_for(self, key: str) -> CheckoutState:
        """Blocks."""
        loop, files = outermost_loop_of(key), self._files
        if loop not in self._states:
            saves = self._saves_before.setdefault(loop, files.saves)
            if saves != files.saves:
                is_own = partial(files.is_as_saved, after=saves)
                self.latest = inspect_checkout(files.root, self._environ, is_own)
                self._latest_saves = None
            elif saves != self._latest_saves:
                self.latest, self._latest_saves = inspect_checkout(files.root, self._environ), saves
            self._states[loop] = self.latest
        return self._states[loop]

    def job_ended(self, *, is_reusable: bool) -> None:
        """For a job that really ran, and may have changed files."""
        self._latest_saves = None
        if not is_reusable:
            self._states.clear()
