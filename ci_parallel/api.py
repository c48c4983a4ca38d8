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

from ci_parallel.core.bounds import MAX_ITEMS
from ci_parallel.core.defaults import DEFAULT_OUTPUT_DIR
from ci_parallel.core.errors import UsageError
from ci_parallel.core.values import to_text
from ci_parallel.loader.load import read_plan
from ci_parallel.loader.overrides import Assignment
from ci_parallel.loader.settings import Options
from ci_parallel.run.callables import run_callables
from ci_parallel.run.context import open_context
from ci_parallel.run.execution import Run
from ci_parallel.run.request import RunRequest
from ci_parallel.store.directory import RESULTS, supersede
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.signals import Interruption
from ci_parallel.system.tasks import wait_despite_cancel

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


def _notify(on_event: Callable[[dict[str, Any]], object], line: bytes) -> None:
    try:
        on_event(json.loads(line))
    except Exception:
        logging.getLogger("ci_parallel").exception("on_event raised; the run goes on")
