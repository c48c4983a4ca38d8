"""What every prompt runner shares: conversations, structured replies, and the second ask."""

import base64
import hashlib
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence

from msgspec import Struct

from ci_parallel.core.errors import Code, StepError, TemplateError, split_hint
from ci_parallel.core.events import Notice
from ci_parallel.core.files import Files
from ci_parallel.core.results import AttemptOutput, Conversation
from ci_parallel.core.schemas.output import OutputSchema
from ci_parallel.core.structs import replace
from ci_parallel.core.text import to_utf8, whole
from ci_parallel.core.usage import Forecast, Usage
from ci_parallel.core.values import Json, describe, to_text
from ci_parallel.plan.jobs import Job, PreparedJob
from ci_parallel.plan.specs import PromptSpec
from ci_parallel.runners.prompt.errors import (
    check_thinking_ends,
    empty_reply_error,
    without_thinking,
)
from ci_parallel.runners.prompt.structured import find_output
from ci_parallel.runners.prompt.usage import estimate_tokens, priced
from ci_parallel.runners.services import Config, Services
from ci_parallel.runners.shell.process import Execution
from ci_parallel.system.git.status import FileTimes
from ci_parallel.templates.template import render_list

# What a chat template adds around the conversation, and around each message.
_PER_PROMPT = 10
_PER_MESSAGE = 5

# The estimate of the input can be too low, most of all for code.
_INPUT_MARGIN = 1.5
# Guesses, which give way to what the step's calls turn out to use.
_ADDED_BY_SERVER_TOKENS = 1000
_ATTACHMENT_TOKENS = 8192
_UNCAPPED_REPLY_TOKENS = 8192
_AGENT = Usage(200_000, 10_000, 1.0)

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "application/pdf": re.compile(rb"\s*%PDF-"),
}
_BASE64 = re.compile(r"(?<=base64,)[A-Za-z0-9+/=\\]+|[A-Za-z0-9+/]{200,}=*")

Message = dict[str, Json]


def estimate_input(prompt: "PreparedPrompt") -> int:
    texts = [prompt.system or "", *(message["content"] for message in prompt.messages)]
    if prompt.schema:
        texts.append(to_text(prompt.schema.document))
    return _PER_PROMPT + sum(_PER_MESSAGE + estimate_tokens(text) for text in texts)


# What a prompt counts for in a budget, before it is sent and if its runner reports no usage.


def forecast_of_call(input_tokens: int, cap: int | None, attachments: int, price: Json) -> Forecast:
    known = Usage(round(input_tokens * _INPUT_MARGIN), cap or 0)
    unknown_input = _ADDED_BY_SERVER_TOKENS + attachments * _ATTACHMENT_TOKENS
    guessed = Usage(unknown_input, 0 if cap else _UNCAPPED_REPLY_TOKENS)
    return Forecast(priced(known, price), priced(guessed, price))


def with_estimates(reported: Usage, estimate: Usage, price: Json) -> Usage:
    """A gateway that does not count reports 0, which no real call can use."""
    input_tokens = reported.input_tokens or estimate.input_tokens
    output_tokens = reported.output_tokens or estimate.output_tokens
    usage = replace(reported, input_tokens=input_tokens, output_tokens=output_tokens)
    has_only_cost = reported.cost_usd and not reported.tokens
    return usage if has_only_cost else priced(usage, price)


def forecast_of_agent(input_tokens: int, price: Json) -> Forecast:
    """An agent takes as many turns as it likes, and sends the whole conversation in each."""
    return Forecast(priced(Usage(input_tokens, 0), price), priced(_AGENT, price))


# `attach`: images and PDFs. A message holds only their paths and digests, until it is sent.


class Attachment(Struct, frozen=True):
    name: str
    media_type: str
    base64: str

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


def describe_files(paths: Sequence[Json], files: Files) -> list[Json]:
    """For the request, and so for the log and the fingerprint. Raises StepError."""
    described = []
    for path in map(to_text, paths):
        data = files.read_bytes(path)
        media_type = next((name for name, start in _SIGNATURES.items() if start.match(data)), None)
        if media_type is None:
            raise TemplateError(
                f"attach: {describe(path)} is no PNG, JPEG, GIF, WebP or PDF; "
                "put a text file into the prompt with `| read`"
            )
        described.append({"path": path, "media_type": media_type, "sha256": _digest(data)})
    return described


