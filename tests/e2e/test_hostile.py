import os
import sys
import threading
import zlib

import pytest
from aiohttp import web

from tests.support.project import is_alive, wait_until


def limited(limit):
    return ["bash", "-c", f'ulimit {limit} && exec "$@"', "-"]


# A run that needed more would die of it. On macOS the limit cannot be set.
MEMORY_CAP = limited("-v 524288") if sys.platform == "linux" else []


def test_a_reader_that_does_not_read_holds_up_no_job(project):
    plan = "[{failure_mode: continue_on_error, parallel: [{id: loud, run: 'seq 400000; exit 9'}, {id: slow, timeout: 1, run: sleep 600}]}]"
    process = project.launch(plan)
    wait_until((project / "ci-parallel-results/results.json").exists)
    ran = project.finish(process)
    assert [failure["code"] for failure in ran.results["failures"]] == ["EXIT_CODE", "TIMEOUT"]
    lines = "".join(f"{n}\n" for n in range(1, 400001))
    assert ((ran.directory / "logs/step_1.loud.log").read_text() == lines, lines in ran.stderr) == (
        True,
        True,
    )


def test_a_reader_that_goes_away_or_does_not_block_breaks_nothing(project):
    process = project.launch("[{run: seq 100000}]")
    process.stderr.close()
    assert process.wait() == 0
    process.stdin.close()
    process.stdout.close()

    ours, theirs = os.pipe()
    os.set_blocking(theirs, False)
    process = project.launch("[{run: 'seq 100000; touch printed'}]", stderr=theirs)
    os.close(theirs)
    wait_until((project / "printed").exists)
    threading.Event().wait(0.3)
    with open(ours, "rb") as pipe:
        assert b"\n100000\n" in pipe.read()
    assert project.finish(process).code == 0


@pytest.mark.slow
def test_more_output_than_there_is_memory(project):
    ran = project.run(
        """
        - id: g
          steps: [{id: big, run: "echo first; head -c 600000000 /dev/zero | tr '\\\\0' x; echo; echo last"}]
        - {id: size, run: "wc -c < {{ step.g.file }}"}
        - {id: read, tolerate: 1, run: "echo {{ step.g.response }}"}
        """,
        prefix=MEMORY_CAP,
    )
    for result in (ran["g"], ran["g"]["steps"]["big"]):
        assert (result["response"][:7], result["response"][-6:], result["truncated"]) == (
            "first\nx",
            "x\nlast",
            True,
        )
        assert (ran.directory / result["log_file"]).stat().st_size == 600_000_012
    assert (
        int(ran["size"]["response"]),
        "past the 64 MiB" in ran.error,
        len(ran.stderr) < 3e6,
    ) == (600_000_012, True, True)
    (ran.directory / "logs/g.big.log").unlink()


def test_long_texts_are_cut_in_the_files_and_whole_in_templates(project):
    ran = project.run("""
        - {id: list, run: "printf '[\\"%s\\"]' $(head -c 2000000 /dev/zero | tr '\\\\0' x)"}
        - {id: each, for_each: {range: 3}, run: "head -c 500000 /dev/zero | tr '\\\\0' y"}
        - {id: sizes, run: "echo {{ step.list.output.0 | length }} {{ step.each.response | length }}", stdin: "{{ step.list.response }}"}
    """)
    assert (ran["sizes"]["response"], "left out" in ran["list"]["output"][0]) == (
        "2000000 1500019",
        True,
    )
    assert (ran["each"]["truncated"], (ran.directory / ran["each"]["log_file"]).stat().st_size) == (
        True,
        1500019,
    )
    assert max(map(len, (ran.directory / "turn-log.jsonl").read_bytes().splitlines())) < 2**20


def test_bytes_that_are_not_text(project):
    ran = project.run(
        r"""[{run: "printf 'a\\377\\0b'"}, {run: "printf '\\303'; sleep 0.1; printf '\\251\\r\\n'"}]"""
    )
    assert [step["response"] for step in ran.results["steps"].values()] == ["a\ufffd\0b", "é"]
    assert (ran.directory / "logs/step_1.log").read_bytes() == b"a\xff\0b"


@pytest.mark.parametrize(
    "job",
    ["head -c 300000 /dev/zero", "head -c 30000 /dev/zero"],
    ids=["a log", "the turn log"],
)
def test_a_write_that_fails_stops_the_run(project, job):
    plan = [
        {
            "parallel": [
                {"run": "echo $$ > pids; sleep 600"},
                {"run": f"until [ -s pids ]; do sleep 0.01; done; {job}"},
            ]
        }
    ]
    ran = project.run(plan, prefix=limited("-f 100"), env={"COVERAGE_PROCESS_CONFIG": ""})
    assert (ran.code, "file too large" in ran.stderr, is_alive(project.pids()[0])) == (
        1,
        True,
        False,
    )
    assert (
        not (ran.directory / "results.json").exists()
        or ran.results["error"]["code"] == "OUTPUT_ERROR"
    )
    assert [path.name for path in ran.directory.glob(".*")] == [".gitignore"]


