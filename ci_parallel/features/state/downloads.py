"""Downloads this workflow run's artifacts: a step's earlier attempts, and a plan's shards.

A name only says which artifacts are worth a look. The record within each one decides.
"""

import asyncio
import re
import zipfile
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence, Set
from contextlib import suppress
from pathlib import Path

import msgspec
from msgspec import Struct

from ci_parallel.core.bounds import MIB
from ci_parallel.core.errors import UsageError
from ci_parallel.core.values import listing
from ci_parallel.features.shards.division import Shard
from ci_parallel.features.state.identity import (
    RECORD,
    RECORD_VERSION,
    DefaultName,
    WorkflowStep,
    WorkflowStepRecord,
    tag_of,
)
from ci_parallel.github.artifacts import ArtifactService, UploadedArtifact
from ci_parallel.github.service import ServiceError
from ci_parallel.github.workflow_files import ShardJobs
from ci_parallel.system.archives import unpack
from ci_parallel.system.files import reason
from ci_parallel.system.scratch import Scratch

MOST_BYTES = 16 * 1024 * MIB
_MOST_RECORD_BYTES = MIB
_DOWNLOADS_AT_ONCE = 4
# What reading the record raises if the artifact is somebody else's, or is damaged.
_NO_RECORD = (
    *(KeyError, msgspec.DecodeError),
    *(zipfile.BadZipFile, zlib.error, EOFError, OSError, RuntimeError, ValueError, OverflowError),
)


class AmbiguousError(Exception):
    """Another step of the run has this one's identity."""


class Download(Struct, frozen=True):
    """An artifact that the action has uploaded."""

    name: str
    record: WorkflowStepRecord
    archive: Path

    async def unpack_into(self, directory: Path) -> None:
        """Raises ArchiveError or OSError."""
        with self.archive.open("rb") as file:
            await unpack(file, directory, MOST_BYTES)
        self.archive.unlink()


class Downloader:
    def __init__(self, service: ArtifactService, scratch: Scratch) -> None:
        self._service = service
        self._scratch = scratch
        self._slots = asyncio.Semaphore(_DOWNLOADS_AT_ONCE)
        # Why each artifact that may be ours could not be read, by its name.
        self.failures: dict[str, str] = {}

    async def earlier_attempts(self, step: WorkflowStep, own_name: str | None) -> list[Download]:
        """Returns the step's artifacts, oldest first. Raises ServiceError and AmbiguousError.

        `own_name` is the input `artifact-name`.
        """
        artifacts = await self._service.list_artifacts()
        if own_name:
            # The name may have the number of the attempt in it.
            parts = re.split(rf"(?<![0-9]){step.attempt}(?![0-9])", own_name)
            pattern = re.compile("[0-9]+".join(map(re.escape, parts)))
            candidates = [artifact for artifact in artifacts if pattern.fullmatch(artifact.name)]
        else:
            named = [
                (artifact, name.attempt)
                for artifact in artifacts
                if (name := DefaultName.parse(artifact.name))
                and name.step_tag == tag_of(step.identity)
            ]
            _check_alone(step, [attempt for _, attempt in named])
            candidates = [artifact for artifact, _ in named]
        downloads = await self._download(candidates)
        own = [download for download in downloads if download.record.identity == step.identity]
        _check_alone(step, [download.record.attempt for download in own])
        earlier = [download for download in own if download.record.attempt < step.attempt]
        return sorted(earlier, key=lambda download: download.record.attempt)

    async def shards(self, merge: WorkflowStep, jobs: ShardJobs) -> list[Download]:
        """Returns the latest attempt of each shard. Raises ServiceError and UsageError."""
        artifacts = await self._service.list_artifacts()
        names = {artifact: DefaultName.parse(artifact.name) for artifact in artifacts}
        downloads = await self._download(
            artifact
            for artifact, name in names.items()
            if name and name.plan_tag == tag_of(merge.plan)
        )
        # What could not be read may be a later attempt, so an earlier one must not stand in for it.
        self._check_all_read(self.failures)
        attempts = _attempts_by_shard(downloads, merge, jobs.not_needed)
        if not attempts or _missing(attempts):
            # Only its content tells a shard with its own `artifact-name` from any other artifact.
            downloads += await self._download(
                artifact for artifact, name in names.items() if not name
            )
            attempts = _attempts_by_shard(downloads, merge, jobs.not_needed)
            found = {_without_digits(each.name) for shard in attempts.values() for each in shard}
            self._check_all_read(
                name
                for name in self.failures
                if not attempts or _missing(attempts) or _without_digits(name) in found
            )
        if not attempts:
            if unneeded := _attempts_by_shard(downloads, merge, set()):
                ids = sorted({each.record.job for shard in unneeded.values() for each in shard})
                raise UsageError(
                    f"`merge: true` found shards of this plan only from {listing(ids)}, which "
                    "this job does not need. See in the logs of the jobs in its `needs` why they "
                    "uploaded none, or add the shards' job there"
                )
            has_others = any(name and name.plan_tag for name in names.values())
            raise UsageError(_no_shards(has_others or any(each.record.shard for each in downloads)))
        _check_one_set(attempts, merge)
        # A job may also have changed the plan's file, and so have uploaded shards of another plan.
        uploaded = [artifact.name for artifact, name in names.items() if name and name.plan_tag]
        if absent := [
            job
            for job in sorted(jobs.expected - {each.record.job for each in downloads})
            if not any(name.startswith(f"ci-parallel-{job}-") for name in uploaded)
        ]:
            raise UsageError(
                f"`merge: true` found no shard from {listing(absent)}, which this job needs and "
                "which shards this plan. It did not get to that step, or its log says why the "
                "upload failed; re-run that job"
            )
        if missing := _missing(attempts):
            raise UsageError(
                f"`merge: true` found no artifact of shard {listing(missing, most=50)}. Its job "
                "did not get to that step, or its log says why the upload failed; re-run that job"
            )
        return [
            max(attempts[shard], key=lambda download: download.record.attempt)
            for shard in sorted(attempts)
        ]

    def _check_all_read(self, names: Iterable[str]) -> None:
        if name := next(iter(names), None):
            raise ServiceError(f"{name}: {self.failures[name]}")

    async def _download(self, artifacts: Iterable[UploadedArtifact]) -> list[Download]:
        return list(filter(None, await asyncio.gather(*map(self._download_if_ours, artifacts))))

    async def _download_if_ours(self, artifact: UploadedArtifact) -> Download | None:
        try:
            path = Path(self._scratch.new_path(".zip"))
            async with self._slots:
                with path.open("w+b") as file:
                    await self._service.download(artifact, file, MOST_BYTES)
            if record := _record_in(path):
                return Download(artifact.name, record, path)
            path.unlink()
            if DefaultName.parse(artifact.name):
                self.failures[artifact.name] = "it is damaged, or from another release"
        except (ServiceError, OSError) as error:
            self.failures[artifact.name] = reason(error)
        return None


