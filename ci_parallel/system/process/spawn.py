"""Starts processes in groups of their own, from threads, so that the event loop never waits.

A start blocks until the new process has had a processor and has loaded its program. On a busy
machine that takes about as long as all else that we do for a job.
"""

import asyncio
import ctypes
import errno
import os
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from functools import cache, lru_cache, partial
from itertools import chain, compress, count, repeat
from operator import ne
from queue import SimpleQueue

from ci_parallel.system.process.child import Readers

# More would only compete with the event loop for Python's lock.
_MOST_THREADS = 2
# Room for any of the C library's opaque structures. The largest has 336 bytes.
_Opaque = ctypes.c_uint64 * 64


class Start:
    """Once it is over, it has a `pid` or an `error`, unless it was withdrawn in time."""

    pid: int | None = None
    error: Exception | None = None
    is_withdrawn = False
    is_over = False
    _ended: asyncio.Event | None = None

    def __init__(self, work: Callable[[], int], when_over: Callable[["Start"], None]) -> None:
        """`work` is called in a thread and gives the id. `when_over` is called in the loop."""
        self.work = work
        self._when_over = when_over

    async def wait(self) -> None:
        if not self.is_over:
            self._ended = self._ended or asyncio.Event()
            await self._ended.wait()

    def end(self) -> None:
        self.is_over = True
        if self._ended:
            self._ended.set()
        self._when_over(self)


class Spawner:
    """Its threads last until `close`: a program may ask Linux to kill it when its parent ends."""

    def __init__(self, readers: Readers) -> None:
        self._readers = readers
        self._threads: list[threading.Thread] = []
        self._pending: set[Start] = set()
        self._queue: SimpleQueue[Start | None] = SimpleQueue()
        self._finished: deque[Start] = deque()
        # A byte in this pipe says that `_finished` has grown.
        self._wake_ups, self._waker = os.pipe()
        os.set_blocking(self._wake_ups, False)
        readers.add(self._wake_ups, self._end_finished)

    def submit(self, start: Start) -> None:
        """Raises OSError."""
        if len(self._threads) < _MOST_THREADS and len(self._threads) <= len(self._pending):
            self._add_thread()
        self._pending.add(start)
        self._queue.put(start)

    async def settle(self) -> None:
        """Waits for the starts under way. Until it is over, each holds all our files open."""
        for start in list(self._pending):
            await start.wait()

    def close(self) -> None:
        for _ in self._threads:
            self._queue.put(None)
        for thread in self._threads:
            thread.join()
        self._readers.remove(self._wake_ups)
        os.close(self._wake_ups)
        os.close(self._waker)

    def _add_thread(self) -> None:
        thread = threading.Thread(target=self._serve, daemon=True)
        try:
            thread.start()
        except RuntimeError:  # the limit on processes counts threads too
            if not self._threads:
                raise OSError(errno.EAGAIN, os.strerror(errno.EAGAIN)) from None
        else:
            self._threads.append(thread)

    def _serve(self) -> None:
        while start := self._queue.get():
            try:
                if not start.is_withdrawn:
                    start.pid = start.work()
            except Exception as error:
                start.error = error
            self._finished.append(start)
            os.write(self._waker, b".")

    def _end_finished(self) -> None:
        os.read(self._wake_ups, 4096)
        while self._finished:
            start = self._finished.popleft()
            self._pending.remove(start)
            start.end()


