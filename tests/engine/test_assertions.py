import pytest

from tests.support.virtual import simulate

SAYS = 'run: \'1 say {"n": 3, "names": ["a"]}\''


def error_of(run, key):
    return run[key].error.code, run[key].error.message


def test_a_true_assertion_changes_nothing():
    run = simulate(f"[{{id: a, {SAYS}, assert: [result.n == 3, \"'a' in result.names\"]}}]")
    assert (run.status, run.output("a")["n"]) == ("completed", 3)


@pytest.mark.parametrize(
    ("assertion", "message"),
    [
        ("result.n > 5", "`result.n > 5` is false; result.n is 3"),
        (
            "\"'b' in result.names\"",
            "`'b' in result.names` is false; result.names is [\"a\"]",
        ),
        (
            "result.names | length == result.n",
            "`result.names | length == result.n` is false; result.names | length is 1; result.n is 3",
        ),
        (
            "{that: result.n == 0, message: 'Got {{ result.n }}'}",
            "Got 3: `result.n == 0` is false; result.n is 3",
        ),
        (
            "[result.n == 3, result.n == 4, result.n == 5]",
            "`result.n == 4` is false; result.n is 3",
        ),
    ],
)
def test_a_false_assertion_shows_the_values_that_it_compared(assertion, message):
    run = simulate(f"[{{id: a, {SAYS}, assert: {assertion}}}]")
    assert (run.status, *error_of(run, "a")) == ("failed", "ASSERTION_FAILED", message)


@pytest.mark.parametrize("expression", ["result.response", "result.n", "result.names", "result.no"])
def test_an_assertion_must_give_a_boolean(expression):
    run = simulate(f"[{{id: a, {SAYS}, assert: {expression}}}]")
    assert run["a"].error.code == "TEMPLATE_ERROR"


def test_a_failed_job_keeps_its_own_error():
    run = simulate("[{id: a, run: 1 fail, assert: result.exit_code == 0}]")
    assert error_of(run, "a") == ("EXIT_CODE", "it broke")


def test_on_a_loop_it_is_checked_for_each_item():
    run = simulate(
        "[{id: a, for_each: [1, 3, 2], tolerate: all, run: '{{ item }}', assert: result.duration_ms < 2500}]"
    )
    assert run.failures == [("a[1]", "ASSERTION_FAILED", True)]


def test_the_duration_is_that_of_the_last_attempt():
    run = simulate("[{id: a, run: 5 fail / 2, retries: 1, assert: result.duration_ms == 2000}]")
    assert run.status == "completed"


@pytest.mark.parametrize(
    ("plan", "attempts"),
    [
        ("steps: [{id: a, retries: 2, STEP}]", 2),
        ("{defaults: {retries: 2}, steps: [{id: a, STEP}]}", 1),
    ],
)
def test_it_is_retried_only_if_the_step_sets_retries_itself(plan, attempts):
    step = "run: 1 say no / 1 say yes, assert: result.response == 'yes'"
    run = simulate(plan.replace("STEP", step))
    assert (run["a"].attempts, run["a"].status == "completed") == (attempts, attempts == 2)


def test_a_group_is_checked_when_its_members_have_completed():
    run = simulate(
        """
        - id: both
          parallel: [{id: a, run: 1 say x}, {id: b, run: 2 say y}]
          assert: result.a.response == result.b.response
        """
    )
    assert run.failures == [("both", "ASSERTION_FAILED", False)]


@pytest.mark.parametrize(("most", "status"), [(1, "completed"), (0, "skipped")])
def test_a_gate_decides_whether_later_steps_run(most, status):
    run = simulate(
        f"""
        - {{id: a, for_each: [ok, fail], tolerate: all, run: '1 {{{{ item }}}}'}}
        - assert: step.a.failed | length <= {most}
        - {{id: after, run: '1'}}
        """
    )
    assert (run["after"].status, sum(run.outcome.counts.values())) == (status, 3)


def test_a_gate_can_be_tolerated():
    run = simulate("[{id: gate, assert: 1 == 2, tolerate: all}, {id: after, run: '1'}]")
    assert (run.status, run.failures) == ("completed", [("gate", "ASSERTION_FAILED", True)])


def test_a_gate_can_be_a_loop():
    run = simulate("[{id: gate, for_each: [1, 2], assert: item == 1}]")
    assert run.failures == [("gate[1]", "ASSERTION_FAILED", False)]


def test_a_gate_does_not_hide_the_response_of_its_list():
    run = simulate(
        "[{id: list, steps: [{id: a, run: 1 say hi}, {assert: step.a.response == 'hi'}]}]"
    )
    assert run.response("list") == "hi"


def test_an_output_gives_only_the_names_that_the_step_has_no_field_for():
    run = simulate(
        """
        - {id: a, run: '2 say {"duration_ms": 7, "rounds": 8, "changes": 9}'}
        - {id: b, run: '1 say {{ step.a.duration_ms }} {{ step.a.rounds }} {{ step.a.changes }}'}
        - assert: step.a.duration_ms == 2000
        """
    )
    assert (run.status, run.response("b")) == ("completed", "2000 8 9")


def test_no_rule_accepts_a_false_assertion():
    run = simulate(
        "[{id: a, run: '1', assert: 1 == 2, on_result: [{always: true, action: continue}]}]"
    )
    assert run.status == "failed"
