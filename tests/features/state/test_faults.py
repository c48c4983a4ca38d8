"""A service that fails costs time and never the verdict, and no state holds a secret."""

import base64
import math
import os
import signal

import pytest

from tests.support.actions_services import link, zip_of
from tests.support.project import wait_until


@pytest.fixture
def plan(workflow, model):
    """It has every kind of state."""
    workflow.commit({"in": "text"})
    return model.plan(
        [
            {"id": "build", "run": "cp in out", "cache": {"inputs": "in", "outputs": "out"}},
            {"id": "ask", "prompt": "Hello"},
            {"id": "tests", "for_each": [1], "shard": True, "run": 'exit "${CODE:-0}"'},
        ]
    )


def replace_all(services, members):
    for blob in (*services.entries, *services.artifacts):
        blob.content, blob.digest = zip_of({**blob.files, **members}), ""


FAULTS = {
    "a miss": lambda services: (services.entries.clear(), services.artifacts.clear()),
    "409": lambda services: setattr(services, "_reserve", lambda key, version: None),
    "429": lambda services: setattr(services, "cache_outage", "throttled"),
    "read-only": lambda services: setattr(services, "is_read_only", True),
    "unreadable": lambda services: setattr(services, "is_unreadable", True),
    "dead": lambda services: vars(services).update(
        cache_outage="unavailable", artifact_outage="unavailable"
    ),
    "cut": lambda services: setattr(services, "cut_downloads", math.inf),
    "..": lambda services: replace_all(services, {"../../../planted": b""}),
    "a link": lambda services: replace_all(services, {link("up"): "../../..", "up/planted": b""}),
}


# Each cut download is tried again after a wait.
@pytest.mark.parametrize(
    "fault", [pytest.param(name, marks=[pytest.mark.slow] * (name == "cut")) for name in FAULTS]
)
def test_a_fault_leaves_the_verdict_and_writes_nothing_elsewhere(
    workflow, services, project, plan, fault
):
    workflow.job(plan, resume="true")
    FAULTS[fault](services)
    for code in (0, 1):
        workflow.next_attempt()
        step = workflow.job(plan, resume="true", env={"CODE": code})
        assert (step.code, step.outputs["status"]) == (code, ["completed", "failed"][code]), (
            step.log
        )
        assert step.ran["ask"]["response"] == "re: Hello"
        assert set(os.listdir(project.path)) == {
            ".git",
            ".ci-parallel-cache",
            "ci-parallel-results",
            "in",
            "out",
        }
        assert os.listdir(project.env["TMPDIR"]) == []
        if code == 0:
            assert any(words in line for line in step.said for words in (" not ", "no ")), step.said
    assert not list(project.path.parent.rglob("planted"))


@pytest.mark.parametrize(
    ("env", "said"),
    [
        ({"ACTIONS_RUNTIME_TOKEN": ""}, "this step was given no cache service"),
        ({"ACTIONS_CACHE_MODE": "none"}, "this run may not read GitHub's cache"),
    ],
)
def test_an_absent_cache_is_a_line_in_the_log(workflow, plan, env, said):
    step = workflow.job(plan, resume="true", env=env)
    assert (step.code, step.said[1]) == (0, f"no answers were restored: {said}")
    assert workflow.services.entries == []


