"""Which jobs the running one surely does not need."""

import pytest

from ci_parallel.github.workflow_files import WorkflowFiles

REF = {"GITHUB_WORKFLOW_REF": "octo/app/.github/workflows/ci.yml@refs/heads/main"}
REMOTE = {"uses": "octo/shared/.github/workflows/tests.yml@v1"}


def job(*needs, step="ours"):
    return {"needs": list(needs), "steps": [step]}


def call(name, *needs):
    return {"needs": list(needs), "uses": f"./.github/workflows/{name}.yml"}


def not_needed(project, files, env=REF, on="push"):
    for name, jobs in files.items():
        project.write(f".github/workflows/{name}.yml", {"on": on, "jobs": jobs})
    environ = {"GITHUB_WORKSPACE": str(project.path), "GITHUB_JOB": "merge", **env}
    return WorkflowFiles(environ).shard_jobs(lambda step: step == "ours").not_needed


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({}, set()),
        ({"ci": {"a": job(), "b": job("a"), "c": job(), "merge": job("b", "gone")}}, {"c"}),
        ({"ci": {"a": job("merge"), "merge": job("a"), "c": call("ci")}}, {"c"}),
        ({"ci": {"a": job(), "b": call("b"), "merge": job("b")}, "b": {"a": job()}}, set()),
        ({"ci": {"a": job(), "b": call("b"), "merge": job("a")}, "b": {"c": job()}}, {"b", "c"}),
        (
            {"ci": {"a": job(), "b": call("b", "a"), "c": job()}, "b": {"merge": job()}},
            {"b", "c"},
        ),
        ({"ci": {"a": job(), "b": REMOTE, "merge": job("b")}}, set()),
        ({"ci": {"a": job(), "b": call("missing"), "merge": job("b")}}, set()),
        ({"ci": {"a": job(), "b": REMOTE, "merge": job("a")}}, {"b"}),
        ({"ci": {"a": job(), "b": REMOTE, "merge": job(step="another")}}, set()),
        ({"ci": {"a": job(), "merge": REMOTE}}, set()),
    ],
)
def test_an_id_counts_only_if_no_job_that_has_it_may_be_needed(project, files, expected):
    assert not_needed(project, files) == expected


def test_under_act_the_workflow_is_found_by_its_title(project):
    files = {
        "ci": {"a": job(), "b": job(), "merge": job("a")},
        "other": {"b": job(), "merge": job("b")},
    }
    env = {"GITHUB_WORKFLOW": "ci.yml"}
    assert not_needed(project, files, env) == {"b"}
    assert not_needed(project, files, env, on="workflow_call") == set()
