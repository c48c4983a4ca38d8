"""Decides which artifacts belong to a reusable job or item, and whether they can come back."""

import hashlib
import os
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Protocol

from ci_parallel.core.bounds import MAX_TEXT_BYTES
from ci_parallel.core.keys import groups_around, is_within, without_indexes, without_rounds
from ci_parallel.features.resume.answers import StoredArtifacts
from ci_parallel.plan.steps import Data, Members
from ci_parallel.store.artifact_index import (
    ARTIFACTS,
    Claim,
    KeptFile,
    is_artifact_path,
    read_claims,
    read_index,
)
from ci_parallel.store.directory import TURN_LOG
from ci_parallel.store.log_records import is_end
from ci_parallel.store.reading import read_turn_log
from ci_parallel.system.files import read_bounded, sha256_of


class Restorer(Protocol):
    async def restore(self, key: str, files: Sequence[KeptFile]) -> None:
        """Puts the files into the workspace and the output directory. Raises StepError."""


def step_path(key: str) -> str:
    """Names the step of the plan that a key belongs to, as in `tests[]/build`."""
    return without_rounds(without_indexes(key))


class ClaimedFiles:
    """The artifacts in an earlier run's directory, by the steps that may have written them."""

    def __init__(self, directory: Path) -> None:
        self._directory = directory
        self._claims = read_claims(directory)
        self._index = read_index(directory)
        self._writers: dict[str, dict[str, str]] = {}
        for key, claims in self._claims.items():
            for path, claim in claims.items():
                if claim.is_written:
                    self._writers.setdefault(path, {})[key] = claim.sha256
        # The steps that failed or were cancelled, and the groups around them.
        self._failed: set[str] = set()
        log = directory / TURN_LOG
        for record in read_turn_log(log, skip_malformed=True) if self._claims else ():
            if is_end(record) and record["event"] in ("step_failed", "step_cancelled"):
                self._failed.update(groups_around(record["key"]), [record["key"]])

    def of(self, key: str, inner: Collection[str]) -> tuple[list[str], dict[str, str]]:
        """Returns the steps that looked for a job's or an item's files, and the files' digests.

        `inner` are the keys within an item, in the order of their ends. Any item may have written
        what a group around a loop has kept, so that gives a file that cannot come back.
        """
        around = [outer for outer in groups_around(key) if outer in self._claims]
        if any("[" in key.removeprefix(outer) and self._claims[outer] for outer in around):
            return list(map(step_path, around)), {"": ""}
        claims: dict[str, Claim] = {}
        # A step's own claim comes last, so that a later job's change to the file is noticed.
        keys = [step for step in (*around, *inner, key) if step in self._claims]
        for step in keys:
            claims |= self._claims[step]
        return sorted(set(map(step_path, keys))), {path: claims[path].sha256 for path in claims}

    def contents(self, key: str, digests: Mapping[str, str]) -> Iterator[tuple[str, int, bytes]]:
        """Yields the path, mode and content of each file that is intact and surely the step's."""
        room = MAX_TEXT_BYTES
        for path, sha256 in digests.items():
            if path in self._index and self._is_own(key, path, sha256):
                with suppress(OSError, ValueError):
                    content = read_bounded(self._directory / ARTIFACTS / path, room)
                    if hashlib.sha256(content).hexdigest() == sha256:
                        room -= len(content)
                        yield path, self._index[path].mode, content

    def _is_own(self, key: str, path: str, sha256: str) -> bool:
        """Whether the file cannot hold what a failed step wrote, or only part of several steps'."""
        return not any(
            writer in self._failed or written != sha256
            for writer, written in self._writers.get(path, {}).items()
            if not is_within(writer, key)
        )


class NeededArtifacts:
    """Checks stored answers against the `artifacts` of this run's plan."""

    def __init__(self, members: Members, root: Path) -> None:
        self._root = root
        self._globs = dict(_globs_in(members, ""))

    def globs_for(self, key: str) -> dict[str, Data]:
        """Returns the `artifacts` of a step and of the groups around it, by `step_path`."""
        paths = map(step_path, (*groups_around(key), key)) if self._globs else ()
        return {path: self._globs[path] for path in paths if path in self._globs}

    def to_restore(self, key: str, stored: StoredArtifacts) -> list[KeptFile] | None:
        """Returns the files, or None if they cannot all come back. Blocks, and raises StepError."""
        if not stored.steps.issuperset(self.globs_for(key)):
            return None
        files = stored.load()
        return files if all(map(self._can_come_back, files)) else None

    def _can_come_back(self, file: KeptFile) -> bool:
        """A file with other content is never replaced, since a person may have changed it."""
        target = self._root / file.path
        if not is_artifact_path(file.path):
            return False
        if not Path(os.path.realpath(target)).is_relative_to(self._root):
            return False
        if os.path.lexists(target):
            return target.is_file() and sha256_of(target) == file.sha256
        return file.source is not None


def _globs_in(members: Members, prefix: str) -> Iterator[tuple[str, Data]]:
    for step in members.steps:
        inner = step.each
        path = prefix + step.id + ("" if inner is step else "[]")
        if inner.artifacts:
            yield path, inner.artifacts
        if inner.members:
            yield from _globs_in(inner.members, f"{path}/")
