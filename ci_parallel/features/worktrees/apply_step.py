"""The `apply` step: merges patches, leaves out those that break `check`, and applies the rest."""

from collections.abc import Iterator, Mapping, Sequence
from functools import partial

from msgspec import Struct

from ci_parallel.core.attempts import AttemptOutput
from ci_parallel.core.errors import Code, Failure, StepError, TemplateError, split_hint, with_hint
from ci_parallel.core.events import Notice, StepEnded, StepsPlanned
from ci_parallel.core.files import FILES
from ci_parallel.core.keys import item_key
from ci_parallel.core.results import Changes, Item, Kind, Result, RoundResults, Status, Work
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, describe, listing, plural
from ci_parallel.engine.context import Mode
from ci_parallel.engine.extensions import Extensions
from ci_parallel.engine.failures import FailureCounter, Severity
from ci_parallel.engine.node import Placement
from ci_parallel.engine.rounds import DrivenGroup, Stopped
from ci_parallel.features.worktrees.contract import Conflict, Merge, MergedTree, Worktree, Worktrees
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.steps import Apply, Assertion, Step
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.views import results_in, whole_result

_LISTS = (Kind.STEPS, Kind.PLAN)
# Pairs of a loop's id and the name of its item variable.
_Variables = Sequence[tuple[str, str]]

_ONLY_IN_WORKSPACE = (
    "the check passed in a private checkout, which may have tested the workspace's unchanged code, "
    "as it can after `pip install -e .` or through a linked node_modules: set PYTHONPATH in the "
    "plan's `env`, or install within the check. Or it depends on ignored files. "
    "If it uses `git diff`, start it with `git add -A`"
)


class PatchSource(Struct, frozen=True):
    """A step that `apply` takes from: a worktree step, or an unfinished group around one."""

    result: Result
    # The variables of the loops around the step, which the `commit` template may read.
    names: Mapping[str, Json]
    item: Json

    @property
    def patch(self) -> Changes | None:
        """The step's changes, or None if it did not complete or changed nothing."""
        changes = self.result.changes
        is_completed = self.result.status is Status.COMPLETED
        return changes if is_completed and changes and changes.files else None

    @property
    def label(self) -> str:
        is_short = isinstance(self.item, str) and len(self.item) <= 80
        return f"{self.result.key} ({self.item})" if is_short else self.result.key


