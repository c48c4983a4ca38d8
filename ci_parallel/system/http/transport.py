"""Sends requests through aiohttp, without its default limits, timeouts and shared cookies."""

import asyncio
import errno
import ipaddress
import os
import re
import socket
import ssl
import sys
import urllib.request
import zlib
from collections.abc import AsyncGenerator, AsyncIterator, Mapping
from contextlib import asynccontextmanager, suppress
from functools import cached_property, lru_cache
from importlib import import_module
from io import BytesIO
from typing import Protocol
from urllib.parse import quote, urljoin
from weakref import WeakSet

import aiohttp
from aiohttp.connector import Connection
from yarl import URL

from ci_parallel import __version__
from ci_parallel.core.bounds import MAX_TEXT_BYTES, MIB
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.structs import replace
from ci_parallel.system.http.messages import (
    HttpRequest,
    HttpResponse,
    HttpStream,
    NotSentError,
    checked_proxy,
    origin_of,
)

ACCEPTED = "gzip, deflate"
# Any other value is ignored, because servers also put charsets and "none" in this header.
COMPRESSIONS = frozenset({"gzip", "deflate", "zstd", "br", "compress"})

_CONNECT_SECONDS = 30
# asyncio closes a socket a few turns of the event loop after it has seen its end.
_TURNS_TO_CLOSE = 10
_MOST_REDIRECTS = 10
_MOST_HEADERS = 1000
_MOVED = frozenset({301, 302})
_REDIRECTS = _MOVED | {303, 307, 308}
# Only these headers follow a redirect to another origin, since any other may be a credential.
_SAFE_ELSEWHERE = frozenset({"accept", "accept-language", "content-type", "range", "user-agent"})
_ERRORS = (aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError)
_URL_PARTS = re.compile(r"([^/?#]*//[^/?#]*)([^?#]*)([^#]*)")
# What RFC 3986 does not allow in a path or a query, and a `%` that starts no escape.
_NOT_SENDABLE = re.compile(r"[^\w.~!$&'()*+,;=:@/?%-]+|%(?![0-9A-Fa-f]{2})", re.ASCII)
# OpenSSL's verify codes for an issuer that is unknown. Trusting a CA fixes only these.
_UNKNOWN_ISSUER = frozenset({2, 18, 19, 20, 21})


class _CheckedResponse(aiohttp.ClientResponse):
    """A response that can tell whether a connection reset cut it short.

    A reply with no length ends where its connection does, and aiohttp takes a reset for that end.
    """

    async def start(self, connection: Connection) -> aiohttp.ClientResponse:
        self._connection_state = connection.protocol
        return await super().start(connection)

    def check_complete(self) -> None:
        """Raises OSError if the body was cut short. Call it at the end of the body."""
        is_chunked = "chunked" in self.headers.get("transfer-encoding", "").lower()
        has_body = self.method != "HEAD" and self.status not in (204, 304)
        if has_body and not is_chunked and "content-length" not in self.headers:
            error = None if self._connection_state is None else self._connection_state.exception()
            if isinstance(error, OSError):
                raise error


