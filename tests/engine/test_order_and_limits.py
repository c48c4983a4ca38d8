import pytest

from ci_parallel.core.events import StepsPlanned, StepStarted
from ci_parallel.loader.settings import Assignment
from tests.support.virtual import simulate

AI = "runners: {ai: {type: openai, url: 'http://x', model: m, %s}}\n"


def test_steps_run_one_after_another():
    assert simulate("[{run: 2}, {run: 3}, {run: 1}]").starts == {
        "step_1": 0,
        "step_2": 2,
        "step_3": 5,
    }


@pytest.mark.parametrize(
    ("limit", "starts"), [(4, [0, 0, 0, 0]), (2, [0, 0, 0.4, 0.4]), (1, [0, 0.4, 0.8, 1.2])]
)
def test_items_overlap_up_to_the_limit(limit, starts):
    run = simulate(f"[{{id: a, for_each: [1, 2, 3, 4], max_parallel: {limit}, run: 0.4}}]")
    assert [attempt.start for attempt in run.attempts] == pytest.approx(starts)
    assert [attempt.key for attempt in run.attempts] == ["a[0]", "a[1]", "a[2]", "a[3]"]


def test_a_slot_is_refilled_at_once_and_results_keep_input_order():
    run = simulate(
        "[{id: a, for_each: [10, 1, 2, 3], max_parallel: 2, run: '{{ item }} say {{ item }}'}]"
    )
    assert run.starts == {"a[0]": 0, "a[1]": 0, "a[2]": 1, "a[3]": 3}
    assert run.output("a") == ["10", "1", "2", "3"]


def test_a_thousand_minutes_at_ten_take_a_hundred():
    assert simulate("[{for_each: {range: 1000}, max_parallel: 10, run: 60}]").seconds == 6000


def test_a_sequential_step_runs_beside_async_ones():
    run = simulate("""
        - {id: first, run: 1}
        - {id: a, async: true, run: 10}
        - {id: b, async: true, depends_on: a, run: 1}
        - {id: middle, run: 2}
        - {id: done, action: join, depends_on: [a, b]}
        - {id: last, run: 1}
    """)
    assert run.starts == {"first": 0, "a": 1, "middle": 1, "b": 11, "last": 12}
    fan_outs = {event.result.key: event.concurrent_group for event in run.ends}
    assert fan_outs["a"] == fan_outs["b"] is not None
    assert fan_outs["middle"] is None


def test_members_of_parallel_wait_only_for_what_they_name():
    run = simulate(
        "[{id: p, parallel: [{id: a, run: 5}, {id: b, run: 1}, {id: c, depends_on: b, run: 1}]}]"
    )
    assert run.starts == {"p/a": 0, "p/b": 0, "p/c": 1}


def test_a_member_that_waits_holds_no_slot_and_a_group_does_not_pass_a_job():
    run = simulate("""
        - id: p
          max_parallel: 1
          parallel: [{id: a, run: 1}, {id: b, depends_on: a, run: 1}, {id: c, steps: [{id: d, run: 1}]}]
    """)
    assert [attempt.key for attempt in run.attempts] == ["p/a", "p/b", "p/c/d"]


def test_a_big_loop_starves_nobody():
    run = simulate("""
        defaults: {max_parallel: 4}
        steps:
          - {id: big, async: true, for_each: {range: 100}, run: 10}
          - {id: one, run: 1}
          - {id: two, run: 1}
          - {action: join, depends_on: big}
    """)
    assert run.starts["one"] == 0
    assert run.starts["two"] <= 11


def test_nested_loops_share_the_runs_limit():
    plan = """
        defaults: {max_parallel: %d}
        steps: [{for_each: [1, 2, 3], max_parallel: 3, steps: [{for_each: [1, 2, 3], max_parallel: 3, run: 1}]}]
    """
    assert (simulate(plan % 1).seconds, simulate(plan % 1).peak()) == (9, 1)
    assert simulate(plan % 5).peak() == 5


def test_a_soft_limit_gives_way_to_a_step_that_asks_for_more():
    plan = "[{id: wide, for_each: {range: 20}, max_parallel: 10, run: 1}, {id: plain, for_each: {range: 20}, run: 1}]"
    soft = simulate(plan, action_inputs={"max-parallel": "2"})
    assert (soft.peak("wide"), soft.peak("plain")) == (10, 2)
    hard = simulate(plan, assignments=[Assignment("defaults.max_parallel=2", "--set")])
    assert (hard.peak("wide"), hard.peak("plain")) == (2, 2)
    assert simulate(plan).peak("plain") == 4


def test_the_ceiling_can_be_raised():
    run = simulate(
        "[{for_each: {range: 200}, max_parallel: 100, run: 1}]", ceiling=Assignment("100", "flag")
    )
    assert run.peak() == 100


def test_a_runners_limit_holds_across_steps_and_leaves_the_slots_to_others():
    run = simulate(
        AI % "max_parallel: 1"
        + "steps: [{id: p, max_parallel: 2, parallel: [{id: a, prompt: 5}, {id: b, prompt: 5}, {id: c, run: 1}]}]"
    )
    assert run.starts == {"p/a": 0, "p/c": 0, "p/b": 5}


def test_requests_per_minute_are_spaced_evenly():
    run = simulate(AI % "requests_per_minute: 30" + "steps: [{for_each: {range: 4}, prompt: 0.1}]")
    assert [attempt.start for attempt in run.attempts] == [0, 2, 4, 6]


def test_every_key_is_planned_before_it_starts():
    planned = set()
    for event in simulate("[{for_each: [1, 2], steps: [{parallel: [{run: 1}, {run: 1}]}]}]").events:
        if isinstance(event, StepsPlanned):
            planned.update(event.keys)
        elif isinstance(event, StepStarted):
            assert event.key in planned
    assert "step_1[1]/step_1/step_2" in planned


def test_launch_time_excludes_the_queue():
    result = simulate("[{id: a, for_each: [1, 2], max_parallel: 1, timeout: 6, run: 5}]")["a[1]"]
    assert (result.ready_at, result.launched_at, result.completed_at, result.status) == (
        0,
        5,
        10,
        "completed",
    )
