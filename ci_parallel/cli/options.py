"""The options that several commands share."""

import os
import sys
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any, TypeVar

import click

from ci_parallel.cli.foreground import PROGRESS_STYLES
from ci_parallel.core.bounds import DEFAULT_CACHE_BYTES
from ci_parallel.core.errors import UsageError
from ci_parallel.core.results import Display
from ci_parallel.core.shards import parse_shard
from ci_parallel.core.sizes import parse_size
from ci_parallel.core.times import duration_from
from ci_parallel.github.commands import command
from ci_parallel.github.context import is_in_workflow
from ci_parallel.loader.load import read_plan
from ci_parallel.loader.overrides import Assignment
from ci_parallel.loader.settings import Options, parse_inputs
from ci_parallel.run.request import DEFAULT_CACHE_DIR, DEFAULT_OUTPUT_DIR, RunRequest
from ci_parallel.system.signals import STOP_DEADLINE_SECONDS

Command = TypeVar("Command", bound=Callable[..., Any])


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def decorate(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return decorate


ceiling_options = together(
    click.option(
        "--max-parallel-ceiling",
        metavar="N",
        help="Allow limits up to N instead of 32; at most 1024.",
    ),
    click.option(
        "--profile",
        metavar="FILE",
        help="Shared defaults and runners. [default: .github/ci-parallel.yml]",
    ),
)
plan_options = together(
    click.option(
        "--input",
        "inputs",
        metavar="K=V",
        multiple=True,
        help="A value for one of the plan's inputs.",
    ),
    click.option(
        "--set",
        "assignments",
        metavar="PATH=VALUE",
        multiple=True,
        help="Override defaults.KEY, runners.NAME.KEY or STEP.KEY.",
    ),
    click.option(
        "-j",
        "--max-parallel",
        metavar="N",
        help="The most jobs in flight in the whole run, or auto.",
    ),
    click.option("--failure-mode", metavar="MODE", help="fail_fast, drain or continue_on_error."),
    ceiling_options,
)
STOP_DEADLINE_OPTION = click.option(
    "--stop-deadline",
    metavar="TIME",
    help="How long stopping may take after a signal, outside GitHub. [default: 7s]",
)
run_options = together(
    plan_options,
    STOP_DEADLINE_OPTION,
    click.option(
        "--output-dir",
        metavar="DIR",
        default=DEFAULT_OUTPUT_DIR,
        show_default=True,
        help="Where results and logs go.",
    ),
    click.option(
        "--resume", metavar="DIR", help="Reuse finished work from an earlier run's directory."
    ),
    click.option(
        "--timings",
        metavar="PATH",
        help="Start the longest items first, and pack shards, by an earlier run's times.",
    ),
    click.option(
        "--cache-dir",
        metavar="DIR",
        default=DEFAULT_CACHE_DIR,
        show_default=True,
        help="Where jobs with `cache` are stored.",
    ),
    click.option("--cache-size", metavar="SIZE", help="The most that it may hold. [default: 2G]"),
    click.option("--no-cache", is_flag=True, help="Run every job, and store none."),
    click.option(
        "--dry-run",
        is_flag=True,
        help="Show the order, check the templates and estimate the cost; run nothing.",
    ),
    click.option("--mock", is_flag=True, help="Send no prompt: answer each with a placeholder."),
    click.option("--json", "prints_json", is_flag=True, help="Print results.json on stdout."),
    click.option(
        "--progress",
        type=click.Choice(PROGRESS_STYLES),
        default="auto",
        show_default=True,
        help="What to write to stderr.",
    ),
)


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