class Transport:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ
        self._has_proxy = any(name.lower().endswith("_proxy") for name in environ)
        self._sockets: WeakSet[socket.socket] = WeakSet()
        self._session = aiohttp.ClientSession(
            connector=aiohttp.TCPConnector(
                limit=0, keepalive_timeout=4, socket_factory=self._new_socket
            ),
            timeout=aiohttp.ClientTimeout(total=None, sock_connect=_CONNECT_SECONDS),
            cookie_jar=aiohttp.DummyCookieJar(),
            headers={"User-Agent": f"ci-parallel/{__version__}", "Accept-Encoding": ACCEPTED},
            auto_decompress=False,
            response_class=_CheckedResponse,
            max_headers=_MOST_HEADERS,
            max_line_size=64 * 1024,
            max_field_size=64 * 1024,
        )

    async def fetch(self, request: HttpRequest) -> HttpResponse:
        """Returns the whole reply, whatever its status. Raises StepError if there is none."""
        response = await self._send(request)
        try:
            is_plain = "content-encoding" not in response.headers
            body = response.content.read_nowait() if is_plain else b""  # all of a small reply
            if not response.content.at_eof():
                rest = _chunks(response, request, MAX_TEXT_BYTES - len(body))
                body = b"".join([body, *[chunk async for chunk in rest]])
            response.check_complete()
        except _ERRORS as error:
            raise _explain(error, request) from None
        finally:
            response.release()
        return HttpResponse(response.status, response.headers, body)

    @asynccontextmanager
    async def stream(
        self, request: HttpRequest, most: float = MAX_TEXT_BYTES
    ) -> AsyncIterator[HttpStream]:
        """Yields the reply as it comes. Leaving early closes the connection, to stop the server."""
        response = await self._send(request)
        chunks = _chunks(response, request, most)
        try:
            yield HttpStream(response.status, response.headers, chunks)
        finally:
            response.release()
            await chunks.aclose()

    async def close(self) -> None:
        """Closes every connection, including those that aiohttp has dropped and forgotten.

        Such a connection stays open until the server has read all that was sent, and has
        answered the end of TLS. A server that hangs does neither.
        """
        for sock in self._sockets:
            with suppress(OSError):
                sock.shutdown(socket.SHUT_RDWR)
        await self._session.close()
        for _ in range(_TURNS_TO_CLOSE):
            if any(sock.fileno() >= 0 for sock in self._sockets):
                await asyncio.sleep(0)

    def _new_socket(self, address: aiohttp.AddrInfoType) -> socket.socket:
        family, kind, protocol, _, _ = address
        sock = socket.socket(family, kind, protocol)
        self._sockets.add(sock)
        return sock

    async def _send(self, request: HttpRequest) -> _CheckedResponse:
        try:
            for _ in range(_MOST_REDIRECTS + 1):
                url = URL(request.url, encoded=True) if request.verbatim else _sendable(request.url)
                proxy = request.proxy or (self._proxy(url) if self._has_proxy else None)
                body = request.body or b""
                uses_tls = url.scheme == "https" or (proxy or "").startswith("https:")
                # If a reused connection drops, aiohttp may send an idempotent request once more.
                response = await self._session.request(
                    request.method,
                    url,
                    headers=request.headers,
                    # aiohttp warns about large bytes, which it would write in one piece.
                    data=BytesIO(body) if len(body) > MIB else request.body,
                    allow_redirects=False,
                    proxy=proxy,
                    ssl=(request.tls or self._tls) if uses_tls else True,
                    server_hostname=request.server_name,
                )
                assert isinstance(response, _CheckedResponse)
                follows = request.follow_redirects and response.status in _REDIRECTS
                if not follows or "location" not in response.headers:
                    return response
                response.release()
                if request.method == "POST" and response.status in _MOVED:
                    raise _moved_error(request, response)
                request = _redirected(request, response)
        except _ERRORS as error:
            raise _explain(error, request) from None
        message = f"{origin_of(request.url)} redirected more than {_MOST_REDIRECTS} times"
        raise StepError(Code.HTTP_STATUS, message)

    def _proxy(self, url: URL) -> str | None:
        return proxy_for(url.scheme, url.host or "", url.port, self._environ)

    @cached_property
    def _tls(self) -> ssl.SSLContext:
        context = ssl.create_default_context()
        # Verify as curl does. Python 3.13's strict mode rejects a CA made by `openssl req -x509`.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
        if path := self._environ.get("SSL_CERT_FILE"):
            try:
                context.load_verify_locations(path)
            except OSError as error:
                message = f"SSL_CERT_FILE ({path}) cannot be used: {error.strerror}"
                raise NotSentError(Code.CONNECTION, message) from None
        return context


def proxy_for(scheme: str, host: str, port: int | None, environ: Mapping[str, str]) -> str | None:
    """Returns the proxy that the environment names for a host. Raises StepError if it is unusable.

    aiohttp's own look-up is not used, because it would also send `.netrc` passwords.
    """
    variable = _first_set(environ, f"{scheme}_proxy", "all_proxy")
    if not variable or _is_exempt(host, port, environ.get(_first_set(environ, "no_proxy"), "")):
        return None
    return checked_proxy(environ[variable], variable, f"add {host} to NO_PROXY")


def _first_set(environ: Mapping[str, str], *names: str) -> str:
    spellings = (spelling for name in names for spelling in (name, name.upper()))
    return next(filter(environ.get, spellings), "")


def _is_exempt(host: str, port: int | None, no_proxy: str) -> bool:
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    exemptions = {"no": no_proxy.strip().replace("*.", ".")}
    return bool(urllib.request.proxy_bypass_environment(f"{host}:{port}", exemptions))  # type: ignore[attr-defined]


@lru_cache(maxsize=256)
def _sendable(url: str) -> URL:
    """The URL as written, except for what cannot be sent raw.

    yarl would also decode escapes that it finds needless, such as %2F in a query, and that breaks
    a signed URL.
    """
    parts = _URL_PARTS.match(url)
    if not parts:
        raise ValueError("it has no host")
    authority, path, query = parts.groups()
    target = _NOT_SENDABLE.sub(_escape, _without_dot_segments(path) + query)
    return URL(_normalised(authority) + target, encoded=True)


def _escape(match: re.Match[str]) -> str:
    return quote(match[0], safe="", errors="surrogateescape")


@lru_cache(maxsize=256)
def _normalised(authority: str) -> str:
    return str(URL(authority))


def _without_dot_segments(path: str) -> str:
    if "/." not in path:
        return path
    kept: list[str] = []
    for segment in path.split("/")[1:]:
        if segment == "..":
            del kept[-1:]
        elif segment != ".":
            kept.append(segment)
    if path.endswith(("/.", "/..")):
        kept.append("")
    return "/" + "/".join(kept)


