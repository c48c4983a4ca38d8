"""A checked plan, with every default and setting resolved.

"Data" below is JSON with templates in it, as `templates.render` takes it.
"""

import asyncio
from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import StrEnum
from pathlib import Path
from types import MappingProxyType
from typing import Any, Literal, Protocol, TypeAlias

from msgspec import Struct

from ci_parallel.core.results import Display, GroupDetails, Kind
from ci_parallel.core.schemas.output import OutputSchema
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json
from ci_parallel.templates.expressions import Expression
from ci_parallel.templates.lookup import DottedName, Names
from ci_parallel.templates.template import Template

Data: TypeAlias = Any
NOTHING: Mapping[str, Any] = MappingProxyType({})

# The action's own outputs, whose names a plan's outputs may not take.
BUILT_IN_OUTPUTS = (
    "status",
    "error-code",
    "results",
    "outputs",
    "failed",
    "failed-items",
    "counts",
    "usage",
    "spent",
    "reused-count",
    "flaky",
    "results-file",
    "turn-log",
    "artifact-name",
)
STATUS_FUNCTIONS = frozenset({"success", "failure", "always", "cancelled"})


# The contract between a loop and the source of its items.


class ItemSource(Struct, frozen=True):
    """Where a loop's items come from, as the plan says it. Each kind of source is a subclass."""

    def default_name(self, variable: str) -> str | None:
        """A template that names each item, for a loop that has no `name`."""
        return None

    def default_key(self, variable: str) -> str | None:
        """A template for a loop that has no `key`."""
        return None

    def default_after(self, variable: str) -> str | None:
        """A template for a loop that has no `after`, or one without `items`."""
        return None

    def is_only_needed(self, value: Json) -> bool:
        """Whether the item is there only because others wait for it."""
        return False

    def needed_later(self, values: Sequence[Json]) -> Mapping[int, Sequence[int]]:
        """By position: more items whose `after` step an item needs, once its own has ended."""
        return {}

    def describe_item(self, value: Json) -> Sequence[str]:
        """The cells of the item's row in a dry run, if that should list the items."""
        return ()

    @property
    def gives_all(self) -> bool:
        """False if it gives only those of its items that a change has affected."""
        return True

    @property
    def leaves_out_files(self) -> bool:
        """Whether its loop's result has `left_out`."""
        return False

    @property
    def joins_responses(self) -> bool:
        """Whether its items are the parts of one text, which its loop's response joins again."""
        return False

    @property
    def axis_names(self) -> Sequence[str] | None:
        """For a matrix: the axes by which its loop compares the items."""
        return None

    @property
    def description(self) -> str | None:
        """What a dry run says in place of the number of items, if it should not count them."""
        return None


class Items(Struct, frozen=True):
    values: Sequence[Json]
    # A note for the user about how the items were read.
    notice: str | None = None
    # What the source adds to its loop's result, such as the files that it made no item of.
    details: GroupDetails = GroupDetails()
    # Set if these are only a part of the items. It reads the next part.
    read_more: Callable[[], "asyncio.Future[Items]"] | None = None


class ItemQuery(Struct, frozen=True):
    """What a source needs to know about the loop that is starting."""

    root: Path
    names: Names
    # The names outside the outermost loop around this one, if there is such a loop.
    names_outside_loops: Names | None = None
    min_items: int | None = None
    # The loop can start on the first items, so the source may give them in parts.
    in_parts: bool = False
    is_dry_run: bool = False
    # Whether a step comes before the loop. In a dry run, that step has not written its files.
    follows_a_step: bool = False
    # What each item runs.
    each: "Step | None" = None


# A reader that may take long returns a future, so that the run can be stopped meanwhile.
# It raises StepError, at once or through the future.
Reading = Items | asyncio.Future[Items]
ItemReader = Callable[[ItemSource, ItemQuery], Reading]


# A checked plan, with every default and setting resolved.
#
# "Data" below is JSON with templates in it, as `templates.render` takes it.


class Link(Struct, frozen=True):
    """What `order_of` needs to know about one member of a list."""

    depends_on: tuple[int, ...] = ()
    is_async: bool = False
    is_join: bool = False


