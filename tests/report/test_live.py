"""`live`, `quiet`, heartbeats, and whose `::error` is an annotation."""

import asyncio
import json
import re
import threading

import pytest

from ci_parallel.core.events import RunStarted, StepStarted
from ci_parallel.core.results import Display, Work
from ci_parallel.report.console import Console, LiveLines
from ci_parallel.report.writer import BackgroundWriter
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.system.logs import Logs
from ci_parallel.system.redaction import Secrets
from tests.support.github import Step
from tests.support.project import wait_until
from tests.support.virtual import on_virtual_time

HELLO = "echo hel$(echo lo)"
FAILS_ONCE = "test -e once || { touch once; echo ::error::first; exit 1; }"


def act(project, plan, **inputs):
    return Step(project, {"plan": json.dumps(plan, indent=1), "upload-artifact": "false", **inputs})


def messages(step, *names):
    return [message for _, _, message in step.commands(*names)]


def test_a_line_is_shown_while_its_job_runs_and_only_once(project):
    script = f"{HELLO}; until test -e seen; do sleep 0.01; done"
    process = project.launch([{"id": "a", "run": script, "live": True}], bufsize=0)
    assert b"a | hello\n" in iter(process.stderr.readline, b"")
    project.write("seen", "")
    assert "hello" not in project.finish(process).stderr


def test_the_lines_of_32_jobs_and_their_two_streams_never_mix(project):
    script = "for i in $(seq 20); do printf out; printf err >&2; echo -{{ item }}; echo -{{ item }} >&2; done"
    ran = project.run(
        [{"id": "a", "for_each": {"range": 32}, "max_parallel": 32, "run": script}],
        "--progress",
        "live",
    )
    lines = [line for line in ran.stderr.splitlines() if " | " in line]
    assert len(lines) == 32 * 40
    assert all(re.fullmatch(r"a\[(\d+)\] \(\1\) \| (out|err)-\1", line) for line in lines)


def test_a_secret_that_is_split_over_writes_is_masked(project):
    script = "printf hunter2; sleep 0.2; echo hunter2; echo ::add-mask::swordfish; echo swordfish"
    ran = project.run([{"id": "a", "run": script, "live": True}], env={"A_TOKEN": "hunter2hunter2"})
    assert (ran.stderr.count("a | ***\n"), re.search("hunter2|swordfish", ran.stderr)) == (2, None)


def test_a_progress_bar_shows_its_last_state_and_an_unfinished_line_is_shown_at_the_end(project):
    ran = project.run([{"id": "a", "run": r"printf '1%%\r\e[31m99%%\r\nend'", "live": True}])
    assert "a | 99%\na | end\n" in ran.stderr


def test_an_agents_lines(project):
    agent = {"type": "command", "command": ["sh", "-c", HELLO]}
    ran = project.run(
        {"runners": {"it": agent}, "steps": [{"id": "a", "prompt": "hi", "live": True}]}
    )
    assert "a | hello" in ran.stderr


def test_live_lines_obey_the_same_commands_as_grouped_output(project):
    script = r"printf '::warning::w\n::set-output name=a::b\n::stop-commands::x\nx\r::error::y\n ##[error]z\n'"
    loop = {"for_each": ["\n::error::item ##[error]item"], "run": script}
    live, grouped = (act(project, [{**loop, "live": is_live}]) for is_live in (True, False))
    names = ("warning", "error", "set-output", "stop-commands")
    assert live.commands(*names) == grouped.commands(*names) == [("warning", "", "w")]


@pytest.mark.parametrize(
    ("group", "job", "progress", "shown"),
    [
        ({}, {}, "live", "live"),
        ({}, {"live": False}, "live", "at end"),
        ({}, {"quiet": True}, "live", "hidden"),
        ({"live": True}, {}, "auto", "live"),
        ({"live": True}, {"quiet": True}, "auto", "hidden"),
        ({"quiet": True}, {}, "auto", "hidden"),
        ({"quiet": True}, {"quiet": False}, "auto", "at end"),
        ({"quiet": True}, {"live": True}, "auto", "live"),
    ],
)
def test_the_nearest_setting_decides(project, group, job, progress, shown):
    log = act(project, [{**group, "steps": [{"run": HELLO, **job}]}], progress=progress).log
    assert shown == ("live" if "| hello" in log else "at end" if "hello" in log else "hidden")


