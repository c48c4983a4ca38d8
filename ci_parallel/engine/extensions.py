"""Where features take part in a run. `run/features.py` fills in `Extensions`."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Protocol

from msgspec import Struct

from ci_parallel.core.attempts import Usage
from ci_parallel.core.errors import Failure
from ci_parallel.core.events import StepEnded
from ci_parallel.core.results import GroupDetails, Item, Result
from ci_parallel.core.values import Json
from ci_parallel.engine.dependencies import ItemGraph
from ci_parallel.engine.node import Node, Placement
from ci_parallel.engine.selection import EVERYTHING, Selection
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.steps import Loop, Order, Step


class Handover(Protocol):
    """Passes something from the members of one group to the members that wait for them."""

    def add(self, position: int, node: Node) -> None:
        """Takes note of a member that has ended, or of the step in it that others wait for."""

    def scope_for(self, scope: Scope, position: int) -> Scope:
        """Adds to a member's scope what it gets from the members that it waited for."""


class ItemTimings(Protocol):
    """How long the items of loops took in an earlier run. A loop is known by its key."""

    def has_loop(self, loop: str) -> bool: ...

    def of(self, loop: str, items: Sequence[Item]) -> list[int] | None:
        """The milliseconds of each item, or None if none of them is known."""


class RecordedLoop(Struct, frozen=True):
    """A loop whose items have run on other machines."""

    # By position. With `batch: auto` there are gaps, if some shards made more batches than others.
    items: Mapping[int, Json]
    details: GroupDetails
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
        """`follows_shard` says that the list as a whole waits for a sharded loop."""
        return ListDivision()

    def recorded_loop(self, loop: Loop, key: str) -> RecordedLoop | None:
        return None

    def share_of(self, loop: Loop, size: int) -> range:
        """The positions of the items that run here."""
        index, machines = self.place_of(loop)
        return range(index, size, machines)

    def balanced_share_of(self, loop: Loop, durations: Sequence[int]) -> Sequence[int]:
        """Like `share_of`, for a loop in which the duration of each item is known."""
        return range(len(durations))

    def place_of(self, loop: Loop) -> tuple[int, int]:
        """This machine's index among those that divide the loop, and their number."""
        return 0, 1

    def identify_items(self, loop: Loop, items: Sequence[Json]) -> tuple[int, str] | None:
        """The number and the digest of the items, if other machines must have the same."""
        return None

    def items_to_record(
        self, loop: Loop, items: Sequence[Json], root: Path
    ) -> Sequence[Json] | None:
        """The items, if `merge` should be able to name those that no machine finished."""
        return None

    def budget_shares(self, step: Step) -> int:
        """The number of equal parts into which the budget of this plan is divided."""
        return 1

    def spent_elsewhere(self, key: str) -> Iterable[Usage]:
        """The usage of the prompts within this plan that other machines have sent."""
        return ()

    def usage_of_repeats(self) -> Iterable[Usage]:
        """The usage of prompts that several machines sent, apart from the result that is kept."""
        return ()

    def other_versions(self, result: Result) -> Iterable[Result]:
        """Gives a group's result as each shard had it.

        Every shard runs the jobs that come before a sharded loop, but `merge` keeps one result.
        """
        return ()


class LoopCheck(Protocol):
    def __call__(self, key: str, members: Sequence[Result], *, is_whole: bool) -> Failure | None:
        """Judges a loop's ended items together. They may be only some, as in a shard."""


NodeType = Callable[[Placement, "Extensions"], Node]


class Extensions(Struct, frozen=True):
    # Each function gives the node type for a step that its feature takes over, or else None.
    node_types: Sequence[Callable[[Step], NodeType | None]] = ()
    # Each function makes a handover for one list of steps.
    step_handovers: Sequence[Callable[[Order], Handover]] = ()
    # Each function makes a handover for one loop with `after`.
    item_handovers: Sequence[Callable[[Loop, ItemGraph], Handover]] = ()
    division: Division = Division()
    timings: ItemTimings | None = None
    loop_checks: Sequence[LoopCheck] = ()
    selection: Selection = EVERYTHING
