"""A client of GitHub's cache: version 2 on github.com, version 1 on Enterprise Server and act."""

import hashlib
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from enum import Enum, auto
from typing import IO
from urllib.parse import urlencode

from msgspec import Struct

from ci_parallel.core.values import Json, dumps
from ci_parallel.github.service import (
    BLOCK_BYTES,
    Connection,
    Patience,
    RejectedError,
    ServiceError,
    blocks_of,
    is_enterprise_server,
    parse_reply,
    size_of,
)
from ci_parallel.system.http.client import HttpClient
from ci_parallel.system.http.messages import HttpRequest, HttpResponse

# An entry is found only under the version that it was saved with. So ours never mix with those of
# actions/cache, whatever their keys.
VERSION = hashlib.sha256(b"ci-parallel zip 1").hexdigest()
# The cache only saves time, so it is not worth a long wait.
PATIENCE = Patience(answer=10, block=30, waits=(0.5, 1.5), total_wait=5)
_LONGEST_KEY = 512
_MOST_KEYS = 10
_WRITE_DENIED = "cache write denied:"


class Saving(Enum):
    SAVED = auto()
    # The key has an entry, or another job is still uploading one.
    TAKEN = auto()
    # This run may only read the cache.
    DENIED = auto()


class Found(Struct, frozen=True):
    key: str
    signed_url: str

    def __repr__(self) -> str:
        return f"Found({self.key!r})"


class CacheService(ABC):
    """Its methods raise ServiceError."""

    def __init__(self, connection: Connection, url: str, mode: str) -> None:
        self._connection = connection
        self._url = url
        self.may_read = mode not in ("none", "write-only")
        self.may_write = mode not in ("none", "read")

    @staticmethod
    def from_environ(environ: Mapping[str, str], client: HttpClient) -> "CacheService | None":
        """Returns None if this step was given no cache service."""
        # github.com has retired version 1, but does not give a container action the flag for
        # version 2. act passes for github.com, and has only version 1.
        is_v2 = not is_enterprise_server(environ) and bool(
            environ.get("ACTIONS_CACHE_SERVICE_V2") or not environ.get("ACT")
        )
        url = environ.get("ACTIONS_RESULTS_URL" if is_v2 else "ACTIONS_CACHE_URL")
        token = environ.get("ACTIONS_RUNTIME_TOKEN")
        if not url or not token:
            return None
        mode = environ.get("ACTIONS_CACHE_MODE", "").strip().lower()
        connection = Connection(client, token, PATIENCE)
        return _CacheV2(connection, url, mode) if is_v2 else _CacheV1(connection, url, mode)

    async def find(self, keys: Sequence[str]) -> Found | None:
        """Tries each key in turn, exactly and then as a prefix. Of several, the newest wins."""
        _check_keys(keys)
        if not self.may_read:
            return None
        key, signed_url = await self._look_up(keys)
        return Found(key, signed_url) if signed_url else None

    async def download(self, found: Found, file: IO[bytes], most_bytes: int) -> None:
        """Replaces the file's content with the entry's, and rewinds it."""
        await self._connection.download(found.signed_url, file, most_bytes)

    async def save(self, key: str, file: IO[bytes]) -> Saving:
        """Uploads all of the file. An entry cannot be replaced, so the first to save a key wins."""
        _check_keys([key])
        if not self.may_write:
            return Saving.DENIED
        saving = await self._save(key, file)
        self.may_write = saving is not Saving.DENIED
        return saving

    @abstractmethod
    async def _look_up(self, keys: Sequence[str]) -> tuple[str, str]:
        """Returns the entry's key and its signed URL, which is empty for a miss."""

    @abstractmethod
    async def _save(self, key: str, file: IO[bytes]) -> Saving: ...


def _check_keys(keys: Sequence[str]) -> None:
    if not 0 < len(keys) <= _MOST_KEYS:
        raise ServiceError(f"a look-up takes 1 to {_MOST_KEYS} keys, not {len(keys)}")
    for key in keys:
        if not 0 < len(key) <= _LONGEST_KEY or "," in key:
            raise ServiceError(f"a cache key needs 1 to {_LONGEST_KEY} characters and no comma")


