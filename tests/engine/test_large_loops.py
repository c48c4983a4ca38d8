"""Halting a loop costs the same however many items are left."""

import asyncio

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import ItemsCancelled
from ci_parallel.plan.steps import Items
from tests.support.virtual import simulate

MILLION = """
    - {id: each, for_each: {range: 1000000}, max_parallel: 2, run: "{{ '1 fail' if item == %s else 60 }}"}
    - {id: tidy, if: always(), run: "1 say {{ step.each.failed | length }}"}
"""


def slow_source(seconds, items):
    async def read():
        await asyncio.sleep(seconds)
        if items is None:
            raise StepError(Code.ITEMS_ERROR, "unreadable")
        return Items(items)

    return lambda source, query: asyncio.ensure_future(read())


def test_a_signal_makes_no_result_for_each_unstarted_item():
    run = simulate(MILLION % -1, signals=[1])
    assert len(run.ends) == 4
    assert run.outcome.counts == {"completed": 1, "failed": 0, "cancelled": 1_000_000, "skipped": 0}


def test_fail_fast_makes_no_result_for_each_unstarted_item():
    run = simulate(MILLION % 0)
    assert len(run.ends) == 4
    assert run.outcome.counts == {"completed": 1, "failed": 1, "cancelled": 999_999, "skipped": 0}


def test_a_loop_of_groups_counts_the_jobs_within_its_unstarted_items():
    run = simulate(
        "[{for_each: {range: 5000}, steps: [{run: 60}, {parallel: [{run: 1}, {run: 1}]}]}]",
        signals=[1],
    )
    assert run.outcome.counts["cancelled"] == 15_000


def test_a_loop_with_nothing_running_is_cancelled_and_not_completed():
    plan = "{defaults: {max_parallel: 1}, steps: [{id: a, async: true, run: 60}, {id: b, for_each: {range: 500}, run: 1}, {action: join, depends_on: a}]}"
    assert simulate(plan, signals=[1])["b"].status == "cancelled"


def test_templates_see_every_unstarted_item():
    run = simulate(
        """
        steps: [{id: each, for_each: {range: 300}, run: 60}]
        outputs:
          last: "{{ [step.each.results[-1].key, step.each.results[-1].item, step.each.results[-1].status] }}"
          values: "{{ step.each.output | length }}"
          response: "{{ step.each.response.endswith('[299]:\\ncancelled because the run was stopped by SIGINT') }}"
        """,
        signals=[1],
    )
    assert run.outcome.outputs == {
        "last": ["each[299]", 299, "cancelled"],
        "values": 300,
        "response": True,
    }


def test_the_limit_on_single_records_is_for_the_whole_run():
    run = simulate(
        "[{parallel: [{for_each: {range: 60000}, run: 60}, {for_each: {range: 60000}, run: 60}]}]",
        signals=[1],
    )
    cancelled = [event.items for event in run.events if isinstance(event, ItemsCancelled)]
    assert sorted(items.is_stored_as_range for items in cancelled) == [False, True]


def test_a_loop_starts_once_its_items_have_been_read():
    run = simulate("[{id: a, for_each: {glob: x}, run: 1}]", sources=slow_source(5, ["x"]))
    assert run.starts == {"a[0]": 5}


def test_a_source_that_fails_late_fails_its_loop():
    run = simulate("[{id: a, for_each: {glob: x}, run: 1}]", sources=slow_source(5, None))
    assert run.failures == [("a", "ITEMS_ERROR", False)]


def test_a_signal_does_not_wait_for_a_slow_source():
    plan = "[{id: a, for_each: {glob: x}, run: 1}, {if: always(), run: 1}]"
    run = simulate(plan, sources=slow_source(3600, ["x"]), signals=[1])
    assert (run["a"].status, run.seconds) == ("cancelled", 2)
