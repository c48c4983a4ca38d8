"""Makes sure, before anything runs, that the limit on open files is high enough for the run."""

import resource
import threading
from collections.abc import Iterator
from contextlib import contextmanager, suppress

from ci_parallel.core.errors import UsageError

# Two pipes, a process handle, a log, and a file for each long stream.
_PER_JOB = 6
_FOR_OURSELVES = 32
# Idle connections to many hosts add up too.
_COMFORTABLE = 4096


class _Runs:
    """The limit belongs to the process, so only the last of several runs may put it back."""

    lock = threading.Lock()
    count = 0
    limit_before = 0


@contextmanager
def enough_open_files(jobs: int) -> Iterator[None]:
    """Raises UsageError."""
    with _Runs.lock:
        if not _Runs.count:
            _Runs.limit_before = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
        _raise_limit(jobs)
        _Runs.count += 1
    try:
        yield
    finally:
        with _Runs.lock, suppress(ValueError):  # the host has lowered the hard limit meanwhile
            _Runs.count -= 1
            if not _Runs.count:
                hard = resource.getrlimit(resource.RLIMIT_NOFILE)[1]
                resource.setrlimit(resource.RLIMIT_NOFILE, (_Runs.limit_before, hard))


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
