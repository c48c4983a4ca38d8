"""Answers that earlier runs stored, and which job each belongs to."""

import hashlib
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple

from msgspec import Struct

from ci_parallel.core.events import StepEnded
from ci_parallel.core.keys import without_indexes
from ci_parallel.core.results import AttemptOutput
from ci_parallel.core.text import to_utf8
from ci_parallel.core.values import Json


class Owner(Struct, frozen=True):
    """Names a job in a way that survives a change in the order of a loop's items."""

    # The job's key without its indexes, such as `review[]/diff`. If `items` is unknown, its key.
    path: str
    # A digest of the item of each loop around it, outermost first.
    items: tuple[str, ...] = ()

    @classmethod
    def of(cls, key: str, items: tuple[str, ...]) -> "Owner":
        return cls(without_indexes(key), items) if items else cls(key)


class StoredStep(Struct, frozen=True):
    """A worktree step that an earlier run completed."""

    # Its end, and that of each step within.
    ends: Mapping[str, StepEnded]
    # A directory with the artifacts of those steps, if they could be kept.
    artifacts: Path | None


class StoredAnswer(Struct, frozen=True):
    fingerprint: str
    key: str
    owner: Owner
    # The run and the line of its turn log in which the answer was first given.
    origin: str
    # The commit that it was made on, and a digest of the changes. None for a model's answer,
    # which holds for any code.
    checkout: tuple[str | None, str | None] | None
    load: Callable[[], AttemptOutput]
    # For a whole worktree step. It takes the step's new key.
    load_step: Callable[[str], StoredStep] | None = None
    similar_fingerprint: str | None = None
    # Those of a worktree step's patch.
    files: Sequence[str] = ()
    # As `Changes.is_converted`.
    is_converted: bool = False


class StoredChange(NamedTuple):
    """How a run changed the workspace: by an `apply`, or by other steps."""

    # That of the `apply`, or of the step that found the change. Empty for the end of the run.
    key: str
    # The ids of the git trees before and after. There is no `tree` while the run goes on.
    base: str
    tree: str
    # The fingerprints of the worktree steps whose patches it applied.
    steps: Sequence[str] = ()
    # What it changed, as `git update-index --index-info` takes it.
    entries: Sequence[str] = ()
    # False from just before the first file is written until the `apply` has completed.
    is_written: bool = True
    # The commit that was checked out.
    head: str | None = None
    # With no `tree`: a digest of the workspace's path, and when the run began and ceased to work
    # on `base`.
    workspace: str = ""
    opened_at: float = 0
    killed_at: float = 0
    # Also with no `tree`: the id of `base` without the paths in `entries`, which need not count.
    essence: str = ""


def item_digest(item: Json) -> str:
    return hashlib.sha256(to_utf8(json.dumps(item, ensure_ascii=False))).hexdigest()[:16]
