"""What the model APIs share: one POST, answered whole or streamed, priced by the token."""

from abc import abstractmethod
from collections.abc import Mapping
from typing import Protocol

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.results import AttemptOutput, Kind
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
from ci_parallel.core.usage import Usage
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.prompt.attachments import without_base64
from ci_parallel.runners.prompt.base import Answer, PreparedPrompt, PromptRunner
from ci_parallel.runners.prompt.context_window import (
    SHORTENING_PARAMS,
    check_whole_prompt_was_read,
    is_context_size,
    with_cached,
)
from ci_parallel.runners.prompt.endings import Ending, PartialReplyError, ending_of, finished_text
from ci_parallel.runners.prompt.provider_errors import classify, message_in, status_of
from ci_parallel.runners.prompt.provider_schemas import Subset, adapt
from ci_parallel.runners.prompt.usage import count, parse_reply, priced
from ci_parallel.runners.services import Config, Services
from ci_parallel.runners.similar import CAP_NAMES
from ci_parallel.system.http.client import HttpRequest, HttpResponse, origin_of
from ci_parallel.system.http.sse import EventParser
from ci_parallel.system.jsonio import dumps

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
    required=("url",),
    options=frozenset({"model", "max_tokens", "temperature", "attach"}),
)

# A reply this long takes minutes, and proxies drop a connection that is silent for so long.
_STREAM_ABOVE_TOKENS = 16_384
_SCHEMA_WORDS = ("response_format", "json_schema", "output_config", "text.format", "schema")
_SCHEMA_FAILED = "schema_enforcement_failed"


class Assembly(Protocol):
    """A reply, put together from its stream's events or from its one body."""

    @property
    def usage(self) -> Usage | None: ...

    @property
    def usage_report(self) -> Json:
        """As the provider sent it."""

    @property
    def text(self) -> str | None:
        """None if the model wrote none, which is not the same as an empty string."""

    @property
    def finish_reason(self) -> str | None:
        """None until the provider has said that the reply is over."""

    def take_event(self, event: Json) -> None: ...

    def take_whole(self, body: Json) -> None: ...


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
        params = config.settings.get("params", {})
        self._cap_in_params = next(filter(None, (count(params, one) for one in CAP_NAMES)), None)
        self._may_stream = params.get("stream") is not False
        self._may_shorten = any(
            params.get(name) not in (None, "disabled", []) for name in SHORTENING_PARAMS
        )
        self._finish_reasons = list(map(to_text, config.settings.get("finish_reasons", ())))
        self._adapted: dict[OutputSchema, Json] = {}
        self._rejected: set[OutputSchema] = set()

    @abstractmethod
    def body_of(self, prepared: PreparedPrompt, *, streams: bool) -> dict[str, Json]: ...

    @abstractmethod
    def assembly(self) -> Assembly: ...

    def can_correct(self, body: dict[str, Json], complaint: str) -> bool:
        """Learn from a 400. Says whether the next request will differ from this one."""
        return False

    def error_in(self, body: Json) -> Json:
        return body.get("error")

    def takes_natively(self, schema: OutputSchema) -> bool:
        return schema not in self._rejected

    def adapted(self, schema: OutputSchema) -> Json:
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
                read = with_cached(assembly.usage.input_tokens, assembly.usage_report)
                check_whole_prompt_was_read(prepared, read, assembly.text or "")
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
        """The cached tokens are not stored, so only a count that is a context's size is a sign."""
        read = attempt.usage and attempt.usage.input_tokens
        if read and is_context_size(read) and not self._may_shorten:
            check_whole_prompt_was_read(prepared, read, whole(attempt.response or ""))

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
        """From now on it goes into the prompt. Says whether the next request will differ."""
        if prepared.schema and prepared.schema_was_sent:
            self._rejected.add(prepared.schema)
        return prepared.schema_was_sent

    async def _stream(self, request: HttpRequest, assembly: Assembly) -> HttpResponse | None:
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
