"""What happens in a run, as it happens. Times are seconds since the epoch."""

from collections.abc import Callable, Sequence
from typing import NotRequired, TypeAlias, TypedDict

from msgspec import Struct

from ci_parallel.core.errors import Failure
from ci_parallel.core.results import Display, Item, Kind, Outcome, Result, UnstartedItems, Work
from ci_parallel.core.values import Json

# A setting's value, its layer (`origin`), and where it was written (`from`, a Python keyword).
Setting = TypedDict("Setting", {"value": int | str, "origin": NotRequired[str], "from": str})


class RunSettings(TypedDict):
    max_parallel: Setting
    failure_mode: Setting
    # The most jobs in flight at once. A step may have raised it above `max_parallel`.
    run_limit: int
    max_parallel_ceiling: Setting
    profile: NotRequired[str]


class RunStarted(Struct, frozen=True):
    at: float
    run_id: str
    name: str | None
    settings: RunSettings
    # Which plan, commit and shard this is, so that `merge` can tell what belongs together.
    identity: dict[str, Json]


class StepsPlanned(Struct, frozen=True):
    at: float
    # The group's key and kind; the key is empty for the plan itself.
    group: str
    kind: Kind
    keys: Sequence[str]
    jobs: int
    # Whether the group is an item of a loop, or within one. Other events use `in_loop` likewise.
    in_loop: bool
    # For a sharded loop: the number and the digest of all its items.
    all_items: tuple[int, str] | None = None
    # These describe the members in the report of a run that is killed before they start. A loop
    # gives one kind for all its items.
    kinds: Sequence[Kind] = ()
    work: Sequence[Work] = ()
    # For a sharded loop with `batch: auto`: the positions of each batch's items among all items.
    batches: Sequence[Sequence[int]] | None = None
    # For a sharded loop: all its items, by which `merge` names those that no shard finished.
    values: Sequence[Json] | None = None
    # For a sharded loop: the keys that are here only because this shard's own items need them.
    borrowed: Sequence[str] = ()


class StepStarted(Struct, frozen=True):
    at: float
    key: str
    step_id: str
    kind: Kind
    work: Work
    item: Item | None
    in_loop: bool
    # Whether the step has `rounds` or `worktree`. Its work is then done under its rounds' keys.
    has_rounds: bool = False
    display: Display | None = None
    request: dict[str, Json] | None = None


class LinesPrinted(Struct, frozen=True):
    """Whole lines from a job that is shown live, with secrets masked. The turn log omits them."""

    key: str
    lines: bytes
    is_stdout: bool


class StepRetrying(Struct, frozen=True):
    at: float
    key: str
    step_id: str
    kind: Kind
    # The attempt that failed.
    attempt: int
    error: Failure
    delay: float
    # When the attempt that failed began. None if there was none.
    began_at: float | None = None


class RoundRejected(Struct, frozen=True):
    """A round has completed, and then `until` or a check of its patch has turned it down."""

    at: float
    key: str
    error: Failure


class StepEnded(Struct, frozen=True):
    at: float
    result: Result
    concurrent_group: str | None
    request: dict[str, Json] | None
    in_loop: bool


class ItemsCancelled(Struct, frozen=True):
    at: float
    items: UnstartedItems
    # The events of the template, which stand for those of each item.
    events: Sequence[StepsPlanned | StepEnded]


class RunFinished(Struct, frozen=True):
    at: float
    outcome: Outcome
    artifact_index_sha256: str | None = None


class BugFound(Struct, frozen=True):
    """A job raised something other than StepError. It fails, and the run goes on."""

    key: str
    error: BaseException


class Notice(Struct, frozen=True):
    """A message for the person who reads the log. The turn log omits it."""

    message: str
    is_warning: bool = False

    @property
    def label(self) -> str:
        return "warning" if self.is_warning else "note"


Event: TypeAlias = (
    RunStarted
    | StepsPlanned
    | StepStarted
    | LinesPrinted
    | StepRetrying
    | RoundRejected
    | StepEnded
    | ItemsCancelled
    | RunFinished
    | BugFound
    | Notice
)
Listener: TypeAlias = Callable[[Event], None]
