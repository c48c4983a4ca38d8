"""What the two model APIs share: one POST, answered whole or streamed, priced by the token."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Protocol

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import Reply, Usage
from ci_parallel.core.schemas import OutputSchema
from ci_parallel.core.shapes import (
    AMOUNT,
    DATA,
    ENDPOINT_SETTINGS,
    FLAG,
    TEXT,
    RunnerKind,
    Shape,
    mapping,
)
from ci_parallel.core.values import Json, parse_json, to_text
from ci_parallel.runners.prompts import Answer, PromptCall, PromptRunner
from ci_parallel.runners.provider_schemas import Subset, adapt
from ci_parallel.runners.services import Config, Services
from ci_parallel.system.http import Request, Response, origin_of, status_error
from ci_parallel.system.jsonio import dumps
from ci_parallel.system.sse import EventParser

MODEL_KIND = RunnerKind(
    "prompt",
    {
        **ENDPOINT_SETTINGS,
        "model": TEXT,
        "stream": FLAG,
        "params": DATA,
        "price": mapping(Shape("price", {"input": AMOUNT, "output": AMOUNT}, ("input", "output"))),
    },
    required=("url",),
    options=frozenset({"model", "max_tokens", "temperature"}),
)

# A reply this long takes minutes, and proxies drop a connection that is silent for so long.
_STREAM_ABOVE_TOKENS = 16_384
_SCHEMA_WORDS = ("response_format", "json_schema", "output_config", "schema")
_QUOTA_WORDS = (
    "insufficient_quota",
    "billing_not_active",
    "billing_error",
    "credit_balance_exhausted",
    "credit balance is too low",
    "spend_limit_exceeded",
    "spend_limit_reached",
    "usage_limit_exceeded",
    "specified api usage limits",
)
_REFUSAL_WORDS = ("content_filter", "moderation", "flagged")


class Assembly(Protocol):
    """A reply, put together from its stream's events or from its one body."""

    @property
    def usage(self) -> Usage | None: ...

    def take_event(self, event: Json) -> None: ...

    def take_whole(self, body: Json) -> None: ...

    def text(self) -> str:
        """Raises StepError unless the reply came to a proper end."""