def test_no_state_key_or_name_holds_a_secret(workflow, services, model):
    early, late = "Zk8vq2Lw9xTb4RmA", "late-7f3a9c1e5b"
    workflow.commit({"in": "text"})
    (workflow.notes / "late").write_text(late)
    cached = {"run": 'cat "$NOTES/late" > out', "cache": {"inputs": "in", "outputs": "out"}}
    plan = model.plan(
        [
            {"id": "leaky", **cached},
            {"id": "clean", "run": "cp in copy", "cache": {"inputs": "in", "outputs": "copy"}},
            {"id": "read", "run": 'cat "$NOTES/late"', "reuse": True},
            {
                "id": "ask",
                "for_each": "{{ [step.read.response, inputs.api_token, 'plain'] }}",
                "shard": True,
                "prompt": "{{ item }}",
            },
            {"id": "env", "run": "env"},
            {"run": 'echo "::add-mask::$(cat "$NOTES/late")"'},
        ]
    ) | {"inputs": {"api_token": {}}}
    last_lines = [
        "saved the task cache: 1 entry, without 1 with a secret",
        "the task cache has nothing new to save",
    ]
    for workflow.attempt in (1, 2):
        step = workflow.job(
            plan,
            resume="true",
            inputs=f"api_token={early}",
            matrix={"key": late},
            fresh=workflow.attempt == 1,
        )
        assert step.code == 0, step.log
        assert step.said[-1] == last_lines[workflow.attempt - 1]
        assert "saved 1 answer" in step.said
    assert "TOKEN" not in step.ran["env"]["response"]
    assert "INPUT_" not in step.ran["env"]["response"]

    secrets = [early, late, services.environ()["ACTIONS_RUNTIME_TOKEN"][:60]]
    for blob in (*services.entries, *services.artifacts):
        stored = b"".join([blob.name.encode(), *blob.files.values()])
        for secret in map(str.encode, secrets):
            assert secret not in stored, blob.name
            assert base64.b64encode(secret).rstrip(b"=") not in stored, blob.name


def cancelled_once(workflow, monkeypatch, is_time, plan, **inputs):
    """Runs a job that gets SIGINT as soon as `is_time()` holds."""
    project = workflow.project

    def cli(*arguments, env):
        process = project.start(*arguments, env={name: str(value) for name, value in env.items()})
        wait_until(is_time)
        process.send_signal(signal.SIGINT)
        return project.finish(process)

    monkeypatch.setattr(project, "cli", cli)
    return workflow.job(plan, **inputs)


def test_a_signal_during_a_restore_leaves_results_and_saves_no_state(
    workflow, services, plan, monkeypatch
):
    services.cache_outage = "hangs"
    step = cancelled_once(workflow, monkeypatch, lambda: services.calls, plan, resume="true")
    assert (step.code, step.ran.results["status"]) == (130, "cancelled")
    assert step.said == ["nothing more was restored: the step was cancelled"]
    assert services.calls[1:] == ["CreateArtifact", "FinalizeArtifact"]


def test_a_signal_while_shards_download_runs_nothing(
    workflow, services, plan, monkeypatch, project
):
    services.artifact_outage = "hangs"
    step = cancelled_once(workflow, monkeypatch, lambda: services.calls, plan, merge="true")
    assert (step.code, step.outputs["status"], (project / "out").exists()) == (
        130,
        "cancelled",
        False,
    )


def test_a_cancelled_run_saves_what_it_paid_for_after_its_artifact(workflow, services, model):
    plan = model.plan([{"prompt": "Hello"}, {"run": "kill $PPID; sleep 600"}])
    step = workflow.job(plan, resume="true")
    assert (step.code, step.said[-1]) == (143, "saved 1 answer")
    assert services.calls[2:] == [
        "CreateArtifact",
        "FinalizeArtifact",
        # The answers, and then the entry that finds them by the step's position.
        *["CreateCacheEntry", "FinalizeCacheEntryUpload"] * 2,
    ]


def test_after_a_signal_a_save_cannot_hold_up_the_exit(workflow, services, plan, monkeypatch):
    def hang_once_uploaded(*arguments, finalize=services._finalize_artifact, **fields):
        services.cache_outage = "hangs"
        return finalize(*arguments, **fields)

    monkeypatch.setattr(services, "_finalize_artifact", hang_once_uploaded)
    step = cancelled_once(
        workflow, monkeypatch, lambda: "CreateCacheEntry" in services.calls, plan, resume="true"
    )
    # The client would wait for ten seconds, and then say that it got no answer.
    assert step.said[-1] == "nothing more was saved: the step was cancelled, and time ran out"
    assert (step.code, "results.json" in services.artifacts[0].files) == (0, True)
