"""What docs/failure-and-limits.md states."""

import asyncio
import json
import os

import pytest

from ci_parallel import UsageError
from tests.support.server import hang_up, in_turn, never, status
from tests.support.virtual import simulate

AI = "runners: {ai: {type: openai, url: 'http://x', model: m}}\n"
ABORT = "action: abort_pipeline"


def throttled(seen):
    return status(429, retry_after=0)


def test_the_smallest_of_the_limits_that_apply_holds():
    plan = """
        runners: {ai: {type: openai, url: 'http://x', model: m, max_parallel: %d}}
        defaults: {max_parallel: %d}
        steps: [{for_each: {range: 20}, max_parallel: %d, prompt: 1}]
    """
    limits = [(2, 5, 7), (7, 2, 5), (5, 7, 2)]
    assert [simulate(plan % three).peak() for three in limits] == [2, 2, 2]


def test_a_limit_from_the_profile_gives_way_to_a_step_that_asks_for_more(project, turn_log):
    project.write(".github/ci-parallel.yml", {"defaults": {"max_parallel": 1}})
    lines = turn_log([{"for_each": [1, 2, 3], "max_parallel": 3, "run": "true"}])
    events = [line["event"] for line in lines if line.get("kind") == "run"]
    assert events[:3] == ["step_started"] * 3


def test_a_plan_cannot_raise_the_ceiling(run):
    step = {"for_each": [1], "max_parallel": 64, "run": "true"}
    with pytest.raises(UsageError, match="max_parallel_ceiling"):
        run({"max_parallel_ceiling": 64, "steps": [step]})


def test_a_join_holds_no_slot():
    run = simulate("""
        defaults: {max_parallel: 1}
        steps:
          - {id: a, async: true, run: 1}
          - {id: b, async: true, run: 9}
          - {id: first, action: join, depends_on: a, on_result: [{always: true, action: abort_pipeline}]}
          - {action: join, depends_on: b}
    """)
    assert run.seconds == 1


def test_past_tolerate_continue_on_error_still_runs_every_member():
    run = simulate(
        "[{for_each: {range: 5}, max_parallel: 1, tolerate: 1, failure_mode: continue_on_error, run: 1 fail}]"
    )
    assert [tolerated for *_, tolerated in run.failures] == [False] * 5


def test_a_rule_may_have_only_one_test(run):
    with pytest.raises(UsageError):
        run(
            [
                {
                    "run": "true",
                    "on_result": [{"contains": "a", "matches": "b", "action": "continue"}],
                }
            ]
        )


def test_a_continue_rule_accepts_nothing_in_a_fail_fast_group():
    run = simulate("[{parallel: [{run: 1 fail}], on_result: [{always: true, action: continue}]}]")
    assert run.status == "failed"


def test_a_continue_rule_does_not_accept_a_loops_failed_items():
    run = simulate(
        "[{for_each: [1], failure_mode: continue_on_error, run: 1 fail, on_result: [{always: true, action: continue}]}]"
    )
    assert run.status == "failed"


def test_rules_do_not_run_on_a_skipped_step():
    run = simulate(f"[{{if: never, run: 1, on_result: [{{always: true, {ABORT}}}]}}]")
    assert run.status == "completed"


@pytest.mark.parametrize(
    "test",
    [
        "result.error",
        "result.attempts",
        "not result.exit_code",
        "not result.usage",
        "result.completed_at",
    ],
)
def test_an_abort_rule_that_reads_no_output_leaves_a_tolerated_failure_alone(test):
    run = simulate(f"[{{run: 1 fail, tolerate: 1, on_result: [{{if: {test}, {ABORT}}}]}}]")
    assert run.status == "completed"


def test_a_command_is_not_retried_by_default(run_step):
    assert run_step({"run": "exit 1"})["attempts"] == 1


@pytest.mark.parametrize(
    ("method", "attempts"), [("GET", 4), ("HEAD", 4), ("PUT", 1), ("DELETE", 1)]
)
def test_only_get_and_head_are_retried_by_default(run_step, serve, method, attempts):
    http = {"url": serve(throttled).url, "method": method}
    assert run_step({"http": http})["attempts"] == attempts


def test_a_post_is_retried_if_the_step_asks(run_step, serve):
    http = {"url": serve(throttled).url, "json": {}}
    assert run_step({"http": http, "retries": 1})["attempts"] == 2


def test_a_get_with_poll_is_not_retried_by_default(run_step, serve):
    http = {"url": serve(in_turn(status(503))).url, "poll": {"every": "10ms"}}
    assert run_step({"http": http, "timeout": 0.1})["attempts"] == 1


@pytest.mark.parametrize("handler", [hang_up, never], ids=["connection", "timeout"])
def test_a_broken_connection_or_a_timeout_is_retried(run_step, serve, handler):
    assert run_step({"http": serve(handler).url, "retries": 1, "timeout": 0.1})["attempts"] == 2


def test_a_409_is_not_retried_for_http(run_step, serve):
    assert run_step({"http": serve(in_turn(status(409))).url})["attempts"] == 1


