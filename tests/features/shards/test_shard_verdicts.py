"""A shard passes if the whole run would, and a merge fails if any shard did."""

import json

import pytest

from tests.support.project import wait_until

LOOP = {"id": "tests", "for_each": [1, 2], "shard": True, "run": "echo {{ item }} >> ran"}
DEPLOY = {"id": "deploy", "run": "touch deployed"}


def shard(project, plan, number, *options, **env):
    return project.run(
        plan,
        "--shard",
        f"{number}/2",
        "--output-dir",
        f"shards/{number}",
        *options,
        env={"N": str(number), **env},
    )


def shards_and_merge(project, plan):
    codes = [shard(project, plan, number).code for number in (1, 2)]
    return codes, project.cli("merge", "plan.yml", "shards")


def joined(**keys):
    return [
        {**LOOP, "async": True},
        {"id": "optional", "async": True, "run": "exit 1"},
        {"action": "join", "depends_on": ["tests", "optional"], **keys},
    ]


ACCEPT = {
    "failure_mode": "continue_on_error",
    "on_result": [{"always": True, "action": "continue"}],
}


@pytest.mark.parametrize(
    "plan",
    [joined(tolerate=1), joined(**ACCEPT), [{"parallel": [LOOP, {"run": "exit 1"}], **ACCEPT}]],
    ids=["a join tolerates", "a join's rule accepts", "a group's rule accepts"],
)
def test_a_failure_that_the_merge_will_accept_fails_no_shard(project, plan):
    codes, merged = shards_and_merge(project, plan)
    assert [*codes, merged.code] == [0, 0, 0]


def test_a_failure_that_the_join_will_not_accept_fails_the_shard(project):
    assert shard(project, joined(), 1).code == 1


def test_a_rule_that_does_not_accept_the_failure_fails_the_merge(project):
    plan = joined(
        failure_mode="continue_on_error", on_result=[{"contains": "absent", "action": "continue"}]
    )
    assert shards_and_merge(project, plan)[1].code == 1


HANGS_IN_2 = {"id": "lint", "run": "[ $N != 2 ] || sleep 600"}


@pytest.mark.parametrize(
    "plan",
    [
        {"timeout": 2, "steps": [{"parallel": [LOOP, HANGS_IN_2]}, DEPLOY]},
        [{"parallel": [LOOP, HANGS_IN_2], "timeout": 2}, DEPLOY],
        [LOOP, {"if": "always()", "run": '[ "$N" != 2 ]'}, DEPLOY],
    ],
    ids=["the plan timed out", "a group timed out", "its clean-up failed"],
)
def test_a_shard_that_failed_outside_its_loop_fails_the_merge(project, plan):
    codes, merged = shards_and_merge(project, plan)
    assert [*codes, merged.code] == [0, 1, 1]
    assert "shard 2" in merged.results["error"]["message"]
    assert not (project / "deployed").exists()


def test_if_all_shards_died_before_the_loop_the_merge_runs_nothing(project):
    plan = [{"run": '[ -z "$N" ] || { touch started-$N; sleep 600; }'}, LOOP, DEPLOY]
    for number in (1, 2):
        process = project.launch(
            plan,
            "--shard",
            f"{number}/2",
            "--output-dir",
            f"shards/{number}",
            env={"N": str(number)},
        )
        wait_until((project / f"started-{number}").exists)
        process.kill()
        project.finish(process)
    merged = project.cli("merge", "plan.yml", "shards")
    assert merged.code == 1
    assert "shard 1" in merged.results["error"]["message"]
    assert not (project / "ran").exists()


def test_a_loop_that_no_shard_could_start_is_not_run_by_the_merge(project):
    plan = [{**LOOP, "for_each": {"file": "items.txt"}}]
    for number in (1, 2):
        shard(project, plan, number)
    project.write("items.txt", "1")
    assert project.cli("merge", "plan.yml", "shards").error.startswith("ITEMS_ERROR")


def test_a_failure_that_one_shard_tolerated_is_listed(project):
    plan = [
        {"id": "checks", "tolerate": 1, "parallel": [{"id": "lint", "run": "[ $N != 2 ]"}]},
        LOOP,
    ]
    failures = shards_and_merge(project, plan)[1].results["failures"]
    assert [(one["key"], one["tolerated"]) for one in failures] == [("checks/lint", True)]


@pytest.mark.parametrize("name", ["failure_mode", "max_parallel"])
def test_an_input_that_is_named_like_a_limit_must_be_the_same(project, name):
    plan = {"inputs": {name: {"default": "a"}}, "steps": [LOOP]}
    shard(project, plan, 1)
    shard(project, plan, 2, "--input", f"{name}=b")
    assert "ran another plan" in project.cli("merge", "plan.yml", "shards").stderr


def test_limits_and_the_failure_mode_may_differ(project):
    shard(project, [LOOP], 1, "--set", "tests.max_parallel=1")
    shard(project, [LOOP], 2, "--failure-mode", "continue_on_error")
    assert project.cli("merge", "plan.yml", "shards").code == 0


def test_an_old_pass_does_not_stand_for_a_shard_that_never_started(project):
    for number in (1, 2):
        shard(project, [LOOP], number)
    shard(project, [LOOP], 2, "--input", "unknown=1")
    merged = project.cli("merge", "plan.yml", "shards")
    assert merged.code == 2
    assert "never started" in merged.stderr


def test_a_merged_command_keeps_its_final_line_break(project):
    plan = [{"id": "a", "run": "echo one"}, LOOP, {"id": "b", "run": "wc -c < {{ step.a.file }}"}]
    assert json.loads(shards_and_merge(project, plan)[1]["b"]["response"]) == 4


SCAN = {"id": "scan", "run": '[ "$N" != 2 ] || echo CRITICAL'}
ABORT = {"on_result": [{"contains": "CRITICAL", "action": "abort_pipeline"}]}


@pytest.mark.parametrize(
    "steps",
    [
        [
            {**LOOP, "async": True},
            {**SCAN, "async": True},
            {"action": "join", "depends_on": ["tests", "scan"], **ABORT},
        ],
        [{"parallel": [LOOP, {"steps": [SCAN]}], **ABORT}],
    ],
    ids=["join", "group"],
)
def test_a_rule_aborts_on_what_only_one_shard_printed(project, steps):
    _, merged = shards_and_merge(project, [*steps, DEPLOY])
    assert (merged.code, merged.results["error"]["code"]) == (1, "ABORTED")
    assert not (project / "deployed").exists()


def test_items_of_shards_that_were_all_killed_end_at_a_time_of_this_run(project):
    _, merged = shards_and_merge(project, [{**LOOP, "run": "kill -KILL $PPID"}])
    assert not any(one["completed_at"].startswith("1970") for one in merged["tests"]["results"])
