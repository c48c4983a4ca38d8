"""Checks the reports of a loop's batches together, since any one batch may have no test."""

from collections.abc import Iterator, Sequence

from ci_parallel.core.attempts import JunitReport
from ci_parallel.core.errors import Code, Failure, with_hint
from ci_parallel.core.events import Notice
from ci_parallel.core.keys import indexes_in
from ci_parallel.core.results import Result, Status
from ci_parallel.core.values import Json, listing, plural, to_text
from ci_parallel.runners.services import Services

NO_CASES_HINT = "check the paths and the options by which the command selects its tests"
# pytest exits with this if it finds no test, or all are deselected or skipped as a whole file.
NO_TESTS_EXIT_CODE = 5
_MOST_NAMED = 20


def check_batches(
    services: Services, key: str, members: Sequence[Result], *, is_whole: bool
) -> Failure | None:
    """Fails a loop that passed without any test, and warns of the items that had none."""
    batches = [member for member in members if member.item and member.item.is_batch]
    reports = [report for batch in batches for _, report in _reports_in(batch)]
    has_passed = not any(member.error for member in members)
    if is_whole and has_passed and reports and not any(map(_has_found_tests, batches)):
        message = with_hint("no batch's report has a test case to run", NO_CASES_HINT)
        return Failure(Code.BAD_REPORT, message)
    passed = (batch for batch in batches if batch.status is Status.COMPLETED)
    values = [value for batch in passed for value in _items_without_cases(batch)]
    if names := [services.secrets.excerpt(to_text(value), 120) for value in values]:
        message = (
            f"{key} ran no test of {plural(len(names), 'item')}: {listing(names, _MOST_NAMED)}"
        )
        services.emit(Notice(message, is_warning=True))
    return None


def _has_found_tests(batch: Result) -> bool:
    """If pytest has found none, its report may still have a case for each file that it skipped."""
    attempts = (result.last_attempt for result in batch.walk() if result.last_attempt)
    return any(
        attempt.tests and attempt.tests.cases and attempt.process.exit_code != NO_TESTS_EXIT_CODE
        for attempt in attempts
    )


def _reports_in(batch: Result) -> Iterator[tuple[str, JunitReport]]:
    for result in batch.walk():
        if result.last_attempt and result.last_attempt.tests:
            yield result.key, result.last_attempt.tests


def _items_without_cases(batch: Result) -> list[Json]:
    """The items that none of the batch's reports has a case of."""
    assert batch.item
    # The cases of a job within an inner loop are not matched to this batch's items.
    lacking = [
        set(report.items_without_cases) if indexes_in(key) == indexes_in(batch.key) else set()
        for key, report in _reports_in(batch)
    ]
    positions = set.intersection(*lacking) if lacking else set()
    return [batch.item.value[position] for position in sorted(positions)]
