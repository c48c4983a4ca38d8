"""The cases. Ours is always the whole installed command, with the turn log and results on.

microsoft/conductor is not measured: it installs from GitHub, and PyPI's `conductor-cli` is another
project.
"""

import argparse
import heapq
import os
import platform
import random
import shutil
import subprocess
import sys
from collections.abc import Iterator
from datetime import datetime
from typing import Any

from benchmarks.growth import growth
from benchmarks.less_work import affected, batches, cache, graph, shards
from benchmarks.measure import COMMAND, PEERS, Bench, Row, against, started_bench
from benchmarks.promptfoo import promptfoo
from benchmarks.set_up import install
from benchmarks.state import state
from benchmarks.worktrees import ONE_WORKTREE, make_repository

# The shortest cases run this many times as many rounds, because their medians move the most.
MORE_ROUNDS = 4
# The guards for 2,000 `echo` jobs, in a plan and with `each`.
MOST_OF_XARGS = 2.2
MOST_OF_GNU_PARALLEL = 0.6


def loop(count: int, limit: int, **job: Any) -> dict[str, Any]:
    return {"id": "each", "for_each": {"range": count}, "max_parallel": limit, **job}


def with_model(url: str, step: dict[str, Any]) -> dict[str, Any]:
    return {"runners": {"ai": {"type": "openai", "url": url, "model": "m"}}, "steps": [step]}


def seconds_between(start: str, end: str) -> float:
    return (datetime.fromisoformat(end) - datetime.fromisoformat(start)).total_seconds()


def commands(bench: Bench) -> Iterator[Row]:
    racers = {
        "`xargs -P8`": ["sh", "-c", "seq 2000 | xargs -P8 -I{} bash -c 'echo {}'"],
        "ci-parallel": bench.ours("echo", [loop(2000, 8, run="echo {{ item }}")]),
        "asyncio's subprocess API": [*PEERS, "subprocess", "2000", "8"],
    }
    if shutil.which("parallel"):
        racers["GNU parallel"] = ["sh", "-c", "seq 2000 | PARALLEL_SHELL=bash parallel -j8 echo {}"]
    samples = bench.race(*racers.values(), factor=MORE_ROUNDS)
    for name, sample in zip(racers, samples, strict=True):
        yield against(
            f"2,000 `echo N`, 8 at once: {name}",
            sample.seconds,
            samples[0].seconds,
            MOST_OF_XARGS if name == "ci-parallel" else None,
        )
    if "GNU parallel" in racers:
        what = "2,000 `echo N`, 8 at once: ci-parallel, against GNU parallel"
        yield against(what, samples[1].seconds, samples[-1].seconds, MOST_OF_GNU_PARALLEL)


def each(bench: Bench) -> Iterator[Row]:
    tools = {"`xargs -P8 -n1`": "xargs -P8 -n1", "`ci-parallel each -j8`": f"{COMMAND} each -j8"}
    if shutil.which("parallel"):
        tools["`parallel -k -j8`"] = "parallel -k -j8"
    pipelines = (["sh", "-c", f"seq 2000 | {tool} echo"] for tool in tools.values())
    samples = bench.race(*pipelines, factor=MORE_ROUNDS)
    for name, sample in zip(tools, samples, strict=True):
        most = MOST_OF_XARGS if "each" in name else None
        yield against(
            f"2,000 `echo N` with no shell: {name}", sample.seconds, samples[0].seconds, most
        )
    if "`parallel -k -j8`" in tools:
        what = "2,000 `echo N` with no shell: `ci-parallel each -j8`, against GNU parallel"
        yield against(what, samples[1].seconds, samples[-1].seconds, MOST_OF_GNU_PARALLEL)


def prompts(bench: Bench) -> Iterator[Row]:
    plan = with_model(bench.url, loop(10_000, 32, prompt="Say {{ item }}"))
    bare, ours = bench.race([*PEERS, "post", "10000", "32", bench.url], bench.ours("prompts", plan))
    yield against("10,000 prompts, 32 at once: a bare aiohttp loop", bare.seconds, bare.seconds)
    yield against("10,000 prompts: ci-parallel", ours.seconds, bare.seconds, 1.6)
    yield against(
        "10,000 prompts: the `openai` SDK (one round)",
        bench.once([*PEERS, "sdk", "10000", "32", bench.url]).seconds,
        bare.seconds,
    )


