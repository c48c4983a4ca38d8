"""The options that several commands share, and the types in which click hands them over."""

from collections.abc import Callable
from typing import Any, TypedDict, TypeVar

import click

from ci_parallel.core.bounds import DEFAULT_CACHE_DIR, DEFAULT_OUTPUT_DIR, PROGRESS_STYLES

Command = TypeVar("Command", bound=Callable[..., Any])
# This type makes the shell complete file names. Whoever opens the path reports what is wrong.
PATH = click.Path(readable=False)


class PlanOptions(TypedDict, total=False):
    """The options of the commands that read a plan. Each command has only some of them."""

    max_parallel_ceiling: str | None
    profile: str | None
    inputs: tuple[str, ...]
    assignments: tuple[str, ...]
    max_parallel: str | None
    failure_mode: str | None
    stop_deadline: str | None
    output_dir: str
    resume: str | None
    timings: str | None
    cache_dir: str
    cache_size: str | None
    no_cache: bool
    dry_run: bool
    mock: bool
    prints_json: bool
    progress: str
    shard: str | None
    only: tuple[str, ...]
    failed: bool
    directories: tuple[str, ...]


class FilterOptions(TypedDict):
    """The options that `each` and `all` share."""

    max_parallel: str | None
    fail_fast: bool
    retries: int | None
    timeout: str | None
    output_dir: str | None
    stop_deadline: str | None
    print_plan: bool
    live: bool


def together(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    """Combines options into one decorator, which lists them in this order."""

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
        type=PATH,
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
        type=PATH,
        default=DEFAULT_OUTPUT_DIR,
        show_default=True,
        help="Where results and logs go.",
    ),
    click.option(
        "--resume",
        metavar="DIR",
        type=PATH,
        help="Reuse finished work from an earlier run's directory.",
    ),
    click.option(
        "--timings",
        metavar="PATH",
        type=PATH,
        help="Start the longest items first, and pack shards, by an earlier run's times.",
    ),
    click.option(
        "--cache-dir",
        metavar="DIR",
        type=PATH,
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
