"""The output directory: who may use it, and which of its files are ours."""

import fcntl
import json
import os
import re
import sys
import time
import traceback
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from functools import partial
from pathlib import Path

from ci_parallel import __version__
from ci_parallel.core.errors import UsageError
from ci_parallel.core.text import to_utf8
from ci_parallel.core.units import format_moment, parse_moment
from ci_parallel.core.values import dumps
from ci_parallel.store.artifact_index import ARTIFACT_INDEX, ARTIFACTS, read_index
from ci_parallel.store.reading import is_line_of, read_turn_log
from ci_parallel.system.files import hide_from_git, reason
from ci_parallel.system.logs import LOGS, PATCHES, log_name, patch_name
from ci_parallel.system.redaction import Secrets

_HEARTBEAT_VERSION = 1
# The directory within the cache that this release uses.
CACHE_FORMAT = "v1"

RESULTS = "results.json"
PREVIOUS_RESULTS = "previous-results.json"
TURN_LOG = "turn-log.jsonl"
TIMELINE = "timeline.html"
JUNIT = "junit.xml"
# Test runners write files of that name too, so ours has this as its second line.
JUNIT_MARK = "<!-- Written by ci-parallel. -->"
HEARTBEAT = "heartbeat.json"
CARRIED = "carried.jsonl"
SAVED = "saved.jsonl"
REPLACED = "replaced"
TRACEBACK = "traceback.txt"
APPLIED = f"{PATCHES}/applied.json"
OWN_NAMES = (
    *(RESULTS, PREVIOUS_RESULTS, TURN_LOG, TIMELINE, CARRIED, TRACEBACK, LOGS, PATCHES),
    *(ARTIFACTS, ARTIFACT_INDEX, HEARTBEAT, SAVED, REPLACED, JUNIT),
)

_SEQ = re.compile(rb'^\{"seq":(\d+),', re.MULTILINE)
_MARKS_OF_ANSWERS = (b'"kind":"prompt"', b'"changes":', b'"reuse":true')
_TAIL_BYTES = 64 * 1024
# What the start of each file looks like if a run wrote it.
_START_OF_RESULTS = rb'\A\{\s*"version": ?\d+,\s*"run_id": ?"[^"]*",\s*"status": ?"\w+",\s*"error"'
_SIGNATURES = {
    RESULTS: _START_OF_RESULTS,
    PREVIOUS_RESULTS: _START_OF_RESULTS,
    TURN_LOG: rb'\A\{"seq":|"event": ?"run_started"',
    CARRIED: rb'"(event|fingerprint)":',
    TIMELINE: rb"""content="default-src 'none'; style-src 'unsafe-inline'; script-src""",
    TRACEBACK: rb"\Aci-parallel ",
    SAVED: rb'\A\{"version": \d+, "path"',
    ARTIFACT_INDEX: rb'\A\{"version": \d+, "(path|removed|warning|step)"',
    HEARTBEAT: rb'\A\{"version": \d+, "at"',
    APPLIED: rb'\A\{"version": \d+, "applies"',
}
_SIGNATURE_BYTES = 64 * 1024
# A run chooses these names as it goes, so any such file may be in its way.
_WRITTEN_LATER = (f"{LOGS}/*.log", f"{PATCHES}/*.patch", f"{ARTIFACTS}/*")

# `traceback.txt` stops growing at this size, since one bug can fail every item of a loop.
_MOST_TRACEBACK_BYTES = 256 * 1024


