"""`steps` and `parallel`: members that wait for one another, and their conditions."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial

from msgspec import Struct
from msgspec.structs import asdict

from ci_parallel.core.attempts import AttemptOutput, Conversation, Export
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.keys import groups_around, member_key
from ci_parallel.core.results import (
    CONDITION_IS_FALSE,
    Kind,
    Result,
    Status,
    Stop,
    StopReason,
    as_tolerated,
)
from ci_parallel.core.structs import replace
from ci_parallel.core.values import listing
from ci_parallel.engine.dependencies import ReadySet, UpstreamTotals
from ci_parallel.engine.extensions import Handover
from ci_parallel.engine.failures import FailureCounter, Severity, timed_out
from ci_parallel.engine.group import Group, ReadyQueue
from ci_parallel.engine.joins import Branches, JoinAccounts, JoinNode
from ci_parallel.engine.node import Node, planned_list, why_unselected
from ci_parallel.engine.selection import EVERYTHING
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.steps import NOTHING, Condition, JobSpec, Order, positions
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.views import ResultView, StepViews, results_in


class ListGroup(Group):
    """A list of steps. When all that a step waits for has ended, the list decides whether it runs.

    `steps` and `parallel` differ only in what their members wait for, which `Order` describes.
    """

    _halted_from_outside: Stop | None = None
    _is_forced = False
    # Bit masks of the members that were cancelled, and of the groups that ran out of time.
    _cancelled = _timed_out = 0

    def open(self) -> None:
        assert self.step.members
        self._steps = steps = self.step.members.steps
        self._order = order = self.step.members.order
        self.size = len(steps)
        self.queue = ReadyQueue(self.step.max_parallel)
        self.counter = FailureCounter(self.step, len(steps))
        self._ready = ReadySet(range(len(steps)), order)
        self._joins = JoinAccounts(self.step.members, self.counter, self.results)
        self._division = self.extensions.division.of_list(steps, follows_shard=self.follows_shard)
        continues = self.is_round and order.sequential
        owned = self.scope.own_conversations if continues else frozenset()
        self._inheritance = Inheritance(order, owned)
        added = (make(order) for make in self.extensions.step_handovers)
        self._handovers: list[Handover] = [self._inheritance, *added]
        # Members of a race that wait for its earlier winners to be reused.
        self._held_back: list[int] = []
        self.is_divided = self._division.is_partial
        self._selections = self.selection.of_steps(self.step.members)
        self._views = StepViews(self.scope.names["step"])
        self.scope = replace(self.scope, names={**self.scope.names, "step": self._views})
        planned = planned_list(
            self.scheduler.now(), self.key, self.step, self.scope.items, in_loop=self.in_loop
        )
        if self.step.first:
            keys = enumerate(planned.keys)
            starters = [(position, key) for position, key in keys if not order.waits[position]]
            self.start_race(len(steps), starters)
        self.context.emit(planned)

    def close(self) -> None:
        if self.kind is Kind.STEPS:
            self.conversations = self._inheritance.conversations
        super().close()
        self._inheritance.close()

    def concurrent_group(self, position: int) -> str | None:
        if not self._order.sequential:
            return self.key
        if not self._order.links[position].is_async:
            return None
        anchor = self._order.anchors[position]
        point = "start" if anchor is None else f"after:{self._steps[anchor].id}"
        return member_key(self.key, f"async@{point}")

    def waits_for(self, position: int, key: str) -> bool:
        holders = (self._positions.get(holder) for holder in (*groups_around(key), key))
        return any(
            other is not None and self._order.upstream[position] >> other & 1 for other in holders
        )

    @cached_property
    def _positions(self) -> dict[str, int]:
        """The position of each member, by its key."""
        return {
            member_key(self.key, step.id): position for position, step in enumerate(self._steps)
        }

    def release_members(self) -> None:
        race = self.race
        while (self.halt or not self.is_paused) and (position := self._next_ready()) is not None:
            if race and not (race.is_open or self.halt or position in race.earlier_winners):
                self._held_back.append(position)
            else:
                self._decide(position)

    def _next_ready(self) -> int | None:
        if self._held_back and self.race and (self.race.is_open or self.halt):
            return self._held_back.pop(0)
        return self._ready.take()

    def member_ended(self, node: Node) -> None:
        assert node.result
        result, position = node.result, node.position
        self._views[node.step.id] = ResultView(result, self.scope.files)
        if result.status is Status.CANCELLED:
            self._cancelled |= 1 << position
        elif result.has_own_error and result.error and result.error.code is Code.TIMEOUT:
            self._timed_out |= 1 << position
        for handover in self._handovers:
            handover.add(position, node)
        self._ready.release(position)
        super().member_ended(node)
        if self.parent and self.item:
            upstream = self._order.upstream[position]
            is_in_order = not (self.halt or self._obstacle(self._failed_among(upstream), upstream))
            has_passed = is_in_order and result.status in (Status.COMPLETED, Status.SKIPPED)
            self.parent.inner_step_ended(self.position, node, has_passed=has_passed)
        if (branches := self._joins.of_join(position)) and result.launched_at is None:
            self._join_never_ran(branches)

    # Failures

    def would_tolerate(self, node: Node) -> bool:
        return self._joins.counter_for(node.position).has_room_for(
            node.position, self.severity_of(node)
        )

    def is_failing(self, position: int) -> bool:
        return position in self._joins.counter_for(position).failed

    def drains(self, position: int) -> bool:
        branches = self._joins.of_branch(position)
        if branches and branches.stop:
            return branches.counter.drains
        return self.counter.drains or bool(branches and branches.counter.drains)

    def member_fails(self, position: int, key: str, severity: Severity) -> None:
        branches = self._joins.of_branch(position)
        if branches is None:
            super().member_fails(position, key, severity)
            return
        branches.counter.add(position, severity)
        if branches.counter.stops_the_rest and not branches.stop:
            self._fail_join(branches, Stop(StopReason.FAIL_FAST, key), branches.counter.severity)

    def halt_members(self, stop: Stop, *, from_within: bool) -> None:
        if not from_within:
            self._halted_from_outside = self._halted_from_outside or stop
        self._is_forced |= stop.forced
        super().halt_members(stop, from_within=from_within)

    def final_result(self, position: int) -> Result:
        result = self.results[position]
        is_tolerated = self.is_failing(position) and not self._joins.is_untolerated(position)
        return as_tolerated(result) if is_tolerated else result

    def _unfinished(self, members: Sequence[Result]) -> Result | None:
        cancelled = self._unsettled(self._cancelled)
        return self.results[cancelled[0]] if cancelled else None

    def _unsettled(self, mask: int) -> list[int]:
        """The members in the mask, except for those whose join has dealt with their end."""
        return [position for position in positions(mask) if not self._joins.is_settled(position)]

    def _fail_join(self, branches: Branches, stop: Stop, severity: Severity) -> None:
        branches.stop = stop
        self.stop_members(stop, among=branches.positions)
        self.member_fails(branches.join, stop.by, severity)

    def _join_never_ran(self, branches: Branches) -> None:
        """Counts the branches' failures against the list, unless `merge` may still run the join."""
        self.counter.remove(branches.join)
        is_deferred = self._division.will_run_elsewhere(branches.join)
        if is_deferred and branches.may_pass(has_rules=bool(self._steps[branches.join].rules)):
            return
        self._joins.drop(branches)
        for position, severity in branches.counter.failed.items():
            self.member_fails(position, self.results[position].key, severity)

    def _start_join_timer(self, position: int) -> None:
        """A join's timeout runs from the launch of its first branch."""
        branches = self._joins.of_branch(position)
        if branches and not branches.has_timer:
            branches.has_timer = True
            if timeout := self._steps[branches.join].timeout:
                self.scheduler.later(timeout, partial(self._time_out_join, branches, timeout))

    def _time_out_join(self, branches: Branches, timeout: float) -> None:
        if (
            self.halt
            or branches.stop
            or all(position in self.results for position in branches.positions)
        ):
            return
        key = member_key(self.key, self._steps[branches.join].id)
        branches.own_error = timed_out(timeout)
        self._fail_join(branches, Stop(StopReason.TIMEOUT, key), Severity.ORDINARY)

    # Deciding whether a member runs

    def _decide(self, position: int) -> None:
        """Makes the node of a member that is ready, and either queues it or ends it."""
        step, upstream = self._steps[position], self._order.upstream[position]
        key, division = member_key(self.key, step.id), self._division
        scope = self.scope
        for handover in self._handovers:
            scope = handover.scope_for(scope, position)
        scope = self.race.scope_for(position, scope) if self.race else scope
        node = self.scheduler.make_node(self, position, key, step, scope, None)
        condition = step.condition
        if condition and (condition.expression.reads("always") or self._is_cancelled(upstream)):
            # A shard must run a clean-up that is due, since no `merge` may follow.
            self._mark_if_cleanup(node, upstream)
        if self._skip_if_unselected(node, upstream):
            return
        if division.has_started_elsewhere(node, upstream):
            self.queue.add(node)
            return
        if division.end_if_elsewhere(node, upstream):
            return
        if isinstance(node, Group):
            node.follows_shard = division.follows_shard(upstream)
        self._mark_if_cleanup(node, upstream)
        try:
            self._admit_or_dismiss(node, upstream)
        except StepError as error:
            node.fail_to_start(error.failure)

    def _skip_if_unselected(self, node: Node, upstream: int) -> bool:
        """Returns whether it did. A clean-up needs no selecting once its list has been entered."""
        node.selection = selection = self._selections[node.position]
        if node.is_cleanup and self.selection.runs:
            node.selection = EVERYTHING if self._is_cancelled(upstream) else selection.adding(None)
        if node.selection.runs:
            return False
        node.skip(why_unselected(node))
        return True

    def _mark_if_cleanup(self, node: Node, upstream: int) -> None:
        if condition := node.step.condition:
            follows_failure = self._follows_failure(upstream)
            node.is_cleanup = is_cleanup(
                condition, node.scope.names, follows_failure=follows_failure
            )

    def _failed_among(self, upstream: int) -> list[int]:
        return [
            position for position in sorted(self._joins.untolerated()) if upstream >> position & 1
        ]

    def _follows_failure(self, upstream: int) -> bool:
        has_failed = self._failed_among(upstream) or self._division.failure_elsewhere
        return bool(has_failed) or self.follows_failure

    def _is_cancelled(self, upstream: int) -> bool:
        """Whether `cancelled()` holds for a step that waits for `upstream`."""
        stop = self._halted_from_outside
        return (
            self.follows_cancel
            or self.scheduler.has_signal
            or (stop is not None and stop.reason is StopReason.TIMEOUT)
            or bool(self._unsettled((self._cancelled | self._timed_out) & upstream))
        )

    def _admit_or_dismiss(self, node: Node, upstream: int) -> None:
        failed = self._failed_among(upstream)
        branches = self._joins.of_join(node.position)
        # A join must run to report its own branches' failures, whatever else has happened.
        must_report = bool(branches and branches.have_failed)
        obstacle = None if must_report else self._obstacle(failed, upstream)
        follows_failure = self._follows_failure(upstream)

        condition = node.step.condition
        checks_status = bool(condition and condition.checks_status)
        handles_failure = checks_status and bool(failed)
        if not must_report and self._dismiss_if_halted(node, handles_failure=handles_failure):
            return
        if obstacle and not checks_status:
            node.skip(obstacle)
            return
        if condition and condition.sources and not _has_any_run(condition.sources, node):
            node.skip(obstacle or f"{listing(list(condition.sources))} did not run")
            return
        if condition:
            functions = StatusFunctions(
                success=lambda: not obstacle and (must_report or not self.halt),
                failure=lambda: follows_failure,
                cancelled=partial(self._is_cancelled, upstream),
            )
            node.scope = replace(node.scope, names=functions.added_to(node.scope.names))
            if not condition.expression.holds(node.scope.names):
                node.skip(CONDITION_IS_FALSE)
                return

        if isinstance(node, JoinNode) and branches:
            named = self._order.links[node.position].depends_on
            node.halt = self.halt
            node.join(
                {position: self.results[position] for position in named},
                branches,
                self._joins.untolerated(),
            )
            return
        if isinstance(node, Group):
            node.follows_failure = follows_failure
            node.follows_cancel = self._is_cancelled(upstream)
        self._start_join_timer(node.position)
        self.queue.add(node)

    def _obstacle(self, failed: Sequence[int], upstream: int) -> str | None:
        """Why `success()` does not hold for a step that waits for `upstream`."""
        if failed:
            return f"{self.results[failed[0]].key} failed"
        if cancelled := self._unsettled(self._cancelled & upstream):
            return f"{self.results[cancelled[0]].key} was cancelled"
        failure = self._division.failure_elsewhere
        return failure.message if failure else None

    def _dismiss_if_halted(self, node: Node, *, handles_failure: bool) -> bool:
        """Skips or cancels a member because the list has been halted. Returns whether it did.

        `handles_failure` says that the member's `if` reacts to an earlier failure.
        """
        branches = self._joins.of_branch(node.position)
        stop = self._halted_from_outside or self.halt or (branches and branches.stop)
        if not stop or (node.is_cleanup and not self._is_forced):
            return False
        if node.is_cleanup:
            self.state.cut_off.append(node.key)
        if self._halted_from_outside:
            node.stop(stop)
        elif handles_failure:
            return False
        elif self._order.sequential:
            node.skip(f"{stop.by} failed")
        else:
            node.stop(stop)
        return True