def spawn(
    program: str,
    argv: Sequence[str],
    env: Mapping[bytes, bytes],
    directory: str | None,
    streams: Sequence[int],
) -> int:
    """Blocks, and returns its id, which is also its group's. Raises OSError or ValueError.

    A `program` without a slash is looked for on `env`'s PATH. `directory` is None for ours.
    `streams` become its stdin, stdout and stderr.
    """
    is_linux = sys.platform == "linux"
    # `posix_spawnp` can search only our own PATH.
    can_find = "/" in program or env.get(b"PATH") == os.environb.get(b"PATH")
    if directory is None and is_linux and can_find and not _has_terminal():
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
        # Jobs get the descriptors that we were given, such as `<(…)` and make's jobserver. Other
        # systems would also pass on a pipe that another thread is just opening.
        close_fds=not is_linux,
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
    """Linux's `posix_spawnp`, called directly.

    `os.posix_spawnp` keeps Python's lock while it blocks, and with `subprocess` a run of trivial
    jobs takes an eighth longer.
    """

    _SET_GROUP, _RESET_SIGNALS = 2, 4

    def __init__(self) -> None:
        self._spawn = ctypes.CDLL(None).posix_spawnp
        self._variables = _Variables()
        # The other calls never block, so they keep the lock.
        libc = ctypes.PyDLL(None)
        # The same few descriptors come up again and again.
        self._redirections = lru_cache(maxsize=512)(partial(_Redirections, libc))
        self._attributes, signals = _Opaque(), _Opaque()
        libc.posix_spawnattr_init(self._attributes)
        libc.posix_spawnattr_setflags(self._attributes, self._SET_GROUP | self._RESET_SIGNALS)
        for number in _signals_to_reset():
            libc.sigaddset(signals, number)
        libc.posix_spawnattr_setsigdefault(self._attributes, signals)

    def spawn(
        self, program: str, argv: Sequence[str], env: Mapping[bytes, bytes], streams: Sequence[int]
    ) -> int:
        path, *words = os.fsencode("\0".join([program, *argv])).split(b"\0")
        if len(words) != len(argv):
            raise ValueError("embedded null byte")
        strings = _c_strings(words), self._variables.as_c_strings(env)
        pid, redirections = ctypes.c_int(), self._redirections(*streams)
        _check(
            self._spawn(ctypes.byref(pid), path, redirections.actions, self._attributes, *strings)
        )
        return pid.value


_libc = cache(_Libc)


def _signals_to_reset() -> set[int]:
    """An ignored signal stays ignored in the child, which `nohup` means and Python does not.

    The other signals are reset anyway, but naming one saves the C library a system call.
    """
    changeable = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}
    heeded = {number for number in changeable if signal.getsignal(number) != signal.SIG_IGN}
    return heeded | {signal.SIGPIPE, signal.SIGXFSZ}


class _Redirections:
    """Makes three descriptors a new process's stdin, stdout and stderr."""

    def __init__(self, libc: ctypes.PyDLL, *streams: int) -> None:
        self.actions = _Opaque()
        self._destroy = libc.posix_spawn_file_actions_destroy
        libc.posix_spawn_file_actions_init(self.actions)
        for target, source in enumerate(streams):
            _check(libc.posix_spawn_file_actions_adddup2(self.actions, source, target))

    def __del__(self) -> None:
        self._destroy(self.actions)


class _Variables(threading.local):
    """Jobs have most variables in common, so each thread converts only those that have changed."""

    def __init__(self) -> None:
        self._converted: list[tuple[bytes, bytes]] = []
        self._array = _c_strings([])

    def as_c_strings(self, env: Mapping[bytes, bytes]) -> ctypes.Array[ctypes.c_char_p]:
        """Valid until this thread's next call. Raises ValueError."""
        wanted, converted, self._converted = [*env.items()], self._converted, []
        if len(wanted) >= len(self._array):
            self._array, converted = _array_type(len(wanted) + 1)(), []
        for index in compress(count(), map(ne, wanted, chain(converted, repeat(None)))):
            name, value = wanted[index]
            # C would take either for the end of the string or the name, and go on.
            if 0 in name or 0 in value:
                raise ValueError("embedded null byte")
            if b"=" in name:
                raise ValueError("illegal environment variable name")
            self._array[index] = b"%b=%b" % (name, value)
        self._array[len(wanted)] = None
        self._converted = wanted
        return self._array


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
