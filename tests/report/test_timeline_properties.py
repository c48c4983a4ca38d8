"""The timeline of any plan, from a turn log that is cut off after any line."""

import json
import tempfile
from pathlib import Path

import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from ci_parallel.core.events import RunFinished, RunStarted
from ci_parallel.report.figures import figures_of
from ci_parallel.report.timeline.model import rows_of, timeline_of
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.turn_log import TurnLog
from ci_parallel.system.logs import Logs
from ci_parallel.system.redaction import Secrets
from tests.support.random_plans import plans
from tests.support.virtual import NOWHERE, on_virtual_time, simulate

EPOCH = 1e9
JOBS = st.fixed_dictionaries(
    {"run": st.sampled_from(["1", "3", "2 fail", "1 fail / 2"]), "retries": st.integers(0, 1)}
)
PLANS = st.sampled_from([{}, {"timeout": 4}]).flatmap(lambda top: plans(JOBS, checks=True, **top))
# The failure seems tolerated when it happens, but the join that would tolerate it never runs.
SKIPPED_JOIN = {
    "defaults": {"max_parallel": 1},
    "steps": [
        {"id": "a", "run": "1 fail", "async": True},
        {"action": "join", "depends_on": ["a"], "if": "false", "tolerate": 1},
    ],
}


def stopped_between_rounds(body):
    members = [{**body, "rounds": {"max": 2, "until": "false"}}, {"run": "1 fail"}]
    return {"defaults": {"max_parallel": 2}, "steps": [{"parallel": members}]}


def records_of(plan):
    run, lines = simulate(json.dumps(plan), given={"epoch": EPOCH}), []

    async def write(directory):
        log = TurnLog(directory, RecordEncoder(Secrets(), Logs(NOWHERE, None)), [lines.append])
        end = RunFinished(EPOCH + run.seconds, run.outcome)
        for event in (RunStarted(EPOCH, "1", "plan", {}, {}), *run.events, end):
            log(event)
        log.close()

    with tempfile.TemporaryDirectory() as directory:
        on_virtual_time(write(Path(directory)))
    return run, list(map(json.loads, lines))


def timeline(records):
    return timeline_of(records, NOWHERE, Secrets().excerpt)


@pytest.mark.slow
@settings(max_examples=settings.default.max_examples * 3 // 5)
@given(PLANS)
def test_every_planned_key_is_there_once_after_any_line(plan):
    _, records = records_of(plan)
    planned = []
    # Every line of a short log, and evenly spread ones of a long one.
    stride = 1 + len(records) // 100
    for count, record in enumerate(records, 1):
        planned += record["keys"] if record["event"] == "steps_planned" else []
        if count % stride == 0 or count == len(records):
            found = timeline(records[:count])
            keys = [one["key"] for one in (*found["jobs"], *found["groups"]) if one["key"]]
            assert sorted(keys) == sorted(planned)


@given(PLANS)
@example(SKIPPED_JOIN)
@example(stopped_between_rounds({"run": "1"}))
@example(stopped_between_rounds({"run": "1 fail"}))
@example(stopped_between_rounds({"steps": [{"run": "1"}]}))
@example(stopped_between_rounds({"steps": [{"run": "1 fail"}]}))
def test_a_run_has_a_failed_row_if_it_failed_and_its_figures_are_the_engines(plan):
    run, records = records_of(plan)
    found = timeline(records)
    failed = [one for one in rows_of(found) if one["status"] == "failed"]
    has_fatal = any(not (one["tolerated"] or one["superseded"]) for one in failed)
    assert has_fatal == (run.status == "failed")
    assert found["lanes"] <= plan["defaults"]["max_parallel"]
    start, end = (
        RunStarted(EPOCH, "1", "plan", {}, {}),
        RunFinished(EPOCH + run.seconds, run.outcome),
    )
    assert found["figures"] == figures_of(start, end).phrases
