"""`merge: true`: which artifacts of the run it takes, and when it takes none."""

import fnmatch
import math
import os

import pytest

from tests.support.actions_services import zip_of


def plan(word="a"):
    script = f'echo {word}{{{{ item }}}}$OS; test ! -e "$NOTES/fail-{{{{ item }}}}"'
    return [{"id": "each", "for_each": [1, 2], "shard": True, "run": script}]


def responses(step):
    assert step.code == 0, step.log
    return [result["response"] for result in step.ran["each"]["results"]]


def rejection(step):
    assert (step.code, step.outputs["status"]) == (2, "failed"), step.log
    return step.commands("error")[0][2]


@pytest.mark.parametrize("host", [True, False])
def test_it_merges_the_runs_shards_and_leaves_no_download_behind(workflow, project, host):
    shards = workflow.shards(plan(), host=host)
    merge = workflow.merge(plan(), host=host)
    assert responses(merge) == ["a1", "a2"]
    assert merge.said == ["downloaded 2 shards", "saved the timings"]
    assert sorted(os.listdir(project.path)) == [".git", "ci-parallel-results"]
    assert os.listdir(project.env["TMPDIR"]) == []
    for pattern in ("ci-parallel-shard-*", "*-shard-2", "ci-parallel-shard-attempt1-*"):
        assert fnmatch.fnmatch(shards[1].outputs["artifact-name"], pattern)


def test_it_takes_each_shards_latest_attempt_whatever_its_id(workflow, services):
    (workflow.notes / "fail-2").touch()
    workflow.shards(plan())
    assert workflow.merge(plan()).code == 1
    (workflow.notes / "fail-2").unlink()
    workflow.next_attempt()
    workflow.shards(plan(), numbers=[2])
    services.artifacts.reverse()
    services.artifacts[0].id = 0
    merge = workflow.merge(plan())
    assert responses(merge) == ["a1", "a2"]
    assert merge.said[0] == "downloaded 2 shards, shard 1 from attempt 1, shard 2 from attempt 2"


def test_a_failure_stands_if_the_shards_rerun_uploads_nothing(workflow, services):
    (workflow.notes / "fail-2").touch()
    workflow.shards(plan())
    (workflow.notes / "fail-2").unlink()
    workflow.next_attempt()
    services.artifact_outage = "throttled"
    workflow.shards(plan(), numbers=[2])
    services.artifact_outage = None
    merge = workflow.merge(plan())
    assert (merge.code, merge.said[0].endswith("shard 2 from attempt 1")) == (1, True)


def test_it_downloads_only_the_shards_of_its_own_plan(workflow, services):
    services.plant_artifact("build-output", b"not a zip")
    workflow.shards(plan("a"))
    workflow.shards(plan("b"))
    services.server.seen.clear()
    assert responses(workflow.merge(plan("b"))) == ["b1", "b2"]
    assert services.calls.count("GetSignedArtifactURL") == 2
    assert "none of this plan" in rejection(workflow.merge(plan("c")))


def test_the_same_plan_in_another_directory_is_another_plan(workflow):
    workflow.commit({"web/file": "", "api/file": ""})
    workflow.shards(plan(), working_directory="web")
    assert "none of this plan" in rejection(workflow.merge(plan(), working_directory="api"))
    assert workflow.merge(plan(), working_directory="web/").code == 0


def test_each_system_of_a_matrix_has_its_own_merge(workflow):
    for system in ("linux", "mac"):
        workflow.shards(plan(), matrix={"os": system}, env={"OS": system})
    merge = workflow.merge(plan(), matrix={"os": "mac", "unrelated": 1})
    assert responses(merge) == ["a1mac", "a2mac"]
    message = rejection(workflow.merge(plan()))
    assert "shard 1 of this plan more than once, from shard (1, linux), shard (1, mac)" in message
    assert "none of this plan" in rejection(workflow.merge(plan(), matrix={"os": "windows"}))


def test_sets_with_one_identity_are_told_apart_by_a_word(workflow):
    for _ in range(2):
        workflow.job(plan(), shard="1/1")
    assert "one word as the input `matrix`" in rejection(workflow.merge(plan()))
    workflow.next_run()
    for word in ("old", "new"):
        workflow.job(plan(), shard="1/1", matrix=word, env={"OS": word})
    assert responses(workflow.merge(plan(), matrix="old")) == ["a1old", "a2old"]


def test_shards_may_have_their_own_artifact_names(workflow, services):
    services.plant_artifact("coverage", zip_of({"a": b""}))
    services.plant_artifact("image.tar", b"not a zip")
    for number in (1, 2):
        workflow.shards(plan(), numbers=[number], artifact_name=f"tests-{number}")
    assert responses(workflow.merge(plan())) == ["a1", "a2"]

    workflow.next_attempt()
    workflow.shards(plan(), numbers=[2], artifact_name="tests-2")
    services.artifacts[-1].content += b"damage"
    assert "cannot download the shards: tests-2: " in rejection(workflow.merge(plan()))


def test_a_shard_whose_upload_failed_makes_the_merge_red(workflow, services):
    assert "found no shard's artifact" in rejection(workflow.merge(plan()))
    workflow.shards(plan(), numbers=[1])
    services.artifact_outage = "unavailable"
    workflow.shards(plan(), numbers=[2])
    assert "cannot download the shards" in rejection(workflow.merge(plan()))
    services.artifact_outage = None
    assert "no artifact of shard 2/2" in rejection(workflow.merge(plan()))


