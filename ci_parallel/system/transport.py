"""aiohttp, with the defaults that would hurt a fan-out taken out."""

import errno
import os
import ssl
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager
from functools import cached_property

import aiohttp
from yarl import URL

from ci_parallel import __version__
from ci_parallel.core.bounds import MAX_TEXT_BYTES, MIB
from ci_parallel.core.errors import Code, StepError
from ci_parallel.system.http import NotSentError, Request, Response, Stream, origin_of
from ci_parallel.system.proxies import proxy_for

_CONNECT_SECONDS = 30
_MOST_REDIRECTS = 10
_REDIRECTS = frozenset({301, 302, 303, 307, 308})
# Any other header may be a credential, whatever its name.
_SAFE_ELSEWHERE = frozenset({"accept", "accept-language", "content-type", "range", "user-agent"})
_FAULTS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError)


class Transport:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._has_proxy = any(name.lower().endswith("_proxy") for name in environ)
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(limit=0, keepalive_timeout=4),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": f"ci-parallel/{__version__}"},
            max_line_size=64 * 1024,
            max_field_size=64 * 1024,
        )

    async def fetch(self, request: Request) -> Response:
        """Raises StepError. Any status is an answer."""
        response = await self._send(request)
        try:
            body = response.content.read_nowait()  # for a small reply, that is all of it
            if not response.content.at_eof():
                rest = _chunks(response, request, MAX_TEXT_BYTES - len(body))
                body = b"".join([body, *[chunk async for chunk in rest]])
        except _FAULTS as error:
            raise _explain(error, request) from None
        finally:
            response.release()
        return Response(response.status, response.headers, body)

    @asynccontextmanager
    async def stream(self, request: Request, most: float = MAX_TEXT_BYTES) -> AsyncIterator[Stream]:
        """Leaving early closes the connection, which tells the server to stop."""
        response = await self._send(request)
        chunks = _chunks(response, request, most)
        try:
            yield Stream(response.status, response.headers, chunks)
        finally:
            response.release()
            await chunks.aclose()

    async def close(self) -> None:
        await self._session.close()

    async def _send(self, request: Request) -> aiohttp.ClientResponse:
        try:
            for _ in range(_MOST_REDIRECTS + 1):
                url = URL(request.url, encoded=request.verbatim)
                response = await self._session.request(
                    request.method,
                    url,
                    headers=request.headers,
                    data=request.body,
                    allow_redirects=False,
                    proxy=self._proxy(url) if self._has_proxy else None,
                    ssl=(request.tls or self._tls) if url.scheme == "https" else True,
                )
                follows = request.follow_redirects and response.status in _REDIRECTS
                if not follows or "location" not in response.headers:
                    return response
                response.release()
                request = _redirected(request, response)
        except _FAULTS as error:
            raise _explain(error, request) from None
        message = f"{origin_of(request.url)} redirected more than {_MOST_REDIRECTS} times"
        raise StepError(Code.HTTP_STATUS, message)

    def _proxy(self, url: URL) -> str | None:
        return proxy_for(url.scheme, url.host or "", url.port, self._environ)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        if path := self._environ.get("SSL_CERT_FILE"):
            try:
                context.load_verify_locations(path)
            except OSError as error:
                message = f"SSL_CERT_FILE ({path}) cannot be used: {error.strerror}"
                raise NotSentError(Code.CONNECTION, message) from None
        return context


async def _chunks(
    response: aiohttp.ClientResponse, request: Request, most: float
) -> AsyncGenerator[bytes, None]:
    size = 0
    try:
        while chunk := await response.content.readany():
            size += len(chunk)
            if size > most:
                message = f"the reply is larger than the limit of {MAX_TEXT_BYTES // MIB} MiB"
                raise StepError(Code.TOO_LARGE, message)
            yield chunk
    except _FAULTS as error:
        raise _explain(error, request) from None


def _redirected(request: Request, response: aiohttp.ClientResponse) -> Request:
    target = response.url.join(URL(response.headers["location"]))
    if target.scheme not in ("http", "https") or not target.host:
        raise StepError(Code.HTTP_STATUS, f"{origin_of(request.url)} redirected to a non-HTTP URL")
    headers = dict(request.headers)
    if origin_of(str(target)) != origin_of(str(response.url)):
        headers = {
            name: value for name, value in headers.items() if name.lower() in _SAFE_ELSEWHERE
        }
        request = request._replace(tls=None)
    to_get = response.status == 303 or (response.status < 303 and request.method == "POST")
    if to_get and request.method != "HEAD":
        headers.pop("content-type", None)
        request = request._replace(method="GET", body=None)
    return request._replace(url=str(target), headers=headers, verbatim=True)


def _explain(error: Exception, request: Request) -> StepError:
    """Each kind of fault reads differently, because each has a different mend."""
    origin = origin_of(request.url)
    if isinstance(error, aiohttp.ClientSSLError):
        cause = error.__cause__
        why = getattr(cause, "verify_message", None) or getattr(cause, "reason", None) or cause
        hint = "; to trust a private CA, set SSL_CERT_FILE"
        is_trust = isinstance(error, aiohttp.ClientConnectorCertificateError)
        return NotSentError(Code.CONNECTION, f"TLS with {origin} failed: {why}{hint * is_trust}")
    if isinstance(error, aiohttp.ConnectionTimeoutError):
        message = f"connecting to {origin} timed out after {_CONNECT_SECONDS}s"
        return NotSentError(Code.CONNECTION, message, transient=True)
    if isinstance(error, aiohttp.ClientConnectorError):
        return NotSentError(Code.CONNECTION, _why_not_connected(error, origin), transient=True)
    if isinstance(error, aiohttp.ClientHttpProxyError):
        message = f"the proxy answered {error.status} when asked for {origin}"
        return NotSentError(Code.CONNECTION, message, transient=error.status >= 500)
    if isinstance(error, ValueError):
        why = error.description if isinstance(error, aiohttp.InvalidURL) else error
        return NotSentError(
            Code.CONNECTION, f"the request to {origin} is not valid: {why or 'bad URL'}"
        )
    if isinstance(error, aiohttp.ClientResponseError):
        return StepError(Code.CONNECTION, f"{origin} did not answer in valid HTTP", transient=True)
    message = f"the connection to {origin} broke before the reply was complete"
    return StepError(Code.CONNECTION, message, transient=True)


def _why_not_connected(error: aiohttp.ClientConnectorError, origin: str) -> str:
    if isinstance(error, aiohttp.ClientConnectorDNSError):
        return f"DNS lookup of {error.host} failed: {error.os_error.strerror}"
    if isinstance(error, aiohttp.ClientProxyConnectionError):
        origin = f"the proxy {error.host}:{error.port}"
    if error.errno == errno.ECONNREFUSED:
        return f"connection refused by {origin}: nothing is listening there"
    return (
        f"cannot connect to {origin}: {os.strerror(error.errno) if error.errno else error.os_error}"
    )
