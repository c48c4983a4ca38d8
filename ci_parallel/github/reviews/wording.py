"""The text of a review: its comments, and its body."""

from collections.abc import Iterator, Sequence

from msgspec import Struct

from ci_parallel.core.findings import Finding
from ci_parallel.core.results import LeftOut
from ci_parallel.github.markdown import code_span, fenced, prose

# GitHub allows 65,536 characters. The rest is for the heading.
_LONGEST_BODY = 60_000
_LONGEST_MESSAGE = 6_000
_LONGEST_SUGGESTION = 20_000


class Entry(Struct, frozen=True):
    """A paragraph of the body."""

    marker: str
    text: str


def comment_text(finding: Finding, *, can_commit: bool) -> str:
    """`can_commit`: the comment covers just the lines that the suggestion replaces."""
    return _with_suggestion(f"**{finding.severity}**:", finding, "suggestion" * can_commit)


def finding_entry(finding: Finding, marker: object) -> Entry:
    start = f"**{finding.severity}** at {code_span(finding.place[-1000:])}:"
    return Entry(str(marker), _with_suggestion(start, finding, ""))


def unreviewed_entry(left_out: LeftOut, marker: str) -> Entry:
    path, reason = (code_span(text[:1000]) for text in left_out)
    return Entry(marker, f"**Not reviewed:** {path}, {reason}")


def in_bodies(entries: Sequence[Entry]) -> Iterator[list[Entry]]:
    """As few as will hold them all, and at least one."""
    body: list[Entry] = []
    size = 0
    for entry in entries:
        length = len(entry.marker) + len(entry.text) + 3
        if size + length > _LONGEST_BODY:
            yield body
            body, size = [], 0
        body.append(entry)
        size += length
    yield body


def _with_suggestion(start: str, finding: Finding, language: str) -> str:
    message = finding.message[:_LONGEST_MESSAGE] + "…" * (len(finding.message) > _LONGEST_MESSAGE)
    parts = [f"{start} {prose(message)}"]
    if finding.suggestion and len(finding.suggestion) <= _LONGEST_SUGGESTION:
        parts.append(fenced(finding.suggestion, language))
    return "\n\n".join(parts)
