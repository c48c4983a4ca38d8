import json
import os
import pty
import re
import subprocess
from contextlib import suppress

import pytest
from jsonschema import Draft202012Validator

from tests.support.project import ROOT, wait_until


def test_data_goes_to_stdout_and_a_line_for_each_change_to_stderr(project):
    plan = b"[{id: a, run: printf hi}, {id: b, if: never, run: x}, {id: none, for_each: [], run: x}, {id: c, retries: 1, run: exit 3}]"
    ran = project.cli("run", "-", "--json", stdin=plan)
    assert (ran.code, json.loads(ran.stdout)) == (1, ran.results)
    lines = [" ".join(line.split()[:2]) for line in ran.stderr.splitlines()]
    assert lines[1:11] == [
        "started a",
        "completed a",
        "hi",
        "skipped b:",
        "started none",
        "note none",
        "completed none",
        "started c",
        "retrying c",
        "failed c",
    ]
    assert [event["seq"] for event in ran.events] == list(range(1, len(ran.events) + 1))
    assert project.run("[{run: echo a}]", "--progress", "none").stderr == ""


def test_plain_progress_never_leaves_a_line_out(project):
    assert (
        project.run(
            "[{for_each: {range: 400}, if: item < 0, run: x}]", "--progress", "plain"
        ).stderr.count("skipped ")
        == 400
    )


def test_sub_plans_stream_their_changes_while_they_run(project):
    project.write("sub.yml", "[{run: 'until [ -e go ]; do sleep 0.02; done'}]")
    process = project.launch(
        "[{for_each: {range: 12}, max_parallel: 10, plan: sub.yml}]", "--progress", "json"
    )
    in_flight = peak = 0
    for event in map(json.loads, process.stderr):
        if event.get("kind") == "run":
            in_flight += 1 if event["event"] == "step_started" else -1
            peak = max(peak, in_flight)
        if in_flight == 10:
            (project / "go").touch()
    assert (peak, project.finish(process).results["counts"]["completed"]) == (10, 12)


def test_validate_reports_on_every_plan(project):
    project.write("good.yml", "{inputs: {a: }, steps: [{run: touch ran}]}")
    project.write("bad.yml", "[{rnu: x}]")
    assert project.cli("validate", "good.yml", "--input", "a=1").code == 0
    ran = project.cli("validate", "bad.yml", "absent.yml", "good.yml", "--max-parallel", "33")
    assert all(
        part in ran.stderr
        for part in ("bad.yml:1:3", "absent.yml: cannot read", "'a' is missing", "--max-parallel: ")
    )
    assert (ran.code, sorted(os.listdir(project.path))) == (2, ["bad.yml", "good.yml"])


def test_a_dry_run_shows_order_limits_and_counts_and_writes_nothing(project):
    plan = """
        inputs: {n: {default: 5}}
        env: {LATER: "{{ env.ABSENT }}"}
        runners: {ai: {type: command, command: [cat]}}
        steps:
          - {id: list, async: true, run: touch ran, timeout: 90, tolerate: 1}
          - {id: known, for_each: {range: "{{ inputs.n }}"}, batch: 2, shard: true, tolerate: 10%, prompt: hi}
          - {id: done, action: join, depends_on: list}
          - {id: late, for_each: "{{ step.list.lines }}", max_parallel: 9, if: item, plan: {steps: [{id: in, run: x}]}}
    """
    ran = project.run(
        plan,
        "--dry-run",
        "--shard",
        "1/2",
        "--failure-mode",
        "continue_on_error",
        env={"GITHUB_OUTPUT": "outputs"},
    )
    assert (ran.code, os.listdir(project.path)) == (0, ["plan.yml"])
    assert ran.stdout.splitlines() == [
        "plan.yml: at most 9 jobs at once",
        "  max_parallel 4 (built in)",
        "  failure_mode continue_on_error (--failure-mode)",
        "",
        "list   run; async; tolerates 1; timeout 1m30s",
        "known  prompt on ai for 5 items in 3 batches (2 in this shard); 4 at once, continue_on_error; tolerates 10%",
        "done   join; after list, known; continue_on_error",
        "late   plan for items known only at run time; after done; if item; 9 at once, continue_on_error",
        "  in   run",
    ]


def test_set_changes_one_line_and_refuses_to_break_the_plan(project):
    text = "# Pages\ninputs: {a: }\nsteps:\n  - id: each\n    for_each: [1]  # for now\n    parallelism: 2  # gently\n    run: x\n"
    path = project.write("plan.yml", text)
    assert project.cli("set", "plan.yml", "each.parallelism=10").code == 0
    assert path.read_text() == (edited := text.replace(": 2 ", ": 10 "))
    ran = project.cli("set", "plan.yml", "each.retries=1", "each.parallelism=99")
    assert (ran.code, "from 1 to 32" in ran.stderr, path.read_text()) == (2, True, edited)
    assert project.cli("set", "-", "each.parallelism=10", stdin=text.encode()).stdout == edited


