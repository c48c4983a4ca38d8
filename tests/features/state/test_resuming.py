"""`resume: true`, and resuming from a step's earlier attempts."""

import json
import shutil

import pytest

from tests.support.actions_services import zip_of

ASK = {"id": "ask", "for_each": ["x", "y"], "prompt": "Translate {{ item }}"}
GATE = {"id": "gate", "run": 'test ! -e "$NOTES/fail"'}
TESTS = {
    "id": "tests",
    "for_each": ["a", "b"],
    "shard": True,
    "failure_mode": "continue_on_error",
    "run": 'echo {{ item }} >> "$NOTES/ran"; test ! -e "$NOTES/fail-{{ item }}"',
}


def test_resume_true_sends_no_prompt_again_and_keeps_no_request(workflow, model):
    plan = model.plan([{**ASK, "system": "a private instruction"}, {"run": "echo a log line"}])
    first = workflow.job(plan, resume="true")
    assert first.said == ["there are no answers to restore yet", "saved 2 answers"]
    for _ in range(2):
        workflow.next_run()
        workflow.commit({"file": str(workflow.run)})
        step = workflow.job(plan, resume="true")
        assert (step.outputs["reused-count"], len(model.seen)) == ("2", 2)
        assert "ci-parallel-" not in str(step.commands("notice"))
    ((name, content),) = workflow.saved("answers")[-1].files.items()
    assert (name, b"private" in content, b"log line" in content) == ("carried.jsonl", False, False)


def test_without_it_a_new_run_asks_again(workflow, model):
    plan = model.plan([ASK])
    workflow.job(plan, resume="true")
    workflow.next_run()
    assert workflow.job(plan).said == []
    off = workflow.job(plan, resume="true", keep_state="false")
    assert (len(model.seen), off.said[0]) == (6, "no answers were restored: `keep-state` is false")


def test_answers_outlive_a_mock_run_and_a_narrower_run(workflow, model):
    workflow.job(model.plan([ASK]), resume="true")
    assert workflow.job(model.plan([ASK]), resume="true", mock="true").said == []
    workflow.job(model.plan([{**ASK, "for_each": ["x"]}]), resume="true")
    workflow.job(model.plan([ASK]), resume="true")
    assert len(model.seen) == 2


def test_a_corrected_file_survives_resume_true(workflow, model, project):
    plan = model.plan([{"prompt": "Hello", "save_to": "fr.md"}])
    workflow.job(plan, resume="true")
    workflow.commit({"fr.md": "corrected"})
    workflow.job(plan, resume="true")
    assert ((project / "fr.md").read_text(), len(model.seen)) == ("corrected", 1)


def test_resume_true_puts_back_the_artifacts_of_a_reused_job(workflow, project):
    workflow.commit({".gitignore": "out\n"})
    plan = [
        {"run": 'echo made >> "$NOTES/ran"; echo text > out', "reuse": True, "artifacts": "out"}
    ]
    for _ in range(3):
        assert workflow.job(plan, resume="true").code == 0
    assert (workflow.ran(), (project / "out").read_text()) == (["made"], "text\n")


def test_a_plan_with_no_answers_saves_none(workflow):
    assert workflow.job([GATE], resume="true").said[-1] == "there are no answers to save"


@pytest.mark.parametrize("resume", ["", "true"])
def test_a_rerun_runs_only_the_items_that_failed(workflow, resume):
    workflow.job([TESTS], shard="1/1", resume=resume)
    workflow.next_run()
    workflow.ran()
    (workflow.notes / "fail-b").touch()
    assert (workflow.job([TESTS], shard="1/1", resume=resume).code, workflow.ran()) == (
        1,
        ["a", "b"],
    )
    workflow.next_attempt()
    assert (workflow.job([TESTS], shard="1/1", resume=resume).code, workflow.ran()) == (1, ["b"])
    workflow.next_attempt()
    (workflow.notes / "fail-b").unlink()
    assert (workflow.job([TESTS], shard="1/1", resume=resume).code, workflow.ran()) == (0, ["b"])
    assert workflow.merge([TESTS]).code == 0


