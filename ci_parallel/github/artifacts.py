"""Uploads the output directory as an artifact, in the one way that both GitHub and act accept.

The request has version 4 and no `mime_type`, the blocks go one at a time and in order, and the
signed URL is sent exactly as it came.
"""

import asyncio
import base64
import hashlib
import json
import re
import tempfile
import time
import zipfile
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO
from urllib.parse import quote, urlsplit

from msgspec import Struct

from ci_parallel.core.bounds import MIB
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.units import format_moment
from ci_parallel.core.values import Json, dumps
from ci_parallel.system.http.client import HttpClient
from ci_parallel.system.http.messages import HttpRequest, HttpResponse, origin_of, retry_after
from ci_parallel.system.tasks import retrying

_SERVICE = "/twirp/github.actions.results.api.v1.ArtifactService/"
_BLOCK_BYTES = 8 * MIB
_TRANSIENT_STATUSES = (429, 500, 502, 503, 504)
_WAITS = (1.0, 2.0, 4.0, 8.0)
_LONGEST_WAIT = 60
_REQUEST_SECONDS = 120


class UploadError(Exception):
    """The upload failed. The message is worded to follow "not uploaded: "."""


class _ArtifactService(Struct, frozen=True):
    url: str
    token: str
    ids: dict[str, str]


def as_upload_pattern(path: str) -> str:
    """The line of actions/upload-artifact's `path` that matches exactly this path.

    That action reads each line as a glob, trims it, and gives a leading `!`, `#` or `~` a meaning.
    """
    escaped = re.sub(r"[*?[]", r"[\g<0>]", path.replace("\\", "\\\\"))
    return f"./{escaped}" if re.match(r"[!#~\s]", escaped) else escaped


async def upload(
    name: str,
    directory: Path,
    files: Iterable[Path],
    retention_days: int | None,
    environ: Mapping[str, str],
) -> None:
    """Zips the files, which are under `directory`, and uploads them. Raises UploadError."""
    service, client = _service_of(environ), HttpClient(environ)
    try:
        with tempfile.TemporaryFile() as archive:
            await _pack(archive, directory, files)
            expiry = _expiry(retention_days, environ)
            created = await _call(
                client, service, "CreateArtifact", {"name": name, "version": 4, **expiry}
            )
            url = created.get("signed_upload_url") or created.get("signedUploadUrl")
            if not isinstance(url, str):
                raise UploadError("CreateArtifact gave no upload URL")
            size, digest = await _put_blocks(client, url, archive)
        await _call(
            client,
            service,
            "FinalizeArtifact",
            {"name": name, "size": str(size), "hash": f"sha256:{digest}"},
        )
    except (OSError, StepError) as error:
        raise UploadError(str(error)) from None
    finally:
        await client.close()


def _service_of(environ: Mapping[str, str]) -> _ArtifactService:
    """Finds the artifact service, and reads the run's and the job's ids from its token."""
    host = urlsplit(environ.get("GITHUB_SERVER_URL") or "https://github.com").hostname or ""
    if host != "github.com" and not host.endswith((".ghe.com", ".localhost")):
        raise UploadError("GitHub Enterprise Server has no v4 artifacts")
    token, url = environ.get("ACTIONS_RUNTIME_TOKEN"), environ.get("ACTIONS_RESULTS_URL")
    if not token or not url:
        hint = "; start act with --artifact-server-path" if "ACT" in environ else ""
        raise UploadError(f"this step was given no artifact token{hint}")
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        scope = next(name for name in claims["scp"].split() if name.startswith("Actions.Results:"))
        _, run_id, job_id = scope.split(":")
        service_url = origin_of(url) + _SERVICE
    except (ValueError, LookupError, StopIteration, TypeError, AttributeError, StepError):
        raise UploadError("the artifact token or its URL is not in the form that we know") from None
    return _ArtifactService(
        service_url,
        token,
        {"workflow_run_backend_id": run_id, "workflow_job_run_backend_id": job_id},
    )