def test_materialize_applies_settings_and_writes_everything_out(project):
    project.write(
        ".github/ci-parallel.yml",
        "{defaults: {max_parallel: 2}, runners: {ai: {type: command, command: [cat]}}}",
    )
    project.write("lib/ask.md", "Say {{ inputs.word }}\n")
    project.write("lib/sub.yml", "{inputs: {word: }, steps: [{prompt: {file: ask.md}}]}")
    project.write(
        "plan.yml",
        "{inputs: {w: }, steps: [{id: a, for_each: [1], plan: lib/sub.yml, with: {word: '{{ inputs.w }}'}}]}",
    )
    text = project.cli(
        "materialize", "plan.yml", "--input", "w=NO", "--set", "a.max_concurrency=6"
    ).stdout
    for name in (".github/ci-parallel.yml", "lib/ask.md", "lib/sub.yml"):
        (project / name).unlink()
    ran = project.run(text)
    assert (
        ran["a"]["results"][0]["steps"]["step_1"]["response"],
        ran.events[0]["settings"]["run_limit"],
    ) == ("Say NO", 6)
    assert project.cli("materialize", "plan.yml").stdout == text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "good", "bad"),
    [
        (
            "plan",
            [{"for-each": [1], "parallelism": 0, "http": {"url": "x"}, "x-a": 1}],
            [{"http": {"url": "x", "oops": 1}}],
        ),
        (
            "profile",
            {"runners": {"a": {"type": "a2a", "url": "x"}}},
            {"runners": {"a": {"type": "a2a"}}},
        ),
        (
            "turn-log",
            {
                "seq": 1,
                "at": "2026-01-01T00:00:00.000Z",
                "event": "steps_planned",
                "parent": None,
                "keys": [],
                "jobs": 0,
            },
            {"seq": 1},
        ),
        ("results", None, {"version": 1}),
    ],
)
def test_schemas(project, name, good, bad):
    schema = json.loads(project.cli("schema", name).stdout)
    Draft202012Validator.check_schema(schema)
    Draft202012Validator(schema).validate(good or project.run("[{run: 'true'}]").results)
    assert not Draft202012Validator(schema).is_valid(bad)


def test_a_plain_run_imports_nothing_heavy(project):
    ran = project.run(
        "[{for_each: [1], run: 'echo {{ item }}'}]", env={"PYTHONPROFILEIMPORTTIME": "1"}
    )
    imported = {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}
    assert imported & {"yaml", "aiohttp", "jinja2", "jsonschema", "regex", "rich"} == {"yaml"}


@pytest.mark.parametrize("env", [{}, {"NO_COLOR": "1"}])
def test_in_a_terminal(project, env):
    ours, theirs = pty.openpty()
    plan = "[{id: pages, for_each: {range: 12}, max_parallel: 12, tolerate: 1, run: '[ {{ item }} != 0 ] && until [ -e go ]; do sleep 0.02; done'}]"
    process = project.launch(
        plan,
        env={"TERM": "xterm", "COLUMNS": "100", **env},
        stderr=theirs,
        stdout=subprocess.DEVNULL,
    )
    os.close(theirs)
    screen = b""
    with open(ours, "rb", buffering=0) as terminal, suppress(OSError):
        while chunk := terminal.read(4096):
            screen += chunk
            if all(
                part in screen for part in (b" 1/12", b"1 failed", b"pages[1] (1)", b"and 3 more")
            ):
                (project / "go").touch()
    wait_until(lambda: process.poll() is not None)
    assert (project.finish(process).code, b"12 jobs" in screen, b"\x1b[31m" in screen) == (
        0,
        True,
        not env,
    )


@pytest.mark.parametrize("command", [["validate"], ["run"], ["run", "--dry-run"]])
def test_a_notice_about_the_plan_is_shown(project, command):
    project.write("plan.yml", "[{run: 'echo 1', for_each: [~]}]")
    ran = project.cli(*command, "plan.yml")
    assert re.search(r"note:? +plan.yml:1", ran.stdout + ran.stderr)


def test_the_notice_about_an_item_file_is_shown(project):
    project.write("items.yml", "- note: ~")
    assert "not null" in project.run("[{for_each: {file: items.yml}, run: 'true'}]").stderr


def test_the_first_ten_empty_inner_loops_get_a_notice(project):
    said = project.run("[{for_each: {range: 20}, steps: [{for_each: [], run: x}]}]").stderr
    assert said.count("has no items") == 10


def modules_imported_by(project, *arguments):
    ran = project.cli(*arguments, env={"PYTHONPROFILEIMPORTTIME": "1"})
    assert ran.code == 0
    return {line.rpartition("|")[2].strip() for line in ran.stderr.splitlines()}


@pytest.mark.parametrize("option", ["--help", "--version"])
def test_help_and_version_import_almost_nothing(project, option):
    assert not modules_imported_by(project, option) & {"asyncio", "yaml", "ci_parallel.loader"}


def test_the_shipped_schema_is_current(project):
    renew = "run: ci-parallel schema plan > schema/plan.json"
    assert (ROOT / "schema/plan.json").read_text() == project.cli("schema", "plan").stdout, renew


@pytest.mark.parametrize(
    ("words", "offered"),
    [("val", "plain,validate"), ("run pl", "file,pl"), ("run x --resume o", "file,o")],
)
def test_the_shell_completes_commands_and_paths(project, words, offered):
    env = {
        "_CI_PARALLEL_COMPLETE": "bash_complete",
        "COMP_WORDS": f"ci-parallel {words}",
        "COMP_CWORD": str(len(words.split())),
    }
    assert project.cli(env=env).stdout == f"{offered}\n"