class Order(Struct, frozen=True):
    """Who waits for whom in one list of steps. Each tuple has an entry for each member.

    A set of members is a bit mask over their positions.
    """

    sequential: bool
    links: tuple[Link, ...]
    waits: tuple[tuple[int, ...], ...]
    dependents: tuple[tuple[int, ...], ...]
    # The set of all that a member waits for, directly or through others.
    upstream: tuple[int, ...]
    # The nearest earlier step that is not async.
    anchors: tuple[int | None, ...]
    # For an async step, the first join that names it.
    joins: dict[int, int]


def order_of(links: Sequence[Link], *, sequential: bool) -> Order:
    """Works out a list's order. Each link may name only earlier positions."""
    waits: list[tuple[int, ...]] = []
    dependents: list[list[int]] = [[] for _ in links]
    upstream: list[int] = []
    anchors: list[int | None] = []
    joins: dict[int, int] = {}
    anchor = None
    for position, link in enumerate(links):
        direct = {*link.depends_on} if anchor is None else {anchor, *link.depends_on}
        mask = 0
        for earlier in direct:
            dependents[earlier].append(position)
            mask |= upstream[earlier] | 1 << earlier
        waits.append(tuple(sorted(direct)))
        upstream.append(mask)
        anchors.append(anchor)
        if link.is_join:
            for earlier in link.depends_on:
                if links[earlier].is_async:
                    joins.setdefault(earlier, position)
        if sequential and not link.is_async:
            anchor = position
    return Order(
        sequential,
        tuple(links),
        tuple(waits),
        tuple(map(tuple, dependents)),
        tuple(upstream),
        tuple(anchors),
        joins,
    )


def positions(mask: int) -> Iterator[int]:
    """Yields the positions in a bit mask, in ascending order."""
    while mask:
        lowest = mask & -mask
        yield lowest.bit_length() - 1
        mask ^= lowest


class FailureMode(StrEnum):
    FAIL_FAST = "fail_fast"
    CONTINUE_ON_ERROR = "continue_on_error"
    DRAIN = "drain"


class Tolerance(Struct, frozen=True):
    failures: int = 0
    # A percentage is kept in millionths, so that 29% of 100 is exactly 29.
    share: int = 0

    def allowance(self, members: int) -> int:
        return self.failures + members * self.share // 1_000_000


class Condition(Struct, frozen=True):
    expression: Expression
    # The ids of steps of which at least one must have run, however that ended.
    sources: tuple[str, ...] = ()

    @property
    def checks_status(self) -> bool:
        """Whether the `if` calls a status function, and so handles earlier failures itself."""
        return self.expression.reads(*STATUS_FUNCTIONS)


class Pattern(Protocol):
    def search(self, text: str) -> bool:
        """Whether it occurs in the text. Raises StepError if finding out takes too long."""


class Rule(Struct, frozen=True):
    """One entry of `on_result`. With no test set it always matches."""

    aborts: bool
    message: Template | None = None
    pattern: Pattern | None = None
    field: DottedName | None = None
    equals: Json = None
    condition: Expression | None = None


class Assertion(Struct, frozen=True):
    expression: Expression
    message: Template | None = None


class Rounds(Struct, frozen=True):
    most: int | Template
    until: Expression | None = None


class WorktreeSpec(Struct, frozen=True):
    copy: tuple[str, ...] = ()
    link: tuple[str, ...] = ()
    # Globs. None allows everything.
    allow: Data = None
    deny: Data = ()
    require_changes: bool = False
    reuse: bool = True
    # For the fingerprint: a digest of the step as it is written, and the names that it reads.
    definition: str = ""
    reads: tuple[DottedName, ...] = ()


class RerunSpec(Struct, frozen=True):
    """What a re-run needs to know about the items of a sharded loop, to reuse each as a whole."""

    # The step as it is written, and the names that it reads.
    definition: str
    reads: tuple[DottedName, ...]


class Budget(Struct, frozen=True):
    tokens: int | None = None
    usd: float | None = None


