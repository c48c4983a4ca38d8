"""The public functions."""

import asyncio
import json
import logging
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

from ci_parallel.core.attempts import AttemptOutput
from ci_parallel.core.bounds import DEFAULT_OUTPUT_DIR, MAX_ITEMS
from ci_parallel.core.errors import Code, StepError, UsageError
from ci_parallel.core.files import FILES
from ci_parallel.core.results import Kind, Stop, StopReason
from ci_parallel.core.values import to_text
from ci_parallel.engine.context import EngineContext
from ci_parallel.engine.extensions import Extensions
from ci_parallel.engine.scheduler import Scheduler
from ci_parallel.loader.load import read_plan
from ci_parallel.loader.settings import Assignment, Options
from ci_parallel.plan.jobs import Job, PreparedJob
from ci_parallel.plan.steps import (
    Items,
    ItemSource,
    JobSpec,
    Link,
    Loop,
    Members,
    Plan,
    Step,
    order_of,
)
from ci_parallel.run.context import open_context
from ci_parallel.run.execution import Run
from ci_parallel.run.request import RunRequest
from ci_parallel.store.directory import RESULTS, supersede
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.scratch import Scratch
from ci_parallel.system.signals import Interruption
from ci_parallel.system.tasks import wait_despite_cancel
from ci_parallel.system.workspace import Workspace

T = TypeVar("T")

__all__ = ["ConcurrencyResult", "UsageError", "run_plan", "run_with_concurrency"]


async def run_plan(
    path: str | os.PathLike[str],
    *,
    inputs: Mapping[str, Any] | None = None,
    overrides: Mapping[str, Any] | None = None,
    max_parallel: int | None = None,
    failure_mode: str | None = None,
    max_parallel_ceiling: int | None = None,
    profile: str | os.PathLike[str] | None = None,
    output_dir: str | os.PathLike[str] = DEFAULT_OUTPUT_DIR,
    resume: str | os.PathLike[str] | None = None,
    on_event: Callable[[dict[str, Any]], object] | None = None,
    mock: bool = False,
) -> dict[str, Any]:
    """Run a plan in the current directory, and return what `results.json` holds.

    A run that fails returns too: look at its `status`. `overrides` maps the PATH of `--set` to its
    value. `on_event` is given each entry of the turn log; if it raises, that is logged and the run
    goes on. Cancelling this stops the jobs and writes the results before the cancellation goes on.

    Raises UsageError if nothing could run, and OSError if the results could not be written.
    """
    supersede(Path(output_dir))
    short_forms = {"defaults.max_parallel": max_parallel, "defaults.failure_mode": failure_mode}
    settings = {
        **(overrides or {}),
        **{key: value for key, value in short_forms.items() if value is not None},
    }
    try:
        json_inputs = json.loads(json.dumps(dict(inputs or {}), allow_nan=False))
        texts = {key: f"{key}={to_text(value)}" for key, value in settings.items()}
    except (TypeError, ValueError) as error:
        raise UsageError(f"inputs and overrides must be JSON values: {error}") from None
    options = Options(
        inputs=json_inputs,
        assignments=[Assignment(text, f"run_plan({text})") for text in texts.values()],
        ceiling=None
        if max_parallel_ceiling is None
        else Assignment(str(max_parallel_ceiling), "run_plan()"),
        profile=os.fspath(profile) if profile else None,
    )
    workspace = Path.cwd()
    request = RunRequest(
        source=read_plan(os.fspath(path), workspace),
        options=options,
        workspace=workspace,
        environ=dict(os.environ),
        output_dir=Path(output_dir),
        resume=None if resume is None else Path(resume),
        is_mock=mock,
        owns_process=False,
    )
    readers = [partial(_notify, on_event)] if on_event else []
    with open_context(request, Secrets()) as context, closing(Interruption()) as interruption:
        task = asyncio.ensure_future(Run(context, interruption, line_readers=readers).execute())
        cancellation = await wait_despite_cancel(task, partial(interruption.request, "the caller"))
        outcome = task.result()
        if cancellation:
            raise cancellation
        with suppress(OSError):
            results: dict[str, Any] = json.loads((request.output_path / RESULTS).read_bytes())
            return results
    raise OSError(outcome.error.message if outcome.error else f"{RESULTS} has been removed")


@dataclass(frozen=True)
class ConcurrencyResult(Generic[T]):
    # The values of the tasks that finished, in input order. A task that raised has its exception
    # here.
    results: list[T | Exception]
    # The lowest position, among all the tasks given, of one that failed.
    first_failure_index: int | None
    # Whether `cancel` was set before all the tasks had finished.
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

    task_list = list(islice(tasks, MAX_ITEMS + 1))
    if len(task_list) > MAX_ITEMS:
        raise ValueError(f"there are more than {MAX_ITEMS:,} tasks; run them in several calls")
    results, first_failure = await _run_as_loop(task_list, max_concurrency, is_failed, cancel)
    aborted = bool(cancel and cancel.is_set()) and len(results) < len(task_list)
    return ConcurrencyResult(results, first_failure, aborted)


def _notify(on_event: Callable[[dict[str, Any]], object], line: bytes) -> None:
    try:
        on_event(json.loads(line))
    except Exception:
        logging.getLogger("ci_parallel").exception("on_event raised; the run goes on")


async def _run_as_loop(
    tasks: list[Callable[[], Awaitable[T]]],
    max_concurrency: int,
    is_failed: Callable[[T], bool] | None,
    cancel: asyncio.Event | None,
) -> tuple[list[T | Exception], int | None]:
    """Runs the tasks as the items of a loop.

    Returns the values of those that finished, in input order, and the lowest index that failed.
    """
    runner = _TaskRunner(tasks, is_failed, cancel)
    each = Step("task", JobSpec(Kind.RUN, None))
    loop = Step("tasks", Loop(ItemSource(), "index", each), max_parallel=max_concurrency)
    context = EngineContext(
        names={"inputs": {}, "env": {}, FILES: Workspace(Path(), Scratch())},
        runner=runner,
        read_items=lambda source, query: Items(range(len(tasks))),
        emit=lambda event: None,
    )
    members = Members((loop,), order_of([Link()], sequential=True))
    scheduler = Scheduler(Plan(members, max_jobs=max_concurrency), context, Extensions())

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


class _TaskRunner(Generic[T]):
    """The runner whose jobs are the caller's tasks."""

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
        # A task may have been admitted before the failure or the cancel reached the scheduler.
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
