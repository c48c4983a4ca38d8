"""A strict mock of GitHub's cache, in both versions, and of its artifact service.

A request that the real services are not known to accept is answered with 400 and is listed in
`violations`. The fixture `services` fails a test that leaves any.
"""

import asyncio
import base64
import hashlib
import io
import json
import re
import zipfile
from dataclasses import dataclass, field
from itertools import count

from aiohttp import web

from ci_parallel.github.cache import VERSION
from tests.support.server import hang_up, never, status

TWIRP = "/twirp/github.actions.results.api.v1."
V1 = "/v1-prefix/_apis/artifactcache/"
# A client that decodes and encodes this again changes it, and the signature no longer holds.
SIGNATURE = "sig=a%2Bb%3D%2F"
RUN_ID, JOB_ID = "workflow_run_backend_id", "workflow_job_run_backend_id"
WRITE_DENIED = "cache write denied: this token may only read"


def token_for(run="run-1", job="job-1"):
    claims = {"scp": f"Actions.Other Actions.Results:{run}:{job}"}
    parts = [json.dumps(part).encode() for part in ({"alg": "none"}, claims)]
    return ".".join(base64.urlsafe_b64encode(part).decode().rstrip("=") for part in parts) + ".sig"


def zip_of(members):
    """Zips a mapping from names or ZipInfos to contents, whatever the names are."""
    with zipfile.ZipFile(buffer := io.BytesIO(), "w") as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return buffer.getvalue()


def link(name):
    """A key for `zip_of`, whose content is the link's target."""
    member = zipfile.ZipInfo(name)
    member.external_attr = 0o120777 << 16
    return member


@dataclass
class Blob:
    """A cache entry or an artifact. It is only a reservation until `is_final`."""

    id: int
    name: str
    # A cache entry's version, or an artifact's run and job.
    scope: str | tuple[str, str]
    content: bytes = b""
    is_final: bool = False
    digest: str = ""
    expires_at: str = ""
    hidden_look_ups: int = 0
    attempt: int = 1
    blocks: dict = field(default_factory=dict)

    @property
    def files(self):
        with zipfile.ZipFile(io.BytesIO(self.content)) as archive:
            return {name: archive.read(name) for name in archive.namelist()}