async def _chunks(
    response: _CheckedResponse, request: HttpRequest, most: float
) -> AsyncGenerator[bytes, None]:
    encoding = response.headers.get("content-encoding", "").lower()
    decoder = Decompressor(encoding, origin_of(request.url)) if encoding in COMPRESSIONS else None
    size = 0
    try:
        while chunk := await response.content.readany():
            if decoder:
                chunk = decoder.feed(chunk, most - size)
            size += len(chunk)
            if size > most:
                message = f"the reply is larger than the limit of {MAX_TEXT_BYTES // MIB} MiB"
                raise StepError(Code.TOO_LARGE, message)
            yield chunk
        response.check_complete()
    except _ERRORS as error:
        raise _explain(error, request) from None
    if decoder:
        decoder.finish()


def _moved_error(request: HttpRequest, response: aiohttp.ClientResponse) -> StepError:
    """Explains a 301 or 302 after a POST. Following it with a GET would lose the body."""
    target = urljoin(str(response.url), response.headers["location"])
    is_same_host = URL(target).host == response.url.host
    where = "another URL" if is_same_host else URL(target).host
    if is_same_host and URL(target).scheme != response.url.scheme:
        where = f"its {URL(target).scheme} URL"
    return StepError(
        Code.HTTP_STATUS,
        f"{origin_of(request.url)} answered a POST with {response.status}, a redirect to {where} "
        "that would drop the body. Send it to the final URL; if this reply means success, set "
        f"`follow_redirects: false` and `expect_status: {response.status}`",
    )


def _redirected(request: HttpRequest, response: aiohttp.ClientResponse) -> HttpRequest:
    location = urljoin(str(response.url), response.headers["location"])
    target = _sendable(location) if location.lower().startswith(("http://", "https://")) else URL()
    if not target.host:
        raise StepError(Code.HTTP_STATUS, f"{origin_of(request.url)} redirected to a non-HTTP URL")
    headers = dict(request.headers)
    if origin_of(str(target)) != origin_of(str(response.url)):
        headers = {
            name: value for name, value in headers.items() if name.lower() in _SAFE_ELSEWHERE
        }
        request = replace(request, tls=None, server_name=None)
    if response.status == 303 and request.method != "HEAD":
        headers.pop("content-type", None)
        request = replace(request, method="GET", body=None)
    return replace(request, url=str(target), headers=headers, verbatim=True)


def _explain(error: Exception, request: HttpRequest) -> StepError:
    """Turns an error of aiohttp into a message that points to its fix."""
    origin = origin_of(request.url)
    if isinstance(error, aiohttp.ClientSSLError):
        cause = error.__cause__
        why = getattr(cause, "verify_message", None) or getattr(cause, "reason", None) or cause
        is_untrusted = getattr(cause, "verify_code", None) in _UNKNOWN_ISSUER
        hint = "; to trust a private CA, set SSL_CERT_FILE" if is_untrusted else ""
        return NotSentError(Code.CONNECTION, f"TLS with {origin} failed: {why}{hint}")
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
        if "Too many headers" in error.message:
            return StepError(Code.CONNECTION, f"{origin} sent more than {_MOST_HEADERS:,} headers")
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


class _Member(Protocol):
    """The decoder of one compressed stream. A body may be several of them in a row."""

    @property
    def eof(self) -> bool: ...

    @property
    def unused_data(self) -> bytes: ...

    def decompress(self, data: bytes, /, max_length: int) -> bytes: ...


class Decompressor:
    """Undoes a reply's Content-Encoding. aiohttp's own decoder accepts half of a gzip stream."""

    def __init__(self, encoding: str, origin: str) -> None:
        self._encoding = encoding
        self._origin = origin
        self._member: _Member | None = None

    def feed(self, data: bytes, room: float) -> bytes:
        """Decompresses a chunk. Raises StepError.

        It stops one byte past `room`, so that a small body cannot fill the memory.
        """
        output = bytearray()
        while data and len(output) <= room:
            member = self._member = self._member or self._start_member(data[0])
            try:
                output += member.decompress(data, int(min(room - len(output) + 1, sys.maxsize)))
            except Exception:  # each library has an error class of its own
                raise self._broken("is corrupt") from None
            data = member.unused_data
            if member.eof:
                self._member = None
        return bytes(output)

    def finish(self) -> None:
        """Raises StepError if the body ended in the middle of a stream."""
        if self._member:
            raise self._broken("ends before it is complete")

    def _start_member(self, first_byte: int) -> _Member:
        if self._encoding == "gzip":
            return zlib.decompressobj(16 + zlib.MAX_WBITS)
        if self._encoding == "deflate":
            has_header = first_byte & 0xF == zlib.DEFLATED  # some servers leave it out
            return zlib.decompressobj(zlib.MAX_WBITS if has_header else -zlib.MAX_WBITS)
        if self._encoding == "zstd" and sys.version_info >= (3, 14):
            member: _Member = import_module("compression.zstd").ZstdDecompressor()
            return member
        raise StepError(
            Code.BAD_REPLY,
            f"{self._origin} answered with Content-Encoding: {self._encoding}, which is not "
            "supported; try the request header `Accept-Encoding: identity`",
        )

    def _broken(self, how: str) -> StepError:
        message = f"the {self._encoding} reply of {self._origin} {how}"
        return StepError(Code.CONNECTION, message, transient=True)
