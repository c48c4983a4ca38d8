"""Stopping stops. The jobs here would sleep for ten minutes, so a run that ends has ended them."""

import json
import os
import shutil
import signal
import subprocess
import sys

import pytest

from tests.support.project import is_alive, wait_until

SLEEPERS = (
    "[{id: a, for_each: [1, 2, 3, 4], max_parallel: 2, run: 'echo $$ >> pids; exec sleep 600'}%s]"
)
STUBBORN = "trap '' TERM; echo $$ >> pids; while :; do sleep 0.1; done"
only_linux = pytest.mark.skipif(sys.platform != "linux", reason="needs /proc")


@pytest.mark.parametrize(
    ("number", "code"), [(signal.SIGINT, 130), (signal.SIGTERM, 143), (signal.SIGHUP, 129)]
)
def test_a_signal_cancels_and_everything_is_still_written(project, number, code):
    process = project.launch(
        SLEEPERS % ", {id: tidy, if: always(), run: touch tidied}", env={"GITHUB_OUTPUT": "outputs"}
    )
    pids = project.pids(count=2)
    process.send_signal(number)
    ran = project.finish(process)
    assert (ran.code, ran.results["status"], ran.events[-1]["event"]) == (
        code,
        "cancelled",
        "run_finished",
    )
    assert [
        (one["status"], one["reason"], bool(one["launched_at"])) for one in ran["a"]["results"]
    ] == [("cancelled", "signal", launched) for launched in (True, True, False, False)]
    assert "status=cancelled\n" in (project / "outputs").read_text()
    assert ((project / "tidied").exists(), any(map(is_alive, pids))) == (True, False)


def test_a_job_gets_term_and_then_kill(project):
    polite = "trap 'touch bye; exit' TERM; echo $$ >> pids; sleep 600 & wait"
    stopped = "trap 'touch woken; exit' TERM; echo $$ >> pids; kill -STOP $$"
    failing = (
        "until [ $(cat pids | wc -l) = 3 ]; do sleep 0.05; done 2>/dev/null; sleep 0.1; exit 1"
    )
    ran = project.run(
        [{"parallel": [{"run": run} for run in (polite, STUBBORN, stopped, failing)]}]
    )
    assert (
        (project / "bye").exists(),
        (project / "woken").exists(),
        any(map(is_alive, project.pids())),
    ) == (True, True, False)
    assert ran.results["counts"]["cancelled"] == 3


def test_a_clean_up_that_hangs_cannot_outlast_the_deadline(project):
    process = project.launch([{"if": "always()", "run": STUBBORN}])
    pids = project.pids()
    process.terminate()
    ran = project.finish(process)
    assert (ran.code, ran.only["status"], is_alive(pids[0])) == (143, "cancelled", False)


def test_a_second_signal_skips_the_grace_and_the_clean_ups(project):
    slow_exit = "trap 'touch termed; sleep 2; touch graced' TERM; echo $$ >> pids; sleep 600 & wait"
    process = project.launch([{"run": slow_exit}, {"if": "always()", "run": "touch tidied"}])
    project.pids()
    process.send_signal(signal.SIGINT)
    wait_until((project / "termed").exists)
    process.terminate()
    assert project.finish(process).code == 130
    assert not (project / "graced").exists()
    assert not (project / "tidied").exists()


@only_linux
def test_no_escaped_process_outlives_the_run_and_no_bystander_is_touched(project):
    project.write(
        "plan.yml",
        """
        - run: |
            setsid sleep 600 >/dev/null 2>&1 & echo $! >> pids
            (setsid env -i /bin/sh -c 'trap "" TERM; echo $$ >> pids; while :; do /bin/sleep 0.1; done' &)
            until [ $(wc -l < pids) = 2 ]; do sleep 0.01; done
    """,
    )
    wrapper = ["sh", "-c", 'sleep 600 >/dev/null 2>&1 & echo $! > bystander; exec "$@"', "-"]
    ran = project.cli("run", "plan.yml", prefix=wrapper)
    (bystander,) = project.pids("bystander")
    try:
        assert (ran.code, any(map(is_alive, project.pids())), is_alive(bystander)) == (
            0,
            False,
            True,
        )
    finally:
        os.kill(bystander, signal.SIGKILL)


