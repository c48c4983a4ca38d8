"""Starting processes from other threads."""

import asyncio
import errno
import os
import signal
import sys
import threading
from contextlib import closing

import pytest

from ci_parallel.system.logs import NoLog
from ci_parallel.system.process import manager
from ci_parallel.system.process.capture import Capture
from ci_parallel.system.process.manager import Command, Processes
from ci_parallel.system.process.spawn import Spawner, spawn
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.scratch import Scratch
from ci_parallel.system.signals import Grace
from tests.support.project import is_alive

# Our own directory takes one route on Linux, and any other directory another.
both_routes = pytest.mark.parametrize("directory", [None, "/"])


def run_to_end(argv, env, directory):
    ours, theirs = os.pipe()
    with open(ours, "rb") as output, open(os.devnull) as nothing:
        try:
            pid = spawn(argv[0], argv, env, directory, (nothing.fileno(), theirs, theirs))
        finally:
            os.close(theirs)
        return pid, output.read(), os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])


@both_routes
def test_arguments_and_variables_arrive_exactly(directory):
    argv = ["/bin/sh", "-c", 'printf "%s|" "$0" "$1" "$A"', "", "é \udcff"]
    assert run_to_end(argv, {b"A": b"=\xff\n"}, directory)[1] == b"|\xc3\xa9 \xff|=\xff\n|"


@both_routes
def test_it_leads_a_group(directory):
    argv = [sys.executable, "-c", "import os; print(os.getpgid(0))"]
    pid, printed, _ = run_to_end(argv, dict(os.environb), directory)
    assert int(printed) == pid


@both_routes
@pytest.mark.parametrize("number", [signal.SIGPIPE, signal.SIGXFSZ])
def test_it_does_not_ignore_what_python_ignores(directory, number):
    script = f"ulimit -c 0; kill -{number:d} $$"
    assert run_to_end(["/bin/sh", "-c", script], {}, directory)[2] == -number


@both_routes
@pytest.mark.parametrize(
    ("argument", "env"), [("a\0b", {}), ("a", {b"A": b"a\0b"}), ("a", {b"A=B": b"c"})]
)
def test_what_c_would_cut_short_is_rejected(directory, argument, env):
    with pytest.raises(ValueError, match=r"null byte|variable name"):
        run_to_end(["/bin/sh", "-c", ":", argument], env, directory)


@both_routes
def test_a_missing_program_is_an_error(directory):
    with pytest.raises(FileNotFoundError):
        run_to_end(["/no/such/program"], {}, directory)


def test_a_start_that_is_cancelled_while_it_queues_never_happens():
    released, started = threading.Event(), []

    async def main():
        with closing(Spawner()) as spawner:
            busy = [asyncio.create_task(spawner.run(released.wait)) for _ in range(8)]
            last = asyncio.create_task(spawner.run(lambda: started.append(True)))
            await asyncio.sleep(0)
            last.cancel()
            await asyncio.sleep(0)
            released.set()
            await asyncio.wait([*busy, last])
            return last.cancelled()

    assert (asyncio.run(main()), started) == (True, [])


def test_settling_waits_for_the_starts_under_way():
    released = threading.Event()

    async def main():
        with closing(Spawner()) as spawner:
            start = asyncio.create_task(spawner.run(released.wait))
            settled = asyncio.create_task(spawner.settle())
            early, _ = await asyncio.wait([settled], timeout=0.05)
            released.set()
            await asyncio.gather(start, settled)
            return early

    assert not asyncio.run(main())


def test_without_a_thread_the_start_fails_as_at_the_limit_on_processes(monkeypatch):
    def refuse(_):
        raise RuntimeError("can't start new thread")

    async def main():
        with closing(Spawner()) as spawner, monkeypatch.context() as patch:
            patch.setattr(threading.Thread, "start", refuse)
            await spawner.run(lambda: 1)

    with pytest.raises(OSError, match=os.strerror(errno.EAGAIN)):
        asyncio.run(main())


def test_a_process_that_is_cancelled_as_it_starts_is_ended(monkeypatch):
    pids, released = [], threading.Event()

    def slow_spawn(*arguments):
        pids.append(spawn(*arguments))
        released.wait()
        return pids[0]

    async def main(scratch):
        processes = Processes(scratch, Grace(), owns_process=False)
        command = Command(["sleep", "600"], dict(os.environb), os.getcwd())
        capture = Capture(NoLog(None, ""), scratch, Secrets())
        start = asyncio.create_task(processes.start(command, capture))
        while not pids:
            await asyncio.sleep(0.001)
        start.cancel()
        released.set()
        await asyncio.wait([start])
        outcome = start.cancelled(), is_alive(pids[0])
        await processes.close()
        return outcome

    monkeypatch.setattr(manager, "spawn", slow_spawn)
    with closing(Scratch()) as scratch:
        assert asyncio.run(main(scratch)) == (True, False)
