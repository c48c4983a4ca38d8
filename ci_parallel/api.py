"""The public functions."""

import asyncio
import json
import logging
import os
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import closing
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import Any, Generic, TypeVar

from ci_parallel.core.bounds import MAX_ITEMS
from ci_parallel.core.errors import UsageError
from ci_parallel.core.results import Outcome
from ci_parallel.core.values import to_text
from ci_parallel.loader.load import read_plan
from ci_parallel.loader.overrides import Assignment
from ci_parallel.loader.settings import Options
from ci_parallel.run.callables import run_callables
from ci_parallel.run.execution import DEFAULT_OUTPUT_DIR, Run, RunRequest
from ci_parallel.store.directory import RESULTS, supersede

__all__ = ["ConcurrencyResult", "UsageError", "run_plan", "run_with_concurrency"]

T = TypeVar("T")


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
) -> dict[str, Any]:
    """Run a plan in the current folder, and return what `results.json` holds.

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
        given = json.loads(json.dumps(dict(inputs or {}), allow_nan=False))
        texts = {key: f"{key}={to_text(value)}" for key, value in settings.items()}
    except (TypeError, ValueError) as error:
        raise UsageError(f"inputs and overrides must be JSON values: {error}") from None
    options = Options(
        inputs=given,
        assignments=[Assignment(text, f"run_plan({text})") for text in texts.values()],
        ceiling=None
        if max_parallel_ceiling is None
        else Assignment(str(max_parallel_ceiling), "run_plan()"),
        profile=os.fspath(profile) if profile else None,
    )
    workspace = Path.cwd()
    request = RunRequest(
        read_plan(os.fspath(path), workspace),
        options,
        workspace,
        dict(os.environ),
        Path(output_dir),
        None if resume is None else Path(resume),
        owns_process=False,
    )
    with closing(Run(request)) as run:
        if on_event:
            run.line_readers.append(lambda line: _notify(on_event, line))
        outcome = await _run_to_end(run)
        if outcome.error and not (run.directory / RESULTS).exists():
            raise OSError(outcome.error.message)
        results: dict[str, Any] = json.loads((run.directory / RESULTS).read_bytes())
        return results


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

    given = list(islice(tasks, MAX_ITEMS + 1))
    if len(given) > MAX_ITEMS:
        raise ValueError(f"there are more than {MAX_ITEMS:,} tasks; run them in several calls")
    results, first_failure = await run_callables(given, max_concurrency, is_failed, cancel)
    aborted = bool(cancel and cancel.is_set()) and len(results) < len(given)
    return ConcurrencyResult(results, first_failure, aborted)


async def _run_to_end(run: Run) -> Outcome:
    task = asyncio.ensure_future(run.execute())
    cancellation = None
    while not task.done():
        try:
            await asyncio.wait([task])
        except asyncio.CancelledError as error:
            cancellation = error
            run.interruption.request("the caller")
    outcome = task.result()
    if cancellation:
        raise cancellation
    return outcome


def _notify(on_event: Callable[[dict[str, Any]], object], line: bytes) -> None:
    try:
        on_event(json.loads(line))
    except Exception:
        logging.getLogger("ci_parallel").exception("on_event raised; the run goes on")
