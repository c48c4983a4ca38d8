"""Restores what a step of a workflow remembers before its run, and saves it afterwards.

All of it only saves time, so a failure is a line in the log. The exception is `merge: true`, which
cannot do without its shards.
"""

import os
import shutil
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path

import msgspec
from msgspec import Struct

from ci_parallel.core.bounds import MAX_TEXT_BYTES, MIB
from ci_parallel.core.errors import StepError, UsageError
from ci_parallel.core.results import Kind
from ci_parallel.core.structs import replace
from ci_parallel.core.values import listing, plural
from ci_parallel.features.cache.secret_use import (
    INHERITS_SECRET,
    READS_SUSPECT_FILE,
    expires_with_job,
)
from ci_parallel.features.cache.storage import CacheDirectory
from ci_parallel.features.shards.division import shard_identity
from ci_parallel.features.state.answers import check_resumable, extract_answers
from ci_parallel.features.state.downloads import MOST_BYTES, AmbiguousError, Downloader
from ci_parallel.features.state.entries import STATE_ERRORS, Entries, Series, series_of
from ci_parallel.features.state.identity import RECORD, USED_TIMINGS, WorkflowStep
from ci_parallel.features.state.pin import Pin
from ci_parallel.features.state.task_cache import INDEX, TaskCache, uncommitted_files
from ci_parallel.features.state.timings import renew_timings, timed_loops
from ci_parallel.github.artifacts import ArtifactService
from ci_parallel.github.cache import CacheService
from ci_parallel.github.service import ServiceError
from ci_parallel.github.workflow_files import WorkflowFiles
from ci_parallel.github.workflow_secrets import has_plan_of, unseen_secrets
from ci_parallel.plan.jobs import Exposure
from ci_parallel.run.context import RunContext
from ci_parallel.run.request import RunRequest
from ci_parallel.system.files import read_bounded, reason
from ci_parallel.system.http.client import HttpClient
from ci_parallel.system.tasks import in_stoppable_thread, in_thread

_MOST_REASONS = 5


class StateOptions(Struct, frozen=True):
    """What the action's inputs ask for, beyond the run's request."""

    # `merge: true`
    downloads_shards: bool
    # `resume: true`
    keeps_answers: bool
    # `keep-state`
    uses_cache_service: bool
    # Without `cache-dir`
    keeps_task_cache: bool
    # `upload-artifact`
    uploads: bool
    # `artifact-name`, or nothing
    own_artifact_name: str


