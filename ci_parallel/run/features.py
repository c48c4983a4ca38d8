"""Hands the features to the layers, which import none of them.

A feature has an entry in each table that it needs. Those that decide what a run reads and writes,
such as resume and shards, are also called by the other modules of `run/`.
"""

import os
from collections.abc import Awaitable, Callable, Sequence
from functools import partial
from pathlib import Path

from ci_parallel.core.events import Listener
from ci_parallel.core.results import Kind
from ci_parallel.engine.context import Mode
from ci_parallel.engine.dependencies import ItemGraph
from ci_parallel.engine.extensions import Division, Extensions, Handover, LoopCheck, NodeType
from ci_parallel.engine.selection import Selection
from ci_parallel.features.artifacts.keeping import add_artifacts
from ci_parallel.features.cache.loading import add_cache
from ci_parallel.features.cache.runner import Cache, CachingRunner
from ci_parallel.features.cache.secret_use import SecretUse
from ci_parallel.features.cache.storage import CacheDirectory
from ci_parallel.features.cache.upstream import ItemKeys, StepKeys
from ci_parallel.features.items.loading import build_source
from ci_parallel.features.items.sources import SourceReader
from ci_parallel.features.junit.loading import add_junit
from ci_parallel.features.junit.loops import check_batches
from ci_parallel.features.junit.runner import JunitRunner
from ci_parallel.features.packages.source import PackageReader, PackagesSource, build_packages
from ci_parallel.features.parts.source import PartsSource, build_parts, read_parts
from ci_parallel.features.resume.answers import AnswerPool
from ci_parallel.features.resume.shard_items import add_rerun
from ci_parallel.features.review.diffs import DiffReader, DiffSource
from ci_parallel.features.review.gathering import FINDINGS_SCHEMA
from ci_parallel.features.review.linters import LinterRunner
from ci_parallel.features.review.loading import (
    build_diff,
    build_findings,
    quiet_linter,
    run_after_failure,
)
from ci_parallel.features.review.step import FindingsRunner, check_review_token
from ci_parallel.features.shards.batches import batching_node_type
from ci_parallel.features.shards.division import MergeDivision, ShardDivision, ShardResults
from ci_parallel.features.shards.timings import Timings
from ci_parallel.features.worktrees.contract import WorktreesInPlace
from ci_parallel.features.worktrees.history import History, Recognition
from ci_parallel.features.worktrees.loading import add_worktree, build_apply
from ci_parallel.features.worktrees.origin import StoredChange
from ci_parallel.features.worktrees.service import GitWorktrees
from ci_parallel.features.worktrees.worktree_step import ItemPatches, WorktreeNodes
from ci_parallel.loader.context import Builders
from ci_parallel.loader.load import Loaded, load_plan
from ci_parallel.plan.jobs import Runner
from ci_parallel.plan.steps import ItemReader, Loop, Order, Plan, Step
from ci_parallel.run.request import RunRequest
from ci_parallel.runners.dispatch import RUNNER_TYPES
from ci_parallel.runners.late_variables import LateVariables
from ci_parallel.runners.services import Services
from ci_parallel.templates.lookup import Names

BUILDERS = Builders(
    bodies={"apply": build_apply, "findings": build_findings},
    job_keys=[add_cache, add_junit, quiet_linter],
    step_keys=[run_after_failure, add_artifacts, add_worktree, add_rerun],
    item_source=partial(
        build_source, {"diff": build_diff, "packages": build_packages, "parts": build_parts}
    ),
    schemas={"findings": FINDINGS_SCHEMA},
)


def load(request: RunRequest) -> Loaded:
    """Raises PlanError."""
    return load_plan(
        request.source,
        request.options,
        workspace=request.workspace,
        environ=request.environ,
        runner_types=RUNNER_TYPES,
        builders=BUILDERS,
    )


def item_reader(services: Services) -> ItemReader:
    return SourceReader(
        {
            DiffSource: DiffReader(services),
            PackagesSource: PackageReader(services),
            PartsSource: read_parts,
        },
        services.emit,
    )


def job_runners(request: RunRequest, services: Services) -> dict[Kind, Runner]:
    """The runners of the kinds of job that features add."""
    matrix = request.action_inputs.get("matrix", "")
    return {Kind.FINDINGS: FindingsRunner(services, is_mock=request.is_mock, matrix=matrix)}


