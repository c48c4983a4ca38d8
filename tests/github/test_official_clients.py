"""Compares our requests with those of @actions/cache 6.3.0 and @actions/artifact 6.3.1.

official_requests.json has the shapes of theirs. The tests that run them check that it is true, and
renew it if RENEW_FIXTURES is set.
"""

import asyncio
import io
import json
import os
import re
import subprocess
from pathlib import Path

import pytest

from ci_parallel.github.artifacts import ArtifactService
from ci_parallel.github.cache import VERSION, CacheService
from ci_parallel.system.archives import unpack
from ci_parallel.system.http.client import HttpClient
from tests.support.actions_services import TWIRP

FIXTURE = Path(__file__).with_name("official_requests.json")
HEADERS = ("content-type", "content-range", "x-ms-blob-type", "x-ms-blob-content-type")
IMPORTS = """
import artifact from "@actions/artifact";
import * as cache from "@actions/cache";
process.chdir(process.env.GITHUB_WORKSPACE);
"""
USE_CACHE = """
await cache.restoreCache(["file"], "key");
await cache.saveCache(["file"], "key");
await cache.restoreCache(["file"], "other", ["k"]);
"""
USE_ARTIFACTS = """
await artifact.uploadArtifact("name", ["file"], ".", { retentionDays: 1 });
const { artifacts } = await artifact.listArtifacts();
await artifact.downloadArtifact(artifacts[0].id, { path: "downloaded" });
"""


def shape_of(seen):
    """All that a server could depend on, without the values that differ from call to call."""
    path = re.sub(r"/\d+$", "/ID", seen.path.removeprefix(TWIRP))
    query = [f"comp={value}" if name == "comp" else name for name, value in seen.query.items()]
    headers = {
        name: re.sub(r"\d+", "N", seen.headers[name].partition(";")[0])
        for name in HEADERS
        if name in seen.headers and seen.method != "GET"
    }
    if "authorization" in seen.headers:
        headers["authorization"] = seen.headers["authorization"].split()[0]
    if "api-version" in seen.headers.get("accept", ""):
        headers["accept"] = seen.headers["accept"]
    fields = seen.json if seen.method == "POST" else {}
    return {
        "request": f"{seen.method} {path}?{'&'.join(sorted(query))}".removesuffix("?"),
        "headers": headers,
        "fields": {name: type(value).__name__ for name, value in sorted(fields.items())},
    }


def official_shapes(scenario):
    return json.loads(FIXTURE.read_text())[scenario]


def with_client(work):
    async def main():
        client = HttpClient({})
        try:
            await work(client)
        finally:
            await client.close()

    asyncio.run(main())


@pytest.fixture
def workspace(tmp_path):
    (tmp_path / "workspace").mkdir()
    (tmp_path / "workspace/file").write_text("content")
    return tmp_path / "workspace"


@pytest.mark.parametrize("version", [1, 2])
def test_our_cache_requests_are_the_official_ones(services, version):
    async def use_cache(client):
        cache = CacheService.from_environ(services.environ(cache_version=version), client)
        await cache.find(["key"])
        await cache.save("key", io.BytesIO(b"content"))
        await cache.download(await cache.find(["other", "k"]), io.BytesIO(), 100)

    with_client(use_cache)
    assert list(map(shape_of, services.server.seen)) == official_shapes(f"cache v{version}")


def test_our_artifact_requests_are_the_official_ones_that_act_accepts(services, workspace):
    async def use_artifacts(client):
        artifacts = ArtifactService(services.environ(), client)
        await artifacts.upload("name", workspace, [workspace / "file"], retention_days=1)
        await artifacts.download((await artifacts.list_artifacts())[0], io.BytesIO(), 1000)

    with_client(use_artifacts)
    # The official client lists again before a download, because it is given only an id.
    expected = [
        shape for shape in official_shapes("artifacts") if "id_filter" not in shape["fields"]
    ]
    # act rejects this field, which came with version 7 of the request. We send version 4.
    del expected[0]["fields"]["mime_type"]
    assert list(map(shape_of, services.server.seen)) == expected


@pytest.fixture
def official(services, workspace, tmp_path):
    """Runs a script with the official clients against the mock."""
    if "ACTIONS_TOOLKIT" not in os.environ:
        pytest.skip("needs the directory where npm installed the clients in ACTIONS_TOOLKIT")

    def run(script, **given):
        ran = subprocess.run(
            ["node", "--input-type=module", "--eval", IMPORTS + script],
            cwd=os.environ["ACTIONS_TOOLKIT"],
            env={
                "PATH": os.environ["PATH"],
                "GITHUB_WORKSPACE": str(workspace),
                "RUNNER_TEMP": str(tmp_path),
                **services.environ(**given),
            },
            capture_output=True,
            text=True,
            check=False,
        )
        assert (ran.returncode, re.findall("::(?:warning|error).*", ran.stdout)) == (0, []), ran

    return run


@pytest.mark.toolkit
@pytest.mark.parametrize(
    ("scenario", "script", "version"),
    [("cache v1", USE_CACHE, 1), ("cache v2", USE_CACHE, 2), ("artifacts", USE_ARTIFACTS, 2)],
    ids=["cache v1", "cache v2", "artifacts"],
)
def test_the_fixture_has_what_the_official_clients_send(
    official, services, scenario, script, version
):
    official(script, cache_version=version)
    shapes = list(map(shape_of, services.server.seen))
    if "RENEW_FIXTURES" in os.environ:
        renewed = {**json.loads(FIXTURE.read_text()), scenario: shapes}
        FIXTURE.write_text(json.dumps(renewed, indent=2, sort_keys=True) + "\n")
    assert shapes == official_shapes(scenario)


@pytest.mark.toolkit
def test_each_client_reads_the_artifact_of_the_other(official, services, workspace):
    async def upload(client):
        artifacts = ArtifactService(services.environ(), client)
        await artifacts.upload("ours", workspace, [workspace / "file"], extra={"d/é": b"extra"})

    async def download(client):
        artifacts = ArtifactService(services.environ(), client)
        await artifacts.download((await artifacts.list_artifacts())[1], file := io.BytesIO(), 1000)
        await unpack(file, workspace / "returned", 1000)

    with_client(upload)
    script = """
    const { id, digest } = (await artifact.getArtifact("ours")).artifact;
    const got = await artifact.downloadArtifact(id, { path: "got", expectedHash: digest });
    if (got.digestMismatch) throw new Error("the digest differs");
    await artifact.uploadArtifact("theirs", ["got/file", "got/d", "got/d/é"], "got");
    """
    official(script, job="job-2")
    with_client(download)
    contents = [(workspace / "returned" / name).read_text() for name in ("file", "d/é")]
    assert contents == ["content", "extra"]


@pytest.mark.toolkit
@pytest.mark.parametrize("version", [1, 2])
def test_the_official_cache_client_restores_its_archive_after_we_carried_it(
    official, services, workspace, version
):
    """Our entries are zips under another version, so only the transfers can be compared."""

    async def copy_entry(client):
        cache = CacheService.from_environ(services.environ(cache_version=version), client)
        await cache.download(await cache.find(["theirs"]), file := io.BytesIO(), 10**6)
        await cache.save("ours", file)

    official('await cache.saveCache(["file"], "theirs");', cache_version=version)
    their_version, services.cache["theirs"].scope = services.cache["theirs"].scope, VERSION
    with_client(copy_entry)
    services.cache["ours"].scope = their_version
    (workspace / "file").unlink()
    official('await cache.restoreCache(["file"], "ours");', cache_version=version)
    assert (workspace / "file").read_text() == "content"
