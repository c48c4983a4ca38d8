"""Which proxy a request goes through. aiohttp's own look-up would also send `.netrc` passwords."""

import ipaddress
from collections.abc import Mapping
from contextlib import suppress
from urllib import request


def proxy_for(scheme: str, host: str, port: int | None, environ: Mapping[str, str]) -> str | None:
    def setting(name: str) -> str:
        return environ.get(name) or environ.get(name.upper()) or ""

    proxy = setting(f"{scheme}_proxy") or setting("all_proxy")
    if not proxy or _is_exempt(host, port, setting("no_proxy")):
        return None
    return proxy if "://" in proxy else f"http://{proxy}"


def _is_exempt(host: str, port: int | None, no_proxy: str) -> bool:
    for entry in no_proxy.split(","):
        with suppress(ValueError):
            if ipaddress.ip_address(host) in ipaddress.ip_network(entry.strip(), strict=False):
                return True
    exemptions = {"no": no_proxy.strip().replace("*.", ".")}
    return bool(request.proxy_bypass_environment(f"{host}:{port}", exemptions))  # type: ignore[attr-defined]
