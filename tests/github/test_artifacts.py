import asyncio
import io
import json
import math
import time

import pytest

from ci_parallel.core.units import parse_moment
from ci_parallel.github.artifacts import ArtifactService
from ci_parallel.github.service import Patience, ServiceError
from ci_parallel.system.http.client import HttpClient
from tests.support.github import Step
from tests.support.server import hang_up, in_turn, status


@pytest.fixture
def use(services, monkeypatch):
    """Gives a client of the mock to a coroutine function, and runs that."""

    def use(work, answer_seconds=30, **given):
        patience = Patience(answer_seconds, 30, (0.001, 0.001), 5)
        monkeypatch.setattr("ci_parallel.github.artifacts.PATIENCE", patience)
        environ = {**services.environ(**given), **({"ACT": "true"} if services.is_act else {})}

        async def main():
            client = HttpClient({})
            try:
                return await work(ArtifactService(environ, client))
            finally:
                await client.close()

        return asyncio.run(main())

    return use


async def download_all(artifacts):
    downloads = []
    for artifact in await artifacts.list_artifacts():
        await artifacts.download(artifact, file := io.BytesIO(), 10**6)
        downloads.append((artifact.name, file.read()))
    return downloads


@pytest.mark.slow
def test_a_failed_runs_own_files_are_uploaded_in_blocks(project, services):
    services.server.handler = in_turn(status(503, retry_after="0.01"), services.handle)
    plan = "[{id: a, run: 'head -c 9000000 /dev/urandom; exit 1'}]"
    project.write("private.txt", "not ours")
    step = Step(
        project,
        {"plan": plan, "output-dir": ".", "retention-days": "30"},
        env={**services.environ(), "GITHUB_RETENTION_DAYS": "2"},
    )
    artifact = services.uploaded[step.outputs["artifact-name"]]
    files = artifact.files
    assert (step.code, sorted(files), len(artifact.blocks)) == (
        1,
        ["logs/a.log", "results.json", "timeline.html", "turn-log.jsonl", "workflow-step.json"],
        2,
    )
    assert (json.loads(files["results.json"])["status"], len(files["logs/a.log"])) == (
        "failed",
        9_000_000,
    )
    assert parse_moment(artifact.expires_at) == pytest.approx(time.time() + 2 * 86400, abs=3600)


def test_default_names_never_collide_and_a_chosen_one_may(project, services):
    env = services.environ()
    plan = "[{for_each: [1], shard: true, run: 'true'}]"
    steps = [
        Step(project, {"plan": plan, **more}, env=env)
        for more in [{"shard": "2/3"}] * 2 + [{"artifact-name": "mine"}] * 2
    ]
    pin, *names = services.uploaded
    assert pin.startswith("timings-for-")
    assert [name.endswith("-shard-2") for name in names] == [True, True, False]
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
def test_an_upload_that_is_impossible_is_a_warning(project, services, answer, env, said):
    services.server.handler = in_turn(answer)
    step = Step(project, {"plan": "[{run: 'true'}]"}, env={**services.environ(), **env})
    ((_, _, warning),) = step.commands("warning")
    assert (
        step.code,
        step.ran.results["status"],
        said in warning,
        "upload that directory" in warning,
    ) == (0, "completed", True, True)


def test_after_a_signal_an_upload_cannot_hold_up_the_exit(project, services):
    services.artifact_outage = "hangs"
    step = Step(project, {"plan": "[{run: 'kill $PPID; sleep 600'}]"}, env=services.environ())
    assert (step.code, "time ran out" in step.commands("warning")[0][2]) == (143, True)


def test_a_block_is_sent_again_when_its_connection_breaks(project, services):
    # Twice, because aiohttp itself repeats a PUT once on a connection that it had kept open.
    services.server.handler = in_turn(services.handle, hang_up, hang_up, services.handle)
    step = Step(project, {"plan": "[{run: 'true'}]"}, env=services.environ())
    assert "results.json" in services.uploaded[step.outputs["artifact-name"]].files


