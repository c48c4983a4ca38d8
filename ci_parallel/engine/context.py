"""What the engine is given for one run, and what its nodes share."""

import asyncio
import hashlib
import random
from collections.abc import Callable, Mapping
from enum import Enum, auto
from pathlib import Path
from typing import Protocol

from msgspec import Struct, field

from ci_parallel.core.attempts import Usage
from ci_parallel.core.bounds import MAX_ITEMS, MAX_UNSTARTED_RECORDS
from ci_parallel.core.errors import Code, Failure, StepError
from ci_parallel.core.events import Listener
from ci_parallel.core.files import Files, Provenance
from ci_parallel.core.labels import Excerpt
from ci_parallel.core.merging import exact_bytes_of, is_reply
from ci_parallel.core.results import Result
from ci_parallel.core.values import Json
from ci_parallel.plan.jobs import Runner
from ci_parallel.plan.steps import ItemReader
from ci_parallel.templates.lookup import Names

# Starts to copy a step's artifacts. It takes the node's `is_beside`, and its future gives the
# failure of the copy, if there is one.
KeepArtifacts = Callable[[Callable[[str], bool]], asyncio.Future[Failure | None]]


class Mode(Enum):
    REAL = auto()
    # A mock run and a dry run send no prompt, so no agent changes a file and no patch is applied.
    MOCK = auto()
    DRY = auto()


class Masking(Struct, frozen=True):
    """How the engine keeps secrets out of the text that it cuts, or sends to a model."""

    # This is called with each `env` and each sub-plan's inputs before they are used.
    add_from: Callable[[Mapping[str, Json]], None] = lambda variables: None
    redact: Callable[[str], str] = lambda text: text
    excerpt: Excerpt = lambda text, length, from_end=False: text[:length]


class ArtifactWatch(Protocol):
    def watch(self, key: str, root: Path, globs: list[str]) -> KeepArtifacts:
        """The engine calls this when a step with `artifacts` starts in the workspace `root`."""

    def watch_loop(self, key: str, root: Path) -> KeepArtifacts:
        """The engine calls this when an outermost loop around such steps starts."""


class EngineContext(Struct, frozen=True, kw_only=True):
    """The engine's only connection to the outside. Every node of a run has the same one."""

    # What every template may read: `inputs`, `env`, the workspace under `FILES`, and so on.
    names: Names
    runner: Runner
    read_items: ItemReader
    emit: Listener
    mode: Mode = Mode.REAL
    masking: Masking = Masking()
    artifacts: ArtifactWatch | None = None
    # The keys of the steps that the resumed run completed, numbered in the order of their ends.
    completed_before: Mapping[str, int] = field(default_factory=dict)
    # The time of day at which the event loop's clock read zero. The engine reads no other clock.
    epoch: float = 0.0
    # Gives a number from 0 to 1, to spread out retries.
    jitter: Callable[[], float] = random.random


class Saves:
    """Writes `save_to` files, unless that would overwrite the response of a concurrent step."""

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
        """Raises StepError. `is_beside` is `Node.is_beside` of the step that saves."""
        target = files.target(path)
        other = self._latest.get(target)
        if other and is_beside(other.key) and _digest_of(other) != _digest_of(result):
            raise StepError(
                Code.OUTPUT_ERROR,
                f"save_to: {other.key} has already saved other content to {excerpt(path, 200)}; "
                "give each its own file, for example with {{ loop.index }} in the name",
            )
        is_reused = any(inner.is_reused for inner in result.walk())
        files.save(path, exact_bytes_of(result), Provenance(is_reused, is_reply(result)))
        self._latest[target] = result


def _digest_of(result: Result) -> bytes:
    digest = hashlib.sha256()
    for chunk in exact_bytes_of(result):
        digest.update(chunk)
    return digest.digest()


class RunState(Struct):
    """What the nodes of one run add up together."""

    # The usage of each attempt that was not reused.
    usages: list[Usage] = field(default_factory=list)
    # An attempt was paid for at an unknown cost.
    has_unpriced: bool = False
    saves: Saves = field(default_factory=Saves)
    # The keys of the clean-ups that a stop has ended, or kept from starting.
    cut_off: list[str] = field(default_factory=list)
    # What is left of the limits that hold for the whole run.
    items_left: int = MAX_ITEMS
    unstarted_records_left: int = MAX_UNSTARTED_RECORDS
