"""What must hold for any plan."""

import json
from collections import Counter

import pytest
from hypothesis import given
from hypothesis import strategies as st

from ci_parallel.core.events import StepEnded, StepsPlanned, StepStarted
from ci_parallel.loader.writing import as_yaml
from ci_parallel.plan.steps import Loop, Tolerance
from tests.support.random_plans import plans
from tests.support.virtual import load, simulate

RUNNER_LIMIT = 2
RUNNERS = {"ai": {"type": "openai", "url": "http://x", "model": "m", "max_parallel": RUNNER_LIMIT}}


@st.composite
def jobs(draw, troubles):
    text = f"{draw(st.integers(1, 5))} {draw(st.sampled_from(['ok'] * 4 + troubles))}"
    lock = draw(st.sampled_from([{}, {}, {"lock": "x"}, {"lock": "y"}]))
    return {draw(st.sampled_from(["run", "prompt"])): text, **lock}


@st.composite
def rough_jobs(draw):
    job = draw(jobs(["fail", "fail / 1", "linger", "429 2 / 1", "fail REFUSED"]))
    return {**job, **draw(st.sampled_from([{}, {}, {"retries": 1}, {"timeout": 2.5}]))}


def pairs(steps, results):
    """Each step with its result, and its list."""
    for step, result in zip(steps, results, strict=False):
        yield step, result
        if isinstance(step.body, Loop):
            yield from pairs([step.body.each] * len(result.members), result.members)
        elif step.members:
            yield from pairs(step.members.steps, result.members)


def lists_of(run):
    members = run.loaded.plan.members
    yield members, run.outcome.steps
    for step, result in pairs(members.steps, run.outcome.steps):
        if step.members:
            yield step.members, result.members


def check_one_result_each(run):
    planned = [key for event in run.events if isinstance(event, StepsPlanned) for key in event.keys]
    assert (
        Counter(planned)
        == Counter(event.result.key for event in run.ends)
        == Counter(list(run.results))
    )
    assert sum(run.outcome.counts.values()) == sum(result.is_job for result in run.results.values())
    for result in run.results.values():
        positions = [member.item.position for member in result.members if result.kind == "for_each"]
        assert positions == list(range(len(positions)))
        assert all(member.completed_at <= result.completed_at for member in result.members)
        assert result.launched_at is not None or result.status in ("skipped", "cancelled")
    assert all(attempt.end is not None for attempt in run.attempts)


def check_limits(run):
    for at in {attempt.start for attempt in run.attempts}:
        running = [one for one in run.attempts if one.start <= at < one.end]
        assert len(running) <= run.loaded.plan.max_jobs
        assert sum(bool(one.runner) for one in running) <= RUNNER_LIMIT
        locks = [one.lock for one in running if one.lock]
        assert len(locks) == len(set(locks))
    for step, result in pairs(run.loaded.plan.members.steps, run.outcome.steps):
        launched = [one for one in result.own_members if one.launched_at is not None]
        for at in {one.launched_at for one in launched}:
            assert (
                sum(one.launched_at <= at < one.completed_at for one in launched)
                <= step.max_parallel
            )


def check_order(run):
    started = {
        event.key: at for at, event in enumerate(run.events) if isinstance(event, StepStarted)
    }
    ended = {
        event.result.key: at for at, event in enumerate(run.events) if isinstance(event, StepEnded)
    }
    for members, results in lists_of(run):
        for waits, result in zip(members.order.waits, results, strict=True):
            if result.key in started:
                assert all(ended[results[position].key] < started[result.key] for position in waits)


def check_drains(run):
    """No failure cancels a job that a draining group has started."""
    for step, result in pairs(run.loaded.plan.members.steps, run.outcome.steps):
        if step.failure_mode == "drain" and result.kind in ("for_each", "parallel"):
            has_join = any(one.kind == "join" for one in result.members)
            for one in () if has_join else result.members:
                assert not (
                    one.attempts and one.is_job and one.stop and one.stop.reason == "fail_fast"
                )


def check_never_green_by_accident(run):
    if any(not error.tolerated for error in run.outcome.failures):
        assert run.status != "completed"
    if run.status == "failed":
        assert (
            any(not error.tolerated for error in run.outcome.failures)
            or run.outcome.error.code == "TIMEOUT"
        )
    tolerant = [
        result.key.rpartition("/")[0] if result.kind == "join" else result.key
        for step, result in pairs(run.loaded.plan.members.steps, run.outcome.steps)
        if step.tolerance != Tolerance()
    ]
    for error in run.outcome.failures:
        assert not error.tolerated or error.result.key.startswith(tuple(tolerant))
    if run.status == "completed" and not tolerant:
        assert run.outcome.counts["failed"] == run.outcome.counts["cancelled"] == 0


