"""A plan that takes a built-in name for something of its own."""

import pytest


def loop(name):
    return [{"for_each": [1], "as": name, "run": f"echo {{{{ {name} }}}}"}]


def step(name):
    return [{"id": name, "run": "true"}]


def output(name):
    return {"steps": ["true"], "outputs": {name: "mine"}}


@pytest.mark.parametrize(
    ("plan", "name"),
    [
        (loop, "round"),
        (loop, "cancelled"),
        (step, "runners"),
        (output, "spent"),
        (output, "reused-count"),
        (output, "flaky"),
    ],
)
def test_the_plan_is_told_to_choose_another(project, plan, name):
    ran = project.run(plan(name))
    assert (ran.code, f"'{name}'" in ran.stderr, "choose a" in ran.stderr) == (2, True, True)
    assert project.run(plan("mine")).code == 0


def test_a_name_from_workflows_is_an_error_even_with_a_default(project):
    ran = project.run(["echo {{ runner.os | default('any') }}"])
    assert (ran.code, "write env.RUNNER_OS" in ran.stderr) == (2, True)
    assert project.run(["echo {{ env.RUNNER_OS | default('any') }}"]).only["response"] == "any"
