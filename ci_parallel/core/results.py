"""How a step ended."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from enum import StrEnum
from typing import NamedTuple

from ci_parallel.core.errors import Failure
from ci_parallel.core.schemas import OutputSchema, parse_output
from ci_parallel.core.text import Text
from ci_parallel.core.values import Json

GROUP_KINDS = frozenset({"steps", "parallel", "plan", "join", "for_each"})


class Status(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"


class StopReason(StrEnum):
    FAIL_FAST = "fail_fast"
    ABORT = "abort"
    TIMEOUT = "timeout"
    SIGNAL = "signal"


class Stop(NamedTuple):
    reason: StopReason
    # The key of the step that caused it, or the signal's name.
    by: str
    # Spares nothing, not even `always()` steps.
    forced: bool = False

    @property
    def message(self) -> str:
        cause = {
            StopReason.FAIL_FAST: f"{self.by} failed",
            StopReason.ABORT: f"{self.by} aborted the run",
            StopReason.TIMEOUT: f"{self.by} timed out",
            StopReason.SIGNAL: f"the run was stopped by {self.by}",
        }
        return f"cancelled because {cause[self.reason]}"


class Usage(NamedTuple):
    """Unknown is None, which is not the same as 0."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cost_usd: float | None = None

    @property
    def tokens(self) -> int:
        return (self.input_tokens or 0) + (self.output_tokens or 0)


def total_usage(usages: Iterable[Usage | None]) -> Usage | None:
    known = [usage for usage in usages if usage]
    if len(known) < 2:
        return known[0] if known else None
    columns = [[part for part in column if part is not None] for column in zip(*known, strict=True)]
    return Usage(*(round(sum(column), 10) if column else None for column in columns))


class Conversation(NamedTuple):
    runner: str
    # Chat messages, each with `role` and `content`.
    messages: tuple[dict[str, str], ...]
    # What the agent itself calls this conversation, if it keeps one.
    handle: str | None = None

    @classmethod
    def after(
        cls, request: Mapping[str, Json], response: str, handle: str | None = None
    ) -> Conversation:
        """As it stands once a prompt's request, as the turn log has it, has been answered."""
        system = [{"role": "system", "content": request["system"]}] if "system" in request else []
        turn = [
            {"role": "user", "content": request["prompt"]},
            {"role": "assistant", "content": response},
        ]
        return cls(request["runner"], (*system, *request.get("history", ()), *turn), handle)


class Export(NamedTuple):
    """What a job hands on to the steps that wait for it, and to the workflow."""

    env: Mapping[str, str]
    path: tuple[str, ...]
    summary: str


@dataclass(slots=True)
class Reply:
    """What one attempt brought back. Its runner fills it in; after that it is only read."""

    response: Text | None = None
    # In a tuple, where the output is not simply the response parsed; see `output`.
    given_output: tuple[Json] | None = None
    usage: Usage | None = None
    exit_code: int | None = None
    stderr: Text | None = None
    outputs: Mapping[str, str] | None = None
    export: Export | None = None
    log_file: str | None = None
    status_code: int | None = None
    # As lines, which takes a fifth of the memory of a mapping.
    headers: str | None = None
    # Headers may hold a session, so they are logged only where a later run will need them.
    logs_headers: bool = False
    conversation: Conversation | None = None
    # Identifies what was asked. Set only on a good answer, which a later run may reuse.
    fingerprint: str | None = None
    # Where a reused answer was first given.
    reused_from: str | None = None

    @property
    def output(self) -> Json:
        """Parsed anew each time: as objects, 100,000 replies take several times their text."""
        if self.given_output:
            return self.given_output[0]
        return parse_output(self.response, None) if self.response else None

    def check(self, schema: OutputSchema | None) -> None:
        """Raises StepError if the response fails the schema."""
        if schema:
            self.given_output = (parse_output(self.response or "", schema),)


class Item(NamedTuple):
    position: int
    value: Json


class Result(NamedTuple):
    key: str
    step_id: str
    kind: str
    status: Status
    completed_at: float
    launched_at: float | None = None
    ready_at: float | None = None
    attempts: int = 0
    name: str | None = None
    item: Item | None = None
    # A job's last attempt, or a plan's outputs.
    reply: Reply | None = None
    members: tuple[Result, ...] = ()
    usage: Usage | None = None
    error: Failure | None = None
    # The error is the group's own, not a member's.
    own_fault: bool = False
    tolerated: bool = False
    stop: Stop | None = None
    skip_reason: str | None = None
    # The group has an output_schema, so its response is JSON.
    structured: bool = False

    @property
    def is_job(self) -> bool:
        return self.kind not in GROUP_KINDS

    @property
    def own_members(self) -> tuple[Result, ...]:
        """A join only borrows its members from its list."""
        return () if self.kind == "join" else self.members

    def walk(self) -> Iterator[Result]:
        yield self
        for member in self.own_members:
            if member.members:
                yield from member.walk()
            else:
                yield member

    def faults(self, tolerated: bool = False) -> Iterator[Fault]:
        """Every failed job and every fault of a group's own, in plan order."""
        tolerated = tolerated or self.tolerated
        if self.status is Status.FAILED and self.error and (self.is_job or self.own_fault):
            yield Fault(self, self.error, tolerated)
        for member in self.own_members:
            if member.members or member.status is Status.FAILED:
                yield from member.faults(tolerated)


def forgiven(result: Result) -> Result:
    return result._replace(tolerated=True) if result.status is Status.FAILED else result


class Fault(NamedTuple):
    result: Result
    error: Failure
    tolerated: bool


class Outcome(NamedTuple):
    """How a whole run ended."""

    status: Status
    error: Failure | None
    steps: tuple[Result, ...]
    outputs: dict[str, Json]
    usage: Usage
    exports: tuple[Export, ...]
    counts: dict[str, int]
    faults: list[Fault]
