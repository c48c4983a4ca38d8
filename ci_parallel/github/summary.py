"""Writes the job summary, which GitHub drops if it is larger than 1 MiB.

Text from a plan or a job is shown as code, and never escaped. GitHub masks the secrets that only it
knows by looking for their exact characters, so it would miss one in which `@` had become `&#64;`.
"""

import itertools
import re
from collections.abc import Iterator, Sequence

from ci_parallel.core.attempts import LeftOut
from ci_parallel.core.keys import without_rounds
from ci_parallel.core.labels import label, label_of, parts_of, work_of
from ci_parallel.core.results import (
    FailureEntry,
    Kind,
    Outcome,
    Result,
    Status,
    findings_of,
    jobs_in,
)
from ci_parallel.core.text import printable
from ci_parallel.core.units import format_duration
from ci_parallel.core.values import listing
from ci_parallel.report import wording
from ci_parallel.report.figures import Figures
from ci_parallel.store.directory import JUNIT, RESULTS
from ci_parallel.store.encoder import RecordEncoder

# What starts a mention, an entity that could spell one, an HTML tag or comment, or an image.
_ACTIVE = re.compile(r"@(?=\w)|&(?=#|\w+;)|<(?=[A-Za-z!/?])|!(?=\[)")
_CODE_OR_ACTIVE = re.compile(
    rf"(?P<code>(?<!`)(?P<ticks>`++|~{{3,}}+).*?(?<!`)(?P=ticks)(?!`))|{_ACTIVE.pattern}", re.DOTALL
)
_ZERO_WIDTH_SPACE = "\u200b"

LARGEST_SUMMARY = 1_000_000

_ICONS = {Status.COMPLETED: "✅", Status.FAILED: "❌", Status.CANCELLED: "🚫", Status.SKIPPED: "⏭️"}
_TOLERATED = "⚠️"
_FITS_GANTT = re.compile(r"[\w ./()\[\]@=+,*'…-]+")
_MOST_FAILURES = 25
_MOST_ROWS = 100
_MOST_BARS = 40


def summary_of(
    name: str, outcome: Outcome, figures: Figures, encoder: RecordEncoder, room: int
) -> str:
    """Returns our summary and then the jobs' own in plan order, as far as they fit `room` bytes."""
    redact = encoder.secrets.redact
    jobs = list(jobs_in(outcome.steps))
    title = code_span(_shortened(redact(name), 200))
    kind = wording.describe_kind(is_mock=outcome.is_mock, is_partial=outcome.is_partial)
    sections = [
        f"### {_ICONS[outcome.status]} {title}: {outcome.status}" + (f" ({kind})" if kind else ""),
        _failed_tests(outcome, encoder),
        *_failures(outcome, encoder),
        "\n".join(f"- {phrase}" for phrase in figures.phrases),
        code_span(wording.describe_flaky(outcome)) if outcome.flaky else "",
        *_findings(outcome, encoder),
        *_axes(outcome, encoder),
        _table(outcome, encoder, is_merge=figures.is_merge),
        _changes(outcome, encoder),
        _gantt([job for job in jobs if not job.is_reused], outcome, encoder),
        *(redact(export.summary) for export in outcome.exports),
    ]
    left_out = "Some of the summary is left out: GitHub allows 1 MiB.\n"
    kept, room = [], room - len(left_out)
    for section in filter(None, sections):
        size = len(section.encode(errors="replace")) + 2
        if size <= room:
            kept.append(f"{section}\n\n")
            room -= size
    return "".join(kept) + (left_out if len(kept) < sum(map(bool, sections)) else "")


def _shortened(text: str, most: int) -> str:
    """Cuts between words, since GitHub would not mask the first half of a secret."""
    if len(text) <= most:
        return text
    words = re.match(r".*\s", text[: most + 1], re.DOTALL)
    return f"{words[0] if words else ''}…"


def _failures(outcome: Outcome, encoder: RecordEncoder) -> Iterator[str]:
    if outcome.error:
        first_line = encoder.secrets.redact(outcome.error.message).partition("\n")[0]
        yield code_block(_shortened(first_line.removesuffix(":"), 1000))
    failures = sorted(outcome.failures, key=lambda failure: failure.tolerated)
    for failure in (*wording.interrupted(outcome), *failures[:_MOST_FAILURES]):
        yield _failure(failure, encoder)
    if len(failures) > _MOST_FAILURES:
        yield f"{len(failures) - _MOST_FAILURES:,} more failures are in `results.json`."


