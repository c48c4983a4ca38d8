"""A group's members that are ready, and the group's own limit on how many are in flight."""

import heapq
from collections import deque
from collections.abc import Callable

from ci_parallel.engine.job import JobNode
from ci_parallel.engine.limits import Limiter
from ci_parallel.engine.node import Node, Offer

# How many held-back items a loop looks past for one whose host is free.
_LOOK_AHEAD = 1000


class ReadyQueue:
    def __init__(self, limit: int | None, refill: Callable[[], None] | None = None) -> None:
        """`refill` adds the next item of a loop, so that items exist only once they are needed."""
        self.active: dict[int, Node] = {}
        self._limit = limit or float("inf")
        self._refill = refill
        self._ready: list[tuple[int, Node]] = []
        # Jobs whose runner has no room. They hold no slot, so later members may pass them.
        self._held: dict[tuple[Limiter, ...], deque[JobNode]] = {}

    def add(self, node: Node) -> None:
        heapq.heappush(self._ready, (node.position, node))

    @property
    def wants_slot(self) -> bool:
        return len(self.active) < self._limit and bool(self._ready or self._held)

    def next_group(self) -> Node | None:
        """Take the next member, if it is a group: those need no slot of the run."""
        node = self._head() if len(self.active) < self._limit else None
        if node is None or isinstance(node, JobNode):
            return None
        heapq.heappop(self._ready)
        self.active[node.position] = node
        return node

    def offer_slot(self) -> Offer:
        if len(self.active) >= self._limit:
            return Offer.NO_JOB
        if self._held and (job := self._release_held()):
            self._launch(job)
            return Offer.TAKEN
        if self._may_pass_held() and isinstance(node := self._head(), JobNode):
            heapq.heappop(self._ready)
            if node.prepare():
                self._launch_or_hold(node)
            return Offer.TAKEN
        return Offer.HELD_BACK if self._held else Offer.NO_JOB

    def withdraw(self, wanted: Callable[[Node], bool]) -> list[Node]:
        """Take out members that have not started, in order."""
        waiting = [node for _, node in self._ready]
        waiting += [job for jobs in self._held.values() for job in jobs]
        taken = {node.position: node for node in waiting if wanted(node)}
        self._ready = sorted(entry for entry in self._ready if entry[0] not in taken)
        held = {
            limiters: deque(job for job in jobs if job.position not in taken)
            for limiters, jobs in self._held.items()
        }
        self._held = {limiters: jobs for limiters, jobs in held.items() if jobs}
        return [taken[position] for position in sorted(taken)]

    def _head(self) -> Node | None:
        if self._refill and not self._ready:
            self._refill()
        return self._ready[0][1] if self._ready else None

    def _launch(self, job: JobNode) -> None:
        self.active[job.position] = job
        job.launch()

    def _launch_or_hold(self, job: JobNode) -> None:
        if job.is_admissible():
            self._launch(job)
        else:
            self._held.setdefault(job.limiters, deque()).append(job)

    def _release_held(self) -> JobNode | None:
        free = [jobs for jobs in self._held.values() if jobs[0].is_admissible()]
        if not free:
            return None
        jobs = min(free, key=lambda jobs: jobs[0].position)
        job = jobs.popleft()
        if not jobs:
            del self._held[job.limiters]
        return job

    def _may_pass_held(self) -> bool:
        """Whether later members may start while some jobs are held back.

        In a loop that helps only if items can fall under different limits, as with hosts. Otherwise
        every item would become a node, only to be held back too.
        """
        if not self._held or not self._refill:
            return True
        varies = any(
            limiter.limit.varies_by_item for limiters in self._held for limiter in limiters
        )
        return varies and sum(map(len, self._held.values())) < _LOOK_AHEAD
