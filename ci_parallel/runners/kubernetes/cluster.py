"""The few calls to the Kubernetes API that running a Job takes, and the credentials for them."""

from __future__ import annotations

import asyncio
import base64
import random
import ssl
import time
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from urllib.parse import quote, urlencode

import yaml
from msgspec import Struct

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.text import whole
from ci_parallel.core.units import parse_moment
from ci_parallel.core.values import Json, dumps, parse_json, to_text
from ci_parallel.runners.services import Services
from ci_parallel.runners.shell.process import encoded, exit_error
from ci_parallel.system.files import reason
from ci_parallel.system.http.messages import (
    HttpRequest,
    HttpResponse,
    checked_headers,
    checked_proxy,
    origin_of,
    status_error,
)
from ci_parallel.system.logs import NoLog
from ci_parallel.system.process.capture import Capture
from ci_parallel.system.process.manager import Command
from ci_parallel.system.tasks import retrying

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_PLUGIN_SECONDS = 60
# A token file is read again this often, since the kubelet replaces it. A plugin's token is renewed
# this long before it expires.
_MARGIN_SECONDS = 60

_WAITS = (0.2, 0.5, 1.0, 2.0, 4.0)
_REQUEST_SECONDS = 30
_CONFLICT_WAITS = (0.05, 0.1, 0.2, 0.5, 1.0, *[2.0] * 25)


class Cluster:
    """One namespace of a cluster. Its methods raise StepError."""

    def __init__(self, credentials: Credentials, namespace: str, services: Services) -> None:
        self._credentials = credentials
        self._services = services
        self.namespace = namespace

    async def create(self, resource: str, manifest: Json) -> Json:
        """Creates an object. We choose its name, so a retry after a lost reply makes no duplicate.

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
        """Returns the object or list, or None if it does not exist."""
        response = await self._call("GET", _with_query(resource, query), expecting=404)
        return None if response.status == 404 else self._parse(response)

    async def delete(self, resource: str) -> None:
        # Without this policy a Job's pods go on running.
        await self._call("DELETE", resource, {"propagationPolicy": "Background"}, expecting=404)

    @asynccontextmanager
    async def stream(self, resource: str, **query: str) -> AsyncIterator[AsyncIterator[bytes]]:
        request = await self._request("GET", _with_query(resource, query), None)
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
        detail = _status_field(response, "message") or response.text
        detail, server = self._services.secrets.excerpt(detail), self._credentials.server
        if response.status == 401:
            return StepError(
                Code.AUTH, f"the cluster at {server} rejected our credentials: {detail}"
            )
        if response.status == 403 and "cannot " in detail:
            return StepError(
                Code.AUTH, f"{detail}; grant the Role that examples/kubernetes/role.yml has"
            )
        message = f"the cluster at {server} answered {response.status}: {detail}"
        error = status_error(response, message)
        return error if error.transient else StepError(Code.START_FAILED, message)


class _ConflictError(StepError):
    """Nothing was created, and trying again may work."""


def _status_field(response: HttpResponse, name: str) -> str:
    """A field of the Status object that the API server sends with an error."""
    try:
        return to_text(parse_json(response.text)[name])
    except (ValueError, LookupError, TypeError):
        return ""


def _with_query(resource: str, query: dict[str, str]) -> str:
    return f"{resource}?{urlencode(query)}" if query else resource


class _KubeContext(Struct, frozen=True):
    """The entries of a kubeconfig that its current context selects."""

    cluster: Json
    user: Json
    namespace: str


class Credentials:
    """Where the cluster is and who we are there, from a kubeconfig or a pod's service account."""

    def __init__(self, kubeconfig: str, services: Services) -> None:
        """Raises StepError."""
        self._services = services
        self._lock = asyncio.Lock()
        self._token: str | None = None
        self._good_until = 0.0
        try:
            context = _find_context(kubeconfig, services)
            self._cluster, self._user = context.cluster, context.user
            self.namespace = context.namespace
            self.server: str = self._cluster["server"].rstrip("/")
            origin_of(self.server)
            self.tls = self._tls(self._user)
            self.server_name = to_text(self._cluster.get("tls-server-name") or "") or None
            proxy = self._cluster.get("proxy-url")
            self.proxy = checked_proxy(proxy, "proxy-url", "remove it") if proxy else None
            self.impersonation = _impersonation(self._user)
        except OSError as error:
            raise _unusable(f"{error.filename or 'a certificate'}: {reason(error)}") from None
        except (yaml.YAMLError, ValueError, KeyError, TypeError, AttributeError) as error:
            # A YAML error would quote the file, which is full of secrets.
            what = f"it has no {error}" if isinstance(error, KeyError) else "it is not a kubeconfig"
            raise _unusable(what) from None

    async def headers(self, *, renew: bool = False) -> dict[str, str]:
        async with self._lock:
            if renew or time.time() >= self._good_until:
                await self._renew()
                self._services.secrets.add(self._token or "")
        return {"authorization": f"Bearer {self._token}"} if self._token else {}

    async def _renew(self) -> None:
        self._good_until = time.time() + _MARGIN_SECONDS
        try:
            if plugin := self._user.get("exec"):
                status = parse_json(await self._run_plugin(plugin))["status"]
                self._token = status.get("token")
                expiry = parse_moment(status.get("expirationTimestamp"))
                self._good_until = expiry - _MARGIN_SECONDS if expiry else float("inf")
                if "clientCertificateData" in status:
                    pem = f"{status['clientCertificateData']}\n{status['clientKeyData']}"
                    self.tls = self._tls(
                        {"client-certificate": self._services.scratch.write(pem.encode())}
                    )
            elif "tokenFile" in self._user:
                self._token = Path(self._user["tokenFile"]).read_text().strip()
            else:
                self._token = self._user.get("token")
        except (OSError, ValueError, KeyError, TypeError, StepError) as error:
            self._good_until = 0
            why = (
                error
                if isinstance(error, StepError | OSError)
                else "its answer is no ExecCredential"
            )
            raise StepError(
                Code.AUTH, f"cannot get a credential for {self.server}: {why}"
            ) from None

    async def _run_plugin(self, plugin: Json) -> str:
        services = self._services
        request = {
            "apiVersion": plugin.get("apiVersion"),
            "kind": "ExecCredential",
            "spec": {"interactive": False},
        }
        variables = {entry["name"]: entry["value"] for entry in plugin.get("env") or ()}
        env = encoded({**services.environ, **variables, "KUBERNETES_EXEC_INFO": to_text(request)})
        argv = [plugin["command"], *map(to_text, plugin.get("args") or ())]
        capture = Capture(NoLog(services.logs, ""), services.scratch, services.secrets)
        child = services.processes.start(Command(argv, env, str(services.workspace)), capture)
        try:
            async with asyncio.timeout(_PLUGIN_SECONDS):
                code = await services.processes.wait(child)
        except TimeoutError:
            raise StepError(Code.AUTH, f"{argv[0]} gave no answer in {_PLUGIN_SECONDS}s") from None
        stdout, stderr = capture.texts()
        if code:
            raise StepError(Code.AUTH, f"{argv[0]} {exit_error(code, services.secrets, stderr)}")
        return whole(stdout)

    def _tls(self, user: Json) -> ssl.SSLContext:
        def file_of(holder: Json, key: str) -> str | None:
            data = holder.get(f"{key}-data")
            return self._services.scratch.write(base64.b64decode(data)) if data else holder.get(key)

        context = ssl.create_default_context(cafile=file_of(self._cluster, "certificate-authority"))
        # Python 3.13 turns this on, and the CA certificates of many clusters do not pass it.
        context.verify_flags &= ~ssl.VERIFY_X509_STRICT
        if self._cluster.get("insecure-skip-tls-verify"):
            context.check_hostname, context.verify_mode = False, ssl.CERT_NONE
        if certificate := file_of(user, "client-certificate"):
            context.load_cert_chain(certificate, file_of(user, "client-key"))
        return context


