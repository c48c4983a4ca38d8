"""Which proxy a request goes through. aiohttp's own look-up would also send `.netrc` passwords."""

import ipaddress
from collections.abc import Mapping
from contextlib import suppress
from urllib import request

from ci_parallel.core.errors import Code
from ci_parallel.system.http.client import NotSentError


def proxy_for(scheme: str, host: str, port: int | None, environ: Mapping[str, str]) -> str | None:
    """Raises StepError if the proxy that applies is of a kind that we cannot use."""
    variable = _first_set(environ, f"{scheme}_proxy", "all_proxy")
    if not variable or _is_exempt(host, port, environ.get(_first_set(environ, "no_proxy"), "")):
        return None
    return checked_proxy(environ[variable], variable, f"add {host} to NO_PROXY")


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


def _first_set(environ: Mapping[str, str], *names: str) -> str:
    spellings = (spelling for name in names for spelling in (name, name.upper()))
    return next(filter(environ.get, spellings), "")


def _is_exempt(host: str, port: int | None, no_proxy: str) -> bool:
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    exemptions = {"no": no_proxy.strip().replace("*.", ".")}
    return bool(request.proxy_bypass_environment(f"{host}:{port}", exemptions))  # type: ignore[attr-defined]
