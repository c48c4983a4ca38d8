"""`idle_timeout`, `stop_grace`, `--stop-deadline` and `$CI_PARALLEL_SLOT`."""

import signal

import pytest

from tests.support.project import is_alive

AGENT = {
    "runners": {"a": {"type": "command", "command": ["sh", "-c", "echo $$ > pids; sleep 100"]}}
}


def slow_to_stop(seconds):
    return f"trap 'sleep {seconds}; touch stopped; exit' TERM; echo $$ > pids; sleep 100 & wait"


@pytest.mark.parametrize(
    "plan",
    [
        {"steps": [{"run": "echo $$ > pids; echo last words; sleep 100"}]},
        {**AGENT, "steps": [{"prompt": "hi"}]},
    ],
)
def test_a_silent_process_is_ended(project, plan):
    ran = project.run({**plan, "defaults": {"idle_timeout": "500ms"}})
    assert ran.error == "TIMEOUT: printed nothing for 500ms"
    assert not is_alive(*project.pids())


def test_output_on_either_stream_starts_the_wait_anew(project):
    script = "for i in $(seq 8); do printf . >&$((i > 4 ? 2 : 1)); sleep 0.3; done"
    assert project.run([{"run": script, "idle_timeout": 1.1}]).code == 0


def test_an_idle_attempt_is_retried_and_keeps_its_output(project):
    script = "echo hello; test -e once || { touch once; sleep 100; }"
    ran = project.run([{"run": script, "idle_timeout": 0.5, "retries": 1}])
    log = (ran.directory / ran.only["log_file"]).read_text()
    assert (ran.only["flaky"], log.count("hello")) == (True, 2)


@pytest.mark.parametrize(("grace", "needs", "stops"), [(0.1, 2, False), (30, 3.3, True)])
def test_stop_grace_is_the_time_from_term_to_kill(project, grace, needs, stops):
    project.run([{"run": slow_to_stop(needs), "timeout": 0.5, "stop_grace": grace}])
    assert (project / "stopped").exists() == stops


def test_a_background_process_gets_it_at_the_end_of_the_run(project):
    script = f"({slow_to_stop(3.3)}) & until test -s pids; do sleep 0.01; done"
    project.run([{"run": script, "stop_grace": 30}])
    assert (project / "stopped").exists()


@pytest.mark.parametrize(("options", "stops"), [((), False), (("--stop-deadline", "30s"), True)])
def test_after_a_signal_it_is_at_most_half_the_deadline(project, options, stops):
    plan = [
        {"run": slow_to_stop(4), "stop_grace": 60},
        {"id": "b", "if": "cancelled()", "run": "true"},
    ]
    process = project.launch(plan, *options)
    project.pids()
    process.send_signal(signal.SIGTERM)
    ran = project.finish(process)
    assert ((project / "stopped").exists(), ran["b"]["status"]) == (stops, "completed")


def test_the_deadline_cannot_be_lowered(project):
    assert project.run("['true']", "--stop-deadline", "1").code == 2


def test_in_a_workflow_it_cannot_be_raised(project):
    ran = project.run("['true']", "--stop-deadline", "1m", env={"GITHUB_ACTIONS": "true"})
    assert "::warning::--stop-deadline is ignored" in ran.stderr


def test_no_two_running_commands_share_a_slot(project):
    script = "mkdir $CI_PARALLEL_SLOT; sleep 0.0{{ item % 7 }}; rmdir $CI_PARALLEL_SLOT; echo $CI_PARALLEL_SLOT"
    loop = {"for_each": {"range": 20}, "run": script}
    ran = project.run({"defaults": {"max_parallel": 5}, "steps": [{"parallel": [loop, loop]}]})
    assert {slot for one in ran.only["output"].values() for slot in one} == set("01234")
