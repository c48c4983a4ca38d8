"""What a worktree step starts from, and whether an earlier run has completed it from there."""

import asyncio
from collections.abc import Callable, Iterable, Mapping

from ci_parallel.core.answers import StoredAnswer, StoredStep
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.hints import with_hint
from ci_parallel.core.jobs import Scope
from ci_parallel.core.plan import Step, WorktreeSpec
from ci_parallel.core.results import Changes
from ci_parallel.core.structs import replace
from ci_parallel.core.text import chunks_of
from ci_parallel.core.values import listing
from ci_parallel.runners.answer_pool import AnswerPool
from ci_parallel.runners.services import Services
from ci_parallel.runners.worktrees.fingerprints import fingerprint_of, inputs_of
from ci_parallel.runners.worktrees.merge import PatchMerger
from ci_parallel.runners.worktrees.origin import Origin
from ci_parallel.runners.worktrees.patches import Patch, store_patch
from ci_parallel.runners.worktrees.worktree import GitWorktree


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
