"""Each scripted call uses 10 tokens and 0.25 USD."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.core.attempts import Usage
from ci_parallel.core.events import Notice
from ci_parallel.features.shards.division import Shard
from tests.support.virtual import simulate

AI = {"type": "openai", "url": "http://x", "model": "m", "price": {"input": 1, "output": 1}}


def run_with(budget, *steps, parallel=32, **options):
    plan = {"runners": {"ai": AI}, "defaults": {"max_parallel": parallel}, "budget": budget}
    return simulate(str(plan | {"steps": list(steps)}), **options)


def calls(scripts, **keys):
    return {"id": "a", "for_each": scripts, "prompt": "{{ item }}", **keys}


def warnings_of(run):
    return [event.message for event in run.events if isinstance(event, Notice) and event.is_warning]


@pytest.mark.parametrize("budget", [{"tokens": 25}, {"usd": 0.6}])
def test_a_spent_budget_starts_no_call_and_lists_the_rest(budget):
    tidy = {"id": "tidy", "if": "always()", "run": "1"}
    loop = calls([1, 9, 1, 1, 1], max_tokens=3, tolerate="all")
    run = run_with(budget, loop, {"id": "next", "run": "1"}, tidy)
    assert run.outcome.error.code == "BUDGET_EXCEEDED"
    assert run.outcome.error.message.endswith("2 prompts not done: a[3], a[4]")
    assert (run["next"].status, run["tidy"].status) == ("skipped", "completed")
    assert (run.outcome.usage, run.peak("a")) == (Usage(21, 9, 0.75), 3)


@pytest.mark.parametrize("keys", [{}, {"max_tokens": 3}])
def test_a_run_that_is_far_from_its_budget_is_fully_parallel(keys):
    run = run_with({"usd": 100}, calls([1] * 96, **keys))
    assert (run.status, run.seconds, warnings_of(run)) == ("completed", 3, [])


def test_calls_without_a_limit_start_slowly_and_widen_as_replies_come():
    run = run_with({"usd": 4}, calls([1] * 16))
    starts = [attempt.start for attempt in run.attempts]
    assert (run.status, starts.count(0), starts.count(1)) == ("completed", 4, 6)


def test_a_run_that_passes_its_budget_with_its_last_call_says_so():
    run = run_with({"usd": 0.6}, calls([1] * 3, max_tokens=3))
    assert run.status == "completed"
    assert warnings_of(run) == [
        "the prompts used 0.75 USD, which is more than the budget of 0.6 USD"
    ]


def test_a_call_that_waits_for_the_budget_holds_no_slot():
    commands = {"id": "b", "for_each": [1, 1, 1], "run": "{{ item }}"}
    both = {"id": "p", "parallel": [calls([9] * 4, max_tokens=3), commands]}
    run = run_with({"tokens": 10}, both, parallel=2)
    assert [run.starts[f"p/b[{index}]"] for index in range(3)] == [0, 1, 2]


def test_a_cancelled_call_without_a_cost_counts_as_what_was_reserved_for_it():
    run = run_with({"usd": 0.5}, calls([9] * 5, max_tokens=3, timeout=1, tolerate="all"))
    assert (len(run.attempts), run.outcome.error.code) == (2, "BUDGET_EXCEEDED")


def test_a_shard_has_its_share_of_the_budget():
    loop = calls([1] * 40, max_tokens=3, shard=True)
    run = run_with({"tokens": 80}, loop, given={"shard": Shard(2, 4)})
    assert run.outcome.usage.tokens == 20
    assert "this shard's 1/4 of the budget of 80 tokens is spent" in run.outcome.error.message


def test_a_sub_plan_within_an_item_has_its_whole_budget_in_a_shard():
    inner = {"budget": {"tokens": 40}, "steps": [calls([1] * 4, max_tokens=3)]}
    loop = {"for_each": [1, 2], "shard": True, "plan": inner}
    assert run_with({"tokens": 1000}, loop, given={"shard": Shard(1, 2)}).status == "completed"


@given(
    st.lists(
        st.sampled_from(["1", "2", "7", "1 fail / 3", "1 429 2 / 1"]), min_size=1, max_size=40
    ),
    st.integers(1, 300),
    st.integers(1, 32),
    st.sampled_from([{}, {"max_tokens": 3}]),
)
def test_a_budget_is_used_up_and_is_passed_by_one_call_at_most(scripts, tokens, parallel, keys):
    run = run_with({"tokens": tokens}, calls(scripts, retries=1, **keys), parallel=parallel)
    spent = run.outcome.spent.usage.tokens
    assert spent < tokens + 10
    assert run.status == "completed" or spent >= tokens
    assert bool(warnings_of(run)) == (spent > tokens)
