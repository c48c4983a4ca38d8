"""`logs/`: all that a job printed, redacted as it is written."""

import hashlib
import os
import re
from collections.abc import Callable, Iterable
from pathlib import Path

from ci_parallel.system.files import write_all
from ci_parallel.system.redaction import Secrets, redacted

LOGS = "logs"
PATCHES = "patches"
NEXT_ATTEMPT = b"\n--- next attempt ---\n"
_LONGEST_STEM = 180
_AS_FILE_NAME = str.maketrans({"[": ".", "/": ".", "]": None})
_PLAIN = re.compile(r"[\w.@-]+", re.ASCII)


def log_name(key: str) -> str:
    """`review[3]/diff` is `logs/review.3.diff.log`, and `fix@0` is `logs/fix@0.log`."""
    return f"{LOGS}/{_stem(key)}.log"


def patch_name(key: str) -> str:
    return f"{PATCHES}/{_stem(key)}.patch"


def _stem(key: str) -> str:
    stem = key.translate(_AS_FILE_NAME)
    if len(stem) > _LONGEST_STEM or not _PLAIN.fullmatch(stem):
        digest = hashlib.sha256(key.encode(errors="replace")).hexdigest()[:16]
        stem = f"{re.sub(r'[^A-Za-z0-9._-]', '_', stem[:100])}.{digest}"
    return stem


class Logs:
    def __init__(self, directory: Path, on_error: Callable[[str, OSError], None]) -> None:
        self.directory = directory
        self.on_error = on_error

    def file_for(self, key: str) -> "LogFile":
        return LogFile(self, log_name(key))

    def write(self, key: str, chunks: Iterable[bytes], secrets: Secrets) -> str:
        """Writes a whole log at once, and returns its name."""
        log = self.file_for(key)
        for chunk in redacted(chunks, secrets):
            log.write(chunk)
        log.close()
        return log.name


class LogFile:
    """One job's log. The file is made by the first write, so that a silent job leaves none."""

    def __init__(self, logs: Logs, name: str) -> None:
        self._logs = logs
        self._descriptor = -1
        self.name = name
        self.exists = False
        self.size = 0

    def write(self, data: bytes) -> None:
        if not data:
            return
        try:
            if self._descriptor < 0:
                mode = os.O_APPEND if self.exists else os.O_APPEND | os.O_TRUNC
                path = f"{self._logs.directory}/{self.name}"
                self._descriptor = os.open(path, os.O_WRONLY | os.O_CREAT | mode, 0o666)
                self.exists = True
            write_all(self._descriptor, data)
            self.size += len(data)
        except OSError as error:
            self.report(error)

    def report(self, error: OSError) -> None:
        self._logs.on_error(self.name, error)

    def close(self) -> None:
        if self._descriptor >= 0:
            os.close(self._descriptor)
            self._descriptor = -1


class NoLog(LogFile):
    """Stands in for the log of a process whose output is itself a secret, or is not kept."""

    def write(self, data: bytes) -> None:
        """Keeps nothing."""


class NoLogs(Logs):
    """Stands in for the logs of a run that keeps no directory."""

    def file_for(self, key: str) -> LogFile:
        return NoLog(self, log_name(key))
