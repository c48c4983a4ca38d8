"""The loop that drives a run, and the outcome that it gives at the end."""

import asyncio
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any

from ci_parallel.core.attempts import Export, Spending, Usage, total_usage
from ci_parallel.core.errors import NEVER_TOLERATED, Code, Failure
from ci_parallel.core.labels import Excerpt, label_of
from ci_parallel.core.results import FailureEntry, Item, Outcome, Result, Status, Stop, StopReason
from ci_parallel.core.values import listing, plural
from ci_parallel.engine.context import EngineContext, RunState
from ci_parallel.engine.extensions import Extensions, NodeType
from ci_parallel.engine.group import GateNode
from ci_parallel.engine.job import JobNode
from ci_parallel.engine.joins import JoinNode
from ci_parallel.engine.limits import RunningJobs
from ci_parallel.engine.lists import ListGroup
from ci_parallel.engine.loops import LoopGroup
from ci_parallel.engine.node import Node, Offer, Parent, Placement
from ci_parallel.engine.ordered_loops import OrderedLoopGroup
from ci_parallel.engine.plans import PlanGroup
from ci_parallel.engine.rounds import RoundsGroup
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.steps import Gate, JobSpec, Join, Loop, Members, Plan, Step, SubPlan

# A million items that are skipped or rejected never wait for anything. This is how many seconds
# they may keep the event loop from its signals and timers.
_LONGEST_TURN = 0.02

_NODE_TYPES: dict[type, NodeType] = {
    Members: ListGroup,
    SubPlan: PlanGroup,
    Join: JoinNode,
    Gate: GateNode,
    Loop: LoopGroup,
}


class Scheduler:
    """Runs one plan. All the state of the run changes inside `run`, one action at a time.

    Tasks, timers and signals only post actions to the inbox. Each turn first empties the inbox, in
    which the groups apply their failure policies, and only then admits more work. That order is why
    no job starts after a failure that should have prevented it.
    """

    def __init__(self, plan: Plan, context: EngineContext, extensions: Extensions) -> None:
        self.context = context
        self.state = RunState()
        self._extensions = extensions
        self.jobs = RunningJobs(plan.max_jobs or 1, self.post, self.later)
        self._loop = asyncio.get_running_loop()
        self._inbox: deque[Callable[[], None]] = deque()
        self._wake_up: asyncio.Future[None] | None = None
        self._turn_ends_at = math.inf
        # The groups in which something has changed, and those that wait for a slot, as ordered
        # sets.
        self._dirty: dict[Parent, None] = {}
        self._rotation: OrderedDict[Parent, None] = OrderedDict()
        self._stops: list[Stop] = []

        body = SubPlan(plan, context.names["inputs"])
        step = Step("", body, timeout=plan.timeout, failure_mode=plan.failure_mode)
        self._root = PlanGroup(Placement(self, None, 0, "", step, Scope(context.names)), extensions)
        self._root.selection = extensions.selection

    async def run(self) -> Outcome:
        """To stop it, call `stop`. Cancelling this coroutine ends the jobs but gives no outcome."""
        try:
            # A signal that came during set-up reaches the inbox now, before any job can start.
            await asyncio.sleep(0)
            self._begin_turn()
            self._root.begin()
            while True:
                while self._inbox:
                    self._inbox.popleft()()
                self._admit()
                if self._root.result:
                    return outcome_of(
                        self._root.result,
                        self._root.exports,
                        self._stops,
                        self.state,
                        self.context.masking.excerpt,
                        self._extensions.division.usage_of_repeats(),
                    )
                if self.is_turn_over:
                    await asyncio.sleep(0)
                elif not self._inbox:
                    self._wake_up = self._loop.create_future()
                    await self._wake_up
                self._begin_turn()
        finally:
            await self.jobs.close()

    def stop(self, stop: Stop) -> None:
        self.post(partial(self.stop_now, stop))

    # The methods of `Scheduling`, which describes them

    def post(self, action: Callable[[], None]) -> None:
        self._inbox.append(action)
        if self._wake_up and not self._wake_up.done():
            self._wake_up.set_result(None)

    def now(self) -> float:
        return self.context.epoch + self._loop.time()

    def later(self, delay: float, action: Callable[[], None]) -> asyncio.TimerHandle:
        return self._loop.call_later(delay, self.post, action)

    def when_done(self, future: asyncio.Future[Any], action: Callable[[], None]) -> None:
        future.add_done_callback(lambda _: self.post(action))

    @property
    def is_turn_over(self) -> bool:
        return self._loop.time() > self._turn_ends_at

    @property
    def has_signal(self) -> bool:
        return any(stop.reason is StopReason.SIGNAL for stop in self._stops)

    def end_turn(self) -> None:
        self._turn_ends_at = -math.inf

    def stop_now(self, stop: Stop) -> None:
        if not self._root.result:
            self._stops.append(stop)
            self._root.stop(stop)

    def make_node(
        self, parent: Parent, position: int, key: str, step: Step, scope: Scope, item: Item | None
    ) -> Node:
        placement = Placement(self, parent, position, key, step, scope, item)
        extensions, body = self._extensions, step.body
        for node_type_of in extensions.node_types:
            if node_type := node_type_of(step):
                return node_type(placement, extensions)
        if step.rounds:
            return RoundsGroup(placement, extensions)
        if isinstance(body, JobSpec):
            return JobNode(placement)
        is_reordered = extensions.timings or not extensions.selection.is_everything
        if isinstance(body, Loop) and (body.key or body.after is not None or is_reordered):
            return OrderedLoopGroup(placement, extensions)
        return _NODE_TYPES[type(body)](placement, extensions)

    def mark_dirty(self, group: Parent) -> None:
        self._dirty[group] = None

    def enqueue(self, group: Parent) -> None:
        self._rotation[group] = None

    # The loop itself

    def _begin_turn(self) -> None:
        self._turn_ends_at = self._loop.time() + _LONGEST_TURN

    def _admit(self) -> None:
        while not self.is_turn_over:
            if self._dirty:
                self._dirty.popitem()[0].advance()
            elif not self.jobs.has_free_slot or not self._fill_one_slot():
                return

    def _fill_one_slot(self) -> bool:
        """Retries go first. Then groups take turns, so that a large loop starves no other step."""
        if self.jobs.launch_a_retry():
            return True
        idle = []
        for group in self._rotation:
            offer = group.offer_slot()
            if offer is Offer.TAKEN:
                self._rotation.move_to_end(group)
                self.mark_dirty(group)
                break
            if offer is Offer.NO_JOB:
                idle.append(group)
        for group in idle:
            del self._rotation[group]
        return bool(self._dirty)


