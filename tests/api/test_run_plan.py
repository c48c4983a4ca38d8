"""`run_plan`, inside this process, where what it leaves behind can be counted."""

import asyncio
import csv
import errno
import gc
import json
import os
import resource
import signal
import socket
import sys
import tempfile
from collections import Counter
from contextlib import suppress
from pathlib import Path
from unittest.mock import Mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import ci_parallel
from ci_parallel import UsageError, run_plan
from ci_parallel.core.keys import without_indexes
from tests.support.project import clean_environment, is_alive
from tests.support.random_plans import plans
from tests.support.server import echo, in_turn, status, tls_for


@pytest.fixture(autouse=True)
def _inside(project, monkeypatch):
    monkeypatch.chdir(project.path)
    for name in os.environ.keys() - clean_environment().keys() - {"PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)


def run(project, plan, **options):
    return asyncio.run(run_plan(project.write("plan.yml", plan), **options))


def open_addresses():
    """The local address of each socket that this process has open."""
    addresses = []
    for path in filter(Path.is_socket, Path("/dev/fd").iterdir()):
        with socket.fromfd(int(path.name), socket.AF_INET, socket.SOCK_STREAM) as copy:
            addresses.append(copy.getsockname())
    return addresses


def test_the_public_surface():
    assert all(getattr(ci_parallel, name) for name in ci_parallel.__all__)
    assert not hasattr(ci_parallel, "Scheduler")


def test_options_events_and_the_result(project, caplog):
    seen = []

    def on_event(event):
        seen.append(event)
        raise RuntimeError

    plan = "{inputs: {n: }, steps: [{id: a, for_each: '{{ inputs.n }}', run: 'exit {{ item }}'}]}"
    options = {
        "overrides": {"a.tolerate": 1},
        "max_parallel": 64,
        "max_parallel_ceiling": 64,
        "failure_mode": "continue_on_error",
    }
    results = run(
        project, plan, inputs={"n": (0, 1)}, output_dir="out", on_event=on_event, **options
    )
    assert (
        results["status"],
        results == json.loads((project / "out/results.json").read_text()),
    ) == ("completed", True)
    assert seen == [
        json.loads(line) for line in (project / "out/turn-log.jsonl").read_text().splitlines()
    ]
    assert (seen[0]["settings"]["run_limit"], "on_event raised" in caplog.text) == (64, True)


def test_what_raises(project):
    with pytest.raises(UsageError, match=r"run_plan\(defaults.max_parallel=0\)"):
        run(project, "[{run: x}]", max_parallel=0)
    with pytest.raises(UsageError, match="JSON values"):
        run(project, "[{run: x}]", inputs={"a": object()})
    with pytest.raises(UsageError, match="the plan's env"):
        run(project, "{env: {A: '{{ env.ABSENT }}'}, steps: [{run: x}]}")
    with pytest.raises(OSError, match="cannot write"):
        run(project, "[{run: rm -r ci-parallel-results}]")


@pytest.mark.parametrize("is_full_build", [True, False])
def test_32_at_once_leave_no_task_socket_or_file_open(project, serve, monkeypatch, is_full_build):
    if not is_full_build:
        monkeypatch.delattr(os, "pidfd_open", raising=False)
    jobs = [
        {"run": "echo {{ item }}; sleep 600 & echo $! >> pids"},
        {"http": serve(in_turn("ok")).url},
    ]
    project.write(
        "plan.yml", [{"for_each": {"range": 32}, "max_parallel": 32, **job} for job in jobs]
    )

    async def main():
        gc.collect()
        before = len(os.listdir("/dev/fd"))
        results = await run_plan("plan.yml")
        assert asyncio.all_tasks() == {asyncio.current_task()}
        async with asyncio.timeout(
            30
        ):  # the server is in this process too, and closes a little later
            while len(os.listdir("/dev/fd")) > before:
                await asyncio.sleep(0.01)
        return results

    assert (asyncio.run(main())["counts"]["completed"], any(map(is_alive, project.pids()))) == (
        64,
        False,
    )


@pytest.mark.parametrize("body", ["", "{{ 'x' * 20000000 }}"], ids=["empty", "unread"])
def test_no_socket_is_left_open_to_a_tls_server_that_hangs(project, monkeypatch, body):
    tls = tls_for("127.0.0.1", project / "ca.pem")
    monkeypatch.setenv("SSL_CERT_FILE", "ca.pem")

    def accept():
        return tls.wrap_socket(listener.accept()[0], server_side=True)

    async def main():
        task = asyncio.ensure_future(run_plan(project.write("plan.yml", plan)))
        with await asyncio.to_thread(accept) as accepted:
            address = accepted.getpeername()
            await asyncio.to_thread(accepted.recv, 1)
            task.cancel()
            await asyncio.wait([task])
            return address in open_addresses()

    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"https://127.0.0.1:{listener.getsockname()[1]}"
        plan = [{"http": {"url": url, "method": "POST", "body": body}}]
        assert not asyncio.run(main())


def test_cancelling_the_call_stops_the_jobs_and_writes_the_results(project):
    escapee = "setsid sleep 600 &" if sys.platform == "linux" else "sleep 600 &"
    project.write("plan.yml", [{"run": f"{escapee} echo $! $$ > pids; wait"}])

    async def main():
        task = asyncio.ensure_future(run_plan("plan.yml"))
        await asyncio.to_thread(project.pids)
        task.cancel()
        await task

    with pytest.raises(asyncio.CancelledError):
        asyncio.run(main())
    assert (
        json.loads((project / "ci-parallel-results/results.json").read_text())["status"]
        == "cancelled"
    )
    assert not any(map(is_alive, project.pids()))


def test_a_kill_that_is_refused(project, monkeypatch):
    def refuse(group, number):
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "killpg", refuse)
    results = run(project, "[{run: 'true'}, {run: 'echo $$ > pids; exec sleep 600', timeout: 0.5}]")
    (pid,) = project.pids()
    if is_alive(pid):
        os.kill(pid, signal.SIGKILL)
    assert (
        [one["key"] for one in results["failures"]],
        "EPERM" in results["error"]["message"],
    ) == (["step_2"], True)


