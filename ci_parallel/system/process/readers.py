"""Calls back when a descriptor can be read.

The event loop can do that too, but takes several times as long to add and remove one.
"""

import asyncio
import select
from collections.abc import Callable


class Readers:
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