def test_a_quiet_job_that_fails_is_shown(project):
    assert "\nhello\n" in project.run([{"run": f"{HELLO}; false", "quiet": True}]).stderr


def test_a_quiet_job_keeps_its_annotations(project):
    assert messages(act(project, [{"run": "echo ::warning::w", "quiet": True}]), "warning") == ["w"]


def test_a_reused_live_job_is_shown_at_its_end(project):
    plan = [{"run": HELLO, "live": True, "reuse": True}]
    project.run(plan)
    assert "\nhello\n" in project.run(plan, "--resume", "ci-parallel-results").stderr


def test_lines_are_left_out_rather_than_kept_for_a_reader_that_is_behind():
    written, may_write = [], threading.Event()
    writer = BackgroundWriter(written.append)
    writer.then(may_write.wait)
    lines = LiveLines(writer.write, str)
    for _ in range(40):
        lines.show("a", b"x" * 2**20 + b"\n")
    may_write.set()
    writer.close()
    wait_until(lambda: writer.is_flushed)
    log = b"".join(written)
    assert (log.count(b"a | "), log.count(b"left out")) == (16, 1)


@pytest.mark.parametrize(("display", "is_shown"), [(None, True), (Display.QUIET, False)])
def test_a_heartbeat_shows_the_last_line_even_if_it_is_unfinished(project, display, is_shown):
    project.write("logs/slow.log", "Cloning\nPassword: ")
    written = []
    writer = BackgroundWriter(written.append)

    async def main():
        encoder = RecordEncoder(Secrets(), Logs(project.path, None))
        console, setting = Console(writer, encoder, abridges=True), {"value": 1, "from": "built in"}
        console(
            RunStarted(100, "1", "plan", {"max_parallel": setting, "failure_mode": setting}, {})
        )
        console(StepStarted(100, "slow", "slow", "run", Work(), None, False, display=display))
        await asyncio.sleep(31)

    on_virtual_time(main())
    writer.close()
    wait_until(lambda: writer.is_flushed)
    assert (b"slow | Password:" in b"".join(written)) == is_shown


@pytest.mark.parametrize("display", [{}, {"live": True}, {"quiet": True}])
@pytest.mark.parametrize("again", [{"retries": 1}, {"rounds": 2}])
def test_only_the_last_attempts_or_rounds_errors_are_annotations(project, again, display):
    step = act(project, [{"run": f"{FAILS_ONCE}; echo ::error::last", **again, **display}])
    assert (step.code, messages(step, "error")) == (0, ["last"])


def test_so_it_is_for_a_job_within_a_round(project):
    step = act(
        project, [{"rounds": 2, "steps": [{"run": "echo ::error::n{{ round.index }}; false"}]}]
    )
    assert [one for one in messages(step, "error") if re.fullmatch(r"n\d", one)] == ["n1"]


def test_a_flaky_job_is_named_everywhere(project):
    step = act(project, [{"id": "a", "run": FAILS_ONCE, "retries": 1}])
    assert (step.outputs["flaky"], step.ran.results["flaky"], step.ran["a"]["flaky"]) == (
        '["a"]',
        ["a"],
        True,
    )
    assert all("1 job passed only on a retry: a" in text for text in (step.log, step.summary))


def test_a_secret_is_masked_where_its_colour_codes_are_taken_out(project):
    script = r"printf 'hunter2\033[1mhunter2\n' | tee /dev/stderr; exit 1"
    plan = [{"id": "a", "run": script, "live": True}]
    ran = project.run(plan, env={"A_TOKEN": "hunter2hunter2"})
    assert ("a | ***" in ran.stderr, "hunter2" in ran.stderr + ran.error) == (True, False)
