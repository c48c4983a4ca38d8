"""Anthropic's Messages API."""

from ci_parallel.core.attempts import Usage
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.prompt.base import Attachment, PreparedPrompt, with_attachments
from ci_parallel.runners.prompt.errors import NO_REASON
from ci_parallel.runners.prompt.models import MODEL_TYPE, CacheMarks, ModelRunner
from ci_parallel.runners.prompt.provider_schemas import ANTHROPIC
from ci_parallel.runners.prompt.usage import ONE_HOUR_SURCHARGE, count, count_all, surcharge_tokens
from ci_parallel.runners.services import Config, Services
from ci_parallel.system.http.messages import join_chunks

RUNNER_TYPE = replace(MODEL_TYPE, provider="anthropic")

# Gateways know this version, and it is the last that takes `temperature`. `headers` can replace it.
_VERSION = "2023-06-01"
# The API requires `max_tokens`, and has no default of its own.
_MAX_TOKENS = 8192
_INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class AnthropicRunner(ModelRunner):
    subset = ANTHROPIC

    def __init__(self, config: Config, services: Services) -> None:
        headers = {"anthropic-version": _VERSION}
        if config.is_key_found and config.text("api_key_env") == "ANTHROPIC_AUTH_TOKEN":
            headers |= config.bearer
        elif config.key:
            headers["x-api-key"] = config.key
        super().__init__(config, services, "/v1/messages", headers)
        self._marks = CacheMarks()

    def body_of(self, prepared: PreparedPrompt, *, streams: bool) -> dict[str, Json]:
        body = {
            "model": prepared.model,
            "max_tokens": _MAX_TOKENS,
            **self.config.settings.get("params", {}),
        }
        adapted = (
            prepared.schema
            and self.takes_natively(prepared.schema)
            and self.adapted(prepared.schema)
        )
        prepared.schema_was_sent = prepared.schema_was_adapted = bool(adapted)
        if adapted:
            output_format = {"type": "json_schema", "schema": adapted}
            body["output_config"] = {**body.get("output_config", {}), "format": output_format}
        messages = prepared.messages if adapted else prepared.with_schema_in_prompt()
        files = prepared.job.scope.files
        body["messages"] = with_attachments(messages, files, _text_part, _file_part)
        options = {
            "system": self._system_of(prepared),
            "max_tokens": prepared.spec.max_tokens,
            "temperature": prepared.spec.temperature,
        }
        body.update({name: value for name, value in options.items() if value is not None})
        if streams:
            body["stream"] = True
        return body

    def cap_of(self, prepared: PreparedPrompt) -> int:
        return super().cap_of(prepared) or _MAX_TOKENS

    def can_correct(self, body: dict[str, Json], complaint: str) -> bool:
        """A gateway may know nothing of caching, or take only a string as `system`."""
        is_marked = isinstance(body.get("system"), list) and self._rejects_cache(complaint)
        self._marks.are_rejected |= is_marked
        return is_marked

    def assembly(self) -> "_MessageAssembly":
        return _MessageAssembly()

    def _rejects_cache(self, complaint: str) -> bool:
        is_ours = "system" not in self.config.settings.get("params", {})
        return is_ours and ("cache_control" in complaint or "system" in complaint)

    def _system_of(self, prepared: PreparedPrompt) -> Json:
        if prepared.system and self._marks.should_mark(prepared):
            return [{**_text_part(prepared.system), "cache_control": {"type": "ephemeral"}}]
        return prepared.system


create = AnthropicRunner


def usage_of(counts: Json) -> Usage:
    """Reads a `usage` object. The API counts cached input apart, so it is added to the input."""
    lifetimes = counts.get("cache_creation") if isinstance(counts, dict) else None
    return Usage(
        input_tokens=count_all(counts, *_INPUT_COUNTS),
        output_tokens=count(counts, "output_tokens"),
        cache_read_tokens=count(counts, "cache_read_input_tokens"),
        surcharge_tokens=surcharge_tokens(
            count(counts, "cache_creation_input_tokens"),
            count(lifetimes, "ephemeral_1h_input_tokens"),
            ONE_HOUR_SURCHARGE,
        ),
    )


def _text_part(text: str) -> Json:
    return {"type": "text", "text": text}


def _file_part(file: Attachment) -> Json:
    source = {"type": "base64", "media_type": file.media_type, "data": file.base64}
    return {"type": "image" if file.is_image else "document", "source": source}


class _MessageAssembly:
    def __init__(self) -> None:
        self._pieces: list[str] = []
        self.usage_report: dict[str, Json] = {}
        self.finish_reason: str | None = None

    @property
    def usage(self) -> Usage:
        return usage_of(self.usage_report)

    @property
    def text(self) -> str | None:
        return join_chunks(self._pieces) if self._pieces else None

    def take_whole(self, body: Json) -> None:
        self._take_usage(body)
        self._pieces += [block["text"] for block in body["content"] if block["type"] == "text"]
        self.finish_reason = to_text(body.get("stop_reason") or NO_REASON)

    def take_event(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "message_start":
            self._take_usage(event["message"])
        elif kind == "content_block_start" and event["content_block"]["type"] == "text":
            self._pieces.append(event["content_block"].get("text", ""))
        elif kind == "content_block_delta" and event["delta"]["type"] == "text_delta":
            self._pieces.append(event["delta"]["text"])
        elif kind == "message_delta":
            self._take_usage(event)
            if reason := event["delta"].get("stop_reason"):
                self.finish_reason = to_text(reason)

    def _take_usage(self, holder: Json) -> None:
        """Merges in a usage report. Each is cumulative, and leaves out what has not changed."""
        if isinstance(counts := holder.get("usage"), dict):
            self.usage_report |= {
                name: value for name, value in counts.items() if value is not None
            }
