"""Starting a process in a group of its own."""

import ctypes
import os
import signal
import subprocess
import sys
from collections.abc import Mapping, Sequence
from functools import cache


def spawn(
    program: str,
    argv: Sequence[str],
    env: Mapping[bytes, bytes],
    directory: str | None,
    streams: Sequence[int],
) -> int:
    """Blocks, and returns its id, which is also its group's. Raises OSError or ValueError.

    `directory` is None for ours. `streams` become its stdin, stdout and stderr.
    """
    if directory is None and sys.platform == "linux" and not _has_terminal():
        return _libc().spawn(program, argv, env, streams)
    stdin, stdout, stderr = streams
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


class _Libc:
    """Linux's `posix_spawn`, called directly.

    `os.posix_spawn` keeps Python's lock while it blocks, and with `subprocess` a run of trivial
    jobs takes an eighth longer.
    """

    # Room for any of the C library's opaque structures. The largest has 336 bytes.
    _Opaque = ctypes.c_uint64 * 64
    _SET_GROUP, _RESET_SIGNALS = 2, 4

    def __init__(self) -> None:
        self._spawn = ctypes.CDLL(None).posix_spawn
        # These calls never block, so they keep the lock.
        self._quick = libc = ctypes.PyDLL(None)
        self._attributes, signals = self._Opaque(), self._Opaque()
        libc.posix_spawnattr_init(self._attributes)
        libc.posix_spawnattr_setflags(self._attributes, self._SET_GROUP | self._RESET_SIGNALS)
        # Python ignores these, and an ignored signal would stay ignored in the child.
        for number in (signal.SIGPIPE, signal.SIGXFSZ):
            libc.sigaddset(signals, number)
        libc.posix_spawnattr_setsigdefault(self._attributes, signals)

    def spawn(
        self, program: str, argv: Sequence[str], env: Mapping[bytes, bytes], streams: Sequence[int]
    ) -> int:
        path, *words = os.fsencode("\0".join([program, *argv])).split(b"\0")
        variables = [*map(b"=".join, env.items())]
        # C would take either for the end of the string or the name, and go on.
        if len(words) != len(argv) or b"\0" in b"".join(variables):
            raise ValueError("embedded null byte")
        if b"=" in b"".join(env):
            raise ValueError("illegal environment variable name")
        pid, actions = ctypes.c_int(), self._Opaque()
        self._quick.posix_spawn_file_actions_init(actions)
        try:
            for target, source in enumerate(streams):
                _check(self._quick.posix_spawn_file_actions_adddup2(actions, source, target))
            strings = _c_strings(words), _c_strings(variables)
            _check(self._spawn(ctypes.byref(pid), path, actions, self._attributes, *strings))
        finally:
            self._quick.posix_spawn_file_actions_destroy(actions)
        return pid.value


_libc = cache(_Libc)


def _c_strings(strings: list[bytes]) -> ctypes.Array[ctypes.c_char_p]:
    array = _array_type(len(strings) + 1)()
    array[:-1] = strings  # type: ignore[assignment]
    return array


@cache
def _array_type(length: int) -> type[ctypes.Array[ctypes.c_char_p]]:
    """ctypes would make the type anew whenever its last array has been freed."""
    return ctypes.c_char_p * length


def _check(code: int) -> None:
    if code:
        raise OSError(code, os.strerror(code))
