"""Where the cluster is and who we are there: from a kubeconfig, or from inside a pod."""

import asyncio
import base64
import ssl
import time
from pathlib import Path
from urllib.parse import quote

import yaml

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.text import whole
from ci_parallel.core.times import parse_moment
from ci_parallel.core.values import Json, parse_json, to_text
from ci_parallel.runners.services import Services
from ci_parallel.runners.shell.process import encoded, exit_error
from ci_parallel.system.files import reason
from ci_parallel.system.http.client import checked_headers, origin_of
from ci_parallel.system.http.proxies import checked_proxy
from ci_parallel.system.logs import NoLog
from ci_parallel.system.process.capture import Capture
from ci_parallel.system.process.manager import Command

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")
_PATH_KEYS = ("certificate-authority", "client-certificate", "client-key", "tokenFile")
_PLUGIN_SECONDS = 60
# A token in a file is replaced while we run, and one about to expire is no use.
_MARGIN_SECONDS = 60


class Credentials:
    def __init__(self, kubeconfig: str, services: Services) -> None:
        """Raises StepError."""
        self._services = services
        self._lock = asyncio.Lock()
        self._token: str | None = None
        self._good_until = 0.0
        try:
            self._cluster, self._user, self.namespace = _find(kubeconfig, services)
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
            raise StepError(Code.AUTH, f"{argv[0]} {exit_error(code, stderr, services.secrets)}")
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


def _find(kubeconfig: str, services: Services) -> tuple[Json, Json, str]:
    """The cluster, the user and the namespace."""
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
        address = (
            f"{f'[{host}]' if ':' in host else host}:{environ.get('KUBERNETES_SERVICE_PORT', 443)}"
        )
        cluster = {
            "server": f"https://{address}",
            "certificate-authority": str(SERVICE_ACCOUNT / "ca.crt"),
        }
        return (
            cluster,
            {"tokenFile": SERVICE_ACCOUNT / "token"},
            (SERVICE_ACCOUNT / "namespace").read_text().strip(),
        )
    raise StepError(
        Code.AUTH,
        "there is no kubeconfig: set `kubeconfig` or $KUBECONFIG, or run inside the cluster",
    )


def _from_files(paths: list[Path]) -> tuple[Json, Json, str]:
    """Merged as kubectl does it: the first file to name a thing wins."""
    current = None
    entries: dict[str, dict[str, Json]] = {"cluster": {}, "user": {}, "context": {}}
    for path in paths:
        document = yaml.safe_load(path.read_bytes()) or {}
        current = current or document.get("current-context")
        for kind, known in entries.items():
            for entry in document.get(f"{kind}s") or ():
                known.setdefault(entry["name"], _anchored(entry[kind] or {}, path.parent))
    context = entries["context"][current or "current-context"]
    user = entries["user"][context["user"]] if context.get("user") else {}
    return entries["cluster"][context["cluster"]], user, context.get("namespace") or "default"


def _anchored(entry: Json, directory: Path) -> Json:
    """Paths in a kubeconfig are relative to it."""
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
