"""Which items of a run would have to run again."""

from ci_parallel.core.keys import indexes_in
from ci_parallel.core.results import CONDITION_IS_FALSE, Result, Status, StopReason


def needs_retry(item: Result) -> bool:
    """Nobody needs an item that its `if` left out, or that lost a race."""
    if item.status is Status.SKIPPED:
        return item.skip_reason != CONDITION_IS_FALSE
    return item.status is not Status.COMPLETED and not has_lost_race(item)


def has_lost_race(result: Result) -> bool:
    return result.stop is not None and result.stop.reason is StopReason.ENOUGH


def positions_to_blame(batch: Result) -> list[int]:
    """The items of a batch that have a failed test or no test at all.

    There are none if the reports do not tell that the other items have passed.
    """
    if any(result.status in (Status.CANCELLED, Status.SKIPPED) for result in batch.walk()):
        return []
    positions = set()
    for failure in batch.failures():
        cases, attempt = failure.result.failed_tests, failure.result.last_attempt
        is_within_inner_loop = indexes_in(failure.result.key) != indexes_in(batch.key)
        if not cases or is_within_inner_loop or any(case.item is None for case in cases):
            return []
        assert attempt
        assert attempt.tests
        # Test tools exit with 1 for failed tests. Another code may mean a stop within any item.
        if attempt.process.exit_code not in (0, 1):
            return []
        positions |= {case.item for case in cases if case.item is not None}
        positions.update(attempt.tests.items_without_cases)
    return sorted(positions)
