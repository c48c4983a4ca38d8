"""Phrases and excerpts that the console and the summary share."""

from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import islice
from pathlib import Path
from typing import NamedTuple

from ci_parallel.core.attempts import Case, Usage
from ci_parallel.core.errors import Code
from ci_parallel.core.labels import Excerpt
from ci_parallel.core.results import (
    SEVERITIES,
    AxisFigures,
    FailureEntry,
    Finding,
    Kind,
    Outcome,
    Result,
    Status,
    findings_of,
)
from ci_parallel.core.text import as_left_by_terminal, chunks_of, is_html, to_bytes
from ci_parallel.core.units import format_duration
from ci_parallel.core.values import listing, plural
from ci_parallel.store.encoder import RecordEncoder
from ci_parallel.system.logs import log_name

_TAIL_BYTES = 8192
_MOST_INTERRUPTED = 8
_MOST_AXIS_TABLES = 10


def visible_lines(data: bytes) -> list[str]:
    lines = data.decode(errors="replace").removesuffix("\n").split("\n")
    return list(map(as_left_by_terminal, lines))


def last_line_of(key: str, encoder: RecordEncoder) -> str:
    """Returns the last line that a running job printed, even an unfinished one such as a prompt."""
    lines = visible_lines(_tail_of(encoder.logs.directory / log_name(key)))
    return next((encoder.secrets.excerpt(line, 200) for line in lines[::-1] if line.strip()), "")


def status_word(result: Result) -> str:
    return "tolerated" if result.tolerated else result.status


def seconds_of(result: Result) -> float:
    return 0.0 if result.launched_at is None else result.completed_at - result.launched_at


def interrupted(outcome: Outcome) -> list[FailureEntry]:
    """The first jobs that a timeout or a signal found running, to be shown as failures are."""
    jobs = (job for step in outcome.steps for job in step.interrupted_jobs())
    entries = [FailureEntry(job, job.error, False) for job in jobs if job.error]
    return entries[:_MOST_INTERRUPTED] if outcome.error else []


def clipped(line: str) -> str:
    return line if len(line) <= 500 else f"{line[:200]} … {line[-300:]}"


def describe_counts(counts: dict[str, int], tolerated: int = 0) -> str:
    notes = {"failed": f" ({tolerated:,} tolerated)"} if tolerated else {}
    parts = [
        f"{count:,} {status}{notes.get(status, '')}" for status, count in counts.items() if count
    ]
    return plural(sum(counts.values()), "job") + (f": {', '.join(parts)}" if parts else "")


def describe_kind(*, is_mock: bool, is_partial: bool) -> str:
    """Says so if the run's verdict is not that of the whole, real plan."""
    words = ["partial"] * is_partial + ["mock"] * is_mock
    return f"a {' '.join(words)} run" if words else ""


def describe_flaky(outcome: Outcome) -> str:
    keys = list(outcome.flaky)
    return f"{plural(len(keys), 'job')} passed only on a retry: {listing(keys, most=20)}"


def describe_usage(usage: Usage) -> str:
    parts = []
    if usage.input_tokens is not None or usage.output_tokens is not None:
        parts.append(f"{usage.input_tokens or 0:,} tokens in, {usage.output_tokens or 0:,} out")
    if usage.cost_usd is not None:
        parts.append(f"${usage.cost_usd:,.4f}")
    return ", ".join(parts)


def describe_end(result: Result) -> str:
    if result.status is Status.SKIPPED:
        return f": {result.skip_reason}"
    if result.stop:
        return f": {result.stop.cause}"
    if result.kind is Kind.PATCH:
        return f": {result.error.message}" if result.error else f": {describe_changes(result)}"
    changes = f"; {describe_changes(result)}" if result.changes else ""
    if result.is_reused and not result.error:
        return f", reused{changes}"
    if result.is_cached and not result.error:
        return f", from the cache{changes}"
    text = f" in {format_duration(seconds_of(result))}"
    if result.rounds.count and result.rounds.count > 1:
        text += f" after {result.rounds.count} rounds"
    elif result.attempts > 1:
        text += f" on attempt {result.attempts}"
    if result.job.runner:
        text += f" by '{result.job.runner}'"
    if result.kind is Kind.FINDINGS and not result.error:
        text += f": {count_findings(findings_of(result))}"
        if notes := result.last_attempt and result.last_attempt.review:
            text += describe_omissions(notes.hidden, len(notes.not_reviewed))
    if result.error:
        first_line = result.error.message.partition("\n")[0].removesuffix(":")
        text += f": {first_line}"
    if result.last_attempt and result.last_attempt.cache.miss:
        text += f"; cache miss: {result.last_attempt.cache.miss}"
    return text + changes