def test_an_artifact_is_not_created_twice_when_the_connection_breaks(project, services):
    services.artifact_outage = "drops"
    Step(project, {"plan": "[{run: 'true'}]"}, env=services.environ())
    assert services.calls == ["CreateArtifact"]


def test_the_artifact_name_is_empty_when_the_upload_is_off(project):
    step = Step(project, {"plan": "[{run: 'true'}]", "upload-artifact": "false"})
    assert step.outputs["artifact-name"] == ""


def test_an_upload_that_gets_no_answer_ends(use, services, tmp_path):
    services.artifact_outage = "hangs"
    with pytest.raises(ServiceError, match="CreateArtifact got no answer"):
        use(lambda artifacts: artifacts.upload("name", tmp_path, []), answer_seconds=0.05)


def test_an_upload_that_is_not_finalized_is_an_error(use, services, tmp_path):
    services.server.handler = in_turn(*[services.handle] * 3, {"ok": False})
    with pytest.raises(ServiceError, match="FinalizeArtifact was not accepted"):
        use(lambda artifacts: artifacts.upload("name", tmp_path, []))


def test_a_file_that_cannot_be_packed_does_not_take_the_name(use, services, tmp_path):
    with pytest.raises(ServiceError, match="cannot pack 'gone': no such file"):
        use(lambda artifacts: artifacts.upload("name", tmp_path, [tmp_path / "gone"]))
    assert services.calls == []


@pytest.mark.parametrize("is_act", [False, True])
def test_another_job_downloads_what_was_uploaded(use, services, tmp_path, is_act):
    services.is_act = is_act
    (path := tmp_path / "file").write_text("text")
    use(lambda artifacts: artifacts.upload("name", tmp_path, [path], extra={"note": b"bytes"}))
    assert services.uploaded["name"].files == {"file": b"text", "note": b"bytes"}
    assert use(download_all, job="job-2") == [("name", services.uploaded["name"].content)]


def test_artifacts_of_one_name_are_told_apart_by_their_uploaders(use, services):
    services.plant_artifact("name", b"first", job="attempt-1")
    services.plant_artifact("name", b"second", job="attempt-2")
    services.plant_artifact("name", b"of another run", run="run-2")
    assert use(download_all) == [("name", b"first"), ("name", b"second")]


@pytest.mark.parametrize("is_act", [False, True])
def test_a_run_may_have_no_artifacts(use, services, is_act):
    services.is_act = is_act
    assert (use(download_all), services.calls) == ([], ["ListArtifacts"])


@pytest.mark.parametrize(
    ("outage", "said"), [("drops", "broke"), ("throttled", "429"), ("unavailable", "503")]
)
def test_an_outage_is_not_taken_for_an_empty_list(use, services, outage, said):
    services.artifact_outage = outage
    with pytest.raises(ServiceError, match=said):
        use(download_all)


def test_a_cut_download_is_repeated_a_few_times(use, services):
    services.plant_artifact("name", b"content")
    services.cut_downloads = 2
    assert use(download_all) == [("name", b"content")]
    services.cut_downloads = math.inf
    with pytest.raises(ServiceError, match="broke"):
        use(download_all)


def test_a_download_with_another_digest_is_an_error(use, services):
    services.plant_artifact("name", b"content")
    services.uploaded["name"].content = b"changed"
    with pytest.raises(ServiceError, match="digest"):
        use(download_all)


def test_an_upload_is_tried_even_just_after_an_outage(use, services, tmp_path):
    async def list_and_upload(artifacts):
        services.artifact_outage = "throttled"
        for _ in range(2):
            with pytest.raises(ServiceError, match="429"):
                await artifacts.list_artifacts()
        services.artifact_outage = None
        await artifacts.upload("name", tmp_path, [])

    use(list_and_upload)
    assert services.calls == ["ListArtifacts", "CreateArtifact", "FinalizeArtifact"]
