"""`http` jobs: one request, or a request and then polling until its work is done."""

import asyncio
import re
from collections.abc import Mapping
from functools import lru_cache
from urllib.parse import quote, urlencode, urljoin

from ci_parallel.core.attempts import AttemptOutput, HttpOutput, NamedRequest
from ci_parallel.core.errors import Code, StepError, TemplateError
from ci_parallel.core.merging import MASK
from ci_parallel.core.results import Kind, Result, Status
from ci_parallel.core.shapes import ENDPOINT_SETTINGS, RATE_SETTINGS, RunnerType, Shape, mapping
from ci_parallel.core.structs import replace
from ci_parallel.core.text import is_html, to_bytes
from ci_parallel.core.values import Json, describe, dumps, to_text
from ci_parallel.plan.jobs import Job, Limit, PreparedJob
from ci_parallel.plan.specs import HttpSpec, Poll
from ci_parallel.runners.services import Config, Services
from ci_parallel.runners.shown_requests import named_spec
from ci_parallel.system.http.messages import (
    HttpRequest,
    HttpResponse,
    checked_headers,
    origin_of,
    retry_after,
    status_error,
)
from ci_parallel.system.redaction import Secrets
from ci_parallel.system.secret_detection import has_secret_name
from ci_parallel.templates.expressions import Expression
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.template import Template, render, render_url
from ci_parallel.templates.views import ResultView

RUNNER_TYPE = RunnerType(
    Kind.HTTP, {**ENDPOINT_SETTINGS, "per_host": mapping(Shape("per_host", RATE_SETTINGS))}
)

_SAFE_METHODS = ("GET", "HEAD")
_SCHEMES = ("http://", "https://")
_CREDENTIAL = re.compile(r"auth|cookie|key|token|secret|password")


class HttpRunner:
    """Prepares `http` jobs, with the runner's base URL, headers and limits for each host."""

    def __init__(self, config: Config, services: Services) -> None:
        services.http.warm_up()
        self.config = config
        self.services = services
        self.base = config.text("url").strip().rstrip("/")
        self._own_origin = origin_of(self.base) if "url" in config.settings else None
        self._headers = config.headers(config.bearer)
        self.limits_for = lru_cache(maxsize=None)(self._limits_for)

    def prepare(self, job: Job) -> PreparedJob:
        spec: HttpSpec = job.spec.details
        return (_PreparedRemoteJob if spec.poll or spec.cancel else _PreparedRequest)(job, self)

    def headers_for(self, origin: str) -> Mapping[str, str]:
        """The runner's headers. A runner with a `url` sends them only to that origin."""
        return self._headers if self._own_origin in (None, origin) else {}

    def _limits_for(self, origin: str) -> tuple[Limit, ...]:
        limit, per_host = self.config.limit, self.config.settings.get("per_host", {})
        host = Limit(f"{limit.name} {origin}", varies_by_item=True, **per_host)
        return (limit, host) if self.config.name else (host,)


create = HttpRunner


class _PreparedRequest(PreparedJob):
    default_timeout = 60.0

    def __init__(self, job: Job, runner: HttpRunner) -> None:
        self._job = job
        self._runner = runner
        self._spec: HttpSpec = job.spec.details
        spec, names = self._spec, job.scope.names
        request = _request_of(spec, runner.base, names)
        named = _named_request(job, runner.base)
        method, url = request["method"], request["url"]
        self._shown_url, self._reads_variables = (named or request)["url"], named is not None
        try:
            self._origin = origin = origin_of(url)
        except TemplateError:
            origin_of(self._shown_url)  # it raises the same error, without a variable's value
            raise

        headers, body = runner.headers_for(origin), None
        if "json" in request:
            headers, body = {"content-type": "application/json", **headers}, dumps(request["json"])
        elif "body" in request:
            headers = {"content-type": "text/plain; charset=utf-8", **headers}
            body = to_bytes(request["body"])
        step_headers = {}
        if spec.headers:
            step_headers = _headers_of(spec, names)
            _add_credentials(step_headers, runner.services.secrets)
            headers = {**headers, **step_headers}
            request["headers"] = _without_credentials(step_headers)
        if named:
            request = NamedRequest(request, named)

        super().__init__(request, runner.limits_for(origin))
        self._request = HttpRequest(method, url, headers, body, spec.follow_redirects)
        self.default_retries = 3 if method in _SAFE_METHODS and not spec.poll else 0
        polled = spec.poll and [part and part.source for part in (spec.poll.url, spec.poll.until)]
        self.unlogged = [step_headers, _as_bit_mask(spec.expected), spec.follow_redirects, polled]

    async def run(self, attempt: AttemptOutput) -> None:
        response = await self._fetch(self._request, attempt)
        if response.status not in self._spec.expected:
            raise self._unexpected(response)
        attempt.check(self._job.step.schema)

    async def _fetch(self, request: HttpRequest, attempt: AttemptOutput) -> HttpResponse:
        services, self._latest = self._runner.services, request
        response = await services.http.transport.fetch(request)
        attempt.http = HttpOutput(
            status_code=response.status,
            headers=_interned("\n".join(map(":".join, response.headers.items()))),
            logs_headers=bool(self._job.spec.reuse) or services.is_shard,
        )
        if attempt.http.logs_headers:
            _add_credentials(response.headers, services.secrets)
        body = response.as_utf8()
        services.secrets.add_shapes(body)
        if "location" in response.headers:
            services.secrets.add_shapes(to_bytes(response.headers["location"]))
        attempt.response = services.scratch.text_of(body)
        return response

    def _unexpected(self, response: HttpResponse) -> StepError:
        runner, request = self._runner, self._latest
        body = response.as_utf8()[:8192]
        said = (
            ""
            if is_html(body)
            else runner.services.secrets.excerpt(body.decode(errors="replace"), 200)
        )
        url = self._shown_url if request.url == self._request.url else request.url
        if self._reads_variables and request.url != self._request.url:
            url = f"the URL that follows {self._shown_url}"
        message = f"{request.method} {url} answered {response.status}" + (
            f": {said}" if said else ""
        )
        if response.status == 401 and runner.config.key and "authorization" in request.headers:
            return StepError(
                Code.AUTH, f"the key of the runner '{runner.config.name}' was rejected: {message}"
            )
        return status_error(response, message)


