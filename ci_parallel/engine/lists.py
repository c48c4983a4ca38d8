"""`steps` and `parallel`: members that wait for one another, and their conditions."""

from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from functools import cached_property, partial

from msgspec import Struct

from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.keys import groups_around, member_key
from ci_parallel.core.results import (
    AttemptOutput,
    Conversation,
    Export,
    Kind,
    Result,
    Status,
    Stop,
    StopReason,
    as_tolerated,
)
from ci_parallel.core.structs import replace
from ci_parallel.engine.dependencies import Dependencies
from ci_parallel.engine.failures import FailureCounter, Severity
from ci_parallel.engine.group import CONDITION_IS_FALSE, Group
from ci_parallel.engine.joins import Branches, JoinAccounts, JoinNode
from ci_parallel.engine.node import Node, planned_list, timed_out
from ci_parallel.engine.ready_queue import ReadyQueue
from ci_parallel.features.cache.upstream import following, includes_upstream, passed_on_by_step
from ci_parallel.features.shards.division import ListSharding
from ci_parallel.plan.jobs import Scope, Upstream
from ci_parallel.plan.steps import NOTHING, Condition, JobSpec, positions
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.views import ResultView, Steps

# Enough for as many chains of `depends_on` as run side by side.
_MOST_TOTALS_KEPT = 64


# What the functions in a step's `if` give.


class StatusFunctions(Struct, frozen=True):
    success: Callable[[], bool]
    failure: Callable[[], bool]
    cancelled: Callable[[], bool]

    def added_to(self, names: Names, condition: Condition) -> dict[str, object]:
        added = {**names, "success": self.success, "failure": self.failure, "always": lambda: True}
        # Otherwise that name may be a loop's item.
        return added | {"cancelled": self.cancelled} if condition.calls_cancelled else added


def is_cleanup(condition: Condition, names: Names, *, follows_failure: bool) -> bool:
    """Whether the step is meant to run after a cancel. With `not cancelled()` it is not."""
    if not condition.calls_cancelled or condition.expression.reads("always"):
        return condition.expression.reads("always")
    after_cancel = StatusFunctions(lambda: False, lambda: follows_failure, lambda: True)
    with suppress(StepError):
        return condition.expression.holds(after_cancel.added_to(names, condition))
    return True


# What the steps of a list pass on to those that wait for them: env, conversations, cache keys.


class _Contribution(Struct, frozen=True):
    """What one member passes on."""

    step_id: str
    exports: tuple[Export, ...]
    # The attempt that holds a conversation which later steps may continue.
    prompt: AttemptOutput | None
    cache_key: Upstream | None
    # The members whose cache keys are a part of that key, and need not be passed on as well.
    included: int


class _Total(Struct, frozen=True):
    """What a set of members passes on together."""

    env: Mapping[str, str] = NOTHING
    path: tuple[str, ...] = ()
    conversations: Mapping[str, Conversation] = NOTHING
    # By the id of the step.
    cache_keys: Mapping[str, Upstream] = NOTHING


