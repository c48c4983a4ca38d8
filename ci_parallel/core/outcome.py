"""How a whole run ended."""

from msgspec import Struct

from ci_parallel.core.errors import Failure
from ci_parallel.core.results import Export, FailureEntry, Result, Status
from ci_parallel.core.structs import replace
from ci_parallel.core.usage import Spending, Usage
from ci_parallel.core.values import Json


class Outcome(Struct, frozen=True):
    status: Status
    error: Failure | None
    steps: tuple[Result, ...]
    outputs: dict[str, Json]
    usage: Usage
    exports: tuple[Export, ...]
    counts: dict[str, int]
    failures: list[FailureEntry]
    # Some of `usage` has an unknown cost.
    has_unpriced: bool = False
    # Of this run alone: without what was reused, or what the shards of a merge used.
    spent: Spending = Spending()
    reused_count: int = 0
    is_mock: bool = False
    flaky: tuple[str, ...] = ()
    cached_count: int = 0
    # The error is not a step's.
    has_own_error: bool = False

    @property
    def total(self) -> Spending:
        return Spending(self.usage, self.has_unpriced)

    def failed_by(self, failure: Failure | None) -> "Outcome":
        """With an error from outside the steps, if there is one. A cancelled run stays so."""
        if failure is None:
            return self
        status = self.status if self.status is Status.CANCELLED else Status.FAILED
        return replace(self, status=status, error=failure, has_own_error=True)
