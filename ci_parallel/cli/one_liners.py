"""`each` and `all`: a plan from the command line, whose jobs' stdout becomes ours."""

import os
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import click

from ci_parallel.cli.foreground import EXIT_FAILED
from ci_parallel.cli.options import STOP_DEADLINE_OPTION, stop_deadline_from, together
from ci_parallel.cli.streams import print_data
from ci_parallel.core.bounds import DEFAULT_CEILING, HIGHEST_CEILING
from ci_parallel.core.errors import UsageError
from ci_parallel.core.text import to_utf8
from ci_parallel.core.times import duration_from
from ci_parallel.core.values import Json
from ci_parallel.loader.overrides import Assignment
from ci_parallel.loader.settings import Options
from ci_parallel.run.request import DEFAULT_OUTPUT_DIR, RunRequest
from ci_parallel.store.directory import supersede

# For `-j 0`. It fits under the usual limits on open files.
_AS_MANY_AS_POSSIBLE = 256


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
        click.option("--output-dir", metavar="DIR", help="Keep the results and the logs there."),
        STOP_DEADLINE_OPTION,
        click.option("--print-plan", is_flag=True, help="Print the plan, and run nothing."),
    )


@click.command(context_settings={"allow_interspersed_args": False})
@_options("auto, the usable CPUs")
@click.option(
    "-0", "--null", is_flag=True, help="Items on stdin end with NUL, as find -print0's do."
)
@click.option("--glob", metavar="PATTERN", help="Take the paths that match, instead of stdin.")
@click.option("--file", metavar="FILE", help="Take the items of a file, instead of stdin.")
@click.argument("command", nargs=-1, required=True)
def each(command: tuple[str, ...], **given: Any) -> None:
    """Run COMMAND for each line of stdin, and print the output in that order.

    {} is the item, which is appended if there is no {}. No shell is used, unless COMMAND is one
    quoted script.
    """
    from ci_parallel.loader.command_plans import each_step

    sources = [{key: given[key]} for key in ("glob", "file") if given[key] is not None]
    if len(sources) + given["null"] > 1:
        raise UsageError("the items have one source; give only one of -0, --glob and --file")
    source = sources[0] if sources else {"stdin": "nul" if given["null"] else "lines"}
    _run("<each>", each_step(_checked(command), source), "auto", given)


@click.command("all")
@_options("all, up to 32")
@click.argument("scripts", metavar="SCRIPT...", nargs=-1, required=True)
def all_scripts(scripts: tuple[str, ...], **given: Any) -> None:
    """Run the SCRIPTs at once, and print their output in that order."""
    from ci_parallel.loader.command_plans import all_step

    if not all(map(str.strip, scripts)):
        raise UsageError("one of the scripts is empty; is a variable in it not set?")
    _run("<all>", all_step(_checked(scripts)), min(len(scripts), DEFAULT_CEILING), given)


def _checked(words: tuple[str, ...]) -> tuple[str, ...]:
    if not words[0].strip():
        raise UsageError("the command is empty")
    if any(to_utf8(word) != os.fsencode(word) for word in words):
        raise UsageError("the command is not UTF-8; hand such a value in as an item or a variable")
    return words


def _run(name: str, step: Json, usual_limit: int | str, given: dict[str, Any]) -> None:
    from ci_parallel.cli.filter import run_as_filter
    from ci_parallel.loader.command_plans import plan_of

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
