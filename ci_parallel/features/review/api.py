"""The few calls to GitHub's API that a review needs."""

import asyncio
import itertools
import time
from collections.abc import Mapping
from contextlib import suppress

from ci_parallel import __version__
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.values import Json, dumps, parse_json, to_text
from ci_parallel.github.commands import PullRequest
from ci_parallel.system.http.client import HttpClient
from ci_parallel.system.http.messages import (
    HttpRequest,
    HttpResponse,
    checked_headers,
    origin_of,
    retry_after,
)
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
    """GitHub answered 422, or 406 for a diff that is too large."""


class PullRequestApi:
    def __init__(
        self, http: HttpClient, environ: Mapping[str, str], token: str, request: PullRequest
    ) -> None:
        self._http = http
        self.url = (environ.get("GITHUB_API_URL") or "https://api.github.com").rstrip("/")
        self._graphql_url = environ.get("GITHUB_GRAPHQL_URL")
        self._repository = f"{self.url}/repos/{request.repository}"
        self._pull = f"{self._repository}/pulls/{request.number}"
        # GitHub calls the comments that are on no line those of an issue.
        self._remarks = f"{self._repository}/issues/{request.number}/comments"
        self._headers = checked_headers(
            {
                "authorization": f"Bearer {token}",
                "accept": "application/vnd.github+json",
                "content-type": "application/json",
                "user-agent": f"ci-parallel/{__version__}",
                "x-github-api-version": "2022-11-28",
            }
        )

    async def own_login(self) -> str:
        """An app's token may ask only GraphQL. A workflow's own token is the likeliest one."""
        with suppress(ForbiddenError):
            return str((await self._get(f"{self.url}/user"))["login"])
        if self._graphql_url and origin_of(self._graphql_url) == origin_of(self.url):
            with suppress(StepError, ValueError, LookupError, TypeError):
                query = dumps({"query": "{ viewer { login } }"})
                reply = parse_json((await self._send("POST", self._graphql_url, query)).text)
                return str(reply["data"]["viewer"]["login"]).removesuffix("[bot]") + "[bot]"
        return "github-actions[bot]"

    async def listed(self, what: str) -> list[Json]:
        """The pull request's `files`, `reviews` or `comments`."""
        return await self._pages(f"{self._pull}/{what}")

    async def remarks(self) -> list[Json]:
        with suppress(ForbiddenError):
            return await self._pages(self._remarks)
        return []

    # After a transient StepError from one of these two, the post may or may not exist.

    async def create_review(self, review: Mapping[str, Json]) -> None:
        await self._send("POST", f"{self._pull}/reviews", dumps(review))

    async def create_remark(self, body: str) -> None:
        await self._send("POST", self._remarks, dumps({"body": body}))

    async def update_remark(self, remark_id: int, body: str) -> None:
        url, data = f"{self._repository}/issues/comments/{int(remark_id)}", dumps({"body": body})
        await retrying(lambda: self._send("PATCH", url, data), _READ_RETRY_WAITS)

    async def _pages(self, url: str) -> list[Json]:
        """Pages are asked for by number. A `Link` header could lead the token to another host."""
        entries: list[Json] = []
        for page in itertools.count(1):
            batch = await self._get(f"{url}?per_page={_PAGE}&page={page}")
            entries += batch
            if len(batch) < _PAGE:
                break
        return entries

    async def _get(self, url: str) -> Json:
        response = await retrying(lambda: self._send("GET", url), _READ_RETRY_WAITS)
        try:
            return parse_json(response.text)
        except ValueError:
            raise StepError(Code.BAD_REPLY, f"GitHub's answer to {url} is not JSON") from None

    async def _send(self, method: str, url: str, body: bytes | None = None) -> HttpResponse:
        request = HttpRequest(method, url, self._headers, body, follow_redirects=False)
        path = url.removeprefix(self.url)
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
        if wait is None and response.status in (406, 422):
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
    """Returns the seconds to wait if this is a rate limit, which GitHub reports in three ways."""
    if response.status == 422 and "too quickly" in response.text:
        return retry_after(response.headers) or _RATE_LIMIT_SECONDS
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