class RunnerSpec(Struct, frozen=True):
    name: str
    type: str
    settings: Mapping[str, Data]
    # The JSON Schemas of settings that could not be checked before their templates have values.
    late_checks: Mapping[str, tuple[str, Json]] = NOTHING
    # For a model's API without a `url`: the provider whose URL and key it gets.
    provider: str | None = None


class LateValue(Struct, frozen=True):
    """A setting of a job that is written as a template, and is checked once that has a value."""

    template: Template
    # Gives the fields of `JobSpec.details` to replace. Raises StepError.
    convert: Callable[[Json, Names], Mapping[str, Any]]


class RunnerChoice(Struct, frozen=True):
    """A job's runner is named by a template, on the job itself or on a group around it."""

    # How many of `Scope.chosen_runners` may name it.
    depth: int
    # By name: the runner, why it cannot take this job, or None if it is for another kind of job.
    options: Mapping[str, RunnerSpec | str | None]


class CacheSpec(Struct, frozen=True):
    # Globs. A template among them may give a list.
    inputs: Data
    outputs: Data
    env: tuple[str, ...] = ()


class JobSpec(Struct, frozen=True):
    """The body of a job.

    `details` is the record of plan/specs.py for its kind. The engine must not import those records,
    even through this module, so the runner that reads `details` declares its type.
    """

    kind: Kind
    details: Any
    runner: RunnerSpec | None = None
    retries: int | None = None
    reuse: bool | None = None
    # Whether later steps of the list may continue the conversation that this job leaves.
    shares_conversation: bool = False
    # The step sets `retries` itself, so they also cover a false `assert`.
    retries_assertions: bool = False
    late_values: tuple[LateValue, ...] = ()
    # If the choice names no runner for this kind of job, `runner` applies.
    runner_choice: RunnerChoice | None = None
    # The runners to try after `runner`.
    fallbacks: tuple[RunnerSpec, ...] = ()
    # Once a fallback has become `runner`: the name of the first runner of the list.
    in_place_of: str | None = None
    lock: Template | None = None
    # When the job's output is shown. None leaves that to `--progress`.
    display: Display | None = None
    # These two apply only to a process on this machine.
    idle_timeout: float | None = None
    stop_grace: float | None = None
    cache: CacheSpec | None = None
    # The globs of the reports that the job writes. A template among them may give a list.
    junit: Data = ()

    def with_next_runner(self) -> "JobSpec":
        assert self.runner
        first = self.in_place_of or self.runner.name
        return replace(
            self, runner=self.fallbacks[0], fallbacks=self.fallbacks[1:], in_place_of=first
        )


class Members(Struct, frozen=True):
    """The body of `steps` and of `parallel`."""

    steps: "tuple[Step, ...]"
    order: Order


class Join(Struct, frozen=True):
    """The body of a join. Its members are the steps that its `depends_on` names."""


class Gate(Struct, frozen=True):
    """The body of a step that has only `assert`."""


class Apply(Struct, frozen=True):
    # A step's id, or a template that gives results.
    source: str | Template
    check: "Step | None" = None
    commit: Template | None = None
    # What the worktrees of `check` get: the `copy` and `link` of the source's.
    worktree: WorktreeSpec = WorktreeSpec()
    # For `commit`: the id and the `as` of each loop that the patches may come from.
    variables: tuple[tuple[str, str], ...] = ()


class SubPlan(Struct, frozen=True):
    plan: "Plan"
    inputs: Mapping[str, Data]
    # For a plan from a file: raises StepError if the file has changed since it was read.
    check_unchanged: Callable[[], None] | None = None


class Loop(Struct, frozen=True):
    source: ItemSource
    variable: str
    each: "Step"
    batch: int | Literal["auto"] | None = None
    sharded: bool = False
    min_items: int | None = None
    key: Template | None = None
    # The keys that an item waits for. A template among them may give a list.
    after: Data = None
    # The id of the inner step that it waits for in each of those items, if not for all of them.
    after_step: str | None = None
    # Nothing in the loop depends on its size, so items may run before the last has been read.
    can_start_early: bool = False


