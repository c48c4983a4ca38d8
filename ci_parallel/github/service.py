"""What the clients of GitHub's cache and artifact services share: calls, retries and transfers.

GitHub documents neither protocol, so the `toolkit` tests compare our requests with its clients'.
A signed URL is a secret. It is sent exactly as it came, with no token, and is in no message.
"""

import asyncio
import base64
import hashlib
import json
import os
import re
import time
from collections.abc import Awaitable, Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, TypeVar
from urllib.parse import quote, urlsplit

import msgspec
from msgspec import Struct

from ci_parallel.core.bounds import MIB
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, dumps
from ci_parallel.system.files import reason
from ci_parallel.system.http.client import HttpClient
from ci_parallel.system.http.messages import (
    HttpRequest,
    HttpResponse,
    NotSentError,
    origin_of,
    retry_after,
)

T = TypeVar("T")
BLOCK_BYTES = 8 * MIB
_TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
# After an outage, requests fail at once for this long. A run that lasts longer asks again when it
# saves, since the service may be back by then.
_OUTAGE_SECONDS = 120
_URL = re.compile(r"https?://\S+", re.IGNORECASE)


class ServiceError(Exception):
    """A request failed. The message is worded to follow a colon."""


class RejectedError(ServiceError):
    """The service answered with an error status, and gave `explanation` for it."""

    def __init__(self, what: str, response: HttpResponse, explanation: str) -> None:
        super().__init__(f"{what} was answered with {response.status} {explanation}".strip())
        self.status = response.status
        self.explanation = explanation
        self.retry_after = retry_after(response.headers)


class DroppedError(ServiceError):
    """The connection broke after the request was sent."""


class Patience(Struct, frozen=True):
    """How long a client waits for its service, in seconds."""

    # For the answer to a call, and for each MiB of a download.
    answer: float
    # For one block of an upload.
    block: float
    # Before each retry, unless the service names a time.
    waits: tuple[float, ...]
    # Before all the retries of one request together.
    total_wait: float


class _ErrorReply(Struct):
    msg: str = ""
    message: str = ""


def is_enterprise_server(environ: Mapping[str, str]) -> bool:
    host = urlsplit(environ.get("GITHUB_SERVER_URL") or "https://github.com").hostname or ""
    return host != "github.com" and not host.endswith((".ghe.com", ".localhost"))


