"""A step with `rounds`, a `worktree` or both: it runs its own body once for each round."""

import asyncio
from abc import abstractmethod
from collections.abc import Callable, Coroutine
from contextlib import suppress
from typing import Any, TypeVar

from ci_parallel.core.attempts import total_usage
from ci_parallel.core.bounds import MAX_NESTED_ROUNDS, MAX_ROUNDS
from ci_parallel.core.errors import Code, Failure, StepError, TemplateError
from ci_parallel.core.events import RoundRejected, StepsPlanned
from ci_parallel.core.keys import round_key
from ci_parallel.core.results import Kind, Result, RoundResults, Status, Stop
from ci_parallel.core.structs import replace
from ci_parallel.core.values import describe, to_text
from ci_parallel.engine.failures import FailureCounter, Severity
from ci_parallel.engine.group import Group, ReadyQueue
from ci_parallel.engine.node import Dismissal, Node
from ci_parallel.engine.rules import check_assertions, is_true, why_false
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.steps import Assertion, JobSpec, Loop, Step
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.views import RoundView, with_result

T = TypeVar("T")


class Stopped(Exception):  # noqa: N818 - it is no error
    """The group has been told to stop."""


class DrivenGroup(Group):
    """A group that decides on each member in turn, and may wait for git between them.

    Its logic is the coroutine `drive`, which runs one round at a time and holds no slot. A stop
    never cancels that coroutine, so its `finally` blocks always run to their end. The stop reaches
    it as `Stopped`, from `run_round` and `unless_stopped`. The coroutine changes no other node: it
    posts to the scheduler, like any task.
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
        """Does nothing, because `drive` decides what a failed round means."""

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


class RoundsGroup(DrivenGroup):
    """A step with `rounds`. Each round is a node that applies the step's settings and rules.

    This node adds `until`. Its result is its last round's, under its own key.
    """

    # The latest round, with this node's verdict on it.
    latest: Result | None = None
    _rejections: tuple[tuple[int, Failure], ...] = ()

    def enter(self) -> None:
        self._max_rounds = _count_of_rounds(self)
        self._check_nesting()
        if self.step.name:
            with suppress(StepError):  # it may read the step's env; the round reports any error
                self._name = self.step.name.text(self.scope.names)

    def _check_nesting(self) -> None:
        """Raises StepError if nested `rounds` multiply to more than the limit.

        Inner steps count too, so that the outermost step fails at once. Its rounds would only
        repeat an inner step's error.
        """
        product = self._max_rounds * _most_rounds_within(self.step)
        outer: object = self.parent
        while isinstance(outer, Node):
            product *= outer._max_rounds if isinstance(outer, RoundsGroup) else 1
            outer = outer.parent
        if product > MAX_NESTED_ROUNDS:
            raise StepError(
                Code.TOO_LARGE,
                f"nested `rounds` could run a step {product:,} times, and the limit is "
                f"{MAX_NESTED_ROUNDS:,}; lower one of them",
            )

    async def drive(self) -> None:
        await self.run_rounds(self.scope)

    async def run_rounds(self, scope: Scope, own: tuple[Assertion, ...] = ()) -> None:
        """Runs rounds until one passes, or none is left.

        `own` are the assertions that `judge` checks, in place of the round itself.
        """
        inner = tuple(assertion for assertion in self.step.assertions if assertion not in own)
        step = replace(self.step, rounds=None, worktree=None, assertions=inner)
        for index in range(self._max_rounds):
            scope = self._with_round(scope, index)
            node = await self.run_round(step, scope)
            assert node.result
            self.exports, self.severity = node.exports, node.severity
            self.latest = result = replace(
                node.result, rounds=RoundResults(index + 1), tolerated=False
            )
            if result.status is Status.CANCELLED:
                return
            self.latest = result = await self.judge(result, own, scope.names)
            if result.error and not node.result.error:
                self._rejections += ((index, result.error),)
                self.context.emit(RoundRejected(self.scheduler.now(), node.key, result.error))
            self.conversations = {**self.conversations, **node.conversations}
            if result.status is Status.COMPLETED or self.severity is not Severity.ORDINARY:
                return
            scope = replace(
                scope,
                conversations={**scope.conversations, **node.conversations},
                own_conversations=scope.own_conversations.union(node.conversations),
            )

    def _with_round(self, scope: Scope, index: int) -> Scope:
        if self.step.rounds is None:
            return scope
        view = RoundView(index, self.latest, scope.files, self.context.masking.redact)
        feedback = (*scope.feedback, view.feedback) if index else scope.feedback
        return replace(scope, names={**scope.names, "round": view}, feedback=feedback)

    async def judge(
        self, result: Result, assertions: tuple[Assertion, ...], names: Names
    ) -> Result:
        """The round's result, which has failed if an assertion or `until` is false."""
        if result.status is not Status.COMPLETED:
            return result
        failure = self._false_condition(result, assertions, names)
        return as_failed(result, failure) if failure else result

    def _false_condition(
        self, result: Result, assertions: tuple[Assertion, ...], names: Names
    ) -> Failure | None:
        """Returns the failure for the first assertion or `until` that is false.

        Raises StepError if one cannot be evaluated, since another round would not help.
        """
        names, redact = with_result(names, result), self.context.masking.redact
        try:
            check_assertions(assertions, names, redact)
        except StepError as error:
            if error.failure.code is not Code.ASSERTION_FAILED:
                raise
            return error.failure
        until = self.step.rounds and self.step.rounds.until
        if until and not is_true(until, names):
            return Failure(Code.UNTIL_NOT_MET, why_false(until, names, redact))
        return None

    def member_ended(self, node: Node) -> None:
        super().member_ended(node)
        has_failed = node.result and node.result.status is Status.FAILED
        is_last = len(self.results) == self._max_rounds or node.severity is not Severity.ORDINARY
        if has_failed and is_last and self.parent and not node.tolerates_itself:
            # The parent is told at once, so that no job starts while the patch is being collected.
            self.parent.member_fails(self.position, self.key, node.severity)

    def finish(self) -> None:
        if self.was_stopped:
            assert self.halt
            self.end(self.with_totals(self.dismissed_result(Dismissal(self.halt))))
        elif self.latest is None:
            assert self.error
            self.fail_to_start(self.error.failure)
        else:
            self._end_with(self.latest)

    def _end_with(self, result: Result) -> None:
        if self.error and self.severity is Severity.ORDINARY:
            result = as_failed(result, self.error.failure)
        result = replace(
            result,
            key=self.key,
            work=replace(result.work, name=result.work.name or self._name),
            launched_at=self.launched_at,
            ready_at=self.ready_at,
            completed_at=self.scheduler.now(),
        )
        if result.status is Status.FAILED:
            result = self._apply_own_tolerance(result)
        if not (isinstance(self.step.body, JobSpec) and self.step.body.shares_conversation):
            self.conversations = {}
        self.end(self.with_totals(result))

    def with_totals(self, result: Result) -> Result:
        rounds = self.round_results
        return replace(
            result,
            rounds=RoundResults(len(rounds), rounds, self._rejections),
            usage=total_usage([inner.usage for inner in rounds]),
        )


def as_failed(result: Result, error: Failure) -> Result:
    return replace(result, status=Status.FAILED, error=error, has_own_error=not result.is_job)


def _count_of_rounds(node: Node) -> int:
    most = node.step.rounds.most if node.step.rounds else 1
    value = most if isinstance(most, int) else most.value(node.scope.names)
    text = to_text(value).strip()
    if not (text.isdecimal() and len(text) < 4 and 1 <= int(text) <= MAX_ROUNDS):
        raise TemplateError(
            f"'rounds' must be a whole number from 1 to {MAX_ROUNDS}, not {describe(value)}"
        )
    return int(text)


def _most_rounds_within(step: Step) -> int:
    """The most times that inner `rounds` can run a step.

    A count that is a template is left out, and is checked when its own step starts.
    """
    members = step.members.steps if step.members else ()
    most = 1
    for inner in [step.body.each] if isinstance(step.body, Loop) else members:
        own = inner.rounds.most if inner.rounds and isinstance(inner.rounds.most, int) else 1
        most = max(most, own * _most_rounds_within(inner))
    return most
