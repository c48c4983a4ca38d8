"""HTTP requests and replies, and the rules for their URLs, headers, proxies and event streams."""

import codecs
import json
import re
import time
from collections.abc import AsyncIterator, Mapping
from contextlib import suppress
from email.utils import mktime_tz, parsedate_tz
from ssl import SSLContext

from msgspec import Struct

from ci_parallel.core.errors import Code, StepError, TemplateError
from ci_parallel.core.text import LineSplitter

_HEADER_NAME = re.compile(r"[\w!#$%&'*+.^`|~-]+", re.ASCII)
_CONTROL = re.compile(r"[\x00-\x08\x0a-\x1f\x7f]")
_ORIGIN = re.compile(r"(https?)://(?:[^/?#]*@)?([^/?#\s]+)", re.IGNORECASE)
_CHARSET = re.compile(r"charset=\"?([\w-]+)", re.IGNORECASE)
_DEFAULT_PORTS = {"http": ":80", "https": ":443"}
_TRANSIENT_STATUSES = frozenset({408, 429, *range(500, 600)})


class NotSentError(StepError):
    """No connection was made, so the server cannot have acted on the request."""


class HttpRequest(Struct, frozen=True):
    method: str
    url: str
    headers: Mapping[str, str]
    body: bytes | None = None
    follow_redirects: bool = True
    tls: SSLContext | None = None
    # The URL is ready to send: nothing in it is encoded, and no dot segment is resolved.
    verbatim: bool = False
    # Used instead of the proxy that the environment names.
    proxy: str | None = None
    # The name that the server's certificate must have, if that is not the URL's host.
    server_name: str | None = None


class HttpResponse(Struct, frozen=True):
    status: int
    # Look-ups ignore case.
    headers: Mapping[str, str]
    body: bytes

    @property
    def text(self) -> str:
        """The body of an API's reply. Its JSON is UTF-8 whatever the label, unless it has NULs."""
        return (self.as_utf8() if b"\0" in self.body[:4] else self.body).decode(errors="replace")

    def as_utf8(self) -> bytes:
        """The body, converted from its declared charset. Unchanged if that is not possible."""
        body = self.body
        # UTF-16 and ISO-2022 can be all ASCII bytes too, but then they have NULs or escapes.
        if body.isascii() and b"\0" not in body and b"\x1b" not in body:
            return body
        charset = _CHARSET.search(self.headers.get("content-type", ""))
        try:
            name = codecs.lookup(charset[1]).name if charset else "utf-8"
            if name == "utf-16" and json.detect_encoding(body) == "utf-16-be":
                name = "utf-16-be"
            return body if name == "utf-8" else body.decode(name).removeprefix("\ufeff").encode()
        except (LookupError, ValueError):
            return body


class HttpStream(Struct, frozen=True):
    status: int
    headers: Mapping[str, str]
    chunks: AsyncIterator[bytes]

    async def read(self) -> HttpResponse:
        return HttpResponse(
            self.status, self.headers, b"".join([chunk async for chunk in self.chunks])
        )


def origin_of(url: str) -> str:
    """Returns the scheme, host and port. Raises StepError if this is no HTTP URL."""
    match = _ORIGIN.match(url)
    if not match:
        shown = repr(url) if len(url) < 200 else "the URL"
        raise TemplateError(f"{shown} does not start with http:// or https:// and a host")
    scheme = match[1].lower()
    return f"{scheme}://{match[2].lower().removesuffix(_DEFAULT_PORTS[scheme])}"


def checked_headers(*layers: Mapping[str, str]) -> dict[str, str]:
    """The layers merged, later ones winning, under lower-case names. Raises StepError."""
    headers = {name.lower(): value for layer in layers for name, value in layer.items()}
    for name, value in headers.items():
        if not _HEADER_NAME.fullmatch(name):
            raise TemplateError(f"{name!r} is not a valid header name")
        if _CONTROL.search(value):
            raise TemplateError(f"the header '{name}' holds a line break or a control character")
    return headers


def status_error(
    response: HttpResponse, message: str, *, transient: bool | None = None
) -> StepError:
    transient = response.status in _TRANSIENT_STATUSES if transient is None else transient
    return StepError(
        Code.HTTP_STATUS,
        message,
        transient=transient,
        throttled=transient and response.status == 429,
        retry_after=retry_after(response.headers) if transient else None,
    )


def retry_after(headers: Mapping[str, str]) -> float | None:
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        if re.fullmatch(r"[0-9]{1,12}(\.[0-9]+)?", headers.get(name, "").strip()):
            return float(headers[name]) * unit
    with suppress(ValueError, OverflowError):
        if date := parsedate_tz(headers.get("retry-after", "")):
            return max(0.0, mktime_tz(date) - time.time())
    return None


def checked_proxy(proxy: str, source: str, alternative: str) -> str:
    """The proxy as a URL. The error leaves out its address, which may hold a password."""
    scheme, has_scheme, _ = proxy.partition("://")
    if not has_scheme:
        return f"http://{proxy}"
    if scheme.lower() not in ("http", "https"):
        raise NotSentError(
            Code.CONNECTION,
            f"{source} names a {scheme}:// proxy, which is not supported; "
            f"use an http:// or https:// proxy, or {alternative}",
        )
    return proxy


class EventParser:
    """Parses server-sent events. It returns only their data, in which our peers repeat the name."""

    def __init__(self) -> None:
        self._lines = LineSplitter()
        self._is_after_cr = False
        self._data: list[bytes] = []

    def feed(self, chunk: bytes) -> list[str]:
        if not chunk:
            return []
        # A line may end in CR, LF or CRLF, and a chunk may end between those two bytes.
        rest = chunk.removeprefix(b"\n") if self._is_after_cr else chunk
        self._is_after_cr = chunk.endswith(b"\r")
        events = []
        for line in self._lines.feed(rest.replace(b"\r\n", b"\n").replace(b"\r", b"\n")):
            field, _, value = line.removeprefix(b"\xef\xbb\xbf").partition(b":")
            if field == b"data":
                self._data.append(value.removeprefix(b" "))
            elif not line and self._data:
                events.append(b"\n".join(self._data).decode(errors="replace"))
                self._data = []
        return events

    def finish(self) -> list[str]:
        """Returns the last event, since some servers close without a blank line after it."""
        return self.feed(b"\r\n\r\n\r\n")


def join_chunks(chunks: list[str]) -> str:
    """Joins streamed text, which a server may have cut in the middle of a surrogate pair."""
    text = "".join(chunks)
    if len(chunks) < 2 or text.isascii():
        return text
    return text.encode("utf-16-le", "surrogatepass").decode("utf-16-le", "surrogatepass")
