import pytest

from tests.support.virtual import simulate

MODES = ["fail_fast", "continue_on_error"]


def test_fail_fast_lets_no_further_member_start():
    run = simulate(
        "[{id: p, max_parallel: 1, parallel: [{id: a, run: 1 fail}, {id: late, run: 1}]}]"
    )
    assert list(run.starts) == ["p/a"]
    late = run["p/late"]
    assert (late.status, late.launched_at, late.stop.by, late.stop.reason) == (
        "cancelled",
        None,
        "p/a",
        "fail_fast",
    )


def test_a_loop_names_the_item_that_really_failed():
    run = simulate(
        '[{id: a, for_each: [60, 0.5, 1], run: \'{{ item }} {{ "fail" if item == 1 else "ok" }}\'}]'
    )
    assert [run[f"a[{index}]"].status for index in range(3)] == ["cancelled", "completed", "failed"]
    assert run["a"].error == ("FOREACH_ITEM_FAILED", "a[2] (1) failed: it broke")
    assert run.output("a")[0] == {
        "error": "cancelled because a[2] failed",
        "error_type": "CANCELLED",
    }
    assert (run.seconds, run.outcome.error.code) == (1, "FOREACH_ITEM_FAILED")


def test_what_finished_in_the_same_instant_keeps_its_result():
    run = simulate(
        "[{id: p, parallel: [{id: a, run: 1}, {id: b, run: 1 fail}, {id: c, run: 1 fail}, {id: d, run: 1}]}]"
    )
    assert [member.status for member in run["p"].members] == [
        "completed",
        "failed",
        "failed",
        "completed",
    ]
    assert run["p"].error.message.startswith("p/b failed")


def test_a_failure_reaches_outer_groups_before_its_own_has_wound_down():
    run = simulate("""
        - id: a
          for_each: [fail, ok, ok]
          max_parallel: 2
          parallel: [{run: "{{ 1 if item == 'fail' else 2 }} {{ item }}"}, {run: "{{ 9 if item == 'fail' else 1 }} linger"}]
    """)
    assert [run[f"a[{index}]"].status for index in range(3)] == ["failed", "cancelled", "cancelled"]
    assert run["a[2]/step_1"].launched_at is None
    assert run.seconds == 4


def test_continue_on_error_runs_all_then_fails_and_lists_each():
    run = simulate(
        "[{id: a, for_each: [fail, ok, fail], failure_mode: continue_on_error, max_parallel: 1, run: '1 {{ item }}'}, {id: b, run: 1}]"
    )
    assert run.outcome.counts == {"completed": 1, "failed": 2, "cancelled": 0, "skipped": 1}
    message = run["a"].error.message
    assert all(part in message for part in ("2 of 3 items", "a[0]", "a[2]"))
    assert run["b"].skip_reason == "a failed"


def test_a_long_list_of_failures_is_cut():
    run = simulate(
        "[{id: a, for_each: {range: 150}, failure_mode: continue_on_error, run: 1 fail}]"
    )
    assert "and 50 more" in run["a"].error.message
    assert len(run.failures) == 150


@pytest.mark.parametrize(
    ("tolerate", "failures", "status"),
    [
        (2, 2, "completed"),
        (2, 3, "failed"),
        ("29%", 29, "completed"),
        ("29.9%", 30, "failed"),
        ("all", 100, "completed"),
    ],
)
def test_tolerate(tolerate, failures, status):
    run = simulate(f"""
        - for_each: {{range: 100}}
          max_parallel: 1
          tolerate: {tolerate}
          run: "1 {{{{ 'fail' if item < {failures} else 'ok' }}}}"
        - {{id: after, run: 1}}
    """)
    assert run.status == status
    assert [tolerated for *_, tolerated in run.failures] == [status == "completed"] * failures
    assert run.outcome.counts["cancelled"] == (0 if status == "completed" else 100 - failures)
    assert ("after" in run.starts) == (status == "completed")


def test_a_tolerated_job_stays_marked_and_counts_as_success():
    run = simulate(
        "[{id: a, run: 1 fail, continue-on-error: true}, {id: b, run: 1}, {id: c, if: failure(), run: 1}]"
    )
    assert run.statuses == {"a": "failed", "b": "completed", "c": "skipped"}
    assert (run.status, run.failures) == ("completed", [("a", "EXIT_CODE", True)])


def test_a_list_that_tolerates_goes_on():
    run = simulate("[{id: g, tolerate: 1, steps: [{id: a, run: 1 fail}, {id: b, run: 1}]}]")
    assert (run.status, run["g/b"].status, run["g/a"].tolerated) == ("completed", "completed", True)


@pytest.mark.parametrize("mode", MODES)
def test_a_clean_up_that_passes_does_not_unblock_a_deploy(mode):
    run = simulate(f"""
        defaults: {{failure_mode: {mode}}}
        steps:
          - {{id: test, run: 1 fail}}
          - {{id: cleanup, if: always(), run: 1}}
          - {{id: deploy, run: 1}}
          - {{id: guarded, if: "1 == 1", parallel: [{{id: inner, run: 1}}]}}
          - {{id: notify, if: failure(), steps: [{{id: a, run: 1}}, {{id: b, if: failure(), run: 1}}]}}
          - {{id: explicit, if: success(), run: 1}}
    """)
    assert set(run.starts) == {"test", "cleanup", "notify/a", "notify/b"}
    assert run["deploy"].skip_reason == run["guarded/inner"].skip_reason == "test failed"
    assert run.status == "failed"


