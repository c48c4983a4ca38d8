"""The loop that drives a run."""

import asyncio
import math
from collections import OrderedDict, deque
from collections.abc import Callable
from functools import partial
from typing import Any

from ci_parallel.core.jobs import Scope
from ci_parallel.core.outcome import Outcome
from ci_parallel.core.plan import Apply, Gate, JobSpec, Join, Loop, Members, Plan, Step, SubPlan
from ci_parallel.core.results import Item, Stop, StopReason
from ci_parallel.engine.apply import ApplyGroup
from ci_parallel.engine.context import EngineContext
from ci_parallel.engine.gate import GateNode
from ci_parallel.engine.job import JobNode
from ci_parallel.engine.joins import JoinNode
from ci_parallel.engine.lists import ListGroup
from ci_parallel.engine.loops import LoopGroup
from ci_parallel.engine.node import Node, Offer, Parent
from ci_parallel.engine.ordered_loops import OrderedLoopGroup
from ci_parallel.engine.outcome import outcome_of
from ci_parallel.engine.plans import PlanGroup
from ci_parallel.engine.rounds import RoundsGroup
from ci_parallel.engine.running import RunningJobs

# A million items that are skipped or rejected never wait for anything. This is how many seconds
# they may keep the event loop from its signals and timers.
_LONGEST_TURN = 0.02

_NODE_TYPES: dict[type, type[Node]] = {
    JobSpec: JobNode,
    Members: ListGroup,
    SubPlan: PlanGroup,
    Join: JoinNode,
}


def _node_type(step: Step, *, has_timings: bool) -> type[Node]:
    """The less common ones are imported only by a plan that has them."""
    body = step.body
    if step.has_rounds:
        return RoundsGroup
    if node_type := _NODE_TYPES.get(type(body)):
        return node_type
    if type(body) is Gate:
        return GateNode
    if type(body) is Apply:
        return ApplyGroup
    assert type(body) is Loop
    if body.key or body.after is not None or has_timings:
        return OrderedLoopGroup

    return LoopGroup


class Scheduler:
    """Runs one plan. All the state of the run changes inside `run`, one action at a time.

    Tasks, timers and signals only post actions to the inbox. Each turn first empties the inbox, in
    which the groups apply their failure policies, and only then admits more work. That order is why
    no job starts after a failure that should have prevented it.
    """

    def __init__(self, plan: Plan, context: EngineContext) -> None:
        self.context = context
        self.jobs = RunningJobs(plan.max_jobs or 1, self.post, self.later)
        self._loop = asyncio.get_running_loop()
        self._inbox: deque[Callable[[], None]] = deque()
        self._wake_up: asyncio.Future[None] | None = None
        self._turn_ends_at = math.inf
        # Groups in which something has changed, and groups that wait for a slot. Both are sets.
        self._dirty: dict[Parent, None] = {}
        self._rotation: OrderedDict[Parent, None] = OrderedDict()
        self._stops: list[Stop] = []

        body = SubPlan(plan, context.names["inputs"])
        step = Step("", body, timeout=plan.timeout, failure_mode=plan.failure_mode)
        self._root = PlanGroup(self, None, 0, "", step, Scope(dict(context.names)))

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
                        self._root.result, self._root.exports, self._stops, self.context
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
        node_type = _node_type(step, has_timings=bool(self.context.timings))
        return node_type(self, parent, position, key, step, scope, item)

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