def test_a_full_temporary_directory_fails_the_job(project, monkeypatch):
    def full(*arguments, **options):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(
        Path,
        "write_bytes",
        lambda self, data, write=Path.write_bytes: (
            write(self, data) if self.suffix == ".yml" else full()
        ),
    )
    assert "no space left" in run(project, "[{run: 'true'}]")["error"]["message"]


def test_a_name_that_does_not_resolve(project, monkeypatch):
    monkeypatch.setattr(
        socket, "getaddrinfo", Mock(side_effect=socket.gaierror(-2, "Name or service not known"))
    )
    error = run(project, "[{http: 'http://absent.test', retries: 0}]")["error"]
    assert (error["code"], "DNS lookup of absent.test failed" in error["message"]) == (
        "CONNECTION",
        True,
    )


ITEM = "$(touch injected) {{ x }}"


@st.composite
def chaotic_jobs(draw):
    fate = draw(st.sampled_from(["ok"] * 5 + ["fail"]))
    if draw(st.booleans()):
        return {"prompt": f"{fate} {draw(st.integers(0, 5))} {{{{ env.ITEM }}}}", "retries": 0}
    return {
        "run": f"echo $$ >> pids; printf %s {{{{ env.ITEM }}}}; sleep 0.0{draw(st.integers(0, 3))}; [ {fate} = ok ]"
    }


def jobs_in(results):
    for result in results:
        members = (
            []
            if result["kind"] == "join"
            else result.get("results", list(result.get("steps", {}).values()))
        )
        yield from jobs_in(members) if "results" in result or "steps" in result else [result]


