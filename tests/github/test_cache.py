import asyncio
import io
import math
import random

import pytest
from aiohttp import web

from ci_parallel.github.cache import CacheService, Saving
from ci_parallel.github.service import BLOCK_BYTES, Patience, ServiceError
from ci_parallel.system.http.client import HttpClient
from tests.support.actions_services import SIGNATURE, token_for
from tests.support.server import hang_up, in_turn, never, status

BRIEF = Patience(answer=30, block=30, waits=(0.001, 0.001), total_wait=5)


@pytest.fixture
def run():
    with asyncio.Runner() as runner:
        yield runner.run


@pytest.fixture
def connect(run, monkeypatch):
    client = HttpClient({})

    def connect(environ, patience=BRIEF):
        monkeypatch.setattr("ci_parallel.github.cache.PATIENCE", patience)
        return CacheService.from_environ(environ, client)

    yield connect
    run(client.close())


@pytest.fixture(params=[1, 2], ids=["v1", "v2"])
def environ(request, services):
    return services.environ(cache_version=request.param)


@pytest.fixture
def cache(connect, environ):
    return connect(environ)


async def restore(cache, *keys, most_bytes=10**8):
    found = await cache.find(keys)
    await cache.download(found, file := io.BytesIO(b"what was here before"), most_bytes)
    return file.read()


@pytest.mark.parametrize("size", [0, 5, BLOCK_BYTES + 1])
def test_what_was_saved_is_restored(run, cache, size):
    content = random.Random(0).randbytes(size)
    assert run(cache.save("a key/é&+", io.BytesIO(content))) is Saving.SAVED
    assert run(restore(cache, "a key/é&+")) == content


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        (["run-1"], "run-1"),
        (["run-"], "run-2"),
        (["run-3"], "run-34"),
        (["none", "run-1", "run-2"], "run-1"),
        (["none"], None),
        (["reserved"], None),
        (["official"], None),
    ],
)
def test_a_look_up_takes_an_exact_match_and_else_the_newest_with_the_prefix(
    run, cache, services, keys, expected
):
    for key in ("run-1", "run-12", "run-34", "run-2"):
        services.plant_entry(key, b"x")
    services.plant_entry("reserved", None)
    services.plant_entry("official", b"x", version="0" * 64)
    found = run(cache.find(keys))
    assert (found and found.key) == expected
    assert "sig" not in repr(found)


def test_the_first_writer_wins(run, connect, environ, services):
    async def race():
        files = [io.BytesIO(b"%d" % number) for number in range(8)]
        return await asyncio.gather(*(connect(environ).save("key", file) for file in files))

    savings = run(race())
    assert (savings.count(Saving.SAVED), savings.count(Saving.TAKEN)) == (1, 7)
    assert services.cache["key"].content == b"%d" % savings.index(Saving.SAVED)


def test_an_entry_may_become_visible_late(run, cache, services):
    services.hidden_look_ups = 1
    run(cache.save("key", io.BytesIO(b"x")))
    assert [bool(run(cache.find(["key"]))) for _ in range(2)] == [False, True]


def test_a_read_only_token_is_asked_once_and_still_reads(run, cache, services):
    services.is_read_only = True
    services.plant_entry("old", b"x")
    assert [run(cache.save(key, io.BytesIO())) for key in "ab"] == [Saving.DENIED] * 2
    assert (len(services.server.seen), cache.may_write) == (1, False)
    assert run(restore(cache, "old")) == b"x"


def test_an_unreadable_cache_can_still_be_written(run, cache, services):
    services.is_unreadable = True
    with pytest.raises(ServiceError, match="403 cache read denied"):
        run(cache.find(["key"]))
    assert run(cache.save("key", io.BytesIO(b"x"))) is Saving.SAVED


