"""A client of GitHub's artifact service: uploads, and lists and downloads this run's artifacts.

An upload goes in the one way that both GitHub and act accept: with version 4 and no `mime_type`.
"""

import base64
import json
import tempfile
import time
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import IO

from msgspec import Struct

from ci_parallel.core.units import format_moment
from ci_parallel.core.values import Json
from ci_parallel.github.service import (
    Connection,
    DroppedError,
    Patience,
    RejectedError,
    ServiceError,
    is_enterprise_server,
)
from ci_parallel.system.archives import ArchiveError, pack
from ci_parallel.system.files import reason
from ci_parallel.system.http.client import HttpClient

# An artifact may be the only copy of a run's results, so it is worth a longer wait than the cache.
PATIENCE = Patience(answer=30, block=120, waits=(1, 2, 4), total_wait=60)


class NameTakenError(ServiceError):
    """This attempt of the run has an artifact of that name, or is still uploading one."""


class UploadedArtifact(Struct, frozen=True):
    """Names may repeat after a re-run, and a higher `database_id` is not always newer."""

    name: str
    # These two are the ids of the job that uploaded it.
    workflow_run_backend_id: str = ""
    workflow_job_run_backend_id: str = ""
    database_id: int = 0
    created_at: str = ""
    # act gives none.
    digest: str = ""


class _Reply(Struct):
    ok: bool = False
    signed_upload_url: str = ""
    signed_url: str = ""
    artifacts: list[UploadedArtifact] = []


class ArtifactService:
    """Its methods raise ServiceError, and so does making one in a step that has no service."""

    def __init__(self, environ: Mapping[str, str], client: HttpClient) -> None:
        if is_enterprise_server(environ):
            raise ServiceError("GitHub Enterprise Server has no v4 artifacts")
        token, url = environ.get("ACTIONS_RUNTIME_TOKEN"), environ.get("ACTIONS_RESULTS_URL")
        if not token or not url:
            hint = "; start act with --artifact-server-path" if "ACT" in environ else ""
            raise ServiceError(f"this step was given no artifact token{hint}")
        self._environ = environ
        self._url = url
        self._ids = _ids_in(token)
        self._connection = Connection(client, token, PATIENCE)

    async def upload(
        self,
        name: str,
        directory: Path,
        files: Iterable[Path],
        retention_days: int | None = None,
        extra: Mapping[str, bytes] | None = None,
    ) -> None:
        """Uploads a zip of the files, which are under `directory`, and the `extra` members."""
        # An earlier outage is no reason to give up the run's results without asking.
        self._connection.forget_outage()
        try:
            with tempfile.TemporaryFile() as archive:
                await pack(archive, directory, files, extra)
                signed_url = await self._create(name, retention_days)
                size, digest = await self._connection.put_blocks(signed_url, archive)
        except (OSError, ArchiveError) as error:
            raise ServiceError(reason(error)) from None
        fields = {"name": name, "size": str(size), "hash": f"sha256:{digest}"}
        if not (await self._call("FinalizeArtifact", fields)).ok:
            raise ServiceError("FinalizeArtifact was not accepted")

    async def list_artifacts(self) -> list[UploadedArtifact]:
        """Returns those of all this run's jobs, and those of earlier attempts that GitHub kept."""
        # act drops the connection if the run has no artifact, and asking again would not help.
        is_act = "ACT" in self._environ
        try:
            return (await self._call("ListArtifacts", {}, is_repeatable=not is_act)).artifacts
        except DroppedError:
            if is_act:
                return []
            raise

    async def download(self, artifact: UploadedArtifact, file: IO[bytes], most_bytes: int) -> None:
        """Replaces the file's content with the artifact's zip, and rewinds it."""
        fields = {
            "workflow_run_backend_id": artifact.workflow_run_backend_id,
            "workflow_job_run_backend_id": artifact.workflow_job_run_backend_id,
            "name": artifact.name,
        }
        reply = await self._call("GetSignedArtifactURL", fields, is_repeatable=True)
        digest = await self._connection.download(reply.signed_url, file, most_bytes)
        if artifact.digest.startswith("sha256:") and artifact.digest.lower() != f"sha256:{digest}":
            raise ServiceError("the download does not have the digest of what was uploaded")

    async def _create(self, name: str, retention_days: int | None) -> str:
        """Reserves the name, and returns the signed URL for the upload."""
        expiry = _expiry(retention_days, self._environ)
        try:
            reply = await self._call("CreateArtifact", {"name": name, "version": 4, **expiry})
        except RejectedError as error:
            if error.status == 409:
                raise NameTakenError(
                    "this run already has an artifact of that name; "
                    "give each its own `artifact-name`, or none"
                ) from None
            if "insufficient usage" in error.explanation:
                raise ServiceError("the storage quota for artifacts is full") from None
            raise
        if not reply.ok:
            raise ServiceError("CreateArtifact was not accepted")
        if not reply.signed_upload_url:
            raise ServiceError("CreateArtifact gave no upload URL")
        return reply.signed_upload_url

    async def _call(
        self, method: str, fields: Mapping[str, Json], *, is_repeatable: bool = False
    ) -> _Reply:
        return await self._connection.twirp(
            self._url,
            f"ArtifactService/{method}",
            {**self._ids, **fields},
            _Reply,
            is_repeatable=is_repeatable,
        )


def _ids_in(token: str) -> dict[str, str]:
    """Reads the ids of this run and this job from the token's claims."""
    try:
        claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
        scope = next(name for name in claims["scp"].split() if name.startswith("Actions.Results:"))
        _, run_id, job_id = scope.split(":")
    except (ValueError, LookupError, StopIteration, TypeError, AttributeError):
        raise ServiceError("the artifact token is not in the form that we know") from None
    return {"workflow_run_backend_id": run_id, "workflow_job_run_backend_id": job_id}


def _expiry(days: int | None, environ: Mapping[str, str]) -> dict[str, str]:
    """The request's expiry field, within the repository's limit on retention."""
    limit = environ.get("GITHUB_RETENTION_DAYS", "")
    if days and limit.isdecimal() and int(limit):
        days = min(days, int(limit))
    return {"expires_at": format_moment(time.time() + days * 86_400)} if days else {}
