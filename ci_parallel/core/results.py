"""How a step ended, and how a whole run did.

The structs that every job leaves behind have `gc=False`. They are in no cycle, and a long run would
otherwise spend memory and time on looking for one.
"""

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from enum import StrEnum
from typing import NamedTuple, TypedDict

from msgspec import Struct

from ci_parallel.core.attempts import AttemptOutput, Case, Export, LeftOut, Spending, Timing, Usage
from ci_parallel.core.errors import Code, Failure
from ci_parallel.core.keys import ANY_INDEX
from ci_parallel.core.structs import replace
from ci_parallel.core.text import StoredText
from ci_parallel.core.values import Json

# From the least severe to the most.
SEVERITIES = ("note", "warning", "error")

# Two of the reasons for which a step is skipped. They are stored in results.
CONDITION_IS_FALSE = "its `if` is false"
NOT_SELECTED = "it is not selected"


class Kind(StrEnum):
    """What a step does. The values are the plan's keys, and are stored in results."""

    RUN = "run"
    HTTP = "http"
    PROMPT = "prompt"
    STEPS = "steps"
    PARALLEL = "parallel"
    PLAN = "plan"
    JOIN = "join"
    FOR_EACH = "for_each"
    ASSERT = "assert"
    APPLY = "apply"
    # A member of an `apply`.
    PATCH = "patch"
    FINDINGS = "findings"


# The kinds that are not jobs. They take no slot and are not in `counts`.
GROUP_KINDS = frozenset(Kind) - {Kind.RUN, Kind.HTTP, Kind.PROMPT, Kind.FINDINGS}
# The kinds whose members are known by position, not by id.
LIST_KINDS = frozenset({Kind.FOR_EACH, Kind.APPLY})


class Status(StrEnum):
    COMPLETED = "completed"
    FAILED = "failed"
    CANCELLED = "cancelled"
    SKIPPED = "skipped"


class Display(StrEnum):
    """When a job's output is shown."""

    AT_END = "at_end"
    LIVE = "live"
    # The output is shown only if the job fails.
    QUIET = "quiet"


class StopReason(StrEnum):
    FAIL_FAST = "fail_fast"
    ABORT = "abort"
    TIMEOUT = "timeout"
    SIGNAL = "signal"
    # A group with `first` has its winners.
    ENOUGH = "enough"


class Stop(Struct, frozen=True):
    reason: StopReason
    # The key of the step that caused it, or the signal's name.
    by: str
    # A forced stop also cancels clean-ups.
    forced: bool = False

    @property
    def cause(self) -> str:
        return {
            StopReason.FAIL_FAST: f"{self.by} failed",
            StopReason.ABORT: f"{self.by} aborted the run",
            StopReason.TIMEOUT: f"{self.by} timed out",
            StopReason.SIGNAL: f"the run was stopped by {self.by}",
            StopReason.ENOUGH: f"{self.by} finished first",
        }[self.reason]

    @property
    def error(self) -> Failure:
        """The error of a step that this cancels."""
        return Failure(Code.CANCELLED, f"cancelled because {self.cause}")


class Changes(Struct, frozen=True):
    """What a worktree step changed, or what an `apply` did to the workspace."""

    # Relative to the workspace.
    files: tuple[str, ...]
    # The id of the git tree that the patch was made against.
    base: str
    # The exact bytes. None if nothing changed, or if the patch would have held a secret.
    patch: StoredText | None = None
    sha256: str | None = None
    # In the output directory: its name there, and its path.
    patch_file: str | None = None
    path: str | None = None
    # Identifies a completed step to a later run.
    fingerprint: str | None = None
    reused_from: str | None = None
    # The keys of the steps whose patches it was made on top of, in the order of their merging.
    after: tuple[str, ...] = ()
    # Version 1 made a patch of the files as git converts them, and not as they are on disk.
    is_converted: bool = False


