"""`traceback.txt`: where a bug in ci-parallel happened, for a report."""

import sys
import traceback
from contextlib import suppress
from pathlib import Path

from ci_parallel import __version__
from ci_parallel.core.text import to_utf8
from ci_parallel.store.directory import TRACEBACK
from ci_parallel.system.redaction import Secrets

# One bug can fail every item of a loop.
_LARGEST_FILE = 256 * 1024


def save_traceback(directory: Path, error: BaseException, secrets: Secrets, key: str = "") -> None:
    """Appends. A write error is ignored, since it must not hide the bug."""
    heading = f"ci-parallel {__version__} on Python {sys.version.split()[0]}"
    text = "".join(
        [heading, f", in {key}" * bool(key), "\n", *traceback.format_exception(error), "\n"]
    )
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / TRACEBACK).open("ab") as file:
            if file.tell() < _LARGEST_FILE:
                file.write(to_utf8(secrets.redact(text)))
