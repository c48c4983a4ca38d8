"""A status or an error code that is compared with a string that it can never be."""

import pytest

FAILING = {"id": "a", "run": "exit 1", "tolerate": "all"}
LOOP = {"id": "each", "for_each": [{"status": "open"}], "run": """echo '{"status": "ok"}'"""}
GROUP = {"id": "group", "parallel": [{"id": "inner", "run": "true"}]}


def check(project, condition):
    return project.run([FAILING, LOOP, GROUP, {"assert": condition}])


@pytest.mark.parametrize(
    ("condition", "wrong", "right"),
    [
        ("step.a.status == '%s'", "failure", "failed"),
        ("'%s' != step.a.status", "success", "completed"),
        ("step.a.status in ['failed', '%s']", "error", "failed"),
        ("step.group.inner.status is eq '%s'", "success", "completed"),
        ("step.each.results | selectattr('status', 'eq', '%s') | length > 0", "ok", "completed"),
        ("step.a.error.code == '%s'", "exit_code", "EXIT_CODE"),
    ],
)
def test_the_plan_is_rejected(project, condition, wrong, right):
    ran = check(project, condition % wrong)
    assert (ran.code, f"is never '{wrong}'" in ran.stderr, f"'{right}'" in ran.stderr) == (
        2,
        True,
        True,
    )
    assert check(project, condition % right).code == 0


@pytest.mark.parametrize(
    "condition",
    [
        "'failure' not in step.each.results | map(attribute='status')",
        "step.a.status not in 'failure cancelled'.split()",
        "step.a.error.code | default('') != 'TIMED_OUT'",
    ],
)
def test_what_only_a_run_can_tell_fails_the_step(project, condition):
    assert "is never" in check(project, condition).stderr


def test_any_other_status_is_free(project):
    conditions = [
        "step.each.results.0.output.status == 'ok'",
        "step.each.results.0.item.status == 'open'",
        "step.each.output | selectattr('status', 'eq', 'ok') | length > 0",
        "step.a.error.code | default('none') != 'none'",
        "(step.a.error.code if step.a.error else '') != ''",
        "step.a.status | upper == 'FAILED'",
        "'fail' in step.a.status",
    ]
    assert check(project, conditions).code == 0


def test_a_rule(project):
    def run(field, script="true", **keys):
        rule = {"field": field, "equals": "failure", "action": "abort_pipeline"}
        return project.run([{"run": script, "on_result": [rule], **keys}])

    assert (
        "write 'failed'; the status in a job's own output is output.status" in run("status").error
    )
    assert run("output.status").code == 0
    assert run("status", """echo '{"status": "ok"}'""").code == 0
    assert run("status", "echo {}", output_schema={"properties": {"status": {}}}).code == 0
