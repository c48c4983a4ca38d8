"""`for_each: {stdin: …}`. The items are the exact bytes, as a file's name may be any."""

import asyncio
import os
import select

from ci_parallel.core.bounds import MAX_ITEMS, MAX_TEXT_BYTES, MIB
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.plan import ItemsSoFar
from ci_parallel.core.values import Json
from ci_parallel.system.files import reason
from ci_parallel.system.tasks import in_thread

_SEPARATORS = {"lines": b"\n", "nul": b"\0"}
_CHUNK = 64 * 1024


class StdinItems:
    def __init__(self, separator: str) -> None:
        self._separator = _SEPARATORS[separator]
        self._unfinished = bytearray()
        self._has_ended = False

    def read_all(self) -> asyncio.Future[list[Json]]:
        def read() -> list[Json]:
            items: list[Json] = []
            while not self._has_ended and len(items) <= MAX_ITEMS:
                items += self._next_items()
            return items

        return in_thread(read)

    def read_part(self) -> asyncio.Future[list[Json]]:
        def read() -> list[Json]:
            items = self._next_items()
            return items if self._has_ended else ItemsSoFar(items, self.read_part)

        return in_thread(read)

    def _next_items(self) -> list[Json]:
        """Blocks until there is one, or stdin ends. Raises StepError."""
        while True:
            chunk = _read_chunk()
            self._has_ended = not chunk
            self._unfinished += chunk or self._separator
            if len(self._unfinished) > MAX_TEXT_BYTES:
                message = f"an item on stdin is longer than {MAX_TEXT_BYTES // MIB} MiB"
                raise StepError(Code.TOO_LARGE, message)
            if self._separator in chunk or self._has_ended:
                *whole, self._unfinished = self._unfinished.split(self._separator)
                items = [one.decode(errors="surrogateescape") for one in whole if one]
                if items or self._has_ended:
                    return items


def _read_chunk() -> bytes:
    try:
        select.select([0], [], [])  # another program may have made it non-blocking
        return os.read(0, _CHUNK)
    except OSError as error:
        raise StepError(Code.ITEMS_ERROR, f"cannot read stdin: {reason(error)}") from None
