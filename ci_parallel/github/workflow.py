"""What the workflow is told through its command files, once a run has ended or been rejected."""

import os
import sys
from collections.abc import Callable, Mapping
from pathlib import Path

from ci_parallel.core.errors import Code, Failure, UsageError
from ci_parallel.core.events import Event, RunFinished, RunStarted
from ci_parallel.core.outcome import Outcome
from ci_parallel.core.results import Status
from ci_parallel.core.text import to_utf8
from ci_parallel.github.commands import command, escape_commands
from ci_parallel.github.context import is_in_workflow, relative_to_workspace
from ci_parallel.github.log import MOST_ANNOTATIONS
from ci_parallel.github.outputs import Places, outputs_of, outputs_of_no_run, unusable_output
from ci_parallel.github.summary import LARGEST_SUMMARY, summary_of
from ci_parallel.loader.diagnostics import PlanError
from ci_parallel.report.writer import BackgroundWriter
from ci_parallel.store.directory import RESULTS, TURN_LOG
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.system.files import reason
from ci_parallel.system.process.command_files import format_pairs


class Workflow:
    def __init__(
        self,
        environ: Mapping[str, str],
        encoder: RecordEncoder,
        writer: BackgroundWriter,
        artifact_name: str,
    ) -> None:
        self._environ = environ
        self._encoder = encoder
        self._writer = writer
        self._places = Places(
            relative_to_workspace(encoder.logs.directory / RESULTS, environ),
            relative_to_workspace(encoder.logs.directory / TURN_LOG, environ),
            artifact_name,
        )
        self._name = ""
        self._started_at = self._ended_at = 0.0

    def __call__(self, event: Event) -> None:
        if type(event) is RunStarted:
            self._name, self._started_at = event.name or "", event.at
        elif type(event) is RunFinished:
            self._ended_at = event.at

    def check_outputs(self, outcome: Outcome) -> Failure | None:
        has_outputs = self._environ.get("GITHUB_OUTPUT")
        return unusable_output(outcome, self._encoder) if has_outputs else None

    def finish(self, outcome: Outcome) -> bool:
        """Says whether all could be written."""
        environ = self._environ
        texts: dict[str, Callable[[], str]] = {
            "GITHUB_ENV": lambda: "".join(format_pairs(export.env) for export in outcome.exports),
            "GITHUB_PATH": lambda: "".join(
                f"{one}\n" for export in outcome.exports for one in export.path[::-1]
            ),
            "GITHUB_OUTPUT": lambda: self._outputs(outcome),
            "GITHUB_STEP_SUMMARY": lambda: self._summary(outcome),
        }
        for variable, text in texts.items():
            try:
                if environ.get(variable):
                    _append(environ[variable], text())
            except OSError as error:
                self._notify("error", f"cannot write ${variable}: {reason(error)}")
                return False
        return True

    def _outputs(self, outcome: Outcome) -> str:
        outputs, warnings = outputs_of(outcome, self._places, self._encoder)
        for warning in warnings:
            self._notify("warning", warning)
        return format_pairs(outputs)

    def _summary(self, outcome: Outcome) -> str:
        path = self._environ["GITHUB_STEP_SUMMARY"]
        room = LARGEST_SUMMARY - (os.path.getsize(path) if os.path.exists(path) else 0)
        return summary_of(
            self._name, outcome, self._ended_at - self._started_at, self._encoder, room
        )

    def _notify(self, kind: str, message: str) -> None:
        self._writer.line(
            command(kind, message) if is_in_workflow(self._environ) else f"{kind:<9} {message}"
        )


def report_rejection(error: UsageError, environ: Mapping[str, str], *, sets_outputs: bool) -> None:
    """Tell the user, and the workflow, that nothing has run."""
    is_plan_error = isinstance(error, PlanError)
    text = str(error) if is_plan_error else f"error: {error}"
    if is_in_workflow(environ):
        text = "\n".join([escape_commands(text), *_annotations(error, environ)])
    print(text, file=sys.stderr)
    if sets_outputs:
        _set_outputs(outputs_of_no_run(Status.FAILED, Code.INVALID_PLAN), environ)


def report_bug(error: Exception, traceback: Path, environ: Mapping[str, str]) -> None:
    """Only the exception's type is shown: its message may hold a secret."""
    message = f"a bug in ci-parallel ({type(error).__name__}); please report it with {traceback}"
    print(
        command("error", message) if is_in_workflow(environ) else f"error: {message}",
        file=sys.stderr,
    )
    _set_outputs(outputs_of_no_run(Status.FAILED, Code.INTERNAL_ERROR), environ)


def report_early_stop(environ: Mapping[str, str]) -> None:
    """A signal came while the plan was loading."""
    _set_outputs(outputs_of_no_run(Status.CANCELLED, Code.CANCELLED), environ)


def _set_outputs(outputs: Mapping[str, str], environ: Mapping[str, str]) -> None:
    if path := environ.get("GITHUB_OUTPUT"):
        try:
            _append(path, format_pairs(outputs))
        except OSError as failure:
            print(f"error: cannot write $GITHUB_OUTPUT: {reason(failure)}", file=sys.stderr)


def _annotations(error: UsageError, environ: Mapping[str, str]) -> list[str]:
    if not isinstance(error, PlanError):
        return [command("error", str(error))]
    lines = []
    for diagnostic in error.diagnostics[:MOST_ANNOTATIONS]:
        span, text = diagnostic.span, f"{diagnostic.message}\n{diagnostic.hint}"
        if span.source_file.text and os.path.isfile(span.source_file.name):
            file = relative_to_workspace(Path(span.source_file.name), environ)
            lines.append(
                command(
                    "error",
                    text,
                    file=file,
                    line=span.line + 1,
                    col=span.column + 1,
                )
            )
        else:
            lines.append(command("error", f"{span}: {text}"))
    return lines


def _append(path: str, text: str) -> None:
    if text:
        with open(path, "ab") as file:
            file.write(to_utf8(text))