# What a real run checks before any job starts. Each raises UsageError.
CHECKS: Sequence[Callable[[Plan, Names, LateVariables], None]] = [check_review_token]


class Features:
    """Sets up those of the plan's features that wrap the runner or take part in scheduling."""

    def __init__(
        self,
        request: RunRequest,
        plan: Plan,
        services: Services,
        mode: Mode,
        runner: Runner,
        pool: AnswerPool | None,
        applies: Sequence[StoredChange],
        save_applies: Callable[[Sequence[StoredChange]], None] = lambda applies: None,
    ) -> None:
        """`pool` and `applies` are what earlier runs have stored."""
        self.runner = runner
        self.listeners: list[Listener] = []
        self._request = request
        self._services = services
        self.node_types: list[Callable[[Step], NodeType | None]] = [batching_node_type]
        self._step_handovers: list[Callable[[Order], Handover]] = []
        self._item_handovers: list[Callable[[Loop, ItemGraph], Handover]] = []
        self._loop_checks: list[LoopCheck] = []
        self._before: list[Callable[[], Awaitable[None]]] = []
        self._after: list[Callable[[], Awaitable[None]]] = []
        if any(job.cache for job in plan.jobs()):
            self._add_cache()
        if any(step.schema for step in plan.walk()):
            self._add_linters(plan)
        if any(job.junit for job in plan.jobs()):
            self.runner = JunitRunner(self.runner, services)
            self._loop_checks.append(partial(check_batches, services))
        if any(step.worktree or step.kind is Kind.APPLY for step in plan.walk()):
            history = History(
                applies, save_applies, services.workspace, resumes=bool(request.resume)
            )
            self._add_worktrees(plan, mode, pool, history)

    def extensions(
        self, shards: ShardResults | None, timings: Timings | None, selection: Selection
    ) -> Extensions:
        division = MergeDivision(shards) if shards else Division()
        if self._request.shard:
            division = ShardDivision(self._request.shard)
        return Extensions(
            self.node_types,
            self._step_handovers,
            self._item_handovers,
            division,
            timings,
            self._loop_checks,
            selection,
        )

    async def before_first_step(self) -> None:
        for work in self._before:
            await work()

    async def after_last_step(self) -> None:
        for work in self._after:
            await work()

    def _add_cache(self) -> None:
        request, path = self._request, self._request.source.path
        cache = Cache(
            CacheDirectory(request.cache_path, request.cache_bytes),
            self._services,
            plan_name=os.path.relpath(path, request.workspace) if path else request.source.name,
            own_paths=request.own_paths(),
            secret_use=SecretUse(self._services, request.exposure),
            is_on=request.uses_cache,
        )
        self._services.closing.push_async_callback(cache.close)
        self.runner = CachingRunner(self.runner, cache)
        self.listeners.append(cache.on_event)
        self._step_handovers.append(StepKeys)
        self._item_handovers.append(ItemKeys)
        self._loop_checks.append(cache.empty_outputs.check)

    def _add_linters(self, plan: Plan) -> None:
        self.runner = LinterRunner(self.runner, self._services, plan)

    def _add_worktrees(
        self, plan: Plan, mode: Mode, pool: AnswerPool | None, history: History
    ) -> None:
        request, services = self._request, self._services
        # The shell may have sent our output to a file in the workspace.
        streams = (Path("/dev", name).resolve() for name in ("stdout", "stderr"))
        logs = [path for path in streams if path.is_file()]
        plans = [request.workspace / request.source.path] if request.source.path else []
        incidental = [
            os.path.relpath(path.resolve(), services.workspace) for path in (*plans, *logs)
        ]
        has_apply = any(step.kind is Kind.APPLY for step in plan.walk())
        worktrees = GitWorktrees(
            services,
            [*request.own_paths(), *logs],
            pool,
            Recognition(history, incidental) if has_apply else None,
            is_real=mode is Mode.REAL,
        )
        services.closing.push_async_callback(worktrees.close)
        self._item_handovers.append(ItemPatches)
        if mode is not Mode.DRY or pool:
            self._before.append(worktrees.recover)
        self._after.append(worktrees.finish)
        if mode is Mode.DRY:  # it needs git only to find the steps that resume would reuse
            self.node_types.append(WorktreeNodes(WorktreesInPlace(worktrees if pool else None)))
        else:
            self.node_types.append(WorktreeNodes(worktrees))
