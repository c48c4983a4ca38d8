"""OpenAI's Responses API."""

from ci_parallel.core.attempts import Usage
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.prompt.base import Attachment, PreparedPrompt, with_attachments
from ci_parallel.runners.prompt.errors import NO_REASON, is_failure
from ci_parallel.runners.prompt.models import MODEL_TYPE
from ci_parallel.runners.prompt.openai import OpenAIBase, with_cache_counts
from ci_parallel.runners.prompt.usage import cost, count
from ci_parallel.runners.services import Config, Services

RUNNER_TYPE = MODEL_TYPE

_LAST_EVENTS = ("response.completed", "response.incomplete", "response.failed")


class ResponsesRunner(OpenAIBase):
    def __init__(self, config: Config, services: Services) -> None:
        super().__init__(config, services, "/responses")

    def body_of(self, prepared: PreparedPrompt, *, streams: bool) -> dict[str, Json]:
        # By default the provider would keep the prompt and the reply for at least 30 days.
        body = {"model": prepared.model, "store": False, **self.config.settings.get("params", {})}
        messages, schema = self.with_schema(prepared)
        if schema:
            body["text"] = {**body.get("text", {}), "format": {"type": "json_schema", **schema}}
        messages = with_attachments(messages, prepared.job.scope.files, _text_part, _file_part)
        # `instructions` cannot hold a cache breakpoint.
        marked = self.marked_system(prepared, body, "input_text")
        options = {
            "input": [{"role": "developer", "content": marked}, *messages] if marked else messages,
            "instructions": None if marked else prepared.system,
            "max_output_tokens": prepared.spec.max_tokens,
            "temperature": prepared.spec.temperature,
            "stream": streams or None,
        }
        return body | {name: value for name, value in options.items() if value is not None}

    def assembly(self) -> "_ResponseAssembly":
        return _ResponseAssembly()

    def error_in(self, body: Json) -> Json:
        """In a stream, an error is an event of its own, or lies within the last event."""
        if body.get("type") == "error":
            return body.get("error") or body
        return (body.get("response") or body).get("error")


create = ResponsesRunner


def _text_part(text: str) -> Json:
    return {"type": "input_text", "text": text}


def _file_part(file: Attachment) -> Json:
    if file.is_image:
        return {"type": "input_image", "image_url": file.data_url, "detail": "auto"}
    return {"type": "input_file", "filename": file.name, "file_data": file.data_url}


class _ResponseAssembly:
    """A stream's last event holds the whole response, so the deltas are not needed."""

    usage: Usage | None = None
    usage_report: Json = None
    text: str | None = None
    finish_reason: str | None = None

    def take_event(self, event: Json) -> None:
        if event.get("type") in _LAST_EVENTS:
            self.take_whole(event["response"])

    def take_whole(self, body: Json) -> None:
        if usage := body.get("usage"):
            self.usage_report = usage
            totals = Usage(
                count(usage, "input_tokens"), count(usage, "output_tokens"), cost(usage, "cost")
            )
            self.usage = with_cache_counts(totals, usage.get("input_tokens_details"))
        messages = [item for item in body["output"] if item["type"] == "message"]
        answers = [item for item in messages if item.get("phase") != "commentary"]
        parts = [part for item in answers for part in item["content"]]
        refusals = [part["refusal"] for part in parts if part["type"] == "refusal"]
        texts = refusals or [part["text"] for part in parts if part["type"] == "output_text"]
        self.text = "".join(texts) if texts else None
        self.finish_reason = "refusal" if refusals else _reason_of(body)


def _reason_of(body: Json) -> str:
    """The finish reason. Any status but `completed` is a failure, whatever reason comes with it."""
    status = body.get("status") or NO_REASON
    # Ollama calls a reply completed even if the cap has cut it off.
    cap = count(body, "max_output_tokens")
    is_over = status in ("completed", NO_REASON)
    if is_over and cap and (count(body.get("usage"), "output_tokens") or 0) >= cap:
        return "max_output_tokens"
    if is_over:
        return to_text(status)
    reason = to_text((body.get("incomplete_details") or {}).get("reason") or status)
    return reason if is_failure(reason) else f"incomplete: {reason}"
