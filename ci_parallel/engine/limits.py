"""What can keep a ready job from starting: a limit that is reached, or a budget that is spent."""

import asyncio
from collections.abc import Callable

from ci_parallel.core.errors import Code, Failure
from ci_parallel.core.jobs import Limit
from ci_parallel.core.plan import Budget
from ci_parallel.core.usage import Usage

Later = Callable[[float, Callable[[], None]], asyncio.TimerHandle]


class Limiter:
    """The state of one Limit: its slots, its pace, and any pause that a server asked for."""

    def __init__(self, limit: Limit, later: Later) -> None:
        self.limit = limit
        self.in_use = 0
        # Set once the runner's key is rejected or its quota is gone.
        self.fatal_error: Failure | None = None
        self._later = later
        self._concurrency = self._full_concurrency = limit.max_parallel or float("inf")
        self._pacing = False
        self._pauses = 0

    @property
    def is_open(self) -> bool:
        return self.in_use < self._concurrency and not self._pacing and not self._pauses

    def take(self) -> None:
        self.in_use += 1
        if self.limit.requests_per_minute:
            # Evenly spaced: providers enforce "60 a minute" as one a second.
            self._pacing = True
            self._later(60 / self.limit.requests_per_minute, self._end_pacing)

    def release(self, *, succeeded: bool) -> None:
        self.in_use -= 1
        if succeeded and not self._pauses and self._concurrency < self._full_concurrency:
            self._concurrency += 1

    def throttle(self, pause: float) -> None:
        """Halves the concurrency, but only once for a burst of 429s."""
        if not self._pauses:
            self._concurrency = max(1, min(self._concurrency, self.in_use + 1) // 2)
        self._pauses += 1
        self._later(pause, self._end_pause)

    def _end_pacing(self) -> None:
        self._pacing = False

    def _end_pause(self) -> None:
        self._pauses -= 1


class BudgetMeter:
    """What has been spent of one budget."""

    def __init__(self, budget: Budget) -> None:
        self._budget = budget
        self._tokens = 0
        self._usd = 0.0

    def charge(self, usage: Usage) -> None:
        self._tokens += usage.tokens
        self._usd = round(self._usd + (usage.cost_usd or 0), 10)

    @property
    def spent(self) -> Failure | None:
        tokens, usd = self._budget.tokens, self._budget.usd
        if tokens is not None and self._tokens >= tokens:
            what = f"{tokens:,} tokens"
        elif usd is not None and self._usd >= usd:
            what = f"{usd:g} USD"
        else:
            return None
        return Failure(Code.BUDGET_EXCEEDED, f"the budget of {what} is spent")
