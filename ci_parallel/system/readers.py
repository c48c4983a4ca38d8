"""Calls back when a descriptor can be read.

Each job has three for a millisecond or so, and asyncio's bookkeeping for them costs more than
reading them does. So on Linux they sit in an epoll of ours, and the event loop watches only that.
"""

import asyncio
import select
from collections.abc import Callable


class Readers:
    def __init__(self) -> None:
        self._loop = asyncio.get_running_loop()
        self._callbacks: dict[int, Callable[[], object]] = {}
        self._epoll = select.epoll() if hasattr(select, "epoll") else None
        if self._epoll:
            self._loop.add_reader(self._epoll.fileno(), self._dispatch, self._epoll)

    def add(self, descriptor: int, callback: Callable[[], object]) -> None:
        self._callbacks[descriptor] = callback
        if self._epoll:
            self._epoll.register(descriptor, select.EPOLLIN)
        else:
            self._loop.add_reader(descriptor, callback)

    def remove(self, descriptor: int) -> None:
        del self._callbacks[descriptor]
        if self._epoll:
            self._epoll.unregister(descriptor)
        else:
            self._loop.remove_reader(descriptor)

    def close(self) -> None:
        if self._epoll:
            self._loop.remove_reader(self._epoll.fileno())
            self._epoll.close()

    def _dispatch(self, epoll: "select.epoll") -> None:
        for descriptor, _ in epoll.poll(0, 64):
            if callback := self._callbacks.get(descriptor):
                callback()
