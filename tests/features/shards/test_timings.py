"""`--timings`: where they come from, and the merge's proof that each item ran once."""

import json
import re
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from ci_parallel.core.results import Item
from ci_parallel.features.shards.timings import read_timings
from tests.support.github import Step
from tests.support.project import ROOT, Project

SLEEPS = [{"id": "a", "for_each": [0, 0.3, 0.15], "max_parallel": 1, "run": "sleep {{ item }}"}]
SHARDED = [{"id": "a", "for_each": list("uvwxyz"), "shard": True, "run": "echo {{ item }}"}]


def started(ran):
    return [one["key"] for one in ran.events if one["event"] == "step_started"][1:]


def results_with(milliseconds):
    common = {"kind": "run", "status": "completed", "attempts": 1}
    items = [
        {**common, "key": f"a[{at}]", "index": at, "item": name, "duration_ms": time}
        for at, (name, time) in enumerate(milliseconds.items())
    ]
    loop = {**common, "key": "a", "kind": "for_each", "duration_ms": 1, "results": items}
    return {"steps": {"a": loop}}


@pytest.mark.parametrize("path", ["ci-parallel-results", "ci-parallel-results/results.json", "."])
def test_the_longest_start_first_by_the_run_that_this_one_replaces(project, path):
    project.run(SLEEPS)
    assert started(project.run(SLEEPS, "--timings", path)) == ["a[1]", "a[2]", "a[0]"]


def test_items_are_matched_by_key_and_a_group_takes_the_time_of_its_jobs(project):
    def plan(items):
        loop = {"id": "a", "for_each": items, "key": "{{ item[0] }}", "max_parallel": 1}
        return [loop | {"steps": [{"id": "b", "run": "sleep {{ item[1] }}"}]}]

    project.run(plan([["slow", 0.2], ["quick", 0]]), "--output-dir", "old")
    ran = project.run(plan([["quick", "0"], ["slow", "0"]]), "--timings", "old")
    assert (started(ran)[0], "a[1] (slow)" in ran.stderr) == ("a[1]", True)


def test_the_first_releases_runs_give_timings():
    stored = sorted((ROOT / "tests/store/stored").rglob("turn-log.jsonl"))
    assert any(read_timings(path.parent, "")[0] for path in stored)


def test_a_cancelled_item_has_no_timing(project):
    project.run([{"id": "a", "for_each": ["false", "sleep 9"], "run": "eval {{ item }}"}])
    timings, _ = read_timings(project / "ci-parallel-results", "")
    assert timings.of("a", [Item(0, "sleep 9")]) is None


@pytest.mark.parametrize(
    ("content", "said"),
    [
        (None, "note      there are no timings in t.json"),
        ("", "warning   t.json is not a run's"),
        ('{"tests/a.py": 1.5}', "warning   t.json is not a run's"),
        ('{"steps": {"a": 1}}', "warning   t.json is not a run's"),
    ],
)
def test_missing_or_wrong_timings_stop_nothing(project, content, said):
    if content is not None:
        project.write("t.json", content)
    ran = project.run(SHARDED, "--timings", "t.json")
    assert (ran.code, said in ran.stderr) == (0, True)


def test_shards_are_packed_by_time(project):
    project.write("t.json", results_with({"u": 1, "v": 1, "w": 9, "x": 2, "y": 2, "z": 2}))
    step = Step(
        project, {"plan": SHARDED, "shard": "1/2", "timings": "t.json", "upload-artifact": "false"}
    )
    assert step.ran["a"]["output"] == ["w"]


def test_a_template_knows_its_shard(project):
    plan = [
        {**SHARDED[0], "run": "echo {{ run.shard }}"},
        {"id": "b", "run": "echo {{ run.shard is none }}"},
    ]
    project.run(plan, "--shard", "1/1", "--output-dir", "one")
    ran = project.cli("merge", "plan.yml", "one")
    assert (json.loads(ran["a"]["results"][0]["response"]), ran["b"]["response"]) == (
        {"number": 1, "total": 1},
        "true",
    )


TIMES = st.dictionaries(st.sampled_from("stuvwxyz"), st.integers(1, 50))


@settings(max_examples=settings.default.max_examples // 8)
@given(st.lists(TIMES, min_size=2, max_size=3), st.booleans())
def test_merge_has_each_item_once_or_names_those_that_it_has_not(timings, is_same):
    with tempfile.TemporaryDirectory() as directory:
        project, had = Project(Path(directory, "work")), []
        for number, own in enumerate(timings, 1):
            project.write("t.json", results_with(timings[0] if is_same else own))
            options = ["--shard", f"{number}/{len(timings)}", "--output-dir", f"shards/{number}"]
            had += project.run(SHARDED, *options, "--timings", "t.json")["a"]["output"]
        ran = project.cli("merge", "plan.yml", "shards")
        wrong = [f"a[{at}]" for at, name in enumerate("uvwxyz") if had.count(name) != 1]
        if wrong:
            assert (is_same, ran.code, sorted(re.findall(r"a\[\d\]", ran.stderr))) == (
                False,
                2,
                wrong,
            )
            assert "Re-run all the shards" in ran.stderr
        else:
            assert (ran.code, ran["a"]["output"]) == (0, list("uvwxyz"))


def test_a_joined_job_counts_once(project):
    steps = [{"id": "b", "async": True, "run": "sleep 0.1"}, {"action": "join", "depends_on": "b"}]
    ran = project.run([{"id": "a", "for_each": ["x"], "steps": steps}])
    of_log, of_results = (
        read_timings(ran.directory / name, "")[0].of("a", [Item(0, "x")])
        for name in ("turn-log.jsonl", "results.json")
    )
    assert of_log == of_results