def _record_in(path: Path) -> WorkflowStepRecord | None:
    with (
        suppress(*_NO_RECORD),
        zipfile.ZipFile(path) as archive,
        archive.open(RECORD) as member,
    ):
        record = msgspec.json.decode(member.read(_MOST_RECORD_BYTES), type=WorkflowStepRecord)
        return record if record.version == RECORD_VERSION else None
    return None


def _check_alone(step: WorkflowStep, attempts: Sequence[int]) -> None:
    """A step uploads once in an attempt, so any further artifact is another step's."""
    if max(Counter([*attempts, step.attempt]).values()) > 1:
        raise AmbiguousError(
            "another step of this run has the same job, matrix and inputs; "
            "give each its own value for the input `matrix`"
        )


def _attempts_by_shard(
    downloads: Iterable[Download], merge: WorkflowStep, other_jobs: Set[str]
) -> dict[Shard, list[Download]]:
    """Keeps the shards of the merge's plan that have no matrix value at odds with its own."""
    attempts: dict[Shard, list[Download]] = {}
    for download in downloads:
        record = download.record
        shared = record.matrix.keys() & merge.matrix.keys()
        agrees = all(record.matrix[name] == merge.matrix[name] for name in shared)
        is_meant = record.job not in other_jobs and merge.word in (None, record.shard_set)
        if record.shard and record.plan == merge.plan and agrees and is_meant:
            attempts.setdefault(record.shard, []).append(download)
    return attempts


def _missing(attempts: dict[Shard, list[Download]]) -> list[str]:
    total = max((shard.total for shard in attempts), default=0)
    numbers = range(1, total + 1)
    return [f"{number}/{total}" for number in numbers if Shard(number, total) not in attempts]


def _check_one_set(attempts: dict[Shard, list[Download]], merge: WorkflowStep) -> None:
    """Raises UsageError if the shards are of several sets, since either might be the wrong one."""
    by_number: dict[int, list[WorkflowStepRecord]] = {}
    for shard, downloads in sorted(attempts.items(), key=lambda pair: pair[0]):
        by_number.setdefault(shard.number, []).extend(download.record for download in downloads)
    for number, records in by_number.items():
        has_one_leg = len({record.leg for record in records}) == 1
        if not has_one_leg or len({record.attempt for record in records}) < len(records):
            jobs = listing(sorted({record.label for record in records}))
            hint = ". Under act, empty --artifact-server-path before each run"
            raise UsageError(
                f"`merge: true` found shard {number} of this plan more than once, from {jobs}. "
                "Merge each set in a job of its own, whose matrix has the values that set it "
                "apart, such as `os`; or give a set's steps and its merge one word as the input "
                "`matrix`"
                f"{hint if merge.is_under_act else ''}"
            )
    records = [record for same_number in by_number.values() for record in same_number]
    if len({record.shard_set for record in records}) > 1:
        jobs = listing(sorted({record.label for record in records}))
        raise UsageError(
            f"`merge: true` found shards of different jobs or steps, from {jobs}. If they are "
            "one set, give them and their merge one word as the input `matrix`; if not, see in "
            "the logs why the rest of each set was not uploaded"
        )
    if len(systems := {record.system for record in records}) > 1:
        raise UsageError(
            f"`merge: true` found shards of different systems, {listing(sorted(systems))}. Run "
            "all the shards of a set on one system, and merge each set in a job of its own"
        )


def _no_shards(has_others: bool) -> str:
    if has_others:
        return (
            "`merge: true` found shards in this run, but none of this plan. Give `merge` the same "
            "`plan`, `inputs`, `set`, `working-directory` and `mock` as the shards, and no matrix "
            "value or word that differs from theirs; or see in their logs why the upload failed"
        )
    return (
        "`merge: true` found no shard's artifact in this run. The job needs the shards' job in its "
        "`needs`, and the shards need `upload-artifact` left on"
    )


def _without_digits(name: str) -> str:
    return re.sub("[0-9]+", "", name)