def test_a_rerun_in_one_step_forms_the_same_batches_although_newer_timings_are_saved(workflow):
    script = 'for i in {{ item }}; do echo $i >> "$NOTES/ran"; test $i != a || sleep 0.5; test ! -e "$NOTES/fail-$i"; done'
    plan = [{**TESTS, "for_each": list("abcd"), "batch": "auto", "max_parallel": 2, "run": script}]
    (workflow.notes / "fail-d").touch()
    first = workflow.job(plan)
    (failed,) = [batch["item"] for batch in first.ran["tests"]["results"] if "d" in batch["item"]]
    workflow.ran()
    (workflow.notes / "fail-d").unlink()
    workflow.next_attempt()
    assert (workflow.job(plan).code, workflow.ran()) == (0, sorted(failed))


def test_rerunning_all_jobs_runs_every_item(workflow, services):
    workflow.job([TESTS], resume="true")
    workflow.ran()
    workflow.next_attempt()
    services.artifacts.clear()
    step = workflow.job([TESTS], resume="true")
    assert workflow.ran() == ["a", "b"]
    assert "this step has no artifact from an earlier attempt" in step.said


def test_attempt_3_has_what_attempt_1_paid_for_even_if_attempt_2_lacked_it(
    workflow, model, services
):
    plan = model.plan([GATE, ASK])
    workflow.job(plan)
    workflow.next_attempt()
    (workflow.notes / "fail").touch()
    digest, services.artifacts[0].digest = services.artifacts[0].digest, "sha256:other"
    assert "was not restored" in workflow.job(plan).said[0]
    services.artifacts[0].digest = digest
    workflow.next_attempt()
    (workflow.notes / "fail").unlink()
    assert (workflow.job(plan).outputs["reused-count"], len(model.seen)) == ("2", 2)


def test_a_rerun_also_resumes_from_a_path(workflow, model, project):
    old = workflow.job(model.plan([{**ASK, "for_each": ["x"]}]))
    shutil.copytree(
        old.ran.directory, workflow.repository / "old", ignore=shutil.ignore_patterns(".*")
    )
    workflow.next_run()
    plan = model.plan([ASK, {"run": 'echo c >> "$NOTES/ran"', "reuse": True}])
    workflow.job(plan, resume="old")
    workflow.next_attempt()
    step = workflow.job(plan, resume="old")
    assert (step.outputs["reused-count"], len(model.seen), workflow.ran()) == ("3", 2, ["c"])


def test_a_rerun_merge_does_not_pay_again(workflow, model):
    plan = model.plan([TESTS, ASK, GATE])
    workflow.job(plan, shard="1/1")
    (workflow.notes / "fail").touch()
    assert workflow.merge(plan).code == 1
    (workflow.notes / "fail").unlink()
    workflow.next_attempt()
    assert (workflow.merge(plan).code, len(model.seen)) == (0, 2)


@pytest.mark.parametrize(
    "other",
    [
        {"env": {"GITHUB_ACTION": "__ci-parallel_2"}},
        {"env": {"GITHUB_WORKFLOW_REF": "octo/app/.github/workflows/other.yml@refs/heads/main"}},
        {"env": {"RUNNER_OS": "macOS"}},
        {"matrix": {"python": "3.13"}},
        {"name": "other"},
        {"set": "tests.retries=1"},
        {"mock": "true"},
    ],
    ids=str,
)
def test_a_step_never_takes_anothers_attempt(workflow, services, other):
    workflow.job([TESTS], **other)
    workflow.ran()
    workflow.next_attempt()
    workflow.job([TESTS])
    assert (workflow.ran(), "GetSignedArtifactURL" in services.calls) == (["a", "b"], False)


@pytest.mark.parametrize("attempts", [(1, 1, 2), (1, 1, 2, 3), (1, 2, 2)], ids=str)
def test_steps_that_cannot_be_told_apart_take_nothing(workflow, attempts):
    for workflow.attempt in attempts:
        workflow.ran()
        step = workflow.job([TESTS])
    assert workflow.ran() == ["a", "b"]
    assert "another step of this run has the same job, matrix and inputs" in step.said[0]