class Inheritance:
    """Sets of members are bit masks over positions, as in `Order`."""

    def __init__(self, upstream: Sequence[int], owned: frozenset[str]) -> None:
        """`owned`: the runners whose conversation an earlier round has left to this list."""
        self._upstream = upstream
        self._owned = owned
        # By runner: the latest conversation, whether or not its step completed.
        self.conversations: dict[str, Conversation] = {}
        self._contributions: dict[int, _Contribution] = {}
        self._contributors = 0
        self._positions: dict[str, int] = {}
        # By set of members. The next step of a sequence adds one member to the latest total.
        self._totals: dict[int, _Total] = {}

    def add(self, node: Node) -> None:
        """Takes what a member that has ended passes on."""
        self.conversations.update(node.conversations)
        body, result, position = node.step.body, node.result, node.position
        assert result
        is_shared = isinstance(body, JobSpec) and body.shares_conversation
        prompt = result.last_attempt if is_shared and result.status is Status.COMPLETED else None
        key = passed_on_by_step(node) if node.context.has_cache else None
        if node.exports or prompt or key:
            included = self._upstream[position] if key and includes_upstream(node) else 0
            contribution = _Contribution(node.step.id, node.exports, prompt, key, included)
            self._contributions[position] = contribution
            self._contributors |= 1 << position
            self._positions[node.step.id] = position

    def scope_for(self, scope: Scope, position: int) -> Scope:
        """The list's scope, plus what the member's upstream steps have passed on, in plan order."""
        total = self._total_of(self._upstream[position] & self._contributors)
        if total.env:
            scope = scope.with_env(total.env, is_exported=True)
        if total.path:
            scope = replace(scope, path=total.path + scope.path)
        if total.cache_keys:
            scope = following(scope, total.cache_keys)
        if (own := total.conversations) or scope.own_conversations:
            conversations = {**scope.conversations, **own}
            scope = replace(
                scope, conversations=conversations, own_conversations=self._owned.union(own)
            )
        return scope

    def close(self) -> None:
        """Frees the conversations. A loop of lists would otherwise keep every prompt in memory."""
        self._totals.clear()
        for contribution in self._contributions.values():
            if contribution.prompt:
                contribution.prompt.conversation = None

    def _total_of(self, members: int) -> _Total:
        """Starts from the longest beginning of the members whose total is known."""
        rest = []
        while members and members not in self._totals:
            rest.append(members.bit_length() - 1)
            members ^= 1 << rest[-1]
        total = self._totals.pop(members, _Total())
        self._totals[members] = total
        for position in reversed(rest):
            members |= 1 << position
            self._totals[members] = total = self._plus(total, self._contributions[position])
            if len(self._totals) > _MOST_TOTALS_KEPT:
                del self._totals[next(iter(self._totals))]
        return total

    def _plus(self, total: _Total, added: _Contribution) -> _Total:
        env, path, conversations, keys = (
            total.env,
            total.path,
            total.conversations,
            total.cache_keys,
        )
        if added.exports:
            env = dict(env)
            for export in added.exports:
                env.update(export.env)
                path = export.path + path
        if conversation := added.prompt and added.prompt.conversation:
            conversations = {**conversations, conversation.runner: conversation}
        if added.included:
            others = (name for name in keys if not added.included >> self._positions[name] & 1)
            keys = {name: keys[name] for name in others}
        if added.cache_key:
            keys = {**keys, added.step_id: added.cache_key}
        return _Total(env, path, conversations, keys)


# `steps` and `parallel`: members that wait for one another, and their conditions.


