"""Every report of a run gives the same counts, time and cost."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.github import Step
from tests.support.project import Project
from tests.support.random_plans import plans
from tests.support.server import Server, completion, status

JOBS = st.sampled_from(
    [
        {"run": "true"},
        {"run": "exit 1"},
        {"run": "true", "reuse": True},
        {"run": "true", "worktree": True},
        {"run": "true", "worktree": {"require_changes": True}},
        *(
            {"prompt": text, "runner": name}
            for text in ("hi", "fail")
            for name in ("priced", "free")
        ),
    ]
)


@pytest.fixture(scope="module")
def runners():
    server = Server(lambda seen: status(400) if seen.prompt == "fail" else completion("ok"))
    free = {"type": "openai", "url": server.url, "model": "m"}
    yield {"free": free, "priced": {**free, "price": {"input": 1000, "output": 1000}}}
    server.close()


def from_timelines(project, directory):
    text, data, page = (
        project.cli("log", directory, "--format", form).stdout for form in ("text", "json", "html")
    )
    in_page = json.loads(re.search(r'<script id="data"[^>]*>(.*?)</script>', page, re.DOTALL)[1])
    in_text = re.match(r".*?: \w+ (.*); \d+ lanes?\n", text)[1]
    assert "; ".join(json.loads(data)["figures"]) == "; ".join(in_page["figures"]) == in_text
    return in_text, json.loads(data)


def agreed_figures(project, directory, **inputs):
    step = Step(
        project, {"plan": "plan.yml", "output-dir": directory, "upload-artifact": "false", **inputs}
    )
    in_log = re.search(r"(?m)^\w+ +((?:merged )?in \d.*)\nresults", step.log)[1]
    in_summary = re.search(r"(?m)^- (?:merged )?in \d.*(\n- .*)*", step.summary)[0]
    in_timelines, timeline = from_timelines(project, directory)
    assert in_log == in_summary.removeprefix("- ").replace("\n- ", "; ") == in_timelines
    counts = {name: count for name, count in step.ran.results["counts"].items() if count}
    assert (timeline["counts"], timeline["usage"]) == (counts, step.ran.results["usage"])
    return in_log, timeline


@pytest.mark.slow
@settings(max_examples=settings.default.max_examples // 5)
@given(plan=plans(JOBS, checks=True), cut=st.floats(0, 1))
def test_for_any_plan_whether_resumed_merged_or_killed(tmp_path_factory, runners, plan, cut):
    (path := tmp_path_factory.mktemp("figures").resolve() / "work").mkdir()
    project = Project(path)
    sharded = {
        "id": "z",
        "for_each": [1, 2, 3],
        "shard": True,
        "prompt": "{{ item }}",
        "runner": "priced",
    }
    project.write(
        "plan.yml",
        {**plan, "runners": runners, "steps": [{"parallel": [{"steps": plan["steps"]}, sharded]}]},
    )
    project.commit()
    agreed_figures(project, "../first")
    figures, timeline = agreed_figures(project, "../second", resume="../first")
    assert max(job["end"] for job in timeline["jobs"]) <= timeline["seconds"] < 60, figures
    for number in (1, 2):
        agreed_figures(project, f"../shards/{number}", shard=f"{number}/2")
    assert agreed_figures(project, "../merged", merge="../shards")[0].startswith("merged in")

    # A run that is killed leaves the start of its turn log.
    log = path.parent / "first/turn-log.jsonl"
    lines = log.read_text().splitlines(keepends=True)
    whole = from_timelines(project, "../first")[1]
    log.write_text("".join(lines[:-1]))
    assert from_timelines(project, "../first")[1]["counts"] == whole["counts"]
    log.write_text("".join(lines[: 1 + int(cut * (len(lines) - 2))]))
    assert from_timelines(project, "../first")[1]["status"] == "unfinished"


def test_a_merge_claims_no_time_that_it_did_not_measure(project):
    project.write("plan.yml", [{"id": "a", "for_each": [1, 2], "shard": True, "run": "sleep 0.5"}])
    for number in (1, 2):
        project.cli("run", "plan.yml", f"--shard={number}/2", "--output-dir", f"s/{number}")
    summary = Step(project, {"plan": "plan.yml", "merge": "s"}).summary
    assert ("saved" in summary, "- merged in " in summary) == (False, True)
    assert re.search(r"Its jobs' time.*\n.*\n\| `a` \| ✅ completed \| 2 \| [1-9][\d.]*s ", summary)


def test_tolerated_jobs_are_counted_beside_the_failed_ones(project):
    ran = project.run([{"run": "exit 1", "tolerate": "all"}, {"run": "true", "if": "false"}])
    assert "2 jobs: 1 failed (1 tolerated), 1 skipped\n" in ran.stderr
