"""The run's one HTTP client. Only the scheduler and the job's timeout limit it."""

from collections.abc import Mapping
from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from ci_parallel.system.http.transport import Transport


class HttpClient:
    """Imports aiohttp, which takes longer than all the rest of start-up, only when first used."""

    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._transport: Transport | None = None

    def warm_up(self) -> None:
        """Imports aiohttp now, so that the time does not count against the first job's timeout."""
        import_module("ci_parallel.system.http.transport")

    @property
    def transport(self) -> "Transport":
        if self._transport is None:
            from ci_parallel.system.http.transport import Transport

            self._transport = Transport(self._environ)
        return self._transport

    async def close(self) -> None:
        if self._transport:
            await self._transport.close()