def with_attachments(
    messages: Sequence[dict[str, Json]],
    files: Files,
    text_part: Callable[[str], Json],
    file_part: Callable[[Attachment], Json],
) -> list[dict[str, Json]]:
    """The messages as an API takes them, given how it writes each part. Raises StepError."""
    written = list(messages)
    for at, message in enumerate(messages):
        if "attachments" in message:
            attached = [file_part(_load(one, files)) for one in message["attachments"]]
            # Models answer better with the files before the question.
            content = [*attached, text_part(message["content"])]
            written[at] = {"role": message["role"], "content": content}
    return written


def without_base64(text: str) -> str:
    """A server's error may quote the request."""
    return _BASE64.sub("…", text)


def _load(described: Json, files: Files) -> Attachment:
    path = described["path"]
    data = files.read_bytes(path)
    if _digest(data) != described["sha256"]:
        raise TemplateError(f"attach: {describe(path)} has changed since it was first attached")
    name = posixpath.basename(path)
    return Attachment(name, described["media_type"], base64.b64encode(data).decode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()


# What every prompt runner shares: conversations, structured replies, and the second ask.


class Answer(Struct, frozen=True):
    text: str
    # The agent's own name for the conversation so far.
    handle: str | None = None
    # Files changed while the agent worked, so it may have nothing to say.
    has_edits: bool = False


class PromptRunner(ABC):
    # True where a prompt is only a question, so that asking twice does no harm.
    pure = False
    reports_usage = True

    def __init__(self, config: Config, services: Services) -> None:
        self.config = config
        self.services = services
        self._warnings: set[str] = set()

    def prepare(self, job: Job) -> PreparedJob:
        return PreparedPrompt(job, self)

    def cap_of(self, prepared: "PreparedPrompt") -> int | None:
        """The most tokens that the reply may have, if the plan says."""
        return None

    def check_stored(self, prepared: "PreparedPrompt", attempt: AttemptOutput) -> None:  # noqa: B027
        """Raises StepError for a stored answer that would not be accepted as a new reply."""

    def warn_once(self, message: str) -> None:
        if message not in self._warnings:
            self._warnings.add(message)
            self.services.emit(Notice(message, True))

    @abstractmethod
    async def ask(self, prepared: "PreparedPrompt", attempt: AttemptOutput) -> Answer:
        """Raises StepError. Sets `attempt.usage` as soon as it can: a failure costs too."""


class PreparedPrompt(PreparedJob):
    paid = True
    default_timeout = 600.0
    handle: str | None = None
    # Only the list that a conversation belongs to may add to the agent's own copy of it.
    may_extend = False
    # An earlier attempt may still be at work, so another must not be sent.
    in_doubt = False
    # Set by a runner that handed the schema to the provider, instead of putting it in the prompt.
    schema_was_sent = False
    # Set by a runner that had the provider answer under a changed schema.
    schema_was_adapted = False
    # Set by a runner whose agent works in the workspace.
    files_before: FileTimes | None = None
    execution: Execution | None = None
    _asked_again = False

    def __init__(self, job: Job, runner: PromptRunner) -> None:
        spec: PromptSpec = job.spec.details
        names, name = job.scope.names, runner.config.name
        self.job = job
        self.runner = runner
        self.spec = spec
        self.schema: OutputSchema | None = job.step.schema
        self.pure = runner.pure
        self.default_retries = 3 if runner.pure else 0
        self.system = spec.system.text(names) if spec.system else None
        self.model = spec.model.text(names) if spec.model else runner.config.text("model")
        self.messages: list[Message] = [{"role": "user", "content": spec.text.text(names)}]

        request: dict[str, Json] = {"runner": name, "prompt": self.messages[0]["content"]}
        if spec.attach and (paths := render_list(spec.attach, names)):
            attachments = describe_files(paths, job.scope.files)
            self.messages[0]["attachments"] = request["attachments"] = attachments
        if job.spec.in_place_of:
            request["in_place_of"] = job.spec.in_place_of
        if spec.recalls and (earlier := job.scope.conversations.get(job.spec.in_place_of or name)):
            history = [one for one in earlier.messages if one["role"] != "system"]
            self.messages[:0] = request["history"] = history
            if self.system is None and earlier.messages[0]["role"] == "system":
                self.system = earlier.messages[0]["content"]
            self.handle = earlier.handle if earlier.handle_of == name else None
            self.may_extend = spec.continues and earlier.runner in job.scope.own_conversations
        if self.system is not None:
            request["system"] = self.system
        if self.model:
            request["model"] = self.model
        if spec.max_tokens is not None:
            request["max_tokens"] = spec.max_tokens
        if spec.temperature is not None:
            request["temperature"] = spec.temperature
        super().__init__(request, (runner.config.limit,))
        self.cap = runner.cap_of(self)

    async def run(self, attempt: AttemptOutput) -> None:
        answer = await self.runner.ask(self, attempt)
        text, handle = without_thinking(answer.text), answer.handle
        store = self.runner.services.scratch.text_of
        if not text.strip():
            attempt.response = store(to_utf8(answer.text))
            check_thinking_ends(answer.text)
            if not (self.schema or (answer.has_edits and not self.job.scope.is_saved)):
                raise empty_reply_error()
        attempt.response = store(to_utf8(text))
        if self.schema:
            try:
                output, is_verbatim = find_output(text, self.schema, self.schema_was_adapted)
            except StepError as mismatch:
                raise self._ask_again(text, handle, mismatch) from None
            attempt.given_output = (output,)
            if not is_verbatim:
                attempt.response = store(to_utf8(to_text(output)))
        self.keep_conversation(attempt, handle)

    def restore(self, attempt: AttemptOutput) -> None:
        """Holds an answer that an earlier release stored to the same rules as a new reply."""
        stored = whole(attempt.response or "")
        text = without_thinking(stored)
        try:
            if not (text.strip() or self.schema):
                raise empty_reply_error()
            self.runner.check_stored(self, attempt)
        except StepError as error:
            raise StepError(*error.failure, free_retry=True) from None
        # With the text as it was stored, so that the stored answers of later turns still match.
        self.keep_conversation(attempt)
        if text != stored:
            attempt.response = self.runner.services.scratch.text_of(to_utf8(text))
            attempt.given_output = attempt.given_output if self.schema else None

    def forecast(self) -> Forecast:
        runner, price = self.runner, self.runner.config.settings.get("price")
        if runner.reports_usage and not runner.pure:
            return forecast_of_agent(estimate_input(self), price)
        attachments = sum(len(message.get("attachments", ())) for message in self.messages)
        return forecast_of_call(estimate_input(self), self.cap, attachments, price)

    def usage_with_estimates(self, attempt: AttemptOutput) -> Usage:
        config, reported = self.runner.config, attempt.usage or Usage()
        if reported.input_tokens and reported.output_tokens:
            return reported
        estimate = Usage(estimate_input(self), estimate_tokens(whole(attempt.response or "")))
        return with_estimates(reported, estimate, config.settings.get("price"))

    def keep_conversation(self, attempt: AttemptOutput, handle: str | None = None) -> None:
        if self.job.spec.shares_conversation:
            attempt.conversation = Conversation.after(
                self.request, whole(attempt.response or ""), handle
            )

    def with_schema_in_prompt(self) -> list[Message]:
        """The messages, for a provider that cannot be handed the schema itself."""
        if self.schema is None or self._asked_again:
            return self.messages
        *earlier, last = self.messages
        return [*earlier, {**last, "content": f"{last['content']}\n\n{_demand(self.schema)}"}]

    @property
    def may_go_on(self) -> bool:
        """Whether a later prompt, or a repair of the reply, may continue the conversation."""
        return bool(self.job.spec.shares_conversation or self.schema)

    def as_one_text(self, *, remembers: bool, with_system: bool = True) -> str:
        """For an agent that takes a single text. Unless it remembers, with the history."""
        *earlier, last = self.with_schema_in_prompt()
        is_system_due = with_system and (self.spec.system or not remembers)
        parts = [self.system] if self.system and is_system_due else []
        if earlier and not remembers:
            turns = [f"<{one['role']}>\n{one['content']}\n</{one['role']}>" for one in earlier]
            parts += ["The conversation so far:", *turns, "The next message, to which you reply:"]
        return "\n\n".join([*parts, last["content"]])

    def _ask_again(self, text: str, handle: str | None, mismatch: StepError) -> StepError:
        if not self._asked_again and self.schema and mismatch.failure.code is Code.SCHEMA_MISMATCH:
            self._asked_again = mismatch.free_retry = True
            self.handle, self.may_extend = handle, True
            problem, _ = split_hint(str(mismatch))
            correction = f"That reply cannot be used: {problem}.\n\n{_demand(self.schema)}"
            self.messages = [
                *self.messages,
                {"role": "assistant", "content": text if text.strip() else "(nothing)"},
                {"role": "user", "content": correction},
            ]
        return mismatch


def _demand(schema: OutputSchema) -> str:
    return f"Reply with only JSON that matches this JSON Schema:\n{to_text(schema.document)}"
