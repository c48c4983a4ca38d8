"""One child process, in a process group of its own, with its output read as it comes.

asyncio's own subprocess API costs a third more for each job, and waits for any background process
that keeps the pipe open.
"""

import asyncio
import ctypes
import errno
import os
import select
import signal
import subprocess
import sys
import threading
from collections import deque
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cache, lru_cache, partial
from itertools import chain, compress, count, repeat
from operator import ne
from queue import SimpleQueue

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.units import format_duration
from ci_parallel.system.process.capture import Capture

_CHUNK = 64 * 1024

# More would only compete with the event loop for Python's lock.
_MOST_THREADS = 2
# Room for any of the C library's opaque structures. The largest has 336 bytes.
_Opaque = ctypes.c_uint64 * 64


class IdleError(StepError):
    def __init__(self, seconds: float) -> None:
        message = f"printed nothing for {format_duration(seconds)}"
        super().__init__(Code.TIMEOUT, message, transient=True)


class Readers:
    """Calls back when a descriptor can be read.

    The event loop can do that too, but takes several times as long to add and remove one.
    """

    def __init__(self) -> None:
        self.loop = asyncio.get_running_loop()
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        if self._epoll:
            self.loop.add_reader(self._epoll.fileno(), self._dispatch, self._epoll)

    def add(self, descriptor: int, callback: Callable[[], object]) -> None:
        self._callbacks[descriptor] = callback
        if self._epoll:
            self._epoll.register(descriptor, select.EPOLLIN)
        else:
            self.loop.add_reader(descriptor, callback)

    def remove(self, descriptor: int) -> None:
        del self._callbacks[descriptor]
        if self._epoll:
            self._epoll.unregister(descriptor)
        else:
            self.loop.remove_reader(descriptor)

    def close(self) -> None:
        if self._epoll:
            self.loop.remove_reader(self._epoll.fileno())
            self._epoll.close()

    def _dispatch(self, epoll: "select.epoll") -> None:
        callbacks = self._callbacks
        ready = [(descriptor, callbacks[descriptor]) for descriptor, _ in epoll.poll(0, 64)]
        for descriptor, callback in ready:
            # An earlier one may have closed it, and opened another that has the same number.
            if callbacks.get(descriptor) is callback:
                callback()


class Child:
    """It has its pipes from the first, and its process once `watch` is called."""

    pid: int | None = None
    exit_code: int | None = None
    # It has exited, but something that it started has not.
    lingers = False
    is_drained = False
    _start_error: StepError | None = None
    _change: asyncio.Future[None] | None = None

    def __init__(
        self, capture: Capture, readers: Readers, idle_timeout: float | None = None
    ) -> None:
        self._loop = readers.loop
        self._capture = capture
        self._readers = readers
        self._idle_timeout = idle_timeout
        self._printed_at = self._loop.time() if idle_timeout else 0.0
        self._pipes: list[int] = []

    def open_pipe(self) -> int:
        """For stdout, and then for stderr. Returns the end to give to the process and close."""
        ours, theirs = os.pipe()
        try:
            os.set_blocking(ours, False)
            # Before the start, since epoll then reports the pipes in the order of their use.
            self._readers.add(ours, partial(self.read, bool(self._pipes)))
        except OSError:
            os.close(ours)
            os.close(theirs)
            raise
        self._pipes.append(ours)
        return theirs

    def close_pipes(self) -> None:
        for stream in range(len(self._pipes)):
            self._close_pipe(stream)

    def watch(self, pid: int) -> None:
        """Raises RuntimeError if there is neither a descriptor nor a thread to do it with."""
        self.pid = pid
        if self._idle_timeout:
            self._printed_at = self._loop.time()
        try:
            pidfd = os.pidfd_open(pid)
            self._readers.add(pidfd, partial(self._collect, pid, pidfd))
        except (AttributeError, OSError):  # macOS, an old kernel, or a build without it
            threading.Thread(target=self._wait_in_thread, args=[pid], daemon=True).start()

    def fail(self, error: StepError) -> None:
        """It could not be started."""
        self._start_error = error
        self._announce_change()

    async def wait(self) -> int:
        """Raises StepError if it cannot start, or IdleError, which leaves it running."""
        while self.exit_code is None:
            if self._start_error:
                raise self._start_error
            self._change = self._loop.create_future()
            if self._idle_timeout is None:
                await self._change
                continue
            left = self._printed_at + self._idle_timeout - self._loop.time()
            # Output may be waiting, if we have been busy ourselves.
            if left <= 0 and not self.read():
                raise IdleError(self._idle_timeout)
            await asyncio.wait([self._change], timeout=max(0, left))
        return self.exit_code

    def read(self, stderr_is_first: bool = False) -> bool:
        """One chunk from each stream. Says whether there was any."""
        if self.is_drained:
            return False
        stdout, stderr = self._read(0), self._read(1)
        if stdout or stderr:
            if self._idle_timeout:
                self._printed_at = self._loop.time()
            self._capture.feed(stdout, stderr, stderr_is_first=stderr_is_first)
        if self.is_drained:
            self._capture.close()
        return bool(stdout or stderr)

    def drain(self) -> None:
        """Read what is waiting; bounded, because a background process may never pause."""
        for _ in range(32):
            if not self.read():
                return

    def close(self) -> None:
        self.drain()
        if not self.is_drained:
            self.close_pipes()
            self._capture.close()

    def signal_group(self, number: int) -> bool:
        """Says whether the group still exists. Raises PermissionError."""
        if self.pid is None:
            return False
        try:
            os.killpg(self.pid, number)
            # The leader's orphans may be ours to reap, and a zombie keeps its group alive.
            if self.exit_code is not None and _reap_group(self.pid):
                os.killpg(self.pid, 0)
        except ProcessLookupError:
            return False
        return True

    @property
    def is_alive(self) -> bool:
        """Whether anything is left of its group that we could end."""
        try:
            return self.exit_code is None or self.signal_group(0)
        except PermissionError:
            return False

    def _read(self, stream: int) -> bytes:
        if self._pipes[stream] < 0:
            return b""
        try:
            data = os.read(self._pipes[stream], _CHUNK)
        except BlockingIOError:
            return b""
        if not data:
            self._close_pipe(stream)
        return data

    def _close_pipe(self, stream: int) -> None:
        pipe, self._pipes[stream] = self._pipes[stream], -1
        if pipe >= 0:
            self._readers.remove(pipe)
            os.close(pipe)
            self.is_drained = self._pipes == [-1, -1]

    def _wait_in_thread(self, pid: int) -> None:
        code = _reap(pid)
        with suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._exited, code)

    def _collect(self, pid: int, pidfd: int) -> None:
        self._readers.remove(pidfd)
        os.close(pidfd)
        self._exited(_reap(pid))

    def _exited(self, code: int) -> None:
        self.exit_code = code
        self._announce_change()

    def _announce_change(self) -> None:
        if self._change and not self._change.done():
            self._change.set_result(None)


def _reap_group(group: int) -> bool:
    """Says whether it had any zombie."""
    has_reaped = False
    with suppress(ChildProcessError):
        while os.waitpid(-group, os.WNOHANG)[0]:
            has_reaped = True
    return has_reaped


def _reap(pid: int) -> int:
    try:
        return os.waitstatus_to_exitcode(os.waitpid(pid, 0)[1])
    except ChildProcessError:  # somebody else took its status; unknown must not pass for success
        return 255


# Starts processes in groups of their own, from threads, so that the event loop never waits.
#
# A start blocks until the new process has had a processor and has loaded its program. On a busy
# machine that takes about as long as all else that we do for a job.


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
