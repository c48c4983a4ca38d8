"""1,000 prompts beside promptfoo, in a network namespace that has only loopback."""

import json
import shutil
import subprocess
import sys
from collections.abc import Iterator

from benchmarks.measure import Bench, Row, against, started_bench

_VERSION = "0.126.0"
_COUNT, _LIMIT = 1000, 32
_ISOLATED = ["unshare", "--map-root-user", "--net", "sh", "-c", 'ip link set lo up && "$@"', "-"]
_QUIET = [f"PROMPTFOO_DISABLE_{what}=1" for what in ("TELEMETRY", "UPDATE", "SHARING")]


def promptfoo(bench: Bench) -> Iterator[Row]:
    directory = bench.directory / "promptfoo"
    options = ["--silent", "--no-audit", "--ignore-scripts", "--engine-strict"]
    install = ["npm", "install", *options, "--prefix", directory, f"promptfoo@{_VERSION}"]
    if not all(map(shutil.which, ("npm", "unshare", "ip"))) or any(
        subprocess.run(command).returncode for command in ([*_ISOLATED, "true"], install)
    ):
        yield Row("promptfoo", "needs Node.js 22.22, npm, `ip` and network namespaces")
        return
    program = directory / "node_modules/.bin/promptfoo"
    inside = [*_ISOLATED, sys.executable, "-m", __name__, program, str(bench.rounds)]
    ours, theirs = json.loads(subprocess.check_output(inside))
    what = f"{_COUNT:,} prompts, {_LIMIT} at once"
    yield against(f"{what}: ci-parallel", ours, ours)
    yield against(f"{what}: promptfoo {_VERSION}", theirs, ours)


def _race(bench: Bench, program: str) -> list[float]:
    step = {"for_each": {"range": _COUNT}, "max_parallel": _LIMIT, "prompt": "Say {{ item }}"}
    plan = {"runners": {"ai": {"type": "openai", "url": bench.url, "model": "m"}}, "steps": [step]}
    config = {
        "prompts": ["Say {{item}}"],
        "providers": [{"id": "openai:chat:m", "config": {"apiBaseUrl": bench.url, "apiKey": "x"}}],
        "tests": [{"vars": {"item": str(number)}} for number in range(_COUNT)],
    }
    (bench.directory / "config.json").write_text(json.dumps(config))
    theirs = ["env", *_QUIET, f"HOME={bench.directory}", program, "eval", "-c", "config.json"]
    theirs += ["-j", str(_LIMIT), "-o", "out.json", "--no-cache", "--no-table", "--no-progress-bar"]
    samples = bench.race(bench.ours("prompts", plan), theirs)
    stats = json.loads((bench.directory / "out.json").read_bytes())["results"]["stats"]
    assert stats["successes"] == _COUNT, stats
    return [sample.seconds for sample in samples]


if __name__ == "__main__":
    with started_bench(int(sys.argv[2])) as isolated:
        print(json.dumps(_race(isolated, sys.argv[1])))