@given(
    plans(rough_jobs(), runners=RUNNERS),
    st.sampled_from([(), (), (2.5,), (3.5, 4.5)]),
    st.sampled_from([99999, 7.5]),
)
def test_any_plan_keeps_the_promises(plan, signals, timeout):
    run = simulate(json.dumps({**plan, "timeout": timeout}), signals=signals)
    check_one_result_each(run)
    check_limits(run)
    check_order(run)
    check_drains(run)
    check_never_green_by_accident(run)
    assert (run.status == "cancelled") == bool(signals and run.seconds >= signals[0])


@given(plans(jobs(["fail"]), runners=RUNNERS))
def test_no_slot_idles_while_a_job_could_use_it(plan):
    run = simulate(json.dumps(plan))
    top = run.loaded.plan
    groups = [(None, run.outcome.steps)]
    groups += [
        (step.max_parallel, result.own_members)
        for step, result in pairs(top.members.steps, run.outcome.steps)
    ]
    steps = pairs(top.members.steps, run.outcome.steps)
    locks = {one.key: step.body.lock.source for step, one in steps if one.is_job and step.body.lock}
    for at in [second + 0.5 for second in range(int(run.seconds))]:
        running = [one for one in run.attempts if one.start < at < one.end]
        for limit, members in groups:
            active = [
                one
                for one in members
                if one.launched_at is not None and one.launched_at < at < one.completed_at
            ]
            waiting = [
                one
                for one in members
                if one.launched_at is not None
                and one.ready_at < at < one.launched_at
                and locks.get(one.key, "") not in [job.lock for job in running]
            ]
            if len(running) < top.max_jobs and len(active) != limit:
                assert all(one.kind == "prompt" for one in waiting)
                assert not waiting or sum(bool(one.runner) for one in running) == RUNNER_LIMIT


@pytest.mark.slow
@given(plans(rough_jobs(), checks=True, runners=RUNNERS), st.booleans())
def test_a_materialized_plan_is_a_fixed_point_and_runs_the_same(plan, has_soft_limit):
    options = {}
    if has_soft_limit:
        options["action_inputs"] = {"max-parallel": str(plan["defaults"].pop("max_parallel"))}
    text = as_yaml(load(json.dumps(plan), **options).document)
    assert as_yaml(load(text).document) == text
    assert simulate(text).outcome == simulate(json.dumps(plan), **options).outcome


def every_result(results):
    """Those of earlier rounds too. A step with rounds shares its members with the last one."""
    for result in results:
        yield result
        inner = result.rounds.results or result.own_members
        yield from every_result(inner)


@given(
    plans(rough_jobs(), checks=True, runners=RUNNERS),
    st.sampled_from([(), (), (), (2.5,), (3.5, 4.5)]),
    st.sampled_from([99999, 99999, 7.5]),
)
def test_rounds_races_and_assertions_keep_the_promises(plan, signals, timeout):
    run = simulate(json.dumps({**plan, "timeout": timeout}), signals=signals)
    planned = [key for event in run.events if isinstance(event, StepsPlanned) for key in event.keys]
    assert Counter(planned) == Counter(event.result.key for event in run.ends)
    assert max(Counter(planned).values()) == 1
    assert all(attempt.end is not None for attempt in run.attempts)
    check_limits(run)
    is_untolerated = any(not error.tolerated for error in run.outcome.failures)
    assert not (is_untolerated and run.status == "completed")
    assert is_untolerated or run.status != "failed" or run.outcome.error.code == "TIMEOUT"

    for step, result in pairs(run.loaded.plan.members.steps, run.outcome.steps):
        if result.status != "completed":
            continue
        assert all(one.expression.source != "false" for one in step.assertions)
        if step.first:
            assert [run[key].status for key in result.group.winners] == ["completed"] * step.first
        elif step.tolerance == Tolerance() and result.kind in ("for_each", "parallel"):
            assert all(one.status != "cancelled" for one in result.members)
        if step.rounds:
            assert result.rounds.count == len(result.rounds.results) <= step.rounds.most
            assert not step.rounds.until or result.rounds.count == 2
    paid = sum(
        one.usage.tokens
        for one in every_result(run.outcome.steps)
        if one.is_job and one.usage and not one.rounds.results
    )
    assert run.outcome.usage.tokens == paid
