"""What every prompt runner shares: conversations, structured replies, forecasts, attachments."""

import base64
import hashlib
import posixpath
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import chain
from typing import TypedDict

from msgspec import Struct

from ci_parallel.core.attempts import AttemptOutput, Conversation, Forecast, LogPart, Usage
from ci_parallel.core.errors import Code, StepError, TemplateError, split_hint
from ci_parallel.core.events import Notice
from ci_parallel.core.files import Files
from ci_parallel.core.schemas.output import OutputSchema
from ci_parallel.core.structs import replace
from ci_parallel.core.text import chunks_of, is_long, to_utf8, whole
from ci_parallel.core.values import Json, describe, to_text
from ci_parallel.plan.jobs import Job, PreparedJob
from ci_parallel.plan.specs import PromptSpec
from ci_parallel.runners.prompt.errors import (
    check_thinking_ends,
    empty_reply_error,
    without_thinking,
)
from ci_parallel.runners.prompt.structured import find_output
from ci_parallel.runners.prompt.usage import Price, estimate_tokens, priced
from ci_parallel.runners.services import Config, Services
from ci_parallel.runners.shell.process import Execution
from ci_parallel.system.git.status import FileTimes
from ci_parallel.system.logs import NEXT_ATTEMPT
from ci_parallel.system.redaction import redacted
from ci_parallel.templates.template import render_list

# What a chat template adds around the conversation, and around each message.
_TOKENS_PER_PROMPT = 10
_TOKENS_PER_MESSAGE = 5

# The estimate of the input can be too low, most of all for code.
_INPUT_MARGIN = 1.5
# These are guesses. A budget replaces them with what the step's calls turn out to use.
_ADDED_BY_SERVER_TOKENS = 1000
_ATTACHMENT_TOKENS = 8192
_UNCAPPED_REPLY_TOKENS = 8192
_AGENT_USAGE = Usage(200_000, 10_000, 1.0)

_SIGNATURES = {
    "image/png": re.compile(rb"\x89PNG\r\n\x1a\n"),
    "image/jpeg": re.compile(rb"\xff\xd8\xff"),
    "image/gif": re.compile(rb"GIF8[79]a"),
    "image/webp": re.compile(rb"RIFF....WEBP", re.DOTALL),
    "application/pdf": re.compile(rb"\s*%PDF-"),
}
_BASE64 = re.compile(r"(?<=base64,)[A-Za-z0-9+/=\\]+|[A-Za-z0-9+/]{200,}=*")

Message = dict[str, Json]


class Answer(Struct, frozen=True):
    """What a runner got back for one prompt."""

    text: str
    # The agent's own name for the conversation so far.
    handle: str | None = None
    # Files changed while the agent worked, so it may have nothing to say.
    has_edits: bool = False


class PromptRunner(ABC):
    """The base class of the runners for `prompt` jobs. A subclass implements `ask`."""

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
        """Sends the prompt, and returns the reply. Raises StepError.

        It must set `attempt.usage` as soon as it can, since a failed call costs money too.
        """


class PreparedPrompt(PreparedJob):
    """A prompt job with its templates rendered, and the state that its attempts share."""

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
            attachments = _describe_files(paths, job.scope.files)
            self.messages[0]["attachments"] = request["attachments"] = attachments
        if job.spec.in_place_of:
            request["in_place_of"] = job.spec.in_place_of
        if spec.recalls and (earlier := job.scope.conversations.get(job.spec.in_place_of or name)):
            history = [message for message in earlier.messages if message["role"] != "system"]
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
        self._log = runner.services.logs.file_for(job.key)

    async def run(self, attempt: AttemptOutput) -> None:
        try:
            await self._get_reply(attempt)
        finally:
            self._log_reply(attempt)

    def _log_reply(self, attempt: AttemptOutput) -> None:
        """An agent that runs here has a log already, which is its transcript."""
        if attempt.log.file or not (attempt.response or self._log.exists):
            return
        # Resume takes a long answer from the log, which must then hold nothing else.
        if is_long(attempt.response):
            self._log = self.runner.services.logs.file_for(self.job.key)
        if self._log.exists:
            self._log.write(NEXT_ATTEMPT)
        attempt.log = LogPart(self._log.name, self._log.size)
        chunks = chain(chunks_of(attempt.response), [b"\n"]) if attempt.response else ()
        for chunk in redacted(chunks, self.runner.services.secrets):
            self._log.write(chunk)
        self._log.close()

    async def _get_reply(self, attempt: AttemptOutput) -> None:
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
        """Checks a stored answer like a new reply, since an earlier release may have stored it."""
        stored = whole(attempt.response or "")
        text = without_thinking(stored)
        try:
            if not (text.strip() or self.schema):
                raise empty_reply_error()
            self.runner.check_stored(self, attempt)
        except StepError as error:
            raise StepError(*error.failure, free_retry=True) from None
        # The conversation keeps the text as stored, so that later turns' stored answers match.
        self.keep_conversation(attempt)
        if text != stored:
            attempt.response = self.runner.services.scratch.text_of(to_utf8(text))
            attempt.given_output = attempt.given_output if self.schema else None
        self._log_reply(attempt)

    def forecast(self) -> Forecast:
        runner, price = self.runner, self.runner.config.settings.get("price")
        if runner.reports_usage and not runner.pure:
            return _forecast_of_agent(estimate_input(self), price)
        attachments = sum(len(message.get("attachments", ())) for message in self.messages)
        return _forecast_of_call(estimate_input(self), self.cap, attachments, price)

    def usage_with_estimates(self, attempt: AttemptOutput) -> Usage:
        config, reported = self.runner.config, attempt.usage or Usage()
        if reported.input_tokens and reported.output_tokens:
            return reported
        estimate = Usage(estimate_input(self), estimate_tokens(whole(attempt.response or "")))
        return _with_estimates(reported, estimate, config.settings.get("price"))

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
        return [
            *earlier,
            {**last, "content": f"{last['content']}\n\n{_schema_instruction(self.schema)}"},
        ]

    @property
    def may_go_on(self) -> bool:
        """Whether a later prompt, or a repair of the reply, may continue the conversation."""
        return bool(self.job.spec.shares_conversation or self.schema)

    def as_one_text(self, *, remembers: bool, with_system: bool = True) -> str:
        """The prompt for an agent that takes one text, with the history unless it `remembers`."""
        *earlier, last = self.with_schema_in_prompt()
        is_system_due = with_system and (self.spec.system or not remembers)
        parts = [self.system] if self.system and is_system_due else []
        if earlier and not remembers:
            turns = [f"<{turn['role']}>\n{turn['content']}\n</{turn['role']}>" for turn in earlier]
            parts += ["The conversation so far:", *turns, "The next message, to which you reply:"]
        return "\n\n".join([*parts, last["content"]])

    def _ask_again(self, text: str, handle: str | None, mismatch: StepError) -> StepError:
        """On the first schema mismatch, appends a correction and allows one free retry."""
        if not self._asked_again and self.schema and mismatch.failure.code is Code.SCHEMA_MISMATCH:
            self._asked_again = mismatch.free_retry = True
            self.handle, self.may_extend = handle, True
            problem, _ = split_hint(str(mismatch))
            correction = (
                f"That reply cannot be used: {problem}.\n\n{_schema_instruction(self.schema)}"
            )
            self.messages = [
                *self.messages,
                {"role": "assistant", "content": text if text.strip() else "(nothing)"},
                {"role": "user", "content": correction},
            ]
        return mismatch


