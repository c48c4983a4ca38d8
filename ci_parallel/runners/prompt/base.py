"""What every prompt runner shares: conversations, structured replies, and the second ask."""

from abc import ABC, abstractmethod

from msgspec import Struct

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.hints import split_hint
from ci_parallel.core.jobs import Job, PreparedJob
from ci_parallel.core.results import AttemptOutput, Conversation
from ci_parallel.core.schemas.output import OutputSchema
from ci_parallel.core.specs import PromptSpec
from ci_parallel.core.templates.template import render_list
from ci_parallel.core.text import to_utf8, whole
from ci_parallel.core.usage import Forecast, Usage
from ci_parallel.core.values import Json, to_text
from ci_parallel.runners.prompt.attachments import describe_files
from ci_parallel.runners.prompt.endings import (
    check_thinking_ends,
    empty_reply_error,
    without_thinking,
)
from ci_parallel.runners.prompt.forecast import forecast_of_agent, forecast_of_call, with_estimates
from ci_parallel.runners.prompt.structured import find_output
from ci_parallel.runners.prompt.tokens import estimate_input, estimate_tokens
from ci_parallel.runners.services import Config, Services
from ci_parallel.runners.shell.process import Execution
from ci_parallel.system.git import FileTimes

Message = dict[str, Json]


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