def test_a_dependant_in_parallel_is_skipped_or_cancelled_by_mode():
    plan = "[{id: p, failure_mode: %s, parallel: [{id: a, run: 1 fail}, {id: b, depends_on: a, run: 1}]}]"
    assert [simulate(plan % mode)["p/b"].status for mode in MODES] == ["cancelled", "skipped"]


def test_clean_ups_run_in_lists_that_have_started_and_only_there():
    run = simulate("""
        - id: a
          for_each: [1 fail, 60, 60]
          max_parallel: 2
          steps: [{id: work, run: "{{ item.split()[0] if item is string else item }} {{ 'fail' if item is string else 'ok' }}"}, {id: more, run: 1}, {id: tidy, if: always(), run: 2}]
    """)
    tidy = [run[f"a[{index}]/tidy"].status for index in range(3)]
    assert tidy == ["completed", "completed", "cancelled"]
    assert (run["a[0]/more"].status, run["a[1]/more"].status, run.seconds) == (
        "skipped",
        "cancelled",
        3,
    )


@pytest.mark.parametrize("mode", MODES)
def test_a_group_that_times_out_fails_the_run(mode):
    run = simulate(f"""
        - id: g
          timeout: 5
          tolerate: all
          failure_mode: {mode}
          steps: [{{id: a, run: 60}}, {{id: b, run: 1}}, {{id: tidy, if: always(), run: 1}}]
    """)
    assert run.statuses == {
        "g": "failed",
        "g/a": "cancelled",
        "g/b": "cancelled",
        "g/tidy": "completed",
    }
    assert (run["g/a"].stop.reason, run.seconds) == ("timeout", 6)
    assert (run.status, run.outcome.error.code, run.failures) == (
        "failed",
        "TIMEOUT",
        [("g", "TIMEOUT", False)],
    )


@pytest.mark.parametrize(
    "plan",
    [
        "{timeout: 1m, steps: STEPS}",
        "[{timeout: 1m, steps: STEPS}]",
        "{timeout: 1m, steps: [{for_each: [1], rounds: 2, steps: STEPS}]}",
        "[{id: g, async: true, steps: STEPS}, {action: join, depends_on: [g], timeout: 1m}]",
    ],
)
@pytest.mark.parametrize("clean_up", ["run: 100", "steps: [{run: 60}, {run: 40}]"])
def test_a_timeout_around_a_running_clean_up_lets_it_finish(plan, clean_up):
    steps = f"[{{run: 50}}, {{if: always(), {clean_up}}}, {{run: 999}}]"
    run = simulate(plan.replace("STEPS", steps))
    assert (run.status, run.outcome.error.code, run.seconds) == ("failed", "TIMEOUT", 150)
    assert "cut off" not in run.outcome.error.message


def test_a_clean_up_that_hangs_is_ended_by_its_own_timeout():
    run = simulate("{timeout: 1m, steps: [{if: always(), run: 999, timeout: 2m}]}")
    assert (run.status, run.seconds) == ("failed", 120)


def test_a_signal_cancels_but_spares_clean_ups_until_it_is_forced():
    plan = "[{id: a, for_each: [1, 2, 3], max_parallel: 2, run: 60}, {id: b, if: always(), run: 4}, {id: c, if: always(), run: 4}, {id: d, if: always(), run: 1}]"
    run = simulate(plan, signals=[1, 7])
    assert [run[key].status for key in "abcd"] == [
        "cancelled",
        "completed",
        "cancelled",
        "cancelled",
    ]
    assert (run.status, run["a[2]"].launched_at, run["a[0]"].stop.reason, run.seconds) == (
        "cancelled",
        None,
        "signal",
        7,
    )


def test_a_signal_during_the_last_clean_up_still_cancels_the_run():
    assert simulate("[{if: always(), run: 2}]", signals=[1]).status == "cancelled"


@pytest.mark.parametrize(
    "step",
    [
        "{run: '1 {{ step.a.output.nope }}'}",
        "{if: step.a.output.nope, run: 1}",
        "{env: {X: '{{ env.NOPE }}'}, parallel: [{run: 1}]}",
        "{for_each: '{{ step.a.response }}', run: 1}",
        "{for_each: [1], if: item.nope, run: 1}",
    ],
)
def test_a_template_that_cannot_be_filled_fails_its_step(step):
    run = simulate(f"[{{id: a, run: '1 say [1]'}}, {step}]")
    assert (run.status, [code for _, code, _ in run.failures], list(run.starts)) == (
        "failed",
        ["TEMPLATE_ERROR"],
        ["a"],
    )


def test_a_bug_in_a_runner_fails_only_its_job():
    run = simulate("[{id: a, run: 1 crash}, {id: b, if: always(), run: 1}]")
    assert (run.failures, run["b"].status) == ([("a", "INTERNAL_ERROR", False)], "completed")


def test_a_timeout_that_comes_after_a_signal_spares_the_clean_up():
    run = simulate(
        "{timeout: 3, steps: [{run: 60}, {id: tidy, if: always(), run: 4}]}", signals=[1]
    )
    assert (run["tidy"].status, run.seconds) == ("completed", 5)
