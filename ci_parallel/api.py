"""`run_plan`: a whole run, from inside another program."""

import asyncio
import json
import logging
import os
from collections.abc import Callable, Mapping
from contextlib import closing
from pathlib import Path
from typing import Any

from ci_parallel.core.errors import UsageError
from ci_parallel.core.results import Outcome
from ci_parallel.core.values import to_text
from ci_parallel.loader.load import read_plan
from ci_parallel.loader.overrides import Assignment
from ci_parallel.loader.settings import Options
from ci_parallel.report.folder import RESULTS, supersede
from ci_parallel.wiring import DEFAULT_OUTPUT_DIR, Request, Run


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
    request = Request(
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
            run.line_readers.append(lambda line: _tell(on_event, line))
        outcome = await _see_through(run)
        if outcome.error and not (run.folder / RESULTS).exists():
            raise OSError(outcome.error.message)
        results: dict[str, Any] = json.loads((run.folder / RESULTS).read_bytes())
        return results


async def _see_through(run: Run) -> Outcome:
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


def _tell(on_event: Callable[[dict[str, Any]], object], line: bytes) -> None:
    try:
        on_event(json.loads(line))
    except Exception:
        logging.getLogger("ci_parallel").exception("on_event raised; the run goes on")
