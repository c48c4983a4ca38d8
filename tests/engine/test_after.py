"""`key`, `after`, and the order that timings give."""

import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel import UsageError
from ci_parallel.core.results import Item
from ci_parallel.features.shards.division import Shard
from ci_parallel.features.shards.timings import Timings
from tests.support.virtual import simulate


def graph(items, *, context=None, signals=(), **keys):
    """Each item is a name, what it does, and the names that it is after."""
    listed = [{"name": name, "does": str(does), "deps": list(deps)} for name, does, deps in items]
    loop = {"id": "a", "for_each": listed, "key": "{{ item.name }}", "after": "{{ item.deps }}"}
    body = {} if "steps" in keys else {"run": "{{ item.does }}"}
    return simulate(json.dumps([loop | body | keys]), given=context, signals=signals)


def timed(**seconds):
    timings = Timings()
    for name, value in seconds.items():
        timings.add("a", Item(0, name, name), value * 1000)
    return {"timings": timings}


def statuses(run):
    return [str(one.status) for one in run["a"].members]


def test_an_item_waits_for_later_ones_and_results_stay_in_input_order():
    run = graph([("x", 1, "yz"), ("y", 2, "z"), ("z", 3, "")])
    assert run.starts == {"a[2]": 0, "a[1]": 3, "a[0]": 5}
    assert [one.item.key for one in run["a"].members] == list("xyz")


def test_its_time_in_the_queue_starts_when_it_is_ready():
    assert graph([("x", 1, "y"), ("y", 2, "")])["a[0]"].ready_at == 2


def test_without_key_an_item_is_known_by_its_value():
    run = simulate("[{id: a, for_each: [1, 2], after: '{{ [2] if item == 1 else none }}', run: 5}]")
    assert run.starts == {"a[1]": 0, "a[0]": 5}


@pytest.mark.parametrize(
    ("items", "said"),
    [
        ([("w", 1, ""), ("x", 1, "y"), ("y", 1, "z"), ("z", 1, "x")], "cycle: x → y → z → x"),
        ([("x", 1, "x")], "cycle: x → x"),
        ([("core", 1, ""), ("api", 1, ["cor"])], "'api' is after 'cor'.*did you mean 'core'"),
        ([("x", 1, ""), ("x", 1, "")], "items 0 and 1 are both 'x'"),
        ([("x", 1, ""), ("", 1, "")], "`key` of item 1: it is empty"),
        ([("x", 1, [{"name": "y"}])], "`after` of item 0: it must give keys"),
    ],
)
def test_a_wrong_graph_fails_the_loop_before_any_item_starts(items, said):
    run = graph(items)
    assert (run.status, run.attempts) == ("failed", [])
    assert re.search(said, run["a"].error.message)


def test_a_repeated_key_fails_a_loop_without_after_too():
    assert simulate("[{for_each: [1, 2], key: x, run: 1}]").failures[0][1] == "ITEMS_ERROR"


@pytest.mark.parametrize(
    ("keys", "other", "status"),
    [
        ({"tolerate": 1}, "completed", "completed"),
        ({"failure_mode": "continue_on_error"}, "completed", "failed"),
        ({"failure_mode": "drain"}, "completed", "failed"),
        ({}, "cancelled", "failed"),
        ({"steps": [{"run": "{{ item.does }}"}]}, "cancelled", "failed"),
    ],
)
def test_all_behind_a_failure_is_skipped(keys, other, status):
    run = graph([("w", "1 fail", ""), ("x", 1, "w"), ("y", 1, "xz"), ("z", 5, "")], **keys)
    assert (statuses(run), run.status) == (["failed", "skipped", "skipped", other], status)
    assert run["a[2]"].skip_reason == "a[0] (w) failed"


def test_an_item_whose_if_is_false_holds_up_nothing_but_keeps_the_order():
    run = graph([("x", 2, ""), ("y", 1, "x"), ("z", 1, "y")], **{"if": "item.name != 'y'"})
    assert run.starts == {"a[0]": 0, "a[2]": 2}


def test_a_signal_cancels_the_waiting_items():
    assert statuses(graph([("x", 9, ""), ("y", 1, "x")], signals=[1])) == ["cancelled"] * 2


