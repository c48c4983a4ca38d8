"""What the engine is given for one run."""

import asyncio
import hashlib
import os
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path

from msgspec import Struct, field

from ci_parallel.core.bounds import MAX_ITEMS, MAX_UNSTARTED_RECORDS
from ci_parallel.core.errors import Code, Failure, StepError
from ci_parallel.core.events import Listener
from ci_parallel.core.files import Files, Provenance
from ci_parallel.core.labels import Excerpt
from ci_parallel.core.merging import exact_bytes_of
from ci_parallel.core.results import Kind, Result
from ci_parallel.core.usage import Usage
from ci_parallel.core.values import Json
from ci_parallel.features.shards.recorded import Shard, ShardResults
from ci_parallel.features.shards.timings import Timings
from ci_parallel.features.worktrees.contract import Worktrees
from ci_parallel.plan.jobs import Runner
from ci_parallel.plan.steps import SourceKind
from ci_parallel.templates.lookup import Names

Items = Sequence[Json]
# Takes a workspace's root, and a source with its templates filled in. A source that reads the disk
# returns a future, so that the run can be stopped meanwhile.
Sources = Callable[[Path, SourceKind, Json], Items | asyncio.Future[Items]]
# Starts to copy a step's artifacts, given its node's `is_beside`. The step fails with the result.
KeepArtifacts = Callable[[Callable[[str], bool]], asyncio.Future[Failure | None]]


# `save_to`: writes a response, unless that would lose the response of a step beside it.


class Saves:
    def __init__(self) -> None:
        # By absolute path: the result that the file was last written from.
        self._latest: dict[str, Result] = {}

    def save(
        self,
        files: Files,
        path: str,
        result: Result,
        is_beside: Callable[[str], bool],
        excerpt: Excerpt,
    ) -> None:
        """`is_beside` is the saving node's own method. Raises StepError."""
        target = files.target(path)
        other = self._latest.get(target)
        if other and is_beside(other.key) and _digest_of(other) != _digest_of(result):
            raise StepError(
                Code.OUTPUT_ERROR,
                f"save_to: {other.key} has already saved other content to {excerpt(path, 200)}; "
                "give each its own file, for example with {{ loop.index }} in the name",
            )
        is_reused = any(inner.is_reused for inner in result.walk())
        files.save(path, exact_bytes_of(result), Provenance(is_reused, _is_reply(result)))
        self._latest[target] = result


def _digest_of(result: Result) -> bytes:
    digest = hashlib.sha256()
    for chunk in exact_bytes_of(result):
        digest.update(chunk)
    return digest.digest()


def _is_reply(result: Result) -> bool:
    if result.kind is Kind.STEPS and result.members:
        return _is_reply(result.last_step)
    return result.kind is Kind.PROMPT or any(map(_is_reply, result.members))


# What the engine is given for one run.


class EngineContext(Struct, kw_only=True, eq=False):
    """The engine's only connection to the outside. Every node of a run has the same one."""

    # What every template may read: `inputs`, `env`, the workspace under `FILES`, and so on.
    names: Names
    runner: Runner
    sources: Sources
    emit: Listener
    # Is told of each `env` and each sub-plan's inputs before they are used, as they may be secrets.
    on_variables: Callable[[Mapping[str, Json]], None] = lambda variables: None
    # None if the plan has no `worktree` and no `apply`.
    worktrees: "Worktrees | None" = None
    # Masks the secrets in text that is about to be cut, or to be sent to a model.
    redact: Callable[[str], str] = lambda text: text
    excerpt: Excerpt = lambda text, length, from_end=False: text[:length]
    # The keys that a resumed run has completed before, each with its rank in time.
    completed_before: Mapping[str, int] = field(default_factory=dict)
    # The time of day at which the event loop's clock read zero. The engine reads no other clock.
    epoch: float = 0.0
    # Gives a number from 0 to 1, to spread out retries.
    jitter: Callable[[], float] = lambda: os.urandom(1)[0] / 256
    # Set in a shard, and in a merge, respectively.
    shard: Shard | None = None
    shard_results: ShardResults | None = None
    timings: "Timings | None" = None
    # Is called as a step with `artifacts` starts, with its key, its workspace's root and the globs.
    watch_artifacts: Callable[[str, Path, list[str]], KeepArtifacts] | None = None
    # The same for an outermost loop around such steps.
    watch_loop_artifacts: Callable[[str, Path], KeepArtifacts] | None = None
    # Some job of the plan has `cache`.
    has_cache: bool = False
    # False in a mock run and in a dry run, where no agent changes a file and no patch is applied.
    is_real: bool = True
    is_dry_run: bool = False
    # Of each attempt that was not reused, and whether one was paid for at an unknown cost.
    usages: list[Usage] = field(default_factory=list)
    has_unpriced: bool = False
    saves: Saves = field(default_factory=Saves)
    # The keys of the clean-ups that a stop has ended, or kept from starting.
    cut_off: list[str] = field(default_factory=list)
    # What is left of the limits that hold for the whole run.
    items_left: int = MAX_ITEMS
    unstarted_records_left: int = MAX_UNSTARTED_RECORDS
