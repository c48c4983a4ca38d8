"""The cache beside wireit and turbo, loops with `after`, and shards by time."""

import json
import random
import shutil
import statistics
import subprocess
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from benchmarks.measure import Bench, Row, against
from ci_parallel.features.shards.timings import pack

_NAMES = [f"p{number}" for number in range(200)]
_BUILD = "mkdir -p dist && cp src/* dist"
_PEERS = {"wireit": "0.15.0", "turbo": "2.11.14"}
_QUIET = [
    "env",
    "TURBO_TELEMETRY_DISABLED=1",
    "DO_NOT_TRACK=1",
    "TURBO_NO_UPDATE_NOTIFIER=1",
    "npm_config_update_notifier=false",
]


def _write(path: Path, content: Any) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def _monorepo(bench: Bench, name: str, root: dict[str, Any], package: dict[str, Any]) -> Bench:
    """Each package has five small sources, and as many outputs."""
    directory = bench.directory / name
    for package_name in _NAMES:
        _write(
            directory / f"packages/{package_name}/package.json", {"name": package_name, **package}
        )
        for number in range(5):
            _write(
                directory / f"packages/{package_name}/src/{number}.js",
                f"// {package_name} {number}\n" * 100,
            )
    _write(directory / "package.json", {"name": "root", "workspaces": ["packages/*"], **root})
    _write(directory / ".gitignore", "dist\nnode_modules\n.turbo\n.wireit\nprinted\n")
    subprocess.run(["git", "init", "-q"], cwd=directory, check=True)
    if name in _PEERS:
        install = ["npm", "install", "--silent", "--no-audit", f"{name}@{_PEERS[name]}"]
        subprocess.run([*_QUIET, *install], cwd=directory, check=True)
    return bench._replace(directory=directory)


def _contenders(bench: Bench) -> dict[str, tuple[Bench, list[str]]]:
    task = {"command": _BUILD, "files": ["src/**"], "output": ["dist/**"]}
    everything = {"dependencies": [f"./packages/{name}:build" for name in _NAMES]}
    root, package = (
        {"scripts": {"build": "wireit"}, "wireit": {"build": build}} for build in (everything, task)
    )
    wireit = _monorepo(bench, "wireit", root, package)
    turbo = _monorepo(
        bench, "turbo", {"packageManager": "npm@10.0.0"}, {"scripts": {"build": _BUILD}}
    )
    tasks = {"build": {"inputs": ["src/**"], "outputs": ["dist/**"]}}
    _write(turbo.directory / "turbo.json", {"tasks": tasks})
    ours = _monorepo(bench, "ours", {}, {})
    step = {
        "for_each": {"glob": "packages/*"},
        "working_directory": "{{ item }}",
        "run": _BUILD,
        "cache": {"inputs": "{{ item }}/src/**", "outputs": "{{ item }}/dist"},
    }
    return {
        "wireit": (wireit, [*_QUIET, "npm", "run", "build"]),
        "turbo": (turbo, [*_QUIET, "node_modules/.bin/turbo", "run", "build", "--no-daemon"]),
        "ci-parallel": (ours, ours.ours("build", [step])),
    }


def _from_clean(bench: Bench, command: list[str]) -> float:
    for directory in bench.directory.glob("packages/*/dist"):
        shutil.rmtree(directory)
    seconds = bench.once(command).seconds
    assert len(list(bench.directory.glob("packages/*/dist/*"))) == 5 * len(_NAMES)
    return seconds


def cache(bench: Bench) -> Iterator[Row]:
    if not shutil.which("npm"):
        yield Row("The cache", "needs npm")
        return
    contenders = _contenders(bench)
    # The first round fills the caches.
    rounds = [
        [_from_clean(*contender) for contender in contenders.values()]
        for _ in range(bench.rounds + 1)
    ]
    medians = list(map(statistics.median, zip(*rounds[1:], strict=True)))
    for name, seconds in zip(contenders, medians, strict=True):
        what = f"200 cached tasks, 1,000 files restored: {name} {_PEERS.get(name, '')}".strip()
        yield against(what, seconds, medians[0], None if name in _PEERS else 0.5)


def graph(bench: Bench) -> Iterator[Row]:
    def plan(count: int) -> list[str]:
        chance = random.Random(1)
        items = [
            {"name": at, "deps": chance.sample(range(at + 1, count), min(3, count - at - 1))}
            for at in range(count)
        ]
        loop = {"for_each": items, "key": "{{ item.name }}", "after": "{{ item.deps }}"}
        return bench.ours(f"graph{count}", [{**loop, "max_parallel": 8, "run": ["true"]}])

    few, many = bench.race(plan(1000), plan(10_000))
    what = "10,000 items that are each `after` three others, against 1,000"
    yield against(what, many.seconds, few.seconds, 11)


def _long_tailed(seed: int) -> list[int]:
    """A hundred durations in milliseconds."""
    chance = random.Random(seed)
    return [1 + round(chance.lognormvariate(4, 1.3)) for _ in range(100)]


