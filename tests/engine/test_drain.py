"""`failure_mode: drain`, and the steps that undo what was started: `cancelled()` and `started`."""

import pytest

from ci_parallel import UsageError
from tests.support.virtual import simulate

DEPLOY = (
    "{id: a, for_each: [5, 1 fail, 5, 5], max_parallel: 3, failure_mode: drain, run: '{{ item }}'}"
)


def statuses_of(run, key):
    return [str(member.status) for member in run[key].members]


def test_running_members_finish_and_waiting_ones_never_start():
    run = simulate(f"[{DEPLOY}]")
    assert statuses_of(run, "a") == ["completed", "failed", "completed", "cancelled"]
    assert (run.status, run.seconds) == ("failed", 5)


def test_tolerated_failures_start_no_drain():
    run = simulate(f"[{DEPLOY.replace('drain', 'drain, tolerate: 1')}]")
    assert (run.status, run["a[3]"].status) == ("completed", "completed")


def test_an_item_of_several_steps_runs_to_its_end():
    run = simulate("""
        - {id: a, for_each: [1 fail, 2], failure_mode: drain, steps: [{run: '{{ item }}'}, {id: b, run: 2}]}
    """)
    assert run["a[1]/b"].status == "completed"


def test_a_failure_outside_the_group_drains_it_too():
    loop = DEPLOY.replace("1 fail", "5")
    run = simulate(f"[{{id: p, parallel: [{{id: s, steps: [{loop}]}}, {{run: 1 fail}}]}}]")
    assert statuses_of(run, "p/s/a") == ["completed"] * 3 + ["cancelled"]


def test_it_drains_within_rounds():
    run = simulate("""
        - id: p
          parallel:
            - {id: r, rounds: 2, failure_mode: drain, max_parallel: 1, parallel: ['5', '5']}
            - 1 fail
    """)
    assert (statuses_of(run, "p/r"), run.seconds) == (["completed", "cancelled"], 5)


def test_a_join_lets_its_branches_finish():
    run = simulate("""
        - {id: a, async: true, run: 5}
        - {id: b, async: true, run: 1 fail}
        - {action: join, depends_on: [a, b], failure_mode: drain}
    """)
    assert (run.status, run["a"].status) == ("failed", "completed")


@pytest.mark.parametrize(("top", "signals"), [("", [2]), ("timeout: 2, ", [])])
def test_a_signal_or_a_timeout_still_stops_them(top, signals):
    run = simulate(f"{{{top}steps: [{DEPLOY}]}}", signals=signals)
    assert (run["a[0]"].status, run.seconds) == ("cancelled", 2)


UNDO = "{id: undo, if: cancelled(), run: 1}"


@pytest.mark.parametrize(
    ("plan", "signals", "status"),
    [
        (f"[{{run: 5}}, {UNDO}]", [], "skipped"),
        (f"[{{run: 1 fail}}, {UNDO}]", [], "skipped"),
        (f"[{{run: 5, timeout: 1}}, {UNDO}]", [], "skipped"),
        (f"[{{run: 5}}, {UNDO}]", [2], "completed"),
        (f"{{timeout: 2, steps: [{{run: 5}}, {UNDO}]}}", [], "completed"),
        (f"[{{steps: [{{run: 5}}], timeout: 2}}, {UNDO}]", [], "completed"),
        (f"[{{steps: [{{run: 5}}, {UNDO}], timeout: 2}}]", [], "completed"),
        (f"[{{parallel: [{{steps: [{{run: 5}}, {UNDO}]}}, {{run: 1 fail}}]}}]", [], "completed"),
        (
            f"{{timeout: 2, steps: [{{run: 5}}, {{if: always(), steps: [{UNDO}]}}]}}",
            [],
            "completed",
        ),
        (f"[{{if: always(), steps: [{{run: 5}}, {UNDO}]}}]", [2], "completed"),
    ],
)
def test_when_cancelled_holds(plan, signals, status):
    statuses = simulate(plan, signals=signals).statuses
    assert [one for key, one in statuses.items() if key.endswith("undo")] == [status]


def test_not_cancelled_runs_after_a_failure_and_a_signal_stops_it():
    run = simulate("[{run: 1 fail}, {id: b, if: not cancelled(), run: 5}]", signals=[2])
    assert (run["b"].attempts, run["b"].status, run.seconds) == (1, "cancelled", 2)


def test_a_signal_does_not_stop_a_rollback_that_a_failure_has_started():
    run = simulate("[{run: 1 fail}, {id: b, if: failure() or cancelled(), run: 5}]", signals=[2])
    assert run["b"].status == "completed"


def test_each_item_may_ask():
    run = simulate(
        "[{run: 5}, {id: b, for_each: [1, 2], if: cancelled() and item == 2, run: 1}]", signals=[2]
    )
    assert statuses_of(run, "b") == ["skipped", "completed"]


def test_without_its_parentheses_it_is_an_error():
    with pytest.raises(UsageError, match=r"needs its parentheses: cancelled\(\)"):
        simulate("[{if: cancelled, run: 1}]")


def test_clean_ups_that_were_cut_off_are_named():
    steps = "{run: 5}, {id: a, if: always(), run: 1}, {id: b, if: always(), run: 9}"
    run = simulate(
        f"[{steps}, {{id: c, if: cancelled(), run: 1}}, {{if: not cancelled(), run: 1}}]",
        signals=[1, 4],
    )
    assert run.outcome.error.message == "stopped by SIGINT; 2 clean-ups cut off: b, c"


@pytest.mark.parametrize(
    ("steps", "started"),
    [
        (DEPLOY, [0, 1, 2]),
        (f"{{run: 1 fail}}, {DEPLOY}", []),
        ("{id: a, for_each: [1, 2], if: item == 2, run: 1}", [1]),
        ("{id: a, for_each: [{}], run: '{{ item.nothing }}'}", []),
        ("{id: a, for_each: [1 fail, 1], steps: [{run: '{{ item }}', lock: x}]}", [0]),
    ],
)
def test_started_has_the_items_that_got_a_slot(steps, started):
    output = "\"{{ step.a.started | map(attribute='index') }}\""
    assert (
        simulate(f"{{steps: [{steps}], outputs: {{it: {output}}}}}").outcome.outputs["it"]
        == started
    )