@pytest.mark.slow
def test_chaos(project, serve, monkeypatch):
    """Random plans and failures, a cancel at a random moment, then a resume: the five promises hold."""
    server = serve(lambda seen: status(400) if seen.prompt.startswith("fail") else echo(seen))
    top = {"runners": {"ai": {"type": "openai", "url": server.url, "model": "m"}}}
    monkeypatch.setenv("ITEM", ITEM)

    async def attempt(directory, stop_at=None):
        def on_event(event):
            if event["seq"] == stop_at:
                task.cancel()

        task = asyncio.ensure_future(
            run_plan("plan.yml", output_dir=directory, resume=directory, on_event=on_event)
        )
        await asyncio.wait([task])
        assert task.cancelled() or task.result()
        results = json.loads(Path(directory, "results.json").read_text())
        events = [
            json.loads(line) for line in Path(directory, "turn-log.jsonl").read_text().splitlines()
        ]
        jobs = list(jobs_in(results["steps"].values()))

        planned = Counter(key for event in events for key in event.get("keys", ()))
        assert planned == Counter(event["key"] for event in events if "completed_at" in event)
        assert Counter(job["status"] for job in jobs) == Counter(results["counts"])
        assert results["status"] != "completed" or all(
            failure["tolerated"] for failure in results["failures"]
        )
        assert not any(map(is_alive, project.pids(count=0)))
        assert all(job["response"].endswith(ITEM) for job in jobs if job["status"] == "completed")
        return [job for job in jobs if job["kind"] == "prompt" and job["status"] == "completed"]

    def answers(jobs):
        """An answer is kept for the step that got it, even if that is skipped this time."""
        return Counter((without_indexes(job["key"]), job["response"]) for job in jobs)

    @settings(max_examples=settings.default.max_examples // 4)
    @given(plans(chaotic_jobs(), **top), st.integers(1, 40))
    def check(plan, stop_at):
        project.write("plan.yml", plan)
        project.write("pids", "")
        directory = tempfile.mkdtemp(dir=project.path)
        first = answers(asyncio.run(attempt(directory, stop_at)))
        second = asyncio.run(attempt(directory))
        assert answers(job for job in second if job.get("reused")) == first & answers(second)
        assert not (project / "injected").exists()

    check()


def test_eperm_for_a_group_of_zombies_is_no_error(project, monkeypatch):
    """As on macOS, where the process has exited but we have not yet been told."""

    def killpg(group, number, real=os.killpg):
        with suppress(ProcessLookupError):
            real(group, number)
        raise PermissionError(errno.EPERM, "Operation not permitted")

    monkeypatch.setattr(os, "killpg", killpg)
    assert run(project, "[{run: exec sleep 600, timeout: 0.1}]")["error"]["code"] == "TIMEOUT"


def test_a_rejected_plan_sets_the_old_verdict_aside(project):
    run(project, "[{run: 'true'}]")
    with pytest.raises(UsageError):
        run(project, "[{rnu: x}]")
    assert not (project / "ci-parallel-results/results.json").exists()


def test_the_limits_of_the_host_process_are_left_as_they_were(project):
    project.write("rows.csv", "text\n" + "x" * 200_000)
    project.write(
        "slow.yml",
        [{"run": "until [ -e go ]; do sleep 0.01; done"}, {"id": "limit", "run": "ulimit -n"}],
    )
    project.write("quick.yml", [{"for_each": {"file": "rows.csv"}, "run": "true"}])

    async def overlapping_runs():
        slow = asyncio.ensure_future(run_plan("slow.yml", output_dir="slow"))
        quick = await run_plan("quick.yml")
        project.write("go", "")
        return quick, await slow

    before = _, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    cell_limit = csv.field_size_limit()
    resource.setrlimit(resource.RLIMIT_NOFILE, (500, hard))
    try:
        quick, slow = asyncio.run(overlapping_runs())
        after = resource.getrlimit(resource.RLIMIT_NOFILE)[0], csv.field_size_limit()
    finally:
        resource.setrlimit(resource.RLIMIT_NOFILE, before)
    assert (quick["status"], after) == ("completed", (500, cell_limit))
    assert int(slow["steps"]["limit"]["response"]) > 500


@pytest.mark.filterwarnings("error")
def test_a_large_request_body_raises_no_warning(project, serve):
    server, body = serve(in_turn("ok")), "{{ 'x' * 2000000 }}"
    results = run(project, [{"http": {"url": server.url, "method": "POST", "body": body}}])
    assert (results["status"], len(server.seen[0].body)) == ("completed", 2_000_000)