class ModelRunner(PromptRunner):
    pure = True
    subset: Subset

    def __init__(
        self, config: Config, services: Services, path: str, headers: Mapping[str, str]
    ) -> None:
        super().__init__(config, services)
        services.http.warm_up()
        base, mark, query = config.text("url").strip().partition("?")
        self.origin = origin_of(base)
        base = base.rstrip("/").removesuffix(path)
        self._url = (
            (base.removesuffix("/v1") if path.startswith("/v1/") else base) + path + mark + query
        )
        self._headers = config.headers({"content-type": "application/json", **headers})
        self._adapted: dict[OutputSchema, Json] = {}
        self._refused: set[OutputSchema] = set()

    @abstractmethod
    def body_of(self, call: PromptCall, *, streams: bool) -> dict[str, Json]: ...

    @abstractmethod
    def assembly(self) -> Assembly: ...

    def can_mend(self, body: dict[str, Json], complaint: str) -> bool:
        """Learn from a 400. Says whether the next request will differ from this one."""
        return False

    def takes_natively(self, schema: OutputSchema) -> bool:
        return schema not in self._refused

    def adapted(self, schema: OutputSchema) -> Json:
        if schema not in self._adapted:
            self._adapted[schema] = adapt(schema.document, self.subset)
        return self._adapted[schema]

    async def ask(self, call: PromptCall, reply: Reply) -> Answer:
        settings = self.config.settings
        streams = settings.get("stream", (call.spec.max_tokens or 0) > _STREAM_ABOVE_TOKENS)
        body = self.body_of(call, streams=streams)
        request = Request("POST", self._url, self._headers, dumps(body))
        assembly = self.assembly()
        reply.usage = Usage()
        try:
            if streams:
                response = await self._stream(request, assembly)
            else:
                response = await self.services.http.transport.fetch(request)
            if response and response.status >= 300:
                raise self._rejection(response, call, body)
            if response and "event-stream" in response.headers.get("content-type", ""):
                parser = EventParser()
                self._take_events(parser.feed(response.body) + parser.finish(), assembly)
            elif response:
                assembly.take_whole(self._parse(response.text))
            return Answer(assembly.text())
        except (KeyError, IndexError, TypeError, AttributeError):
            raise self._unreadable("its JSON is not in the shape of this API") from None
        except PartialReplyError as error:
            reply.response = self.services.scratch.text_of(error.text.encode(errors="replace"))
            raise
        finally:
            reply.usage = self._priced(assembly.usage or Usage())

    async def _stream(self, request: Request, assembly: Assembly) -> Response | None:
        """Returns the response if it turns out to be no stream."""
        async with self.services.http.transport.stream(request) as stream:
            if stream.status >= 300 or "event-stream" not in stream.headers.get("content-type", ""):
                return await stream.read()
            parser = EventParser()
            async for chunk in stream.chunks:
                if self._take_events(parser.feed(chunk), assembly):
                    return None
            self._take_events(parser.finish(), assembly)
        return None

    def _take_events(self, events: list[str], assembly: Assembly) -> bool:
        """Says whether the stream has announced its end."""
        for data in events:
            if data.strip() == "[DONE]":
                return True
            if data.strip():
                assembly.take_event(self._parse(data))
        return False

    def _parse(self, text: str) -> Json:
        try:
            body = parse_json(text)
        except ValueError:
            raise self._unreadable(
                f"it is not JSON: {self.services.secrets.excerpt(text, 200)}"
            ) from None
        if isinstance(body, list) and body:
            body = body[0]
        if error := body.get("error"):
            # The status line went out before the fault, so the fault's own code stands in for it.
            code = error.get("code") if isinstance(error, dict) else None
            status = (
                code if isinstance(code, int) and 400 <= code < 600 else _status_of(to_text(error))
            )
            raise self._classify(
                Response(status, {}, text.encode(errors="replace")), "reported an error"
            )
        return body

    def _unreadable(self, why: str) -> StepError:
        return StepError(
            Code.BAD_REPLY, f"the reply of {self.origin} cannot be read: {why}", transient=True
        )

    def _rejection(self, response: Response, call: PromptCall, body: dict[str, Json]) -> StepError:
        error = self._classify(response, f"answered {response.status}")
        if response.status in (400, 422, 501) and error.failure.code is Code.HTTP_STATUS:
            complaint = response.text.lower()
            was_native = call.schema and body.keys() - self.config.settings.get("params", {}) & set(
                _SCHEMA_WORDS
            )
            if call.schema and was_native and any(word in complaint for word in _SCHEMA_WORDS):
                self._refused.add(call.schema)
                error.free_retry = True
            else:
                error.free_retry = self.can_mend(body, complaint)
        return error

    def _classify(self, response: Response, what: str) -> StepError:
        said = self.services.secrets.excerpt(_message_in(response.text))
        message, lower = f"{self.origin} {what}: {said}".removesuffix(": "), response.text.lower()
        if response.status == 402 or (
            response.status < 500 and any(word in lower for word in _QUOTA_WORDS)
        ):
            return StepError(Code.QUOTA, f"the quota of '{self.config.name}' is used up: {message}")
        if response.status in (400, 403) and any(word in lower for word in _REFUSAL_WORDS):
            return StepError(Code.REFUSED, message)
        if response.status in (401, 403) or (
            response.status == 400 and "api key not valid" in lower
        ):
            lacking = "was rejected" if self.config.key else "is missing (set `api_key_env`)"
            return StepError(Code.AUTH, f"the key of '{self.config.name}' {lacking}: {message}")
        advice = {"true": True, "false": False}.get(response.headers.get("x-should-retry", ""))
        return status_error(response, message, transient=advice)

    def _priced(self, usage: Usage) -> Usage:
        price = self.config.settings.get("price")
        if not price or usage.input_tokens is None or usage.output_tokens is None:
            return usage
        cost = (usage.input_tokens * price["input"] + usage.output_tokens * price["output"]) / 1e6
        return Usage(usage.input_tokens, usage.output_tokens, round(cost, 10))


class PartialReplyError(StepError):
    """The reply is unusable, but it was paid for, so the result keeps it."""

    def __init__(self, code: Code, message: str, text: str) -> None:
        super().__init__(code, message)
        self.text = text


def truncated(text: str) -> StepError:
    return PartialReplyError(
        Code.TRUNCATED, "the reply was cut off at the token limit; raise `max_tokens`", text
    )


def cut_short() -> StepError:
    return StepError(Code.CONNECTION, "the stream ended before the reply did", transient=True)


def count(usage: Json, name: str) -> int | None:
    value = usage.get(name) if isinstance(usage, dict) else None
    return int(value) if isinstance(value, int | float) and value >= 0 else None


def _status_of(error: str) -> int:
    hints = {
        "rate_limit": 429,
        "quota": 429,
        "billing": 402,
        "authentication": 401,
        "invalid_request": 400,
    }
    return next((status for word, status in hints.items() if word in error), 500)


def _message_in(text: str) -> str:
    try:
        body = parse_json(text)
        error = (body[0] if isinstance(body, list) else body)["error"]
        return to_text(error["message"] if isinstance(error, dict) else error)
    except (ValueError, LookupError, TypeError):
        return text