class _PreparedRemoteJob(_PreparedRequest):
    """A request that starts work elsewhere, or that waits for it."""

    async def run(self, attempt: AttemptOutput) -> None:
        spec, services, key = self._spec, self._runner.services, self._job.key
        self._replies: dict[str, ResultView] = {}
        only_polls = spec.poll and not spec.poll.url and self._request.method in _SAFE_METHODS
        needs_reply = spec.cancel and any(
            expression.reads("submitted", "reply") for expression in spec.cancel.url.expressions
        )
        if needs_reply and not only_polls:
            await services.submit(key, self._submit(attempt), lambda _: self._cancel())
        try:
            if not needs_reply and not only_polls:
                await self._submit(attempt)
            if spec.poll:
                await self._poll(spec.poll, attempt)
        except (asyncio.CancelledError, StepError) as error:
            was_started = self._replies or (
                isinstance(error, asyncio.CancelledError) and not needs_reply
            )
            if spec.cancel and was_started:
                await services.cancel_remote(key, self._cancel())
            raise
        attempt.check(self._job.step.schema)

    async def _submit(self, attempt: AttemptOutput) -> None:
        response = await self._fetch(self._request, attempt)
        is_accepted = self._spec.poll and 200 <= response.status < 300
        if response.status not in self._spec.expected and not is_accepted:
            raise self._unexpected(response)
        self._remember_reply(attempt)

    async def _poll(self, poll: Poll, attempt: AttemptOutput) -> None:
        is_repeated = self._request.method == "GET" and not poll.url
        while True:
            follows_up = self._replies and not is_repeated
            request = self._follow_up("GET", poll.url) if follows_up else self._request
            pause = poll.every
            try:
                response = await self._fetch(request, attempt)
            except StepError as error:
                if not error.transient:
                    raise
                self.waiting_for = f"still waiting: {error}"
            else:
                if self._is_done(poll, response, attempt):
                    return
                self.waiting_for = f"still waiting: the last reply had status {response.status}"
                pause = max(pause, retry_after(response.headers) or 0)
            await asyncio.sleep(pause)

    def _is_done(self, poll: Poll, response: HttpResponse, attempt: AttemptOutput) -> bool:
        is_expected = response.status in self._spec.expected
        if not is_expected and status_error(response, "").transient:
            return False
        self._remember_reply(attempt)
        if not poll.until:
            return is_expected
        try:
            is_done = poll.until.holds(self._names)
        except TemplateError:
            if response.status >= 400 and not is_expected:
                raise self._unexpected(response) from None
            raise
        # An error page can satisfy `until` by accident, as with `status != 'running'`.
        if is_done and not is_expected and not self._until_checks_status(poll.until):
            raise self._unexpected(response)
        return is_done

    def _until_checks_status(self, until: Expression) -> bool:
        reads_status = any(path[:2] == ("reply", "status_code") for path in until.paths)
        return reads_status and not self._spec.has_expect_status

    async def _cancel(self) -> None:
        assert self._spec.cancel
        cancel = self._spec.cancel
        request = self._follow_up(_method(cancel.method, self._names), cancel.url)
        response = await self._runner.services.http.transport.fetch(request)
        # With 404, 409 or 410 the server says that the work has ended already.
        if response.status >= 400 and response.status not in (404, 409, 410):
            raise status_error(response, "the cancel was rejected")

    def _remember_reply(self, attempt: AttemptOutput) -> None:
        """Makes the reply available to templates as `reply`, and the first one as `submitted`."""
        copy = AttemptOutput(attempt.response, http=attempt.http)
        result = Result(
            self._job.key, self._job.step.id, Kind.HTTP, Status.COMPLETED, 0, last_attempt=copy
        )
        self._replies["reply"] = ResultView(result, self._job.scope.files)
        self._replies.setdefault("submitted", self._replies["reply"])

    @property
    def _names(self) -> Names:
        return {**self._job.scope.names, **self._replies}

    def _follow_up(self, method: str, template: Template | None) -> HttpRequest:
        """A request to poll or cancel. Only the first request's origin gets its headers."""
        first = self._request
        url = first.url
        if template:
            # A URL that the server gave, as in a Location header, is relative to the request.
            base = self._runner.base if isinstance(template.parts[0], str) else ""
            url = urljoin(first.url, _join_url(base, render_url(template, self._names)))
        headers = dict(first.headers) if origin_of(url) == self._origin else {}
        headers.pop("content-type", None)
        return HttpRequest(method, url, headers, None, first.follow_redirects)