def outcome_of(
    root: Result,
    exports: tuple[Export, ...],
    stops: Sequence[Stop],
    state: RunState,
    excerpt: Excerpt,
    usage_of_repeats: Iterable[Usage],
) -> Outcome:
    spent = Spending(total_usage(state.usages) or Usage(), state.has_unpriced)
    results = list(root.walk())
    jobs = root.count_jobs()
    counts = {str(status): jobs[status] for status in Status}
    failures = [failure for step in root.members for failure in step.failures()]

    signal = next((stop for stop in stops if stop.reason is StopReason.SIGNAL), None)
    if signal:
        status, error = Status.CANCELLED, Failure(Code.CANCELLED, f"stopped by {signal.by}")
    elif root.error:
        status, error = Status.FAILED, _why_it_failed(root, root.error, failures, excerpt)
    else:
        status, error = Status.COMPLETED, None
    error = _naming_cut_off(error, root, set(state.cut_off))
    outputs = root.last_attempt.output if root.last_attempt else {}
    usage = total_usage([root.usage, *usage_of_repeats]) or Usage()
    return Outcome(
        status=status,
        error=error,
        steps=root.members,
        outputs=outputs,
        usage=usage,
        exports=exports,
        counts=counts,
        failures=failures,
        has_unpriced=spent.has_unpriced or (usage.cost_usd is not None and _has_unpriced(root)),
        spent=spent,
        reused_count=sum(result.is_reused and result.is_job for result in results),
        has_own_error=root.has_own_error,
        cached_count=sum(result.is_cached for result in results),
        flaky=tuple(result.key for result in results if result.job.is_flaky),
    )


def _why_it_failed(
    root: Result, error: Failure, failures: list[FailureEntry], excerpt: Excerpt
) -> Failure:
    """Picks the run's error: one that nothing can tolerate, or else that of the failed step."""
    fatal = next(
        (
            failure
            for failure in failures
            if failure.error.code in NEVER_TOLERATED and not failure.tolerated
        ),
        None,
    )
    if fatal and fatal.error.code is Code.BUDGET_EXCEEDED:
        undone = [
            failure.result.key for failure in failures if failure.error.code is Code.BUDGET_EXCEEDED
        ]
        spent = fatal.error.message
        message = f"{spent}; {plural(len(undone), 'prompt')} not done: {listing(undone, most=100)}"
        return Failure(Code.BUDGET_EXCEEDED, message)
    if fatal:
        return Failure(
            fatal.error.code, f"{label_of(fatal.result, excerpt)}: {fatal.error.message}"
        )
    if root.has_own_error:
        return error
    codes = [
        step.error.code
        for step in root.members
        if step.status is Status.FAILED and step.error and not step.tolerated
    ]
    return error._replace(code=codes[0]) if codes else error


def _naming_cut_off(error: Failure | None, root: Result, stopped: set[str]) -> Failure | None:
    """Adds to the error the clean-ups that were stopped, except any that finished all the same."""
    if not (error and stopped):
        return error
    finished = {result.key for result in root.walk() if result.status is Status.COMPLETED}
    keys = sorted(stopped - finished)
    note = f"; {plural(len(keys), 'clean-up')} cut off: {listing(keys)}"
    return error._replace(message=error.message + note) if keys else error


def _has_unpriced(root: Result) -> bool:
    return any(
        result.is_job
        and result.usage
        and result.usage.cost_usd is None
        and result.status is Status.COMPLETED
        for result in root.walk()
    )
