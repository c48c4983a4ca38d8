"""A job's log file, as much of it as is shown."""

from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.bounds import MIB
from ci_parallel.system.redaction import Secrets, redacted

# A longer log is shown by its two ends.
_LONGEST_SHOWN = 16 * MIB


def chunks_of_log(
    path: Path, secrets: Secrets, first: int = 0, last: int | None = None
) -> Iterator[bytes]:
    """A secret that the job wrote to $GITHUB_ENV became known only after its log was written."""
    return filter(None, redacted(_chunks_between(path, first, last), secrets))


def _chunks_between(path: Path, first: int, last: int | None) -> Iterator[bytes]:
    """Always ends with a line break, so that our next line starts one."""
    ending = b"\n"
    with suppress(OSError), path.open("rb") as file:
        last = path.stat().st_size if last is None else last
        size = last - first
        is_whole = size <= _LONGEST_SHOWN
        spans = [(first, last)] if is_whole else [(first, first + MIB), (last - MIB, last)]
        for start, end in spans:
            if start > first:
                yield f"\n[… {size - 2 * MIB:,} bytes left out; {path} has them all …]\n".encode()
            file.seek(start)
            while chunk := file.read(min(64 * 1024, end - file.tell())):
                ending = chunk
                yield chunk
    if not ending.endswith(b"\n"):
        yield b"\n"