def _failure(failure: FailureEntry, encoder: RecordEncoder) -> str:
    result, error, tolerated = failure
    paragraphs = [
        _shortened(encoder.secrets.redact(error.message), 1000),
        "\n".join(wording.last_lines(wording.with_output(result), encoder)),
    ]
    text = code_block("\n\n".join(filter(None, paragraphs)))
    name = code_span(label_of(result, encoder.secrets.excerpt))
    title = f"{_TOLERATED if tolerated else _ICONS[result.status]} {name}: {error.code}"
    if tolerated:
        title += " (tolerated)"
    # The blank lines make it Markdown, where a label is code and needs no escapes.
    return (
        f"<details{'' if tolerated else ' open'}><summary>\n\n{title}"
        f"\n\n</summary>\n\n{text}\n\n</details>"
    )


def _failed_tests(outcome: Outcome, encoder: RecordEncoder) -> str:
    rows = [
        [
            text and _cell(text, encoder, 1000)
            for text in (
                case.title,
                wording.place_of(case),
                wording.why_failed(case, encoder.secrets.excerpt),
            )
        ]
        for case in wording.failed_tests(outcome)
    ]
    return _rows(("Failed test", "Where", "Why"), rows, rest_in=JUNIT)


def _table(outcome: Outcome, encoder: RecordEncoder, *, is_merge: bool) -> str:
    """In a merge, a step's own time is only that of reading it, so its jobs' times are added up."""
    rows = []
    for step in outcome.steps:
        jobs = list(jobs_in([step]))
        timed = [job for job in jobs if not job.is_reused] if is_merge else [step]
        is_reused = step.is_reused or (jobs and all(job.is_reused for job in jobs))
        cells = (
            _cell(label_of(step, encoder.secrets.excerpt), encoder),
            f"{_TOLERATED} tolerated" if step.tolerated else f"{_ICONS[step.status]} {step.status}",
            f"{step.count_jobs().total():,}",
            "reused" if is_reused else format_duration(sum(map(wording.seconds_of, timed))),
            wording.describe_usage(step.usage) if step.usage else "",
        )
        rows.append(cells)
    time = "Its jobs' time" if is_merge else "Time"
    return _rows(("Step", "Status", "Jobs", time, "Usage"), rows, figures=("Jobs", time))


def _cell(text: str, encoder: RecordEncoder, most: int = 300) -> str:
    return code_span(_shortened(encoder.secrets.redact(text), most)).replace("|", "\\|")


def _findings(outcome: Outcome, encoder: RecordEncoder) -> Iterator[str]:
    """Yields a table for each `findings` step, and one of the files that were not reviewed."""
    left_out: dict[LeftOut, None] = {}
    for result in (result for step in outcome.steps for result in step.walk()):
        left_out |= dict.fromkeys(result.group.left_out or ())
        if notes := result.last_attempt and result.last_attempt.review:
            left_out |= dict.fromkeys(notes.not_reviewed)
            findings = findings_of(result)
            counts = wording.count_findings(findings) + wording.describe_omissions(notes.hidden)
            yield f"#### {code_span(result.key)}: {counts}"
            yield (
                code_block(_shortened(encoder.secrets.redact(notes.summary), 10_000))
                if notes.summary
                else ""
            )
            rows = [
                (
                    finding.severity,
                    _cell(finding.place, encoder),
                    _cell(finding.message, encoder, 1000),
                )
                for finding in findings
            ]
            yield _rows(("Severity", "Where", "Finding"), rows)
    cells = [(_cell(path, encoder), _cell(reason, encoder)) for path, reason in left_out]
    yield _rows(("Not reviewed", "Why"), cells)


def _axes(outcome: Outcome, encoder: RecordEncoder) -> Iterator[str]:
    for key, rows in wording.axis_tables(outcome, encoder.secrets.excerpt):
        cells = [(_cell(row.axis, encoder), _cell(row.value, encoder), *row[2:]) for row in rows]
        figures = ("Passed", "Median time", "Cost")
        yield f"#### {code_span(key)} by axis"
        yield _rows(("Axis", "Value", *figures), cells, figures)


def _rows(
    heading: Sequence[str],
    rows: Sequence[Sequence[str]],
    figures: Sequence[str] = (),
    rest_in: str = RESULTS,
) -> str:
    rule = ["--:" if name in figures else "---" for name in heading]
    table = [heading, rule, *rows[:_MOST_ROWS]]
    lines = [f"| {' | '.join(row)} |" for row in table]
    if len(rows) > _MOST_ROWS:
        lines.append(f"\n{len(rows) - _MOST_ROWS:,} more are in `{rest_in}`.")
    return "\n".join(lines) if rows else ""


