"""Agent2Agent 1.0 and 0.3 over JSON-RPC.

A task is sent without waiting and then polled: dropping a connection does not stop a task, and only
with its id in hand can we cancel it. Nothing is sent twice, since an agent would do it twice.
"""

import asyncio
import base64
import uuid
from itertools import groupby
from typing import TypedDict
from urllib.parse import urljoin

from msgspec import Struct

from ci_parallel.core.attempts import AttemptOutput, Usage
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import Kind
from ci_parallel.core.shapes import ENDPOINT_SETTINGS, RunnerType
from ci_parallel.core.values import Json, dumps, parse_json, to_text
from ci_parallel.runners.prompt.base import Answer, PreparedPrompt, PromptRunner
from ci_parallel.runners.services import Config, Services
from ci_parallel.system.http.messages import (
    HttpRequest,
    HttpResponse,
    NotSentError,
    join_chunks,
    origin_of,
    status_error,
)

RUNNER_TYPE = RunnerType(Kind.PROMPT, ENDPOINT_SETTINGS, required=("url",))

_CARD_PATHS = ("/.well-known/agent-card.json", "/.well-known/agent.json")
_FIRST_POLL_SECONDS, _LONGEST_POLL_SECONDS = 0.05, 2.0
_AT_WORK = ("submitted", "working", "unspecified", "unknown")
_WAITING_FOR_US = ("input-required", "auth-required")
_NOT_CANCELABLE = -32002
# With these statuses, a server says that it has not started on the request.
_NOT_TAKEN = (408, 429, 503)


class _Dialect(Struct, frozen=True):
    """The method names and the fixed fields in which the protocol's versions differ."""

    send: str
    get: str
    cancel: str
    headers: dict[str, str]
    message: dict[str, str]
    part: dict[str, str]
    no_wait: dict[str, bool]


_V1 = _Dialect(
    "SendMessage",
    "GetTask",
    "CancelTask",
    {"a2a-version": "1.0"},
    {"role": "ROLE_USER"},
    {},
    {"returnImmediately": True},
)
_V0_3 = _Dialect(
    "message/send",
    "tasks/get",
    "tasks/cancel",
    {},
    {"kind": "message", "role": "user"},
    {"kind": "text"},
    {"blocking": False},
)


class _Endpoint(Struct, frozen=True):
    url: str
    dialect: _Dialect
    tenant: str | None = None