def requests(bench: Bench) -> Iterator[Row]:
    plans = [
        bench.ours(f"http{count}", [loop(count, 32, http=bench.url + "/{{ item }}")])
        for count in (10_000, 100_000)
    ]
    bare, ours, tenfold = bench.race([*PEERS, "get", "10000", "32", bench.url], *plans)
    yield against("10,000 GETs, 32 at once: a bare aiohttp loop", bare.seconds, bare.seconds)
    yield against("10,000 GETs: ci-parallel", ours.seconds, bare.seconds)
    yield against("100,000 GETs, against our 10,000", tenfold.seconds, ours.seconds, 11)
    yield Row(
        "100,000 GETs: peak memory", f"{tenfold.megabytes:.0f} MB", None, 250, tenfold.megabytes
    )


def schedule(bench: Bench) -> Iterator[Row]:
    waits = random.Random(1).choices(range(20, 401), k=300)
    lanes = [0.0] * 16
    for wait in waits:
        heapq.heapreplace(lanes, lanes[0] + wait / 1000)

    def span(results: Any) -> float:
        jobs = results["steps"]["each"]["results"]
        return seconds_between(jobs[0]["launched_at"], max(job["completed_at"] for job in jobs))

    plan = [{**loop(0, 16, http=bench.url + "/wait/{{ item }}"), "for_each": waits}]
    seconds = bench.median_of(bench.ours("schedule", plan), span)
    yield against(
        "300 requests of 20 to 400 ms, 16 at once, against the ideal", seconds, max(lanes), 1.03
    )


def start_up(bench: Bench) -> Iterator[Row]:
    imports = [sys.executable, "-c", "import click, yaml, asyncio, jsonschema"]
    plan = bench.ours("one", [{"run": "true"}])
    base, ours, version = bench.race(imports, plan, [COMMAND, "--version"], factor=MORE_ROUNDS)
    yield against("Importing click, yaml, asyncio and jsonschema", base.seconds, base.seconds)
    yield against("A one-step plan", ours.seconds, base.seconds, 1.3)
    yield against("`--version`", version.seconds, base.seconds)


def fail_fast(bench: Bench) -> Iterator[Row]:
    def delay(results: Any) -> float:
        group = results["steps"]["each"]
        return 1000 * seconds_between(group["results"][31]["completed_at"], group["completed_at"])

    plan = [loop(32, 32, run="sleep {{ 0.5 if item == 31 else 60 }}; exit 1")]
    milliseconds = bench.median_of(bench.ours("fail", plan), delay, expected=1)
    yield Row(
        "First failure to all 31 sleeping siblings gone",
        f"{milliseconds:.0f} ms",
        None,
        100,
        milliseconds,
    )


def validate(bench: Bench) -> Iterator[Row]:
    def chain(count: int) -> list[str]:
        steps = [
            {
                "id": f"s{n}",
                "run": f"echo {{{{ step.s{n - 1}.response | upper }}}}" if n else "echo",
            }
            for n in range(count)
        ]
        return bench.ours(f"chain{count}", steps, "validate")

    small, large = bench.race(chain(200), chain(2000))
    yield against("`validate` on 2,000 steps, against 200", large.seconds, small.seconds, 11)


def rate_limit(bench: Bench) -> Iterator[Row]:
    plan = with_model(bench.url + "/limited", loop(300, 32, prompt="Say {{ item }}"))
    seconds = bench.once(bench.ours("limited", plan)).seconds
    yield against(
        "300 prompts where the 21st in a second gets 429, against 15 s (one round)",
        seconds,
        15,
        1.3,
    )


def output(bench: Bench) -> Iterator[Row]:
    scripts = {
        "One job prints 500 MB": {"run": "head -c 500000000 < <(yes)"},
        "One job prints a 50 MB line": {"run": "head -c 50000000 /dev/zero | tr '\\0' x"},
        "500 jobs print 1 MB each": loop(500, 4, run="head -c 1000000 /dev/zero | tr '\\0' x"),
    }
    for what, step in scripts.items():
        megabytes = bench.once(bench.ours("loud", [step])).megabytes
        yield Row(f"{what}: peak memory (one round)", f"{megabytes:.0f} MB", None, 100, megabytes)


def signal(bench: Bench) -> Iterator[Row]:
    stubborn = "trap '' TERM; sleep 60"
    plan = [{"run": f"trap '' TERM; kill $PPID; {stubborn}"}, {"if": "always()", "run": stubborn}]
    seconds = bench.once(bench.ours("signal", plan), expected=143).seconds
    yield Row(
        "A whole run, stopped at once, whose job and clean-up ignore TERM (one round)",
        f"{seconds:.2f} s",
        None,
        7,
        seconds,
    )


