"""`ci-parallel` and its commands. Each imports what it needs, so that `--help` stays fast."""

import json
import os
import signal
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any, Unpack

import click

from ci_parallel import __version__
from ci_parallel.cli.options import (
    PATH,
    STOP_DEADLINE_OPTION,
    FilterOptions,
    PlanOptions,
    ceiling_options,
    plan_options,
    run_options,
    together,
)
from ci_parallel.cli.streams import open_closed_streams, print_or_exit
from ci_parallel.core.bounds import DEFAULT_CEILING, EXIT_FAILED, EXIT_USAGE
from ci_parallel.core.errors import UsageError
from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_utf8
from ci_parallel.core.values import listing

_RUNNING_COMMANDS = ("run", "merge", "action")


class _Stopped(SystemExit):
    """A signal came before a run took the signals over."""


def _stop(number: int, frame: object) -> None:
    # Python drops an exception that is raised in some places, such as a finalizer, so an alarm
    # raises it again until it is handled.
    signal.signal(signal.SIGALRM, lambda *_: _stop(number, None))
    signal.alarm(1)
    raise _Stopped(128 + number)


class _Commands(click.Group):
    """Sets up the process for any command, and turns its errors into exit codes."""

    def main(self, *arguments: Any, **options: Any) -> Any:
        try:
            return super().main(*arguments, **options)
        except OSError as error:  # as when `--help` is written to a full disk
            print(f"error: {error}", file=sys.stderr)
            sys.exit(EXIT_FAILED)

    def invoke(self, context: click.Context) -> Any:
        from ci_parallel.system.signals import stop_signals

        open_closed_streams()
        # If our parent has us ignore it, the system discards our children's exit codes.
        signal.signal(signal.SIGCHLD, signal.SIG_DFL)
        # As PID 1 we would otherwise ignore SIGTERM.
        for number in stop_signals():
            signal.signal(number, _stop)
        try:
            return super().invoke(context)
        except UsageError as error:
            _reject(error, sets_outputs=context.invoked_subcommand in _RUNNING_COMMANDS)
            sys.exit(EXIT_USAGE)
        except _Stopped:
            signal.alarm(0)
            if context.invoked_subcommand in _RUNNING_COMMANDS:
                from ci_parallel.github.workflow import report_early_stop

                report_early_stop(os.environ)
            raise


def _reject(error: UsageError, *, sets_outputs: bool = False) -> None:
    from ci_parallel.github.workflow import report_rejection

    report_rejection(error, os.environ, sets_outputs=sets_outputs)


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="ci-parallel")
def main() -> None:
    """Fan shell commands, HTTP calls and prompts out under limits, and get one ordered result.

    Exit codes: 0 completed, 1 failed, 2 bad plan or usage (nothing ran), 130 or 143 on a signal.
    """


def _step_names(context: click.Context, option: click.Parameter, start: str) -> list[str]:
    from ci_parallel.cli.running import step_names

    return [name for name in step_names(context) if name.startswith(start)]


@main.command()
@click.argument("plan", type=PATH, required=False)
@click.option(
    "--only",
    metavar="STEP",
    multiple=True,
    shell_complete=_step_names,
    help="Run this step and what it waits for: lint, checks/lint or 'tests[*io*]'.",
)
@click.option("--failed", is_flag=True, help="Run what failed or never finished the last time.")
@run_options
@click.option(
    "--shard", metavar="I/N", help="Run the Ith of N shares of the loops with `shard: true`."
)
def run(plan: str | None, **options: Unpack[PlanOptions]) -> None:
    """Run PLAN, a YAML or JSON file, or - for stdin. By default it is ci-parallel.yml."""
    from ci_parallel.cli.running import run_or_merge

    run_or_merge(plan, options)


@main.command()
@click.argument("plan", type=PATH)
@click.argument("directories", metavar="DIR...", type=PATH, nargs=-1, required=True)
@run_options
def merge(plan: str, **options: Unpack[PlanOptions]) -> None:
    """Join the output directories of shards, then run the steps after the sharded loops."""
    from ci_parallel.cli.running import run_or_merge

    run_or_merge(plan, options)


@main.command()
@click.argument("plans", metavar="[PLAN]...", type=PATH, nargs=-1)
@plan_options
def validate(plans: tuple[str, ...], **options: Unpack[PlanOptions]) -> None:
    """Check plans without running them, and report every problem."""
    from ci_parallel.cli.running import plan_name, request_from
    from ci_parallel.run.features import load

    all_valid = True
    for plan in plans or [plan_name(None)]:
        try:
            notices = load(request_from(plan, options)).notices
        except UsageError as error:
            _reject(error)
            all_valid = False
        else:
            click.echo(
                "".join(f"{notice.label}: {notice.message}\n" for notice in notices)
                + f"{plan}: valid",
                err=True,
            )
    sys.exit(0 if all_valid else EXIT_USAGE)


@main.command()
@click.argument("plan", type=PATH, required=False)
@plan_options
def materialize(plan: str | None, **options: Unpack[PlanOptions]) -> None:
    """Print the effective plan: settings applied, sub-plans and prompt files written out."""
    from ci_parallel.cli.running import request_from
    from ci_parallel.loader.writing import as_yaml
    from ci_parallel.run.features import load
    from ci_parallel.run.preflight import mask_secret_inputs

    request = request_from(plan, options, needs_inputs=False)
    loaded = load(request)
    if masked := mask_secret_inputs(loaded, request.options.inputs, request.environ):
        click.echo(
            f"note: masked as secret: {listing(masked)}; pass --input when you run it", err=True
        )
    print_or_exit(as_yaml(loaded.document).removesuffix("\n"))


