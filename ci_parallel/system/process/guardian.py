"""A small process that outlives us just long enough to end our jobs if we are killed."""

import itertools
import os
import subprocess

from ci_parallel.system.scratch import Scratch

_SLOT_WIDTH = 12

# It sleeps on a pipe that only we hold, so it costs nothing per job. The second loop finds
# what left its group, or was started in the instant before we died; it is a no-op without /proc.
_SCRIPT = """
trap '' INT TERM HUP
read -r _
for group in $(cat "$1"); do kill -s KILL -- "-$group"; done
for file in $(grep -lszxF "$2=1" /proc/[0-9]*/environ); do
  pid=${file#/proc/}; kill -s KILL "${pid%/environ}"
done
rm -rf "$3"
"""


class Guardian:
    def __init__(self, scratch: Scratch, marker: str) -> None:
        """`marker` names a variable that is in the environment of every job of this run."""
        path = scratch.new_path(".groups")
        self._table = os.open(path, os.O_WRONLY | os.O_CREAT, 0o600)
        self._slots: dict[int, int] = {}
        self._free: list[int] = []
        self._unused = itertools.count()
        self._process = subprocess.Popen(
            ["/bin/sh", "-c", _SCRIPT, "ci-parallel-guardian", path, marker, scratch.directory],
            stdin=subprocess.PIPE,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            env={"PATH": os.defpath},
            start_new_session=True,
        )
        self.pid = self._process.pid

    def watch(self, group: int) -> None:
        """Any thread may call this."""
        try:
            slot = self._free.pop()
        except IndexError:
            slot = next(self._unused)
        self._slots[group] = slot
        self._write(slot, b"%d" % group)

    def forget(self, group: int) -> None:
        slot = self._slots.pop(group)
        self._write(slot, b"")
        self._free.append(slot)  # only now, or we might erase another thread's entry

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        os.close(self._table)

    def _write(self, slot: int, entry: bytes) -> None:
        try:  # noqa: SIM105 - this runs twice for every job
            os.pwrite(self._table, entry.ljust(_SLOT_WIDTH), slot * _SLOT_WIDTH)
        except OSError:  # a full disk; the marker still finds the job
            pass