def large_signal(bench: Bench) -> Iterator[Row]:
    directory = bench.directory / "ci-parallel-results"
    job = f"trap 'touch {directory}/termed; exit' TERM; touch {directory}/running; sleep 100 & wait"
    tidy = {"if": "always()", "run": f"touch {directory}/tidied"}
    for count in (100_000, 200_000, 1_000_000):
        plan = [loop(count, 1, run=job), tidy]
        for way, command in (
            ("command", bench.ours("large", plan)),
            ("action", bench.as_action("large", plan)),
        ):
            shutil.rmtree(directory, ignore_errors=True)
            seconds = bench.once(command, expected=130, interrupt_at=directory / "running").seconds
            signalled, termed, *_ = (
                (directory / name).stat().st_mtime
                for name in ("running", "termed", "tidied", "results.json")
            )
            figure = f"{seconds:.2f} s; TERM after {1000 * (termed - signalled):.0f} ms"
            yield Row(
                f"SIGINT to exit at {count:,} items, by the {way} (one round)",
                figure,
                None,
                7,
                seconds,
            )


def secrets(bench: Bench) -> Iterator[Row]:
    jobs = {
        "`::add-mask::`": {"run": "echo ::add-mask::secret-{{ item }}; echo secret-{{ item }}"},
        "a secret in `env`": {"env": {"CACHE_KEY": "secret-{{ item }}"}, "run": "echo $CACHE_KEY"},
    }
    for what, job in jobs.items():
        few, many = bench.race(
            *(bench.ours(f"secrets{n}", [loop(n, 8, **job)]) for n in (100, 1000))
        )
        yield against(f"1,000 jobs with {what} each, against 100", many.seconds, few.seconds, 11)


def long_replies(bench: Bench) -> Iterator[Row]:
    plan = with_model(bench.url + "/long", loop(10_000, 32, prompt="Say {{ item }}"))
    for way, command in (
        ("command", bench.ours("long", plan)),
        ("action", bench.as_action("long", plan)),
    ):
        megabytes = bench.once(command).megabytes
        what = f"10,000 replies of 50 KB, by the {way}: peak memory (one round)"
        yield Row(what, f"{megabytes:.0f} MB", None, 200, megabytes)


def worktrees(bench: Bench) -> Iterator[Row]:
    bench = bench._replace(directory=bench.directory / "large")
    make_repository(bench.directory, 5000)
    xargs = ["sh", "-c", 'seq 0 31 | xargs -P4 -n1 sh -c "$0" -', ONE_WORKTREE]
    plan = [loop(32, 4, worktree=True, run="echo {{ item }} >> 0/{{ item }}.txt")]
    base, ours = bench.race(xargs, bench.ours("worktrees", plan))
    what = "32 worktrees of 5,000 files, 4 at once"
    yield against(f"{what}: git under `xargs`", base.seconds, base.seconds)
    yield against(f"{what}: ci-parallel", ours.seconds, base.seconds, 1.3)


def bisection(bench: Bench) -> Iterator[Row]:
    bench = bench._replace(directory=bench.directory / "small")
    make_repository(bench.directory, 1)
    counts = []
    for bad in (0, 31, 63):
        check = f"echo >> {bench.directory.parent}/checks-{bad}; test ! -e new-{bad}"
        edits = loop(64, 4, worktree=True, run="touch new-{{ item }}")
        apply = {"apply": {"from": "each", "check": check}, "tolerate": 1}
        bench.once(bench.ours("bisection", [edits, apply]))
        subprocess.run(["git", "clean", "-fq"], cwd=bench.directory, check=True)
        counts.append(len((bench.directory.parent / f"checks-{bad}").read_text()))
    what = "One bad patch among 64 (the first, the 32nd or the last): runs of `check`"
    yield Row(what, f"at most {max(counts)}", None, 16, max(counts))


CASES = {
    case.__name__: case
    for case in (
        commands,
        each,
        prompts,
        promptfoo,
        requests,
        schedule,
        start_up,
        install,
        fail_fast,
        validate,
        rate_limit,
        output,
        signal,
        large_signal,
        secrets,
        long_replies,
        worktrees,
        bisection,
        cache,
        affected,
        graph,
        shards,
        state,
        batches,
        growth,
    )
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=", ".join(CASES))
    arguments = parser.parse_args()
    if unknown := set(arguments.cases) - CASES.keys():
        parser.error(f"there is no case {unknown.pop()}")
    print(
        f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, "
        f"Python {platform.python_version()}\n"
    )
    print("| Work | Median | Ratio | Target |\n|---|--:|--:|---|")
    with started_bench(arguments.rounds) as bench:
        for name in arguments.cases or CASES:
            for row in CASES[name](bench):
                print(row, flush=True)


if __name__ == "__main__":
    main()
