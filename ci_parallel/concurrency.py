"""`run_with_concurrency`: the engine's scheduling, for async callables."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Generic, TypeVar

from ci_parallel.core.bounds import MAX_ITEMS
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.jobs import Call, Job
from ci_parallel.core.order import Link, order_of
from ci_parallel.core.plan import Loop, Members, Plan, Source, Step, Work
from ci_parallel.core.results import Reply, Stop, StopReason
from ci_parallel.engine.scheduler import Scheduler
from ci_parallel.system.scratch import Scratch
from ci_parallel.system.workspace import Workspace

T = TypeVar("T")


@dataclass(frozen=True)
class ConcurrencyResult(Generic[T]):
    # Of the tasks that finished, in input order. One that raised has its exception here.
    results: list[T | Exception]
    # The lowest position, among all the tasks given, of one that failed.
    first_failure_index: int | None
    # `cancel` was set before the tasks were through.
    aborted: bool


async def run_with_concurrency(
    tasks: Iterable[Callable[[], Awaitable[T]]],
    *,
    max_concurrency: int = 4,
    is_failed: Callable[[T], bool] | None = None,
    cancel: asyncio.Event | None = None,
) -> ConcurrencyResult[T]:
    """Call each task, at most `max_concurrency` at a time, until one fails or `cancel` is set.

    A task has failed if it raises or `is_failed` holds for its value. The tasks in flight are then
    cancelled and waited for, and the rest never start. Raises ValueError past 1,000,000 tasks.
    """
    if type(max_concurrency) is not int or max_concurrency < 1:
        raise ValueError(
            f"max_concurrency must be a whole number, 1 or more, not {max_concurrency!r}"
        )
    if cancel and cancel.is_set():
        return ConcurrencyResult([], None, aborted=True)

    runner = _Tasks(list(islice(tasks, MAX_ITEMS + 1)), is_failed, cancel)
    if len(runner.tasks) > MAX_ITEMS:
        raise ValueError(f"there are more than {MAX_ITEMS:,} tasks; run them in several calls")
    each = Step("task", Work("task", None))
    loop = Step("tasks", Loop(Source("range", None), "index", each), max_parallel=max_concurrency)
    scheduler = Scheduler(
        Plan(Members((loop,), order_of([Link()], sequential=True)), max_jobs=max_concurrency),
        names={"inputs": {}, "env": {}},
        runner=runner,
        files=Workspace(Path(), Scratch()),
        sources=lambda kind, argument: range(len(runner.tasks)),
        emit=lambda event: None,
    )

    async def stop_when_asked() -> None:
        await (cancel or asyncio.Event()).wait()
        scheduler.stop(Stop(StopReason.SIGNAL, "cancel"))

    watcher = asyncio.ensure_future(stop_when_asked())
    try:
        await scheduler.run()
    finally:
        watcher.cancel()
        await asyncio.wait([watcher])
    results = [runner.finished[index] for index in sorted(runner.finished)]
    aborted = bool(cancel and cancel.is_set()) and len(results) < len(runner.tasks)
    return ConcurrencyResult(results, min(runner.failed, default=None), aborted)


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

    def prepare(self, job: Job) -> Call:
        return _TaskCall(self.run, job.scope.names["index"])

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


class _TaskCall(Call):
    def __init__(self, run: Callable[[int], Awaitable[None]], index: int) -> None:
        super().__init__({})
        self._run = run
        self._index = index

    async def attempt(self, reply: Reply) -> None:
        await self._run(self._index)
