"""Starting processes from other threads."""

import asyncio
import errno
import os
import signal
import sys
import threading
from contextlib import closing

import pytest

from ci_parallel.core.errors import StepError
from ci_parallel.system.logs import NoLog
from ci_parallel.system.process import manager
from ci_parallel.system.process.capture import Capture
from ci_parallel.system.process.child import spawn
from ci_parallel.system.process.manager import Command, Processes
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.scratch import Scratch
from ci_parallel.system.signals import Grace
from tests.support.project import is_alive, wait_until


def run_to_end(argv, env):
    ours, theirs = os.pipe()
    with open(ours, "rb") as output, open(os.devnull) as nothing:
        try:
            pid = spawn(argv[0], argv, env, "/", (nothing.fileno(), theirs, theirs))
        finally:
            os.close(theirs)
        return pid, output.read(), os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


def test_arguments_and_variables_arrive_exactly():
    argv = ["/bin/sh", "-c", 'printf "%s|" "$0" "$1" "$A"', "", "é \udcff"]
    assert run_to_end(argv, {b"A": b"=\xff\n"})[1] == b"|\xc3\xa9 \xff|=\xff\n|"


def test_it_leads_a_group():
    argv = [sys.executable, "-c", "import os; print(os.getpgid(0))"]
    pid, printed, _ = run_to_end(argv, dict(os.environb))
    assert int(printed) == pid


@pytest.mark.parametrize("number", [signal.SIGPIPE, signal.SIGXFSZ])
def test_it_does_not_ignore_what_python_ignores(number):
    script = f"ulimit -c 0; kill -{number:d} $$"
    assert run_to_end(["/bin/sh", "-c", script], {})[2] == -number


@pytest.mark.parametrize(
    ("argument", "env"), [("a\0b", {}), ("a", {b"A": b"a\0b"}), ("a", {b"A=B": b"c"})]
)
def test_what_c_would_cut_short_is_rejected(argument, env):
    with pytest.raises(ValueError, match=r"null byte|variable name"):
        run_to_end(["/bin/sh", "-c", ":", argument], env)


def test_a_missing_program_is_an_error():
    with pytest.raises(FileNotFoundError):
        run_to_end(["/no/such/program"], {})


def with_processes(scenario):
    async def main(scratch):
        processes = Processes(scratch, Grace(), owns_process=False)

        def start(*argv):
            capture = Capture(NoLog(None, ""), scratch, Secrets())
            return processes.start(Command(argv, dict(os.environb), os.getcwd()), capture)

        try:
            return await scenario(processes, start)
        finally:
            await processes.close()

    with closing(Scratch()) as scratch:
        return asyncio.run(main(scratch))


@pytest.mark.parametrize("threads", [0, 1])
def test_without_threads_the_start_fails_as_at_the_limit_on_processes(monkeypatch, threads):
    allowed = [threading.Thread.start] * threads

    def start_or_refuse(thread):
        if not allowed:
            raise RuntimeError("can't start new thread")
        allowed.pop()(thread)

    async def scenario(processes, start):
        with monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", start_or_refuse)
            with pytest.raises(StepError, match=f"(?i){os.strerror(errno.EAGAIN)}"):
                start("true")
        return await processes.wait(start("true"))

    assert with_processes(scenario) == 0


@pytest.fixture
def slow_starts(monkeypatch):
    """The ids of the processes made so far, and an event that lets their starts end."""
    pids, released = [], threading.Event()

    def slow_spawn(*arguments):
        pids.append(pid := spawn(*arguments))
        released.wait()
        return pid

    monkeypatch.setattr(manager, "spawn", slow_spawn)
    return pids, released


def test_a_job_whose_pipe_is_still_open_waits_for_the_starts_under_way(slow_starts):
    _, released = slow_starts

    async def scenario(processes, start):
        released.set()
        child = start("sh", "-c", "sleep 600 &")
        await child.wait()
        released.clear()
        start("true")
        waiting = asyncio.create_task(processes.wait(child))
        early, _ = await asyncio.wait([waiting], timeout=0.3)
        released.set()
        return bool(early), await waiting

    assert with_processes(scenario) == (False, 0)


def test_a_process_that_is_cancelled_as_it_starts_is_ended(slow_starts):
    pids, released = slow_starts

    async def scenario(processes, start):
        waiting = asyncio.create_task(processes.wait(start("sleep", "600")))
        await asyncio.sleep(0)
        while not pids:
            await asyncio.sleep(0.001)
        waiting.cancel()
        await asyncio.sleep(0)
        released.set()
        await asyncio.wait([waiting])
        return waiting.cancelled(), is_alive(pids[0])

    assert with_processes(scenario) == (True, False)


def test_a_start_that_is_ended_while_it_queues_never_happens(slow_starts):
    _, released = slow_starts

    async def scenario(processes, start):
        *_, last = (start("sleep", "600") for _ in range(9))
        ending = asyncio.create_task(processes.end(last))
        await asyncio.sleep(0)
        released.set()
        await ending
        return last.pid

    assert with_processes(scenario) is None


def test_a_start_that_fails_leaves_no_descriptor_open():
    async def scenario(processes, start):
        await processes.wait(start("true"))
        before = os.listdir("/dev/fd")
        with pytest.raises(StepError, match="cannot start '/no/such/program'"):
            await processes.wait(start("/no/such/program"))
        return before, os.listdir("/dev/fd")

    before, after = with_processes(scenario)
    assert after == before


def test_a_set_up_that_fails_leaves_no_descriptor_open(monkeypatch):
    def refuse(*_):
        raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN))

    async def scenario(processes, start):
        before = os.listdir("/dev/fd")
        with pytest.raises(StepError, match="cannot start 'true'"):
            start("true")
        return before, os.listdir("/dev/fd")

    monkeypatch.setattr(manager, "Guardian", refuse)
    before, after = with_processes(scenario)
    assert after == before


def test_the_guardian_learns_of_each_process_while_the_event_loop_is_busy(monkeypatch):
    watched, watch = [], manager.Guardian.watch

    def noting_watch(guardian, group):
        watch(guardian, group)
        watched.append(group)

    async def scenario(processes, start):
        children = [start("sleep", "600") for _ in range(8)]
        wait_until(lambda: len(watched) == 8)  # blocks the loop
        while not all(child.pid for child in children):
            await asyncio.sleep(0)
        return {child.pid for child in children}

    monkeypatch.setattr(manager.Guardian, "watch", noting_watch)
    assert with_processes(scenario) == set(watched)