@pytest.mark.parametrize("name", ["results", "results-{}"])
def test_a_step_with_its_own_artifact_name_finds_its_attempt(workflow, model, name):
    workflow.job([TESTS], artifact_name=name.format(7), name="other")
    for workflow.attempt in (2, 3):
        step = workflow.job(model.plan([ASK]), artifact_name=name.format(workflow.attempt))
    assert (step.said, len(model.seen)) == (["restored attempt 2 of this step"], 2)


def test_a_token_among_the_inputs_may_differ_between_attempts(workflow, model):
    plan = {**model.plan([ASK]), "inputs": {"api_token": {}}}
    for workflow.attempt in (1, 2):
        token = f"Zk8vq2Lw9xTb4RmA{workflow.attempt}"
        workflow.job(plan, inputs=f"api_token={token}")
    assert len(model.seen) == 2


def test_an_attempt_from_a_later_release_is_passed_over(workflow, services):
    workflow.job([TESTS])
    artifact, start = services.artifacts[0], {"event": "run_started", "version": 99}
    log = json.dumps(start, separators=(",", ":"))
    artifact.content, artifact.digest = zip_of({**artifact.files, "turn-log.jsonl": log}), ""
    workflow.next_attempt()
    step = workflow.job([TESTS])
    assert (step.code, "from a later release" in step.said[0]) == (0, True)


def at(position, **env):
    return {"resume": "true", "env": {"GITHUB_ACTION": f"__ci-parallel_{position}", **env}}


@pytest.mark.parametrize("env", [{}, {"ACT": "true"}], ids=str)
def test_steps_without_an_id_keep_their_answers_when_they_move(workflow, model, env):
    env = {"ACTIONS_CACHE_SERVICE_V2": "true", **env}
    plans = [model.plan([{"prompt": word}]) for word in ("first", "second")]
    for start in (1, 2, 30):
        workflow.next_run()
        for position, plan in enumerate(plans, start):
            assert workflow.job(plan, **at(position, **env)).said[-1] == "saved 1 answer"
    assert len(model.seen) == 2


def test_steps_whose_inputs_change_in_every_run_keep_their_answers_by_position(workflow, model):
    for _ in range(2):
        workflow.next_run()
        for position in (1, 2):
            plan = model.plan([{"prompt": f"word {position}"}, {"run": f"echo {workflow.run}"}])
            assert workflow.job(plan, **at(position)).said[-1] == "saved 1 answer"
    assert len(model.seen) == 2


def test_two_steps_with_the_same_inputs_each_keep_their_own_answers(workflow, model):
    plan = model.plan([{"prompt": "Say {{ env.WORD }}"}])
    for _ in range(2):
        workflow.next_run()
        for position in (1, 2):
            step = workflow.job(plan, **at(position, WORD=str(position)))
            assert step.said[-1] == "saved 1 answer"
    assert len(model.seen) == 2


def test_an_answer_with_a_workflow_secret_gets_advice_that_helps(workflow, model):
    step = {"env": {"CITY": "${{ secrets.CITY }}"}, "with": {"plan": "p.yml"}}
    workflow.commit(
        {
            "p.yml": model.plan([{"prompt": "Describe {{ env.CITY }}"}]),
            ".github/workflows/ci.yml": {"jobs": {"build": {"steps": [step]}}},
        }
    )
    log = workflow.job("p.yml", env={"CITY": "Lisbon-7"}).log
    assert "If that is no secret, move it from `secrets` to `vars`" in log


@pytest.mark.parametrize(("env", "count"), [({}, 2), ({"API_TOKEN": "Zk8vq2Lw9xTb4RmA"}, 1)])
def test_a_commands_result_is_not_saved_if_it_could_know_a_secret(workflow, model, env, count):
    command = {"run": "printenv | gzip > env.gz", "reuse": True, "artifacts": "env.gz"}
    workflow.job(model.plan([command, {"prompt": "a"}]), resume="true", env=env)
    assert workflow.saved("answers")[0].files["carried.jsonl"].count(b"\n") == count