@pytest.mark.parametrize("fault", ["cut", "damaged", "escapes"])
def test_an_earlier_attempt_never_stands_in_for_one_that_cannot_be_read(workflow, services, fault):
    workflow.job(plan(), shard="1/1")
    workflow.next_attempt()
    workflow.job(plan(), shard="1/1")
    latest = services.artifacts[-1]
    if fault == "cut":
        services.cut_downloads = math.inf
    else:
        escaping = zip_of({**latest.files, "../../outside": b""})
        latest.content, latest.digest = escaping if fault == "escapes" else b"PK", ""
    assert "cannot download the shards" in rejection(workflow.merge(plan()))
    assert not list(workflow.notes.parent.rglob("outside"))


def test_a_mock_runs_shards_are_not_a_real_runs(workflow):
    workflow.job(plan(), shard="1/1", mock="true")
    assert "none of this plan" in rejection(workflow.merge(plan()))
    assert workflow.merge(plan(), mock="true").code == 0


def test_false_is_no_path_and_a_shard_cannot_merge(workflow):
    assert responses(workflow.job(plan(), merge="false", resume="False")) == ["a1", "a2"]
    assert "belong to different steps" in rejection(workflow.merge(plan(), shard="1/2"))
    assert "no loop of this plan" in rejection(workflow.merge([{"run": "true"}]))


def uses_action(needs=(), **inputs):
    return {
        "needs": list(needs),
        "steps": [{"uses": "o/a@v2", "with": {"plan": "p.yml", **inputs}}],
    }


def commit_jobs(workflow, **files):
    documents = {f".github/workflows/{name}.yml": {"jobs": jobs} for name, jobs in files.items()}
    workflow.commit({"p.yml": plan(), **documents})


def test_it_takes_only_the_shards_of_the_jobs_that_it_needs(workflow):
    jobs = {"pg": uses_action(), "lite": uses_action(), "between": {"needs": "PG"}}
    commit_jobs(
        workflow, ci={**jobs, "merge": uses_action(["between"]), "m2": uses_action(["lite"])}
    )
    workflow.shards("p.yml", name="lite", env={"OS": "lite"})
    assert "only from lite, which this job does not need" in rejection(workflow.merge("p.yml"))
    workflow.shards("p.yml", name="pg", numbers=[1], env={"OS": "pg"})
    assert "no artifact of shard 2/2" in rejection(workflow.merge("p.yml"))
    workflow.shards("p.yml", name="pg", numbers=[2], env={"OS": "pg"})
    assert responses(workflow.merge("p.yml")) == ["a1pg", "a2pg"]
    assert responses(workflow.job("p.yml", name="m2", merge="true")) == ["a1lite", "a2lite"]


def test_a_merge_takes_the_shards_of_a_reusable_workflow_that_it_needs(workflow):
    tests = {"uses": "./.github/workflows/tests.yml"}
    jobs = {"tests": tests, "lite": uses_action(), "merge": uses_action(["tests"])}
    commit_jobs(workflow, ci=jobs, tests={"shard": uses_action()})
    for name in ("shard", "lite"):
        workflow.shards("p.yml", name=name, env={"OS": name})
    assert responses(workflow.merge("p.yml")) == ["a1shard", "a2shard"]


@pytest.mark.parametrize(
    "other",
    [{"name": "lite"}, {"env": {"GITHUB_ACTION": "second"}}, {"matrix": "word"}],
    ids=str,
)
def test_it_does_not_join_the_halves_of_two_sets(workflow, other):
    workflow.job(plan(), shard="1/2")
    workflow.job(plan(), shard="2/2", **other)
    assert "shards of different jobs or steps" in rejection(workflow.merge(plan()))


def test_a_word_joins_the_shards_of_two_jobs_but_not_of_two_systems(workflow):
    workflow.job(plan(), shard="1/1")
    assert "none of this plan" in rejection(workflow.merge(plan(), matrix="all"))
    for number in (1, 2):
        options = {"name": f"part{number}", "shard": f"{number}/2"}
        workflow.job(plan(), matrix="all", **options)
        workflow.job(plan(), matrix="mixed", env={"RUNNER_OS": f"OS{number}"}, **options)
    assert responses(workflow.merge(plan(), matrix="all")) == ["a1", "a2"]
    assert "different systems, OS1" in rejection(workflow.merge(plan(), matrix="mixed"))


@pytest.mark.parametrize(
    ("pg", "code"),
    [
        (uses_action(shard="1/1"), 2),
        ({**uses_action(shard="1/1"), "if": "inputs.pg"}, 0),
        (uses_action(shard="1/1", inputs="db=pg"), 0),
    ],
    ids=["always", "conditional", "other inputs"],
)
def test_one_needed_jobs_shards_do_not_stand_in_for_anothers(workflow, pg, code):
    jobs = {"pg": pg, "lite": uses_action(shard="1/1"), "merge": uses_action(["pg", "lite"])}
    commit_jobs(workflow, ci=jobs)
    workflow.job("p.yml", name="lite", shard="1/1")
    merge = workflow.merge("p.yml")
    assert (merge.code, "found no shard from pg" in merge.log) == (code, bool(code))


@pytest.mark.parametrize(
    ("job", "inputs"),
    [({"strategy": {"matrix": {}}}, {}), ({}, {"set": "${{ env.SET }}"})],
    ids=str,
)
def test_a_merge_that_may_be_meant_for_one_of_the_jobs_does_without_the_other(
    workflow, job, inputs
):
    shard = uses_action(shard="1/1", **inputs)
    merge = {**uses_action(["pg", "lite"], **inputs), **job}
    commit_jobs(workflow, ci={"pg": shard, "lite": shard, "merge": merge})
    workflow.job("p.yml", name="lite", shard="1/1")
    assert responses(workflow.merge("p.yml")) == ["a1", "a2"]