def _has_any_run(step_ids: Sequence[str], node: Node) -> bool:
    results = results_in(node.scope.names["step"])
    return any(results[name].status in (Status.COMPLETED, Status.FAILED) for name in step_ids)


class StatusFunctions(Struct, frozen=True):
    """What the functions in a step's `if` give."""

    success: Callable[[], bool]
    failure: Callable[[], bool]
    cancelled: Callable[[], bool]

    def added_to(self, names: Names) -> dict[str, object]:
        return {**names, **asdict(self), "always": lambda: True}


def is_cleanup(condition: Condition, names: Names, *, follows_failure: bool) -> bool:
    """Whether the step is meant to run after a cancel. With `not cancelled()` it is not."""
    expression = condition.expression
    if expression.reads("always") or not expression.reads("cancelled"):
        return expression.reads("always")
    after_cancel = StatusFunctions(lambda: False, lambda: follows_failure, lambda: True)
    with suppress(StepError):
        return expression.holds(after_cancel.added_to(names))
    return True


class _Inherited(Struct, frozen=True):
    """What a set of steps passes on together."""

    env: Mapping[str, str] = NOTHING
    path: tuple[str, ...] = ()
    conversations: Mapping[str, Conversation] = NOTHING


class Inheritance:
    """Passes the variables and conversations of a list's steps to the steps that wait for them."""

    def __init__(self, order: Order, owned: frozenset[str]) -> None:
        """`owned` are the runners whose conversation an earlier round has left to this list."""
        self._order = order
        self._owned = owned
        # By runner: the latest conversation, whether or not its step completed.
        self.conversations: dict[str, Conversation] = {}
        self._exports: dict[int, tuple[Export, ...]] = {}
        # The attempts that hold a conversation which later steps may continue.
        self._prompts: dict[int, AttemptOutput] = {}
        # A bit mask of the steps that pass anything on.
        self._contributors = 0
        self._totals = UpstreamTotals(_Inherited(), self._plus)

    def add(self, position: int, node: Node) -> None:
        self.conversations.update(node.conversations)
        body, result = node.step.body, node.result
        assert result
        is_shared = isinstance(body, JobSpec) and body.shares_conversation
        if is_shared and result.status is Status.COMPLETED and result.last_attempt:
            self._prompts[position] = result.last_attempt
        if node.exports or position in self._prompts:
            self._exports[position] = node.exports
            self._contributors |= 1 << position

    def scope_for(self, scope: Scope, position: int) -> Scope:
        total = self._totals.of(self._order.upstream[position] & self._contributors)
        if total.env:
            scope = scope.with_env(total.env, is_exported=True)
        if total.path:
            scope = replace(scope, path=total.path + scope.path)
        if (own := total.conversations) or scope.own_conversations:
            conversations = {**scope.conversations, **own}
            scope = replace(
                scope, conversations=conversations, own_conversations=self._owned.union(own)
            )
        return scope

    def close(self) -> None:
        """Frees the conversations. A loop of lists would otherwise keep every prompt in memory."""
        self._totals.clear()
        for prompt in self._prompts.values():
            prompt.conversation = None

    def _plus(self, total: _Inherited, position: int) -> _Inherited:
        env, path, conversations = total.env, total.path, total.conversations
        if exports := self._exports[position]:
            env = dict(env)
            for export in exports:
                env.update(export.env)
                path = export.path + path
        if (prompt := self._prompts.get(position)) and prompt.conversation:
            conversations = {**conversations, prompt.conversation.runner: prompt.conversation}
        return _Inherited(env, path, conversations)
