"""Chat Completions, as OpenAI, Azure, Gemini, OpenRouter, Ollama, vLLM and llama.cpp serve it."""

import re
from hashlib import sha256
from typing import TypedDict

from ci_parallel.core.attempts import Usage
from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_bytes
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.prompt.base import Attachment, Message, PreparedPrompt, with_attachments
from ci_parallel.runners.prompt.errors import NO_REASON, Ending, ending_of, is_failure
from ci_parallel.runners.prompt.models import MODEL_TYPE, CacheMarks, ModelRunner
from ci_parallel.runners.prompt.provider_schemas import OPENAI
from ci_parallel.runners.prompt.usage import TWELVE_HOUR_SURCHARGE, cost, count, surcharge_tokens
from ci_parallel.runners.services import Config, Services
from ci_parallel.system.http.messages import join_chunks

RUNNER_TYPE = MODEL_TYPE

_OLD_CAP, _NEW_CAP = "max_tokens", "max_completion_tokens"
_OTHER_GEMINI_FAILURES = ("OTHER", "LANGUAGE")
# From GPT-5.6 on, the cache matches only up to a breakpoint. Older models find any shared prefix.
_NEEDS_BREAKPOINT = re.compile(r"\bgpt-(?:5\.(?:[6-9]|\d\d)|[6-9](?!\d))")
_BREAKPOINT = "prompt_cache_breakpoint"
_ABOUT_THE_MARK = ("cache", "content", "system", "developer")


class OpenAIBase(ModelRunner):
    """What both of OpenAI's APIs share."""

    subset = OPENAI

    def __init__(self, config: Config, services: Services, path: str) -> None:
        super().__init__(config, services, path, config.bearer)
        self._marks = CacheMarks()

    def marked_system(
        self, prepared: PreparedPrompt, body: dict[str, Json], part_type: str
    ) -> list[dict[str, Json]] | None:
        """The system prompt with a cache breakpoint, if it is to be cached. Adds to `body`."""
        system = prepared.system
        if not (
            system
            and _NEEDS_BREAKPOINT.search(prepared.model)
            and self._marks.should_mark(prepared)
        ):
            return None
        body.setdefault("prompt_cache_key", sha256(to_bytes(system)).hexdigest()[:32])
        if not prepared.job.spec.shares_conversation:
            # Otherwise each item would also pay to cache its own prompt, which nothing reads.
            body["prompt_cache_options"] = {
                "mode": "explicit",
                **body.get("prompt_cache_options", {}),
            }
        return [{"type": part_type, "text": system, _BREAKPOINT: {"mode": "explicit"}}]

    def can_correct(self, body: dict[str, Json], complaint: str) -> bool:
        """A gateway may know nothing of caching, or take only a string as the system prompt."""
        parts = (body.get("messages") or body["input"])[0]["content"]
        is_marked = isinstance(parts, list) and _BREAKPOINT in parts[0]
        is_rejected = is_marked and any(word in complaint for word in _ABOUT_THE_MARK)
        self._marks.are_rejected |= is_rejected
        return is_rejected

    def with_schema(self, prepared: PreparedPrompt) -> tuple[list[Message], Json]:
        """Returns the messages and the schema to send, which is None if it is in the prompt."""
        prepared.schema_was_sent = bool(prepared.schema and self.takes_natively(prepared.schema))
        prepared.schema_was_adapted = False
        if not (prepared.schema and prepared.schema_was_sent):
            return prepared.with_schema_in_prompt(), None
        adapted = self.adapted(prepared.schema)
        prepared.schema_was_adapted = adapted is not None
        schema = adapted or prepared.schema.document
        return prepared.messages, {"name": "output", "schema": schema, "strict": bool(adapted)}


