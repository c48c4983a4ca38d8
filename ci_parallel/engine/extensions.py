"""Where features take part in a run. `run/features.py` fills in `Extensions`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from ci_parallel.core.attempts import LeftOut, Usage
from ci_parallel.core.errors import Failure
from ci_parallel.core.events import StepEnded, StepsPlanned, StepStarted
from ci_parallel.core.results import Item, Kind, Result, Status
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json
from ci_parallel.engine.context import EngineContext
from ci_parallel.engine.dependencies import ItemGraph
from ci_parallel.engine.failures import Severity, severity_of
from ci_parallel.engine.node import Node, Placement
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.steps import Loop, Order, Step


class Handover(Protocol):
    """Passes something from the members of one group to the members that wait for them."""

    def add(self, node: Node) -> None:
        """Takes note of a member that has ended."""

    def scope_for(self, scope: Scope, position: int) -> Scope:
        """Adds to a member's scope what it gets from the members that it waited for."""


class Durations(Protocol):
    """How long the items of loops took in an earlier run. A loop is known by its key."""

    def has_loop(self, loop: str) -> bool: ...

    def of(self, loop: str, items: Sequence[Item]) -> list[int] | None:
        """The milliseconds of each item, or None if none of them is known."""


class RecordedLoop(Struct, frozen=True):
    """A loop whose items have run on other machines."""

    items: Sequence[Json]
    left_out: tuple[LeftOut, ...] | None
    # By key: the end of each item, and of each step within one.
    ends: Mapping[str, StepEnded]


class ListDivision:
    """Decides where each step of one list runs. This base class runs them all here.

    `upstream` is a bit mask of the steps that a step waits for, as in `Order`.
    """

    # Whether some of the list runs elsewhere. Its schema, rules and `save_to` are then not applied.
    is_partial = False
    # Another machine has failed, so the list must run nothing that needs success.
    failure_elsewhere: Failure | None = None

    def follows_shard(self, upstream: int) -> bool:
        """Whether the step waits for a loop that is divided among machines."""
        return False

    def has_started_elsewhere(self, node: Node, upstream: int) -> bool:
        """Whether a loop within the step has run elsewhere. Its `if` is then not asked again."""
        return False

    def end_if_elsewhere(self, node: Node, upstream: int) -> bool:
        """Ends a step that has run elsewhere, or that will. Returns whether it did."""
        return False

    def will_run_elsewhere(self, position: int) -> bool:
        return False


class Division:
    """Decides which parts of a plan run on this machine. This base class runs them all here."""

    def of_list(self, steps: Sequence[Step], *, follows_shard: bool) -> ListDivision:
        return ListDivision()

    def recorded_loop(self, loop: Loop, key: str) -> RecordedLoop | None:
        return None

    def share_of(self, loop: Loop, size: int) -> range:
        """The positions of the items that run here."""
        return range(size)

    def balanced_share_of(self, loop: Loop, durations: Sequence[int]) -> Sequence[int]:
        """Like `share_of`, for a loop in which the duration of each item is known."""
        return range(len(durations))

    def identify_items(self, loop: Loop, items: Sequence[Json]) -> tuple[int, str] | None:
        """The number and the digest of the items, if other machines must have the same."""
        return None

    def budget_shares(self, step: Step) -> int:
        """The number of equal parts into which the budget of this plan is divided."""
        return 1

    def spent_elsewhere(self, key: str) -> Iterable[Usage]:
        """The usage of the prompts within this plan that other machines have sent."""
        return ()

    def other_versions(self, result: Result) -> Iterable[Result]:
        """A group's result as each machine had it, if several ran the same job."""
        return ()


NodeType = Callable[[Placement, "Extensions"], Node]


class Extensions(Struct, frozen=True):
    # Each function gives the node type for a step that its feature takes over, or else None.
    node_types: Sequence[Callable[[Step], NodeType | None]] = ()
    # Each function makes a handover for one list of steps.
    step_handovers: Sequence[Callable[[Order], Handover]] = ()
    # Each function makes a handover for one loop with `after`.
    item_handovers: Sequence[Callable[[Loop, ItemGraph], Handover]] = ()
    division: Division = Division()
    durations: Durations | None = None


# Ends a node with a result that was recorded before: by a shard, or by an earlier run.


def replay(node: Node, ends: Mapping[str, StepEnded]) -> None:
    """Ends the node as recorded. `ends` has its own end, and that of each step within it."""
    ended = ends[node.key]
    result = ended.result
    if node.launched_at is None:
        _announce_start(result, ends, node.context)
    _announce_members(result, ends, node.context)
    if result.status is Status.FAILED:
        severities = {severity_of(failure.error.code) for failure in result.failures()}
        node.severity = Severity.FATAL if severities - {Severity.ORDINARY} else Severity.ORDINARY
        # Whether its group tolerates it is decided again, over the failures of all the shards.
        result = replace(result, tolerated=node.tolerates_itself and result.tolerated)
    attempts = [inner.last_attempt for inner in result.walk() if inner.last_attempt]
    node.exports = tuple(attempt.process.export for attempt in attempts if attempt.process.export)
    node.end(result, ended.request)


def _announce_start(result: Result, ends: Mapping[str, StepEnded], context: EngineContext) -> None:
    if result.launched_at is not None:
        event = StepStarted(
            at=max(result.launched_at, result.ready_at or 0),
            key=result.key,
            step_id=result.step_id,
            kind=result.kind,
            work=result.work,
            item=result.item,
            in_loop=ends[result.key].in_loop,
            has_rounds=result.rounds.count is not None,
        )
        context.emit(event)


def _announce_members(
    result: Result, ends: Mapping[str, StepEnded], context: EngineContext
) -> None:
    """Emits the events that led up to a result, so that the new turn log is complete."""

    def announce(kind: Kind, members: Sequence[Result], jobs: int) -> None:
        at, keys = result.launched_at or result.completed_at, [member.key for member in members]
        context.emit(StepsPlanned(at, result.key, kind, keys, jobs, ends[result.key].in_loop))
        for member in members:
            _announce_start(member, ends, context)
            _announce_members(member, ends, context)
            context.emit(replace(ends[member.key], result=member))

    if rounds := result.rounds.results:
        announce(Kind.STEPS, rounds, sum(inner.is_job for inner in rounds) - result.is_job)
    # A step with rounds has the members of its last one, which are announced with that.
    if (members := result.own_members) and not (rounds and result.rounds.count):
        announce(result.kind, members, sum(member.is_job for member in members))
