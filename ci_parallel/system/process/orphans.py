"""Finds and ends the processes that a job leaves behind, even if we are killed."""

import itertools
import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from functools import partial
from pathlib import Path

from msgspec import Struct

from ci_parallel.system.scratch import Scratch

_PR_SET_CHILD_SUBREAPER = 36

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


# Processes that have left their job's group, by `setsid` or a double fork. Linux only.


class _Entry(Struct, frozen=True):
    parent: int
    group: int


class EscapedProcesses:
    def __init__(self, marker: str, *, owns_process: bool) -> None:
        """If the process is ours alone, orphans are made our children, so none can hide.

        Inside somebody else's program they are known only by the marker in their environment.
        """
        self._marker = f"{marker}=1\0".encode()
        self.adopts = owns_process and _become_subreaper()
        # `server & exec ci-parallel …` leaves us with children that are no job's.
        is_parent = self.adopts and _has_children()
        self._bystanders = set(_descendants(_process_table())) if is_parent else set()

    def find(self) -> list[int]:
        table = _process_table(only_ours=True)
        found = {pid for pid in table if self._is_marked(pid)}
        if self.adopts:
            groups = {
                os.getpgid(0),
                *(table[pid].group for pid in self._bystanders & set(table)),
            }
            found.update(pid for pid in _descendants(table) if table[pid].group not in groups)
        return sorted(found)

    def _is_marked(self, pid: int) -> bool:
        with suppress(OSError):
            return self._marker in _read(pid, "environ")
        return False


def _become_subreaper() -> bool:
    if sys.platform == "linux":
        with suppress(ImportError, OSError, AttributeError):
            import ctypes

            return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)
    return False


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _read(pid: int | str, name: str) -> bytes:
    """Without a file object, which would take longer to make than the file takes to read."""
    descriptor = os.open(f"/proc/{pid}/{name}", os.O_RDONLY)
    try:
        return b"".join(iter(partial(os.read, descriptor, 65536), b""))
    finally:
        os.close(descriptor)


def _process_table(*, only_ours: bool = False) -> dict[int, _Entry]:
    """Every living process; a zombie is not one.

    `only_ours` leaves out those that no job can have started, because they are in no group of our
    namespace. On most machines the kernel's own threads are the majority.
    """
    table = {}
    for name in os.listdir("/proc") if sys.platform == "linux" else ():
        with suppress(OSError, ValueError):
            if name.isdigit() and (not only_ours or os.getpgid(int(name))):
                state, parent, group = _read(name, "stat").rpartition(b")")[2].split()[:3]
                if state != b"Z":
                    table[int(name)] = _Entry(int(parent), int(group))
    return table


def _descendants(table: dict[int, _Entry]) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, entry in table.items():
        children.setdefault(entry.parent, []).append(pid)
    found = list(children.get(os.getpid(), ()))
    for pid in found:
        found += children.pop(pid, ())
    return found


# The process groups that a process has started.


def other_groups_under(leader: int) -> set[int]:
    """Those of its descendants, apart from its own and ours. Always empty except on Linux."""
    pids, groups = [leader], set()
    for pid in pids:
        with suppress(OSError):
            groups.add(os.getpgid(pid))
            for thread in Path(f"/proc/{pid}/task").iterdir():
                with suppress(OSError):
                    pids += map(int, (thread / "children").read_text().split())
    return groups - {leader, os.getpgid(0), 0}


def signal_groups(groups: Iterable[int], number: int) -> None:
    for group in groups:
        with suppress(ProcessLookupError, PermissionError):
            os.killpg(group, number)


# A small process that outlives us just long enough to end our jobs if we are killed.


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
