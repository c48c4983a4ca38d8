import asyncio
import json
import re
import time

import pytest

from ci_parallel.core.units import parse_moment
from ci_parallel.github.artifacts import UploadError, as_upload_pattern, upload
from ci_parallel.github.service import Patience
from tests.support.github import TOKEN, Artifacts, Step
from tests.support.project import ROOT
from tests.support.server import hang_up, in_turn, never, status


def given_to(server):
    return {"ACTIONS_RUNTIME_TOKEN": TOKEN, "ACTIONS_RESULTS_URL": f"{server.url}/dropped/"}


@pytest.mark.slow
def test_a_failed_runs_own_files_are_uploaded_in_blocks(project, serve):
    artifacts = Artifacts()
    server = serve(in_turn(status(503, retry_after="0.01"), artifacts))
    plan = "[{id: a, run: 'head -c 9000000 /dev/urandom; exit 1'}]"
    project.write("private.txt", "not ours")
    step = Step(
        project,
        {"plan": plan, "output-dir": ".", "retention-days": "30"},
        env={**given_to(server), "GITHUB_RETENTION_DAYS": "2"},
    )
    files = artifacts.files(name := step.outputs["artifact-name"])
    assert (step.code, sorted(files), len(artifacts.blocks)) == (
        1,
        ["logs/a.log", "results.json", "timeline.html", "turn-log.jsonl"],
        2,
    )
    assert (json.loads(files["results.json"])["status"], len(files["logs/a.log"])) == (
        "failed",
        9_000_000,
    )
    assert parse_moment(artifacts.created[name]["expires_at"]) == pytest.approx(
        time.time() + 2 * 86400, abs=3600
    )


def test_default_names_never_collide_and_a_chosen_one_may(project, serve):
    env = given_to(serve(artifacts := Artifacts()))
    plan = "[{for_each: [1], shard: true, run: 'true'}]"
    steps = [
        Step(project, {"plan": plan, **more}, env=env)
        for more in [{"shard": "2/3"}] * 2 + [{"artifact-name": "mine"}] * 2
    ]
    assert [name.endswith("-shard-2") for name in artifacts.stored] == [True, True, False]
    assert (
        steps[3].code,
        "already has an artifact of that name" in steps[3].commands("warning")[0][2],
    ) == (0, True)


@pytest.mark.parametrize(
    ("answer", "env", "said"),
    [
        (None, {"ACTIONS_RUNTIME_TOKEN": "", "ACT": "true"}, "--artifact-server-path"),
        (None, {"ACTIONS_RUNTIME_TOKEN": "a.bc.def"}, "not in the form"),
        (None, {"GITHUB_SERVER_URL": "https://git.example.com"}, "Enterprise Server"),
        (status(403, {"msg": "insufficient usage to create"}), {}, "quota"),
        (status(400, "<html>"), {}, "answered with 400"),
        (status(307, location="file:///"), {}, "redirected"),
        ({}, {}, "not accepted"),
        ({"ok": True}, {}, "no upload URL"),
    ],
)
def test_an_upload_that_is_impossible_is_a_warning(project, serve, answer, env, said):
    step = Step(
        project, {"plan": "[{run: 'true'}]"}, env={**given_to(serve(in_turn(answer))), **env}
    )
    ((_, _, warning),) = step.commands("warning")
    assert (
        step.code,
        step.ran.results["status"],
        said in warning,
        "upload that directory" in warning,
    ) == (0, "completed", True, True)


def test_after_a_signal_an_upload_cannot_hold_up_the_exit(project, serve):
    step = Step(project, {"plan": "[{run: 'kill $PPID; sleep 600'}]"}, env=given_to(serve(never)))
    assert (step.code, "time ran out" in step.commands("warning")[0][2]) == (143, True)


def test_the_host_action_leaves_the_upload_to_its_next_step(project, serve):
    server = serve(Artifacts())
    step = Step(
        project, {"plan": "[{run: 'true'}]", "output-dir": "out"}, "--host", env=given_to(server)
    )
    assert (server.seen, step.outputs["ci-parallel-upload"].split()[:2]) == (
        [],
        ["out/results.json", "out/turn-log.jsonl"],
    )


def test_a_block_is_sent_again_when_its_connection_breaks(project, serve):
    artifacts = Artifacts()
    # Twice, because aiohttp itself repeats a PUT once on a connection that it had kept open.
    server = serve(in_turn(artifacts, hang_up, hang_up, artifacts))
    step = Step(project, {"plan": "[{run: 'true'}]"}, env=given_to(server))
    assert "results.json" in artifacts.files(step.outputs["artifact-name"])


def test_an_artifact_is_not_created_twice_when_the_connection_breaks(project, serve):
    server = serve(hang_up)
    Step(project, {"plan": "[{run: 'true'}]"}, env=given_to(server))
    assert len(server.seen) == 1


@pytest.mark.parametrize(
    ("path", "pattern"),
    [
        ("out/results.json", "out/results.json"),
        ("app/[locale]/logs", "app/[[]locale]/logs"),
        ("a*b?/c", "a[*]b[?]/c"),
        ("a\\b/c", "a\\\\b/c"),
        ("{a,b}/c", "{a,b}/c"),
        ("!a/c", "./!a/c"),
        ("#a/c", "./#a/c"),
        ("~/c", "./~/c"),
        (" a/c", "./ a/c"),
    ],
)
def test_a_path_for_the_upload_step_is_literal(path, pattern):
    assert as_upload_pattern(path) == pattern


def test_the_host_action_pins_what_it_uses_to_a_commit():
    used = re.findall(r"uses: (\S+)", (ROOT / "host/action.yml").read_text())
    assert [bool(re.search(r"@[0-9a-f]{40}$", one)) for one in used] == [True]


def test_the_artifact_name_is_empty_when_the_upload_is_off(project):
    step = Step(project, {"plan": "[{run: 'true'}]", "upload-artifact": "false"})
    assert step.outputs["artifact-name"] == ""


def test_the_default_name_has_the_job_the_step_and_the_attempt(project):
    step = Step(project, {"plan": "[{run: 'true'}]"}, "--host", env={"GITHUB_ACTION": "tests"})
    assert re.fullmatch(
        "ci-parallel-build-tests-attempt1-[0-9a-f]{8}", step.outputs["artifact-name"]
    )


def test_the_host_action_lists_its_files_literally(project):
    project.write("app/[locale]/plan.yml", "[{run: 'true'}]")
    step = Step(
        project,
        {"plan": "plan.yml", "working-directory": "app/[locale]", "output-dir": "out"},
        "--host",
    )
    assert "app/[[]locale]/out/results.json" in step.outputs["ci-parallel-upload"].splitlines()


def test_an_upload_that_gets_no_answer_ends(serve, tmp_path, monkeypatch):
    monkeypatch.setattr("ci_parallel.github.artifacts.PATIENCE", Patience(0.05, 0.05, (), 0))
    with pytest.raises(UploadError, match="CreateArtifact got no answer"):
        asyncio.run(upload("name", tmp_path, [], None, given_to(serve(never))))
