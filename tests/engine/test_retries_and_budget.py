import pytest

from ci_parallel.core.attempts import Usage
from ci_parallel.core.events import StepRetrying
from ci_parallel.engine.job import backoff
from tests.support.virtual import simulate

AI = "runners: {ai: {type: openai, url: 'http://x', model: m, price: {input: 1, output: 1}}}\n"


def test_retries_back_off_exponentially():
    run = simulate("[{id: a, retries: 3, run: 1 fail}]")
    assert (run.times_of("a"), run["a"].attempts, run["a"].status) == (
        [0, 1.5, 3.5, 6.5],
        4,
        "failed",
    )
    assert [event.attempt for event in run.events if isinstance(event, StepRetrying)] == [1, 2, 3]


def test_backoff_is_jittered_and_bounded():
    assert (backoff(0, 0), backoff(0, 1), backoff(10**9, 0)) == (0.5, 0.375, 30)


def test_a_lasting_fault_is_not_retried():
    assert simulate("[{id: a, retries: 3, run: 1 fail REFUSED}]")["a"].attempts == 1


def test_the_timeout_is_per_attempt_and_defaults_apply_to_jobs_only():
    run = simulate(
        "{defaults: {timeout: 5, retries: 1}, steps: [{id: g, steps: [{id: a, run: 60 / 4}, {id: b, run: 4}]}]}"
    )
    assert (run.status, run.times_of("g/a")) == ("completed", [0, 5.5])


def test_each_job_has_the_whole_timeout_from_its_own_start():
    run = simulate("""
        - for_each: [1, 60, 2, 60, 60, 4]
          max_parallel: 2
          timeout: 5
          tolerate: all
          run: "{{ item }}"
    """)
    spans = [(attempt.start, attempt.end) for attempt in run.attempts]
    assert spans == [(0, 1), (0, 5), (1, 3), (3, 8), (5, 10), (8, 12)]


def test_a_short_timeout_does_not_wait_behind_a_longer_one():
    run = simulate("""
        - for_each: [9, 2, 9, 4]
          max_parallel: 4
          timeout: "{{ item }}"
          tolerate: all
          run: "60"
    """)
    assert [attempt.end for attempt in run.attempts] == [9, 2, 9, 4]


def test_retries_on_a_group_are_for_the_jobs_within():
    run = simulate(
        "[{id: g, retries: 2, tolerate: all, parallel: [{id: a, run: 1 fail}, {id: b, retries: 0, run: 1 fail}]}]"
    )
    assert (run["g/a"].attempts, run["g/b"].attempts) == (3, 1)


def test_a_job_that_backs_off_gives_up_the_runs_slot_but_not_its_groups():
    run = simulate("""
        defaults: {max_parallel: 1}
        steps:
          - {id: a, async: true, for_each: [1, 2], retries: 1, run: 1 fail / 1}
          - {id: b, run: 0.2}
          - {action: join, depends_on: a}
    """)
    assert [(one.key, one.start) for one in run.attempts][:4] == [
        ("a[0]", 0),
        ("b", 1),
        ("a[0]", 1.5),
        ("a[1]", 2.5),
    ]


def test_a_job_is_cancelled_while_it_backs_off():
    run = simulate(
        "[{id: p, parallel: [{id: a, retries: 5, run: 1 fail}, {id: b, run: 1.2 fail}]}]"
    )
    assert (run["p/a"].status, run["p/a"].attempts, run.seconds) == ("cancelled", 1, 1.2)


def test_a_stop_during_a_timeouts_grace_forbids_the_retry():
    run = simulate(
        "[{id: p, parallel: [{id: a, retries: 5, timeout: 1, run: 9 linger}, {id: b, run: 2 fail}]}]"
    )
    assert (run["p/a"].status, run["p/a"].attempts) == ("cancelled", 1)


def test_a_429_pauses_the_runner_narrows_it_and_lets_others_by():
    run = simulate(
        AI
        + """defaults: {max_parallel: 8, retries: 1}
steps:
  - {id: a, async: true, for_each: {range: 60}, prompt: "{{ '1 429 10 / 1' if item == 0 else 1 }}"}
  - {id: wait, run: 2}
  - {id: b, for_each: {range: 8}, run: 1}
  - {action: join, depends_on: a}
"""
    )
    prompts = [one.start for one in run.attempts if one.runner]
    assert run.times_of("a[0]") == [0, 11]
    assert not [start for start in prompts if 1 <= start < 11]
    assert {run.starts[f"b[{index}]"] for index in range(8)} == {2}
    assert [prompts.count(at) for at in (11, 12, 13)] == [3, 6, 8]


def test_a_wait_that_would_hang_the_step_fails_the_job():
    run = simulate(AI + "steps: [{id: a, retries: 3, prompt: 1 429 86400}]")
    assert (run.seconds, "wait of 24h" in run["a"].error.message) == (1, True)


@pytest.mark.parametrize("code", ["AUTH", "QUOTA"])
@pytest.mark.parametrize("mode", ["fail_fast", "continue_on_error"])
def test_a_dead_runner_stops_at_once_and_is_never_tolerated(code, mode):
    run = simulate(
        AI
        + f"""steps:
  - for_each: {{range: 200}}
    tolerate: all
    retries: 5
    failure_mode: {mode}
    prompt: "{{{{ ['1 fail {code}', '0.9 fail'][item] | default(60) }}}}"
"""
    )
    assert (len(run.attempts), run.seconds, run.status, run.outcome.error.code) == (
        4,
        1,
        "failed",
        code,
    )


def test_usage_counts_every_attempt_and_a_join_does_not_count_twice():
    run = simulate(
        AI
        + "steps: [{id: a, async: true, retries: 1, prompt: 1 fail / 1}, {id: j, action: join, depends_on: a}]"
    )
    assert run["a"].usage == run["j"].usage == run.outcome.usage == Usage(14, 6, 0.5)


def test_retry_after_zero_is_obeyed_with_a_small_floor():
    run = simulate(AI + "steps: [{id: a, retries: 3, prompt: 1 429 0 / 1 429 0 / 1 429 0 / 1}]")
    assert run.times_of("a") == pytest.approx([0, 1.05, 2.1, 3.15])


def test_a_free_retry_does_not_use_up_retries():
    run = simulate("[{id: a, retries: 1, run: 1 free / 1 fail / 1}]")
    assert (run["a"].status, run["a"].attempts) == ("completed", 3)


def test_a_throttled_runner_does_not_widen_on_failures():
    run = simulate(
        AI
        + """defaults: {max_parallel: 4, retries: 0}
steps:
  - {for_each: {range: 16}, tolerate: all, prompt: "{{ '1 429 10' if item == 0 else '2 fail' }}"}
"""
    )
    starts = [one.start for one in run.attempts]
    assert [starts.count(at) for at in (11, 13, 15, 17)] == [2, 2, 2, 2]