class ApplyGroup(DrivenGroup):
    """Runs an `apply`. Each run of `check` is a round.

    The patches are reported as its members, but they have no nodes, since nothing runs for them.
    """

    # What the step did to the workspace. It is set only if the step completes.
    _changes: Changes | None = None
    # Whether only writing and committing are left, which a timeout must not interrupt.
    _is_finishing = False

    def __init__(self, worktrees: Worktrees, placement: Placement, extensions: Extensions) -> None:
        super().__init__(placement, extensions)
        self._worktrees = worktrees

    def open(self) -> None:
        assert isinstance(self.step.body, Apply)
        self._spec = self.step.body
        sources = find_sources(self._spec, self.scope.names)
        self._failed_sources = [
            source.result.key for source in sources if source.result.status is Status.FAILED
        ]
        # Both are indexed by the key of the step that made the patch, in the order of merging.
        self._sources = {source.result.key: source for source in sources if source.patch}
        self._patches = {source.result.key: source.patch for source in sources if source.patch}
        commit = self._spec.commit
        self._messages = {
            key: self.context.masking.redact(commit.text({**self.scope.names, **source.names}))
            for key, source in self._sources.items()
            if commit
        }
        self._rejected: dict[str, Failure] = {}
        # Why `check` fails on each tree that it has run on, or None if it passes there.
        self._check_failures: dict[str, str | None] = {}
        self._report_left_out(sources)
        super().open()
        self.counter = FailureCounter(self.step, len(self._patches))

    async def drive(self) -> None:
        begin = self._worktrees.begin_merge
        merge = await self.unless_stopped(
            partial(begin, self.key, self.scope.files, self._patches.values())
        )
        try:
            self._changes = await self._apply(merge)
        finally:
            merge.close(is_applied=bool(self._changes and self._changes.files))

    async def _apply(self, merge: Merge) -> Changes | None:
        """Returns the workspace's changes, or None if too many patches are rejected."""
        merged = await self._merge_passing(merge)
        if len(self._rejected) > self.counter.allowance:
            return None
        if not merged.steps and (self._rejected or self._failed_sources):
            left_out = [key for key in self._patches if key in self._rejected]
            why = f"{listing([*self._failed_sources, *left_out])} failed"
            raise StepError(Code.STEP_FAILED, f"no patch was applied: {why}")
        changes = await self.unless_stopped(partial(merge.changes, merged, self._patches))
        self._check_assertions_before_writing(changes)
        if self.context.mode is not Mode.REAL:
            self.context.emit(Notice(f"{self.key} changes no file, since this is a mock run"))
            return Changes((), changes.base)
        if merge.is_new(merged):
            await self._write(merge, merged)
        else:
            self._is_finishing = True
            await merge.keep(merged, self._patches, self._messages)
        return changes

    async def _write(self, merge: Merge, merged: MergedTree) -> None:
        """Writes the merged tree and runs `check` on it. A failure or a stop undoes the change."""
        self._is_finishing = self._spec.check is None
        await merge.write(merged, self._patches)
        try:
            # `check` runs again here, since a test that imports an installed copy of the
            # workspace's code does not see the patches in a private checkout.
            if why := await self._why_check_fails_in(self.scope):
                message = f"the change is undone, since in the workspace {split_hint(why)[0]}"
                raise StepError(Code.CHECK_FAILED, with_hint(message, _ONLY_IN_WORKSPACE))
            self._is_finishing = True
            await merge.keep(merged, self._patches, self._messages)
        except (StepError, Stopped):
            await merge.undo()
            raise

    def _time_out(self) -> None:
        """Ignores a timeout once no `check` is left, since writing cannot be stopped halfway."""
        if not self._is_finishing:
            super()._time_out()

    def _check_assertions_before_writing(self, changes: Changes) -> None:
        """Checks `assert` on the result that the step would have. Raises StepError or Stopped."""
        if self.halt:
            raise Stopped
        members = tuple(self._members(is_applied=True))
        result = replace(self.make_result(Status.COMPLETED), members=members, changes=changes)
        # In a mock run no agent has changed anything.
        is_real = self.context.mode is Mode.REAL
        self.check_assertions(
            result, [check for check in self.step.assertions if is_real or not reads_changes(check)]
        )

    async def _merge_passing(self, merge: Merge) -> MergedTree:
        """Rejects patches until the rest pass `check`, or until too many have been rejected."""
        broken: dict[str, Failure] = {}
        while True:
            # Each pass merges all patches again, since one may have conflicted only with a patch
            # that has since been found broken.
            patches = {key: patch for key, patch in self._patches.items() if key not in broken}
            merged = await self.unless_stopped(partial(merge.merge, patches))
            conflicts = {
                key: self._conflict_failure(conflict) for key, conflict in merged.conflicts.items()
            }
            self._rejected = broken | conflicts
            allowance = self.counter.allowance
            has_too_many = len(broken) > allowance or (bool(conflicts) and not allowance)
            if has_too_many or not await self._why_check_fails(merge, merged.tree):
                return merged
            key, why = await self._bisect(merge, merged)
            broken[key] = Failure(Code.CHECK_FAILED, f"with this patch, {why}")

    async def _bisect(self, merge: Merge, merged: MergedTree) -> tuple[str, str]:
        """Returns the key of the first patch after which `check` fails, and why it fails."""
        untouched = await self.unless_stopped(partial(merge.merge, {}))
        if why := await self._why_check_fails(merge, untouched.tree):
            raise StepError(Code.CHECK_FAILED, f"even with no patch, {why}")
        keys, trees = list(merged.steps), list(merged.steps.values())
        # The search starts after the last tree that is already known to pass.
        low = max(
            (
                position + 1
                for position, tree in enumerate(trees)
                if self._check_failures.get(tree, "") is None
            ),
            default=0,
        )
        high = len(trees) - 1
        while low < high:
            middle = (low + high) // 2
            if await self._why_check_fails(merge, trees[middle]):
                high = middle
            else:
                low = middle + 1
        return keys[high], self._check_failures[trees[high]] or ""

    async def _why_check_fails(self, merge: Merge, tree: str) -> str | None:
        """Runs `check` in a private checkout, once for each tree. Returns None if it passes."""
        if self._spec.check is None:
            return None
        if tree not in self._check_failures:
            # Each run gets a new checkout, so that it cannot pass on what an earlier one built.
            worktree = await self.unless_stopped(
                partial(merge.check_out, tree, self._spec.worktree)
            )
            try:
                scope = scope_in(worktree, self.scope)
                self._check_failures[tree] = await self._why_check_fails_in(scope)
            finally:
                await worktree.remove()
        return self._check_failures[tree]

    async def _why_check_fails_in(self, scope: Scope) -> str | None:
        if self._spec.check is None:
            return None
        result = (await self.run_round(self._spec.check, scope)).result
        assert result
        if self.halt:
            raise Stopped
        return result.error and f"`check` fails ({result.key}): {result.error.message}"

    def _conflict_failure(self, conflict: Conflict) -> Failure:
        labels = (
            self._sources[key].label if key in self._sources else key for key in conflict.others
        )
        others, files = listing(list(labels)), listing(list(conflict.files))
        if conflict.lacks_others:
            return Failure(Code.CONFLICT, f"it was made on top of {others}, which is left out")
        if not conflict.files:
            return Failure(Code.CONFLICT, "it was made on other code, and does not fit this")
        if conflict.are_ignored:
            return Failure(Code.CONFLICT, f"it would replace {files}, which git ignores")
        others = others or "changes that were made to the workspace meanwhile"
        return Failure(Code.CONFLICT, f"it conflicts with {others} in {files}")

    def _report_left_out(self, sources: list[PatchSource]) -> None:
        """Tells the user which steps gave no patch, and why."""
        completed = [source for source in sources if source.result.status is Status.COMPLETED]
        unchanged = [source.result.key for source in completed if not source.patch]
        reasons = {"failed": self._failed_sources, "changed nothing": unchanged}
        left_out = [f"{listing(keys)} {reason}" for reason, keys in reasons.items() if keys]
        if left_out or not self._patches:
            count = plural(len(self._patches), "patch")
            self.context.emit(Notice("; ".join([f"{self.key} has {count} to apply", *left_out])))

    def finish(self) -> None:
        self.own_error = self.own_error or (self.error.failure if self.error else None)
        if not self.was_stopped:
            for position, key in enumerate(self._patches):
                if key in self._rejected:
                    self.counter.add(position, Severity.ORDINARY)
        members = self._members(is_applied=bool(self._changes))
        now = self.scheduler.now()
        if members:
            keys = [member.key for member in members]
            self.context.emit(
                StepsPlanned(now, self.key, self.kind, keys, 0, self.in_loop, kinds=[Kind.PATCH])
            )
        for member in members:
            self.context.emit(StepEnded(now, member, None, None, self.in_loop))
        self.is_cut_short = self.was_stopped
        failed = [
            member for member in members if member.status is Status.FAILED and not member.tolerated
        ]
        self.merge(members, failed)

    def make_result(self, status: Status) -> Result:
        rounds = RoundResults(results=self.round_results)
        return replace(super().make_result(status), changes=self._changes, rounds=rounds)

    def verified(self, result: Result) -> Result:
        """Checks nothing, since the assertions were checked before the workspace changed."""
        return result

    def _members(self, *, is_applied: bool) -> list[Result]:
        return [
            self._member(position, key, is_applied) for position, key in enumerate(self._patches)
        ]

    def _member(self, position: int, key: str, is_applied: bool) -> Result:
        """Returns the result that stands for one patch in reports."""
        source, patch, now = self._sources[key], self._patches[key], self.scheduler.now()
        member = Result(
            key=item_key(self.key, position),
            step_id=self.step.id,
            kind=Kind.PATCH,
            status=Status.COMPLETED,
            completed_at=now,
            launched_at=self.launched_at,
            ready_at=self.launched_at,
            work=Work(source.result.key),
            item=Item(position, source.item),
            changes=replace(patch, fingerprint=None, reused_from=None, after=()),
        )
        if self.was_stopped and self.halt:
            return replace(member, status=Status.CANCELLED, error=self.halt.error, stop=self.halt)
        if error := self._rejected.get(key):
            tolerated = not self.counter.exceeded
            return replace(
                member, status=Status.FAILED, error=error, has_own_error=True, tolerated=tolerated
            )
        if not is_applied:
            return replace(member, status=Status.SKIPPED, skip_reason=f"{self.key} failed")
        if self.context.mode is not Mode.REAL:
            return replace(member, status=Status.SKIPPED, skip_reason="this is a mock run")
        return replace(member, last_attempt=AttemptOutput("\n".join(patch.files)))


