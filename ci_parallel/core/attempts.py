"""What one attempt at a job gives: its response, and the parts that only some jobs have.

The structs that every job leaves behind have `gc=False`, for the reason given in results.py.
"""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import NamedTuple, NotRequired, TypedDict

from msgspec import Struct
from msgspec.structs import astuple

from ci_parallel.core.schemas.output import OutputSchema, parse_output
from ci_parallel.core.text import StoredText, Text
from ci_parallel.core.values import Json, parse_json

_LONGEST_KEPT_PARSED = 128
# This takes the place of a cache key when no key can stand for what the job did.
UNCACHED = "uncached"


# The tokens and the money that prompts take.


class UsageFigures(TypedDict):
    """Usage as results and templates show it."""

    input_tokens: int | None
    output_tokens: int | None
    cost_usd: float | None
    cost_is_partial: NotRequired[bool]


class Usage(Struct, frozen=True, gc=False):
    """The tokens and the cost of one or more calls. An unknown figure is None, not 0."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None
    # These matter only for the price: the part of the input that a provider's cache gave, and the
    # extra charge for writing to that cache, as a number of input tokens.
    cache_read_tokens: int | None = None
    surcharge_tokens: float | None = None

    @property
    def figures(self) -> UsageFigures:
        return {
            "input_tokens": self.input_tokens,
            "output_tokens": self.output_tokens,
            "cost_usd": self.cost_usd,
        }

    @property
    def tokens(self) -> int:
        return (self.input_tokens or 0) + (self.output_tokens or 0)


def total_usage(usages: Iterable[Usage | None]) -> Usage | None:
    known = [usage for usage in usages if usage]
    if len(known) < 2:
        return known[0] if known else None
    columns = [
        [part for part in column if part is not None]
        for column in zip(*map(astuple, known), strict=True)
    ]
    return Usage(*(round(sum(column), 10) if column else None for column in columns))


class Forecast(Struct, frozen=True):
    """The most that a call is expected to use."""

    # The usage that follows from the request.
    known: Usage = Usage()
    # A guess at the usage that nothing limits, such as a reply without `max_tokens`.
    guessed: Usage = Usage()


class Spending(Struct, frozen=True):
    """The usage of several attempts."""

    usage: Usage = Usage()
    # Whether one of the attempts was paid for at an unknown cost.
    has_unpriced: bool = False

    @property
    def cost_is_partial(self) -> bool:
        return self.has_unpriced and self.usage.cost_usd is not None

    @property
    def figures(self) -> UsageFigures:
        figures = self.usage.figures
        if self.cost_is_partial:
            figures["cost_is_partial"] = True
        return figures


# What one attempt at a job gives: its response, and the parts that only some jobs have.
#
# The structs that every job leaves behind have `gc=False`, for the reason given in results.py.


class NamedRequest(dict[str, Json]):
    """The request of a job whose templates read variables, as it is sent.

    It carries the form that is stored and shown, so that a runner that wraps another cannot lose
    it.
    """

    def __init__(self, request: Mapping[str, Json], changed: Mapping[str, Json]) -> None:
        super().__init__(request)
        # This form has `{{ env.NAME }}` where the request has that variable's value.
        self.shown = {**request, **changed}


def shown_request(request: dict[str, Json]) -> dict[str, Json]:
    return request.shown if isinstance(request, NamedRequest) else request


class Conversation(Struct, frozen=True):
    # The runner that later steps find it under. Of a list of runners, that is the first.
    runner: str
    # Chat messages, each with `role` and `content`, and perhaps `attachments`.
    messages: tuple[dict[str, Json], ...]
    # What the agent itself calls this conversation, if it keeps one, and which runner that is.
    handle: str | None = None
    handle_of: str | None = None
    # The messages with the names of variables for their values, if they hold any.
    shown_messages: tuple[dict[str, Json], ...] = ()
    # Whether the conversation was read from a record that lacks a part of it.
    is_altered: bool = False

    @classmethod
    def after(
        cls, request: Mapping[str, Json], response: str, handle: str | None = None
    ) -> "Conversation":
        """Returns the conversation as it stands once a prompt's request has been answered."""
        return cls(
            request.get("in_place_of", request["runner"]),
            _messages_of(request, response),
            handle,
            request["runner"],
            _messages_of(request.shown, response) if isinstance(request, NamedRequest) else (),
        )


def _messages_of(request: Mapping[str, Json], response: str) -> tuple[dict[str, Json], ...]:
    system = [{"role": "system", "content": request["system"]}] if "system" in request else []
    question = {"role": "user", "content": request["prompt"]}
    if "attachments" in request:
        question["attachments"] = request["attachments"]
    answer = {"role": "assistant", "content": response}
    return (*system, *request.get("history", ()), question, answer)


class Export(NamedTuple):
    """What a job hands on to the steps that wait for it, and to the workflow."""

    env: Mapping[str, str]
    path: tuple[str, ...]
    summary: str


class LeftOut(NamedTuple):
    """A file or an item that was not looked at, and the reason."""

    path: str
    reason: str


class ReviewNotes(Struct, frozen=True):
    """What a `findings` step says beside its findings."""

    not_reviewed: tuple[LeftOut, ...] = ()
    # How many findings `only` has hidden, if the step has that key.
    hidden: int | None = None
    summary: str | None = None