def _request_of(
    spec: HttpSpec, base: str, names: Names, kept_in_query: str = ""
) -> dict[str, Json]:
    """Renders the request without its headers. Its form is part of stored fingerprints."""
    request: dict[str, Json] = {"method": _method(spec.method, names)}
    request["url"] = _join_url(base, render_url(spec.url, names))
    if spec.query:
        request["url"] = _with_query(request["url"], render(dict(spec.query), names), kept_in_query)
    if spec.json:
        request["json"] = render(spec.json[0], names)
    elif spec.body:
        request["body"] = spec.body.text(names)
    return request


def _named_request(job: Job, base: str) -> dict[str, Json] | None:
    """The request with variables' names in place of their values, or None if it reads none."""
    spec: HttpSpec = job.spec.details
    names, runner, named_base = job.scope.names, job.spec.runner, base
    if runner and (url := runner.settings.get("url")):
        runner_names = job.scope.runner_names[runner.name]
        if (named_url := named_spec(url, runner_names)) is not url:
            named_base = named_url.text(runner_names)
    named = named_spec(spec, names)
    if named is spec and named_base is base:
        return None
    # A variable that holds a whole URL does not go under the runner's.
    if base and render_url(spec.url, names).lower().startswith(_SCHEMES):
        named_base = ""
    request = _request_of(replace(named, method=spec.method), named_base, names, "{} ")
    if spec.headers:
        request["headers"] = _without_credentials(
            {name.lower(): value.text(names) for name, value in named.headers.items()}
        )
    return request


def _headers_of(spec: HttpSpec, names: Names) -> dict[str, str]:
    return checked_headers({name: value.text(names) for name, value in spec.headers.items()})


def _add_credentials(headers: Mapping[str, str], secrets: Secrets) -> None:
    """Registers the values of credential headers as secrets.

    An earlier step may have printed such a value, with nothing to tell that it is a secret.
    """
    for name, value in headers.items():
        if has_secret_name(name) and "cookie" not in name.lower():
            secrets.add_from({name: value.rpartition(" ")[2]})


def _without_credentials(headers: Mapping[str, str]) -> dict[str, str]:
    return {name: MASK if _CREDENTIAL.search(name) else headers[name] for name in headers}


@lru_cache(maxsize=64)
def _interned(text: str) -> str:
    """Returns one shared copy of equal strings, since replies often have the same headers."""
    return text


def _method(template: Template, names: Names) -> str:
    method = template.text(names).upper()
    if not (method.isascii() and method.isalpha()):
        raise TemplateError(f"{describe(method)} is not an HTTP method")
    return method


def _join_url(base: str, url: str) -> str:
    if not base or url.lower().startswith(_SCHEMES):
        return url
    return base + url if url[:1] in ("", "/", "?") else f"{base}/{url}"


def _with_query(url: str, query: dict[str, Json], kept: str) -> str:
    pairs = [
        (name, to_text(value))
        for name, values in query.items()
        for value in (values if isinstance(values, list) else [values])
    ]
    url = url.partition("#")[0]
    encoded = urlencode(pairs, safe=kept, errors="replace", quote_via=quote)
    return f"{url}{'&' if '?' in url else '?'}{encoded}"


@lru_cache
def _as_bit_mask(statuses: frozenset[int]) -> str:
    """Encodes the expected statuses for stored fingerprints, so the form must not change."""
    return f"{sum(1 << status - 100 for status in statuses):x}"