def _schema_instruction(schema: OutputSchema) -> str:
    return f"Reply with only JSON that matches this JSON Schema:\n{to_text(schema.document)}"


def estimate_input(prompt: PreparedPrompt) -> int:
    """Estimates the input tokens of the system prompt, the messages and the schema."""
    texts = [prompt.system or "", *(message["content"] for message in prompt.messages)]
    if prompt.schema:
        texts.append(to_text(prompt.schema.document))
    return _TOKENS_PER_PROMPT + sum(_TOKENS_PER_MESSAGE + estimate_tokens(text) for text in texts)


def _forecast_of_call(
    input_tokens: int, cap: int | None, attachments: int, price: Price | None
) -> Forecast:
    """What one call to a model counts for in a budget, before it is sent."""
    known = Usage(round(input_tokens * _INPUT_MARGIN), cap or 0)
    unknown_input = _ADDED_BY_SERVER_TOKENS + attachments * _ATTACHMENT_TOKENS
    guessed = Usage(unknown_input, 0 if cap else _UNCAPPED_REPLY_TOKENS)
    return Forecast(priced(known, price), priced(guessed, price))


def _forecast_of_agent(input_tokens: int, price: Price | None) -> Forecast:
    """What an agent's job counts for in a budget, before it starts.

    Most of it is a guess: an agent takes as many turns as it likes, and sends the whole
    conversation in each.
    """
    return Forecast(priced(Usage(input_tokens, 0), price), priced(_AGENT_USAGE, price))


def _with_estimates(reported: Usage, estimate: Usage, price: Price | None) -> Usage:
    """Fills in the counts that are missing or 0, as from a gateway that does not count."""
    input_tokens = reported.input_tokens or estimate.input_tokens
    output_tokens = reported.output_tokens or estimate.output_tokens
    usage = replace(reported, input_tokens=input_tokens, output_tokens=output_tokens)
    has_only_cost = reported.cost_usd and not reported.tokens
    return usage if has_only_cost else priced(usage, price)


class _AttachedFile(TypedDict):
    """An image or a PDF of `attach`, as a message holds it until it is sent."""

    path: str
    media_type: str
    sha256: str


class Attachment(Struct, frozen=True):
    """An attached file with its content, ready to be sent."""

    name: str
    media_type: str
    base64: str

    @property
    def is_image(self) -> bool:
        return self.media_type.startswith("image/")

    @property
    def data_url(self) -> str:
        return f"data:{self.media_type};base64,{self.base64}"


def _describe_files(paths: Sequence[Json], files: Files) -> list[_AttachedFile]:
    """Describes the files for the request, and so for the log and fingerprint. Raises StepError."""
    described: list[_AttachedFile] = []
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
    messages: Sequence[Message],
    files: Files,
    text_part: Callable[[str], Json],
    file_part: Callable[[Attachment], Json],
) -> list[Message]:
    """Loads each message's files into its content, in an API's own format. Raises StepError."""
    written = list(messages)
    for index, message in enumerate(messages):
        if "attachments" in message:
            attached = [file_part(_load(file, files)) for file in message["attachments"]]
            # Models answer better with the files before the question.
            content = [*attached, text_part(message["content"])]
            written[index] = {"role": message["role"], "content": content}
    return written


def without_base64(text: str) -> str:
    """Removes attachments from a server's error, which may quote the request."""
    return _BASE64.sub("…", text)


def _load(described: _AttachedFile, files: Files) -> Attachment:
    path = described["path"]
    data = files.read_bytes(path)
    if _digest(data) != described["sha256"]:
        raise TemplateError(f"attach: {describe(path)} has changed since it was first attached")
    name = posixpath.basename(path)
    return Attachment(name, described["media_type"], base64.b64encode(data).decode())


def _digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()
