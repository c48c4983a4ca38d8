"""What docs/commands.md states."""

import asyncio
import json
import signal

import ci_parallel
from ci_parallel import ConcurrencyResult, run_with_concurrency

PASSES = [{"run": "true"}]


def test_a_run_prints_nothing_on_stdout(project):
    assert project.run([{"run": "echo hi"}]).stdout == ""


def test_an_unknown_option_exits_with_2_and_runs_nothing(project):
    assert project.run([{"run": "touch ran"}], "--no-such-option").code == 2
    assert not (project / "ran").exists()


def test_an_input_is_json_only_for_a_number_a_boolean_null_a_list_or_an_object(project):
    typed = {"a": "1.5", "b": "true", "c": "null", "d": '{"n": 1}', "e": '"quoted"', "f": "True"}
    plan = {"inputs": dict.fromkeys(typed), "steps": PASSES, "outputs": {"all": "{{ inputs }}"}}
    ran = project.run(plan, *(f"--input={name}={value}" for name, value in typed.items()))
    assert ran.results["outputs"]["all"] == {**typed, "a": 1.5, "b": True, "c": None, "d": {"n": 1}}


def test_a_materialized_plan_needs_the_same_ceiling(project):
    project.write("wide.yml", [{"for_each": [1], "max_parallel": 64, "run": "true"}])
    plan = project.cli("materialize", "wide.yml", "--max-parallel-ceiling", 64).stdout
    assert project.run(plan).code == 2
    assert project.run(plan, "--max-parallel-ceiling", 64).code == 0


def test_json_progress_is_the_turn_logs_lines(project):
    ran = project.run([{"run": "echo hi"}], "--progress", "json")
    assert [json.loads(line) for line in ran.stderr.splitlines()] == ran.events


def test_auto_progress_shows_300_items_and_then_only_the_failed_ones(project):
    plan = [
        {"id": "a", "for_each": {"range": 400}, "if": "item == 350", "run": "exit 1", "tolerate": 1}
    ]
    said = project.run(plan).stderr
    assert said.count("\nskipped ") == 300
    assert "a[350]" in said


def test_auto_progress_shows_at_most_100_later_failures(project):
    plan = [
        {"id": "a", "for_each": {"range": 500}, "run": "echo {{ item.absent }}", "tolerate": "all"}
    ]
    said = project.run(plan).stderr
    assert "a[399]" in said
    assert "a[400]" not in said


def test_a_log_above_16_mib_is_shown_by_its_two_ends(project):
    said = project.run(
        [{"run": "echo first; head -n 1000000 < <(yes 0123456789abcdef); echo last"}]
    ).stderr
    assert "\nfirst\n" in said
    assert "\nlast\n" in said
    assert len(said) < 17_000_000


def test_more_than_100_items_that_never_start_share_one_line(project):
    def lines_for(unstarted):
        plan = [{"for_each": {"range": 1 + unstarted}, "max_parallel": 1, "run": "exit 1"}]
        said = project.run(plan, "--progress", "plain").stderr
        return sum(line.startswith("cancelled") for line in said.splitlines())

    assert [lines_for(100), lines_for(101)] == [100, 1]


def test_run_plan_takes_a_profile(project, run_step):
    project.write("team.yml", {"runners": {"ai": {"type": "command", "command": ["cat"]}}})
    assert run_step({"prompt": "hi"}, profile="team.yml")["response"] == "hi"


def test_run_plan_takes_a_failure_mode(run):
    plan = [{"for_each": [1, 2], "max_parallel": 1, "run": "exit 1"}]
    assert run(plan, failure_mode="continue_on_error")["counts"]["failed"] == 2


def test_run_plan_prints_nothing(run, capfd):
    run([{"run": "echo out; echo err >&2; exit 1"}])
    assert capfd.readouterr() == ("", "")


def test_run_plan_installs_no_signal_handler(run):
    def handlers():
        return signal.getsignal(signal.SIGTERM), signal.getsignal(signal.SIGHUP)

    seen = {handlers()}
    run(PASSES, on_event=lambda event: seen.add(handlers()))
    assert len(seen) == 1


def test_run_with_concurrency_runs_four_at_once_by_default():
    running = set()

    async def task():
        running.add(asyncio.current_task())
        await asyncio.sleep(0.01)
        together = len(running)
        running.remove(asyncio.current_task())
        return together

    assert max(asyncio.run(run_with_concurrency([task] * 10)).results) == 4


def test_run_with_concurrency_returns_a_concurrency_result():
    assert isinstance(asyncio.run(run_with_concurrency([])), ConcurrencyResult)


def test_four_names_are_the_whole_public_surface():
    assert set(ci_parallel.__all__) == {
        "run_plan",
        "UsageError",
        "run_with_concurrency",
        "ConcurrencyResult",
    }
