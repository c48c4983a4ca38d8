"""The contract between the engine, which decides when a job runs, and a runner, which runs it."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from msgspec import Struct

from ci_parallel.core.attempts import AttemptOutput, Conversation, Forecast, Usage
from ci_parallel.core.files import FILES, Files
from ci_parallel.core.results import Changes, Item
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json
from ci_parallel.plan.steps import NOTHING, JobSpec, Step
from ci_parallel.templates.lookup import Names


class Limit(Struct, frozen=True):
    """A cap that jobs with an equal Limit share."""

    name: str
    max_parallel: int | None = None
    requests_per_minute: float | None = None
    # Whether other items of the same loop may fall under another limit, as with hosts.
    varies_by_item: bool = False


class LoopPosition(Struct, frozen=True):
    items: Sequence[Json]
    position: int

    @property
    def item(self) -> Json:
        return self.items[self.position]


class Upstream(Struct, frozen=True):
    """The cache keys of the jobs in a step or an item, combined for the steps that wait for it."""

    key: str
    # The `inputs` patterns of each of those jobs that did not run.
    skipped_inputs: frozenset[tuple[str, ...]] = frozenset()
    # Whether the outputs of any of those jobs may hold a secret.
    uses_secret: bool = False


class Exposure(Struct, frozen=True):
    """What the cache needs to know if its entries go where strangers can read them."""

    # The files that were not committed when the run began, relative to the workspace.
    uncommitted: frozenset[str]
    # Whether they may hold a secret that no job inherits, and so in a form that we cannot find.
    suspects_files: bool


class Scope(Struct, frozen=True):
    """What a step inherits from the steps around and before it."""

    names: Names
    # The variables that the plan and earlier jobs set, without those that the process inherited.
    env: Mapping[str, Json] = NOTHING
    # The names in `env` whose values a job wrote to `$GITHUB_ENV`.
    exported: frozenset[str] = frozenset()
    path: tuple[str, ...] = ()
    directory: str = ""
    # By runner: the names of the plan that declares it, for the templates in its settings.
    runner_names: Mapping[str, Names] = NOTHING
    conversations: Mapping[str, Conversation] = NOTHING
    # The runners whose conversation belongs to this list; the others are copies.
    own_conversations: frozenset[str] = frozenset()
    # The loops around the step, outermost first.
    loops: tuple[LoopPosition, ...] = ()
    # The values of the `runner` templates around the step, innermost first.
    chosen_runners: tuple[str, ...] = ()
    # The items that the step is within, from the outermost, and then its own.
    items: tuple[Item, ...] = ()
    in_worktree: bool = False
    # Whether the step, or one around it, has `save_to`.
    is_saved: bool = False
    # By key: the patches of the items that it is `after`, which a worktree starts from.
    earlier_patches: Mapping[str, Changes] = NOTHING
    # `round.feedback` of the rounds around the step, and of the rounds before those.
    feedback: tuple[str, ...] = ()
    # The engine calls this when a job starts that is not reused. See `Race`.
    on_new_work: Callable[[], None] | None = None
    # The cache keys of the steps and items that this step waits for, by their names.
    upstream: Mapping[str, Upstream] = NOTHING

    @property
    def files(self) -> Files:
        """The step's workspace. It is kept among the names, since the `read` filter needs it."""
        files: Files = self.names[FILES]
        return files

    def with_env(self, env: Mapping[str, Json], *, is_exported: bool = False) -> "Scope":
        names = {**self.names, "env": {**self.names["env"], **env}}
        exported = self.exported.union(env) if is_exported else self.exported.difference(env)
        return replace(self, names=names, env={**self.env, **env}, exported=exported)


class Job(Struct, frozen=True):
    key: str
    step: Step
    spec: JobSpec
    scope: Scope


class PreparedJob(ABC):
    """A job with its templates filled in, ready to be attempted."""

    default_retries = 0
    default_timeout: float | None = None
    # Whether the job counts against the budget. It then does not start once that is spent.
    paid = False
    # Whether a stored answer is as good as a new one: it has no side effect and never goes stale.
    pure = False
    # Whether the job gives a stored answer, and sends nothing.
    is_reused = False
    # Data that also decides the answer, but must stay out of the turn log.
    unlogged: Json = None
    # The type and settings of its runner, as far as they decide the answer.
    runner_identity = ""
    runner_name: str | None = None
    fingerprint: str | None = None
    similar_fingerprint: str | None = None
    # The most tokens that a model's reply may have.
    cap: int | None = None
    # What the job is waiting for, which a timeout's message mentions.
    waiting_for: str | None = None

    def __init__(self, request: dict[str, Json], limits: tuple[Limit, ...] = ()) -> None:
        # The request goes into the turn log, and identifies the job on resume.
        self.request = request
        # The limits are ordered from the widest to the narrowest. A 429 pauses the last.
        self.limits = limits

    @abstractmethod
    async def run(self, attempt: AttemptOutput) -> None:
        """Fill in `attempt`, as early as each part is known, or raise StepError.

        When cancelled, end whatever was started before letting the cancellation through.
        """

    def restore(self, attempt: AttemptOutput) -> None:  # noqa: B027 - most jobs have nothing to add
        """Add to a reused answer what is not stored with it.

        Raises StepError if the answer turns out to be unusable. The job then gets a real try.
        """

    async def preview(self, attempt: AttemptOutput) -> None:  # noqa: B027 - likewise
        """For a dry run: fill in what can be known without running anything."""

    def forecast(self) -> Forecast:
        """Estimates the usage of the next attempt. Only a paid job under a budget is asked."""
        return Forecast()

    def usage_with_estimates(self, attempt: AttemptOutput) -> Usage:
        """The usage to charge to a budget, with an estimate for each unreported figure."""
        return attempt.usage or Usage()


class WrappingJob(PreparedJob):
    """A job that adds work around a command, and is otherwise that command."""

    def __init__(self, inner: PreparedJob) -> None:
        super().__init__(inner.request, inner.limits)
        self.inner = inner
        self.is_reused, self.runner_name = inner.is_reused, inner.runner_name
        self.fingerprint, self.similar_fingerprint = inner.fingerprint, inner.similar_fingerprint
        self.default_timeout = inner.default_timeout

    async def preview(self, attempt: AttemptOutput) -> None:
        await self.inner.preview(attempt)


class Runner(Protocol):
    def prepare(self, job: Job) -> PreparedJob:
        """Fills in the job's templates, and starts nothing. Raises StepError."""
