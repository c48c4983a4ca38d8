"""From the options of `each` and `all` to a run."""

import os
import sys
from pathlib import Path
from typing import Any

from ci_parallel.cli.filter import run_as_filter
from ci_parallel.cli.requests import stop_deadline_from
from ci_parallel.cli.streams import print_data
from ci_parallel.core.bounds import HIGHEST_CEILING
from ci_parallel.core.defaults import DEFAULT_OUTPUT_DIR, EXIT_FAILED
from ci_parallel.core.errors import UsageError
from ci_parallel.core.text import to_utf8
from ci_parallel.core.times import duration_from
from ci_parallel.core.values import Json
from ci_parallel.loader.command_plans import plan_of
from ci_parallel.loader.overrides import Assignment
from ci_parallel.loader.settings import Options
from ci_parallel.run.request import RunRequest
from ci_parallel.store.directory import supersede

# For `-j 0`. It fits under the usual limits on open files.
_AS_MANY_AS_POSSIBLE = 256


def run_step(name: str, step: Json, usual_limit: int | str, given: dict[str, Any]) -> None:
    defaults = {
        "max_parallel": _limit(given["max_parallel"]) or usual_limit,
        "failure_mode": "fail_fast" if given["fail_fast"] else "continue_on_error",
        "retries": given["retries"],
        "timeout": _timeout(given["timeout"]),
    }
    source = plan_of(name, step, {key: one for key, one in defaults.items() if one is not None})
    if given["print_plan"]:
        sys.exit(0 if print_data([to_utf8(source.text)]) else EXIT_FAILED)
    if given["output_dir"]:
        supersede(Path(given["output_dir"]))
    request = RunRequest(
        source=source,
        # Whoever types the limit is not a plan that must be kept in bounds.
        options=Options(ceiling=Assignment(str(HIGHEST_CEILING), name), reads_profile=False),
        workspace=Path.cwd(),
        environ=dict(os.environ),
        output_dir=Path(given["output_dir"] or DEFAULT_OUTPUT_DIR),
        stop_deadline=stop_deadline_from(given),
        keeps_output=bool(given["output_dir"]),
        has_command_files=False,
    )
    sys.exit(run_as_filter(request))


def _limit(text: str | None) -> int | str | None:
    if text is None or text == "auto":
        return text
    if not (text.isdecimal() and len(text) < 5 and int(text) <= HIGHEST_CEILING):
        raise UsageError(f"-j must be auto or a number from 0 to {HIGHEST_CEILING}, not '{text}'")
    return int(text) or _AS_MANY_AS_POSSIBLE


def _timeout(text: str | None) -> float | None:
    try:
        return None if text is None else duration_from(text)
    except ValueError as error:
        raise UsageError(f"--timeout must be {error}, not '{text}'") from None