def _changes(outcome: Outcome, encoder: RecordEncoder) -> str:
    """Returns a row for each worktree step: its rounds, its files, and what became of its patch."""
    results = [result for step in outcome.steps for result in step.walk()]
    patches = {result.work.name: result for result in results if result.kind is Kind.PATCH}
    edits = [result for result in results if result.changes and result.rounds.count]

    rows = []
    for edit in edits:
        last = patches.get(edit.key, edit)
        if why := last.error.message.partition("\n")[0] if last.error else last.skip_reason:
            fate = f"{_ICONS[last.status]} left out: {_cell(why, encoder)}"
        else:
            fate = "not applied" if last is edit else f"{_ICONS[last.status]} applied"
        files = listing(list(edit.changes.files if edit.changes else ()))
        name = _cell(label_of(edit, encoder.secrets.excerpt), encoder)
        rows.append((name, str(edit.rounds.count), files and _cell(files, encoder), fate))
    return _rows(("Worktree", "Rounds", "Files", "Patch"), rows)


def _gantt(jobs: list[Result], outcome: Outcome, encoder: RecordEncoder) -> str:
    fatal = {
        without_rounds(failure.result.key) for failure in outcome.failures if not failure.tolerated
    }
    launched = [(job.launched_at, job) for job in jobs if job.launched_at is not None]
    if not launched:
        return ""
    zero = min(start for start, _ in launched)
    by_interest = sorted(
        launched,
        key=lambda pair: (pair[1].status is not Status.FAILED, -wording.seconds_of(pair[1])),
    )
    span = max(job.completed_at for job in jobs) - zero
    lines = [
        "```mermaid",
        "gantt",
        "dateFormat x",
        f"axisFormat {'%S.%Ls' if span < 20 else '%M:%S' if span < 3600 else '%H:%M'}",
        "todayMarker off",
    ]
    if len(launched) > _MOST_BARS:
        lines.append(f"title The failed and the longest {_MOST_BARS} of {len(launched):,} jobs")
    for start, job in sorted(by_interest[:_MOST_BARS], key=lambda pair: pair[0]):
        tag = {Status.FAILED: "crit, ", Status.CANCELLED: "done, "}.get(job.status, "")
        # A part that Mermaid would act on is left out, since a changed secret would not be masked.
        parts = filter(_FITS_GANTT.fullmatch, parts_of(work_of(job), encoder.secrets.excerpt))
        title = label(job.key[-80:], ", ".join(parts))
        if job.status is Status.FAILED and without_rounds(job.key) not in fatal:
            tag = "active, "
        begin = round((start - zero) * 1000)
        end = max(begin + 1, round((job.completed_at - zero) * 1000))
        # The dot is there because a label might start with a keyword, such as `title`.
        lines.append(f"· {title} :{tag}{begin}, {end}")
    return "\n".join([*lines, "```"])


# These make text from a plan, a job or a model safe to show in GitHub's Markdown.


def code_span(text: str) -> str:
    text = printable(text).replace("\n", " ")
    taken = {len(run) for run in re.findall("`+", text)}
    quote = "`" * next(length for length in itertools.count(1) if length not in taken)
    padding = " " if taken else ""
    return f"{quote}{padding}{text}{padding}{quote}"


def code_block(text: str) -> str:
    # Indented and not fenced, because no text can close an indented block.
    return "\n".join(f"    {line}" for line in printable(text).split("\n"))


def fenced(text: str, language: str = "") -> str:
    """Returns a fenced code block, which keeps the text exactly as it is."""
    fence = "`" * max([3, *(len(run) + 1 for run in re.findall("`+", text))])
    return "\n".join([fence + language, *[text.removesuffix("\n")] * bool(text), fence])


def prose(text: str) -> str:
    """Returns Markdown that mentions nobody, loads nothing, and cannot affect what follows it."""
    text = printable(text)
    # A code fence that is left open ends with its quotation.
    if "```" in text or "~~~" in text:
        text = "\n" + re.sub(r"(?m)^", "> ", text)
    outside_code = _CODE_OR_ACTIVE.sub(lambda match: match["code"] or _disarmed(match), text)
    return _ACTIVE.sub(_disarmed, text) if _is_active(outside_code) else outside_code


def _disarmed(match: re.Match[str]) -> str:
    return match[0] + _ZERO_WIDTH_SPACE


def _is_active(markdown: str) -> bool:
    """Asks a parser, since what looks like code may not be, as across the cells of a table."""
    if not _ACTIVE.search(markdown):
        return False
    from markdown_it import MarkdownIt

    parser = MarkdownIt("commonmark").enable("table")
    # The text may be a post by itself, or follow ours on the same line.
    blocks = (*parser.parse(markdown), *parser.parse(f"word {markdown}"))
    return any(
        token.type in ("html_block", "html_inline", "image")
        or (token.type == "text" and _ACTIVE.search(token.content))
        for block in blocks
        for token in (block, *(block.children or ()))
    )
