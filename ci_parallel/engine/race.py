"""`first: N`: a group that completes as soon as N of its members have."""

from collections.abc import Callable, Iterable, Mapping, Sequence

from ci_parallel.core.errors import NEVER_TOLERATED, Code
from ci_parallel.core.jobs import Scope
from ci_parallel.core.labels import Excerpt
from ci_parallel.core.results import Result, Status
from ci_parallel.core.structs import replace
from ci_parallel.engine.failures import Severity, with_causes


class Race:
    """Counts the winners.

    In a resumed run the earlier winners go first, and the others wait. They wait only while those
    are being reused: once one of them starts a job for real, the race is open to all.
    """

    def __init__(self, needed: int, on_open: Callable[[], None]) -> None:
        self.needed = needed
        self.winners: list[str] = []
        # By position, in the order in which they finished then.
        self.earlier_winners: list[int] = []
        self.has_quota_failure = False
        self._awaited: set[int] = set()
        self._on_open = on_open

    @property
    def is_won(self) -> bool:
        return len(self.winners) == self.needed

    @property
    def is_open(self) -> bool:
        return not self._awaited

    def recall(self, members: Iterable[tuple[int, str]], ranks: Mapping[str, int]) -> None:
        """`members` are positions with their keys. `ranks` is `EngineContext.completed_before`."""
        completed = sorted((ranks[key], position) for position, key in members if key in ranks)
        self.earlier_winners = [position for _, position in completed[: self.needed]]
        self._awaited = set(self.earlier_winners)

    def scope_for(self, position: int, scope: Scope) -> Scope:
        def on_new_work() -> None:
            self._awaited.clear()
            self._on_open()
            if scope.on_new_work:
                scope.on_new_work()

        return replace(scope, on_new_work=on_new_work) if position in self._awaited else scope

    def add(self, position: int, result: Result) -> bool:
        """Takes a member that has ended. Returns whether that has decided the race."""
        self._awaited.discard(position)
        if result.status is not Status.COMPLETED or self.is_won:
            return False
        self.winners.append(result.key)
        return self.is_won

    def severity_of(self, result: Result, severity: Severity) -> Severity:
        """One member's spent quota is no reason to stop those that use another runner."""
        codes = {one.error.code for one in result.failures() if not one.tolerated}
        if codes & NEVER_TOLERATED == {Code.QUOTA}:
            self.has_quota_failure = True
            return Severity.ORDINARY
        return severity

    def explain(self, failed: Sequence[Result], excerpt: Excerpt) -> str:
        verdict = f"`first` needs {self.needed:,} to complete, and {len(self.winners):,} did"
        return with_causes(verdict, [one for one in failed if one.error], excerpt)