def count_findings(findings: Sequence[Finding]) -> str:
    counts = Counter(finding.severity for finding in findings)
    parts = [
        plural(counts[severity], severity) for severity in SEVERITIES[::-1] if counts[severity]
    ]
    return ", ".join(parts) or "no findings"


def describe_omissions(hidden: int | None, not_reviewed: int = 0) -> str:
    """What follows a count of findings."""
    text = f"; {hidden:,} outside the change hidden" if hidden else ""
    return text + (f"; {not_reviewed:,} not reviewed" if not_reviewed else "")


def failed_tests(outcome: Outcome) -> list[Case]:
    """The failed cases of all reports, with those of tolerated jobs last."""
    failures = sorted(outcome.failures, key=lambda failure: failure.tolerated)
    return [case for failure in failures for case in failure.result.failed_tests]


def place_of(case: Case) -> str:
    return f"{case.file}:{case.line}" if case.file and case.line else case.file or ""


def why_failed(case: Case, excerpt: Excerpt) -> str:
    """Says it in one line. Some tools give every failure the same message, or none."""
    assert case.failure
    message, details = case.failure.message, case.failure.details
    return excerpt(details if details and message in ("", "Failed") else message, 300)


def describe_changes(result: Result) -> str:
    files = list(result.changes.files) if result.changes else []
    return f"changed {listing(files, most=5)}" if files else "changed nothing"


def with_output(result: Result) -> Result:
    """The result whose output explains this one's failure: for an `apply`, its last `check`."""
    is_check = result.kind is Kind.APPLY and result.error and result.error.code is Code.CHECK_FAILED
    return result.rounds.results[-1] if is_check and result.rounds.results else result


def last_lines(result: Result, encoder: RecordEncoder, count: int = 20) -> list[str]:
    """The end of what a job printed or answered, redacted and printable."""
    attempt, data = result.last_attempt, b""
    if attempt and attempt.log.file:
        data = _tail_of(encoder.logs.directory / attempt.log.file)
    elif attempt and attempt.response and not is_web_page(result):
        data = to_bytes(encoder.read(attempt.response))[-_TAIL_BYTES - encoder.secrets.longest :]
    data = encoder.secrets.redact_part(data, max(0, len(data) - _TAIL_BYTES), len(data))
    text = encoder.secrets.redact("\n".join(visible_lines(data))).rstrip()
    return [clipped(line) for line in text.split("\n")[-count:]] if text else []


def is_web_page(result: Result) -> bool:
    """Whether an HTTP job's reply is HTML, whose markup would tell a reader nothing."""
    attempt = result.last_attempt if result.kind is Kind.HTTP else None
    return bool(attempt and is_html(next(chunks_of(attempt.response or ""), b"")))


def _tail_of(path: Path) -> bytes:
    with suppress(OSError), path.open("rb") as file:
        file.seek(max(0, file.seek(0, 2) - 2 * _TAIL_BYTES))
        return file.read()
    return b""


class AxisRow(NamedTuple):
    """A value of a matrix's axis, with its figures in words."""

    axis: str
    value: str
    passed: str
    median: str
    cost: str


def axis_tables(outcome: Outcome, excerpt: Excerpt) -> Iterator[tuple[str, list[AxisRow]]]:
    """Yields the key of each matrix that has values to compare, with a row for each of those."""
    loops = (result for step in outcome.steps for result in step.walk() if result.group.by_axis)
    for loop in islice(loops, _MOST_AXIS_TABLES):
        if rows := [
            _axis_row(excerpt(axis, 60), excerpt(value, 60), figures)
            for axis, values in (loop.group.by_axis or {}).items()
            for value, figures in values.items()
            if len(values) > 1
        ]:
            yield loop.key, rows


def _axis_row(axis: str, value: str, figures: AxisFigures) -> AxisRow:
    passed, total, cost = figures["passed"], figures["total"], figures["cost_usd"]
    # Rounding down keeps 100% for when all have passed.
    share = f"{passed * 100 // total}% ({passed:,} of {total:,})" if total else "skipped"
    if figures["cancelled"]:
        share += f", {figures['cancelled']:,} cancelled"
    median = "" if figures["median_ms"] is None else format_duration(figures["median_ms"] / 1000)
    tokens = plural(figures["tokens"], "token") if figures["tokens"] else ""
    return AxisRow(axis, value, share, median, tokens if cost is None else f"${cost:,.4f}")