@pytest.mark.parametrize("kind", ["openai", "anthropic"])
def test_a_model_is_retried_three_times_by_default(run_step, serve, kind):
    runner = {"type": kind, "url": serve(throttled).url, "model": "m"}
    assert run_step({"prompt": "hi"}, runner)["attempts"] == 4


def test_an_a2a_agent_is_not_retried_by_default(run_step, serve):
    server = serve(in_turn({"url": "/rpc", "protocolVersion": "0.3.0"}, throttled))
    assert run_step({"prompt": "hi"}, {"type": "a2a", "url": server.url})["attempts"] == 1


def test_an_agents_cli_is_not_retried_by_default(run_step):
    assert run_step({"prompt": "hi"}, {"type": "command", "command": ["false"]})["attempts"] == 1


@pytest.mark.parametrize(("seconds", "starts"), [(600, [0, 601]), (601, [0])])
def test_retry_after_is_obeyed_up_to_ten_minutes(seconds, starts):
    run = simulate(AI + f"steps: [{{id: a, retries: 1, prompt: 1 429 {seconds} / 1}}]")
    assert run.times_of("a") == starts


class SkippingLoop(asyncio.SelectorEventLoop):
    skipped = 0

    def time(self):
        return super().time() + self.skipped

    def skip_an_hour(self):
        self.skipped += 3600


@pytest.mark.parametrize(
    ("kind", "timeout"), [("http", "1m"), ("openai", "10m"), ("anthropic", "10m"), ("a2a", "10m")]
)
def test_the_default_timeout(run_step, serve, kind, timeout):
    loop = SkippingLoop()

    def hang(seen):
        loop.call_soon_threadsafe(loop.skip_an_hour)
        return never(seen)

    runner = {"type": kind, "url": serve(hang).url}
    if kind in ("openai", "anthropic"):
        runner["model"] = "m"
    step = {"http": "/"} if kind == "http" else {"prompt": "hi"}
    assert (
        f"after {timeout}"
        in run_step({**step, "retries": 0}, runner, loop=loop)["error"]["message"]
    )


def test_a_command_has_no_timeout_by_default(run_step):
    loop = SkippingLoop()

    def on_event(event):
        if event["event"] == "step_started":
            loop.call_later(0.05, loop.skip_an_hour)

    assert run_step({"run": "sleep 0.2"}, loop=loop, on_event=on_event)["status"] == "completed"


def test_a_jobs_timeout_excludes_its_time_in_the_queue():
    run = simulate(
        "{defaults: {max_parallel: 1}, steps: [{parallel: [{run: 9}, {run: 1, timeout: 2}]}]}"
    )
    assert run.status == "completed"


def test_a_loops_timeout_is_for_each_item():
    run = simulate("[{id: a, for_each: [4, 4, 9], max_parallel: 1, timeout: 5, run: '{{ item }}'}]")
    assert run.failures == [("a[2]", "TIMEOUT", False)]


def test_a_joins_timeout_starts_with_its_first_async_step():
    run = simulate("""
        - {run: 10}
        - {id: a, async: true, run: 60}
        - {run: 1}
        - {id: b, async: true, run: 60}
        - {action: join, depends_on: [a, b], timeout: 5}
    """)
    assert run.seconds == 15


def test_a_clean_up_that_starts_after_a_timeout_is_bounded_by_its_own():
    run = simulate("{timeout: 2, steps: [{run: 60}, {if: always(), run: 999, timeout: 100}]}")
    assert run.seconds == 102


def test_sigterm_reaches_a_stopped_jobs_whole_process_group(project, run):
    project.write("child.sh", "trap 'touch termed; exit' TERM; touch ready; sleep 600 & wait")
    parent = "trap 'wait; exit' TERM; sh child.sh & wait"
    run(
        [
            {
                "parallel": [
                    {"run": parent},
                    {"run": "until [ -e ready ]; do sleep 0.01; done; exit 1"},
                ]
            }
        ]
    )
    assert (project / "termed").exists()


def test_the_turn_log_is_put_back_if_a_job_removes_the_output_directory(project):
    ran = project.run([{"id": "a", "run": "true"}, {"run": "rm -r ci-parallel-results"}])
    assert "a" in [line["key"] for line in ran.events if line["event"] == "step_completed"]


def test_data_may_not_nest_past_100_levels(run):
    with pytest.raises(UsageError, match="100"):
        run([{"for_each": json.loads("[" * 101 + "]" * 101), "run": "true"}])


def test_an_item_file_may_not_pass_64_mib(project, run_step):
    os.truncate(project.write("items.txt", "a"), 64 * 2**20 + 1)
    assert (
        "64 MiB" in run_step({"for_each": {"file": "items.txt"}, "run": "true"})["error"]["message"]
    )


@pytest.mark.parametrize(("files", "code"), [(6 * 20 + 32, 0), (6 * 20 + 31, 2)])
def test_a_run_needs_six_open_files_for_each_job_plus_32(project, files, code):
    limited = ["bash", "-c", f'ulimit -n {files} && exec "$@"', "-"]
    plan = [{"for_each": {"range": 20}, "max_parallel": 20, "run": "true"}]
    assert project.run(plan, prefix=limited).code == code