_KINDS: dict[type, Kind] = {
    Join: Kind.JOIN,
    SubPlan: Kind.PLAN,
    Loop: Kind.FOR_EACH,
    Gate: Kind.ASSERT,
    Apply: Kind.APPLY,
}


Body: TypeAlias = JobSpec | Members | Join | SubPlan | Loop | Gate | Apply


class Step(Struct, frozen=True):
    """One entry of a list of steps, as the plan has it. Its `body` says what kind it is.

    It is immutable and holds templates, not their values. So one Step serves every item of a loop,
    and all that belongs to a single run is in the engine's nodes. A step with `for_each` is a Step
    whose body is a `Loop`, around a second Step for each item.
    """

    id: str
    body: Body
    name: Template | None = None
    condition: Condition | None = None
    env: Mapping[str, Data] = NOTHING
    working_directory: Template | None = None
    timeout: float | None = None
    schema: OutputSchema | None = None
    rules: tuple[Rule, ...] = ()
    save_to: Template | None = None
    tolerance: Tolerance = Tolerance()
    max_parallel: int | None = None
    failure_mode: FailureMode = FailureMode.FAIL_FAST
    assertions: tuple[Assertion, ...] = ()
    rounds: Rounds | None = None
    worktree: WorktreeSpec | None = None
    rerun: RerunSpec | None = None
    first: int | None = None
    # These are set if `timeout` or `runner` is a template.
    late_timeout: Template | None = None
    late_runner: Template | None = None
    # Globs. A template among them may give a list.
    artifacts: Data = ()
    # For a step without an id of its own: the start of its script, URL or prompt, as written.
    first_line: str | None = None
    # There is a check for each prompt file and schema file. It takes the root of the step's
    # workspace, and raises StepError if the file has changed since the plan was read.
    file_checks: tuple[Callable[[Path], None], ...] = ()

    @property
    def has_sharded_loop(self) -> bool:
        return any(isinstance(inner.body, Loop) and inner.body.sharded for inner in self.walk())

    @property
    def has_rounds(self) -> bool:
        """A step with a `worktree` and no `rounds` runs as one round."""
        return self.rounds is not None or self.worktree is not None

    @property
    def kind(self) -> Kind:
        body = self.body
        if isinstance(body, JobSpec):
            return body.kind
        if isinstance(body, Members):
            return Kind.STEPS if body.order.sequential else Kind.PARALLEL
        return _KINDS[type(body)]

    @property
    def members(self) -> Members | None:
        if isinstance(self.body, SubPlan):
            return self.body.plan.members
        return self.body if isinstance(self.body, Members) else None

    @property
    def each(self) -> "Step":
        """What runs for each item of a loop. For any other step, the step itself."""
        return self.body.each if isinstance(self.body, Loop) else self

    def walk(self) -> "Iterator[Step]":
        """This step and all within it."""
        yield self
        if isinstance(self.body, Loop):
            yield from self.body.each.walk()
        elif self.members:
            for step in self.members.steps:
                yield from step.walk()


class Plan(Struct, frozen=True):
    """A whole plan or a sub-plan, after the loader has checked it and applied every default.

    Its ids are unique within each list, its steps wait only for earlier ones, and each job has its
    runner. The engine relies on that and checks none of it again.
    """

    members: Members
    name: str | None = None
    input_defaults: Mapping[str, Json] = NOTHING
    env: Mapping[str, Data] = NOTHING
    working_directory: Template | None = None
    secrets: tuple[str, ...] = ()
    runners: tuple[RunnerSpec, ...] = ()
    outputs: Mapping[str, Data] = NOTHING
    budget: Budget | None = None
    timeout: float | None = None
    # The most jobs in flight within this plan. The outermost plan always has a limit.
    max_jobs: int | None = None
    failure_mode: FailureMode = FailureMode.FAIL_FAST

    def walk(self) -> Iterator[Step]:
        for step in self.members.steps:
            yield from step.walk()

    def jobs(self) -> Iterator[JobSpec]:
        return (step.body for step in self.walk() if isinstance(step.body, JobSpec))

    def with_sub_plans(self) -> "list[Plan]":
        return [self, *(step.body.plan for step in self.walk() if isinstance(step.body, SubPlan))]
