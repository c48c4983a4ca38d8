"""How long things get to wind down. A signal makes that shorter."""

import asyncio
import math
import time
from collections.abc import Callable, Coroutine
from typing import Any

GRACE_SECONDS = 3.0


class Grace:
    def __init__(self) -> None:
        self.deadline = math.inf

    def end_within(self, seconds: float) -> None:
        self.deadline = min(self.deadline, time.monotonic() + seconds)

    async def until(
        self, is_done: Callable[[], bool], seconds: float = GRACE_SECONDS, *, at_least: float = 0
    ) -> bool:
        start = time.monotonic()
        pause = 0.001
        while not is_done():
            if time.monotonic() >= max(start + at_least, min(start + seconds, self.deadline)):
                return False
            await asyncio.sleep(pause)
            pause = min(pause * 1.5, 0.025)
        return True

    async def finish(self, clean_up: Coroutine[Any, Any, None], seconds: float = 5.0) -> bool:
        """Run a clean-up, such as a remote cancel, for a bounded time. Says whether it worked."""
        task = asyncio.ensure_future(clean_up)
        try:
            await self.until(task.done, seconds, at_least=0.3)
        finally:
            task.cancel()
            await asyncio.wait([task])
        return not task.cancelled() and task.exception() is None