class OutputDirectory:
    """A run's directory, which is locked until `close` or until the process dies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            if foreign := next(_foreign_files(path), None):
                raise UsageError(
                    f"{foreign} was not written by ci-parallel, and a run could replace it; "
                    "move it, or choose another --output-dir"
                )
            is_new = not path.exists()
            (path / LOGS).mkdir(parents=True, exist_ok=True)
            if is_new:
                hide_from_git(path)
            self._lock = _lock(path)
        except BlockingIOError:
            raise UsageError(
                f"another run is using {path}; give this one its own --output-dir"
            ) from None
        except OSError as error:
            raise self.unusable(error) from None

    def clear(self) -> None:
        """Removes what an earlier run left, apart from what is carried on, and nothing else."""
        kept = [self.path / name for name in (CARRIED, APPLIED, SAVED)]
        for path in list(self.files()):
            if path not in kept:
                path.unlink()
                self._remove_empty_artifact_directories(path)
        (self.path / PREVIOUS_RESULTS).unlink(missing_ok=True)

    def files(self) -> Iterator[Path]:
        """Yields the files that a run wrote.

        `results.json` is first, so that a `clear` that is cut short cannot leave the old verdict.
        """
        present = set()
        for directory in (LOGS, PATCHES):
            with suppress(FileNotFoundError, NotADirectoryError):  # a job removed it
                present |= {f"{directory}/{name}" for name in os.listdir(self.path / directory)}
        keys = list(self._started_keys()) if present else []
        ours = present.intersection(map(log_name, keys))
        if any(name.startswith(PATCHES) for name in present):
            ours |= present.intersection(map(patch_name, keys))
        ours |= {f"{ARTIFACTS}/{path}" for path in read_index(self.path)}
        ours |= {JUNIT} if has_own_junit(self.path) else set()
        names = (RESULTS, TIMELINE, TRACEBACK, CARRIED, APPLIED, SAVED, *sorted(ours))
        for name in (*names, ARTIFACT_INDEX, HEARTBEAT, TURN_LOG):
            if (self.path / name).is_file():
                yield self.path / name

    def unusable(self, error: OSError) -> UsageError:
        return UsageError(
            f"cannot write to the output directory {self.path}: {reason(error)}; "
            "choose another --output-dir"
        )

    def close(self) -> None:
        os.close(self._lock)

    def _remove_empty_artifact_directories(self, file: Path) -> None:
        with suppress(OSError):
            for parent in file.parents:
                if not parent.is_relative_to(self.path / ARTIFACTS):
                    return
                parent.rmdir()

    def _started_keys(self) -> Iterator[str]:
        is_start = partial(is_line_of, "step_started")
        with suppress(UsageError):
            for record in read_turn_log(self.path / TURN_LOG, only=is_start, skip_malformed=True):
                if record["event"] == "step_started":
                    yield record["key"]


def _is_foreign(directory: Path, name: str) -> bool:
    """Whether the file holds something that no run wrote. A crash may leave only zero bytes."""
    with suppress(OSError):
        if (directory / name).is_file():
            with (directory / name).open("rb") as file:
                start = file.read(_SIGNATURE_BYTES).strip(b"\0 \n")
            return bool(start) and not re.search(_SIGNATURES[name], start)
    return False


def has_own_junit(directory: Path) -> bool:
    with suppress(OSError):
        if (directory / JUNIT).is_file():
            with (directory / JUNIT).open("rb") as file:
                return JUNIT_MARK.encode() in file.read(100)
    return False


def _foreign_files(directory: Path) -> Iterator[Path]:
    yield from (directory / name for name in _SIGNATURES if _is_foreign(directory, name))
    if not any((directory / name).exists() for name in _SIGNATURES):
        for pattern in _WRITTEN_LATER:
            yield from directory.glob(pattern)


def runs_in(path: Path) -> list[Path]:
    """Lists the directories that hold a run: those directly within `path`, and then `path`."""

    def holds_run(directory: Path) -> bool:
        return any(os.path.exists(directory / name) for name in (TURN_LOG, CARRIED))

    return list(filter(holds_run, [*sorted(path.glob("*/")), path]))


def turn_log_in(path: Path) -> Path:
    """`path` is a run's directory, or already its turn log. Raises UsageError."""
    turn_log = path if path.is_file() else path / TURN_LOG
    if not turn_log.exists():
        raise UsageError(f"there is no {TURN_LOG} in {path}; name the output directory of a run")
    return turn_log


def may_hold_answers(directory: Path) -> bool:
    """Returns False for a run of plain commands, so that the next run need not parse its log."""
    with suppress(OSError), (directory / TURN_LOG).open("rb") as lines:
        if any(mark in line for line in lines for mark in _MARKS_OF_ANSWERS):
            return True
    return (directory / CARRIED).exists()


def supersede(path: Path, *, spare_shards: bool = False) -> None:
    """Marks the run in this directory as not the latest, and keeps all that it holds.

    This comes before the plan is even read. If the new run then never starts, nobody can take the
    old verdict for its own. Errors are left for `OutputDirectory` to report.
    """
    with suppress(OSError, ValueError, UsageError), ExitStack() as stack:
        stack.callback(os.close, _lock(path))
        if _is_foreign(path, TURN_LOG):
            return
        with suppress(FileNotFoundError), (path / TURN_LOG).open("r+b") as log:
            start = next(read_turn_log(path / TURN_LOG), None)
            if not start or start["event"] != "run_started" or (spare_shards and "shard" in start):
                return
            log.seek(max(0, log.seek(0, os.SEEK_END) - _TAIL_BYTES))
            log.write(_superseded_line(log.read()))
        if not _is_foreign(path, TIMELINE):
            (path / TIMELINE).unlink(missing_ok=True)
        if has_own_junit(path):
            (path / JUNIT).unlink()
        if not (_is_foreign(path, RESULTS) or _is_foreign(path, PREVIOUS_RESULTS)):
            (path / RESULTS).replace(path / PREVIOUS_RESULTS)


def _superseded_line(tail: bytes) -> bytes:
    seq = int((_SEQ.findall(tail) or [0])[-1]) + 1
    line = dumps({"seq": seq, "at": format_moment(time.time()), "event": "run_superseded"})
    return (b"" if tail.endswith(b"\n") else b"\n") + line + b"\n"


def _lock(path: Path) -> int:
    """Raises BlockingIOError if another run has the directory."""
    descriptor = os.open(path, os.O_RDONLY | os.O_DIRECTORY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        os.close(descriptor)
        raise
    except OSError:  # a file system without locks
        pass
    return descriptor


def write_heartbeat(directory: Path) -> None:
    """Records that the run is alive, in a file that outlasts the run only if that is killed.

    The content always has the same length and is written in place, so a kill never empties it.
    """
    beat = json.dumps({"version": _HEARTBEAT_VERSION, "at": format_moment(time.time())})
    with suppress(OSError):
        (directory / HEARTBEAT).touch()
        with (directory / HEARTBEAT).open("r+") as file:
            file.write(beat)


def read_heartbeat(directory: Path) -> float | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        return parse_moment(str(json.loads((directory / HEARTBEAT).read_bytes())["at"]))
    return None


def save_traceback(directory: Path, error: BaseException, secrets: Secrets, key: str = "") -> None:
    """Appends to `traceback.txt`, for a bug report. A write error must not hide the bug."""
    heading = f"ci-parallel {__version__} on Python {sys.version.split()[0]}"
    place = f", in {key}" if key else ""
    text = f"{heading}{place}\n{''.join(traceback.format_exception(error))}\n"
    with suppress(OSError):
        directory.mkdir(parents=True, exist_ok=True)
        with (directory / TRACEBACK).open("ab") as file:
            if file.tell() < _MOST_TRACEBACK_BYTES:
                file.write(to_utf8(secrets.redact(text)))
