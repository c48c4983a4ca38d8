"""What the manual's page on plans says about single keys."""

import pytest

from ci_parallel import UsageError
from tests.support.virtual import load, simulate


def test_steps_without_an_id_are_numbered():
    assert list(simulate("[{run: '1'}, {id: b, run: '1'}, {run: '1'}]").results) == [
        "step_1",
        "b",
        "step_3",
    ]


def test_the_only_version_is_1():
    with pytest.raises(UsageError, match="'version' cannot be 2"):
        load("{version: 2, steps: [{run: x}]}")


def test_group_max_parallel_limits_the_groups_that_have_none():
    plan = "{defaults: {max_parallel: 8, group_max_parallel: 2}, steps: [{for_each: {range: 8}, run: '1'}]}"
    assert simulate(plan).peak() == 2


def test_a_groups_retries_are_the_default_of_its_jobs():
    run = simulate("[{id: g, retries: 1, steps: [{id: a, run: 1 fail / 1}]}]")
    assert run["g/a"].attempts == 2


def test_as_names_the_item():
    assert simulate("[{id: a, for_each: [x], as: os, run: '1 say {{ os }}'}]").output("a") == ["x"]


def test_an_empty_list_completes_with_no_results():
    run = simulate("[{id: a, for_each: [], run: '1'}]")
    assert run.statuses == {"a": "completed"}


def test_a_loops_timeout_is_for_each_item():
    assert (
        simulate("[{for_each: [1, 2, 3], max_parallel: 1, timeout: 3, run: '2'}]").status
        == "completed"
    )


def test_a_sub_plan_sees_none_of_its_parents_steps():
    with pytest.raises(UsageError, match="there is no step 'a'"):
        load("[{id: a, run: x}, {plan: {steps: [{run: '{{ step.a.response }}'}]}}]")


def test_a_sub_plan_inherits_env():
    plan = "{env: {A: outer}, steps: [{id: p, plan: {steps: [{id: a, run: '1 say {{ env.A }}'}]}}]}"
    assert simulate(plan).response("p/a") == "outer"


def test_a_sub_plan_inherits_the_defaults_that_it_does_not_set():
    plan = "{defaults: {retries: 1}, steps: [{id: p, plan: {steps: [{id: a, run: 1 fail / 1}]}}]}"
    assert simulate(plan)["p/a"].attempts == 2


def test_a_sub_plans_timeout_holds_for_each_use():
    plan = "[{for_each: [2, 2, 9], id: p, max_parallel: 1, with: {s: '{{ item }}'}, plan: {inputs: {s: }, timeout: 3, steps: [{run: '{{ inputs.s }}'}]}}]"
    assert [str(use.status) for use in simulate(plan)["p"].members] == [
        "completed",
        "completed",
        "failed",
    ]


def test_a_shell_may_be_any_command(project):
    assert project.run([{"run": "some text", "shell": "cat {0}"}]).only["response"] == "some text"


@pytest.mark.parametrize(
    ("step", "said"),
    [
        ("{x-run: echo}", "this step has nothing to do"),
        (f"{{run: x, artifacts: '{'{a,b}' * 17}'}}", "too many patterns"),
        ("{for_each: {diff: False}, run: x}", "'diff' cannot be false"),
    ],
)
def test_a_step_that_cannot_run_is_rejected(step, said):
    with pytest.raises(UsageError, match=said):
        load(f"[{step}, {{run: x}}]")


def test_an_id_may_end_in_the_name_of_a_status_function():
    plan = "[{id: on-failure, run: '0'}, {id: b, if: step.on-failure.attempts == 1, run: '0'}]"
    assert simulate(plan).statuses["b"] == "completed"
