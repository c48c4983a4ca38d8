"""The output folder: who may use it, and which of its files are ours."""

import fcntl
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.errors import UsageError
from ci_parallel.system.disk import reason
from ci_parallel.system.logs import LOGS, log_name

RESULTS = "results.json"
TURN_LOG = "turn-log.jsonl"
TIMELINE = "timeline.html"
CARRIED = "carried.jsonl"

_STARTED_KEY = re.compile(rb'"event":"step_started","key":"([^"\\]*)"')


class OutputFolder:
    """Locked from when it is made until `close`, or until the process dies."""

    def __init__(self, path: Path) -> None:
        self.path = path
        try:
            (path / LOGS).mkdir(parents=True, exist_ok=True)
            self._lock = os.open(path, os.O_RDONLY)
        except OSError as error:
            raise self.unusable(error) from None
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            self.close()
            raise UsageError(
                f"another run is using {path}; give this one its own --output-dir"
            ) from None
        except OSError:  # a file system without locks
            pass

    def clear(self) -> None:
        """Remove what an earlier run left, and nothing else."""
        for path in list(self.files()):
            if path.name != CARRIED:
                path.unlink()

    def files(self) -> Iterator[Path]:
        """Ours. The results come first: they must not outlast the rest, or stand for a new run."""
        present = {f"{LOGS}/{name}" for name in os.listdir(self.path / LOGS)}
        logs = sorted(present.intersection(map(log_name, self._started_keys()))) if present else []
        for name in (RESULTS, TIMELINE, CARRIED, *logs, TURN_LOG):
            if (self.path / name).is_file():
                yield self.path / name

    def unusable(self, error: OSError) -> UsageError:
        return UsageError(
            f"cannot write to the output folder {self.path}: {reason(error)}; "
            "choose another --output-dir"
        )

    def close(self) -> None:
        os.close(self._lock)

    def _started_keys(self) -> Iterator[str]:
        with suppress(OSError), (self.path / TURN_LOG).open("rb") as lines:
            for line in lines:
                if started := _STARTED_KEY.search(line):
                    yield started[1].decode(errors="replace")