def scope_in(worktree: Worktree, scope: Scope) -> Scope:
    """Returns the scope with the worktree as its workspace."""
    github = {**scope.names["github"], "workspace": worktree.env["GITHUB_WORKSPACE"]}
    names = {**scope.names, FILES: worktree.files, "github": github}
    env = dict(worktree.env)
    if "PYTHONPATH" in env and scope.env.get("PYTHONPATH") and not scope.in_worktree:
        env["PYTHONPATH"] = f"{scope.env['PYTHONPATH']}:{env['PYTHONPATH']}"
    return replace(scope, names=names, in_worktree=True, earlier_patches={}).with_env(env)


def reads_changes(assertion: Assertion) -> bool:
    """Whether the assertion reads a result's `changes`, and so needs the patch to exist."""
    return any("changes" in path[1:3] for path in assertion.expression.paths)


def find_sources(spec: Apply, names: Names) -> list[PatchSource]:
    """Returns the steps that `from` names, without duplicates. Raises StepError.

    They are in input order, except that a patch follows those that it was made on top of.
    """
    steps = results_in(names["step"])
    known = {
        source.result.key: source
        for step in steps.values()
        for source in _walk(PatchSource(step, {}, None), spec.variables)
    }
    if isinstance(spec.source, str):
        whole = PatchSource(whole_result(steps[spec.source]), {}, None)
        named = list(_sources_in(whole, spec.variables))
    else:
        value = spec.source.value(names)
        named = [
            _source_picked(picked, known)
            for picked in (value if isinstance(value, list) else [value])
        ]
    ordered: dict[str, PatchSource] = {}
    for source in named:
        after = source.patch.after if source.patch else ()
        ordered |= {key: known[key] for key in after if key in known and key not in ordered}
        ordered[source.result.key] = source
    return list(ordered.values())


