"""What starting a process needs: its program, file descriptors and processors."""

import errno
import math
import os
import resource
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from ci_parallel.core.errors import UsageError
from ci_parallel.core.values import describe
from ci_parallel.system.files import reason

_NOT_FOUND_OR_DENIED = {errno.ENOENT, errno.ENOTDIR, errno.EACCES}

# A job holds two pipes, a process handle, a log, and a file for each of two long streams.
_PER_JOB = 6
_FOR_OURSELVES = 32
# The limit is raised to at least this, because idle connections to many hosts add up too.
_COMFORTABLE = 4096


def find_program(name: str, env: Mapping[bytes, bytes], directory: str) -> str | None:
    """Searches the job's PATH. Nothing is cached, since a step may install a newer program."""
    return next(filter(_is_executable, _candidates(name, env.get(b"PATH"), directory)), None)


def why_not_started(error: Exception, name: str, env: Mapping[bytes, bytes], directory: str) -> str:
    """Explains a failed start. One error code has several causes, so this examines the file."""
    code = error.errno if isinstance(error, OSError) else None
    if code == errno.E2BIG:
        return "an argument or an env value is too large for the system; pass it through `stdin:`"
    if code == errno.ENOEXEC:
        return "it is not a program for this machine; a script needs a first line such as #!/bin/sh"
    if code not in _NOT_FOUND_OR_DENIED:
        return reason(error)
    if program := find_program(name, env, directory):
        return _interpreter_problem(program) or reason(error)
    if file := next(filter(os.path.isfile, _candidates(name, env.get(b"PATH"), directory)), None):
        return f"{reason(error)}; make {os.path.normpath(file)} executable with `chmod +x`"
    return reason(error) if "/" in name else "it is not on PATH"


def _candidates(name: str, search_path: bytes | None, directory: str) -> list[str]:
    if "/" in name:
        return [os.path.join(directory, name)]
    entries = (os.defpath if search_path is None else os.fsdecode(search_path)).split(":")
    return [os.path.join(directory, entry, name) for entry in dict.fromkeys(entries)]


def _is_executable(path: str) -> bool:
    return os.access(path, os.X_OK) and os.path.isfile(path)


def _interpreter_problem(program: str) -> str | None:
    try:
        with open(program, "rb") as file:
            line = file.readline(256)
    except OSError:
        return None
    if not line.startswith(b"#!") or not (words := line[2:].split()):
        return None
    if not _is_executable(interpreter := os.fsdecode(words[0])):
        return f"its #! line names {describe(interpreter)}, which is missing or not executable"
    if line.endswith(b"\r\n"):
        return "its #! line ends in a carriage return; save it with Unix line endings"
    return None


class _ActiveRuns:
    """Counts the runs of this process. They share its limit, so the last to end restores it."""

    lock = threading.Lock()
    count = 0
    limit_before = 0


@contextmanager
def enough_open_files(jobs: int) -> Iterator[None]:
    """Raises the limit on open files for as long as a run with this many jobs at once lasts.

    Raises UsageError if the hard limit is too low.
    """
    with _ActiveRuns.lock:
        if not _ActiveRuns.count:
            _ActiveRuns.limit_before = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        _raise_limit(jobs)
        _ActiveRuns.count += 1
    try:
        yield
    finally:
        with _ActiveRuns.lock, suppress(ValueError):  # the hard limit was lowered meanwhile
            _ActiveRuns.count -= 1
            if not _ActiveRuns.count:
                hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
                resource.setrlimit(resource.RLIMIT_NOFILE, (_ActiveRuns.limit_before, hard))


def _raise_limit(jobs: int) -> None:
    needed = jobs * _PER_JOB + _FOR_OURSELVES
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    wanted = max(needed, _COMFORTABLE)
    if hard != resource.RLIM_INFINITY:
        if hard < needed:
            raise UsageError(
                f"{jobs} jobs at once need up to {needed} open files, but the limit is {hard}. "
                f"Raise it (ulimit -n {needed}), or lower max_parallel to "
                f"{max(1, (hard - _FOR_OURSELVES) // _PER_JOB)}."
            )
        wanted = min(wanted, hard)
    if soft != resource.RLIM_INFINITY and soft < wanted:
        resource.setrlimit(resource.RLIMIT_NOFILE, (wanted, hard))


def usable_cpus(root: Path = Path("/")) -> int:
    """How many CPUs we may use. A container sees all of its host's, whatever its quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    return min([count or 1, *map(math.ceil, _quotas(root))])


def _quotas(root: Path) -> Iterator[float]:
    """Yields the CPU quota of our cgroup and of each one above it, for cgroup v2 and v1."""
    lines = []
    with suppress(OSError, ValueError):
        lines = (root / "proc/self/cgroup").read_text().splitlines()
    for line in lines:
        _, controllers, name = line.split(":", 2)
        if controllers and "cpu" not in controllers.split(","):
            continue
        files = ("cpu.cfs_quota_us", "cpu.cfs_period_us") if controllers else ("cpu.max",)
        own = Path(name.lstrip("/"))
        for group in (own, *own.parents):
            directory = root / "sys/fs/cgroup" / ("cpu" if controllers else "") / group
            # No quota is written as `max` or as -1.
            with suppress(OSError, ValueError):
                text = " ".join((directory / file).read_text() for file in files)
                quota, period = map(int, text.split())
                if quota > 0:
                    yield quota / period
