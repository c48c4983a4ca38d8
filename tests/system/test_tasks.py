"""Blocking work in threads."""

import asyncio
import threading
import time

import pytest

from ci_parallel.system.tasks import in_stoppable_thread


def test_long_work_overlaps_and_leaves_the_event_loop_free():
    started, released = [], threading.Event()

    def work(check_stop):
        started.append(True)
        while not released.wait(0.001):
            check_stop()
        return "done"

    async def main():
        both = asyncio.gather(in_stoppable_thread(work), in_stoppable_thread(work))
        async with asyncio.timeout(30):
            while len(started) < 2:
                await asyncio.sleep(0.001)
        released.set()
        return await both

    assert asyncio.run(main()) == ["done", "done"]


def test_a_cancellation_comes_through_only_once_the_work_has_stopped():
    steps = []

    def work(check_stop):
        steps.append("started")
        try:
            while True:
                time.sleep(0.001)
                check_stop()
        finally:
            steps.append("stopped")

    async def main():
        task = asyncio.ensure_future(in_stoppable_thread(work))
        while not steps:
            await asyncio.sleep(0.001)
        task.cancel()
        with pytest.raises(asyncio.CancelledError):
            await task
        return list(steps)

    assert asyncio.run(main()) == ["started", "stopped"]
