"""The text that a hint gives works when it is pasted over the mistake."""

import re

import pytest

ENV = {"T": "echo", "TOKEN": "t", "RUNNER_OS": "Linux"}


def paste(project, plan, mistake, hint=r"write (?:the value as )?`([^`]+)`"):
    """Run the plan with the mistake at §, then with the hint's text there. Gives step b."""
    failed = project.run(plan.replace("§", mistake), env=ENV)
    assert failed.code
    suggestion = re.search(hint, failed.stderr if failed.code == 2 else failed.error)
    assert suggestion, failed
    fixed = project.run(plan.replace("§", suggestion[1]), env=ENV)
    assert fixed.code == 0, fixed
    return fixed["b"]


@pytest.mark.parametrize(
    ("condition", "mistake"),
    [
        ("§ == 'true'", "steps.a.outputs.found"),
        ("§.startswith('t')", "steps.a.outputs['was found']"),
        ("§", "steps.a.outputs.other-1"),
        ("§", "env.UNSET"),
        ("§", "github.event.pull_request.draft"),
    ],
)
def test_a_value_that_may_be_absent(project, condition, mistake):
    plan = (
        f"- id: a\n  run: echo other=1 >> $GITHUB_OUTPUT\n- id: b\n  if: {condition}\n  run: echo"
    )
    assert paste(project, plan, mistake)["status"] == "skipped"


@pytest.mark.parametrize("field", ["outcome", "conclusion"])
@pytest.mark.parametrize("body", ["run: echo", "parallel: [{run: echo}]"])
def test_the_outcome_of_a_step(project, body, field):
    plan = f"- id: a\n  {body}\n- id: b\n  if: §\n  run: echo"
    step = paste(project, plan, f"steps.a.{field} == 'success'", hint="as in `([^`]+)`")
    assert step["status"] == "completed"


def test_the_outcome_of_a_member_of_a_group(project):
    plan = "- {id: a, parallel: [{id: c, run: echo}]}\n- id: b\n  if: §\n  run: echo"
    step = paste(project, plan, "steps.a.c.outcome == 'success'", hint="as in `([^`]+)`")
    assert step["status"] == "completed"


def test_an_output_named_outcome_is_still_read(project):
    plan = """
        - {id: a, run: "echo '{\\"outcome\\": 1}'", output_schema: {type: object}}
        - {id: b, run: "echo {{ step.a.outcome }}"}
    """
    assert project.run(plan)["b"]["response"] == "1"


@pytest.mark.parametrize(
    ("mistake", "response"),
    [("runner.os", "Linux"), ("secrets.T", "echo"), ("vars.T", "echo"), ("step.a.stdout", "hi")],
)
def test_a_name_from_a_workflow(project, mistake, response):
    plan = "- {id: a, run: echo hi}\n- id: b\n  run: echo {{ § }}"
    assert paste(project, plan, mistake, hint=r"write (\w+\.[\w.]+)")["response"] == response


@pytest.mark.parametrize(
    ("value", "mistake", "response"),
    [
        ("§", "${{ env.T }} x", "x"),
        ("§", '${{ env.T }} "${{ runner.os }}"', "Linux"),
        ("echo §", "${{ secrets.T }}", "echo"),
        ("echo §", "${{ !env.T && 'a' || 'b' }}", "b"),
        ("|\n    § x\n    echo y", "${{ env.T }}", "x\ny"),
    ],
)
def test_a_workflow_expression_in_a_string(project, value, mistake, response):
    assert paste(project, f"- id: b\n  run: {value}", mistake)["response"] == response


@pytest.mark.parametrize(
    "mistake",
    ["${{ always() }}", "${{ !failure() && runner.os == 'Linux' }}", "${{ '!' != env.T }}"],
)
def test_a_workflow_expression_as_a_condition(project, mistake):
    assert paste(project, "- id: b\n  if: §\n  run: echo", mistake)["status"] == "completed"


@pytest.mark.parametrize("mistake", ["{{version}}", "{{ input }}", "{{#each}}"])
@pytest.mark.parametrize(
    "value", ["echo '§'", "'echo \"§\"'", "\"echo '§'\"", "|\n    cat <<'E'\n    §\n    E"]
)
def test_braces_for_another_tool(project, value, mistake):
    assert paste(project, f"- id: b\n  run: {value}", mistake)["response"] == mistake