class Connection:
    """Sends the requests of one client. Its methods raise ServiceError."""

    def __init__(self, client: HttpClient, token: str, patience: Patience) -> None:
        self._client = client
        self._token = token
        self._patience = patience
        self._outage = ""
        self._outage_ends_at = 0.0

    async def twirp(
        self,
        url: str,
        method: str,
        fields: Mapping[str, Json],
        reply: type[T],
        *,
        is_repeatable: bool,
    ) -> T:
        """Calls a method, such as `CacheService/CreateCacheEntry`, at the origin of `url`."""
        what = method.partition("/")[2]
        try:
            target = f"{origin_of(url)}/twirp/github.actions.results.api.v1.{method}"
        except StepError:
            raise ServiceError("ACTIONS_RESULTS_URL is not an HTTP URL") from None
        headers = {"content-type": "application/json"}
        response = await self.call(
            what,
            HttpRequest("POST", target, headers, dumps(dict(fields))),
            is_repeatable=is_repeatable,
        )
        return parse_reply(what, response, reply)

    async def call(self, what: str, request: HttpRequest, *, is_repeatable: bool) -> HttpResponse:
        """Sends a request with the token. `what` names it in an error.

        A request that creates something is not repeatable: if its connection breaks, a second one
        may find its own name taken.
        """
        headers = {**request.headers, "authorization": f"Bearer {self._token}"}
        return await self._send(
            what, replace(request, headers=headers), is_repeatable=is_repeatable
        )

    async def put_whole(self, url: str, content: bytes) -> None:
        """Uploads no more than a block to a signed URL, in one request."""
        _check_signed(url)
        headers = {"content-type": "application/octet-stream", "x-ms-blob-type": "BlockBlob"}
        await self._put("the upload", url, headers, content)

    async def put_blocks(self, url: str, file: IO[bytes]) -> tuple[int, str]:
        """Uploads a zip to a signed URL, and returns its size and its SHA-256 digest.

        The blocks go one at a time and in order, because act appends them as they come.
        """
        _check_signed(url)
        digest, size = hashlib.sha256(), 0
        ids: list[str] = []
        for block in blocks_of(file):
            digest.update(block)
            size += len(block)
            ids.append(base64.b64encode(b"block-%06d" % len(ids)).decode())
            target = f"{url}&comp=block&blockid={quote(ids[-1], safe='')}"
            await self._put("a block", target, {"content-type": "application/octet-stream"}, block)
        listing = "".join(f"<Latest>{block_id}</Latest>" for block_id in ids)
        body = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{listing}</BlockList>'.encode()
        headers = {"content-type": "application/xml", "x-ms-blob-content-type": "application/zip"}
        await self._put("the block list", f"{url}&comp=blocklist", headers, body)
        return size, digest.hexdigest()

    async def download(self, url: str, file: IO[bytes], most_bytes: int) -> str:
        """Replaces the file's content with a signed URL's, and returns its SHA-256 digest."""
        _check_signed(url)
        what, seconds = "the download", self._patience.answer
        request = HttpRequest("GET", url, {"accept-encoding": "identity"}, verbatim=True)

        async def attempt() -> str:
            file.seek(0)
            file.truncate()
            digest, size = hashlib.sha256(), 0
            async with (
                asyncio.timeout(seconds) as timeout,
                self._client.transport.stream(request, most_bytes) as stream,
            ):
                if stream.status != 200:
                    raise RejectedError(what, HttpResponse(stream.status, stream.headers, b""), "")
                async for chunk in stream.chunks:
                    file.write(chunk)
                    digest.update(chunk)
                    # Only a whole MiB earns more time, so that a trickle cannot last for hours.
                    if size // MIB < (size + len(chunk)) // MIB:
                        timeout.reschedule(asyncio.get_running_loop().time() + seconds)
                    size += len(chunk)
            file.seek(0)
            return digest.hexdigest()

        try:
            # One entry that cannot be read is no outage, so the next can still be saved.
            return await self._retrying(attempt, is_repeatable=True, notes_outage=False)
        except TimeoutError:
            raise self._note_outage(ServiceError(f"{what} stalled for {seconds:g}s")) from None
        except OSError as error:
            raise ServiceError(f"cannot store {what}: {reason(error)}") from None
        except StepError as error:
            if error.failure.code is Code.TOO_LARGE:
                raise ServiceError(f"{what} is over the limit of {most_bytes:,} bytes") from None
            raise ServiceError(str(error)) from None

    def forget_outage(self) -> None:
        self._outage_ends_at = 0.0

    async def _put(self, what: str, url: str, headers: Mapping[str, str], body: bytes) -> None:
        request = HttpRequest("PUT", url, headers, body, verbatim=True)
        await self._send(what, request, is_repeatable=True)

    async def _send(self, what: str, request: HttpRequest, *, is_repeatable: bool) -> HttpResponse:
        is_large = len(request.body or b"") > MIB
        seconds = self._patience.block if is_large else self._patience.answer

        async def send() -> HttpResponse:
            async with asyncio.timeout(seconds):
                response = await self._client.transport.fetch(request)
            if response.status >= 300:
                raise RejectedError(what, response, self._explanation(response))
            return response

        try:
            return await self._retrying(send, is_repeatable=is_repeatable)
        except TimeoutError:
            raise self._note_outage(ServiceError(f"{what} got no answer in {seconds:g}s")) from None
        except StepError as error:
            if error.transient and not isinstance(error, NotSentError):
                raise DroppedError(str(error)) from None
            raise ServiceError(str(error)) from None

    async def _retrying(
        self, attempt: Callable[[], Awaitable[T]], *, is_repeatable: bool, notes_outage: bool = True
    ) -> T:
        if time.monotonic() < self._outage_ends_at:
            raise ServiceError(self._outage)
        waits, time_left = iter(self._patience.waits), self._patience.total_wait
        while True:
            try:
                return await attempt()
            except (RejectedError, StepError) as error:
                if not _is_worth_retrying(error, is_repeatable=is_repeatable):
                    raise
                usual_wait = next(waits, None)
                if usual_wait is None or (wait := error.retry_after or usual_wait) > time_left:
                    if notes_outage:
                        self._note_outage(ServiceError(str(error)))
                    raise
            time_left -= wait
            await asyncio.sleep(wait)

    def _note_outage(self, error: ServiceError) -> ServiceError:
        self._outage, self._outage_ends_at = str(error), time.monotonic() + _OUTAGE_SECONDS
        return error

    def _explanation(self, response: HttpResponse) -> str:
        with suppress(ServiceError):
            reply = parse_reply("", response, _ErrorReply)
            return self.quotable(reply.msg or reply.message)
        return ""

    def quotable(self, text: str) -> str:
        """The service's own words as one short line, without the token or any URL."""
        return " ".join(_URL.sub("***", text.replace(self._token, "***")).split())[:200]


def _is_worth_retrying(error: RejectedError | StepError, *, is_repeatable: bool) -> bool:
    if isinstance(error, RejectedError):
        return error.status in _TRANSIENT_STATUSES
    return error.transient and (is_repeatable or isinstance(error, NotSentError))


def _check_signed(url: str) -> None:
    """The transport's own error for such a URL would quote it."""
    try:
        origin_of(url)
    except StepError:
        raise ServiceError("the service gave no valid URL for the transfer") from None


def parse_reply(what: str, response: HttpResponse, reply: type[T]) -> T:
    """Reads JSON whose names are in snake case, as GitHub's are, or in camel case, as act's are."""
    try:
        fields = json.loads(response.body, object_hook=_in_snake_case)
        return msgspec.convert(fields, reply, strict=False)
    except (ValueError, RecursionError, msgspec.ValidationError):
        raise ServiceError(f"the reply to {what} is not in the form that we know") from None


def _in_snake_case(fields: dict[str, Json]) -> dict[str, Json]:
    return {
        re.sub("[A-Z]", r"_\g<0>", name).lower(): value
        for name, value in fields.items()
        if value is not None
    }


def blocks_of(file: IO[bytes]) -> Iterator[bytes]:
    with _reading():
        file.seek(0)
        while block := file.read(BLOCK_BYTES):
            yield block


def size_of(file: IO[bytes]) -> int:
    with _reading():
        return file.seek(0, os.SEEK_END)


@contextmanager
def _reading() -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ServiceError(f"cannot read the archive: {reason(error)}") from None
