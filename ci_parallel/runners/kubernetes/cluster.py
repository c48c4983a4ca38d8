"""The few calls to the Kubernetes API that running a Job takes."""

import asyncio
import random
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from urllib.parse import quote, urlencode

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.values import Json, parse_json, to_text
from ci_parallel.runners.kubernetes.credentials import Credentials
from ci_parallel.runners.services import Services
from ci_parallel.system.http.client import HttpRequest, HttpResponse, status_error
from ci_parallel.system.jsonio import dumps
from ci_parallel.system.tasks import retrying

_WAITS = (0.2, 0.5, 1.0, 2.0, 4.0)
_REQUEST_SECONDS = 30
_CONFLICT_WAITS = (0.05, 0.1, 0.2, 0.5, 1.0, *[2.0] * 25)


class _ConflictError(StepError):
    """Nothing was created, and trying again may work."""


class Cluster:
    def __init__(self, credentials: Credentials, namespace: str, services: Services) -> None:
        self._credentials = credentials
        self._services = services
        self.namespace = namespace

    async def create(self, resource: str, manifest: Json) -> Json:
        """We choose the name, so repeating this after a lost reply makes no second one.

        Under a ResourceQuota, concurrent creates race to update the quota. The losers get a 409
        with the reason `Conflict`, and nothing is created. Random waits keep them apart.
        """

        async def create_once() -> Json:
            response = await self._call("POST", resource, manifest, expecting=409)
            if response.status != 409:
                return self._parse(response)
            if _status_field(response, "reason") != "Conflict":
                if resource != "jobs":
                    return None  # it exists, and the Role does not let us read a Secret
                if existing := await self.get(f"jobs/{manifest['metadata']['name']}"):
                    return existing
            raise _ConflictError(*self._rejection(response).failure, transient=True)

        waits = (random.uniform(0, longest) for longest in _CONFLICT_WAITS)
        return await retrying(create_once, waits, on=_ConflictError)

    async def get(self, resource: str, **query: str) -> Json:
        """None if there is no such thing."""
        response = await self._call("GET", _with(resource, query), expecting=404)
        return None if response.status == 404 else self._parse(response)

    async def delete(self, resource: str) -> None:
        # Without this policy a Job's pods go on running.
        await self._call("DELETE", resource, {"propagationPolicy": "Background"}, expecting=404)

    @asynccontextmanager
    async def stream(self, resource: str, **query: str) -> AsyncIterator[AsyncIterator[bytes]]:
        request = await self._request("GET", _with(resource, query), None)
        async with self._services.http.transport.stream(request, most=float("inf")) as stream:
            if stream.status >= 300:
                raise self._rejection(await stream.read())
            yield stream.chunks

    async def _call(
        self, method: str, resource: str, body: Json = None, *, expecting: int
    ) -> HttpResponse:
        renewed = False

        async def call_once() -> HttpResponse:
            nonlocal renewed
            response = await self._fetch(method, resource, body)
            if response.status == 401 and not renewed:
                await self._credentials.headers(renew=True)
                renewed = True
                response = await self._fetch(method, resource, body)
            if response.status < 300 or response.status == expecting:
                return response
            raise self._rejection(response)

        return await retrying(call_once, _WAITS)

    async def _fetch(self, method: str, resource: str, body: Json) -> HttpResponse:
        request = await self._request(method, resource, body)
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                return await self._services.http.transport.fetch(request)
        except TimeoutError:
            message = f"{self._credentials.server} does not answer"
            raise StepError(Code.CONNECTION, message, transient=True) from None

    async def _request(self, method: str, resource: str, body: Json) -> HttpRequest:
        from multidict import MultiDict

        credentials = self._credentials
        group = "apis/batch/v1" if resource.startswith("jobs") else "api/v1"
        url = f"{credentials.server}/{group}/namespaces/{quote(self.namespace, safe='')}/{resource}"
        # Groups to impersonate repeat a header, which a dict cannot do.
        headers = MultiDict(credentials.impersonation)
        headers.extend({"content-type": "application/json", **await credentials.headers()})
        return HttpRequest(
            method,
            url,
            headers,
            None if body is None else dumps(body),
            follow_redirects=False,
            tls=credentials.tls,
            proxy=credentials.proxy,
            server_name=credentials.server_name,
        )

    def _parse(self, response: HttpResponse) -> Json:
        try:
            return dict(parse_json(response.text))
        except (ValueError, TypeError):
            raise StepError(
                Code.BAD_REPLY, f"{self._credentials.server} is not a Kubernetes API server"
            ) from None

    def _rejection(self, response: HttpResponse) -> StepError:
        said = _status_field(response, "message") or response.text
        said, server = self._services.secrets.excerpt(said), self._credentials.server
        if response.status == 401:
            return StepError(Code.AUTH, f"the cluster at {server} rejected our credentials: {said}")
        if response.status == 403 and "cannot " in said:
            return StepError(Code.AUTH, f"{said}; grant the Role that docs/scaling-out.md lists")
        message = f"the cluster at {server} answered {response.status}: {said}"
        error = status_error(response, message)
        return error if error.transient else StepError(Code.START_FAILED, message)


def _status_field(response: HttpResponse, name: str) -> str:
    """A field of the Status object that the API server sends with an error."""
    try:
        return to_text(parse_json(response.text)[name])
    except (ValueError, LookupError, TypeError):
        return ""


def _with(resource: str, query: dict[str, str]) -> str:
    return f"{resource}?{urlencode(query)}" if query else resource