class Item(Struct, frozen=True, gc=False):
    position: int
    value: Json
    # What the loop's `key` calls it.
    key: str | None = None
    # Whether the value was read from a record that has a secret masked or a part cut out.
    is_altered: bool = False
    # In a sharded loop: what a re-run recognises the whole item by.
    fingerprint: str | None = None
    # Only a batch has these: how long each of its items was expected to take, in any one unit.
    weights: Sequence[int] | None = None
    # For a mapping: the fields that tell it from the loop's other items.
    naming_fields: Sequence[str] = ()

    @property
    def is_batch(self) -> bool:
        return self.weights is not None and isinstance(self.value, list)

    @property
    def is_unknown(self) -> bool:
        """Whether its value is lost, because its shard was killed before it recorded that."""
        return self.is_altered and self.value is None


class Work(Struct, frozen=True, gc=False):
    """What a step does, for its label."""

    name: str | None = None
    # The items that it is within, from the outermost, and then its own. A result leaves
    # this empty if that would be only its own `item`.
    items: tuple[Item, ...] = ()
    # For a step without an id of its own: its script, URL or prompt as written.
    first_line: str | None = None


class JobDetails(Struct, frozen=True, gc=False):
    # The runner of the last attempt, where a list or a template leaves that open.
    runner: str | None = None
    # The job passed, but only on a retry.
    is_flaky: bool = False


class Joints(Struct, frozen=True):
    """What it takes to join the parts of a text again."""

    # The white space before each part, and then that after the last.
    separators: tuple[str, ...]
    # The text ends its lines with CRLF, for which the parts and the separators have LF.
    has_crlf: bool = False


class AxisFigures(TypedDict):
    """The items of a matrix that have one value of an axis, without those that were skipped."""

    total: int
    passed: int
    cancelled: int
    pass_rate: float | None
    median_ms: int | None
    tokens: int
    # None unless all of it is known.
    cost_usd: float | None


# By the axis, and then by its value.
ByAxis = dict[str, dict[str, AxisFigures]]


class GroupDetails(Struct, frozen=True, gc=False):
    # The group has an output_schema, so its response is JSON.
    structured: bool = False
    # The rest of a loop's members, if many were cancelled before they started.
    unstarted: "UnstartedItems | None" = None
    # With `first`: the keys of the winners, in the order in which they finished.
    winners: tuple[str, ...] | None = None
    # For a loop over a diff: the changed files that are in no item, and its start and its head.
    left_out: tuple[LeftOut, ...] | None = None
    commits: tuple[str, str] | None = None
    # For a loop over the parts of a text.
    joints: Joints | None = None
    # For a loop over a matrix.
    by_axis: ByAxis | None = None
    # Some step or item within it was not selected.
    is_partial: bool = False


class RoundResults(Struct, frozen=True, gc=False):
    # How many rounds a step with `rounds` or `worktree` ran. The rest of the step's result is that
    # of its last round.
    count: int | None = None
    # The results of those rounds, or of the runs of an apply's `check`. They count only in `usage`.
    results: "tuple[Result, ...]" = ()
    # The index of each round that completed and was turned down, with the reason.
    rejections: tuple[tuple[int, Failure], ...] = ()


