"""The task cache as one archive in GitHub's cache."""

import json
import shutil

from tests.support.actions_services import zip_of


def build(*names):
    return [
        {
            "id": name,
            "run": f'echo {name} >> "$NOTES/ran"; cp {name}.in {name}.out; test -s {name}.out',
            "cache": {"inputs": f"{name}.in", "outputs": f"{name}.out"},
        }
        for name in names
    ]


def entry_count(blob):
    return len(json.loads(blob.files["index.json"])["ages"])


def test_a_fresh_machine_runs_nothing_and_uploads_nothing(workflow, project):
    workflow.commit({"a.in": "1", "b.in": "2"})
    first = workflow.job(build("a", "b"))
    assert first.said == [
        "there is no task cache to restore yet",
        "saved the task cache: 2 entries",
    ]
    assert workflow.ran() == ["a", "b"]
    workflow.next_run()
    second = workflow.job(
        build("a", "b"),
        env={"GITHUB_WORKFLOW_REF": "octo/app/.github/workflows/ci.yml@refs/pull/1/merge"},
    )
    assert (workflow.ran(), (project / "b.out").read_text()) == ([], "2")
    assert second.said == [
        "restored the task cache: 2 entries",
        "the task cache has nothing new to save",
    ]
    assert len(workflow.saved("tasks")) == 1


def test_it_is_saved_after_a_failure_and_a_miss_is_explained(workflow):
    workflow.commit({"a.in": "1", "b.in": ""})
    assert workflow.job(build("a", "b")).code == 1
    workflow.ran()
    workflow.commit({"b.in": "2"})
    assert (workflow.job(build("a", "b")).code, workflow.ran()) == (0, ["b"])
    workflow.commit({"a.in": "3"})
    assert "cache miss: a.in changed" in workflow.job(build("a", "b")).log


def test_it_holds_what_recent_runs_used_and_each_jobs_latest(workflow):
    workflow.commit({"a.in": "0", "b.in": "0", "plan.yml": [{"parallel": build("a", "b")}]})
    workflow.job("plan.yml")
    for number in range(1, 5):
        workflow.commit({"a.in": str(number), "plan.yml": [{"parallel": build("a")}]})
        workflow.job("plan.yml")
    assert list(map(entry_count, workflow.saved("tasks"))) == [2, 3, 4, 4, 4]
    workflow.ran()
    workflow.commit({"a.in": "2", "plan.yml": [{"parallel": build("a", "b")}]})
    assert (workflow.job("plan.yml").code, workflow.ran()) == (0, [])


def test_each_step_leg_and_workflow_has_its_own_archive(workflow):
    workflow.commit({"a.in": "1"})
    workflow.job(build("a"))
    for other in (
        {"env": {"GITHUB_ACTION": "second"}},
        {"env": {"GITHUB_WORKFLOW_REF": "octo/app/.github/workflows/other.yml@refs/heads/main"}},
        {"matrix": {"node": 22}},
        {"name": "other"},
        {"mock": "true"},
    ):
        assert workflow.job(build("a"), **other).said[0] == "there is no task cache to restore yet"


def test_two_calls_with_different_inputs_do_not_displace_each_other(workflow):
    workflow.commit({"a.in": "1", "b.in": "1"})
    for name in "ab":
        workflow.job(build(name))
    workflow.commit({"a.in": "2"})
    workflow.job(build("a"))
    workflow.ran()
    for name in "ba":
        workflow.job(build(name))
    assert workflow.ran() == []


def test_two_steps_in_one_job_archive_only_their_own_entries(workflow, project):
    workflow.commit({"a.in": "1", "b.in": "1"})
    for fresh, name in ((True, "a"), (False, "b")):
        workflow.job(build(name), fresh=fresh, env={"GITHUB_ACTION": name})
    assert list(map(entry_count, workflow.saved("tasks"))) == [1, 1]
    assert len(list(project.path.glob(".ci-parallel-cache/v1/entries/*"))) == 2


def test_an_archive_replaces_nothing_in_a_local_cache_and_a_damaged_entry_heals(workflow, project):
    workflow.commit({"a.in": "1"})
    workflow.job(build("a"))
    (blob,) = workflow.saved("tasks")
    blob.content = zip_of(
        {name: data if name == "index.json" else b"damage" for name, data in blob.files.items()}
        | {"v1/latest/other": b"", ".gitignore": b""}
    )
    workflow.ran()
    assert (workflow.job(build("a"), fresh=False).code, workflow.ran()) == (0, [])
    assert not (project / ".ci-parallel-cache/v1/latest/other").exists()

    shutil.rmtree(project / ".ci-parallel-cache")
    assert workflow.job(build("a")).said[-1] == "saved the task cache: 1 entry"
    workflow.job(build("a"))
    assert workflow.ran() == ["a"]


def test_an_index_cannot_name_a_path(workflow):
    workflow.commit({"a.in": "1"})
    workflow.job(build("a"))
    index = {"version": 1, "latest": {"../../../planted": "0" * 64}}
    workflow.saved("tasks")[0].content = zip_of({"index.json": json.dumps(index)})
    step = workflow.job(build("a"))
    assert step.said[0] == "the task cache was not restored: the archive's index is damaged"
    assert not list(workflow.notes.parent.rglob("planted"))


def test_a_step_that_needs_no_state_makes_no_cache_request(workflow, services):
    workflow.commit({"a.in": "1"})
    steps = [
        workflow.job(build("a"), **inputs)
        for inputs in ({"cache_dir": "mine"}, {"no_cache": "true"}, {"keep_state": "false"})
    ]
    workflow.next_attempt()
    steps.append(workflow.job([{"for_each": [1], "run": "true"}]))
    assert [(step.code, step.said) for step in steps] == [(0, [])] * 4
    assert set(services.calls) == {"CreateArtifact", "FinalizeArtifact"}
