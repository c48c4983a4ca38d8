"""What a job printed, cut to its two ends so that it fits a report."""

import mmap
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ci_parallel.store.encoder import elided
from ci_parallel.store.reading import Record
from ci_parallel.system.logs import NEXT_ATTEMPT
from ci_parallel.system.redaction import Secrets

# The end gets the rest, since that is where a failure is told.
_SHARE_OF_START = 0.25


def both_ends(text: str, most: int) -> str:
    if len(text) <= most:
        return text
    start = int(most * _SHARE_OF_START)
    return elided(text[:start], len(text) - most, text[start - most :], "characters")


def printed_by(row: Record, directory: Path, most: int, secrets: Secrets) -> list[str]:
    """For each attempt. Empty if its record is the better source."""
    if not row.get("log_file"):
        return []
    texts = attempts_in(directory, row["log_file"], len(row["retries"]) + 1, most, secrets)
    # Only the record masks a secret that colour codes break up.
    return [] if row.get("redacted") and any("\x1b" in text for text in texts) else texts


def attempts_in(directory: Path, name: str, count: int, most: int, secrets: Secrets) -> list[str]:
    """A file's text for each of at most `count` attempts. Empty if it is not there."""
    path = directory / name
    with suppress(OSError, ValueError):
        # The name comes from the turn log, and a page must not publish some other file.
        if path.resolve().is_relative_to(directory.resolve()) and path.is_file():
            with path.open("rb") as file, mmap.mmap(file.fileno(), 0, prot=mmap.PROT_READ) as data:
                spans = list(_spans(data, count))
                return [_ends_of(data, *span, most // len(spans), secrets) for span in spans]
    return []


def _spans(data: mmap.mmap, count: int) -> Iterator[tuple[int, int]]:
    start = 0
    for _ in range(count - 1):
        if (end := data.find(NEXT_ATTEMPT, start)) < 0:
            break
        yield start, end
        start = end + len(NEXT_ATTEMPT)
    yield start, len(data)


def _ends_of(data: mmap.mmap, start: int, end: int, most: int, secrets: Secrets) -> str:
    def part(first: int, last: int) -> str:
        margin = min(first, secrets.longest)
        around = data[first - margin : last + secrets.longest]
        data_shown = secrets.redact_part(around, margin, margin + last - first)
        return secrets.redact(data_shown.decode(errors="replace"))

    if end - start <= most:
        return part(start, end)
    size = int(most * _SHARE_OF_START)
    return elided(part(start, start + size), end - start - most, part(end - most + size, end))
