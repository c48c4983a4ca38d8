"""The output `failed-items`."""

import json

import pytest

from tests.support.github import Step


def run(project, items, env=None, **keys):
    loop = {"for_each": items, "failure_mode": "continue_on_error", **keys}
    return Step(project, {"plan": [loop]}, env=env)


@pytest.mark.parametrize(
    ("items", "keys", "expected"),
    [
        ([1, 2], {"run": "true"}, []),
        ([{"n": 1}, {"n": 2}, {"n": 2}], {"run": "[ {{ item.n }} = 1 ]"}, [{"n": 2}]),
        ([1, 2, 3], {"batch": 2, "run": "[ {{ loop.index }} = 1 ]"}, [1, 2]),
        (["u"], {"steps": [{"for_each": [1], "as": "n", "run": "false"}]}, ["u"]),
    ],
)
def test_it_lists_the_items_of_the_outermost_loops_once(project, items, keys, expected):
    assert json.loads(run(project, items, **keys).outputs["failed-items"]) == expected


@pytest.mark.parametrize("batch", [{}, {"batch": 2}])
@pytest.mark.parametrize("count", [4, 300])
def test_it_has_the_items_that_never_started(project, count, batch):
    keys = {"failure_mode": "fail_fast", "max_parallel": 1, "run": "false", **batch}
    step = run(project, {"range": count}, **keys)
    assert json.loads(step.outputs["failed-items"]) == list(range(count))


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({"after": "{{ 'u' if item == 'v' else '' }}", "run": "false"}, ["u", "v"]),
        ({"if": "item == 'u'", "run": "false"}, ["u"]),
        ({"first": 1, "max_parallel": 1, "run": "true"}, []),
    ],
)
def test_it_has_an_item_that_a_failure_blocked_but_none_that_was_not_needed(
    project, keys, expected
):
    step = Step(project, {"plan": [{"for_each": ["u", "v"], **keys}]})
    assert json.loads(step.outputs["failed-items"]) == expected


def test_it_is_no_list_if_an_item_has_a_secret(project):
    env = {"API_TOKEN": "s3cr3t-9f8e7d6c"}
    project.write("items.json", ["u", env["API_TOKEN"]])
    step = run(project, {"file": "items.json"}, env, run="false")
    assert (step.outputs["failed-items"], "an item holds a secret" in step.log) == ("", True)


def test_it_is_no_list_if_that_would_be_too_long(project):
    project.write("items.json", [f"{number:0100}" for number in range(2000)])
    step = run(project, {"file": "items.json"}, batch=2000, run="false")
    assert (step.outputs["failed-items"], "the list is past 100 KiB" in step.log) == ("", True)


def test_it_is_no_list_if_the_run_failed_before_its_loop(project):
    step = Step(project, {"plan": [{"run": "false"}, {"for_each": [1], "run": "true"}]})
    assert step.outputs["failed-items"] == ""


def test_it_is_no_list_if_a_shard_is_missing_or_its_items_are_unknown(project):
    plan = [{"for_each": ["u", "v"], "shard": True, "run": "[ {{ item }} = v ] && kill -9 $PPID"}]
    for number, message in ((1, "shard 2/2 is missing"), (2, "a shard did not record the items")):
        project.run(plan, "--shard", f"{number}/2", "--output-dir", f"shards/{number}")
        step = Step(project, {"plan": "plan.yml", "merge": "shards"})
        assert (step.outputs["failed-items"], message in step.log) == ("", True)
