"""Reads the files in which a CLI saves its sessions, as far as they exist and can be read."""

import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.values import Json
from ci_parallel.runners.prompt.usage import parse_reply
from ci_parallel.system.process.manager import Command

_SESSION_ID = re.compile(r"\w[\w-]*")


def session_id(text: str) -> str | None:
    """None unless it is safe as an argument and in a glob."""
    return text if _SESSION_ID.fullmatch(text) else None


def path_in(command: Command, variable: str) -> Path | None:
    value = command.env.get(variable.encode())
    return Path(command.directory, os.fsdecode(value)) if value else None


def home_of(command: Command) -> Path:
    return path_in(command, "HOME") or Path(os.path.expanduser("~"))


def records_in(directory: Path, pattern: str, *words: str) -> Iterator[Json]:
    """The JSON lines that hold one of the words, in the files that match."""
    with suppress(OSError):
        for path in sorted(directory.glob(pattern)):
            with path.open(encoding="utf-8", errors="replace") as lines:
                for line in lines:
                    if any(word in line for word in words):
                        with suppress(ValueError):
                            yield parse_reply(line)
