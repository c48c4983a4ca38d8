"""`steps` and `parallel`: members that wait for one another, and their conditions."""

import heapq
from functools import partial

from ci_parallel.core.errors import StepError
from ci_parallel.core.events import StepsPlanned
from ci_parallel.core.jobs import Scope
from ci_parallel.core.order import positions
from ci_parallel.core.plan import JobSpec, Loop, Step
from ci_parallel.core.results import Conversation, Result, Status, Stop, StopReason, as_tolerated
from ci_parallel.core.templates.views import ResultView, Steps
from ci_parallel.engine.failures import FailureCounter, Severity
from ci_parallel.engine.group import Group
from ci_parallel.engine.joins import Branches, JoinNode
from ci_parallel.engine.node import Node, count_jobs, member_key, timed_out, with_env
from ci_parallel.engine.ready_queue import ReadyQueue

CONDITION_IS_FALSE = "its `if` is false"
LEFT_TO_MERGE = "it waits for a sharded loop, so `merge` runs it"


def holds_shard(step: Step) -> bool:
    return any(isinstance(inner.body, Loop) and inner.body.sharded for inner in step.walk())


class ListGroup(Group):
    _halted_from_outside: Stop | None = None
    _is_forced = False

    def open(self) -> None:
        assert self.step.members
        self._steps, self._order = steps, order = self.step.members
        self.queue = ReadyQueue(self.step.max_parallel)
        self.counter = FailureCounter(self.step, len(steps))
        self._views = Steps(self.scope.names["step"])
        self.scope = self.scope._replace(names={**self.scope.names, "step": self._views})
        self._waits_left = [len(waits) for waits in order.waits]
        self._unblocked = [position for position, waits in enumerate(order.waits) if not waits]
        self._conversations: dict[int, Conversation] = {}
        self._cancelled = 0
        self._branches = {
            position: Branches(
                FailureCounter(steps[position], len(link.depends_on)),
                [named for named in link.depends_on if order.joins.get(named) == position],
            )
            for position, link in enumerate(order.links)
            if link.is_join
        }
        self._sharded = 0
        if self.scheduler.shard or self.scheduler.shard_results:
            self._sharded = sum(holds_shard(step) << at for at, step in enumerate(steps))
            self.is_partial = bool(self.scheduler.shard and self._sharded)
        keys = [member_key(self.key, step.id) for step in steps]
        self.scheduler.emit(
            StepsPlanned(self.scheduler.now(), self.key, self.kind, keys, count_jobs(steps))
        )
        self.size = len(steps)

    def concurrent_group(self, position: int) -> str | None:
        if not self._order.sequential:
            return self.key
        if not self._order.links[position].is_async:
            return None
        anchor = self._order.anchors[position]
        point = "start" if anchor is None else f"after:{self._steps[anchor].id}"
        return member_key(self.key, f"async@{point}")

    def release_members(self) -> None:
        while self._unblocked:
            self._decide(heapq.heappop(self._unblocked))

    def member_ended(self, node: Node) -> None:
        assert node.result
        result, position = node.result, node.position
        self._views[node.step.id] = ResultView(result, self.scheduler.files)
        if result.status is Status.CANCELLED:
            self._cancelled |= 1 << position
        shares = isinstance(node.step.body, JobSpec) and node.step.body.shares_conversation
        if (
            shares
            and result.status is Status.COMPLETED
            and result.last_attempt
            and result.last_attempt.conversation
        ):
            self._conversations[position] = result.last_attempt.conversation
        for dependent in self._order.dependents[position]:
            self._waits_left[dependent] -= 1
            if not self._waits_left[dependent]:
                heapq.heappush(self._unblocked, dependent)
        super().member_ended(node)
        never_joined = position in self._branches and result.launched_at is None
        if never_joined and not self._is_left_to_merge(node):
            self._take_over_branches(position)
        elif never_joined:
            self.counter.remove(position)

    def close(self) -> None:
        super().close()
        # Only this list could continue them, and a loop of lists would keep every prompt.
        for position in self._conversations:
            if attempt := self.results[position].last_attempt:
                attempt.conversation = None

    # Failures

    def would_tolerate(self, node: Node) -> bool:
        return self._counter_for(node.position).has_room_for(node.position, node.severity)

    def is_failing(self, position: int) -> bool:
        return position in self._counter_for(position).failed

    def member_fails(self, position: int, key: str, severity: Severity) -> None:
        join = self._order.joins.get(position)
        if join is None or join not in self._branches:
            super().member_fails(position, key, severity)
            return
        branches = self._branches[join]
        branches.counter.add(position, severity)
        if branches.counter.stops_the_rest and not branches.stop:
            branches.stop = Stop(StopReason.FAIL_FAST, key)
            self.stop_members(branches.stop, among=branches.positions)
            self.member_fails(join, key, branches.counter.severity)

    def halt_members(self, stop: Stop, *, from_within: bool) -> None:
        if not from_within:
            self._halted_from_outside = self._halted_from_outside or stop
        self._is_forced |= stop.forced
        super().halt_members(stop, from_within=from_within)

    def marked(self, position: int) -> Result:
        result = self.results[position]
        is_tolerated = self.is_failing(position) and not self._counts_against(position)
        return as_tolerated(result) if is_tolerated else result

    def _branches_of(self, position: int) -> Branches | None:
        return self._branches.get(self._order.joins.get(position, -1))

    def _counter_for(self, position: int) -> FailureCounter:
        branches = self._branches_of(position)
        return branches.counter if branches else self.counter

    def _start_join_clock(self, position: int) -> None:
        """A join's timeout runs from the launch of its first branch."""
        branches = self._branches_of(position)
        if branches and not branches.is_timed:
            branches.is_timed = True
            join = self._order.joins[position]
            if timeout := self._steps[join].timeout:
                self.scheduler.later(timeout, partial(self._time_out_join, join, branches, timeout))

    def _time_out_join(self, join: int, branches: Branches, timeout: float) -> None:
        if self.halt or branches.stop or all(at in self.results for at in branches.positions):
            return
        key = member_key(self.key, self._steps[join].id)
        branches.own_error = timed_out(timeout)
        branches.stop = Stop(StopReason.TIMEOUT, key)
        self.stop_members(branches.stop, among=branches.positions)
        self.member_fails(join, key, Severity.ORDINARY)

    def _is_left_to_merge(self, join: Node) -> bool:
        """Whether `merge` will run this join, and it could then still accept its failures."""
        if join.result is None or join.result.skip_reason != LEFT_TO_MERGE:
            return False
        branches = self._branches[join.position]
        counter = branches.counter
        may_accept = (
            join.step.rules and not counter.fails_fast and counter.severity is Severity.ORDINARY
        )
        return not branches.own_error and bool(may_accept or not counter.exceeded)

    def _take_over_branches(self, join: int) -> None:
        """A join that never runs forgives nothing."""
        self.counter.remove(join)
        for position, severity in self._branches.pop(join).counter.failed.items():
            self.member_fails(position, self.results[position].key, severity)

    def _counts_against(self, position: int) -> bool:
        """Whether this member has a failure that, as things stand, nobody has forgiven."""
        counter = self._counter_for(position)
        return position in counter.failed and counter.exceeded and not self._is_settled(position)

    def _is_settled(self, position: int) -> bool:
        """Whether the join that answers for this member has ended, and failed nothing."""
        join = self._order.joins.get(position)
        return join in self._branches and join in self.results and not self._counts_against(join)

    def _unfinished(self, members: object) -> Result | None:
        cancelled = [at for at in positions(self._cancelled) if not self._is_settled(at)]
        return self.results[cancelled[0]] if cancelled else None

    def _untolerated(self) -> set[int]:
        counters = [self.counter, *(branches.counter for branches in self._branches.values())]
        return {at for counter in counters for at in counter.failed if self._counts_against(at)}

    # Deciding what becomes of a member whose waits have ended

    def _decide(self, position: int) -> None:
        step, upstream = self._steps[position], self._order.upstream[position]
        key = member_key(self.key, step.id)
        node = self.scheduler.make_node(self, position, key, step, self._scope_for(upstream))
        node.is_cleanup = bool(step.condition and step.condition.expression.reads("always"))
        follows_shard = self.follows_shard or bool(upstream & self._sharded)

        shard_results = self.scheduler.shard_results
        is_sharded = bool(self._sharded >> position & 1)
        if (
            shard_results
            and not follows_shard
            and shard_results.covers(node, holds_shard=is_sharded)
        ):
            if is_sharded and shard_results.has_loop_within(key):
                self.queue.add(node)
            else:
                shard_results.replay(node)
            return
        if self.scheduler.shard and upstream & self._sharded and not node.is_cleanup:
            node.skip(LEFT_TO_MERGE)
            return
        if isinstance(node, Group):
            node.follows_shard = follows_shard
        try:
            self._admit_or_dismiss(node, upstream)
        except StepError as error:
            node.fail_to_start(error.failure)

    def _admit_or_dismiss(self, node: Node, upstream: int) -> None:
        untolerated = self._untolerated()
        failed = [at for at in sorted(untolerated) if upstream >> at & 1]
        cancelled = [at for at in positions(self._cancelled & upstream) if not self._is_settled(at)]
        branches = self._branches.get(node.position)
        # A join must run to report its own branches' failures, whatever else has happened.
        must_report = bool(branches and (branches.counter.exceeded or branches.own_error))
        # In `merge`, nothing that needs success runs once a shard is known to have failed.
        shard_results = (
            self.scheduler.shard_results if self._sharded and not self.follows_shard else None
        )
        bad_shard = shard_results.failure if shard_results else None
        succeeded = must_report or not (failed or cancelled or bad_shard)
        follows_failure = bool(failed or bad_shard) or self.follows_failure

        condition = node.step.condition
        checks_status = bool(condition and condition.checks_status)
        if not must_report and self._is_dismissed_by_halt(
            node, handles=checks_status and bool(failed)
        ):
            return
        if not succeeded and not checks_status:
            if bad_shard and not (failed or cancelled):
                node.skip(bad_shard.message)
            else:
                cause = self.results[(failed or cancelled)[0]]
                node.skip(f"{cause.key} {'failed' if failed else 'was cancelled'}")
            return
        if condition:
            functions = {
                "success": lambda: succeeded and (must_report or not self.halt),
                "failure": lambda: follows_failure,
                "always": lambda: True,
            }
            node.scope = node.scope._replace(names={**node.scope.names, **functions})
            if not condition.expression.evaluate(node.scope.names):
                node.skip(CONDITION_IS_FALSE)
                return

        if isinstance(node, JoinNode) and branches:
            named = self._order.links[node.position].depends_on
            node.halt = self.halt
            node.join({at: self.results[at] for at in named}, branches, untolerated)
            return
        if isinstance(node, Group):
            node.follows_failure = follows_failure
        self._start_join_clock(node.position)
        self.queue.add(node)

    def _is_dismissed_by_halt(self, node: Node, *, handles: bool) -> bool:
        """`handles`: the step is there to deal with a failure that has happened."""
        branches = self._branches_of(node.position)
        stop = self._halted_from_outside or self.halt or (branches and branches.stop)
        if not stop or (node.is_cleanup and not self._is_forced):
            return False
        if self._halted_from_outside:
            node.stop(stop)
        elif handles:
            return False
        elif self._order.sequential:
            node.skip(f"{stop.by} failed")
        else:
            node.stop(stop)
        return True

    def _scope_for(self, upstream: int) -> Scope:
        """The list's scope, with what the steps waited for have handed on, in plan order."""
        scope = self.scope
        for position in sorted(self.member_exports):
            for export in self.member_exports[position] if upstream >> position & 1 else ():
                scope = with_env(scope, dict(export.env)) if export.env else scope
                scope = scope._replace(path=export.path + scope.path)
        heard = {
            conversation.runner: conversation
            for position, conversation in sorted(self._conversations.items())
            if upstream >> position & 1
        }
        if heard or scope.own_conversations:
            scope = scope._replace(
                conversations={**scope.conversations, **heard}, own_conversations=frozenset(heard)
            )
        return scope
