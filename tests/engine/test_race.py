import pytest

from tests.support.virtual import simulate


def race(first, *jobs, keys=""):
    return simulate(
        f"[{{id: a, for_each: {list(jobs)}, first: {first}, run: '{{{{ item.split() }}}}', {keys}}}]"
    )


def statuses(run):
    return [str(member.status) for member in run["a"].members]


def test_the_rest_are_cancelled_once_enough_have_completed():
    run = race(2, "9", "3", "1", "8", "7", keys="max_parallel: 4")
    assert statuses(run) == ["cancelled", "completed", "completed", "cancelled", "cancelled"]
    assert (run.status, run.seconds, run["a[0]"].stop.reason) == ("completed", 3, "enough")


def test_completed_has_the_winners_in_the_order_in_which_they_finished():
    run = simulate(
        """
        - {id: a, for_each: [3, 9, 1], first: 2, run: '{{ item }}'}
        - {id: b, run: "1 say {{ step.a.completed | map(attribute='item') | join }}"}
        """
    )
    assert run.response("b") == "13"


def test_of_two_that_finish_together_only_one_wins():
    run = simulate(
        """
        - {id: a, first: 1, parallel: [{run: '2'}, {run: '2'}]}
        - assert: step.a.completed | length == 1
        """
    )
    assert run.status == "completed"


def test_failures_are_tolerated_while_enough_can_still_complete():
    run = race(1, "1 fail", "2 fail", "3")
    assert (run.status, [tolerated for *_, tolerated in run.failures]) == ("completed", [True] * 2)


def test_it_fails_as_soon_as_too_few_are_left():
    run = race(2, "1 fail", "2 fail", "9")
    assert (run.status, run.seconds) == ("failed", 2)
    assert run["a"].error.message.startswith(
        "`first` needs 2 to complete, and 0 did:\n- a[0] (1 fail) failed"
    )


def test_one_members_quota_is_tolerated():
    assert race(1, "1 fail QUOTA", "3").status == "completed"


def test_a_race_that_is_lost_to_a_quota_is_never_tolerated():
    run = simulate("[{tolerate: all, steps: [{for_each: [1], first: 1, run: 1 fail QUOTA}]}]")
    assert run.outcome.error.code == "QUOTA"


def test_a_rejected_key_is_not_tolerated():
    assert race(1, "1 fail AUTH", "3").outcome.error.code == "AUTH"


@pytest.mark.parametrize(
    "keys", ["for_each: []", "for_each: [1]", "for_each: [1, 2], if: item == 1"]
)
def test_too_few_members_is_a_failure(keys):
    assert simulate(f"[{{{keys}, first: 2, run: '1'}}]").status == "failed"


def test_a_loser_that_fails_while_it_is_stopped_does_not_fail_the_race():
    run = simulate(
        """
        - id: a
          first: 1
          parallel:
            - run: '2'
            - steps: [{run: '9'}, {if: always(), run: 1 fail}]
        """
    )
    assert (run.status, run.seconds) == ("completed", 3)


def test_it_ends_only_when_the_losers_have():
    run = simulate("[{first: 1, parallel: [{run: '1'}, {run: 9 linger}]}, {id: next, run: '1'}]")
    assert run.starts["next"] == 4


def test_a_large_loop_stops_at_its_first_winner():
    run = simulate("[{id: a, for_each: {range: 50000}, first: 1, run: '{{ item + 1 }}'}]")
    assert (run.status, len(run.attempts), run.outcome.counts["cancelled"]) == (
        "completed",
        4,
        49999,
    )


def test_a_signal_cancels_a_race():
    run = simulate("[{id: a, first: 1, parallel: [{run: '5'}, {run: '6'}]}]", signals=[1])
    assert (run.status, run["a"].status) == ("cancelled", "cancelled")


def test_a_lost_race_counts_the_causes_that_it_does_not_list():
    assert "and 20 more" in race(1, *["0 fail"] * 120)["a"].error.message
