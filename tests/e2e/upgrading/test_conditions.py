"""Each template that gave a wrong value fails with a hint, and passes once that is followed."""

import json

import pytest

from tests.support.virtual import simulate

SETS = {"id": "c", "run": 'printf "deploy=false\\nsize=1,204\\n" >> "$GITHUB_OUTPUT"; echo {}'}


@pytest.mark.parametrize(
    ("written", "hint", "fixed", "status"),
    [
        ("step.c.outputs.deploy", "== 'true'", "step.c.outputs.deploy == 'true'", "skipped"),
        ("inputs.test == 'true'", "in quotes only", "inputs.test == true", "completed"),
        ("step.c.outputs.size | int < 9", "int(0)", "step.c.outputs.size | int(9) < 9", "skipped"),
        (
            "step.c.output.ok is not false",
            "`is defined`",
            "step.c.output.ok is defined and step.c.output.ok is not false",
            "skipped",
        ),
    ],
)
def test_a_condition(project, written, hint, fixed, status):
    def run(condition):
        deploy = {"id": "deploy", "if": condition, "run": "touch deployed"}
        return project.run({"inputs": {"test": {"default": True}}, "steps": [SETS, deploy]})

    ran = run(written)
    assert (ran.error.startswith("TEMPLATE_ERROR"), hint in ran.error) == (True, True)
    assert not (project / "deployed").exists()
    assert run(fixed)["deploy"]["status"] == status


@pytest.mark.parametrize(
    "step",
    [
        {"for_each": ["false"], "if": "item", "run": "1"},
        {"run": "1 say false", "on_result": [{"if": "result.response", "action": "continue"}]},
        {
            "run": '1 say {"ok": "false"}',
            "on_result": [{"field": "ok", "equals": False, "action": "abort_pipeline"}],
        },
    ],
)
def test_every_other_place_that_tests_a_value(step):
    (failure,) = simulate(json.dumps([step])).outcome.failures
    assert failure.error.code == "TEMPLATE_ERROR"


def outputs_after_failures(expression):
    return simulate(f"""
        steps:
          - {{id: good, run: '1 say {{"size": 1}}'}}
          - {{id: bad, run: 1 fail, tolerate: all}}
          - {{id: each, for_each: ['1 fail', '1 say {{"size":1}}'], run: "{{{{ item }}}}", tolerate: all}}
          - {{id: none, for_each: [1], run: 1 fail, tolerate: all}}
          - {{id: list, steps: ['1', {{run: 1 fail, tolerate: all}}]}}
        outputs:
          it: "{{{{ {expression} }}}}"
    """)


@pytest.mark.parametrize(
    "expression",
    [
        "step.good.sise",
        "step.good.output.sise",
        "step.good.outputs.tag",
        "step.bad.respnse",
        "step.bad.error.mesage",
        "step.bad.status ~ step.good.sise",
        "step.each.completed | map(attribute='sise')",
        "step.each.completed | map(attribute='output.sise')",
        "step.each.failed | map(attribute='itme')",
        "step.each.failed | map(attribute='item.path')",
        "env.NOT_SET",
    ],
)
def test_a_mistyped_output_fails_the_run_after_a_tolerated_failure(expression):
    error = outputs_after_failures(expression).outcome.error
    assert (error.code, "output 'it'" in error.message) == ("TEMPLATE_ERROR", True)
    assert "default(null)" in error.message


def test_an_output_with_a_default_may_be_absent():
    run = outputs_after_failures("step.good.outputs.tag | default(null)")
    assert (run.status, run.outcome.outputs) == ("completed", {"it": None})


@pytest.mark.parametrize(
    "expression",
    [
        "step.bad.size",
        "step.bad.output.size",
        "step.bad.outputs.tag",
        "step.bad.response | int",
        "step.list.size",
        "step.each.output | sum(attribute='size')",
        "step.each.results | sum(attribute='output.size')",
        "step.none.completed[0].size",
        "1 / (step.none.completed | length)",
    ],
)
def test_an_output_that_a_failed_step_did_not_give_is_null(expression):
    run = outputs_after_failures(expression)
    assert (run.status, run.outcome.outputs) == ("completed", {"it": None})


@pytest.mark.parametrize("name", ["duration_ms", "flaky", "cached"])
def test_a_built_in_name_has_one_value_everywhere(name):
    run = simulate(f"""
        - {{id: a, run: '2 say {{"{name}": 999999}}'}}
        - {{id: b, if: step.a.{name} != 999999, run: '1 say {{{{ step.a.output.{name} }}}}'}}
        - assert: step.a.{name} != 999999
    """)
    assert (run.status, run.response("b")) == ("completed", "999999")


@pytest.mark.parametrize(
    "step",
    [
        {
            "run": """echo '{"duration_ms": 7}'""",
            "output_schema": {"properties": {"duration_ms": {"type": "integer"}}},
        },
        {"plan": {"steps": ["true"], "outputs": {"duration_ms": 7}}},
    ],
)
def test_a_declared_output_that_a_built_in_name_hides(project, step):
    def run(name):
        return project.run([{"id": "a", **step}, {"id": "b", "run": f"echo {{{{ {name} }}}}"}])

    ran = run("step.a.duration_ms")
    assert (ran.code, "write step.a.output.duration_ms" in ran.stderr) == (2, True)
    assert run("step.a.output.duration_ms")["b"]["response"] == "7"