@pytest.mark.parametrize(
    ("mode", "reads", "writes"),
    [
        ("read", True, False),
        (" Write-Only ", False, True),
        ("none", False, False),
        ("write", True, True),
        ("a later mode", True, True),
    ],
)
def test_the_mode_is_obeyed(run, connect, services, mode, reads, writes):
    services.plant_entry("old", b"x")
    cache = connect({**services.environ(), "ACTIONS_CACHE_MODE": mode})
    assert bool(run(cache.find(["old"]))) == reads
    assert run(cache.save("new", io.BytesIO())) is (Saving.SAVED if writes else Saving.DENIED)


@pytest.mark.parametrize(
    ("changes", "path"),
    [
        ({}, "/twirp/"),
        ({"ACTIONS_CACHE_SERVICE_V2": ""}, "/twirp/"),
        ({"ACTIONS_CACHE_SERVICE_V2": "", "GITHUB_SERVER_URL": "https://a.ghe.com"}, "/twirp/"),
        ({"ACT": "true"}, "/twirp/"),
        ({"ACTIONS_CACHE_SERVICE_V2": "", "ACT": "true"}, "/v1-prefix/"),
        ({"GITHUB_SERVER_URL": "https://git.example.com"}, "/v1-prefix/"),
    ],
)
def test_the_version_follows_the_server(run, connect, services, changes, path):
    run(connect({**services.environ(), **changes}).find(["key"]))
    assert services.server.paths[0].startswith(path)


@pytest.mark.parametrize("missing", ["ACTIONS_RUNTIME_TOKEN", "ACTIONS_RESULTS_URL"])
def test_a_step_may_have_no_service(connect, services, missing):
    assert connect({**services.environ(), missing: ""}) is None


@pytest.mark.parametrize("keys", [[], [""], ["a,b"], ["k" * 513], list("abcdefghijk")])
def test_a_key_that_github_would_refuse_is_not_sent(run, cache, services, keys):
    with pytest.raises(ServiceError, match="key"):
        run(cache.find(keys))
    assert services.server.seen == []


@pytest.mark.parametrize(
    ("outage", "said", "requests"),
    [("throttled", "429 slow down", 1), ("unavailable", "503", 3), ("drops", "broke", None)],
)
def test_an_outage_is_waited_for_once(run, cache, services, outage, said, requests):
    services.cache_outage = outage
    with pytest.raises(ServiceError, match=said):
        run(cache.find(["key"]))
    sent = len(services.server.seen)
    with pytest.raises(ServiceError, match=said):
        run(cache.save("key", io.BytesIO()))
    assert len(services.server.seen) == (requests or sent)


def test_a_service_that_hangs_is_waited_for_once(run, connect, environ, services):
    services.cache_outage = "hangs"
    cache = connect(environ, Patience(0.05, 0.05, (1, 1), 5))
    for request in (cache.find(["key"]), cache.save("key", io.BytesIO())):
        with pytest.raises(ServiceError, match=r"(URL|look-up) got no answer in 0\.05s"):
            run(request)


def test_the_service_is_asked_again_long_after_an_outage(run, cache, services, monkeypatch):
    monkeypatch.setattr("ci_parallel.github.service._OUTAGE_SECONDS", 0)
    services.cache_outage = "throttled"
    with pytest.raises(ServiceError):
        run(cache.find(["key"]))
    services.cache_outage = None
    assert run(cache.save("key", io.BytesIO())) is Saving.SAVED


def test_a_service_that_is_not_listening_is_an_error(run, connect, services, closed_port):
    cache = connect(
        {**services.environ(), "ACTIONS_RESULTS_URL": f"http://127.0.0.1:{closed_port}"}
    )
    with pytest.raises(ServiceError, match="connection refused"):
        run(cache.save("key", io.BytesIO()))


def test_a_short_throttle_is_waited_out(run, cache, services):
    services.server.handler = in_turn(status(429, retry_after=0.01), services.handle)
    assert run(cache.save("key", io.BytesIO())) is Saving.SAVED


def test_a_reservation_is_not_sent_twice_when_its_connection_breaks(run, cache, services):
    services.server.handler = in_turn(hang_up, services.handle)
    with pytest.raises(ServiceError, match="broke"):
        run(cache.save("key", io.BytesIO()))
    assert len(services.server.seen) == 1


