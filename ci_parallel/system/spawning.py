"""Starts a program in a process group of its own, as cheaply as the system allows."""

import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache

# Python ignores these, and an ignored signal would stay ignored in the child.
_RESET_SIGNALS = (signal.SIGPIPE, signal.SIGXFSZ)


def spawn(
    program: str,
    argv: Sequence[str],
    env: Mapping[bytes, bytes],
    directory: str | None,
    streams: tuple[int, int, int],
) -> int:
    """Returns its id, which is also its group's. Raises OSError. `directory` is None for ours."""
    stdin, stdout, stderr = streams
    if directory is None and sys.platform == "linux" and not _has_terminal():
        copy = os.POSIX_SPAWN_DUP2
        actions = ((copy, stdin, 0), (copy, stdout, 1), (copy, stderr, 2))
        return os.posix_spawn(
            program, tuple(argv), env, file_actions=actions, setpgroup=0, setsigdef=_RESET_SIGNALS
        )
    process = subprocess.Popen(
        argv,
        executable=program,
        env=env,
        cwd=directory,
        stdin=stdin,
        stdout=stdout,
        stderr=stderr,
        start_new_session=True,
    )
    process.returncode = 0  # we reap it ourselves; this keeps Popen from trying to
    return process.pid


@cache
def _has_terminal() -> bool:
    """A job that asked ours for a password would be stopped for ever. In a new session it fails."""
    try:
        os.close(os.open("/dev/tty", os.O_RDONLY | os.O_NONBLOCK))
    except OSError:
        return False
    return True
