import asyncio

import pytest

from ci_parallel import ConcurrencyResult, run_with_concurrency
from tests.support.virtual import on_virtual_time


class Tasks:
    def __init__(self, *script):
        self.started, self.cancelled = {}, []
        self.all = [
            lambda index=index, step=step: self._run(index, *step)
            for index, step in enumerate(script)
        ]

    async def _run(self, index, seconds, value):
        self.started[index] = asyncio.get_running_loop().time()
        try:
            await asyncio.sleep(seconds)
        except asyncio.CancelledError:
            self.cancelled.append(index)
            raise
        if isinstance(value, BaseException):
            raise value
        return value

    def run(self, **options):
        return on_virtual_time(run_with_concurrency(self.all, **options))


def test_no_tasks():
    assert Tasks().run() == ConcurrencyResult([], None, False)


def test_results_are_in_input_order_under_the_limit():
    tasks = Tasks((3, "a"), (1, "b"), (1, None))
    assert tasks.run(max_concurrency=2) == ConcurrencyResult(["a", "b", None], None, False)
    assert tasks.started == {0: 0, 1: 0, 2: 1}


def test_the_first_failure_stops_the_rest_and_the_lowest_index_is_reported():
    tasks = Tasks((9, 1), (1, -1), (1, -2), (1, 3))
    assert tasks.run(max_concurrency=3, is_failed=lambda value: value < 0) == ConcurrencyResult(
        [-1, -2], 1, False
    )
    assert (tasks.cancelled, 3 in tasks.started) == ([0], False)


def test_an_exception_is_a_failure_and_is_kept():
    error = KeyError("x")
    assert Tasks((1, "a"), (2, error)).run() == ConcurrencyResult(["a", error], 1, False)


def test_a_stray_cancellation_is_a_failure_too():
    assert Tasks((1, asyncio.CancelledError())).run().first_failure_index == 0


def test_a_cancel_that_is_already_set_starts_nothing():
    cancel, tasks = asyncio.Event(), Tasks((1, "a"))
    cancel.set()
    assert (tasks.run(cancel=cancel), tasks.started) == (ConcurrencyResult([], None, True), {})


def test_a_cancel_in_flight():
    cancel, tasks = asyncio.Event(), Tasks((1, "a"), (9, "b"), (1, "c"))

    async def main():
        asyncio.get_running_loop().call_later(2, cancel.set)
        return await run_with_concurrency(tasks.all, max_concurrency=1, cancel=cancel)

    assert (on_virtual_time(main()), tasks.cancelled) == (ConcurrencyResult(["a"], None, True), [1])


def test_a_task_that_sets_cancel_lets_no_other_start():
    cancel, tasks = asyncio.Event(), Tasks((1, "never"))

    async def first():
        cancel.set()

    result = on_virtual_time(run_with_concurrency([first, *tasks.all], cancel=cancel))
    assert (result, tasks.started) == (ConcurrencyResult([None], None, True), {})


def test_cancelling_the_call_cancels_its_tasks():
    tasks = Tasks((9, "a"))

    async def main():
        async with asyncio.timeout(1):
            await run_with_concurrency(tasks.all)

    with pytest.raises(TimeoutError):
        on_virtual_time(main())
    assert tasks.cancelled == [0]


@pytest.mark.parametrize("limit", [0, -1, "many", True])
def test_a_bad_limit_is_refused(limit):
    with pytest.raises(ValueError, match="1 or more"):
        Tasks().run(max_concurrency=limit)


def test_more_tasks_than_a_run_may_have_raise():
    with pytest.raises(ValueError, match="more than 1,000,000 tasks"):
        asyncio.run(run_with_concurrency([asyncio.sleep] * 1_000_001))
