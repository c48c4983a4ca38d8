"""The one owner of a run's state.

Tasks and timers only post to its inbox. It records all that has happened, lets the groups apply
their failure policies, and only then admits more work, so no job slips in after a failure.
"""

import asyncio
import math
import random
from collections import OrderedDict, deque
from collections.abc import Callable, Coroutine, Mapping, Sequence
from functools import partial
from typing import Any

from ci_parallel.core.bounds import MAX_ITEMS, MAX_UNSTARTED_RECORDS
from ci_parallel.core.errors import Failure, StepError
from ci_parallel.core.events import Listener, Notice
from ci_parallel.core.files import FILES, Files
from ci_parallel.core.jobs import Limit, Runner, Scope
from ci_parallel.core.plan import JobSpec, Join, Loop, Members, Plan, Step, SubPlan
from ci_parallel.core.results import Item, Outcome, Stop
from ci_parallel.core.shards import Shard
from ci_parallel.core.templates.lookup import Names
from ci_parallel.core.values import Json
from ci_parallel.engine.group import Group
from ci_parallel.engine.job import JobNode
from ci_parallel.engine.joins import JoinNode
from ci_parallel.engine.limits import Limiter
from ci_parallel.engine.lists import ListGroup
from ci_parallel.engine.loops import LoopGroup
from ci_parallel.engine.node import Node
from ci_parallel.engine.outcome import outcome_of
from ci_parallel.engine.plans import PlanGroup
from ci_parallel.engine.ready_queue import Offer
from ci_parallel.engine.sharding import ShardResults

# A source that reads the disk gives a future, so that the run can be stopped meanwhile.
Sources = Callable[[str, Json], Sequence[Json] | asyncio.Future[Sequence[Json]]]

# A million items that are skipped or refused never wait for anything. This is how long they may
# keep the event loop from its signals and timers.
_LONGEST_TURN = 0.02

_NODE_TYPES: dict[type, type[Node]] = {
    JobSpec: JobNode,
    Members: ListGroup,
    SubPlan: PlanGroup,
    Loop: LoopGroup,
    Join: JoinNode,
}