class ListGroup(Group):
    """A list of steps. When all that a step waits for has ended, the list decides whether it runs.

    `steps` and `parallel` differ only in what their members wait for, which `Order` describes.
    """

    _halted_from_outside: Stop | None = None
    _is_forced = False
    # Bit masks over positions. The second has the groups that ran out of time.
    _cancelled = _timed_out = 0

    def open(self) -> None:
        assert self.step.members
        self._steps = steps = self.step.members.steps
        self._order = order = self.step.members.order
        self.size = len(steps)
        self.queue = ReadyQueue(self.step.max_parallel)
        self.counter = FailureCounter(self.step, len(steps))
        self._dependencies = Dependencies(order.waits, order.dependents)
        self._joins = JoinAccounts(self.step.members, self.counter, self.results)
        self._sharding = ListSharding(steps, self.context, self.follows_shard)
        continues = self.is_round and order.sequential
        owned = self.scope.own_conversations if continues else frozenset()
        self._inheritance = Inheritance(order.upstream, owned)
        # Members of a race that wait for its earlier winners to be reused.
        self._held_back: list[int] = []
        self.is_partial = self._sharding.is_partial
        self._views = Steps(self.scope.names["step"])
        self.scope = replace(self.scope, names={**self.scope.names, "step": self._views})
        planned = planned_list(
            self.scheduler.now(), self.key, self.step, self.scope.items, in_loop=self.in_loop
        )
        if self.step.first:
            first = [one for one in enumerate(planned.keys) if not order.waits[one[0]]]
            self.start_race(len(steps), first)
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
        return any(at is not None and self._order.upstream[position] >> at & 1 for at in holders)

    @cached_property
    def _positions(self) -> dict[str, int]:
        """By the key of each member."""
        return {member_key(self.key, step.id): at for at, step in enumerate(self._steps)}

    def release_members(self) -> None:
        race = self.race
        while (position := self._next_ready()) is not None:
            if race and not (race.is_open or self.halt or position in race.earlier_winners):
                self._held_back.append(position)
            else:
                self._decide(position)

    def _next_ready(self) -> int | None:
        if self._held_back and self.race and (self.race.is_open or self.halt):
            return self._held_back.pop(0)
        return self._dependencies.pop_ready()

    def member_ended(self, node: Node) -> None:
        assert node.result
        result, position = node.result, node.position
        self._views[node.step.id] = ResultView(result, self.scope.files)
        if result.status is Status.CANCELLED:
            self._cancelled |= 1 << position
        elif result.has_own_error and result.error and result.error.code is Code.TIMEOUT:
            self._timed_out |= 1 << position
        self._inheritance.add(node)
        self._dependencies.mark_ended(position)
        super().member_ended(node)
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
        return [position for position in positions(mask) if not self._joins.is_settled(position)]

    def _fail_join(self, branches: Branches, stop: Stop, severity: Severity) -> None:
        branches.stop = stop
        self.stop_members(stop, among=branches.positions)
        self.member_fails(branches.join, stop.by, severity)

    def _join_never_ran(self, branches: Branches) -> None:
        """Its branches' failures then count against the list, unless `merge` may still run it."""
        self.counter.remove(branches.join)
        is_deferred = branches.join in self._sharding.left_to_merge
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
        if self.halt or branches.stop or all(at in self.results for at in branches.positions):
            return
        key = member_key(self.key, self._steps[branches.join].id)
        branches.own_error = timed_out(timeout)
        self._fail_join(branches, Stop(StopReason.TIMEOUT, key), Severity.ORDINARY)

    # Deciding whether a member runs

    def _decide(self, position: int) -> None:
        step, upstream = self._steps[position], self._order.upstream[position]
        key, sharding = member_key(self.key, step.id), self._sharding
        scope = self._inheritance.scope_for(self.scope, position)
        scope = self.race.scope_for(position, scope) if self.race else scope
        node = self.scheduler.make_node(self, position, key, step, scope, None)
        condition = step.condition
        if condition and (condition.expression.reads("always") or self._is_cancelled(upstream)):
            # A shard must run a clean-up that is due, since no `merge` may follow.
            self._mark_if_cleanup(node, upstream)
        if sharding.was_opened_by_shards(node, upstream):
            self.queue.add(node)
            return
        if sharding.replay_if_recorded(node, upstream) or sharding.leave_to_merge(node, upstream):
            return
        if isinstance(node, Group):
            node.follows_shard = sharding.follows_shard(upstream)
        self._mark_if_cleanup(node, upstream)
        try:
            self._admit_or_dismiss(node, upstream)
        except StepError as error:
            node.fail_to_start(error.failure)

    def _mark_if_cleanup(self, node: Node, upstream: int) -> None:
        if condition := node.step.condition:
            follows_failure = self._follows_failure(upstream)
            node.is_cleanup = is_cleanup(
                condition, node.scope.names, follows_failure=follows_failure
            )

    def _failed_among(self, upstream: int) -> list[int]:
        return [at for at in sorted(self._joins.untolerated()) if upstream >> at & 1]

    def _follows_failure(self, upstream: int) -> bool:
        has_failed = self._failed_among(upstream) or self._sharding.shard_failure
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
        if condition:
            functions = StatusFunctions(
                success=lambda: not obstacle and (must_report or not self.halt),
                failure=lambda: follows_failure,
                cancelled=partial(self._is_cancelled, upstream),
            )
            node.scope = replace(node.scope, names=functions.added_to(node.scope.names, condition))
            if not condition.expression.holds(node.scope.names):
                node.skip(CONDITION_IS_FALSE)
                return

        if isinstance(node, JoinNode) and branches:
            named = self._order.links[node.position].depends_on
            node.halt = self.halt
            node.join({at: self.results[at] for at in named}, branches, self._joins.untolerated())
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
        shard_failure = self._sharding.shard_failure
        return shard_failure.message if shard_failure else None

    def _dismiss_if_halted(self, node: Node, *, handles_failure: bool) -> bool:
        """Returns whether it did. `handles_failure`: its `if` reacts to an earlier failure."""
        branches = self._joins.of_branch(node.position)
        stop = self._halted_from_outside or self.halt or (branches and branches.stop)
        if not stop or (node.is_cleanup and not self._is_forced):
            return False
        if node.is_cleanup:
            self.context.cut_off.append(node.key)
        if self._halted_from_outside:
            node.stop(stop)
        elif handles_failure:
            return False
        elif self._order.sequential:
            node.skip(f"{stop.by} failed")
        else:
            node.stop(stop)
        return True
