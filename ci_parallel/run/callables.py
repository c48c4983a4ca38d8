"""Runs async callables as the items of a loop, for `run_with_concurrency`."""

import asyncio
from collections.abc import Awaitable, Callable
from pathlib import Path
from typing import Generic, TypeVar

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.files import FILES
from ci_parallel.core.jobs import Job, PreparedJob
from ci_parallel.core.order import Link, order_of
from ci_parallel.core.plan import JobSpec, Loop, Members, Plan, Source, SourceKind, Step
from ci_parallel.core.results import AttemptOutput, Kind, Stop, StopReason
from ci_parallel.engine.context import EngineContext
from ci_parallel.engine.scheduler import Scheduler
from ci_parallel.system.scratch import Scratch
from ci_parallel.system.workspace import Workspace

T = TypeVar("T")


async def run_callables(
    tasks: list[Callable[[], Awaitable[T]]],
    max_concurrency: int,
    is_failed: Callable[[T], bool] | None,
    cancel: asyncio.Event | None,
) -> tuple[list[T | Exception], int | None]:
    """The values of those that finished, in input order, and the lowest index that failed."""
    runner = _Tasks(tasks, is_failed, cancel)
    each = Step("task", JobSpec(Kind.RUN, None))
    loop = Step(
        "tasks", Loop(Source(SourceKind.RANGE, None), "index", each), max_parallel=max_concurrency
    )
    context = EngineContext(
        names={"inputs": {}, "env": {}, FILES: Workspace(Path(), Scratch())},
        runner=runner,
        sources=lambda root, kind, argument: range(len(tasks)),
        emit=lambda event: None,
    )
    members = Members((loop,), order_of([Link()], sequential=True))
    scheduler = Scheduler(Plan(members, max_jobs=max_concurrency), context)

    async def stop_when_asked() -> None:
        await (cancel or asyncio.Event()).wait()
        scheduler.stop(Stop(StopReason.SIGNAL, "cancel"))

    watcher = asyncio.ensure_future(stop_when_asked())
    try:
        await scheduler.run()
    finally:
        watcher.cancel()
        await asyncio.wait([watcher])
    values = [runner.finished[index] for index in sorted(runner.finished)]
    return values, min(runner.failed, default=None)


class _Tasks(Generic[T]):
    def __init__(
        self,
        tasks: list[Callable[[], Awaitable[T]]],
        is_failed: Callable[[T], bool] | None,
        cancel: asyncio.Event | None,
    ) -> None:
        self.tasks = tasks
        self.finished: dict[int, T | Exception] = {}
        self.failed: list[int] = []
        self._is_failed = is_failed
        self._cancel = cancel

    def prepare(self, job: Job) -> PreparedJob:
        return _PreparedTask(self.run, job.scope.names["index"])

    async def run(self, index: int) -> None:
        # A task that was admitted before the failure or the cancel reached the scheduler.
        if self.failed or (self._cancel and self._cancel.is_set()):
            raise StepError(Code.CANCELLED, "not started")
        try:
            self.finished[index] = value = await self.tasks[index]()
            if not (self._is_failed and self._is_failed(value)):
                return
        except Exception as error:
            self.finished[index] = error
        except asyncio.CancelledError:
            task = asyncio.current_task()
            if task and task.cancelling():
                raise
            self.finished[index] = RuntimeError("the task awaited something that was cancelled")
        self.failed.append(index)
        raise StepError(Code.STEP_FAILED, "the task failed")


class _PreparedTask(PreparedJob):
    def __init__(self, run: Callable[[int], Awaitable[None]], index: int) -> None:
        super().__init__({})
        self._run = run
        self._index = index

    async def run(self, attempt: AttemptOutput) -> None:
        await self._run(self._index)