class StepState:
    """The state of one use of the action."""

    def __init__(
        self,
        context: RunContext,
        options: StateOptions,
        client: HttpClient,
        say: Callable[[str], None],
    ) -> None:
        """Raises UsageError."""
        self._context = context
        self._request = request = context.request
        self._options = options
        self._client = client
        self._say = say
        self._is_merge = options.downloads_shards or bool(request.merge)
        self._step = step = self._identify()
        self.artifact_name = options.own_artifact_name or step.default_artifact_name()

        plan = context.loaded.plan
        is_divided = self._is_merge or request.shard is not None
        self._answers = series_of("answers", step)
        self._tasks = series_of("tasks", step)
        self._timings = (
            Series("timings", step.plan_name, step.plan)
            if is_divided
            else series_of("timings", step)
        )
        self._keeps_answers = options.keeps_answers and not request.is_mock
        self._keeps_timings = (
            options.uses_cache_service and request.timings is None and bool(timed_loops(plan))
        )
        self._task_cache: TaskCache | None = None
        has_cache = request.uses_cache and any(job.cache for job in plan.jobs())
        if has_cache and options.uses_cache_service and options.keeps_task_cache:
            directory = CacheDirectory(request.cache_path, request.cache_bytes)
            self._task_cache = TaskCache(directory, context.secrets)
        # An entry that was saved after a restore was cut short would hide the fuller one before it.
        self._is_restored = False
        self._had_answers = False
        self._unseen_secrets: list[str] = []
        self._used_timings: bytes | None = None

    async def restore(self) -> RunRequest:
        """Returns the request with what was downloaded for it. Raises UsageError."""
        request = self._request
        if self._options.downloads_shards:
            request = replace(request, merge=await self._download_shards())
        attempts = await self._download_attempts() if self._may_resume_attempt() else []
        # The timings come first, since the shards must agree on them and a large download is the
        # likeliest to end in an outage.
        needs_timings = self._keeps_timings and not self._is_merge
        if needs_timings and (timings := await self._restore_timings(attempts)):
            request = replace(request, timings=timings, restored=[timings])
        if self._keeps_answers:
            await self._restore_answers()
        if self._had_answers or attempts:
            restored = [*request.restored, self._runs]
            request = replace(request, is_rerun=bool(attempts), restored=restored)
            if request.resume:
                request = replace(request, also_resumed=self._runs)
            else:
                request = replace(request, resume=self._runs)
        if self._task_cache:
            request = replace(request, exposure=await in_thread(self._exposure))
            await self._restore_task_cache(self._task_cache)
        self._is_restored = True
        return request

    def artifact_members(self) -> dict[str, bytes]:
        """What the artifact needs beside the run's files, so that later jobs can use it."""
        members = {RECORD: msgspec.json.encode(self._step.record())}
        if self._used_timings is not None:
            members[USED_TIMINGS] = self._used_timings
        return members

    @property
    def has_anything_to_save(self) -> bool:
        saves_timings = self._keeps_timings and not self._request.shard
        return self._is_restored and bool(self._keeps_answers or self._task_cache or saves_timings)

    async def save(self) -> None:
        """The answers come first, since they were paid for and a signal leaves little time."""
        if self._keeps_answers:
            with self._reporting("the answers were not saved"):
                await self._save_answers()
        if self._keeps_timings and not self._request.shard:
            with self._reporting("the timings were not saved"):
                await self._save_timings()
        if self._task_cache:
            with self._reporting("the task cache was not saved"):
                await self._save_task_cache(self._task_cache)

    # Shards and earlier attempts, which come from this workflow run's artifacts.

    async def _download_shards(self) -> list[Path]:
        directories = []
        files = WorkflowFiles(self._request.environ)
        is_running_step = partial(has_plan_of, inputs=self._request.action_inputs)
        jobs = await in_thread(partial(files.shard_jobs, is_running_step))
        try:
            shards = await self._downloader().shards(self._step, jobs)
            root = self._new_path()
            for number, shard in enumerate(shards, start=1):
                directories.append(root / f"shard-{number}")
                await shard.unpack_into(directories[-1])
        except STATE_ERRORS as error:
            raise UsageError(f"`merge: true` cannot download the shards: {reason(error)}") from None
        reruns = [
            f"shard {number} from attempt {shard.record.attempt}"
            for number, shard in enumerate(shards, start=1)
            if self._step.attempt > 1 or shard.record.attempt > 1
        ]
        self._say(
            f"downloaded {plural(len(shards), 'shard')}"
            + (f", {listing(reruns)}" if reruns else "")
        )
        if len({_used_timings(directory) or b"" for directory in directories}) > 1:
            self._say(
                "the shards had different timings, as their logs explain; "
                "if they divided the items differently, re-run all jobs"
            )
        return directories

    def _may_resume_attempt(self) -> bool:
        plan = self._context.loaded.plan
        has_reusable = (
            bool(timed_loops(plan))
            or any(job.reuse or job.kind is Kind.PROMPT for job in plan.jobs())
            or any(step.worktree for step in plan.walk())
        )
        return self._step.attempt > 1 and self._options.uploads and has_reusable

    async def _download_attempts(self) -> list[Path]:
        """Returns the directories of the earlier attempts, oldest first.

        The latest normally carries the answers of the others, but not if it could not fetch them.
        """
        directories = []
        with self._reporting("no earlier attempt was restored"):
            downloader = self._downloader()
            own_name = self._options.own_artifact_name
            downloads = await downloader.earlier_attempts(self._step, own_name)
            for name, why in downloader.failures.items():
                self._say(f"the artifact {name} was not restored: {why}")
            if not downloads and not downloader.failures:
                self._say("this step has no artifact from an earlier attempt")
            for download in downloads:
                attempt = download.record.attempt
                with self._reporting(f"attempt {attempt} was not restored"):
                    directory = self._runs / f"attempt-{attempt:04}"
                    await download.unpack_into(directory)
                    check_resumable(directory)
                    directories.append(directory)
                    self._say(f"restored attempt {attempt} of this step")
        return directories

    # Answers, timings and the task cache, which are kept in GitHub's cache.

    async def _restore_answers(self) -> None:
        with self._reporting("no answers were restored"):
            # Runs are read in the order of their names, and the attempts are later than this one.
            directory = self._runs / "answers"
            if await self._entries.restore(self._answers, directory, MOST_BYTES):
                check_resumable(directory)
                self._had_answers = True
                self._say("restored the answers of this step's last run")
            else:
                self._say("there are no answers to restore yet")

    async def _save_answers(self) -> None:
        entries, output, directory = self._entries, self._context.output, self._new_path()
        has_reuse = any(job.reuse for job in self._context.loaded.plan.jobs())
        only_paid = has_reuse and await in_thread(self._may_commands_know_secret)
        if only_paid:
            self._say("only paid answers are saved, since a command may have encoded a secret")
        count = await in_thread(
            partial(extract_answers, output.path, directory, output.encoder, only_paid=only_paid)
        )
        # An entry with no answer still matters if it replaces a pass that has since failed.
        if count or self._had_answers:
            files = sorted(filter(Path.is_file, directory.rglob("*")))
            await entries.save(self._answers, directory, files, {})
            self._say(f"saved {plural(count, 'answer')}")
        else:
            self._say("there are no answers to save")

    async def _restore_timings(self, attempts: list[Path]) -> Path | None:
        """A re-run divides and batches its items as before, or it would find no pass to reuse."""
        known = [timings for timings in map(_used_timings, attempts) if timings is not None]
        timings, path = known[-1] if known else None, None
        with self._reporting("no timings were restored"):
            if timings is None:
                fetch = self._shared_timings if self._request.shard else self._newest_timings
                timings = await fetch()
            path = Path(self._context.scratch.write(timings, ".json")) if timings else None
            none = "this run's shards have none" if self._request.shard else "there are none yet"
            self._say("restored the timings" if path else f"no timings were restored: {none}")
        self._used_timings = timings if path else b""
        return path

    async def _shared_timings(self) -> bytes:
        async def newest_or_none() -> bytes:
            with self._reporting("the timings in GitHub's cache were not read"):
                return await self._newest_timings()
            return b""

        if not self._options.uploads:
            raise ServiceError("shards share them in an artifact, and `upload-artifact` is false")
        service = ArtifactService(self._request.environ, self._client)
        return await Pin(service, self._context.scratch, self._step).agree(newest_or_none)

    async def _newest_timings(self) -> bytes:
        return await self._entries.newest_timings(self._timings)

    async def _save_timings(self) -> None:
        context, entries, older = self._context, self._entries, b""
        with suppress(*STATE_ERRORS):
            older = await self._newest_timings()
        file, plan = Path(context.scratch.write(older, ".json")), context.loaded.plan
        timings = await in_thread(partial(renew_timings, file, plan, context.output.path))
        if timings:
            await entries.save_timings(self._timings, timings)
        self._say("saved the timings" if timings else "there are no timings to save")

    def _exposure(self) -> Exposure:
        """Blocks."""
        request, suspects_files = self._request, self._has_secret_beside_variables()
        if not (suspects_files or self._context.secrets.count):
            return Exposure(frozenset(), suspects_files)
        checkout = request.boundary or request.workspace
        files = uncommitted_files(checkout, request.workspace, request.environ)
        return Exposure(frozenset(files), suspects_files)

    def _has_secret_beside_variables(self) -> bool:
        """Whether an earlier step was given a secret, or one is among the inputs. Blocks."""
        request, redact = self._request, self._context.secrets.redact
        self._unseen_secrets = unseen_secrets(request.environ, request.action_inputs)
        has_secret_input = any(redact(text) != text for text in request.action_inputs.values())
        return bool(self._unseen_secrets) or has_secret_input

    def _may_commands_know_secret(self) -> bool:
        """Blocks."""
        context = self._context
        return self._has_secret_beside_variables() or any(
            context.secrets.is_secret_variable(name, value)
            for name, value in self._request.environ.items()
            if value and name not in context.key_names and not expires_with_job(name, value)
        )

    def _say_secret_uses(self, uses: Counter[str]) -> None:
        for use, count in uses.most_common(_MOST_REASONS):
            self._say(f"kept {_entries(count)} out of GitHub's cache, whose job {use}")
        if others := sum(count for _, count in uses.most_common()[_MOST_REASONS:]):
            self._say(f"kept {others:,} more out, for such reasons")
        if any(use.startswith(INHERITS_SECRET) for use in uses):
            self._say(
                'if a variable cannot reach a job\'s outputs, add "!NAME" to its `cache.env`, '
                "or give that secret only to the steps of the workflow that need it"
            )
        if self._unseen_secrets and any(use.startswith(READS_SUSPECT_FILE) for use in uses):
            self._say(
                f"an earlier step was given {listing(self._unseen_secrets)}, and may have put that "
                'in an uncommitted file; give this step the same in its `env`, and add "!NAME" to '
                "`cache.env`, so that it looks for the value in those files"
            )

    async def _restore_task_cache(self, cache: TaskCache) -> None:
        with self._reporting("the task cache was not restored"):
            unpacked = self._new_path()
            # The limit leaves room for the index, and for a `cache-size` that has been lowered.
            most_bytes = 2 * cache.directory.most_bytes + 64 * MIB
            if await self._entries.restore(self._tasks, unpacked, most_bytes):
                count = await in_stoppable_thread(partial(cache.take_in, unpacked))
                await in_thread(partial(shutil.rmtree, unpacked))
                self._say(f"restored the task cache: {_entries(count)}")
            else:
                self._say("there is no task cache to restore yet")
        with suppress(OSError):
            cache.note_start()

    async def _save_task_cache(self, cache: TaskCache) -> None:
        entries = self._entries
        selection = await in_stoppable_thread(cache.select)
        self._say_secret_uses(cache.secret_uses)
        if selection is None:
            self._say("the task cache has nothing new to save")
            return
        index = {INDEX: msgspec.json.encode(selection.index)}
        await entries.save(self._tasks, cache.directory.path, selection.files, index)
        withheld = f", without {selection.withheld} with a secret" if selection.withheld else ""
        self._say(f"saved the task cache: {_entries(len(selection.files))}{withheld}")

    # What those share.

    def _identify(self) -> WorkflowStep:
        context, request, plan_digest = self._context, self._request, None
        if request.shard and self._is_merge:
            raise UsageError(
                "`shard` and `merge` belong to different steps; give this step one of them"
            )
        if request.shard or self._is_merge:
            plan_digest = shard_identity(context.loaded, None, request.environ)["data_digest"]
        return WorkflowStep(
            request.environ,
            request.action_inputs,
            directory=os.path.relpath(request.workspace, request.boundary or request.workspace),
            shard=request.shard,
            plan_digest=plan_digest,
            is_mock=request.is_mock,
            redact=context.secrets.redact,
        )

    @cached_property
    def _entries(self) -> Entries:
        """Raises ServiceError."""
        if not self._options.uses_cache_service:
            raise ServiceError("`keep-state` is false")
        service = CacheService.from_environ(self._request.environ, self._client)
        if service is None:
            raise ServiceError("this step was given no cache service")
        return Entries(service, self._context.scratch)

    @cached_property
    def _runs(self) -> Path:
        """The directory of the downloaded runs to resume from."""
        return self._new_path()

    def _downloader(self) -> Downloader:
        """Raises ServiceError."""
        service = ArtifactService(self._request.environ, self._client)
        return Downloader(service, self._context.scratch)

    def _new_path(self) -> Path:
        """The run's private directory is outside the checkout, and is removed at the end."""
        return Path(self._context.scratch.new_path())

    @contextmanager
    def _reporting(self, what: str) -> Iterator[None]:
        try:
            yield
        except (*STATE_ERRORS, AmbiguousError, StepError, UsageError) as error:
            self._say(f"{what}: {reason(error)}")


def _used_timings(run: Path) -> bytes | None:
    """None if the step kept no timings, or was stopped before it had any."""
    with suppress(OSError, ValueError):
        return read_bounded(run / USED_TIMINGS, MAX_TEXT_BYTES)
    return None


def _entries(count: int) -> str:
    return f"{count:,} {'entry' if count == 1 else 'entries'}"