class Result(Struct, frozen=True, gc=False):
    """How one step or item ended. Each has exactly one, even if it never started.

    It is immutable, and its values are the true ones: `store` masks secrets when it writes them.
    A failed or cancelled result has an `error`, a cancelled one also a `stop`, and a skipped one a
    `skip_reason`. A group's response and output are not kept; `merging` makes them from `members`.
    """

    key: str
    step_id: str
    kind: Kind
    status: Status
    completed_at: float
    launched_at: float | None = None
    ready_at: float | None = None
    attempts: int = 0
    work: Work = Work()
    item: Item | None = None
    # A job's last attempt, or a plan's outputs.
    last_attempt: AttemptOutput | None = None
    members: "tuple[Result, ...]" = ()
    usage: Usage | None = None
    error: Failure | None = None
    # The error is the group's own, not a member's.
    has_own_error: bool = False
    # Whether the step failed without failing its group.
    tolerated: bool = False
    stop: Stop | None = None
    skip_reason: str | None = None
    # The rest apply only to some steps, and are empty for the others.
    job: JobDetails = JobDetails()
    group: GroupDetails = GroupDetails()
    rounds: RoundResults = RoundResults()
    changes: Changes | None = None
    # In a dry run: what it would give cannot be known without running it.
    is_unknown: bool = False

    @property
    def duration_ms(self) -> int | None:
        """How long the step took. For a job, that is the duration of its last attempt."""
        if self.last_attempt and self.last_attempt.duration_ms is not None:
            return self.last_attempt.duration_ms
        if self.launched_at is None:
            return None
        return max(0, round((self.completed_at - self.launched_at) * 1000))

    @property
    def last_step(self) -> "Result":
        """The member that a list takes its response and output from. A gate has neither."""
        others = (member for member in reversed(self.members) if member.kind is not Kind.ASSERT)
        return next(others, self.members[-1])

    @property
    def is_job(self) -> bool:
        return self.kind not in GROUP_KINDS

    @property
    def is_partial(self) -> bool:
        return self.group.is_partial or self.skip_reason == NOT_SELECTED

    @property
    def is_reused(self) -> bool:
        if self.changes:
            return self.changes.reused_from is not None
        return self.last_attempt is not None and self.last_attempt.reuse.origin is not None

    @property
    def is_cached(self) -> bool:
        return self.last_attempt is not None and self.last_attempt.cache.is_hit

    @property
    def failed_tests(self) -> list[Case]:
        tests = self.last_attempt and self.last_attempt.tests
        return [case for case in tests.cases if case.failure] if tests else []

    @property
    def has_started(self) -> bool:
        """Whether it, or a job within it, has had a slot."""
        inner = (*self.members, *self.rounds.results)
        return (self.is_job and self.attempts > 0) or any(result.has_started for result in inner)

    @property
    def own_members(self) -> "tuple[Result, ...]":
        """The members, except that a join has none: they belong to the list that it is in."""
        return () if self.kind is Kind.JOIN else self.members

    def with_timing(self, timing: Timing) -> "Result":
        return replace(
            self,
            attempts=timing.attempts,
            launched_at=timing.launched_at,
            completed_at=timing.completed_at,
            job=replace(self.job, is_flaky=timing.is_flaky),
        )

    def all_members(self) -> "Iterator[Result]":
        """`members`, and then a result for each of the `unstarted` items."""
        yield from self.members
        if self.group.unstarted:
            yield from self.group.unstarted.results()

    def count_jobs(self) -> Counter[Status]:
        counts: Counter[Status] = Counter()
        for result in self.walk():
            if result.is_job:
                counts[result.status] += 1
            if result.group.unstarted:
                counts[Status.CANCELLED] += result.group.unstarted.jobs
        return counts

    def walk(self) -> "Iterator[Result]":
        """This result and all within it, except for `unstarted` items."""
        yield self
        for member in self.own_members:
            yield from member.walk()

    def interrupted_jobs(self) -> "list[Result]":
        """The jobs that a timeout or a signal found running, the earliest first."""
        reasons = (StopReason.TIMEOUT, StopReason.SIGNAL)
        jobs = [result for result in self.walk() if result.stop and result.stop.reason in reasons]
        running = (job for job in jobs if job.is_job and job.has_started)
        return sorted(running, key=lambda job: job.launched_at or 0)

    def failures(self, tolerated: bool = False) -> "Iterator[FailureEntry]":
        """Every failed job and every error of a group's own, in plan order."""
        tolerated = tolerated or self.tolerated
        if self.status is Status.FAILED and self.error and (self.is_job or self.has_own_error):
            yield FailureEntry(self, self.error, tolerated)
        for member in self.own_members:
            yield from member.failures(tolerated)


