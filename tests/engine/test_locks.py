import pytest

from ci_parallel import UsageError
from tests.support.virtual import simulate


def test_holders_of_one_lock_never_overlap_whatever_their_group():
    run = simulate("""
        - parallel:
            - {for_each: [db, db], lock: "{{ item }}", run: 2}
            - {steps: [{lock: db, run: 2}]}
    """)
    assert (run.peak(), run.seconds) == (1, 6)


def test_a_waiter_takes_no_slot_so_later_items_pass_it():
    run = simulate("""
        defaults: {max_parallel: 2}
        steps: [{id: a, for_each: [x, x, x, y], lock: "{{ item }}", run: 2}]
    """)
    assert [run.starts[f"a[{at}]"] for at in range(4)] == [0, 2, 4, 0]


def test_waiting_takes_none_of_the_timeout():
    assert simulate("[{for_each: [1, 2, 3], lock: x, timeout: 3, run: 2}]").status == "completed"


def test_an_empty_or_null_name_is_no_lock():
    assert simulate("[{for_each: ['', '', null, null], lock: '{{ item }}', run: 2}]").peak() == 4


def test_it_is_held_until_a_stopped_job_has_ended():
    run = simulate(
        "[{id: a, for_each: [9 linger, 1], lock: x, timeout: 2, tolerate: 1, run: '{{ item }}'}]"
    )
    assert run.starts["a[1]"] == 5


def test_a_retry_waits_for_it_again():
    run = simulate("[{id: a, for_each: [1 fail / 1, 5], lock: x, retries: 1, run: '{{ item }}'}]")
    assert run.times_of("a[0]") == [0, 6]


def test_a_group_takes_none():
    with pytest.raises(UsageError, match="it belongs on a job"):
        simulate("[{lock: x, steps: [{run: 1}]}]")