def test_an_output_directory_that_is_not_usable(project):
    ran = project.run("[{run: touch ran}]", "--output-dir", "plan.yml/out")
    assert (
        ran.code,
        "cannot write to the output directory" in ran.stderr,
        (project / "ran").exists(),
    ) == (2, True, False)


def test_an_output_directory_that_a_job_removes(project):
    ran = project.run(
        "[{run: rm -r ci-parallel-results}, {run: echo a; sleep 600}]", "--progress", "none"
    )
    assert (ran.code, "error: cannot write" in ran.stderr) == (1, True)


def alias_bomb():
    levels = [f"x-{n}: &a{n} [{', '.join([f'*a{n - 1}'] * 9)}]" for n in range(1, 10)]
    return "\n".join(["x-0: &a0 [x]", *levels, "steps: [{for_each: *a9, run: x}]"])


@pytest.mark.parametrize(
    ("plan", "said"),
    [
        (alias_bomb(), "more than 1,000,000 nodes"),
        ("[" * 10_000 + "]" * 10_000, "levels deep"),
        ("[{steps: " * 18 + "[{run: x}]" + "}]" * 18, "nested more than 16"),
        ("[{plan: plan.yml}]", "cycle"),
        ("[{plan: level1.yml}]", "with its sub-plans written out"),
        ("[{for_each: {range: 10000000000}, run: x}]", "past the limit"),
    ],
    ids=lambda text: text[:20],
)
def test_a_plan_that_would_exhaust_us_is_refused(project, plan, said):
    for level in range(1, 12):
        project.write(
            f"level{level}.yml",
            [{"plan": f"level{level + 1}.yml"} if level < 11 else {"run": "x"}] * 9,
        )
    ran = project.run(plan, prefix=MEMORY_CAP)
    assert (ran.code, said in ran.stderr) == (2, True)


@pytest.mark.slow
@pytest.mark.parametrize("is_compressed", [False, True])
def test_a_reply_without_end_is_refused(project, serve, is_compressed):
    async def flood(seen):
        response = web.StreamResponse(headers={"content-encoding": "gzip"} if is_compressed else {})
        await response.prepare(seen.request)
        packer, block = zlib.compressobj(wbits=31), bytes(2**22)
        for _ in range(250):
            await response.write(
                packer.compress(block) + packer.flush(zlib.Z_FULL_FLUSH) if is_compressed else block
            )
        return response

    ran = project.run([{"http": serve(flood).url}], prefix=MEMORY_CAP)
    assert (ran.only["error"]["code"], ran.only["attempts"]) == ("TOO_LARGE", 1)


def test_nothing_is_written_or_read_outside_its_directory(project):
    (project / "link").symlink_to(project.path.parent)
    items = ["../../x", "/tmp/x", "link/x", ".git/hooks/x", "x" * 10_000, "", "a\0b"]
    plan = [
        {"for_each": items, "tolerate": "all", "run": "touch ran; echo a", "save_to": "{{ item }}"},
        {"tolerate": 1, "run": "echo {{ '../x' | read }}"},
        {"id": "i" * 200, "for_each": items[:5], "run": "echo a"},
    ]
    ran = project.run(plan)
    assert [failure["code"] for failure in ran.results["failures"]] == ["TEMPLATE_ERROR"] * 8
    assert (sorted(os.listdir(project.path.parent)), (project / "ran").exists()) == (
        ["tmp", "work"],
        False,
    )
    assert len(os.listdir(ran.directory / "logs")) == 5
    assert project.run([{"id": "../../x", "run": "echo a"}]).code == 2


@pytest.mark.slow
def test_a_limit_that_open_files_cannot_bear(project):
    plan = "[{for_each: {range: 300}, max_parallel: 512, run: sleep 0.5}]"
    refused = project.run(plan, "--max-parallel-ceiling", 512, prefix=limited("-n 256"))
    assert (refused.code, "open files, but the limit is 256" in refused.stderr) == (2, True)
    assert project.run(plan, "--max-parallel-ceiling", 512, prefix=limited("-S -n 256")).code == 0


def test_a_job_that_clears_out_the_temporary_directory(project):
    ran = project.run("""
        - {id: long, for_each: [1, 2], run: seq 50000}
        - {id: wipe, run: 'seq 50000; rm -rf "$TMPDIR"/ci-parallel-*'}
        - {id: next, run: 'echo a=1 >> "$GITHUB_OUTPUT"'}
        - {id: read, run: "echo {{ step.long.response }}"}
    """)
    assert (ran["next"]["outputs"], ran["read"]["error"]["code"]) == ({"a": "1"}, "OUTPUT_ERROR")
    assert (ran.directory / "logs/wipe.log").read_text().endswith("50000\n")
