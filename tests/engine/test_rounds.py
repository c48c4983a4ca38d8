import pytest

from ci_parallel.core.attempts import Usage
from tests.support.virtual import simulate

FAILS_TWICE = '\'1 {{ "ok" if round.index == 2 else "fail" }}\''


def test_a_step_runs_again_until_a_round_completes():
    run = simulate(f"[{{id: a, rounds: 5, run: {FAILS_TWICE}}}]")
    assert run.starts == {"a@0": 0, "a@1": 1, "a@2": 2}
    assert (run.status, run["a"].rounds.count, run.response("a")) == ("completed", 3, "a@2")


def test_earlier_rounds_count_only_in_usage():
    run = simulate(
        "{runners: {ai: {type: openai, url: 'http://x', model: m}},"
        f" steps: [{{id: a, rounds: 3, prompt: {FAILS_TWICE}}}]}}"
    )
    assert (run.outcome.counts["completed"], run.outcome.counts["failed"]) == (1, 0)
    assert (run.failures, run.outcome.usage) == ([], Usage(21, 9, 0.75))


def test_after_the_last_round_it_fails_with_that_rounds_error():
    run = simulate(f"[{{id: a, rounds: 2, run: {FAILS_TWICE}}}]")
    assert (run.failures, run["a"].rounds.count) == ([("a", "EXIT_CODE", False)], 2)


@pytest.mark.parametrize(("most", "failures"), [(3, []), (2, [("a", "UNTIL_NOT_MET", False)])])
def test_until_must_hold_too(most, failures):
    run = simulate(
        f"""
        - id: a
          rounds: {{max: {most}, until: result.score >= 2}}
          run: '1 say {{"score": {{{{ round.index }}}} }}'
        """
    )
    assert (run.failures, run["a"].rounds.count) == (failures, most)


def test_an_until_that_gives_no_boolean_ends_it_at_once():
    run = simulate("[{id: a, rounds: {max: 3, until: result.response}, run: '1'}]")
    assert (run.failures, len(run.attempts)) == ([("a", "TEMPLATE_ERROR", False)], 1)


def test_on_a_loop_each_item_has_its_own_rounds():
    run = simulate(
        '[{id: a, for_each: [0, 2, 1], rounds: 3, run: \'1 {{ "ok" if round.index == item else "fail" }}\'}]'
    )
    assert [member.rounds.count for member in run["a"].members] == [1, 3, 2]


def test_a_round_sees_the_previous_one():
    run = simulate(
        """
        - id: a
          rounds: {max: 3, until: "result.response == 'xxx'"}
          run: 1 say {{ (round.previous.response | default('')) ~ 'x' }}
        """
    )
    assert (run.status, run["a"].rounds.count) == ("completed", 3)


def test_feedback_says_why_the_previous_round_failed():
    run = simulate(
        """
        - id: a
          rounds: 2
          steps:
            - {id: ask, run: '1', env: {FEEDBACK: '{{ round.feedback }}'}}
            - {id: test, run: 1 says-and-fails 3 errors}
        """
    )
    asked = [one.request["env"]["FEEDBACK"] for one in run.ends if one.result.step_id == "ask"]
    assert asked == [
        "",
        "The previous round failed.\n\ntest: it broke\n\nIts output ended with:\n3 errors",
    ]


def test_feedback_names_a_false_assertion():
    run = simulate(
        """
        - id: a
          rounds: 2
          run: 1 say 4
          env: {FEEDBACK: '{{ round.feedback }}'}
          assert: {that: "result.response == '5'", message: Count again}
        """
    )
    assert (
        "a: Count again: `result.response == '5'` is false"
        in run.ends[1].request["env"]["FEEDBACK"]
    )


@pytest.mark.parametrize("code", ["AUTH", "QUOTA"])
def test_what_is_never_tolerated_ends_it_at_once(code):
    run = simulate(f"[{{id: a, rounds: 3, tolerate: all, run: 1 fail {code}}}]")
    assert (run.failures, len(run.attempts)) == ([("a", code, False)], 1)


def test_an_abort_in_a_round_stops_the_run():
    run = simulate(
        "[{id: a, rounds: 3, run: 1 say bad, on_result: [{contains: bad, action: abort_pipeline}]}]"
    )
    assert (run.outcome.error.code, len(run.attempts)) == ("ABORTED", 1)


def test_a_failed_round_stops_no_sibling():
    run = simulate(f"[{{parallel: [{{rounds: 3, run: {FAILS_TWICE}}}, {{run: '10'}}]}}]")
    assert (run.status, run.seconds) == ("completed", 10)


def test_the_last_rounds_failure_stops_the_siblings_at_once():
    run = simulate("[{parallel: [{rounds: 2, run: 1 fail}, {run: '10'}]}]")
    assert (run.status, run.seconds) == ("failed", 2)


def test_a_signal_starts_no_further_round():
    run = simulate("[{id: a, rounds: 9, run: 2 fail}]", signals=[3])
    assert (run["a"].status, run["a"].rounds.count, run.seconds) == ("cancelled", 2, 3)


def test_the_timeout_and_the_retries_are_for_each_round():
    run = simulate("[{id: a, rounds: 2, timeout: 3, retries: 1, run: '60'}]")
    assert (run.times_of("a@0"), run.times_of("a@1")) == ([0, 3.5], [6.5, 10])


def test_rounds_can_be_nested():
    run = simulate("[{id: a, rounds: 2, steps: [{id: b, rounds: 2, run: 1 fail}]}]")
    assert list(run.starts)[::-1] == ["a@0/b@0", "a@0/b@1", "a@1/b@0", "a@1/b@1"]


@pytest.mark.parametrize(
    ("value", "code"),
    [(2, "EXIT_CODE"), (0, "TEMPLATE_ERROR"), (101, "TEMPLATE_ERROR"), ("x", "TEMPLATE_ERROR")],
)
def test_the_number_may_be_a_template(value, code):
    run = simulate(f"[{{id: a, for_each: [{value}], rounds: '{{{{ item }}}}', run: 1 fail}}]")
    assert (run["a[0]"].error.code, len(run.attempts)) == (code, 2 * (value == 2))


def test_a_later_step_reads_the_last_round():
    run = simulate(
        f"""
        - {{id: a, rounds: 3, steps: [{{id: b, run: {FAILS_TWICE}}}]}}
        - {{id: c, run: '1 say {{{{ step.a.rounds }}}} {{{{ step.a.b.status }}}}'}}
        """
    )
    assert run.response("c") == "3 completed"
