"""`log --format junit`, as an independent parser reads it."""

import signal

import pytest
from junitparser.xunit2 import JUnitXml

from tests.support.github import commands_in
from tests.support.project import wait_until


def report(project):
    return JUnitXml.fromstring(
        project.cli("log", "ci-parallel-results", "--format", "junit").stdout.encode()
    )


def cases(project):
    return {
        f"{case.classname} {case.name}": [type(one).__name__ for one in case.result]
        for suite in report(project)
        for case in suite
    }


def test_each_job_is_a_case_named_by_its_item(project):
    loop = {
        "id": "t",
        "for_each": [0, 1],
        "failure_mode": "continue_on_error",
        "run": "exit {{ item }}",
    }
    keyed = {
        "id": "k",
        "for_each": [{"n": "x"}],
        "key": "{{ item.n }}",
        "steps": [{"id": "b", "run": "true"}],
    }
    project.run([keyed, loop, {"id": "later", "run": "true"}])
    assert cases(project) == {
        "k.b x / b": [],
        "t 0": [],
        "t 1": ["Failure"],
        "later later": ["Skipped"],
    }
    totals = report(project)
    assert (totals.tests, totals.failures, totals.errors) == (4, 1, 0)
    assert [suite.skipped for suite in totals] == [0, 0, 1]


@pytest.mark.parametrize(("end", "flaky", "rerun"), [("test -e once", 1, 0), ("false", 0, 1)])
def test_retries_are_in_surefires_form(project, end, flaky, rerun):
    project.run([{"run": f"{end} || {{ touch once; exit 1; }}", "retries": 1}])
    ((case,),) = report(project)
    assert (len(case.flaky_failures()), len(case.rerun_failures()), len(case.result)) == (
        flaky,
        rerun,
        rerun,
    )


def test_only_the_last_round_counts(project):
    script = "test {{ round.index }} = 1"
    plan = [
        {"id": "a", "rounds": 2, "run": script},
        {"id": "g", "rounds": 2, "steps": [{"id": "b", "run": script}]},
    ]
    project.run(plan)
    assert cases(project) == {"a a": [], "g.b b": []}


def test_a_failed_gate_is_a_failure(project):
    project.run([{"id": "a", "run": "true"}, {"id": "gate", "assert": "1 == 2"}])
    assert cases(project) == {"a a": [], "gate gate": ["Failure"]}


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGKILL])
def test_a_run_that_was_stopped_is_not_green(project, number):
    process = project.launch([{"run": "touch started; sleep 60"}])
    wait_until((project / "started").exists)
    process.send_signal(number)
    project.finish(process)
    assert report(project).errors == 1


def test_any_output_gives_valid_xml_and_no_workflow_command(project):
    project.run([{"run": r"printf '\033[1m<&\0\377\357\277\277\n::error::x\n##[error]y'"}])
    ((case,),) = report(project)
    assert case.system_out == "<&\ufffd\ufffd\n::error::x\n##[error]y"
    assert commands_in(project.cli("log", "ci-parallel-results", "--format", "junit").stdout) == []
