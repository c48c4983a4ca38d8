"""Finds and ends the processes that a job leaves behind, even if we are killed."""

import ctypes
import itertools
import os
import subprocess
import sys
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

from msgspec import Struct

from ci_parallel.system.scratch import Scratch

_PR_SET_CHILD_SUBREAPER = 36

# The bytes that one group's id takes in the guardian's table.
_SLOT_WIDTH = 12

# The guardian sleeps on a pipe that only we hold, and wakes when we die. Its second loop finds the
# processes that left their group, or were started just before we died; it needs /proc.
# It misses a job that is just being started and clears its environment: one for each start thread.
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
    """A small process that outlives us just long enough to end our jobs if we are killed.

    It reads their groups from a file, in which each running job has a slot of fixed width.
    """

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
        """Adds a group to the table. Any thread may call this."""
        try:
            slot = self._free.pop()
        except IndexError:
            slot = next(self._unused)
        self._slots[group] = slot
        self._write(slot, b"%d" % group)

    def forget(self, group: int) -> None:
        slot = self._slots.pop(group)
        self._write(slot, b"")
        self._free.append(slot)  # after the write, which could erase another thread's entry

    def close(self) -> None:
        self._process.kill()
        self._process.communicate()
        os.close(self._table)

    def _write(self, slot: int, entry: bytes) -> None:
        with suppress(OSError):  # a full disk; the marker still finds the job
            os.pwrite(self._table, entry.ljust(_SLOT_WIDTH), slot * _SLOT_WIDTH)


class _ProcessInfo(Struct, frozen=True):
    parent: int
    group: int


class EscapedProcesses:
    """Finds processes that left their job's group, by `setsid` or a double fork. Linux only."""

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
        pids = {pid for pid in table if self._is_marked(pid)}
        if self.adopts:
            groups = {
                os.getpgid(0),
                *(table[pid].group for pid in self._bystanders & set(table)),
            }
            pids.update(pid for pid in _descendants(table) if table[pid].group not in groups)
        return sorted(pids)

    def _is_marked(self, pid: int) -> bool:
        with suppress(OSError):
            return self._marker in Path(f"/proc/{pid}/environ").read_bytes()
        return False


def _become_subreaper() -> bool:
    if sys.platform == "linux":
        with suppress(OSError, AttributeError):
            return bool(ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0) == 0)
    return False


def _has_children() -> bool:
    try:
        os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT)
    except ChildProcessError:
        return False
    return True


def _process_table(*, only_ours: bool = False) -> dict[int, _ProcessInfo]:
    """Lists the living processes, without zombies.

    `only_ours` leaves out those whose group is not in our namespace, such as the kernel's threads,
    since no job can have started them.
    """
    table = {}
    for name in os.listdir("/proc") if sys.platform == "linux" else ():
        with suppress(OSError, ValueError):
            if name.isdigit() and (not only_ours or os.getpgid(int(name))):
                stat = Path(f"/proc/{name}/stat").read_bytes()
                state, parent, group = stat.rpartition(b")")[2].split()[:3]
                if state != b"Z":
                    table[int(name)] = _ProcessInfo(int(parent), int(group))
    return table


def _descendants(table: dict[int, _ProcessInfo]) -> list[int]:
    children: dict[int, list[int]] = {}
    for pid, process in table.items():
        children.setdefault(process.parent, []).append(pid)
    descendants = list(children.get(os.getpid(), ()))
    for pid in descendants:
        descendants += children.pop(pid, ())
    return descendants


def other_groups_under(leader: int) -> set[int]:
    """The groups of a process's descendants, apart from its own and ours. Linux only."""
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
