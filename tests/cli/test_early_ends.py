"""A run that never starts, or whose streams are broken, still tells the truth."""

import json
import os
import signal
import subprocess
import sys

import pytest

from tests.support.github import Step
from tests.support.project import wait_until

GREEN = "[{id: a, run: echo paid, reuse: true}]"
NO_KEY = "{runners: {ai: {type: openai, url: 'http://x', model: m, api_key_env: KEY}}, steps: [{prompt: hi}]}"


def in_shell(redirection):
    return ["bash", "-o", "pipefail", "-c", f'"$@" {redirection}', "-"]


@pytest.mark.parametrize("plan", ["[{rnu: x}]", NO_KEY])
def test_after_a_rejected_plan_the_old_verdict_is_set_aside(project, plan):
    directory = project.run(GREEN).directory
    assert project.run(plan).code == 2
    assert not (directory / "results.json").exists()
    assert json.loads((directory / "previous-results.json").read_text())["status"] == "completed"
    assert "superseded" in project.cli("log", directory).stdout


def test_after_a_rejected_plan_the_answers_are_still_reused(project):
    project.run(GREEN)
    assert project.run("[{rnu: x}]").events[-1]["event"] == "run_superseded"
    ran = project.run(GREEN, "--resume", "ci-parallel-results")
    assert ran["a"]["reused"]
    assert not (ran.directory / "previous-results.json").exists()


def test_the_action_sets_the_old_verdict_aside_too(project):
    directory = project.run(GREEN).directory
    Step(project, {"plan": "absent.yml", "output-dir": directory.name})
    assert not (directory / "results.json").exists()


@pytest.mark.parametrize("command", [["run", "--dry-run"], ["validate"]])
def test_a_check_leaves_the_old_verdict_alone(project, command):
    directory = project.run(GREEN).directory
    project.cli(*command, "plan.yml")
    assert (directory / "results.json").exists()


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM, signal.SIGHUP])
def test_a_signal_while_the_plan_loads_sets_the_outputs(project, number):
    directory = project.run(GREEN).directory
    process = project.start("run", "-", env={"GITHUB_OUTPUT": "outputs"})
    wait_until(lambda: not (directory / "results.json").exists())
    process.send_signal(number)
    process.wait(30)
    assert project.finish(process).code == 128 + number
    assert "status=cancelled\n" in (project / "outputs").read_text()


CTRL_C_DURING_THE_IMPORTS = """
import signal, sys
from ci_parallel.__main__ import main

signal.signal(signal.SIGINT, signal.default_int_handler)
sys.addaudithook(
    lambda event, details: event == "import" and details[0] == sys.argv[-1]
    and signal.raise_signal(signal.SIGINT)
)
main()
"""


@pytest.mark.parametrize("module", ["click", "asyncio"])
def test_ctrl_c_during_the_imports_ends_it_in_silence(project, module):
    command = [sys.executable, "-c", CTRL_C_DURING_THE_IMPORTS, "all", module]
    ended = subprocess.run(command, cwd=project.path, env=project.env, capture_output=True)
    assert (ended.returncode, ended.stderr) == (-signal.SIGINT, b"")


SIGNAL_IN_A_FINALIZER = """
import signal
from ci_parallel.cli import commands, running

class Garbage:
    def __del__(self):
        signal.raise_signal(signal.SIGTERM)

running.supersede = lambda *arguments, **options: Garbage()
commands.main(["run", "-"])
"""


def test_a_signal_whose_exception_python_drops_still_stops_it(project):
    command = [sys.executable, "-c", SIGNAL_IN_A_FINALIZER]
    with subprocess.Popen(command, cwd=project.path, env=project.env, stdin=subprocess.PIPE) as run:
        assert run.wait(30) == 143


@pytest.mark.parametrize("redirection", ["2>&-", ">&-", "<&-", "<&- >&- 2>&-"])
def test_a_closed_stream_does_not_keep_the_plan_from_running(project, redirection):
    ran = project.run(GREEN, "--json", prefix=in_shell(redirection))
    assert (ran.code, ran["a"]["response"]) == (0, "paid")


@pytest.mark.parametrize(("script", "code"), [("seq 100000", 0), ("seq 100000; exit 3", 1)])
def test_a_reader_that_stops_early_does_not_change_the_exit_code(project, script, code):
    ran = project.run(
        [{"run": script}], "--json", "--progress", "none", prefix=in_shell("| head -c 1")
    )
    assert ran.code == code


@pytest.mark.skipif(not os.path.exists("/dev/full"), reason="needs /dev/full")
@pytest.mark.parametrize(
    "command", [["run", "plan.yml", "--json"], ["materialize", "plan.yml"], ["schema", "plan"]]
)
def test_a_full_stdout_gets_a_message(project, command):
    project.write("plan.yml", GREEN)
    ran = project.cli(*command, prefix=in_shell(">/dev/full"), stdout=subprocess.DEVNULL)
    assert ran.code == 1
    assert "cannot write to stdout: no space left" in ran.stderr


def test_a_job_that_remakes_the_output_directory_gets_a_warning_and_a_whole_turn_log(project):
    ran = project.run(
        [
            {"id": "a", "run": "true"},
            {"run": "rm -r ci-parallel-results; mkdir -p ci-parallel-results/logs"},
        ]
    )
    assert "warning   a job removed" in ran.stderr
    assert [one["seq"] for one in ran.events] == list(range(1, 8))
