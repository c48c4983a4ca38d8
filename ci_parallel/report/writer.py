"""Writes to a stream from a thread of its own, so that a slow reader never holds up the run."""

import threading
from collections import deque
from collections.abc import Callable, Iterable

from ci_parallel.core.errors import StepError
from ci_parallel.core.text import to_utf8

_PAUSE_SECONDS = 0.05
_CLOSING_SECONDS = 0.002
_BATCH_BYTES = 64 * 1024


class BackgroundWriter:
    """Queues output, and passes it to `sink` in order and in batches."""

    def __init__(self, sink: Callable[[bytes], None]) -> None:
        self.sink = sink
        # The error from reading queued output, if some of it could not be read.
        self.lost: StepError | None = None
        self._queue: deque[bytes | Iterable[bytes] | Callable[[], None]] = deque()
        self._closing = threading.Event()
        self._thread = threading.Thread(target=self._run, daemon=True)
        self._thread.start()

    def line(self, text: str) -> None:
        self._queue.append(to_utf8(text) + b"\n")

    def write(self, data: bytes | Iterable[bytes]) -> None:
        """Queues data. An iterable is read only when its turn comes, so it may be a huge file."""
        self._queue.append(data)

    def then(self, action: Callable[[], None]) -> None:
        """Calls `action` in the writer's thread, once all earlier output is written."""
        self._queue.append(action)

    def close(self) -> None:
        """Tells the thread to finish, and waits a moment. `is_flushed` says whether it has."""
        self._closing.set()
        self._thread.join(_CLOSING_SECONDS)

    @property
    def is_flushed(self) -> bool:
        return not self._thread.is_alive()

    def _run(self) -> None:
        while True:
            is_last = self._closing.wait(_PAUSE_SECONDS)
            batch = bytearray()
            while self._queue:
                entry = self._queue.popleft()
                if callable(entry):
                    self._send(batch)
                    entry()
                else:
                    self._add(batch, [entry] if isinstance(entry, bytes) else entry)
            self._send(batch)
            if is_last:
                return

    def _add(self, batch: bytearray, chunks: Iterable[bytes]) -> None:
        try:
            for chunk in chunks:
                batch += chunk
                if len(batch) > _BATCH_BYTES:
                    self._send(batch)
        except StepError as error:
            self.lost = error

    def _send(self, batch: bytearray) -> None:
        try:
            if batch:
                self.sink(bytes(batch))
        except OSError:  # nobody is reading any more, which is no reason to stop the jobs
            self.sink = lambda data: None
        batch.clear()
