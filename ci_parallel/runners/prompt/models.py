"""The base class of the model APIs: one POST, answered whole or streamed, priced by the token."""

from abc import abstractmethod
from collections.abc import Iterator, Mapping
from typing import Protocol

from ci_parallel.core.attempts import AttemptOutput, Usage
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import Kind
from ci_parallel.core.schemas.output import OutputSchema
from ci_parallel.core.shapes import (
    DATA,
    ENDPOINT_SETTINGS,
    FLAG,
    PRICE,
    SCALAR,
    TEXT,
    Field,
    RunnerType,
)
from ci_parallel.core.text import whole
from ci_parallel.core.values import Json, dumps, to_text
from ci_parallel.runners.prompt.base import Answer, PreparedPrompt, PromptRunner, without_base64
from ci_parallel.runners.prompt.errors import (
    Ending,
    PartialReplyError,
    classify,
    ending_of,
    finished_text,
    message_in,
    status_of,
)
from ci_parallel.runners.prompt.provider_schemas import Subset, adapt
from ci_parallel.runners.prompt.usage import count, fewest_tokens, parse_reply, priced
from ci_parallel.runners.services import Config, Services
from ci_parallel.system.http.messages import EventParser, HttpRequest, HttpResponse, origin_of

# The names that providers give to `max_tokens`. A runner's `params` may use any of them.
CAP_NAMES = ("max_completion_tokens", "max_tokens", "max_output_tokens")
# No context window is smaller. A lower count is a placeholder from a gateway that does not count.
_SMALLEST_CONTEXT = 128
# With one of these in `params`, the user has asked the server to shorten the prompt.
_SHORTENING_PARAMS = frozenset({"truncation", "truncate_prompt_tokens", "transforms"})

MODEL_TYPE = RunnerType(
    Kind.PROMPT,
    {
        **ENDPOINT_SETTINGS,
        "model": TEXT,
        "stream": FLAG,
        "params": DATA,
        "price": PRICE,
        "finish_reasons": Field("a list of strings", {"type": "array", "items": SCALAR}, "text"),
    },
    provider="openai",
    options=frozenset({"model", "max_tokens", "temperature", "attach"}),
)

# A reply this long takes minutes, and proxies drop a connection that is silent for so long.
_STREAM_ABOVE_TOKENS = 16_384
_SCHEMA_WORDS = ("response_format", "json_schema", "output_config", "text.format", "schema")
_SCHEMA_FAILED = "schema_enforcement_failed"

# This is in characters. No model caches fewer than 512 tokens.
_SHORTEST_CACHED = 2000
_SAME_FOR_ALL_ITEMS = ("inputs", "github", "run")


class Assembly(Protocol):
    """A reply, put together from its stream's events or from its one body."""

    @property
    def usage(self) -> Usage | None: ...

    @property
    def usage_report(self) -> Json:
        """The usage as the provider sent it."""

    @property
    def text(self) -> str | None:
        """None if the model wrote none, which is not the same as an empty string."""

    @property
    def finish_reason(self) -> str | None:
        """None until the provider has said that the reply is over."""

    def take_event(self, event: Json) -> None: ...

    def take_whole(self, body: Json) -> None: ...