def test_a_cut_download_starts_again(run, cache, services):
    services.plant_entry("key", b"0123456789")
    services.cut_downloads = 2
    assert run(restore(cache, "key")) == b"0123456789"


def test_an_entry_that_cannot_be_downloaded_does_not_prevent_saving(run, cache, services):
    services.plant_entry("key", b"0123456789")
    services.cut_downloads = math.inf
    with pytest.raises(ServiceError, match="broke before the reply was complete"):
        run(restore(cache, "key"))
    assert run(cache.save("new", io.BytesIO())) is Saving.SAVED


def test_a_download_has_a_size_limit(run, cache, services):
    services.plant_entry("key", b"x" * 1001)
    assert len(run(restore(cache, "key", most_bytes=1001))) == 1001
    with pytest.raises(ServiceError, match="over the limit of 1,000 bytes"):
        run(restore(cache, "key", most_bytes=1000))


async def trickle(seen):
    response = web.StreamResponse()
    await response.prepare(seen.request)
    while True:
        await response.write(b"x")
        await asyncio.sleep(0.005)


@pytest.mark.parametrize("answer", [never, trickle])
def test_a_download_that_stalls_ends(run, connect, services, answer):
    services.plant_entry("key", b"x")
    found = run(connect(services.environ()).find(["key"]))
    services.server.handler = answer
    cache = connect(services.environ(), Patience(0.05, 0.05, (), 0))
    with pytest.raises(ServiceError, match="the download stalled"):
        run(cache.download(found, io.BytesIO(), 10**6))


def test_a_file_that_cannot_be_used_is_an_error(run, cache, services, tmp_path):
    services.plant_entry("key", b"x")
    with (tmp_path / "file").open("wb") as file, pytest.raises(ServiceError, match="cannot read"):
        run(cache.save("new", file))
    with (tmp_path / "file").open("rb") as file, pytest.raises(ServiceError, match="cannot store"):
        run(cache.download(run(cache.find(["key"])), file, 10))


@pytest.mark.parametrize(
    ("answers", "said"),
    [
        (["<html>"], "not in the form that we know"),
        ([[]], "not in the form that we know"),
        ([{"ok": True, "signed_upload_url": 7}], "not in the form that we know"),
        ([{}], "CreateCacheEntry was not accepted$"),
        ([{"ok": False, "message": "over\nquota"}], "was not accepted: over quota$"),
        ([{"ok": True, "signed_upload_url": f"ftp://blob?{SIGNATURE}"}], "no valid URL"),
        ([status(400, {"msg": f"bad {token_for()}"})], r"400 bad \*\*\*$"),
        ([None, status(403, {"message": f"at http://blob/?{SIGNATURE}"})], r"403 at \*\*\*$"),
        ([None, None, {"ok": False}], "FinalizeCacheEntryUpload was not accepted"),
    ],
)
def test_a_bad_reply_is_an_error_without_secrets(run, connect, services, answers, said):
    services.server.handler = in_turn(
        *(services.handle if answer is None else answer for answer in answers)
    )
    with pytest.raises(ServiceError, match=said) as raised:
        run(connect(services.environ()).save("key", io.BytesIO(b"x")))
    assert SIGNATURE not in str(raised.value)


def test_an_entry_that_has_gone_is_an_error(run, cache, services):
    services.plant_entry("key", b"x")
    services.server.handler = in_turn(services.handle, status(404))
    with pytest.raises(ServiceError, match=r"^the download was answered with 404$"):
        run(restore(cache, "key"))


def test_a_service_url_that_is_no_url_is_an_error(run, connect, environ):
    cache = connect({**environ, "ACTIONS_RESULTS_URL": "nowhere", "ACTIONS_CACHE_URL": "nowhere"})
    with pytest.raises(ServiceError, match=r"not an HTTP URL|does not start with http"):
        run(cache.find(["key"]))
