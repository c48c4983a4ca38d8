"""`ci-parallel` and its commands."""

import json
import os
import signal
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import click

from ci_parallel import __version__
from ci_parallel.cli.options import ceiling_options, plan_options, request_from, run_options
from ci_parallel.core.errors import UsageError
from ci_parallel.github.commands import disarm_json
from ci_parallel.report.folder import RESULTS
from ci_parallel.runners.registry import KINDS
from ci_parallel.session import EXIT_USAGE, run_session
from ci_parallel.wiring import Run


class _Commands(click.Group):
    def invoke(self, context: click.Context) -> Any:
        # Until a run takes the signals over. As PID 1 we would otherwise ignore SIGTERM.
        for number in (signal.SIGINT, signal.SIGTERM):
            signal.signal(number, lambda number, frame: sys.exit(128 + number))
        try:
            return super().invoke(context)
        except UsageError as error:
            _refuse(error, sets_outputs=context.invoked_subcommand in ("run", "merge", "action"))
            sys.exit(EXIT_USAGE)


def _refuse(error: UsageError, *, sets_outputs: bool = False) -> None:
    from ci_parallel.github.workflow import report_refusal

    report_refusal(error, os.environ, sets_outputs=sets_outputs)


def _print(text: str) -> None:
    click.echo(text.encode(errors="replace"))


@click.group(
    cls=_Commands,
    context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100},
)
@click.version_option(__version__, prog_name="ci-parallel")
def main() -> None:
    """Fan shell commands, HTTP calls and prompts out under limits, and get one ordered result.

    Exit codes: 0 completed, 1 failed, 2 bad plan or usage (nothing ran), 130 or 143 on a signal.
    """


@main.command()
@click.argument("plan")
@run_options
@click.option(
    "--shard", metavar="I/N", help="Run every Nth item, from the Ith, of loops with `shard: true`."
)
def run(plan: str, **given: Any) -> None:
    """Run PLAN, a YAML or JSON file, or - for stdin."""
    _run(plan, given)


@main.command()
@click.argument("plan")
@click.argument("folders", metavar="DIR...", nargs=-1, required=True)
@run_options
def merge(plan: str, **given: Any) -> None:
    """Join the output folders of shards, then run the steps after the sharded loops."""
    _run(plan, given)


def _run(plan: str, given: dict[str, Any]) -> None:
    request = request_from(plan, given)
    if given["dry_run"]:
        from ci_parallel.preview import preview

        with closing(Run(request)) as planned:
            _print(preview(planned))
        return
    code = run_session(request, given["progress"])
    if given["prints_json"]:
        with suppress(FileNotFoundError), (request.output_dir / RESULTS).open("rb") as results:
            sys.stdout.buffer.writelines(map(disarm_json, results))
            sys.stdout.flush()
    sys.exit(code)


@main.command()
@click.argument("plans", metavar="PLAN...", nargs=-1, required=True)
@plan_options
def validate(plans: tuple[str, ...], **given: Any) -> None:
    """Check plans without running them, and report every problem."""
    all_valid = True
    for plan in plans:
        try:
            notices = request_from(plan, given).load().notices
        except UsageError as error:
            _refuse(error)
            all_valid = False
        else:
            click.echo(
                "".join(f"note: {notice}\n" for notice in notices) + f"{plan}: valid", err=True
            )
    sys.exit(0 if all_valid else EXIT_USAGE)


@main.command()
@click.argument("plan")
@plan_options
def materialize(plan: str, **given: Any) -> None:
    """Print the effective plan: settings applied, sub-plans and prompt files written out."""
    from ci_parallel.loader.materialize import as_yaml

    _print(
        as_yaml(request_from(plan, given, needs_inputs=False).load().document).removesuffix("\n")
    )


@main.command(name="set")
@click.argument("plan")
@click.argument("edits", metavar="PATH=VALUE...", nargs=-1, required=True)
@ceiling_options
def set_values(plan: str, edits: tuple[str, ...], **given: Any) -> None:
    """Edit PLAN in place, keeping its comments and layout. PATH is defaults.KEY or STEP.KEY."""
    from ci_parallel.loader.editing import edit, save

    request = request_from(plan, given, needs_inputs=False)
    edited = edit(request.source, edits)
    request._replace(source=edited).load()
    if edited.path:
        save(edited.path, edited.text)
    else:
        _print(edited.text.removesuffix("\n"))


@main.command()
@click.argument("folder", metavar="DIR", type=click.Path(path_type=Path))
@click.option(
    "--format",
    "form",
    type=click.Choice(["text", "json", "html"]),
    default="text",
    show_default=True,
)
def log(folder: Path, form: str) -> None:
    """Print the run in DIR as a timeline."""
    from ci_parallel.github.commands import disarm
    from ci_parallel.report.timeline import read_timeline
    from ci_parallel.report.timeline_page import timeline_page
    from ci_parallel.report.timeline_text import timeline_text

    timeline = read_timeline(folder)
    if form == "json":
        click.echo(disarm_json(json.dumps(timeline).encode()))
    else:
        _print(timeline_page(timeline) if form == "html" else disarm(timeline_text(timeline)))


@main.command()
@click.argument("name", type=click.Choice(["plan", "profile", "results", "turn-log"]))
def schema(name: str) -> None:
    """Print the JSON Schema of a plan, a profile, results.json or a line of the turn log."""
    from ci_parallel.loader.json_schema import plan_schema, profile_schema
    from ci_parallel.report.json_schema import RESULTS_SCHEMA, TURN_LOG_SCHEMA

    schemas = {
        "plan": plan_schema(KINDS),
        "profile": profile_schema(KINDS),
        "results": RESULTS_SCHEMA,
        "turn-log": TURN_LOG_SCHEMA,
    }
    click.echo(json.dumps(schemas[name], indent=2))


@main.command()
@click.option("--host", is_flag=True, hidden=True)
def action(host: bool) -> None:
    """The entry point of the GitHub actions. Reads INPUT_* variables."""
    from ci_parallel.action import run_action

    sys.exit(run_action(on_host=host))
