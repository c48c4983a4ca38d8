"""`run` and `merge`."""

import os
import sys
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

from ci_parallel.cli.dry_run import preview
from ci_parallel.cli.foreground import run_in_foreground
from ci_parallel.cli.requests import request_from
from ci_parallel.cli.streams import print_data, print_or_exit
from ci_parallel.core.defaults import DEFAULT_OUTPUT_DIR, EXIT_FAILED, EXIT_USAGE
from ci_parallel.github.commands import escape_commands_in_json
from ci_parallel.github.workflow import report_rejection
from ci_parallel.run.context import RunContext
from ci_parallel.store.directory import RESULTS, supersede
from ci_parallel.system.redaction import Secrets


def run_or_merge(plan: str, given: dict[str, Any]) -> None:
    if not given["dry_run"]:
        supersede(
            Path(given["output_dir"] or DEFAULT_OUTPUT_DIR), spare_shards="directories" in given
        )
    request = request_from(plan, given)
    if given["dry_run"]:
        with closing(RunContext(request, Secrets(), is_dry_run=True)) as context:
            text, error = preview(context)
            print_or_exit(text)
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
