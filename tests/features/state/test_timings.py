"""The timings that the action keeps, and the pin that gives all shards the same ones."""

import asyncio
import json
import random
from contextlib import closing

import pytest

from ci_parallel.features.shards.division import Shard
from ci_parallel.features.state import pin
from ci_parallel.features.state.entries import Entries, Series
from ci_parallel.features.state.identity import WorkflowStep
from ci_parallel.github.artifacts import ArtifactService
from ci_parallel.github.cache import CacheService
from ci_parallel.github.commands import ACTION_INPUTS
from ci_parallel.system.http.client import HttpClient
from ci_parallel.system.scratch import Scratch
from tests.support.actions_services import zip_of

SCRIPT = 'echo {{ item }} >> "$NOTES/ran"; test {{ item }} != c || sleep 0.5'
PLAN = [
    {"id": "each", "for_each": ["a", "b", "c"], "shard": True, "max_parallel": 1, "run": SCRIPT}
]
IN_TURN, PACKED = ["a", "c"], ["c"]


def share_of_first(workflow, **options):
    workflow.ran()
    (step,) = workflow.shards(PLAN, numbers=[1], **options)
    assert step.code == 0, step.log
    return workflow.ran()


def measure(workflow, **options):
    """Runs the plan once, so that there are timings, and starts the next run."""
    workflow.job(PLAN, shard="1/1", **options)
    assert workflow.merge(PLAN, **options).said[-1] == "saved the timings"
    workflow.next_run()


def test_a_second_run_is_packed_by_the_firsts_times(workflow):
    measure(workflow)
    assert share_of_first(workflow) == PACKED
    (second,) = workflow.shards(PLAN, numbers=[2])
    assert (second.said, second.commands("notice")) == (["restored the timings"], [])
    assert workflow.merge(PLAN).code == 0
    assert len(workflow.saved("timings")[-1].content) < 500


def test_a_late_shard_keeps_its_runs_pin_after_newer_timings_are_saved(workflow):
    assert share_of_first(workflow) == IN_TURN
    workflow.run = 12
    measure(workflow)
    workflow.run = 1
    workflow.shards(PLAN, numbers=[2])
    assert workflow.merge(PLAN).code == 0


@pytest.mark.parametrize("fault", ["evicted", "throttled"])
def test_a_rerun_shard_that_finds_no_timings_divides_as_it_did_before(workflow, services, fault):
    measure(workflow)
    workflow.shards(PLAN)
    workflow.next_attempt()
    services.entries.clear()
    services.cache_outage = "throttled" if fault == "throttled" else None
    workflow.shards(PLAN, numbers=[1])
    assert workflow.merge(PLAN).code == 0


def test_a_rerun_shard_takes_no_timings_if_the_others_had_none(workflow, services):
    measure(workflow)
    services.cache_outage = "throttled"
    workflow.shards(PLAN)
    workflow.next_attempt()
    services.cache_outage = None
    workflow.shards(PLAN, numbers=[1])
    assert workflow.merge(PLAN).code == 0


@pytest.mark.parametrize(
    ("outages", "first"), [([None, "throttled"], PACKED), (["throttled", None], IN_TURN)]
)
def test_shards_agree_if_only_some_reach_the_cache(workflow, services, outages, first):
    measure(workflow)
    services.cache_outage = outages[0]
    assert share_of_first(workflow) == first
    services.cache_outage = outages[1]
    workflow.shards(PLAN, numbers=[2])
    assert (sorted(first + workflow.ran()), workflow.merge(PLAN).code) == (["a", "b", "c"], 0)


def test_a_shard_that_cannot_read_the_pin_takes_the_newest_timings(workflow, services):
    measure(workflow)
    assert share_of_first(workflow) == PACKED
    (pin,) = [each for each in services.artifacts[-2:] if each.name.startswith("timings-")]
    pin.is_final, pin.attempt = False, 0
    workflow.shards(PLAN, numbers=[2])
    assert (workflow.ran(), workflow.merge(PLAN).code) == (["a", "b"], 0)


def test_shards_that_may_only_read_the_cache_are_packed(workflow, services):
    measure(workflow)
    services.is_read_only = True
    assert share_of_first(workflow, env={"ACTIONS_CACHE_MODE": "read"}) == PACKED


def test_shards_that_upload_nothing_use_no_timings(workflow):
    measure(workflow)
    assert share_of_first(workflow, upload_artifact="false") == IN_TURN


def test_the_input_timings_and_keep_state_replace_the_kept_ones(workflow, services):
    measure(workflow)
    services.server.seen.clear()
    assert share_of_first(workflow, timings="absent.json") == IN_TURN
    assert share_of_first(workflow, keep_state="false") == IN_TURN
    assert not [call for call in services.calls if "Cache" in call]


def test_a_mock_runs_timings_are_not_a_real_runs(workflow):
    measure(workflow, mock="true")
    assert share_of_first(workflow) == IN_TURN


def test_damaged_timings_leave_all_shards_alike(workflow):
    measure(workflow)
    workflow.saved("timings")[-1].content = zip_of({"timings.json": b"{"})
    assert share_of_first(workflow) == IN_TURN


def test_one_step_keeps_timings_but_never_reorders_an_ordinary_loop(workflow):
    ordinary = {"id": "migrate", "for_each": ["b", "c"], "max_parallel": 1, "run": SCRIPT}
    for order in (["a", "b", "c", "b", "c"], ["c", "b", "c"]):
        workflow.ran()
        step = workflow.job([*PLAN, ordinary])
        words = (workflow.notes / "ran").read_text().split()
        assert (words[0], words[-2:]) == (order[0], order[-2:])
        assert step.said[-1] == "saved the timings"
        workflow.next_run()


def test_an_item_that_did_not_run_keeps_its_older_time(workflow):
    plan = [{**PLAN[0], "run": 'test ! -e "$NOTES/fail"'}]
    workflow.job(plan)
    (workflow.notes / "fail").touch()
    assert workflow.job(plan).code == 1
    timings = json.loads(workflow.saved("timings")[-1].files["timings.json"])
    assert len(timings["loops"]["each"]["by_value"]) == 3


@pytest.mark.slow
def test_eight_shards_that_start_at_once_always_get_the_same_timings(services, monkeypatch):
    monkeypatch.setattr(pin, "WAITS", [0.005] * 2000)
    series, chance = Series("timings", "plan", "inputs"), random.Random(1)

    async def race(cache, client, scratch, run):
        environ = {"GITHUB_RUN_ID": str(run)}
        step = WorkflowStep(
            environ,
            dict.fromkeys(ACTION_INPUTS, ""),
            directory=".",
            shard=Shard(1, 8),
            plan_digest="",
            is_mock=False,
            redact=str,
        )

        async def shard(number):
            await asyncio.sleep(chance.random() * 0.01)
            service = ArtifactService(services.environ(run=f"run-{run}", job=number), client)
            return await pin.Pin(service, scratch, step).agree(lambda: cache.newest_timings(series))

        # Another run's merge saves newer timings in the midst of them.
        merge = cache.save_timings(series, b"%d" % run)
        *pinned, _ = await asyncio.gather(*map(shard, range(8)), merge)
        return len(set(pinned))

    async def races():
        client = HttpClient({})
        with closing(Scratch()) as scratch:
            cache = Entries(CacheService.from_environ(services.environ(), client), scratch)
            try:
                return [await race(cache, client, scratch, run) for run in range(100)]
            finally:
                await client.close()

    assert asyncio.run(races()) == [1] * 100
    assert services.calls.count("CreateArtifact") > 300
