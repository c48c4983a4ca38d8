"""The base of groups that wait for git between their members, and decide on each member in turn."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Coroutine
from typing import Any, TypeVar

from ci_parallel.core.errors import StepError
from ci_parallel.core.events import StepsPlanned
from ci_parallel.core.files import FILES
from ci_parallel.core.jobs import Scope
from ci_parallel.core.keys import round_key
from ci_parallel.core.plan import JobSpec, Step
from ci_parallel.core.results import Kind, Result, Stop
from ci_parallel.core.structs import replace
from ci_parallel.core.worktrees import Worktree
from ci_parallel.engine.failures import FailureCounter, Severity
from ci_parallel.engine.group import Group
from ci_parallel.engine.node import Node
from ci_parallel.engine.ready_queue import ReadyQueue

T = TypeVar("T")


class Stopped(Exception):  # noqa: N818 - it is no error
    """The group has been told to stop."""


class DrivenGroup(Group):
    """Its logic is the coroutine `drive`, which runs one round at a time and holds no slot.

    A stop never cancels that coroutine, so its `finally` blocks always run to their end. The stop
    reaches it as `Stopped`, from `run_round` and `unless_stopped`. The coroutine changes no other
    node: it posts to the scheduler, like any task.
    """

    # What `drive` raised, if it did.
    error: StepError | None = None
    was_stopped = False
    round_results: tuple[Result, ...] = ()
    _round_ended: asyncio.Future[Node] | None = None
    _work: asyncio.Future[Any] | None = None

    @abstractmethod
    async def drive(self) -> None:
        """Raises StepError or Stopped."""

    @abstractmethod
    def finish(self) -> None:
        """Ends the node, once `drive` has returned or raised."""

    def open(self) -> None:
        self.queue = ReadyQueue(1)
        self.counter = FailureCounter(self.step, 0)
        driver = self.scheduler.jobs.start_driver(self.drive())
        self.scheduler.when_done(driver, lambda: self._driver_ended(driver))

    async def run_round(self, step: Step, scope: Scope) -> Node:
        """Runs the step as the next round, and gives its node once that has ended."""
        ended: asyncio.Future[Node] = asyncio.get_running_loop().create_future()
        self._round_ended = ended

        def add() -> None:
            if self.halt:
                ended.set_exception(Stopped())
                return
            index = len(self.results)
            key = round_key(self.key, index)
            # A job's first round was planned with the job itself.
            jobs = isinstance(step.body, JobSpec) and (index > 0 or self.kind is Kind.APPLY)
            now = self.scheduler.now()
            self.context.emit(
                StepsPlanned(
                    now, self.key, Kind.STEPS, [key], int(jobs), self.in_loop, kinds=[step.kind]
                )
            )
            node = self.scheduler.make_node(self, index, key, step, scope, self.item)
            self.hand_down(node)
            if isinstance(node, Group):
                node.is_round = True
            self.queue.add(node)
            self.scheduler.mark_dirty(self)

        self.scheduler.post(add)
        return await ended

    async def unless_stopped(self, start: Callable[[], Coroutine[Any, Any, T]]) -> T:
        """Awaits work that a stop may cancel."""
        if self.halt:
            raise Stopped
        self._work = work = asyncio.ensure_future(start())
        try:
            return await work
        except asyncio.CancelledError:
            if self.halt:
                raise Stopped from None
            raise

    def halt_members(self, stop: Stop, *, from_within: bool) -> None:
        if self._work and not self.halt:
            self._work.cancel()
        super().halt_members(stop, from_within=from_within)

    def member_ended(self, node: Node) -> None:
        assert self._round_ended
        assert node.result
        super().member_ended(node)
        self.round_results += (node.result,)
        self._round_ended.set_result(node)

    def member_fails(self, position: int, key: str, severity: Severity) -> None:
        """What a failed round means is for `drive` to decide."""

    def drains(self, position: int) -> bool:
        """The round has the step's `failure_mode`, and applies it to its own members."""
        return False

    def would_tolerate(self, node: Node) -> bool:
        return False

    def waits_for(self, position: int, key: str) -> bool:
        return True

    def concurrent_group(self, position: int) -> None:
        return None

    def _driver_ended(self, driver: asyncio.Task[None]) -> None:
        try:
            driver.result()
        except StepError as error:
            self.error = error
        except Stopped:
            self.was_stopped = True
        if self._timer:
            self._timer.cancel()
        self.finish()


def scope_in(worktree: Worktree, scope: Scope) -> Scope:
    """The scope, with the worktree as its workspace."""
    github = {**scope.names["github"], "workspace": worktree.env["GITHUB_WORKSPACE"]}
    names = {**scope.names, FILES: worktree.files, "github": github}
    env = dict(worktree.env)
    if "PYTHONPATH" in env and scope.env.get("PYTHONPATH") and not scope.in_worktree:
        env["PYTHONPATH"] = f"{scope.env['PYTHONPATH']}:{env['PYTHONPATH']}"
    return replace(scope, names=names, in_worktree=True, earlier_patches={}).with_env(env)