class UnstartedItems(Struct, frozen=True):
    """Items of a loop that were cancelled before they started.

    Their results differ only in position and item, so one template stands for them all. Making a
    million results would take far longer than a signal leaves us.
    """

    template: Result
    positions: range
    # All the items of the loop.
    items: Sequence[Json]
    # There are too many to write a record for each.
    is_stored_as_range: bool

    @property
    def jobs(self) -> int:
        return self.template.count_jobs().total() * len(self.positions)

    def key_of(self, position: int) -> str:
        return self.template.key.replace(ANY_INDEX, f"[{position}]")

    def results(self) -> Iterator[Result]:
        assert self.template.item
        for position in self.positions:
            item = replace(self.template.item, position=position, value=self.items[position])
            yield replace(_at_index(self.template, f"[{position}]"), item=item)


def _at_index(template: Result, index: str) -> Result:
    members = tuple(_at_index(member, index) for member in template.members)
    return replace(template, key=template.key.replace(ANY_INDEX, index), members=members)


def as_tolerated(result: Result) -> Result:
    return replace(result, tolerated=True) if result.status is Status.FAILED else result


def accepted(group: Result) -> Result:
    """Turns a failed group into a completed one, with the failures of its members tolerated."""
    members = tuple(map(as_tolerated, group.members))
    return replace(group, status=Status.COMPLETED, error=None, members=members)


class FailureEntry(NamedTuple):
    result: Result
    error: Failure
    tolerated: bool


class Outcome(Struct, frozen=True):
    status: Status
    error: Failure | None
    steps: tuple[Result, ...]
    outputs: dict[str, Json]
    usage: Usage
    exports: tuple[Export, ...]
    # The number of jobs that ended with each `Status`, by its value.
    counts: dict[str, int]
    failures: list[FailureEntry]
    # Some of `usage` has an unknown cost.
    has_unpriced: bool = False
    # The usage of this run alone, without what was reused or what the shards of a merge used.
    spent: Spending = Spending()
    reused_count: int = 0
    is_mock: bool = False
    # The run had `--only` or `--failed`.
    is_partial: bool = False
    flaky: tuple[str, ...] = ()
    cached_count: int = 0
    # The error is not a step's.
    has_own_error: bool = False

    @property
    def total(self) -> Spending:
        return Spending(self.usage, self.has_unpriced)

    def failed_by(self, failure: Failure | None) -> "Outcome":
        """Adds an error from outside the steps, if there is one.

        A cancelled run stays cancelled.
        """
        if failure is None:
            return self
        status = self.status if self.status is Status.CANCELLED else Status.FAILED
        return replace(self, status=status, error=failure, has_own_error=True)


# A finding, as results hold it and reports show it.


class Finding(NamedTuple):
    # Relative to the workspace. None if neither the finding nor its item names a file.
    path: str | None
    line: int
    end_line: int | None
    severity: str
    message: str
    suggestion: str | None

    @property
    def rank(self) -> int:
        return SEVERITIES.index(self.severity)

    @property
    def last_line(self) -> int:
        return self.end_line or self.line

    @property
    def place(self) -> str:
        lines = f"{self.line}-{self.end_line}" if self.end_line else self.line
        return f"{self.path}:{lines}" if self.path else f"line {lines}"


def findings_of(step: Result) -> list[Finding]:
    """Returns the findings of a `findings` step that has ended, most severe first."""
    output = step.last_attempt.output if step.last_attempt else None
    findings = [Finding(**fields) for fields in output or ()]
    return sorted(findings, key=lambda finding: -finding.rank)


def jobs_in(results: Iterable[Result]) -> Iterator[Result]:
    """Yields every job, including those of each round and of each run of a `check`."""
    for result in results:
        if result.rounds.results:
            yield from jobs_in(result.rounds.results)
        elif result.is_job:
            yield result
        else:
            yield from jobs_in(result.own_members)