def _against_best(durations: list[int], shares: list[list[int]]) -> float:
    """No split can beat the mean, the longest item, or the two shortest of the longest five."""
    longest = sorted(durations, reverse=True)
    best = max(sum(durations) / 4, longest[0], longest[3] + longest[4])
    return max(sum(durations[at] for at in share) for share in shares) / best


def shards(bench: Bench) -> Iterator[Row]:
    durations = _long_tailed(0)
    items = [[at, time / 1000] for at, time in enumerate(durations)]
    loop = {"id": "each", "for_each": items, "shard": True, "run": "sleep {{ item[1] }}"}
    command = bench.ours("shards", [loop])
    bench.once([*command, "--output-dir", "timed"])
    for how, options, most in (
        ("in turn", [], None),
        ("by `--timings`", ["--timings", "timed"], 1.05),
    ):
        shares = []
        for number in range(1, 5):
            bench.once([*command, "--shard", f"{number}/4", *options])
            results = json.loads(
                (bench.directory / "ci-parallel-results/results.json").read_bytes()
            )
            shares.append([job["index"] for job in results["steps"]["each"]["results"]])
        what = f"100 long-tailed jobs, 4 shards, {how}: the slowest against the best possible"
        yield Row(what, "", _against_best(durations, shares), most)
    worst = max(_against_best(suite, pack(suite, 4)) for suite in map(_long_tailed, range(1000)))
    yield Row("The same, computed: the worst of 1,000 such suites", "", worst, 1.05)


def batches(bench: Bench) -> Iterator[Row]:
    """The tests do nothing, so no suite makes our own share of the CPU time larger."""
    files, slots = [f"suite/test_{number:03}.py" for number in range(200)], 4
    (bench.directory / "suite").mkdir()
    for file in files:
        tests = (f"def test_{number}():\n    assert {number} >= 0\n" for number in range(10))
        (bench.directory / file).write_text("".join(tests))
    pytest = f"PYTEST_DISABLE_PLUGIN_AUTOLOAD=1 {sys.executable} -B -m pytest -q"
    step = {
        "for_each": {"glob": "suite/test_*.py"},
        "batch": "auto",
        "max_parallel": slots,
        "run": pytest + " {{ item }} --junitxml=reports/{{ loop.index }}.xml",
        "junit": "reports/{{ loop.index }}.xml",
    }
    commands = (
        f"{pytest} {' '.join(files[index::slots])} --junitxml=plain/{index}.xml &\n"
        for index in range(slots)
    )
    script = f"{''.join(commands)}for job in $(jobs -p); do wait $job || exit; done"
    plain, ours = bench.race(["bash", "-c", script], bench.ours("batches", [step]))
    what = f"CPU time of 200 test files with 2,000 tests, in {slots} processes"
    yield against(f"{what}: plain pytest", plain.cpu_seconds, plain.cpu_seconds)
    yield against(f"{what}: `batch: auto` and `junit`", ours.cpu_seconds, plain.cpu_seconds, 1.3)


def _changed_monorepo(bench: Bench, size: int) -> Bench:
    """Each package needs up to three earlier ones, and one of the last has changed."""
    directory, rng = bench.directory / f"packages-{size}", random.Random(0)
    for number in range(size):
        needs = {f"p{other}": "*" for other in rng.sample(range(number), min(3, number))}
        manifest = {"name": f"p{number}", "version": "1.0.0", "dependencies": needs}
        _write(directory / f"packages/p{number}/package.json", manifest)
        _write(directory / f"packages/p{number}/index.js", f"// {number}")
    root = {"name": "root", "workspaces": ["packages/*"], "packageManager": "npm@10.0.0"}
    _write(directory / "package.json", root)
    _write(directory / "turbo.json", {"tasks": {}})
    _write(directory / ".gitignore", "node_modules\n.turbo\nprinted\nplan.json\n")
    commit = "git add -A && git -c user.name=a -c user.email=a@example.com commit -qm work"
    script = (
        f"npm install --silent --no-audit turbo@{_PEERS['turbo']} && git init -qb main && {commit} "
        f"&& git checkout -qb work && echo >> packages/p{size * 9 // 10}/index.js && {commit}"
    )
    subprocess.run([*_QUIET, "sh", "-c", script], cwd=directory, check=True)
    return bench._replace(directory=directory)


def affected(bench: Bench) -> Iterator[Row]:
    """Lists the packages and finds the affected ones. No job runs."""
    plan = [{"for_each": {"packages": {"since": "main"}}, "if": "item.name == ''", "run": "true"}]
    turbo = [*_QUIET, "node_modules/.bin/turbo", "ls", "--affected"]
    small, large = (
        repository.race(repository.ours("plan", plan), turbo)
        for repository in (_changed_monorepo(bench, size) for size in (100, 1000))
    )
    what = "The affected among 1,000 packages"
    yield against(f"{what}, against 100", large[0].seconds, small[0].seconds, 13)
    yield against(
        f"{what}: `turbo ls --affected`, against ours", large[1].seconds, large[0].seconds
    )
