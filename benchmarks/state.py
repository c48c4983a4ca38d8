"""The action's memory while it saves and restores a large task cache.

Run as a module, this is the cache service for that: it keeps its entries in the given directory.
"""

import asyncio
import shutil
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from aiohttp import web

from benchmarks.measure import Bench, Row

_MOST_MEGABYTES = 150
# Each shape is 500 MB: the number of files, and the bytes in each.
_SHAPES = ((1, 500_000_000), (20_000, 25_000))


def state(bench: Bench) -> Iterator[Row]:
    for count, size in _SHAPES:
        machine = bench._replace(directory=bench.directory / "machine")
        # Random bytes do not compress, so all of them cross the wire.
        build = (
            f"echo >> ../builds; mkdir dist; head -c {count * size} /dev/urandom"
            f" | split -a 4 -b {size} - dist/"
        )
        plan = [{"run": build, "cache": {"inputs": "source", "outputs": "dist"}}]
        with _cache_service(bench.directory / "entries") as url:
            for run_id, verb in enumerate(("Saving", "Restoring"), start=1):
                machine.directory.mkdir()
                (machine.directory / "source").write_text("source")
                given = [
                    "env",
                    "ACTIONS_RUNTIME_TOKEN=benchmark-token",
                    f"ACTIONS_RESULTS_URL={url}",
                    f"GITHUB_RUN_ID={run_id}",
                ]
                sample = machine.once([*given, *machine.as_action("state", plan)])
                sizes = [path.stat().st_size for path in (machine.directory / "dist").iterdir()]
                assert sizes == [size] * count
                shutil.rmtree(machine.directory)
                files = "one file" if count == 1 else f"{count:,} files"
                yield Row(
                    f"{verb} a task cache of 500 MB in {files}: peak memory (one round)",
                    f"{sample.megabytes:.0f} MB, in {sample.seconds:.0f} s",
                    None,
                    _MOST_MEGABYTES,
                    sample.megabytes,
                )
        builds = bench.directory / "builds"
        assert builds.read_text() == "\n", "the second run did not restore the first run's outputs"
        builds.unlink()


@contextmanager
def _cache_service(directory: Path) -> Iterator[str]:
    directory.mkdir()
    command = [sys.executable, "-m", "benchmarks.state", str(directory)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield process.stdout.readline().strip()
        finally:
            process.terminate()
    shutil.rmtree(directory)


async def _serve(directory: Path) -> None:
    keys: list[str] = []

    async def call(request: web.Request) -> web.Response:
        fields, method = await request.json(), request.match_info["method"]
        if method == "CreateCacheEntry":
            keys.append(fields["key"])
            return web.json_response({"ok": True, "signed_upload_url": url_of(fields["key"])})
        if method == "FinalizeCacheEntryUpload":
            return web.json_response({"ok": True})
        for prefix in (fields["key"], *fields.get("restore_keys", ())):
            for key in reversed(keys):
                if key.startswith(prefix):
                    found = {"matched_key": key, "signed_download_url": url_of(key)}
                    return web.json_response({"ok": True, **found})
        return web.json_response({"ok": False})

    def url_of(key: str) -> str:
        return f"{url}/blob/{keys.index(key)}?sig=none"

    async def put(request: web.Request) -> web.Response:
        if request.query.get("comp") != "blocklist":
            with (directory / request.match_info["number"]).open("ab") as file:
                async for chunk in request.content.iter_any():
                    file.write(chunk)
        return web.Response(status=201)

    app = web.Application()
    app.router.add_post("/twirp/{service}/{method}", call)
    app.router.add_put(r"/blob/{number:\d+}", put)
    app.router.add_static("/blob", directory)
    runner = web.AppRunner(app, access_log=None)
    await runner.setup()
    await web.TCPSite(runner, "127.0.0.1", 0).start()
    url = f"http://127.0.0.1:{runner.addresses[0][1]}"
    print(url, flush=True)
    await asyncio.Event().wait()


if __name__ == "__main__":
    asyncio.run(_serve(Path(sys.argv[1])))