def _expiry(days: int | None, environ: Mapping[str, str]) -> dict[str, str]:
    """The request's expiry field, within the repository's limit on retention."""
    limit = environ.get("GITHUB_RETENTION_DAYS", "")
    if days and limit.isdecimal() and int(limit):
        days = min(days, int(limit))
    return {"expires_at": format_moment(time.time() + days * 86_400)} if days else {}


async def _pack(archive: IO[bytes], directory: Path, files: Iterable[Path]) -> None:
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED, compresslevel=3) as bundle:
        for path in files:
            with (
                path.open("rb") as source,
                bundle.open(str(path.relative_to(directory)), "w", force_zip64=True) as entry,
            ):
                while chunk := source.read(MIB):
                    entry.write(chunk)
                    await asyncio.sleep(0)  # so that a deadline can end it


async def _put_blocks(client: HttpClient, url: str, archive: IO[bytes]) -> tuple[int, str]:
    """Uploads the archive, and returns its size and its SHA-256 digest."""
    archive.seek(0)
    digest = hashlib.sha256()
    ids: list[str] = []
    while block := archive.read(_BLOCK_BYTES):
        digest.update(block)
        ids.append(base64.b64encode(b"block-%06d" % len(ids)).decode())
        target = f"{url}&comp=block&blockid={quote(ids[-1], safe='')}"
        headers = {"content-type": "application/octet-stream"}
        await _send(client, "a block", HttpRequest("PUT", target, headers, block, verbatim=True))
    listing = "".join(f"<Latest>{block_id}</Latest>" for block_id in ids)
    body = f'<?xml version="1.0" encoding="utf-8"?><BlockList>{listing}</BlockList>'.encode()
    headers = {"content-type": "application/xml", "x-ms-blob-content-type": "application/zip"}
    await _send(
        client,
        "the block list",
        HttpRequest("PUT", f"{url}&comp=blocklist", headers, body, verbatim=True),
    )
    return archive.tell(), digest.hexdigest()


async def _call(
    client: HttpClient, service: _ArtifactService, method: str, fields: Mapping[str, str | int]
) -> dict[str, Json]:
    headers = {"authorization": f"Bearer {service.token}", "content-type": "application/json"}
    request = HttpRequest("POST", service.url + method, headers, dumps({**service.ids, **fields}))
    reply = _json_of(await _send(client, method, request))
    if not reply.get("ok"):
        raise UploadError(f"{method} was not accepted")
    return reply


async def _send(client: HttpClient, what: str, request: HttpRequest) -> HttpResponse:
    """Sends a request with retries. `what` names it in an error."""

    async def send_once() -> HttpResponse:
        try:
            async with asyncio.timeout(_REQUEST_SECONDS):
                response = await client.transport.fetch(request)
        except TimeoutError:
            raise UploadError(f"{what} got no answer in {_REQUEST_SECONDS}s") from None
        except StepError as error:
            # A block can be sent twice. A second CreateArtifact may find its own name taken.
            error.transient &= request.method == "PUT"
            raise
        if response.status < 300:
            return response
        raise StepError(
            Code.HTTP_STATUS,
            _rejection(what, response),
            transient=response.status in _TRANSIENT_STATUSES,
            retry_after=min(retry_after(response.headers) or 0, _LONGEST_WAIT),
        )

    return await retrying(send_once, _WAITS)


def _rejection(what: str, response: HttpResponse) -> str:
    said = str(_json_of(response).get("msg", ""))
    if response.status == 409:
        return (
            "this run already has an artifact of that name; "
            "give each its own `artifact-name`, or none"
        )
    if "insufficient usage" in said:
        return "the storage quota for artifacts is full"
    return f"{what} was answered with {response.status} {said[:200]}".strip()


def _json_of(response: HttpResponse) -> dict[str, Json]:
    try:
        return dict(json.loads(response.body))
    except (ValueError, TypeError):
        return {}
