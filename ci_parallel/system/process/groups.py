"""The process groups that a process has started."""

import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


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