@main.command(name="set")
@click.argument("plan", type=PATH)
@click.argument("edits", metavar="PATH=VALUE...", nargs=-1, required=True)
@ceiling_options
def set_values(plan: str, edits: tuple[str, ...], **options: Unpack[PlanOptions]) -> None:
    """Edit PLAN in place, keeping its comments and layout. PATH is as for --set."""
    from ci_parallel.cli.running import request_from
    from ci_parallel.loader.writing import edit, save
    from ci_parallel.run.features import load

    request = request_from(plan, options, needs_inputs=False)
    edited = edit(request.source, edits)
    load(replace(request, source=edited))
    if edited.path:
        save(edited.path, edited.text)
    else:
        print_or_exit(edited.text.removesuffix("\n"))


@main.command()
@click.argument("directory", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json", "html", "junit"]),
    default="text",
    show_default=True,
)
def log(directory: Path, form: str) -> None:
    """Print the run in DIR as a timeline, or as JUnit XML."""
    from ci_parallel.github.commands import escape_commands, escape_commands_in_json
    from ci_parallel.report.timeline.model import read_timeline
    from ci_parallel.report.timeline.rendering import timeline_page, timeline_text
    from ci_parallel.run.preflight import add_workflow_secrets
    from ci_parallel.system.redaction import Secrets

    secrets = Secrets()
    add_workflow_secrets(secrets, os.environ, {})
    secrets.add_from(os.environ)
    if form == "html":
        file = Path("/dev/stdout").resolve()
        print_or_exit(timeline_page(directory, secrets, file.parent if file.is_file() else Path()))
    elif form == "junit":
        from ci_parallel.report.junit import junit_of

        print_or_exit(junit_of(directory))
    elif form == "json":
        print_or_exit(
            escape_commands_in_json(json.dumps(read_timeline(directory)).encode()).decode()
        )
    else:
        print_or_exit(escape_commands(timeline_text(directory, secrets)))


@main.command()
@click.argument("name", type=click.Choice(["plan", "profile", "results", "turn-log"]))
def schema(name: str) -> None:
    """Print the JSON Schema of a plan, a profile, results.json or a line of the turn log."""
    from ci_parallel.loader.json_schema import plan_schema, profile_schema
    from ci_parallel.runners.dispatch import RUNNER_TYPES
    from ci_parallel.store.json_schema import RESULTS_SCHEMA, TURN_LOG_SCHEMA

    schemas = {
        "plan": plan_schema(RUNNER_TYPES),
        "profile": profile_schema(RUNNER_TYPES),
        "results": RESULTS_SCHEMA,
        "turn-log": TURN_LOG_SCHEMA,
    }
    print_or_exit(json.dumps(schemas[name], indent=2))


@main.command()
@click.option("--host", is_flag=True, hidden=True)
def action(host: bool) -> None:
    """The entry point of the GitHub actions. Reads INPUT_* variables."""
    from ci_parallel.cli.action import run_action

    sys.exit(run_action(on_host=host))


# `each` and `all` make a plan from the command line, and print their jobs' stdout as ours.


def _filter_options(usual_limit: str) -> Callable[[Any], Any]:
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
        click.option(
            "--live", is_flag=True, help="Print each line as it comes, after its job's name."
        ),
        click.option("--print-plan", is_flag=True, help="Print the plan, and run nothing."),
    )


@main.command(context_settings={"allow_interspersed_args": False})
@_filter_options("auto, the usable CPUs")
@click.option(
    "-0", "--null", is_flag=True, help="Items on stdin end with NUL, as find -print0's do."
)
@click.option("--glob", metavar="PATTERN", help="Take the paths that match, instead of stdin.")
@click.option(
    "--file", metavar="FILE", type=PATH, help="Take the items of a file, instead of stdin."
)
@click.option(
    "-n", "--max-args", metavar="N", type=click.IntRange(1), help="Give each command N items."
)
@click.argument("command", nargs=-1, required=True)
def each(
    command: tuple[str, ...],
    null: bool,
    glob: str | None,
    file: str | None,
    max_args: int | None,
    **options: Unpack[FilterOptions],
) -> None:
    """Run COMMAND for each line of stdin, and print the output in that order.

    {} is the item, which is appended if there is no {}, and {{}} is a literal {}. No shell is used,
    unless COMMAND is one quoted script.
    """
    from ci_parallel.cli.filter import run_step
    from ci_parallel.loader.command_plans import each_step

    sources = [{key: value} for key, value in (("glob", glob), ("file", file)) if value is not None]
    if len(sources) + null > 1:
        raise UsageError("the items have one source; give only one of -0, --glob and --file")
    source = sources[0] if sources else {"stdin": "nul" if null else "lines"}
    run_step("<each>", each_step(_checked_command(command), source, max_args), "auto", options)


@main.command("all")
@_filter_options("all, up to 32")
@click.argument("scripts", metavar="SCRIPT...", nargs=-1, required=True)
def all_scripts(scripts: tuple[str, ...], **options: Unpack[FilterOptions]) -> None:
    """Run the SCRIPTs at once, and print their output in that order."""
    from ci_parallel.cli.filter import run_step
    from ci_parallel.loader.command_plans import all_step

    if not all(map(str.strip, scripts)):
        raise UsageError("one of the scripts is empty; is a variable in it not set?")
    run_step(
        "<all>", all_step(_checked_command(scripts)), min(len(scripts), DEFAULT_CEILING), options
    )


def _checked_command(words: tuple[str, ...]) -> tuple[str, ...]:
    if not words[0].strip():
        raise UsageError("the command is empty")
    if any(to_utf8(word) != os.fsencode(word) for word in words):
        raise UsageError("the command is not UTF-8; hand such a value in as an item or a variable")
    return words
