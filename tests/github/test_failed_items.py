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


def test_an_item_with_a_secret_is_left_out(project):
    env = {"API_TOKEN": "s3cr3t-9f8e7d6c"}
    project.write("items.json", ["u", env["API_TOKEN"]])
    step = run(project, {"file": "items.json"}, env, run="false")
    assert (step.outputs["failed-items"], "lacks 1 item with" in step.log) == ('["u"]', True)


def test_it_is_bounded(project):
    project.write("items.json", [f"{number:0100}" for number in range(2000)])
    step = run(project, {"file": "items.json"}, batch=2000, run="false")
    assert 800 < len(json.loads(step.outputs["failed-items"])) < 1000
    assert "'failed-items' has only the first" in step.log