class A2ARunner(PromptRunner):
    reports_usage = False

    def __init__(self, config: Config, services: Services) -> None:
        super().__init__(config, services)
        services.http.warm_up()
        self._url = config.text("url").strip()
        self._origin = origin_of(self._url)
        self._credentials = config.headers(config.bearer)
        self._endpoint: _Endpoint | None = None
        self._reading_card = asyncio.Lock()
        # Conversations that nobody has added to since their last turn. A2A cannot fork one.
        self._open_contexts: set[str] = set()

    async def ask(self, prepared: PreparedPrompt, attempt: AttemptOutput) -> Answer:
        attempt.usage = Usage()
        if prepared.in_doubt:
            raise StepError(
                Code.AGENT_FAILED,
                "not sent again: the agent may still be at work on the last attempt",
            )
        try:
            async with self._reading_card:
                self._endpoint = self._endpoint or await self._read_card()
            answer = await self._run_to_end(self._endpoint, prepared)
            text = _answer_text(answer)
        except (KeyError, TypeError, AttributeError, ValueError):
            raise StepError(
                Code.BAD_REPLY, f"{self._origin} does not answer as an A2A agent does"
            ) from None
        context = answer.get("contextId")
        handle = f"{uuid.uuid4().hex} {context}" if context else None
        if handle and prepared.may_go_on:
            self._open_contexts.add(handle)
        return Answer(text, handle)

    async def _run_to_end(self, endpoint: _Endpoint, prepared: PreparedPrompt) -> Json:
        """Sends the prompt, and returns the finished task or the agent's direct reply."""

        async def cancel(task: Json) -> None:
            if "status" in task:
                await self._rpc(endpoint, endpoint.dialect.cancel, {"id": task["id"]})
            prepared.in_doubt = False

        task = await self.services.submit(prepared.job.key, self._send(endpoint, prepared), cancel)
        pause = _FIRST_POLL_SECONDS
        try:
            while _state_of(task) in _AT_WORK:
                prepared.waiting_for = f"with the task still {_state_of(task)}"
                await asyncio.sleep(pause)
                pause = min(pause * 1.5, _LONGEST_POLL_SECONDS)
                task = await self._poll(endpoint, task)
            if _state_of(task) in _WAITING_FOR_US:
                raise self._failure(task)
        except (asyncio.CancelledError, Exception):
            await self.services.cancel_remote(prepared.job.key, cancel(task))
            raise
        prepared.in_doubt = False
        if _state_of(task) != "completed":
            raise self._failure(task)
        return task

    async def _send(self, endpoint: _Endpoint, prepared: PreparedPrompt) -> Json:
        dialect = endpoint.dialect
        message: dict[str, Json] = {"messageId": str(uuid.uuid4()), **dialect.message}
        if prepared.handle and prepared.may_extend and prepared.handle in self._open_contexts:
            self._open_contexts.remove(prepared.handle)
            message["contextId"] = prepared.handle.partition(" ")[2]
        message["parts"] = [
            {**dialect.part, "text": prepared.as_one_text(remembers="contextId" in message)}
        ]
        params = {"message": message, "configuration": {**dialect.no_wait, "historyLength": 0}}
        prepared.in_doubt = True
        try:
            result = await self._rpc(endpoint, dialect.send, params)
        except NotSentError:
            prepared.in_doubt = False
            raise
        except StepError as error:
            error.transient = False
            raise
        return (result.get("task") or result["message"]) if dialect is _V1 else result

    async def _poll(self, endpoint: _Endpoint, task: Json) -> Json:
        """Fetches the task's state. After a transient error, returns the task as it was."""
        try:
            return await self._rpc(
                endpoint, endpoint.dialect.get, {"id": task["id"], "historyLength": 0}
            )
        except StepError as error:
            if not error.transient:
                raise
            await asyncio.sleep(error.retry_after or 0)
            return task

    async def _rpc(self, endpoint: _Endpoint, method: str, params: dict[str, Json]) -> Json:
        if endpoint.tenant:
            params = {**params, "tenant": endpoint.tenant}
        body = dumps({"jsonrpc": "2.0", "id": 1, "method": method, "params": params})
        headers = {"content-type": "application/json", **endpoint.dialect.headers}
        answer = self._read(await self._fetch("POST", endpoint.url, headers, body), endpoint.url)
        error = answer.get("error")
        if error and not (
            method == endpoint.dialect.cancel and error.get("code") == _NOT_CANCELABLE
        ):
            said = self.services.secrets.excerpt(to_text(error.get("message")))
            raise StepError(
                Code.AGENT_FAILED,
                f"the agent answered {method} with error {error.get('code')}: {said}",
            )
        return answer.get("result")

    async def _fetch(
        self, method: str, url: str, headers: dict[str, str], body: bytes | None = None
    ) -> HttpResponse:
        # The card chooses the URL, and must not be able to send our key elsewhere.
        credentials = self._credentials if origin_of(url) == self._origin else {}
        return await self.services.http.transport.fetch(
            HttpRequest(method, url, {**headers, **credentials}, body)
        )

    def _read(self, response: HttpResponse, url: str, *, is_card: bool = False) -> Json:
        message = (
            f"{url} answered {response.status}: {self.services.secrets.excerpt(response.text, 200)}"
        )
        is_elsewhere = origin_of(url) != self._origin
        # A 403 may concern only one task, unless it is for the card or no key was sent.
        if response.status == 401 or (response.status == 403 and (is_card or is_elsewhere)):
            if is_elsewhere:
                message += f" (no key was sent there: the runner's `url` is on {self._origin})"
            raise StepError(
                Code.AUTH, f"the agent '{self.config.name}' wants a valid key: {message}"
            )
        if response.status >= 300:
            error = status_error(response, message)
            if response.status in _NOT_TAKEN:
                error = NotSentError(
                    *error.failure,
                    transient=True,
                    throttled=error.throttled,
                    retry_after=error.retry_after,
                )
            raise error
        try:
            return parse_json(response.text)
        except ValueError:
            raise StepError(Code.BAD_REPLY, f"{message} (that is not JSON)") from None

    async def _read_card(self) -> _Endpoint:
        base, mark, query = self._url.partition("?")
        base = base.rstrip("/")
        paths = ("",) if base.endswith(".json") else _CARD_PATHS
        urls = [base + path + mark + query for path in paths]
        for url in urls:
            response = await self._fetch("GET", url, {})
            if response.status != 404:
                return _endpoint_in(self._read(response, url, is_card=True), url)
        raise StepError(Code.HTTP_STATUS, f"there is no agent card at {urls[0]}")

    def _failure(self, task: Json) -> StepError:
        said = self.services.secrets.excerpt(_parts_text(task["status"].get("message") or {}))
        state = _state_of(task)
        code = Code.REFUSED if state == "rejected" else Code.AGENT_FAILED
        return StepError(code, f"the agent's task ended as {state}" + (f": {said}" if said else ""))


