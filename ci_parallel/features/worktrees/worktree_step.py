"""A step with `worktree`: its rounds run in a private checkout, and leave a patch."""

from collections.abc import Callable
from functools import partial
from weakref import WeakKeyDictionary

from ci_parallel.core.errors import Code, Failure
from ci_parallel.core.events import Notice
from ci_parallel.core.results import Changes, Kind, Result, Status
from ci_parallel.core.structs import replace
from ci_parallel.core.values import to_text
from ci_parallel.engine.context import Mode
from ci_parallel.engine.dependencies import ItemGraph
from ci_parallel.engine.extensions import Extensions, NodeType
from ci_parallel.engine.loops import LoopGroup
from ci_parallel.engine.node import Node, Placement
from ci_parallel.engine.replay import replay
from ci_parallel.engine.rounds import RoundsGroup, as_failed
from ci_parallel.features.resume.answers import StoredStep
from ci_parallel.features.worktrees.apply_step import (
    ApplyGroup,
    leaves_patches,
    patches_in,
    reads_changes,
    scope_in,
)
from ci_parallel.features.worktrees.contract import StartingPoint, Worktree, Worktrees
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.steps import Assertion, Data, Loop, Step
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.template import render_list


class WorktreeNodes:
    """Chooses the node types of a run's `worktree` and `apply` steps, for the scheduler."""

    def __init__(self, worktrees: Worktrees) -> None:
        self._worktrees = worktrees
        self._by_loop: WeakKeyDictionary[LoopGroup, StartingPoint] = WeakKeyDictionary()

    def __call__(self, step: Step) -> NodeType | None:
        if step.worktree:
            return partial(WorktreeGroup, self._starting_point_of)
        return partial(ApplyGroup, self._worktrees) if step.kind is Kind.APPLY else None

    def _starting_point_of(self, node: Node) -> StartingPoint:
        """Returns a new starting point, or the one that all the items of the node's loop share."""
        loop = node.parent
        if not isinstance(loop, LoopGroup):
            return self._worktrees.starting_point(node.key, node.scope.files)
        if loop not in self._by_loop:
            self._by_loop[loop] = self._worktrees.starting_point(loop.key, loop.scope.files)
        return self._by_loop[loop]


class WorktreeGroup(RoundsGroup):
    """Runs a step in a worktree, or replays its stored result. It has one round by default."""

    _worktree: Worktree
    # What an earlier run stored for the step, if that can be reused.
    _stored: StoredStep | None = None
    _fingerprint: str | None = None
    _changes: Changes | None = None

    def __init__(
        self,
        starting_point_of: Callable[[Node], StartingPoint],
        placement: Placement,
        extensions: Extensions,
    ) -> None:
        super().__init__(placement, extensions)
        assert self.step.worktree
        self._spec = self.step.worktree
        self._starting_point_of = starting_point_of

    async def drive(self) -> None:
        spec, start = self._spec, self._starting_point_of(self)
        look_up = partial(start.look_up, self.key, self.step, self.scope)
        self._fingerprint, self._stored = await self.unless_stopped(look_up)
        if self._stored:
            return
        self._allow = None if spec.allow is None else _globs(spec.allow, self.scope.names)
        self._deny = _globs(spec.deny, self.scope.names)
        self._worktree = await self.unless_stopped(
            partial(start.check_out, spec, self.scope.earlier_patches)
        )
        # Assertions that read `changes` must wait until the round has ended and its patch is made.
        about_changes = tuple(filter(reads_changes, self.step.assertions))
        try:
            await self.run_rounds(scope_in(self._worktree, self.scope), about_changes)
        finally:
            await self._worktree.remove()
        if self.latest and self.latest.status is Status.FAILED:
            start.note_failure(
                [*(self._allow or ()), *(self._changes.files if self._changes else ())]
            )

    async def judge(
        self, result: Result, assertions: tuple[Assertion, ...], names: Names
    ) -> Result:
        """Adds the worktree's changes to a round's result, and fails it if they are rejected."""
        changes, rejection = await self._worktree.collect(self.key, self._allow, self._deny)
        self._changes = self._on_earlier_patches(changes)
        result = replace(result, changes=self._changes)
        if result.status is not Status.COMPLETED:
            return result
        if rejection:
            return as_failed(result, Failure(Code.PATCH_REFUSED, rejection))
        if self._spec.require_changes and not changes.files and self.context.mode is Mode.REAL:
            return as_failed(result, Failure(Code.NO_CHANGES, "no file has changed"))
        return await super().judge(result, assertions, names)

    def finish(self) -> None:
        if self._stored:
            self._replay(self._stored)
        else:
            super().finish()

    def with_totals(self, result: Result) -> Result:
        """Adds the changes, with a fingerprint for resume only if the step really completed."""
        changes = self._changes
        if changes and result.status is Status.COMPLETED and self.context.mode is Mode.REAL:
            changes = replace(changes, fingerprint=self._fingerprint)
        return replace(super().with_totals(result), changes=changes)

    def _replay(self, stored: StoredStep) -> None:
        if stored.artifacts:
            self.watch_artifacts(stored.artifacts, ["**"])
        elif any(step.artifacts for step in self.step.walk()):
            message = f"{self.key} is reused, and no artifacts were stored with it"
            self.context.emit(Notice(message, is_warning=True))
        ended = stored.ends[self.key]
        assert ended.result.changes
        changes = self._on_earlier_patches(ended.result.changes)
        work = replace(ended.result.work, name=self._name)
        result = replace(ended.result, item=self.item, work=work, changes=changes)
        replay(self, {**stored.ends, self.key: replace(ended, result=result)})

    def _on_earlier_patches(self, changes: Changes) -> Changes:
        """Records which items' patches these changes were made on top of."""
        return replace(changes, after=tuple(self.scope.earlier_patches))


class ItemPatches:
    """Under `after`, an item's worktree starts from the patches of the items that it waits for."""

    def __init__(self, loop: Loop, graph: ItemGraph) -> None:
        self._graph = graph
        self._leaves_patches = leaves_patches(loop.each)
        # For the position of each item that has passed: its patches, and those that it started
        # from.
        self._patches: dict[int, dict[str, Changes]] = {}

    def add(self, position: int, node: Node) -> None:
        assert node.result
        if self._leaves_patches:
            self._patches[position] = {**node.scope.earlier_patches, **patches_in(node.result)}

    def scope_for(self, scope: Scope, position: int) -> Scope:
        patches = dict(scope.earlier_patches)
        for earlier in self._graph.waits[position]:
            patches |= self._patches.get(earlier, {})
        return replace(scope, earlier_patches=patches)


def _globs(data: Data, names: Names) -> list[str]:
    return list(map(to_text, render_list(data, names)))