def _find_context(kubeconfig: str, services: Services) -> _KubeContext:
    environ = services.environ
    usual = Path(environ.get("HOME", "/"), ".kube/config")
    named = [
        services.workspace / path
        for path in (kubeconfig or environ.get("KUBECONFIG", "")).split(":")
        if path
    ]
    if named or usual.exists():
        return _from_files([path for path in named if path.exists()] or named or [usual])
    if host := environ.get("KUBERNETES_SERVICE_HOST"):
        port = environ.get("KUBERNETES_SERVICE_PORT", 443)
        address = f"[{host}]:{port}" if ":" in host else f"{host}:{port}"
        cluster = {
            "server": f"https://{address}",
            "certificate-authority": str(SERVICE_ACCOUNT / "ca.crt"),
        }
        return _KubeContext(
            cluster,
            {"tokenFile": SERVICE_ACCOUNT / "token"},
            (SERVICE_ACCOUNT / "namespace").read_text().strip(),
        )
    raise StepError(
        Code.AUTH,
        "there is no kubeconfig: set `kubeconfig` or $KUBECONFIG, or run inside the cluster",
    )


def _from_files(paths: list[Path]) -> _KubeContext:
    """Merges kubeconfig files as kubectl does: the first file to name a thing wins."""
    current = None
    entries: dict[str, dict[str, Json]] = {"cluster": {}, "user": {}, "context": {}}
    for path in paths:
        document = yaml.safe_load(path.read_bytes()) or {}
        current = current or document.get("current-context")
        for kind, known in entries.items():
            for entry in document.get(f"{kind}s") or ():
                known.setdefault(entry["name"], _with_full_paths(entry[kind] or {}, path.parent))
    context = entries["context"][current or "current-context"]
    user = entries["user"][context["user"]] if context.get("user") else {}
    cluster = entries["cluster"][context["cluster"]]
    return _KubeContext(cluster, user, context.get("namespace") or "default")


def _with_full_paths(entry: Json, directory: Path) -> Json:
    """Resolves the paths in an entry, which are relative to its kubeconfig's directory."""
    if "/" in (entry.get("exec") or {}).get("command", ""):
        entry["exec"]["command"] = str(directory / entry["exec"]["command"])
    return {
        key: str(directory / value) if key in _PATH_KEYS else value for key, value in entry.items()
    }


def _impersonation(user: Json) -> list[tuple[str, str]]:
    """The headers with which a user acts as another. Raises StepError."""
    values = {
        "Impersonate-User": [user.get("as")],
        "Impersonate-Uid": [user.get("as-uid")],
        "Impersonate-Group": user.get("as-groups") or [],
    }
    for key, extras in (user.get("as-user-extra") or {}).items():
        values[f"Impersonate-Extra-{quote(key, safe='')}"] = extras
    headers = [(name, to_text(value)) for name in values for value in values[name] if value]
    for name, value in headers:
        checked_headers({name: value})
    return headers


def _unusable(why: str) -> StepError:
    return StepError(Code.AUTH, f"its kubeconfig cannot be used: {why}")