def leaves_patches(step: Step) -> bool:
    """Whether the step makes patches that no `apply` within it takes."""
    has_apply = any(inner.kind is Kind.APPLY for inner in step.walk())
    return bool(step.worktree) or (any(inner.worktree for inner in step.walk()) and not has_apply)


def patches_in(result: Result) -> dict[str, Changes]:
    """Returns the patches that an `apply` of this result would merge, by the key of their step."""
    sources = _sources_in(PatchSource(result, {}, None), ())
    return {source.result.key: source.patch for source in sources if source.patch}


def _sources_in(source: PatchSource, variables: _Variables) -> Iterator[PatchSource]:
    """Yields the worktree steps and failed steps in a result. Of a race, only the winners count."""
    result = source.result
    # A patch must not get past a later step of its own list that failed, such as a review.
    is_unfinished = result.status is not Status.COMPLETED
    if _has_worktree(result) or not result.members or (is_unfinished and result.kind in _LISTS):
        if _has_worktree(result) or result.status is Status.FAILED:
            yield source
        return
    for member in _members_of(source, variables):
        if not result.group.winners or member.result.key in result.group.winners:
            yield from _sources_in(member, variables)


def _has_worktree(result: Result) -> bool:
    return result.changes is not None and result.rounds.count is not None


def _walk(source: PatchSource, variables: _Variables) -> Iterator[PatchSource]:
    yield source
    for member in _members_of(source, variables):
        yield from _walk(member, variables)


def _members_of(source: PatchSource, variables: _Variables) -> Iterator[PatchSource]:
    group = source.result
    for member in group.members:
        if group.kind is Kind.FOR_EACH and member.item:
            position, item = member.item.position, member.item.value
            total = len(group.members) + len(
                group.group.unstarted.positions if group.group.unstarted else ()
            )
            names = {name: item for loop, name in variables if loop == group.step_id}
            names["loop"] = {"index": position, "total": total}
            yield PatchSource(member, {**source.names, **names}, item)
        else:
            yield replace(source, result=member)


def _source_picked(value: Json, known: Mapping[str, PatchSource]) -> PatchSource:
    """Returns the source for a result that a template in `from` gave. Raises TemplateError."""
    key = value.get("key") if isinstance(value, dict) else None
    if not isinstance(key, str) or key not in known:
        raise TemplateError(
            f"`from` must give results of worktree steps, not {describe(value)}; "
            'write it as in "{{ step.ID.completed[0] }}"'
        )
    result = known[key].result
    if result.status is not Status.COMPLETED:
        raise TemplateError(f"`from` gives {key}, which is {result.status}")
    if not _has_worktree(result):
        raise TemplateError(f"`from` gives {key}, which has no `worktree`")
    return known[key]
