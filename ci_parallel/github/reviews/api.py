"""The few calls to GitHub's REST API that a review needs."""

import asyncio
import itertools
import time
from contextlib import suppress

from ci_parallel import __version__
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.values import Json, parse_json, to_text
from ci_parallel.system.http.client import (
    HttpClient,
    HttpRequest,
    HttpResponse,
    checked_headers,
    retry_after,
)
from ci_parallel.system.jsonio import dumps
from ci_parallel.system.tasks import retrying

_PAGE = 100
_REQUEST_SECONDS = 60
_READ_RETRY_WAITS = (1, 3, 9)
_RATE_LIMIT_TRIES = 4
# GitHub asks for at least this where a secondary limit gives no time.
_RATE_LIMIT_SECONDS = 60
_LONGEST_WAIT = 600


class ForbiddenError(StepError):
    """The token may not do that."""


class RejectedError(StepError):
    """422: for a review, usually a line that GitHub does not see in the diff."""


class PullRequestApi:
    def __init__(
        self, http: HttpClient, url: str, token: str, repository: str, number: int
    ) -> None:
        self._http = http
        self._url = url.rstrip("/")
        self._path = f"/repos/{repository}/pulls/{number}"
        self._headers = checked_headers(
            {
                "authorization": f"Bearer {token}",
                "accept": "application/vnd.github+json",
                "content-type": "application/json",
                "user-agent": f"ci-parallel/{__version__}",
                "x-github-api-version": "2022-11-28",
            }
        )

    async def own_login(self) -> str | None:
        """None for an app's token, such as a workflow's, which may not ask."""
        with suppress(ForbiddenError):
            return str((await self._get("/user"))["login"])
        return None

    async def listed(self, what: str) -> list[Json]:
        """The pull request's `files`, `reviews` or `comments`.

        Pages are asked for by number. A `Link` header could lead the token to another host.
        """
        entries: list[Json] = []
        for page in itertools.count(1):
            found = await self._get(f"{self._path}/{what}?per_page={_PAGE}&page={page}")
            entries += found
            if len(found) < _PAGE:
                break
        return entries

    async def create_review(self, review: Json) -> None:
        """After a transient StepError, the review may or may not exist."""
        await self._send("POST", f"{self._path}/reviews", dumps(review))

    async def _get(self, path: str) -> Json:
        response = await retrying(lambda: self._send("GET", path), _READ_RETRY_WAITS)
        try:
            return parse_json(response.text)
        except ValueError:
            raise StepError(Code.BAD_REPLY, f"GitHub's answer to {path} is not JSON") from None

    async def _send(self, method: str, path: str, body: bytes | None = None) -> HttpResponse:
        request = HttpRequest(method, self._url + path, self._headers, body, follow_redirects=False)
        for tries_left in reversed(range(_RATE_LIMIT_TRIES)):
            response = await self._fetch(request)
            wait = _rate_limit_wait(response)
            if wait is None or wait > _LONGEST_WAIT or not tries_left:
                break
            await asyncio.sleep(wait)
        if response.status < 300:
            return response
        message = f"GitHub answered {response.status} to {method} {path}: {_message_in(response)}"
        if wait is None and response.status in (403, 404):
            raise ForbiddenError(Code.HTTP_STATUS, message)
        if response.status == 422:
            raise RejectedError(Code.HTTP_STATUS, message)
        raise StepError(Code.HTTP_STATUS, message, transient=response.status >= 500)

    async def _fetch(self, request: HttpRequest) -> HttpResponse:
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                return await self._http.transport.fetch(request)
        except TimeoutError:
            message = f"GitHub gave no answer in {_REQUEST_SECONDS}s"
            raise StepError(Code.TIMEOUT, message, transient=True) from None


def _rate_limit_wait(response: HttpResponse) -> float | None:
    """None unless it is a rate limit, which GitHub reports with 403 as well as with 429."""
    if response.status not in (403, 429):
        return None
    headers = response.headers
    if (wait := retry_after(headers)) is not None:
        return wait
    reset = headers.get("x-ratelimit-reset", "")
    if headers.get("x-ratelimit-remaining") == "0" and reset.isdecimal():
        return max(0, int(reset) - time.time()) + 1
    is_limit = response.status == 429 or "rate limit" in response.text.lower()
    return _RATE_LIMIT_SECONDS if is_limit else None


def _message_in(response: HttpResponse) -> str:
    with suppress(ValueError, LookupError, TypeError):
        body = parse_json(response.text)
        return "; ".join(map(to_text, [body["message"], *body.get("errors", ())]))
    return "(no message)"