class ModelRunner(PromptRunner):
    """Sends a prompt to a model's API. A subclass writes the request and assembles the reply."""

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
        params = config.settings.get("params", {})
        self._cap_in_params = next(filter(None, (count(params, name) for name in CAP_NAMES)), None)
        self._may_stream = params.get("stream") is not False
        self._may_shorten = any(
            params.get(name) not in (None, "disabled", []) for name in _SHORTENING_PARAMS
        )
        self._finish_reasons = list(map(to_text, config.settings.get("finish_reasons", ())))
        self._adapted: dict[OutputSchema, Json] = {}
        self._rejected: set[OutputSchema] = set()

    @abstractmethod
    def body_of(self, prepared: PreparedPrompt, *, streams: bool) -> dict[str, Json]: ...

    @abstractmethod
    def assembly(self) -> Assembly: ...

    def can_correct(self, body: dict[str, Json], complaint: str) -> bool:
        """Adapts to a rejected request. Returns whether the next request will differ from it."""
        return False

    def error_in(self, body: Json) -> Json:
        """The error that a successful response's body or event holds, if any."""
        return body.get("error")

    def takes_natively(self, schema: OutputSchema) -> bool:
        return schema not in self._rejected

    def adapted(self, schema: OutputSchema) -> Json:
        """The schema in the provider's subset, or None if it does not fit."""
        if schema not in self._adapted:
            self._adapted[schema] = adapt(schema.document, self.subset)
        return self._adapted[schema]

    async def ask(self, prepared: PreparedPrompt, attempt: AttemptOutput) -> Answer:
        streams = self._streams(prepared)
        body = self.body_of(prepared, streams=streams)
        request = HttpRequest("POST", self._url, self._headers, dumps(body))
        assembly = self.assembly()
        try:
            if streams:
                response = await self._stream(request, assembly)
            else:
                response = await self.services.http.transport.fetch(request)
            if response and response.status >= 300:
                raise self._rejection(response, prepared, body)
            if response and "event-stream" in response.headers.get("content-type", ""):
                parser = EventParser()
                self._take_events(parser.feed(response.body) + parser.finish(), assembly)
            elif response:
                assembly.take_whole(self._parse(response.text))
            if assembly.usage and assembly.usage.input_tokens and not self._may_shorten:
                read = _with_cached(assembly.usage.input_tokens, assembly.usage_report)
                _check_whole_prompt_was_read(prepared, read, assembly.text or "")
            return Answer(self._finished_text(assembly, prepared))
        except (KeyError, IndexError, TypeError, AttributeError):
            raise self._unreadable("its JSON is not in the shape of this API") from None
        except PartialReplyError as error:
            attempt.response = self.services.scratch.text_of(error.text.encode(errors="replace"))
            raise
        finally:
            attempt.usage = priced(assembly.usage or Usage(), self.config.settings.get("price"))

    def cap_of(self, prepared: PreparedPrompt) -> int | None:
        return prepared.spec.max_tokens or self._cap_in_params

    def check_stored(self, prepared: PreparedPrompt, attempt: AttemptOutput) -> None:
        """Rejects a stored reply to a prompt that the server had cut short.

        Cached tokens are not stored, so only a count that is the size of a context window counts as
        evidence.
        """
        read = attempt.usage and attempt.usage.input_tokens
        if read and _is_context_size(read) and not self._may_shorten:
            _check_whole_prompt_was_read(prepared, read, whole(attempt.response or ""))

    def _streams(self, prepared: PreparedPrompt) -> bool:
        by_default = self._may_stream and (self.cap_of(prepared) or 0) > _STREAM_ABOVE_TOKENS
        return bool(self.config.settings.get("stream", by_default))

    def _finished_text(self, assembly: Assembly, prepared: PreparedPrompt) -> str:
        reason, text = assembly.finish_reason, assembly.text
        if reason and text is not None and ending_of(reason) is Ending.NORMAL:
            return text
        reason = reason and self.services.secrets.excerpt(reason, 200)
        if reason == _SCHEMA_FAILED and self._stop_sending_schema(prepared):
            message = f"{self.origin} could not enforce output_schema"
            raise StepError(Code.BAD_REPLY, message, free_retry=True)
        return finished_text(text, reason, self._finish_reasons)

    def _stop_sending_schema(self, prepared: PreparedPrompt) -> bool:
        """Puts the schema into later prompts. Returns whether the next request will differ."""
        if prepared.schema and prepared.schema_was_sent:
            self._rejected.add(prepared.schema)
        return prepared.schema_was_sent

    async def _stream(self, request: HttpRequest, assembly: Assembly) -> HttpResponse | None:
        """Feeds the stream to `assembly`, or returns the response if it is not a stream."""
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
        """Feeds the events to `assembly`. Returns whether the stream has announced its end."""
        for data in events:
            if data.strip() == "[DONE]":
                return True
            if data.strip():
                assembly.take_event(self._parse(data))
        return False

    def _parse(self, text: str) -> Json:
        try:
            body = parse_reply(text)
        except ValueError:
            raise self._unreadable(
                f"it is not JSON: {self.services.secrets.excerpt(without_base64(text), 200)}"
            ) from None
        if isinstance(body, list) and body:
            body = body[0]
        if error := self.error_in(body):
            text = text if body.get("error") else to_text({"error": error})
            response = HttpResponse(status_of(error), {}, text.encode(errors="replace"))
            raise self._classify(response, "reported an error")
        return body

    def _unreadable(self, why: str) -> StepError:
        return StepError(
            Code.BAD_REPLY, f"the reply of {self.origin} cannot be read: {why}", transient=True
        )

    def _rejection(
        self, response: HttpResponse, prepared: PreparedPrompt, body: dict[str, Json]
    ) -> StepError:
        error = self._classify(response, f"answered {response.status}")
        if response.status in (400, 422, 501) and error.failure.code is Code.HTTP_STATUS:
            complaint = response.text.lower()
            is_about_schema = any(word in complaint for word in _SCHEMA_WORDS)
            falls_back = is_about_schema and self._stop_sending_schema(prepared)
            error.free_retry = falls_back or self.can_correct(body, complaint)
        return error

    def _classify(self, response: HttpResponse, what: str) -> StepError:
        said = self.services.secrets.excerpt(without_base64(message_in(response.text)))
        return classify(response, f"{self.origin} {what}: {said}".removesuffix(": "), self.config)