def _refusal(error: RejectedError) -> Saving:
    """What the rejection of a reservation means. Raises it again if it is a failure."""
    if error.status == 409:
        return Saving.TAKEN
    if error.explanation.startswith(_WRITE_DENIED):
        return Saving.DENIED
    raise error


class _ReplyV2(Struct):
    ok: bool = False
    message: str = ""
    matched_key: str = ""
    signed_download_url: str = ""
    signed_upload_url: str = ""


class _CacheV2(CacheService):
    async def _look_up(self, keys: Sequence[str]) -> tuple[str, str]:
        fields: dict[str, Json] = {"key": keys[0]}
        if keys[1:]:
            fields["restore_keys"] = list(keys[1:])
        reply = await self._call("GetCacheEntryDownloadURL", fields)
        return reply.matched_key, reply.signed_download_url if reply.ok else ""

    async def _save(self, key: str, file: IO[bytes]) -> Saving:
        try:
            created = await self._call("CreateCacheEntry", {"key": key})
        except RejectedError as error:
            return _refusal(error)
        if not created.ok and created.message.startswith(_WRITE_DENIED):
            return Saving.DENIED
        self._check_accepted("CreateCacheEntry", created)
        if (size := size_of(file)) > BLOCK_BYTES:
            await self._connection.put_blocks(created.signed_upload_url, file)
        else:
            await self._connection.put_whole(created.signed_upload_url, b"".join(blocks_of(file)))
        method = "FinalizeCacheEntryUpload"
        self._check_accepted(
            method, await self._call(method, {"key": key, "size_bytes": str(size)})
        )
        return Saving.SAVED

    async def _call(self, method: str, fields: Mapping[str, Json]) -> _ReplyV2:
        return await self._connection.twirp(
            self._url,
            f"CacheService/{method}",
            {**fields, "version": VERSION},
            _ReplyV2,
            is_repeatable=method == "GetCacheEntryDownloadURL",
        )

    def _check_accepted(self, method: str, reply: _ReplyV2) -> None:
        if not reply.ok:
            explanation = self._connection.quotable(reply.message)
            raise ServiceError(f"{method} was not accepted: {explanation}".removesuffix(": "))


class _EntryV1(Struct):
    cache_key: str = ""
    archive_location: str = ""


class _ReservationV1(Struct):
    cache_id: int


class _CacheV1(CacheService):
    async def _look_up(self, keys: Sequence[str]) -> tuple[str, str]:
        what, query = "the look-up", urlencode({"keys": ",".join(keys), "version": VERSION})
        response = await self._call(what, "GET", f"cache?{query}")
        entry = _EntryV1() if response.status == 204 else parse_reply(what, response, _EntryV1)
        return entry.cache_key, entry.archive_location

    async def _save(self, key: str, file: IO[bytes]) -> Saving:
        what, size = "the reservation", size_of(file)
        try:
            response = await self._post(
                what, "caches", {"key": key, "version": VERSION, "cacheSize": size}
            )
        except RejectedError as error:
            return _refusal(error)
        path = f"caches/{parse_reply(what, response, _ReservationV1).cache_id}"
        offset = 0
        for block in blocks_of(file):
            headers = {
                "content-type": "application/octet-stream",
                "content-range": f"bytes {offset}-{offset + len(block) - 1}/*",
            }
            await self._call("a block", "PATCH", path, headers, block)
            offset += len(block)
        await self._post("the commit", path, {"size": size})
        return Saving.SAVED

    async def _post(self, what: str, path: str, fields: dict[str, Json]) -> HttpResponse:
        headers = {"content-type": "application/json"}
        return await self._call(what, "POST", path, headers, dumps(fields))

    async def _call(
        self,
        what: str,
        method: str,
        path: str,
        headers: Mapping[str, str] | None = None,
        body: bytes | None = None,
    ) -> HttpResponse:
        url = f"{self._url.rstrip('/')}/_apis/artifactcache/{path}"
        headers = {"accept": "application/json;api-version=6.0-preview.1", **(headers or {})}
        return await self._connection.call(
            what, HttpRequest(method, url, headers, body), is_repeatable=method != "POST"
        )