class Timing(Struct, frozen=True):
    """When and how the job ran that first gave an answer. A reused result keeps these values."""

    attempts: int
    launched_at: float | None
    completed_at: float
    is_flaky: bool


class ProcessOutput(Struct, frozen=True, gc=False):
    """What a command leaves besides its stdout."""

    exit_code: int | None = None
    stderr: Text | None = None
    # What stdout ended with, which `response` leaves out.
    line_break: str = ""
    # Whether the last thing that the command printed came on stdout.
    ends_on_stdout: bool = False
    outputs: Mapping[str, str] | None = None
    export: Export | None = None


class LogPart(Struct, frozen=True, gc=False):
    """Where an attempt's output is in the job's log."""

    file: str | None = None
    # The bytes before this are from earlier attempts.
    start: int = 0


class HttpOutput(Struct, frozen=True, gc=False):
    status_code: int | None = None
    # One header on each line, which takes a fifth of the memory of a mapping.
    headers: str | None = None
    # Headers may hold a session, so they are logged only where a later run will need them.
    logs_headers: bool = False


class Reuse(Struct, frozen=True, gc=False):
    """How an answer relates to those of earlier and later runs."""

    # Identifies what was asked. It is set only on an answer that a later run may reuse.
    fingerprint: str | None = None
    # A fingerprint that ignores the differences between requests that cannot change the answer.
    similar_fingerprint: str | None = None
    # The job has `reuse: true`.
    is_wanted: bool = False
    # An agent changed files. Reusing its reply would not change them again.
    changed_files: bool = False
    # For a reused answer: where it was first given, and the timing of the job that gave it.
    origin: str | None = None
    timing: Timing | None = None


class CacheUse(Struct, frozen=True, gc=False):
    # What later jobs take into their own keys. It is UNCACHED if the job has no entry.
    key: str | None = None
    is_hit: bool = False
    # Why an earlier entry of the job did not match.
    miss: str | None = None
    # Whether the job's outputs may hold a secret in a form that we cannot find.
    uses_secret: bool = False


class CasePart(Struct, frozen=True, gc=False):
    """An element within a JUnit test case, such as `failure`, `skipped` or `system-out`."""

    tag: str
    type: str = ""
    message: str = ""
    details: str = ""


class Case(Struct, frozen=True, gc=False, omit_defaults=True):
    """A test case of a job's JUnit report."""

    classname: str
    name: str
    duration_ms: int = 0
    # Relative to the workspace, if the file is in it.
    file: str | None = None
    line: int | None = None
    # In a batch: the position of the item that the case belongs to, if that is known.
    item: int | None = None
    parts: tuple[CasePart, ...] = ()

    @property
    def failure(self) -> CasePart | None:
        return next((part for part in self.parts if part.tag in ("failure", "error")), None)

    @property
    def is_skipped(self) -> bool:
        return not self.failure and any(part.tag == "skipped" for part in self.parts)

    @property
    def title(self) -> str:
        """Some tools repeat the class's name in the test's."""
        is_repeated = self.name.startswith(self.classname)
        return self.name if is_repeated else f"{self.classname}.{self.name}"


class JunitReport(Struct, frozen=True, gc=False):
    cases: tuple[Case, ...]
    # In a batch: the time that the cases of each item took. It is 0 for an item without any.
    item_ms: tuple[int, ...] = ()

    @property
    def items_without_cases(self) -> list[int]:
        """Their positions in the batch. There are none if no case could be matched to an item."""
        matched = {case.item for case in self.cases}
        if matched == {None}:
            return []
        return [position for position in range(len(self.item_ms)) if position not in matched]


class AttemptOutput(Struct, gc=False):
    """The output of one attempt. Its runner fills it in; after that it is only read."""

    response: Text | None = None
    # Where the output is not simply the response parsed: the value in a tuple, or JSON on disk.
    given_output: tuple[Json] | StoredText | None = None
    usage: Usage | None = None
    duration_ms: int | None = None
    # If it was read from a record: the fields in which a secret is masked or a part is cut out.
    altered: tuple[str, ...] = ()
    # The rest apply only to some jobs, and are empty for the others.
    log: LogPart = LogPart()
    process: ProcessOutput = ProcessOutput()
    http: HttpOutput = HttpOutput()
    conversation: Conversation | None = None
    review: ReviewNotes | None = None
    tests: JunitReport | None = None
    reuse: Reuse = Reuse()
    cache: CacheUse = CacheUse()

    @property
    def output(self) -> Json:
        """Raises StepError if it is too large to parse."""
        if isinstance(self.given_output, tuple):
            return self.given_output[0]
        if self.given_output is not None:
            text = self.given_output.read()
            with suppress(ValueError):  # a record does not say whether a long text is valid JSON
                return parse_json(text)
            return None
        output = parse_output(self.response, None) if self.response else None
        # A longer response is parsed anew each time: as objects, it takes several times the memory.
        if isinstance(self.response, str) and len(self.response) <= _LONGEST_KEPT_PARSED:
            self.given_output = (output,)
        return output

    def take_from(self, other: "AttemptOutput") -> None:
        for name in self.__struct_fields__:
            setattr(self, name, getattr(other, name))

    def check(self, schema: OutputSchema | None) -> None:
        """Raises StepError if the response fails the schema."""
        if schema:
            self.given_output = (parse_output(self.response or "", schema),)