create = A2ARunner


def _endpoint_in(card: Json, card_url: str) -> _Endpoint:
    for interface in card.get("supportedInterfaces") or ():
        dialect = {"1.": _V1, "0.": _V0_3}.get(str(interface.get("protocolVersion", "1.0"))[:2])
        if dialect and interface.get("protocolBinding") == "JSONRPC":
            return _Endpoint(urljoin(card_url, interface["url"]), dialect, interface.get("tenant"))
    preferred = {"url": card.get("url"), "transport": card.get("preferredTransport") or "JSONRPC"}
    for interface in (preferred, *(card.get("additionalInterfaces") or ())):
        if interface.get("url") and interface.get("transport") == "JSONRPC":
            return _Endpoint(urljoin(card_url, interface["url"]), _V0_3)
    raise StepError(
        Code.BAD_REPLY, f"the card at {card_url} offers no JSON-RPC interface of A2A 1.0 or 0.3"
    )


def _state_of(task: Json) -> str:
    if "status" not in task:
        return "completed" if task["parts"] is not None else "unknown"
    state: str = task["status"].get("state", "unknown")
    return state.removeprefix("TASK_STATE_").lower().replace("_", "-")


class _NestedFile(TypedDict, total=False):
    name: str | None
    mimeType: str | None
    uri: str | None
    bytes: str


class _Part(TypedDict, total=False):
    """A part of a message or of an artifact: text, data or a file."""

    text: str | None
    data: Json
    # A file in version 1.0.
    filename: str | None
    mediaType: str | None
    url: str | None
    raw: str
    # A file in version 0.3.
    file: _NestedFile


class _PartFile(Struct, frozen=True):
    name: str | None
    media_type: str
    # Set if the part holds only a link to the file.
    url: str | None


def _answer_text(answer: Json) -> str:
    """Joins the parts of a finished task or of a direct reply into one string.

    Raises ValueError, KeyError, TypeError or AttributeError if a part cannot be read.
    """
    holders = answer.get("artifacts") or [answer.get("status", {}).get("message") or answer]
    text = "\n".join(map(_parts_text, holders))
    parts = [part for holder in holders for part in holder.get("parts", ())]
    if not text.strip() and not all(
        "text" in part or "data" in part or _file_of(part) for part in parts
    ):
        raise ValueError("the answer is in a kind of part that we do not know")
    return text


def _parts_text(holder: Json) -> str:
    """A streamed artifact keeps its chunks as parts, so neighbours of one kind are joined."""
    return "\n".join(
        _file_text(file, list(parts)) if file else join_chunks([_inline(part) for part in parts])
        for file, parts in groupby(holder.get("parts", ()), _file_of)
    )


def _file_of(part: _Part) -> _PartFile | None:
    """The file that the part holds or links to, if any."""
    nested = part.get("file") or {}
    url = part.get("url") or nested.get("uri")
    if not url and "raw" not in part and "bytes" not in nested:
        return None
    media_type = part.get("mediaType") or nested.get("mimeType") or "application/octet-stream"
    return _PartFile(part.get("filename") or nested.get("name"), media_type, url)


def _file_text(file: _PartFile, parts: list[_Part]) -> str:
    if file.url:
        return file.url
    encoded = (part["raw"] if "raw" in part else part["file"]["bytes"] for part in parts)
    # Protocol buffers allow either base64 alphabet, with or without padding.
    data = b"".join(base64.urlsafe_b64decode(chunk + "==") for chunk in encoded)
    try:
        return data.decode()
    except UnicodeDecodeError:
        return f"data:{file.media_type};base64,{base64.b64encode(data).decode()}"


def _inline(part: _Part) -> str:
    return to_text(_whole_numbers(part["data"]) if "data" in part else part.get("text") or "")


def _whole_numbers(value: Json) -> Json:
    """Turns 3.0 back into 3, since protocol buffers make every number a float."""
    if isinstance(value, dict):
        return {name: _whole_numbers(inner) for name, inner in value.items()}
    if isinstance(value, list):
        return [_whole_numbers(inner) for inner in value]
    return (
        int(value)
        if isinstance(value, float) and value.is_integer() and abs(value) < 2**53
        else value
    )
