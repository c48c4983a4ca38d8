import pytest

from ci_parallel.core.events import Notice
from tests.support.virtual import simulate

BRANCHES = """
    - {id: good, async: true, run: '%s say {"n": 1}'}
    - {id: bad, async: true, run: 2 fail}
    - {id: middle, run: %s}
    - {id: done, action: join, depends_on: [good, bad], %s}
    - {id: after, run: '1 say {{ step.done.good.n }}'}
"""


def test_a_branchs_failure_stops_the_others_before_the_join_is_reached():
    run = simulate(BRANCHES % (60, 30, ""))
    assert run.statuses == {
        "good": "cancelled",
        "bad": "failed",
        "middle": "cancelled",
        "done": "failed",
        "after": "skipped",
    }
    assert run.seconds == 2


def test_a_join_that_waits_for_all_has_the_error_under_the_failed_id():
    run = simulate(BRANCHES % (5, 1, "on_error: wait_for_all"))
    assert run.output("done") == {
        "good": {"n": 1},
        "bad": {"error": "it broke", "error_type": "EXIT_CODE"},
    }
    assert (run.status, run["done"].status, run["after"].status, run.seconds) == (
        "failed",
        "failed",
        "skipped",
        5,
    )


@pytest.mark.parametrize(
    "policy",
    [
        "on_error: wait_for_all, on_result: [{field: good.n, equals: 1, action: continue}]",
        "tolerate: 1",
    ],
)
def test_a_join_can_accept_a_failure(policy):
    run = simulate(BRANCHES % (5, 3, policy))
    assert (run.status, run["middle"].status, run.response("after")) == (
        "completed",
        "completed",
        "1",
    )
    assert run.failures == [("bad", "EXIT_CODE", True)]


def test_a_rule_that_does_not_match_accepts_nothing():
    run = simulate(
        BRANCHES
        % (5, 1, "on_error: wait_for_all, on_result: [{contains: absent, action: continue}]")
    )
    assert run.status == "failed"


def test_a_skipped_join_leaves_the_failure_to_the_list():
    run = simulate(BRANCHES % (5, 1, "tolerate: all, if: 'false'"))
    assert (run.status, run["done"].status, run.failures) == (
        "failed",
        "skipped",
        [("bad", "EXIT_CODE", False)],
    )


def test_without_a_join_the_list_answers():
    run = simulate(
        "[{id: a, async: true, run: 1 fail}, {id: b, run: 9}, {id: c, depends_on: a, run: 1}]"
    )
    assert run.statuses == {"a": "failed", "b": "cancelled", "c": "skipped"}


def test_a_join_forgives_no_step_that_is_not_async():
    run = simulate("""
        - {id: a, run: 1 fail}
        - {id: j, if: always(), action: join, depends_on: a, tolerate: all, on_error: wait_for_all, on_result: [{always: true, action: continue}]}
    """)
    assert (run.status, run["j"].status, run.failures) == (
        "failed",
        "failed",
        [("a", "EXIT_CODE", False)],
    )


def test_only_the_first_join_answers_but_both_see_the_result():
    run = simulate("""
        - {id: a, async: true, run: 1 fail}
        - {id: first, action: join, depends_on: a, tolerate: 1}
        - {id: second, action: join, depends_on: a}
    """)
    assert (run.status, run.output("first"), run.outcome.counts["failed"]) == (
        "completed",
        run.output("second"),
        1,
    )


def test_a_list_may_tolerate_a_join_that_failed_fast():
    run = simulate("""
        - id: g
          tolerate: 1
          steps:
            - {id: a, async: true, run: 1 fail}
            - {id: b, async: true, run: 9}
            - {id: wait, run: 2}
            - {id: c, async: true, run: 9}
            - {id: j, action: join, depends_on: [a, b, c]}
            - {id: after, run: 1}
    """)
    assert (run.status, run["g/b"].status, run["g/after"].status, "g/c" in run.starts) == (
        "completed",
        "cancelled",
        "completed",
        False,
    )


def test_a_branch_that_never_runs_unblocks_its_join():
    run = simulate("""
        - {id: a, async: true, condition: never, run: 1}
        - {id: b, async: true, run: 1 say hi}
        - {id: done, action: join, depends_on: [a, b]}
    """)
    assert (run.output("done"), run.response("done")) == ({"a": None, "b": "hi"}, "[b]:\nhi")


def test_a_joins_timeout_covers_its_branches():
    plan = "[{id: a, async: true, run: %d}, {id: m, run: 3}, {id: j, action: join, depends_on: a, timeout: 2}]"
    run = simulate(plan % 60)
    assert (run.failures, run["a"].stop.reason, run.seconds) == (
        [("j", "TIMEOUT", False)],
        "timeout",
        2,
    )
    assert simulate(plan % 1).status == "completed"


def test_a_join_whose_settings_cannot_be_filled_fails():
    run = simulate(
        "[{id: a, async: true, run: 1}, {id: j, action: join, depends_on: a, name: '{{ env.NOPE }}'}]"
    )
    assert run.failures == [("j", "TEMPLATE_ERROR", False)]


@pytest.mark.parametrize(
    ("test", "matches"),
    [
        ("contains: 'gh\", '", True),
        ("contains: h.gh", False),
        ("matches: h.gh", True),
        ("field: status, equals: high", True),
        ("field: attempts, equals: 1", True),
        ("field: list.0, equals: true", False),
        ("field: absent, equals: null", False),
        ("if: result.output.list | length == 1", True),
        ("if: step.a.output.status == 'low'", False),
        ("always: true", True),
    ],
)
def test_what_a_rule_matches(test, matches):
    run = simulate(f"""
        - id: a
          run: '1 say {{"status": "high", "list": [1]}}'
          on_result: [{{{test}, action: abort_pipeline}}]
    """)
    assert run.status == ("failed" if matches else "completed")


def test_the_first_matching_rule_wins():
    rules = (
        "[{contains: ok, action: continue, message: fine}, {always: true, action: abort_pipeline}]"
    )
    run = simulate(f"[{{id: a, run: 1 say ok, on_result: {rules}}}]")
    assert (run.status, Notice("a: fine") in run.events) == ("completed", True)


def test_an_abort_cancels_everything_and_cannot_be_tolerated():
    run = simulate("""
        - id: a
          for_each: [1, 9]
          tolerate: all
          failure_mode: continue_on_error
          run: "{{ item }} say stop"
          on_result: [{contains: stop, action: abort_pipeline, message: "item {{ item }} says stop"}]
        - {id: b, run: 1}
        - {id: tidy, if: always(), run: 1}
    """)
    assert run.outcome.error == ("ABORTED", "a[0] (1): item 1 says stop")
    assert [run[key].stop.reason for key in ("a[1]", "b")] == ["abort", "abort"]
    assert (run.response("a[0]"), run["tidy"].status, run.seconds) == ("stop", "completed", 2)


def test_a_skipped_join_is_not_counted_as_a_second_failure():
    run = simulate("""
        - id: list
          tolerate: 1
          steps:
            - {id: bad, async: true, run: 1 fail}
            - {id: j, action: join, depends_on: bad, if: never}
            - {id: after, run: 1}
    """)
    assert (run.status, run["list/after"].status) == ("completed", "completed")
