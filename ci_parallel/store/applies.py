"""`patches/applied.json`: what earlier runs put into the workspace, so that none does it twice."""

import json
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.answers import StoredChange
from ci_parallel.store.directory import APPLIED
from ci_parallel.store.heartbeat import read_heartbeat
from ci_parallel.system.files import atomic_write
from ci_parallel.system.redaction import Secrets

_VERSION = 1
_MOST_KEPT = 1000
_SECONDS_TO_NEXT_BEAT = 1.25


def read_applies(directory: Path) -> "list[StoredChange]":
    with suppress(OSError, ValueError, LookupError, TypeError):
        stored = json.loads((directory / APPLIED).read_bytes())
        if stored["version"] == _VERSION:
            changes = (StoredChange(**fields) for fields in stored["applies"])
            return [_with_time_of_kill(change, directory) for change in changes]
    return []


def _with_time_of_kill(change: "StoredChange", directory: Path) -> "StoredChange":
    if not change.opened_at or change.killed_at:
        return change
    last_alive = max(change.opened_at, read_heartbeat(directory) or 0)
    return change._replace(killed_at=last_alive + _SECONDS_TO_NEXT_BEAT)


def write_applies(directory: Path, applies: "Sequence[StoredChange]", secrets: Secrets) -> None:
    """Raises OSError."""
    path = directory / APPLIED
    if not applies:
        with suppress(FileNotFoundError, NotADirectoryError):
            path.unlink()
        return
    records = [
        one._replace(entries=secrets.redact_data(list(one.entries)))._asdict()
        for one in applies[-_MOST_KEPT:]
    ]
    path.parent.mkdir(exist_ok=True)
    with atomic_write(path) as file:
        file.write(json.dumps({"version": _VERSION, "applies": records}).encode())