class Scheduler:
    def __init__(
        self,
        plan: Plan,
        *,
        names: Names,
        runner: Runner,
        files: Files,
        sources: Sources,
        emit: Listener,
        on_variables: Callable[[Mapping[str, Json]], None] = lambda variables: None,
        epoch: float = 0.0,
        jitter: Callable[[], float] = random.random,
        shard: Shard | None = None,
        shard_results: ShardResults | None = None,
    ) -> None:
        """`names` holds `inputs`, `env` and what else every template may read.

        `sources` turns a `for_each` source into items. `on_variables` is told of each `env` and
        of each sub-plan's inputs before they are used, since they may be secrets. `epoch` is the
        time of day at which the event loop's clock read zero; that clock is the only one used here.
        """
        self.names = {**names, FILES: files}
        self.runner = runner
        self.files = files
        self.sources = sources
        self.emit = emit
        self.on_variables = on_variables
        self.jitter = jitter
        self.shard = shard
        self.shard_results = shard_results
        self.items_left = MAX_ITEMS
        self.unstarted_records_left = MAX_UNSTARTED_RECORDS
        # Each job between two attempts, and whether its wait is over.
        self.waiting_to_retry: dict[JobNode, bool] = {}

        self._loop = asyncio.get_running_loop()
        self._epoch = epoch
        self._slots = plan.max_jobs or 1
        self._running: dict[asyncio.Task[None], JobNode] = {}
        self._limiters: dict[Limit, Limiter] = {}
        self._inbox: deque[Callable[[], None]] = deque()
        self._wake_up: asyncio.Future[None] | None = None
        # Groups in which something has changed, and groups in line for a slot.
        self._dirty: dict[Group, None] = {}
        self._rotation: OrderedDict[Group, None] = OrderedDict()
        self._stops: list[Stop] = []
        self._turn_ends_at = math.inf

        body = SubPlan(plan, names["inputs"])
        step = Step("", body, timeout=plan.timeout, failure_mode=plan.failure_mode)
        self._root = PlanGroup(self, None, 0, "", step, Scope(self.names))

    async def run(self) -> Outcome:
        """To stop it, call `stop`: cancelling this coroutine gives up on the results."""
        try:
            await asyncio.sleep(0)  # a signal that came while we were setting up starts nothing
            self._begin_turn()
            self._root.begin()
            while True:
                while self._inbox:
                    self._inbox.popleft()()
                self._admit()
                if self._root.result:
                    return outcome_of(self._root.result, self._root.exports, self._stops)
                if self.is_turn_over:
                    await asyncio.sleep(0)
                elif not self._inbox:
                    self._wake_up = self._loop.create_future()
                    await self._wake_up
                self._begin_turn()
        finally:
            for task in self._running:
                task.cancel()
            if self._running:
                await asyncio.wait(self._running)

    def stop(self, stop: Stop) -> None:
        self._post(partial(self.stop_now, stop))

    # What nodes may ask for

    def stop_now(self, stop: Stop) -> None:
        if not self._root.result:
            self._stops.append(stop)
            self._root.stop(stop)

    def now(self) -> float:
        return self._epoch + self._loop.time()

    def later(self, delay: float, action: Callable[[], None]) -> asyncio.TimerHandle:
        return self._loop.call_later(delay, self._post, action)

    def when_done(self, future: asyncio.Future[Any], action: Callable[[], None]) -> None:
        future.add_done_callback(lambda _: self._post(action))

    @property
    def is_turn_over(self) -> bool:
        """Whether the event loop should run before any more is admitted."""
        return self._loop.time() > self._turn_ends_at

    def end_turn(self) -> None:
        """A task has been cancelled, and must get to stop its process before we do more work."""
        self._turn_ends_at = -math.inf

    def notice(self, message: str, *, is_warning: bool = False) -> None:
        self.emit(Notice(message, is_warning))

    def make_node(
        self,
        parent: Group,
        position: int,
        key: str,
        step: Step,
        scope: Scope,
        item: Item | None = None,
    ) -> Node:
        return _NODE_TYPES[type(step.body)](self, parent, position, key, step, scope, item)

    def mark_dirty(self, group: Group) -> None:
        self._dirty[group] = None

    def enqueue(self, group: Group) -> None:
        self._rotation[group] = None

    def start_task(self, job: JobNode, attempt: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        task = self._loop.create_task(attempt)
        self._running[task] = job
        # A task cancelled before its first step runs no `finally`, so the slot is freed here.
        task.add_done_callback(self._task_done)
        return task

    def limiters_for(self, limits: tuple[Limit, ...]) -> tuple[Limiter, ...]:
        for limit in limits:
            if limit not in self._limiters:
                self._limiters[limit] = Limiter(limit, self.later)
        return tuple([self._limiters[limit] for limit in limits])

    def disable_limiters(self, limiters: Sequence[Limiter], failure: Failure) -> None:
        """The runner is of no more use, so its other jobs fail now, and for the same reason."""
        for limiter in limiters:
            if not limiter.fatal_error:
                limiter.fatal_error = failure
                for job in self._running.values():
                    if limiter in job.limiters:
                        job.interrupt(StepError(*failure))
                for job in self.waiting_to_retry:
                    self.waiting_to_retry[job] |= limiter in job.limiters

    # The loop itself

    def _post(self, action: Callable[[], None]) -> None:
        self._inbox.append(action)
        if self._wake_up and not self._wake_up.done():
            self._wake_up.set_result(None)

    def _task_done(self, task: asyncio.Task[None]) -> None:
        self._post(lambda: self._running.pop(task).attempt_ended())

    def _begin_turn(self) -> None:
        self._turn_ends_at = self._loop.time() + _LONGEST_TURN

    def _admit(self) -> None:
        while not self.is_turn_over:
            if self._dirty:
                self._dirty.popitem()[0].advance()
            elif len(self._running) >= self._slots or not self._fill_one_slot():
                return

    def _fill_one_slot(self) -> bool:
        """Retries go first. Then groups take turns, so that a big loop starves nobody."""
        for job, is_due in self.waiting_to_retry.items():
            if is_due and job.is_admissible():
                del self.waiting_to_retry[job]
                job.launch()
                return True
        idle = []
        for group in self._rotation:
            turn = group.queue.offer_slot()
            if turn is Offer.TAKEN:
                self._rotation.move_to_end(group)
                self.mark_dirty(group)
                break
            if turn is Offer.NO_JOB:
                idle.append(group)
        for group in idle:
            del self._rotation[group]
        return bool(self._dirty)