class CacheMarks:
    """Chooses the system prompts to mark for a provider's prompt cache."""

    def __init__(self) -> None:
        # Set once a server has rejected a mark. A gateway may know nothing of caching.
        self.are_rejected = False
        # The hashes of the long system prompts that items have sent.
        self._systems: set[int] = set()

    def should_mark(self, prepared: PreparedPrompt) -> bool:
        """Writing to the cache costs extra, so only what other items will read is marked."""
        system, template = prepared.system or "", prepared.spec.system
        has_others = any(len(loop.items) > 1 for loop in prepared.job.scope.loops)
        if self.are_rejected or not has_others or len(system) < _SHORTEST_CACHED:
            return False
        is_fixed = template is None or all(
            path[0] in _SAME_FOR_ALL_ITEMS
            for expression in template.expressions
            for path in expression.paths
        )
        was_sent = hash(system) in self._systems
        self._systems.add(hash(system))
        return is_fixed or was_sent


def _check_whole_prompt_was_read(prompt: PreparedPrompt, read: int, reply: str) -> None:
    """Raises PartialReplyError if the server dropped part of the prompt.

    Ollama does that if its context window is too small. The only sign is the reported count of
    input tokens, so this compares it with the fewest tokens that any tokenizer could make of the
    prompt.
    """
    texts = [prompt.system or "", *(message["content"] for message in prompt.messages)]
    if not _SMALLEST_CONTEXT <= read < sum(map(len, texts)):
        return
    fewest = sum(map(fewest_tokens, texts))
    if read < (fewest if _is_context_size(read) else fewest / 2):
        message = (
            f"the server read only {read:,} tokens of a prompt that has at least {fewest:,}; "
            "shorten the prompt, or raise the server's context length "
            "(for Ollama, OLLAMA_CONTEXT_LENGTH)"
        )
        raise PartialReplyError(Code.TRUNCATED, message, reply)


def _is_context_size(tokens: int) -> bool:
    """Whether the count is a power of two or one less, as that of a prompt cut to fit is."""
    return tokens.bit_count() == 1 or (tokens + 1).bit_count() == 1


def _with_cached(input_tokens: int, report: Json) -> int:
    """Adds the cached tokens, which some gateways report apart and under various names."""
    cached = sum(_cached_counts(report))
    return input_tokens + cached if cached > input_tokens else input_tokens


def _cached_counts(report: Json) -> Iterator[int]:
    for holder in (report, *report.values()) if isinstance(report, dict) else ():
        names = holder if isinstance(holder, dict) else ()
        yield from (count(holder, name) or 0 for name in names if "cache" in name.lower())