class ActionsServices:
    def __init__(self, serve):
        # Entries are in the order in which they were finished, and include reservations.
        self.entries, self.artifacts, self.violations = [], [], []
        # The token may not write to the cache, or may not read it.
        self.is_read_only = self.is_unreadable = False
        # "throttled" (429), "unavailable" (503), "drops" the connection, or "hangs".
        self.cache_outage = self.artifact_outage = None
        # This many downloads end halfway. `math.inf` cuts them all.
        self.cut_downloads = 0
        # A newly saved entry stays invisible to this many look-ups that would find it.
        self.hidden_look_ups = 0
        # Artifacts are served as act does: in camel case, with no digest and a wrong size.
        self.is_act = False
        # The attempt of the workflow run, within which an artifact's name is unique.
        self.attempt = 1
        self._ids = count(1)
        self.server = serve(self.handle)

    def environ(self, *, run="run-1", job="job-1", cache_version=2):
        """What the runner gives a node action. A new attempt has the same run and a new job."""
        flag = {"ACTIONS_CACHE_SERVICE_V2": "true"} if cache_version == 2 else {"ACT": "true"}
        return {
            "ACTIONS_RUNTIME_TOKEN": token_for(run, job),
            "ACTIONS_RESULTS_URL": f"{self.server.url}/ignored/",
            "ACTIONS_CACHE_URL": f"{self.server.url}/v1-prefix/",
            **flag,
        }

    @property
    def cache(self):
        """The finished entries by key."""
        return {entry.name: entry for entry in self.entries if entry.is_final}

    @property
    def uploaded(self):
        """The finished artifacts by name. Of several with one name, it has the last."""
        return {artifact.name: artifact for artifact in self.artifacts if artifact.is_final}

    @property
    def calls(self):
        """The Twirp methods that were called, in order."""
        return [path.rpartition("/")[2] for path in self.server.paths if path.startswith(TWIRP)]

    def plant_entry(self, key, content, version=VERSION):
        """Stores any bytes under the key. With None, it leaves an unfinished reservation."""
        self.entries = [entry for entry in self.entries if entry.name != key]
        self.entries.append(
            Blob(next(self._ids), key, version, content or b"", is_final=content is not None)
        )

    def plant_artifact(self, name, content, *, run="run-1", job="job-0"):
        digest = f"sha256:{hashlib.sha256(content).hexdigest()}"
        self.artifacts.append(Blob(next(self._ids), name, (run, job), content, True, digest))

    async def handle(self, seen):
        is_cache = seen.path.startswith((V1, f"{TWIRP}CacheService/", "/blob/cache/"))
        match self.cache_outage if is_cache else self.artifact_outage:
            case "throttled":
                return status(
                    429, {"code": "resource_exhausted", "msg": "slow down"}, retry_after=600
                )
            case "unavailable":
                return status(503, retry_after=0.01)
            case "drops":
                return hang_up(seen)
            case "hangs":
                return await never(seen)
        try:
            if seen.path.startswith("/blob/"):
                return await self._blob(seen)
            return self._v1(seen) if seen.path.startswith(V1) else self._twirp(seen)
        except (AssertionError, LookupError, TypeError, ValueError) as error:
            self.violations.append(f"{seen.method} {seen.target}: {error!r}")
            return status(400, {"code": "malformed", "msg": repr(error)})

    def _twirp(self, seen):
        assert seen.method == "POST", "the method"
        assert seen.headers["content-type"] == "application/json", "the content type"
        caller = _caller(seen)
        service, method = seen.path.removeprefix(TWIRP).split("/")
        # The parameters of each function are the fields that its method takes.
        if service == "CacheService":
            return {
                "CreateCacheEntry": self._create_entry,
                "FinalizeCacheEntryUpload": self._finalize_entry,
                "GetCacheEntryDownloadURL": self._get_entry,
            }[method](**seen.json)
        assert service == "ArtifactService", "the service"
        fields = seen.json
        ids = fields.pop(RUN_ID), fields.pop(JOB_ID)
        assert ids[0] == caller[0], "another run's id"
        assert ids == caller or method == "GetSignedArtifactURL", "another job's id"
        reply = {
            "CreateArtifact": self._create_artifact,
            "FinalizeArtifact": self._finalize_artifact,
            "ListArtifacts": self._list_artifacts,
            "GetSignedArtifactURL": self._get_artifact,
        }[method](ids, **fields)
        if self.is_act and reply == {"artifacts": []}:
            return hang_up(seen)
        return _in_camel_case(reply) if self.is_act else reply

    def _create_entry(self, *, key, version):
        if self.is_read_only:
            return {"ok": False, "message": WRITE_DENIED}
        if entry := self._reserve(key, version):
            return {"ok": True, "signed_upload_url": self._signed_url("cache", entry)}
        return status(409, {"code": "already_exists", "msg": "the cache entry exists"})

    def _finalize_entry(self, *, key, version, size_bytes):
        (entry,) = _matching(self.entries, key, version)
        assert size_bytes == str(len(entry.content)), "the size"
        self._commit(entry)
        return {"ok": True, "entry_id": str(entry.id)}

    def _get_entry(self, *, key, version, restore_keys=()):
        if self.is_unreadable:
            return status(403, {"code": "permission_denied", "msg": "cache read denied: no scope"})
        if entry := self._look_up([key, *restore_keys], version):
            url = self._signed_url("cache", entry)
            return {"ok": True, "signed_download_url": url, "matched_key": entry.name}
        return {"ok": False, "signed_download_url": "", "matched_key": ""}

    def _v1(self, seen):
        _caller(seen)
        assert seen.headers["accept"] == "application/json;api-version=6.0-preview.1", "accept"
        if seen.method == "POST":
            assert seen.headers["content-type"].startswith("application/json"), "the content type"
        match seen.method, seen.path.removeprefix(V1).split("/"):
            case "GET", ["cache"]:
                return self._get_v1(**seen.query)
            case "POST", ["caches"]:
                return self._reserve_v1(seen.json)
            case "PATCH", ["caches", number]:
                entry = _by_id(self.entries, number)
                first, last = re.findall(r"^bytes (\d+)-(\d+)/\*$", seen.headers["content-range"])[
                    0
                ]
                assert int(last) - int(first) + 1 == len(seen.body), "the range"
                assert seen.headers["content-type"] == "application/octet-stream", "the type"
                entry.blocks[int(first)] = seen.body
            case "POST", ["caches", number]:
                entry = _by_id(self.entries, number)
                for offset, block in sorted(entry.blocks.items()):
                    assert offset == len(entry.content), "a gap between the chunks"
                    entry.content += block
                assert seen.json == {"size": len(entry.content)}, "the size"
                self._commit(entry)
            case _:
                raise LookupError("no such route")
        return web.Response(status=204)

    def _get_v1(self, *, keys, version):
        if self.is_unreadable:
            return status(403, {"message": "cache read denied: no scope"})
        if entry := self._look_up(keys.split(","), version):
            return {"cacheKey": entry.name, "archiveLocation": self._signed_url("cache", entry)}
        return web.Response(status=204)

    def _reserve_v1(self, fields):
        assert fields.keys() == {"key", "version", "cacheSize"}, "the fields"
        assert isinstance(fields["cacheSize"], int), "the size"
        if self.is_read_only:
            return status(403, {"message": WRITE_DENIED})
        if entry := self._reserve(fields["key"], fields["version"]):
            return {"cacheId": entry.id}
        return status(409, {"message": "the cache entry exists"})

    def _reserve(self, key, version):
        _check_keys([key], version)
        if _matching(self.entries, key, version):
            return None
        self.entries.append(Blob(next(self._ids), key, version))
        return self.entries[-1]

    def _commit(self, entry):
        assert not entry.is_final, "it is finished already"
        entry.is_final, entry.hidden_look_ups = True, self.hidden_look_ups
        self.entries.remove(entry)
        self.entries.append(entry)

    def _look_up(self, keys, version):
        _check_keys(keys, version)
        newest_first = [
            entry for entry in reversed(self.entries) if entry.is_final and entry.scope == version
        ]
        for key in keys:
            matches = [entry for entry in newest_first if entry.name.startswith(key)]
            for entry in sorted(matches, key=lambda entry: entry.name != key):
                if entry.hidden_look_ups <= 0:
                    return entry
                entry.hidden_look_ups -= 1
        return None

    def _create_artifact(self, ids, *, name, version, expires_at="", mime_type="application/zip"):
        assert version in (4, 7), "the version"
        assert mime_type == "application/zip", "the format"
        assert re.fullmatch(r'[^":<>|*?\r\n\\/]+', name), "the name"
        taken = {(each.name, each.scope[0], each.attempt) for each in self.artifacts}
        if (name, ids[0], self.attempt) in taken:
            return status(409, {"code": "already_exists", "msg": "the artifact exists"})
        blob = Blob(next(self._ids), name, ids, expires_at=expires_at, attempt=self.attempt)
        self.artifacts.append(blob)
        return {"ok": True, "signed_upload_url": self._signed_url("artifact", self.artifacts[-1])}

    def _finalize_artifact(self, ids, *, name, size, hash):
        (artifact,) = _matching(self.artifacts, name, ids)
        assert size == str(len(artifact.content)), "the size"
        assert hash == f"sha256:{hashlib.sha256(artifact.content).hexdigest()}", "the digest"
        artifact.is_final, artifact.digest = True, hash
        return {"ok": True, "artifact_id": str(artifact.id)}

    def _list_artifacts(self, ids, *, name_filter=None, id_filter=None):
        listed = [
            {
                RUN_ID: artifact.scope[0],
                JOB_ID: artifact.scope[1],
                "database_id": str(artifact.id),
                "name": artifact.name,
                "size": "4096" if self.is_act else str(len(artifact.content)),
                "created_at": "2026-01-01T00:00:00Z",
                **({} if self.is_act else {"digest": artifact.digest}),
            }
            for artifact in self.artifacts
            if artifact.is_final
            and artifact.scope[0] == ids[0]
            and name_filter in (None, artifact.name)
            and id_filter in (None, str(artifact.id))
        ]
        return {"artifacts": listed}

    def _get_artifact(self, ids, *, name):
        if found := _matching(self.artifacts, name, ids):
            return {"signed_url": self._signed_url("artifact", found[-1])}
        return status(404, {"code": "not_found", "msg": "artifact not found"})

    def _signed_url(self, kind, blob):
        return f"{self.server.url}/blob/{kind}/{blob.id}?{SIGNATURE}"

    async def _blob(self, seen):
        assert "authorization" not in seen.headers, "a signed URL was sent the token"
        assert SIGNATURE in seen.target, "the signature was changed"
        blob = _by_id(self.entries + self.artifacts, seen.path.rpartition("/")[2])
        if seen.method in ("GET", "HEAD"):
            return await self._download(seen, blob)
        assert (seen.method, blob.is_final) == ("PUT", False), "it cannot be written"
        assert "content-length" in seen.headers, "the length"
        match seen.query.get("comp"):
            case "block":
                base64.b64decode(seen.query["blockid"], validate=True)
                blob.blocks[seen.query["blockid"]] = seen.body
                assert len(set(map(len, blob.blocks))) == 1, "the ids differ in length"
            case "blocklist":
                ids = re.findall("<Latest>(.*?)</Latest>", seen.body.decode())
                blob.content = b"".join(blob.blocks[block_id] for block_id in ids)
            case _:
                assert seen.headers["x-ms-blob-type"] == "BlockBlob", "the blob type"
                blob.content = seen.body
        return status(201)

    async def _download(self, seen, blob):
        if self.cut_downloads <= 0:
            return web.Response(body=blob.content, content_type="application/zip")
        self.cut_downloads -= 1
        response = web.StreamResponse(headers={"content-length": str(len(blob.content))})
        await response.prepare(seen.request)
        await response.write(blob.content[: len(blob.content) // 2])
        seen.request.transport.close()
        await asyncio.sleep(0)
        return response


def _caller(seen):
    """The run and the job that the request's token is for."""
    token = seen.headers["authorization"].removeprefix("Bearer ")
    claims = json.loads(base64.urlsafe_b64decode(token.split(".")[1] + "=="))
    run, job = claims["scp"].split(":")[1:]
    assert seen.headers["authorization"] == f"Bearer {token_for(run, job)}", "the token"
    return run, job


def _check_keys(keys, version):
    assert len(keys) <= 10, "too many keys"
    assert all(0 < len(key) <= 512 and "," not in key for key in keys), "a key"
    assert re.fullmatch("[0-9a-f]{64}", version), "the version"


def _matching(blobs, name, scope):
    return [blob for blob in blobs if (blob.name, blob.scope) == (name, scope)]


def _by_id(blobs, number):
    (blob,) = (blob for blob in blobs if blob.id == int(number))
    return blob


def _in_camel_case(value):
    if isinstance(value, list):
        return [_in_camel_case(item) for item in value]
    if not isinstance(value, dict):
        return value
    return {
        re.sub("_(.)", lambda match: match[1].upper(), name): _in_camel_case(item)
        for name, item in value.items()
    }
