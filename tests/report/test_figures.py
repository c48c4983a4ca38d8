"""Every report of a run gives the same counts, time and cost."""

import json
import re

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support.github import Step
from tests.support.project import Project
from tests.support.random_plans import plans
from tests.support.server import Server, completion, echo, status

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
    assert agreed_figures(project, "../merged", merge="../shards")[0].count("for the merge")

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
    assert ("saved" in summary, " for the merge" in summary) == (False, True)
    assert re.search(r"Its jobs' time.*\n.*\n\| `a` \| ✅ completed \| 2 \| [1-9][\d.]*s ", summary)


def test_tolerated_jobs_are_counted_beside_the_failed_ones(project):
    ran = project.run([{"run": "exit 1", "tolerate": "all"}, {"run": "true", "if": "false"}])
    assert "2 jobs: 1 failed (1 tolerated), 1 skipped\n" in ran.stderr


def test_a_merge_counts_the_prompts_that_each_shard_sent_and_has_no_critical_path(project, serve):
    server = serve(echo)
    runner = {"type": "openai", "url": server.url, "model": "m"}
    loop = {"for_each": [1, 2], "shard": True, "prompt": "{{ item }}"}
    steps = [{"prompt": "before"}, loop, {"prompt": "after"}]
    project.write("plan.yml", {"runners": {"ai": runner}, "steps": steps})
    for number in (1, 2):
        project.cli("run", "plan.yml", f"--shard={number}/2", "--output-dir", f"s/{number}")
    ran = project.cli("merge", "plan.yml", "s")
    assert (len(server.seen), ran.results["usage"]["input_tokens"]) == (5, 5 * 7)
    assert from_timelines(project, ran.directory)[1]["critical_path"] == []


def test_an_item_that_a_killed_shard_never_recorded_keeps_its_label(project):
    project.write("plan.yml", [{"id": "a", "for_each": ["x", "y"], "shard": True, "run": "true"}])
    for number in (1, 2):
        project.cli("run", "plan.yml", f"--shard={number}/2", "--output-dir", f"s/{number}")
    log = project / "s/2/turn-log.jsonl"
    log.write_text(log.read_text().partition('"step_completed"')[0].rpartition("\n")[0] + "\n")
    jobs = from_timelines(project, project.cli("merge", "plan.yml", "s").directory)[1]["jobs"]
    assert sorted(job["label"] for job in jobs) == ["a[0] (x)", "a[1] (y)"]


def test_a_package_managers_echo_of_a_script_is_no_headline(project):
    ran = project.run(["printf '> web@1.0.0 test\\n> node test.js\\n'; exit 1"])
    assert ran.results["failures"][0]["message"] == "exited with code 1"
