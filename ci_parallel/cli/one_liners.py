"""`each` and `all`: a plan from the command line, whose jobs' stdout becomes ours."""

import os
from collections.abc import Callable
from typing import Any

import click

from ci_parallel.cli.options import PATH, STOP_DEADLINE_OPTION, together
from ci_parallel.core.bounds import DEFAULT_CEILING
from ci_parallel.core.errors import UsageError
from ci_parallel.core.text import to_utf8


def _options(usual_limit: str) -> Callable[[Any], Any]:
    return together(
        click.option(
            "-j",
            "-P",
            "--max-parallel",
            metavar="N",
            help=f"The most jobs at once: a number, auto, or 0 for 256. [default: {usual_limit}]",
        ),
        click.option(
            "--fail-fast", is_flag=True, help="At the first failure, stop all other jobs."
        ),
        click.option(
            "--retries", metavar="N", type=click.IntRange(0), help="Try a failed job N more times."
        ),
        click.option("--timeout", metavar="TIME", help="For each attempt: seconds, 10m or 1h30m."),
        click.option(
            "--output-dir", metavar="DIR", type=PATH, help="Keep the results and the logs there."
        ),
        STOP_DEADLINE_OPTION,
        click.option("--print-plan", is_flag=True, help="Print the plan, and run nothing."),
    )


@click.command(context_settings={"allow_interspersed_args": False})
@_options("auto, the usable CPUs")
@click.option(
    "-0", "--null", is_flag=True, help="Items on stdin end with NUL, as find -print0's do."
)
@click.option("--glob", metavar="PATTERN", help="Take the paths that match, instead of stdin.")
@click.option(
    "--file", metavar="FILE", type=PATH, help="Take the items of a file, instead of stdin."
)
@click.argument("command", nargs=-1, required=True)
def each(command: tuple[str, ...], **given: Any) -> None:
    """Run COMMAND for each line of stdin, and print the output in that order.

    {} is the item, which is appended if there is no {}. No shell is used, unless COMMAND is one
    quoted script.
    """
    from ci_parallel.cli.command_runs import run_step
    from ci_parallel.loader.command_plans import each_step

    sources = [{key: given[key]} for key in ("glob", "file") if given[key] is not None]
    if len(sources) + given["null"] > 1:
        raise UsageError("the items have one source; give only one of -0, --glob and --file")
    source = sources[0] if sources else {"stdin": "nul" if given["null"] else "lines"}
    run_step("<each>", each_step(_checked(command), source), "auto", given)


@click.command("all")
@_options("all, up to 32")
@click.argument("scripts", metavar="SCRIPT...", nargs=-1, required=True)
def all_scripts(scripts: tuple[str, ...], **given: Any) -> None:
    """Run the SCRIPTs at once, and print their output in that order."""
    from ci_parallel.cli.command_runs import run_step
    from ci_parallel.loader.command_plans import all_step

    if not all(map(str.strip, scripts)):
        raise UsageError("one of the scripts is empty; is a variable in it not set?")
    run_step("<all>", all_step(_checked(scripts)), min(len(scripts), DEFAULT_CEILING), given)


def _checked(words: tuple[str, ...]) -> tuple[str, ...]:
    if not words[0].strip():
        raise UsageError("the command is empty")
    if any(to_utf8(word) != os.fsencode(word) for word in words):
        raise UsageError("the command is not UTF-8; hand such a value in as an item or a variable")
    return words
