"""A run's counts, time and cost. The log, the summary and both timelines show these words."""

from collections.abc import Mapping

from msgspec import Struct

from ci_parallel.core.attempts import Spending
from ci_parallel.core.events import RunFinished, RunStarted
from ci_parallel.core.results import Kind, Status
from ci_parallel.core.units import format_duration, format_moment, parse_moment
from ci_parallel.core.values import plural
from ci_parallel.report.wording import describe_counts, describe_kind, describe_usage

# The statuses in the order in which they are listed. Only a run without an end has the last two.
_STATUSES = (*Status, "unfinished", "unstarted")


class Figures(Struct, frozen=True, kw_only=True):
    """The counts are of jobs, without those of earlier rounds and of an apply's `check`."""

    # This run's own time, and so for a merge not that of its shards.
    seconds: float
    counts: Mapping[str, int]
    tolerated: int
    reused: int
    cached: int
    flaky: int
    patches_left_out: int
    total: Spending
    # Without what was reused, or what the shards of a merge used.
    spent: Spending
    is_merge: bool
    is_mock: bool
    is_partial: bool

    @property
    def phrases(self) -> list[str]:
        counts = {status: self.counts.get(status, 0) for status in _STATUSES}
        numbers = {"reused": self.reused, "from the cache": self.cached, "flaky": self.flaky}
        total, spent = _described(self.total), _described(self.spent)
        phrases = [
            f"in {format_duration(self.seconds)}{' for the merge' if self.is_merge else ''}",
            describe_counts(counts, self.tolerated),
            *(f"{number:,} {words}" for words, number in numbers.items() if number),
            f"{plural(self.patches_left_out, 'patch')} left out" if self.patches_left_out else "",
            total if total == spent else f"{total} (in this run: {spent or 'nothing'})",
            describe_kind(is_mock=self.is_mock, is_partial=self.is_partial),
        ]
        return list(filter(None, phrases))


def figures_of(started: RunStarted, finished: RunFinished) -> Figures:
    outcome = finished.outcome
    tolerated = [failure.result for failure in outcome.failures if failure.tolerated]
    return Figures(
        seconds=seconds_between(format_moment(started.at), format_moment(finished.at)),
        counts=outcome.counts,
        tolerated=sum(result.is_job for result in tolerated),
        reused=outcome.reused_count,
        cached=outcome.cached_count,
        flaky=len(outcome.flaky),
        patches_left_out=sum(result.kind is Kind.PATCH for result in tolerated),
        total=outcome.total,
        spent=outcome.spent,
        is_merge=is_merge(started.identity),
        is_mock=outcome.is_mock,
        is_partial=outcome.is_partial,
    )


def seconds_between(start: str, end: str) -> float:
    """It takes moments as the turn log has them, so that no two reports round differently."""
    return round(max(0, (parse_moment(end) or 0) - (parse_moment(start) or 0)), 3)


def is_merge(identity: Mapping[str, object]) -> bool:
    return "plan_digest" in identity and "shard" not in identity


def _described(spending: Spending) -> str:
    text = describe_usage(spending.usage)
    return f"{text}, plus what has no price" if spending.cost_is_partial else text
