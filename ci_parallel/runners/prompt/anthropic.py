"""Anthropic's Messages API."""

from ci_parallel.core.results import Usage
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.prompt.base import PreparedPrompt
from ci_parallel.runners.prompt.models import MODEL_TYPE, ModelRunner
from ci_parallel.runners.prompt.provider_schemas import ANTHROPIC
from ci_parallel.runners.prompt.usage import count, count_all
from ci_parallel.runners.services import Config, Services
from ci_parallel.system.http.sse import join_chunks

RUNNER_TYPE = MODEL_TYPE

# The version that gateways know, and the last that takes `temperature`. `headers` can replace it.
_VERSION = "2023-06-01"
# The API has no default of its own.
_MAX_TOKENS = 8192
_INPUT_COUNTS = ("input_tokens", "cache_creation_input_tokens", "cache_read_input_tokens")


class AnthropicRunner(ModelRunner):
    subset = ANTHROPIC

    def __init__(self, config: Config, services: Services) -> None:
        headers = {
            "anthropic-version": _VERSION,
            **({"x-api-key": config.key} if config.key else {}),
        }
        super().__init__(config, services, "/v1/messages", headers)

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
        body["messages"] = prepared.messages if adapted else prepared.with_schema_in_prompt()
        options = {
            "system": prepared.system,
            "max_tokens": prepared.spec.max_tokens,
            "temperature": prepared.spec.temperature,
        }
        body.update({name: value for name, value in options.items() if value is not None})
        if streams:
            body["stream"] = True
        return body

    def assembly(self) -> "_Message":
        return _Message()


def create(config: Config, services: Services) -> AnthropicRunner:
    return AnthropicRunner(config, services)


def usage_of(counts: Json) -> Usage:
    """Cached input is counted apart from the rest, and is input all the same."""
    return Usage(count_all(counts, *_INPUT_COUNTS), count(counts, "output_tokens"))


class _Message:
    def __init__(self) -> None:
        self._pieces: list[str] = []
        self._counts: dict[str, Json] = {}
        self.finish_reason: str | None = None

    @property
    def usage(self) -> Usage:
        return usage_of(self._counts)

    @property
    def text(self) -> str | None:
        return join_chunks(self._pieces) if self._pieces else None

    def take_whole(self, body: Json) -> None:
        self._take_counts(body)
        self._pieces += [block["text"] for block in body["content"] if block["type"] == "text"]
        self.finish_reason = to_text(body.get("stop_reason") or "end_turn")

    def take_event(self, event: Json) -> None:
        kind = event.get("type")
        if kind == "message_start":
            self._take_counts(event["message"])
        elif kind == "content_block_start" and event["content_block"]["type"] == "text":
            self._pieces.append(event["content_block"].get("text", ""))
        elif kind == "content_block_delta" and event["delta"]["type"] == "text_delta":
            self._pieces.append(event["delta"]["text"])
        elif kind == "message_delta":
            self._take_counts(event)
            if reason := event["delta"].get("stop_reason"):
                self.finish_reason = to_text(reason)

    def _take_counts(self, holder: Json) -> None:
        """Each report is cumulative, and leaves out what has not changed."""
        if isinstance(counts := holder.get("usage"), dict):
            self._counts |= {name: value for name, value in counts.items() if value is not None}
