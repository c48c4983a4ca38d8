"""Tells the workflow, through its command files, how a run has ended or why it was rejected."""

import os
import sys
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path

from msgspec import Struct

from ci_parallel.core.attempts import Spending
from ci_parallel.core.errors import Code, Failure, UsageError
from ci_parallel.core.events import Event, RunFinished, RunStarted
from ci_parallel.core.merging import is_altered
from ci_parallel.core.results import (
    Item,
    Kind,
    Outcome,
    Result,
    Status,
)
from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_utf8
from ci_parallel.core.unfinished import needs_retry, positions_to_blame
from ci_parallel.core.values import Json, dumps
from ci_parallel.github.commands import (
    command,
    escape_commands,
    escape_commands_in_json,
    is_in_workflow,
    relative_to_workspace,
)
from ci_parallel.github.log import MOST_ANNOTATIONS
from ci_parallel.github.summary import LARGEST_SUMMARY, summary_of
from ci_parallel.loader.diagnostics import PlanError
from ci_parallel.report.figures import figures_of
from ci_parallel.report.writer import BackgroundWriter
from ci_parallel.store.directory import RESULTS, TURN_LOG
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.store.results_file import pieces_of_values
from ci_parallel.system.files import reason
from ci_parallel.system.process.command_files import format_pairs

# Later steps take outputs through `env:`, where Linux rejects 128 KiB.
LARGEST_OUTPUT = 100 * 1024


