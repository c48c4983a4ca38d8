"""`run` and `merge`, and the request that a command's options stand for."""

import asyncio
import os
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ci_parallel.cli.foreground import run_in_foreground
from ci_parallel.cli.streams import print_data, print_or_exit
from ci_parallel.core.bounds import (
    DEFAULT_CACHE_BYTES,
    DEFAULT_CACHE_DIR,
    DEFAULT_OUTPUT_DIR,
    EXIT_FAILED,
    EXIT_USAGE,
)
from ci_parallel.core.errors import UsageError
from ci_parallel.core.results import Display
from ci_parallel.core.units import duration_from, parse_size
from ci_parallel.features.shards.division import parse_shard
from ci_parallel.github.commands import (
    command,
    escape_commands,
    escape_commands_in_json,
    is_in_workflow,
)
from ci_parallel.github.workflow import report_rejection
from ci_parallel.loader.load import read_plan
from ci_parallel.loader.settings import Assignment, Options, parse_inputs
from ci_parallel.run.context import RunContext
from ci_parallel.run.dry_run import dry_run
from ci_parallel.run.request import RunRequest
from ci_parallel.store.directory import RESULTS, supersede
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.signals import STOP_DEADLINE_SECONDS


def run_or_merge(plan: str, given: dict[str, Any]) -> None:
    if not given["dry_run"]:
        supersede(
            Path(given["output_dir"] or DEFAULT_OUTPUT_DIR), spare_shards="directories" in given
        )
    request = request_from(plan, given)
    if given["dry_run"]:
        with closing(RunContext(request, Secrets(), is_dry_run=True)) as context:
            text, error = asyncio.run(dry_run(context))
            print_or_exit(escape_commands(text))
        if error:
            report_rejection(error, os.environ, sets_outputs=False)
            sys.exit(EXIT_USAGE)
        return
    code = run_in_foreground(request, given["progress"])
    if given["prints_json"]:
        with suppress(FileNotFoundError), (request.output_dir / RESULTS).open("rb") as results:
            if not print_data(map(escape_commands_in_json, results)):
                code = code or EXIT_FAILED
    sys.exit(code)


def request_from(plan: str, given: dict[str, Any], *, needs_inputs: bool = True) -> RunRequest:
    """Raises UsageError."""
    assignments = [Assignment(text, f"--set {text}") for text in given.get("assignments", ())]
    for key in ("max_parallel", "failure_mode"):
        if (value := given.get(key)) is not None:
            assignments.append(Assignment(f"defaults.{key}={value}", f"--{key.replace('_', '-')}"))
    ceiling = given["max_parallel_ceiling"]
    options = Options(
        inputs=parse_inputs(given.get("inputs", ())),
        assignments=assignments,
        ceiling=None if ceiling is None else Assignment(ceiling, "--max-parallel-ceiling"),
        profile=given["profile"],
        needs_inputs=needs_inputs,
    )
    workspace, size = Path.cwd(), given.get("cache_size")
    return RunRequest(
        source=read_plan(plan, workspace),
        options=options,
        workspace=workspace,
        environ=dict(os.environ),
        output_dir=Path(given.get("output_dir") or DEFAULT_OUTPUT_DIR),
        resume=Path(given["resume"]) if given.get("resume") else None,
        shard=None if given.get("shard") is None else parse_shard(given["shard"]),
        timings=Path(given["timings"]) if given.get("timings") else None,
        cache_dir=Path(given.get("cache_dir") or DEFAULT_CACHE_DIR),
        cache_bytes=parse_size(size, "--cache-size") if size else DEFAULT_CACHE_BYTES,
        uses_cache=not given.get("no_cache"),
        is_mock=given.get("mock", False),
        display=Display.LIVE if given.get("progress") == "live" else Display.AT_END,
        stop_deadline=stop_deadline_from(given),
        merge=[Path(directory) for directory in given.get("directories", ())],
    )


def stop_deadline_from(given: dict[str, Any]) -> float:
    """Raises UsageError."""
    if (text := given.get("stop_deadline")) is None:
        return STOP_DEADLINE_SECONDS
    seconds = 0.0
    with suppress(ValueError):
        seconds = duration_from(text)
    if seconds < STOP_DEADLINE_SECONDS:
        raise UsageError(f"--stop-deadline must be a duration of 7s or more, not '{text}'")
    if is_in_workflow(os.environ):
        message = "--stop-deadline is ignored, since GitHub kills a cancelled step after 7.5 s"
        print(command("warning", message), file=sys.stderr)
        return STOP_DEADLINE_SECONDS
    return seconds
