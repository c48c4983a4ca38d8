"""The worktrees of one run: the snapshots that they start from, and its turns at `apply`."""

import asyncio
import hashlib
import json
import os
import posixpath
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, closing, suppress
from functools import partial
from operator import attrgetter
from pathlib import Path
from typing import Any

from ci_parallel.core.errors import Code, StepError, with_hint
from ci_parallel.core.events import Notice
from ci_parallel.core.files import Files
from ci_parallel.core.results import Changes
from ci_parallel.core.structs import replace
from ci_parallel.core.text import chunks_of
from ci_parallel.core.values import Json, listing
from ci_parallel.features.resume.answers import AnswerPool, StoredAnswer, StoredStep
from ci_parallel.features.worktrees.apply import GitApply
from ci_parallel.features.worktrees.checkout import GitWorktree
from ci_parallel.features.worktrees.history import (
    Recognition,
    entries_at,
    undone_paths,
    write_entries,
)
from ci_parallel.features.worktrees.merge import PatchMerger
from ci_parallel.features.worktrees.origin import Origin, Patch, reporting_os_errors, store_patch
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.steps import JobSpec, RunnerSpec, Step, WorktreeSpec
from ci_parallel.plan.variables import names_for_runner
from ci_parallel.runners.dispatch import INCIDENTAL_SETTINGS
from ci_parallel.runners.services import Services
from ci_parallel.system.git.commits import Turn
from ci_parallel.system.git.snapshots import Directories, Snapshots
from ci_parallel.system.git.status import fetch_variables, repository_of
from ci_parallel.system.tasks import in_thread
from ci_parallel.templates.lookup import DottedName, Missing, Names, View, member, plain
from ci_parallel.templates.template import render

# The fields of a result that differ from run to run, though its answer is the same.
_VOLATILE = frozenset({"launched_at", "completed_at", "duration_ms", "attempts", "changes"})


# All that decides what a worktree step does, so that resume can tell when it may be reused.


def inputs_of(step: Step, scope: Scope) -> Json:
    """Everything but the workspace's files."""
    assert step.worktree
    return [
        step.worktree.definition,
        [loop.item for loop in scope.loops],
        [_value_at(path, scope.names) for path in step.worktree.reads],
        [dict(scope.env), scope.path, scope.directory, scope.chosen_runners],
        {name: conversation.messages for name, conversation in scope.conversations.items()},
        [_settings_of(runner, step, scope) for runner in _runners_in(step)],
        *(patch.sha256 for patch in scope.earlier_patches.values()),
    ]


def fingerprint_of(inputs: Json, files: Json) -> str:
    return hashlib.sha256(json.dumps([inputs, files]).encode()).hexdigest()[:32]


def _value_at(path: DottedName, names: Names) -> Json:
    """None for a name that exists only within the step."""
    value: Any = dict(names)
    try:
        for name in path:
            if not isinstance(value, View | dict | list):
                break  # the rest is a method or an index of this value
            value = member(value, name)
        return None if callable(value) else _stable(plain(value))
    except (Missing, StepError):
        return _stable(plain(value)) if isinstance(value, list) else None