def test_if_we_are_killed_the_jobs_die_and_what_finished_is_readable(project):
    escapee = (
        "setsid sleep 600 & echo $! >> pids;" if sys.platform == "linux" else "echo $$ >> pids;"
    )
    process = project.launch(
        [
            {"id": "done", "run": "echo paid", "reuse": True},
            {"id": "open", "run": f"[ ! -e pids ] || exit 0; {escapee} {STUBBORN}"},
        ]
    )
    pids = project.pids(count=2)
    process.kill()
    ran = project.finish(process)
    wait_until(lambda: not any(map(is_alive, pids)) and not os.listdir(project.env["TMPDIR"]))
    with (ran.directory / "turn-log.jsonl").open("a") as log:
        log.write('{"seq":99,"event":"step_comp')
    timeline = json.loads(project.cli("log", ran.directory, "--format", "json").stdout)
    assert (timeline["status"], timeline["counts"]) == (
        "unfinished",
        {"completed": 1, "unfinished": 1},
    )
    assert project.cli("run", "plan.yml", "--resume", ran.directory)["done"]["reused"] is True


def test_a_server_started_in_one_step_serves_the_next_and_is_then_stopped(project):
    project.write(
        "server.py",
        """
        import http.server, os, pathlib, time
        server = http.server.HTTPServer(("127.0.0.1", 0), http.server.SimpleHTTPRequestHandler)
        pathlib.Path("pids").write_text(f"{os.getpid()} {server.server_port}")
        server.serve_forever()
    """,
    )
    ran = project.run(f"""
        - {{id: start, run: "{sys.executable} -u server.py & until [ -s pids ]; do sleep 0.01; done; cut -d' ' -f2 pids"}}
        - {{id: ask, http: "http://127.0.0.1:{{{{ step.start.response }}}}/server.py", retries: 5}}
    """)
    assert (ran["ask"]["status_code"], is_alive(project.pids()[0])) == (200, False)
    assert "GET /server.py" in (ran.directory / "logs/start.log").read_text()
    assert ran["start"]["stderr"] == ""


def test_a_directory_in_use_is_refused_and_an_old_run_is_replaced(project):
    project.write("ci-parallel-results/notes.txt", "kept")
    directory = project.run("[{id: old, run: echo old}]").directory
    project.write("ci-parallel-results/logs/mine.log", "kept")
    process = project.launch(SLEEPERS % "")
    project.pids()
    assert sorted(path.name for path in directory.rglob("*")) == [
        "logs",
        "mine.log",
        "notes.txt",
        "turn-log.jsonl",
    ]
    second = project.cli("run", "plan.yml")
    assert (second.code, "another run is using" in second.stderr) == (2, True)
    process.terminate()
    assert project.finish(process).results["status"] == "cancelled"


@pytest.mark.slow
@only_linux
def test_orphans_are_reaped_during_the_run_and_no_job_loses_its_exit_code(project):
    orphaning = "setsid sh -c 'echo $$ >> orphans' >/dev/null 2>&1 & exit {{ item % 100 + 1 }}"
    all_gone = "for pid in $(cat orphans); do while [ -e /proc/$pid ]; do sleep 0.02; done; done"
    loop = {"id": "a", "for_each": {"range": 300}, "max_parallel": 32, "tolerate": 300}
    process = project.launch([{**loop, "run": orphaning}, {"run": all_gone, "timeout": 30}])
    ran = project.finish(process)
    codes = [one["exit_code"] for one in ran["a"]["results"]]
    assert (ran.code, codes) == (0, [*range(1, 101)] * 3)


def test_exit_codes_are_known_if_our_parent_ignores_sigchld(project):
    plan = [{"id": "a", "for_each": [0, 3], "tolerate": 1, "run": "exit {{ item }}"}]
    process = project.launch(plan, preexec_fn=lambda: signal.signal(signal.SIGCHLD, signal.SIG_IGN))
    assert [one["exit_code"] for one in project.finish(process)["a"]["results"]] == [0, 3]


def test_under_nohup_neither_the_run_nor_a_job_is_stopped_by_sighup(project):
    plan = [{"run": "kill -HUP $PPID $$; echo survived"}]
    process = project.launch(plan, prefix=["nohup"])
    ran = project.finish(process)
    assert (ran.code, ran.only["response"]) == (0, "survived")


@only_linux
def test_as_pid_1(project):
    unshare = ["unshare", "--user", "--map-root-user", "--pid", "--fork", "--mount-proc"]
    if (
        not shutil.which("unshare")
        or subprocess.run([*unshare, "true"], capture_output=True).returncode
    ):
        pytest.skip("this user cannot make a PID namespace")
    process = project.launch(
        "[{run: '(sleep 0.1 &); sleep 0.6; ps -eo stat= > states'}, {run: 'echo $PPID > pids; sleep 600'}]",
        prefix=unshare,
    )
    assert project.pids() == [1]
    child = subprocess.run(
        ["pgrep", "-P", str(process.pid)], capture_output=True, check=True
    ).stdout
    os.kill(int(child), signal.SIGTERM)
    assert (project.finish(process).code, "Z" in (project / "states").read_text()) == (143, False)