class Workflow:
    """Listens to a run, and then writes the step's outputs, summary, variables and path."""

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
        self._locations = ResultLocations(
            relative_to_workspace(encoder.logs.directory / RESULTS, environ),
            relative_to_workspace(encoder.logs.directory / TURN_LOG, environ),
            artifact_name,
        )

    def __call__(self, event: Event) -> None:
        if type(event) is RunStarted:
            self._start = event
        elif type(event) is RunFinished:
            self._figures = figures_of(self._start, event)

    def check_outputs(self, outcome: Outcome) -> Failure | None:
        has_outputs = self._environ.get("GITHUB_OUTPUT")
        return unusable_output(outcome, self._encoder) if has_outputs else None

    def finish(self, outcome: Outcome) -> bool:
        """Writes the command files, and returns whether all could be written."""
        environ = self._environ
        texts: dict[str, Callable[[], str]] = {
            "GITHUB_ENV": lambda: "".join(format_pairs(export.env) for export in outcome.exports),
            "GITHUB_PATH": lambda: "".join(
                f"{directory}\n" for export in outcome.exports for directory in export.path[::-1]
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
        outputs, warnings = outputs_of(outcome, self._locations, self._encoder)
        for warning in warnings:
            self._notify("warning", warning)
        return format_pairs(outputs)

    def _summary(self, outcome: Outcome) -> str:
        path = self._environ["GITHUB_STEP_SUMMARY"]
        room = LARGEST_SUMMARY - (os.path.getsize(path) if os.path.exists(path) else 0)
        return summary_of(self._start.name or "", outcome, self._figures, self._encoder, room)

    def _notify(self, kind: str, message: str) -> None:
        self._writer.line(
            command(kind, message) if is_in_workflow(self._environ) else f"{kind:<9} {message}"
        )


def report_rejection(error: UsageError, environ: Mapping[str, str], *, sets_outputs: bool) -> None:
    """Tells the user and the workflow that nothing has run, and why."""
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
    """Sets the outputs of a run that a signal stopped while its plan was loading."""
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


# The step's outputs. Each is within GitHub's limits, and one that is JSON is valid and on one line.


class ResultLocations(Struct, frozen=True):
    results_file: str = ""
    turn_log: str = ""
    artifact_name: str = ""


def outputs_of(
    outcome: Outcome, locations: ResultLocations, encoder: RecordEncoder
) -> tuple[dict[str, str], list[str]]:
    """Returns the outputs, and a warning for each that had to be cut."""
    warnings = []

    def bounded(name: str, pieces: Iterable[bytes]) -> str:
        text = b""
        for piece in pieces:
            text += escape_commands_in_json(piece)  # a later step may well print it
            if len(text) > LARGEST_OUTPUT:
                warnings.append(
                    f"the output '{name}' is past 100 KiB; read {locations.results_file} instead"
                )
                return dumps({"truncated": True, "file": locations.results_file}).decode()
        return text.decode()

    def listed(name: str, entries: Sequence[Json]) -> str:
        kept = list(entries)
        while len(text := escape_commands_in_json(dumps(kept))) > LARGEST_OUTPUT:
            kept = kept[: len(kept) * 9 // 10]
        if len(kept) < len(entries):
            warnings.append(
                f"the output '{name}' has only the first {len(kept):,} keys; "
                f"read {locations.results_file}"
            )
        return text.decode()

    try:
        failed_items = _failed_items(outcome, encoder)
    except _IncompleteListError as error:
        failed_items = ""
        warnings.append(f"the output 'failed-items' is empty, because {error}")
    values = pieces_of_values(outcome.steps, encoder, by_id=True, is_data=True)
    outputs = {
        **{name: text for name, text in _plan_outputs(outcome, encoder).items() if _fits(text)},
        **_common_outputs(outcome.status, outcome.error, outcome.counts, outcome.total, locations),
        "results": bounded("results", values),
        "outputs": bounded(
            "outputs", [encoder.encode_data(_without_secrets(outcome.outputs, encoder))]
        ),
        "spent": dumps(outcome.spent.figures).decode(),
        "reused-count": str(outcome.reused_count),
        "flaky": listed("flaky", outcome.flaky),
        "failed": listed("failed", [failure.result.key for failure in outcome.failures]),
        "failed-items": failed_items,
    }
    return outputs, warnings


class _IncompleteListError(Exception):
    """The text says why not all the items to run again can be listed."""


def _failed_items(outcome: Outcome, encoder: RecordEncoder) -> str:
    """Lists all the items to run again, since a retry of only some would pass with the rest unrun.

    A run that did not complete never gives `[]`, which would say that nothing is left to do.
    Raises _IncompleteListError.
    """
    if outcome.status is not Status.COMPLETED and _has_unstarted_loop(outcome.steps):
        return ""
    texts: dict[bytes, None] = {}
    size = 1
    for item in _items_to_retry(outcome.steps):
        if item.is_unknown:
            raise _IncompleteListError("a shard did not record the items that it never finished")
        if _is_masked(item, encoder):
            raise _IncompleteListError("an item holds a secret")
        if (text := escape_commands_in_json(dumps(item.value))) not in texts:
            texts[text] = None
            size += len(text) + 1
        if size > LARGEST_OUTPUT:
            raise _IncompleteListError("the list is past 100 KiB")
    has_list = texts or outcome.status is Status.COMPLETED
    return f"[{b','.join(texts).decode()}]" if has_list else ""


def _items_to_retry(results: Iterable[Result]) -> Iterator[Item]:
    """Yields the outermost loops' items that did not pass, and for a batch the items within it."""
    for result in results:
        item = result.item if result.kind is not Kind.PATCH else None
        if item is None:
            yield from _items_to_retry(() if result.kind is Kind.JOIN else result.all_members())
        elif needs_retry(result) and not item.is_batch:
            yield item
        elif needs_retry(result):
            positions = positions_to_blame(result) or range(len(item.value))
            yield from (replace(item, value=item.value[position]) for position in positions)


def _has_unstarted_loop(results: Iterable[Result]) -> bool:
    """Whether a failure has kept one of the outermost loops from getting its items."""
    return any(
        needs_retry(result) and not (result.members or result.group.unstarted)
        if result.kind is Kind.FOR_EACH
        else _has_unstarted_loop(result.own_members)
        for result in results
    )


def _is_masked(item: Item, encoder: RecordEncoder) -> bool:
    return (item.is_altered and is_altered(item.value)) or encoder.holds_secret(item.value)


def outputs_of_no_run(status: Status, code: Code) -> dict[str, str]:
    counts = {str(name): 0 for name in Status}
    common = _common_outputs(status, Failure(code, ""), counts, Spending(), ResultLocations())
    return {
        **common,
        "spent": dumps(Spending().figures).decode(),
        "reused-count": "0",
        "flaky": "[]",
        "results": "{}",
        "outputs": "{}",
        "failed": "[]",
        "failed-items": "",
    }


def unusable_output(outcome: Outcome, encoder: RecordEncoder) -> Failure | None:
    """Returns a failure if one of the plan's outputs would be cut or masked.

    A later job that took such a value for the true one would go wrong without any sign.
    """
    for name, value in outcome.outputs.items():
        if encoder.holds_secret(value):
            return Failure(
                Code.MASKED,
                f"the plan's output '{name}' holds a secret, which later steps would get as ***; "
                "remove it, and have the job write the value to $GITHUB_ENV instead",
            )
    for name, text in _plan_outputs(outcome, encoder).items():
        if not _fits(text):
            return Failure(
                Code.TOO_LARGE,
                f"the plan's output '{name}' is past the 100 KiB that a step's output may have; "
                "remove it, and read results.json from the artifact instead",
            )
    return None


def _plan_outputs(outcome: Outcome, encoder: RecordEncoder) -> dict[str, str]:
    return {
        name: value
        if isinstance(value, str)
        else escape_commands_in_json(encoder.encode_data(value)).decode()
        for name, value in _without_secrets(outcome.outputs, encoder).items()
    }


def _without_secrets(outputs: Mapping[str, Json], encoder: RecordEncoder) -> dict[str, Json]:
    return {name: value for name, value in outputs.items() if not encoder.holds_secret(value)}


def _fits(text: str) -> bool:
    return len(text.encode(errors="replace")) <= LARGEST_OUTPUT


def _common_outputs(
    status: Status,
    error: Failure | None,
    counts: dict[str, int],
    usage: Spending,
    locations: ResultLocations,
) -> dict[str, str]:
    return {
        "status": status.value,
        "error-code": error.code.value if error else "",
        "counts": dumps(counts).decode(),
        "usage": dumps(usage.figures).decode(),
        "results-file": locations.results_file,
        "turn-log": locations.turn_log,
        "artifact-name": locations.artifact_name,
    }
