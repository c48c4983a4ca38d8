"""Processes that have left their job's group, by `setsid` or a double fork. Linux only."""

import os
import sys
from contextlib import suppress
from functools import partial

from msgspec import Struct

_PR_SET_CHILD_SUBREAPER = 36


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