def _stable(value: Json) -> Json:
    if isinstance(value, list):
        return [_stable(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    left_out = _VOLATILE if {"key", "status", "launched_at"} <= value.keys() else ()
    return {name: _stable(inner) for name, inner in value.items() if name not in left_out}


def _runners_in(step: Step) -> Iterator[RunnerSpec]:
    for inner in step.walk():
        if isinstance(job := inner.body, JobSpec):
            options = job.runner_choice.options.values() if job.runner_choice else ()
            yield from (
                one for one in (job.runner, *job.fallbacks, *options) if isinstance(one, RunnerSpec)
            )


def _settings_of(runner: RunnerSpec, step: Step, scope: Scope) -> Json:
    """A runner that a sub-plan declares within the step is a part of its definition already."""
    settings = {
        name: runner.settings[name] for name in sorted(runner.settings.keys() - INCIDENTAL_SETTINGS)
    }
    with suppress(KeyError, StepError):
        return [runner.type, render(settings, names_for_runner(runner, scope))]
    jobs = (inner.body for inner in step.walk() if isinstance(inner.body, JobSpec))
    in_use = (used for job in jobs for used in (job.runner, *job.fallbacks))
    if runner.name in scope.runner_names and any(runner is used for used in in_use):
        # A job within the step will set what is missing, and the other settings still count.
        return [runner.type, json.loads(json.dumps(settings, default=attrgetter("source")))]
    return None


# What a worktree step starts from, and whether an earlier run has completed it from there.


class GitStartingPoint:
    def __init__(
        self,
        start_snapshot: Callable[[], asyncio.Task[Origin]],
        pool: AnswerPool | None,
        services: Services,
        on_failure: Callable[[Iterable[str]], None],
    ) -> None:
        self._start_snapshot = start_snapshot
        self._pool = pool
        self._services = services
        self._on_failure = on_failure
        self._has_said = False
        self._snapshot: asyncio.Task[Origin] | None = None
        self._merger: PatchMerger | None = None
        self._merging = asyncio.Lock()

    async def look_up(self, key: str, step: Step, scope: Scope) -> tuple[str, StoredStep | None]:
        origin, pool = await self._origin(), self._pool
        inputs, snapshot = inputs_of(step, scope), origin.snapshot

        def fingerprints_on(trees: Iterable[str]) -> list[str]:
            place = [origin.prefix, snapshot.submodule_trees]
            return [fingerprint_of(inputs, [tree, *place]) for tree in trees]

        # The files may differ from those that it started from only by what the earlier run did.
        fingerprints = fingerprints_on([snapshot.tree, *origin.earlier_trees])
        if not (step.worktree and step.worktree.reuse):
            return fingerprints[0], None
        # Whatever else has changed, a patch that is in the workspace must not be made again.
        in_place = [
            answer.fingerprint
            for applied in origin.applies
            for fingerprint in fingerprints_on(applied.earlier_trees)
            for answer in (pool.similar_to(fingerprint, key, scope) if pool else ())
            if origin.holds(applied, fingerprint, answer.files)
        ]
        # A step that is applied but could not be stored runs again, and is not applied again.
        unedited = {step for one in origin.applies if not one.edited for step in one.change.steps}
        wanted = (
            in_place[:1] or [one for one in fingerprints if one in unedited][:1] or fingerprints
        )
        for fingerprint in wanted:
            answer = pool.take(fingerprint, key, scope) if pool else None
            if answer and (stored := self._restore(answer, key)):
                if in_place:
                    self._say_once_that_files_changed(key)
                return fingerprint, stored
        return wanted[0], None

    def failed(self, files: Iterable[str]) -> None:
        self._on_failure(files)

    async def check_out(self, spec: WorktreeSpec, patches: Mapping[str, Changes]) -> GitWorktree:
        origin = await self._origin()
        async with self._merging:
            self._merger = self._merger or PatchMerger(origin)
            merged = await self._merger.merge(patches)
        for key, conflict in merged.conflicts.items():
            others = listing(list(conflict.others)) or "the workspace"
            where = f" in {listing(list(conflict.files))}" if conflict.files else ""
            message = f"it cannot start from the items that it is after: {key} conflicts with"
            hint = "make one of those items come `after` the other"
            raise StepError(Code.CONFLICT, with_hint(f"{message} {others}{where}", hint))
        return await self._merger.check_out(merged.tree, spec)

    async def _origin(self) -> Origin:
        self._snapshot = self._snapshot or self._start_snapshot()
        # Other items wait for the same snapshot.
        return await asyncio.shield(self._snapshot)

    def _say_once_that_files_changed(self, key: str) -> None:
        if not self._has_said:
            self._has_said = True
            message = (
                f"the workspace has changed, but steps such as {key} are reused, since their "
                "patches are still applied. To run one again, revert its files"
            )
            self._services.emit(Notice(message))

    def _restore(self, answer: StoredAnswer, key: str) -> StoredStep | None:
        assert answer.load_step
        stored = answer.load_step(key)
        ends = dict(stored.ends)
        result = ends[key].result
        assert result.changes
        data = b"".join(chunks_of(result.changes.patch or ""))
        if (patch := Patch(data, data)).holds_secret(self._services.secrets):
            return None
        changes = store_patch(result.changes, key, patch, self._services)
        ends[key] = replace(ends[key], result=replace(result, changes=changes))
        return replace(stored, ends=ends)


# The worktrees of one run: the snapshots that they start from, and its turns at `apply`.


class GitWorktrees:
    def __init__(
        self,
        services: Services,
        own_paths: Sequence[Path],
        pool: AnswerPool | None,
        recognition: Recognition | None,
        *,
        is_real: bool,
    ) -> None:
        """A plan with no `apply` has no `recognition`. Only a real run may change the workspace."""
        self._services = services
        self._pool = pool
        self._own_paths = [
            os.path.relpath(path.resolve(), services.workspace) for path in own_paths
        ]
        self._recognition = recognition
        self._is_real = is_real
        self._git = services.new_git(fetch_variables(services.environ))
        self._snapshots: Snapshots | None = None
        self._tasks: set[asyncio.Task[Origin]] = set()
        self._locks: dict[Path, asyncio.Lock] = {}

    async def recover(self) -> None:
        """Before the first step. Raises nothing: a step that needs git will report an error."""
        recognition, workspace = self._recognition, self._services.workspace
        if recognition and (recognition.history.left_open or recognition.history.unfinished):
            with suppress(StepError, OSError), ExitStack() as stack:
                # Another run that has the turn may be writing these very files.
                may_write = self._is_real and (await self._new_turn(workspace, stack)).take()
                await recognition.recover(await self._snapshot(workspace), may_write=may_write)

    def starting_point(self, key: str, files: Files) -> GitStartingPoint:
        async def between_merges() -> Origin:
            async with self._lock_for(files):
                return await self._snapshot_for(key, files.root, passes=True)

        def start_snapshot() -> asyncio.Task[Origin]:
            self._tasks.add(task := asyncio.create_task(between_merges()))
            return task

        recognition = self._recognition_of(files.root)
        on_failure = recognition.add_failed_step if recognition else lambda files: None
        return GitStartingPoint(start_snapshot, self._pool, self._services, on_failure)

    async def begin_merge(self, key: str, files: Files, patches: Collection[Changes]) -> GitApply:
        lock, recognition = self._lock_for(files), self._recognition_of(files.root)
        history = recognition.history if recognition else None
        with ExitStack() as stack:
            await lock.acquire()
            stack.callback(lock.release)
            if self._is_real:
                with reporting_os_errors("lock the repository"):
                    await self._wait_for(key, await self._new_turn(files.root, stack))
            origin = await self._snapshot_for(key, files.root, passes=False)
            if self._is_real and await _put_back_undone(origin, patches):
                origin = await self._snapshot_for(key, files.root, passes=False)
            if history:
                stack.callback(history.pass_over, key)
            new_snapshot = partial(self._snapshot, files.root)
            return GitApply(key, origin, history, new_snapshot, stack.pop_all().close)

    async def finish(self) -> None:
        """After the last step. Raises nothing."""
        if self._recognition and self._recognition.history.latest:
            try:
                await self._recognition.finish(await self._snapshot(self._services.workspace))
            except StepError:
                with suppress(StepError):
                    await self._recognition.finish(None)

    async def close(self) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if self._snapshots:
            self._snapshots.directories.close()

    def _recognition_of(self, root: Path) -> Recognition | None:
        """None for a worktree, which no later run will find again."""
        return self._recognition if root == self._services.workspace else None

    def _lock_for(self, files: Files) -> asyncio.Lock:
        return self._locks.setdefault(files.root, asyncio.Lock())

    async def _new_turn(self, workspace: Path, stack: ExitStack) -> Turn:
        found = await self._git.run(self._root_of(workspace), "rev-parse", "--absolute-git-dir")
        return stack.enter_context(closing(Turn(Path(found.line))))

    async def _wait_for(self, key: str, turn: Turn) -> None:
        if not turn.take():
            self._services.emit(Notice(f"{key} waits for another run's `apply` in this repository"))
            await turn.wait()

    async def _snapshot_for(self, key: str, workspace: Path, *, passes: bool) -> Origin:
        origin, recognition = await self._snapshot(workspace), self._recognition_of(workspace)
        if self._pool and self._pool.has_converted_patch:
            # Version 1 knew the workspace by this tree.
            origin = replace(origin, earlier_trees=[origin.snapshot.view])
        return await recognition.recognised(key, origin, passes=passes) if recognition else origin

    def _root_of(self, workspace: Path) -> Path:
        root = repository_of(workspace, self._services.environ)
        if root is None:
            raise StepError(
                Code.GIT_ERROR,
                f"`worktree` and `apply` need a git repository, and {workspace} is in none; "
                "check the code out with git, or run `git init` there",
            )
        return root

    async def _snapshot(self, workspace: Path) -> Origin:
        root = self._root_of(workspace)
        prefix = workspace.relative_to(root).as_posix()
        paths = (posixpath.normpath(f"{prefix}/{path}") for path in self._own_paths)
        own_paths = [path for path in paths if path.partition("/")[0] != ".."]
        with reporting_os_errors("take a snapshot of the workspace"):
            if self._snapshots is None:
                await self._git.check_version()
                self._snapshots = Snapshots(self._git, Directories(self._services.scratch))
                await in_thread(self._snapshots.directories.remove_abandoned)
            await self._check_not_ignored(root, prefix)
            snapshot = await self._snapshots.take(root, own_paths)
        return Origin(self._services, self._snapshots.directories, snapshot, prefix, own_paths)

    async def _check_not_ignored(self, root: Path, prefix: str) -> None:
        if prefix == ".":
            return
        answer = await self._git.run(root, "check-ignore", "-q", f"./{prefix}", accepts=(0, 1))
        if answer.code == 0:
            message = f"the repository in {root} ignores {prefix}, so no change there would be seen"
            raise StepError(Code.GIT_ERROR, f"{message}; run `git init` there")


async def _put_back_undone(origin: Origin, patches: Collection[Changes]) -> bool:
    """The files of applied patches that a later step reverted. Says whether there were any."""
    entries = []
    for earlier in reversed(origin.applies):
        paths = origin.paths_applied_by(earlier, patches)
        if paths and (undone := paths & await undone_paths(origin, earlier.change)):
            entries += await entries_at(origin, earlier.change, undone)
    if entries:
        await write_entries(origin, entries)
    return bool(entries)