def test_a_long_chain_behind_a_failure_needs_no_recursion():
    plan = """
        - id: a
          for_each: {range: 3000}
          after: "{{ item - 1 if item else none }}"
          run: 1 fail
    """
    assert simulate(plan).outcome.counts["skipped"] == 2999


def test_too_many_items_are_refused():
    run = simulate("[{for_each: {range: 20001}, after: a, run: 1}]")
    assert run.failures[0][1] == "TOO_LARGE"


@pytest.mark.parametrize("key", ["shard: true", "batch: 2", "first: 1"])
def test_what_after_cannot_work_with(key):
    with pytest.raises(UsageError, match="`after` cannot work with"):
        simulate(f"[{{for_each: [1], after: a, {key}, run: 1}}]")


@st.composite
def graphs(draw):
    names = draw(st.permutations("abcdefghij"))[: draw(st.integers(1, 10))]
    items = [
        (name, draw(st.integers(1, 5)), draw(st.sets(st.sampled_from(names[:at]))) if at else ())
        for at, name in enumerate(names)
    ]
    return sorted((name, seconds, sorted(deps)) for name, seconds, deps in items)


@given(
    graphs(), st.integers(1, 4), st.booleans(), st.sets(st.sampled_from("abcdefghij"), max_size=2)
)
def test_no_item_starts_early_and_no_slot_idles(items, limit, has_timings, failing):
    context = timed(**{name: seconds for name, seconds, _ in items}) if has_timings else None
    plan = [(name, f"{time}{' fail' * (name in failing)}", deps) for name, time, deps in items]
    run = graph(plan, context=context, max_parallel=limit, tolerate="all")
    spans = {run[one.key].item.key: one for one in run.attempts}
    assert (len(run.ends), run.peak() <= limit) == (len(items) + 1, True)
    for name, _, deps in items:
        may_run = all(dep in spans and dep not in failing for dep in deps)
        assert (name in spans) == may_run
        if may_run:
            ready = max((spans[dep].end for dep in deps), default=0)
            assert spans[name].start >= ready
            for moment in range(int(ready), int(spans[name].start)):
                assert sum(one.start <= moment < one.end for one in run.attempts) == limit


def test_the_longest_starts_first_and_an_unknown_item_gets_the_median():
    items = [(name, 1, "") for name in "wxyz"]
    run = graph(items, context=timed(w=1, y=5, z=9), max_parallel=1)
    assert [one.key for one in run.attempts] == ["a[3]", "a[1]", "a[2]", "a[0]"]


def test_with_after_the_longest_path_starts_first():
    items = [("x", 1, ""), ("y", 1, ""), ("z", 1, "y")]
    run = graph(items, context=timed(x=5, y=1, z=9), max_parallel=1)
    assert [one.key for one in run.attempts] == ["a[1]", "a[2]", "a[0]"]


def test_a_race_keeps_its_order():
    run = simulate(
        "[{id: a, for_each: [x, y], first: 1, max_parallel: 1, run: 1}]", given=timed(x=1, y=9)
    )
    assert run["a"].group.winners == ("a[0]",)


def test_too_many_items_use_no_timings_and_a_notice_says_so():
    run = simulate("[{id: a, for_each: {range: 20001}, run: 1 fail}]", given=timed(**{"9": 5}))
    assert (run.attempts[0].key, "uses no timings" in str(run.events[2:4])) == ("a[0]", True)


@given(st.dictionaries(st.sampled_from("abcdefghxyz"), st.integers(0, 99)), st.integers(1, 10))
def test_with_the_same_timings_each_item_is_in_one_shard(seconds, total):
    plan = "[{id: a, for_each: [a, b, c, d, e, f, g, h], shard: true, run: 1}]"
    shards = [Shard(number + 1, total) for number in range(total)]
    runs = [simulate(plan, given={"shard": shard, **timed(**seconds)}) for shard in shards]
    assert sorted(one.key for run in runs for one in run.attempts) == [
        f"a[{at}]" for at in range(8)
    ]


def test_items_that_are_cancelled_in_bulk_keep_their_keys():
    plan = "[{id: a, for_each: {range: 150}, key: 'k{{ item }}', max_parallel: 1, run: 0 fail}]"
    keys = [one.item.key for one in simulate(plan)["a"].all_members()]
    assert keys == [f"k{number}" for number in range(150)]
