"""Tells whether any process has opened or changed a file in a directory. Uses Linux's inotify."""

import ctypes
import os
import select
import struct
import sys
import threading
from contextlib import suppress

# IN_MODIFY to IN_DELETE: all that can happen to a file, but for being read once it is open.
_ANY_ACCESS = 0x3FE
_ONLY_ONCE = 0x8000_0000
# Closing inotify blocks for several milliseconds, which a run with few jobs would not win back.
_FIRST_WATCHED = 16
_EVENT = struct.Struct("iIII")


class AccessWatch:
    def __init__(self) -> None:
        self._untouched: set[int] = set()
        self._descriptor = -1
        self._requests = 0

    def watch(self, directory: str) -> int:
        """A number for `is_untouched`. A directory that is not watched counts as touched."""
        self._requests += 1
        if self._requests == _FIRST_WATCHED and sys.platform == "linux":
            with suppress(OSError, AttributeError):
                self._libc = ctypes.CDLL(None)
                self._descriptor = self._libc.inotify_init1(os.O_NONBLOCK | os.O_CLOEXEC)
            if self._descriptor >= 0:
                self._events = select.poll()
                self._events.register(self._descriptor, select.POLLIN)
        if self._descriptor < 0:
            return -1
        mask = ctypes.c_uint32(_ANY_ACCESS | _ONLY_ONCE)
        number: int = self._libc.inotify_add_watch(self._descriptor, os.fsencode(directory), mask)
        if number >= 0:
            self._untouched.add(number)
        return number

    def is_untouched(self, number: int) -> bool:
        while number in self._untouched and self._events.poll(0):
            self._take_events(os.read(self._descriptor, 65536))
        return number in self._untouched

    def close(self) -> None:
        """In a thread, since it blocks for so long."""
        if self._descriptor >= 0:
            try:
                threading.Thread(target=os.close, args=[self._descriptor]).start()
            except RuntimeError:
                os.close(self._descriptor)

    def _take_events(self, data: bytes) -> None:
        offset = 0
        while offset < len(data):
            number, _, _, name_length = _EVENT.unpack_from(data, offset)
            offset += _EVENT.size + name_length
            self._untouched.discard(number)
            if number < 0:  # the kernel has dropped events
                self._untouched.clear()
