"""`heartbeat.json`: when a run was last alive. It outlasts only a run that is killed."""

import json
import time
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.times import format_moment, parse_moment

HEARTBEAT = "heartbeat.json"
_VERSION = 1


def write_heartbeat(directory: Path) -> None:
    """In place, so that a kill never leaves the file empty. Its length is always the same."""
    beat = json.dumps({"version": _VERSION, "at": format_moment(time.time())})
    with suppress(OSError):
        (directory / HEARTBEAT).touch()
        with (directory / HEARTBEAT).open("r+") as file:
            file.write(beat)


def read_heartbeat(directory: Path) -> float | None:
    with suppress(OSError, ValueError, TypeError, KeyError):
        return parse_moment(str(json.loads((directory / HEARTBEAT).read_bytes())["at"]))
    return None