class OpenAIRunner(OpenAIBase):
    def __init__(self, config: Config, services: Services) -> None:
        super().__init__(config, services, "/chat/completions")
        # A server that wants the new name says so; one that wants the old ignores the new silently.
        wants_new = self.origin.endswith(("//api.openai.com", ".api.openai.com"))
        self._cap = _NEW_CAP if wants_new else _OLD_CAP

    def body_of(self, prepared: PreparedPrompt, *, streams: bool) -> dict[str, Json]:
        body: dict[str, Json] = {"model": prepared.model, **self.config.settings.get("params", {})}
        messages, schema = self.with_schema(prepared)
        if schema:
            body["response_format"] = {"type": "json_schema", "json_schema": schema}
        messages = with_attachments(messages, prepared.job.scope.files, _text_part, _file_part)
        system = self.marked_system(prepared, body, "text") or prepared.system
        body["messages"] = (
            [{"role": "system", "content": system}, *messages] if system else messages
        )
        if prepared.spec.max_tokens is not None:
            body[self._cap] = prepared.spec.max_tokens
        if prepared.spec.temperature is not None:
            body["temperature"] = prepared.spec.temperature
        if streams:
            body["stream"] = True
            body.setdefault("stream_options", {"include_usage": True})
        return body

    def can_correct(self, body: dict[str, Json], complaint: str) -> bool:
        is_ours = _OLD_CAP in body and _OLD_CAP not in self.config.settings.get("params", {})
        is_rejected = _NEW_CAP in complaint or (
            "unsupported_parameter" in complaint and _OLD_CAP in complaint
        )
        if is_ours and is_rejected:
            self._cap = _NEW_CAP
        return (is_ours and is_rejected) or super().can_correct(body, complaint)

    def assembly(self) -> "_CompletionAssembly":
        return _CompletionAssembly()


create = OpenAIRunner


def with_cache_counts(usage: Usage, details: Json) -> Usage:
    """Adds the cached and cache-written tokens, which both APIs report in the same way."""
    if not isinstance(details, dict):
        return usage
    long_lived = count(details.get("cache_write_tokens_details"), "ttl_12h_tokens")
    surcharge = surcharge_tokens(
        count(details, "cache_write_tokens"), long_lived, TWELVE_HOUR_SURCHARGE
    )
    return replace(
        usage, cache_read_tokens=count(details, "cached_tokens"), surcharge_tokens=surcharge
    )


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _file_part(file: Attachment) -> Json:
    if file.is_image:
        return {"type": "image_url", "image_url": {"url": file.data_url}}
    return {"type": "file", "file": {"filename": file.name, "file_data": file.data_url}}


class _ChatMessage(TypedDict, total=False):
    """A whole message, or a stream's piece of one."""

    # Some servers send a list of typed parts.
    content: str | list[dict[str, str]] | None
    refusal: str | None


class _Choice(TypedDict, total=False):
    index: int | None
    message: _ChatMessage | None
    delta: _ChatMessage | None
    finish_reason: str | None
    native_finish_reason: str | None


class _CompletionAssembly:
    usage: Usage | None = None
    usage_report: Json = None
    finish_reason: str | None = None

    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._refusal: list[str] = []

    @property
    def text(self) -> str | None:
        pieces = self._refusal or self._pieces
        return join_chunks(pieces) if pieces else None

    def take_whole(self, body: Json) -> None:
        self._take_usage(body)
        choice: _Choice = body["choices"][0]
        self._take(choice, choice.get("message") or {})
        self.finish_reason = self.finish_reason or NO_REASON

    def take_event(self, event: Json) -> None:
        self._take_usage(event)
        choices: list[_Choice] = event.get("choices") or []
        for choice in choices:
            if not choice.get("index"):
                self._take(choice, choice.get("delta") or {})

    def _take(self, choice: _Choice, message: _ChatMessage) -> None:
        content = message.get("content")
        if isinstance(content, list):
            self._pieces += [part["text"] for part in content if part.get("type") == "text"]
        elif content is not None:
            self._pieces.append(content)
        if refusal := message.get("refusal"):
            self._refusal.append(refusal)
            self._take_reason("refusal")
        self._take_reason(choice.get("finish_reason"))
        # OpenRouter adds the provider's own reason, which may say more than "stop".
        native = to_text(choice.get("native_finish_reason") or "")
        if is_failure(native) or native.upper() in _OTHER_GEMINI_FAILURES:
            self._take_reason(native)

    def _take_reason(self, reason: str | None) -> None:
        """A later "stop" does not undo a failure, or an unknown reason."""
        if not reason:
            return
        reason, earlier = to_text(reason), self.finish_reason
        if not (earlier and (is_failure(earlier) or ending_of(reason) is Ending.NORMAL)):
            self.finish_reason = reason

    def _take_usage(self, body: Json) -> None:
        if usage := body.get("usage"):
            self.usage_report = usage
            read, written = count(usage, "prompt_tokens"), count(usage, "completion_tokens")
            total = count(usage, "total_tokens")
            # Gemini counts thinking only in the total.
            if read is not None and total is not None and total >= read:
                written = max(written or 0, total - read)
            details = usage.get("prompt_tokens_details") if read else None
            self.usage = with_cache_counts(Usage(read, written, cost(usage, "cost")), details)
