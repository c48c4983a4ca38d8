"""Makes sure, before anything runs, that the limit on open files can bear the run."""

import resource

from ci_parallel.core.errors import UsageError

# Two pipes, a process handle, a log, and a file for each long stream.
_PER_JOB = 6
_FOR_OURSELVES = 32
# Idle connections to many hosts add up too.
_COMFORTABLE = 4096


def raise_open_file_limit(jobs: int) -> None:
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
