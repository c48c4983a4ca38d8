"""`run` and `merge`, and the request that a command's options stand for."""

import asyncio
import os
import re
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import NoReturn

import click

from ci_parallel.cli.foreground import run_in_foreground
from ci_parallel.cli.options import PlanOptions
from ci_parallel.cli.streams import print_data, print_or_exit
from ci_parallel.core.bounds import (
    DEFAULT_CACHE_BYTES,
    DEFAULT_CACHE_DIR,
    DEFAULT_OUTPUT_DIR,
    EXIT_FAILED,
    EXIT_USAGE,
    HIGHEST_CEILING,
)
from ci_parallel.core.errors import UsageError
from ci_parallel.core.results import Display
from ci_parallel.core.units import duration_from, parse_size
from ci_parallel.features.selection.only import steps_in
from ci_parallel.features.shards.division import parse_shard
from ci_parallel.github.commands import (
    command,
    escape_commands,
    escape_commands_in_json,
    is_in_workflow,
)
from ci_parallel.github.workflow import report_rejection
from ci_parallel.loader.load import DEFAULT_PLANS, default_plan, read_plan
from ci_parallel.loader.settings import Assignment, Options, parse_inputs
from ci_parallel.run.context import RunContext
from ci_parallel.run.dry_run import dry_run
from ci_parallel.run.features import load
from ci_parallel.run.request import RunRequest
from ci_parallel.run.selecting import why_nothing_is_left
from ci_parallel.store.directory import RESULTS, supersede
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.signals import STOP_DEADLINE_SECONDS


def run_or_merge(plan: str | None, options: PlanOptions) -> None:
    if note := _why_nothing_is_left(plan, options):
        print(escape_commands(note), file=sys.stderr)
        _exit_with(0, options)
    if not options["dry_run"]:
        supersede(
            Path(options["output_dir"] or DEFAULT_OUTPUT_DIR), spare_shards="directories" in options
        )
    request = request_from(plan, options)
    if options["dry_run"]:
        with closing(RunContext(request, Secrets(), is_dry_run=True)) as context:
            text, error = asyncio.run(dry_run(context))
            print_or_exit(escape_commands(text))
        if error:
            report_rejection(error, os.environ, sets_outputs=False)
            sys.exit(EXIT_USAGE)
        return
    _exit_with(run_in_foreground(request, options["progress"]), options)


def _why_nothing_is_left(plan: str | None, options: PlanOptions) -> str | None:
    """With nothing to rerun, `--failed` must not replace the last run's results with none.

    The run itself reports any mistake. A plan on stdin can be read only once.
    """
    if options.get("failed") and not options.get("only") and plan != "-":
        with suppress(UsageError):
            request = request_from(plan, options)
            if (request.output_path / RESULTS).is_file():
                return why_nothing_is_left(request, load(request).plan)
    return None


def _exit_with(code: int, options: PlanOptions) -> NoReturn:
    if options["prints_json"]:
        path = Path(options["output_dir"] or DEFAULT_OUTPUT_DIR, RESULTS)
        with suppress(FileNotFoundError), path.open("rb") as results:
            if not print_data(map(escape_commands_in_json, results)):
                code = code or EXIT_FAILED
    sys.exit(code)


def request_from(
    plan: str | None, options: PlanOptions, *, needs_inputs: bool = True
) -> RunRequest:
    """Reads the plan, and returns the run that the options ask for. Raises UsageError."""
    assignments = [Assignment(text, f"--set {text}") for text in options.get("assignments", ())]
    for key in ("max_parallel", "failure_mode"):
        if (value := options.get(key)) is not None:
            assignments.append(Assignment(f"defaults.{key}={value}", f"--{key.replace('_', '-')}"))
    ceiling = options["max_parallel_ceiling"]
    load_options = Options(
        inputs=parse_inputs(options.get("inputs", ())),
        assignments=assignments,
        ceiling=None if ceiling is None else Assignment(ceiling, "--max-parallel-ceiling"),
        profile=options["profile"],
        needs_inputs=needs_inputs,
    )
    workspace, size = Path.cwd(), options.get("cache_size")
    resume, shard, timings = options.get("resume"), options.get("shard"), options.get("timings")
    output_dir = options.get("output_dir") or DEFAULT_OUTPUT_DIR
    if options.get("failed"):  # the prompts that a failed step waits for have been paid for
        resume = resume or output_dir
    return RunRequest(
        source=read_plan(plan_name(plan), workspace),
        options=load_options,
        workspace=workspace,
        environ=dict(os.environ),
        output_dir=Path(output_dir),
        only=options.get("only", ()),
        only_failed=options.get("failed", False),
        resume=Path(resume) if resume else None,
        shard=None if shard is None else parse_shard(shard),
        timings=Path(timings) if timings else None,
        cache_dir=Path(options.get("cache_dir") or DEFAULT_CACHE_DIR),
        cache_bytes=parse_size(size, "--cache-size") if size else DEFAULT_CACHE_BYTES,
        uses_cache=not options.get("no_cache"),
        is_mock=options.get("mock", False),
        display=Display.LIVE if options.get("progress") == "live" else Display.AT_END,
        stop_deadline=stop_deadline_from(options.get("stop_deadline")),
        merge=[Path(directory) for directory in options.get("directories", ())],
    )


def plan_name(given: str | None) -> str:
    """Raises UsageError if there is no plan."""
    default = default_plan(Path.cwd())
    if given and default and re.fullmatch(r"\w[\w-]*", given) and not os.path.isfile(given):
        raise UsageError(
            f"there is no plan '{given}'; for a step of {default}, write --only {given}"
        )
    if (name := default if given is None else given) is None:
        raise UsageError(f"there is no {DEFAULT_PLANS[0]} in {Path.cwd()}; name a plan's file")
    return name


def step_names(context: click.Context) -> list[str]:
    """What `--only` can take, for the shell. There are none if the plan cannot be loaded."""
    # While an option lacks its value, click leaves the arguments before it unparsed.
    plan = context.params.get("plan") or next(iter(context.args), None)
    options: PlanOptions = {"max_parallel_ceiling": str(HIGHEST_CEILING), "profile": None}
    with suppress(UsageError):
        if plan != "-":
            members = load(request_from(plan, options, needs_inputs=False)).plan.members
            return ["/".join(path) for path, _ in steps_in(members)]
    return []


def stop_deadline_from(text: str | None) -> float:
    """Returns the seconds that --stop-deadline allows. Raises UsageError."""
    if text is None:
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
