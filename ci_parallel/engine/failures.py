"""How a group counts its members' failures and a race its winners, and the errors they give."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from enum import Enum, auto

from ci_parallel.core.errors import NEVER_TOLERATED, Code, Failure, split_hint, with_hint
from ci_parallel.core.labels import Excerpt, label_of
from ci_parallel.core.results import Result, Status
from ci_parallel.core.structs import replace
from ci_parallel.core.units import format_duration
from ci_parallel.core.values import listing, plural
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.steps import FailureMode, Step

_MOST_LISTED = 100


class Severity(Enum):
    ORDINARY = auto()
    # The failure is never tolerated.
    FATAL = auto()
    # The failure is never tolerated, but cancels nothing: the calls in flight are already paid for.
    OVER_BUDGET = auto()


def severity_of(code: Code) -> Severity:
    if code is Code.BUDGET_EXCEEDED:
        return Severity.OVER_BUDGET
    return Severity.FATAL if code in NEVER_TOLERATED else Severity.ORDINARY


class FailureCounter:
    """The failed members of a group or a join, measured against its `tolerate`."""

    def __init__(self, step: Step, members: int) -> None:
        self.allowance = step.tolerance.allowance(members)
        self.fails_fast = step.failure_mode is not FailureMode.CONTINUE_ON_ERROR
        # A group that drains fails fast too, but lets the members that have started finish.
        self.drains = step.failure_mode is FailureMode.DRAIN
        self.failed: dict[int, Severity] = {}
        self._counts = dict.fromkeys(Severity, 0)

    def add(self, position: int, severity: Severity) -> None:
        """Counts a member as failed, or changes its severity.

        A member that is a group is added as soon as it is sure to fail, and again when it has
        ended.
        """
        self.remove(position)
        self.failed[position] = severity
        self._counts[severity] += 1

    def remove(self, position: int) -> None:
        if severity := self.failed.pop(position, None):
            self._counts[severity] -= 1

    def has_room_for(self, position: int, severity: Severity) -> bool:
        """Whether this member's failure would be tolerated, given the failures so far."""
        others = len(self.failed) - (position in self.failed)
        return severity is Severity.ORDINARY and others < self.allowance and not self.exceeded

    @property
    def exceeded(self) -> bool:
        return bool(self.failed) and (self._must_fail or bool(self._counts[Severity.OVER_BUDGET]))

    @property
    def stops_the_rest(self) -> bool:
        return self.fails_fast and self._must_fail

    @property
    def severity(self) -> Severity:
        if self._counts[Severity.OVER_BUDGET]:
            return Severity.FATAL if self._must_fail else Severity.OVER_BUDGET
        return Severity.FATAL if self._counts[Severity.FATAL] else Severity.ORDINARY

    @property
    def _must_fail(self) -> bool:
        return (
            bool(self._counts[Severity.FATAL]) or self._counts[Severity.ORDINARY] > self.allowance
        )

    def explain(self, failed: Sequence[Result], members: int, excerpt: Excerpt) -> str:
        """Returns the group's error message. `failed` is in plan order."""
        if self.fails_fast:
            counts = f" ({len(failed):,} failed, {self.allowance:,} tolerated)"
            return _describe_failure(failed[0], excerpt) + (counts if self.allowance else "")
        causes = list({cause.key: cause for member in failed for cause in _causes(member)}.values())
        noun = "item" if failed[0].item else "step"
        allowed = f" ({self.allowance:,} tolerated)" if self.allowance else ""
        verdict = f"{len(failed):,} of {plural(members, noun)} failed{allowed}"
        if members == 1 and causes[0] is not failed[0]:  # the causes may well be more than one
            verdict = f"{failed[0].key} failed"
        return with_causes(verdict, causes, excerpt)


class Race:
    """Counts the winners of a group with `first: N`, which completes as soon as N members have.

    In a resumed run the earlier winners go first, and the other members wait. They wait only while
    the winners are being reused: once a winner starts a job for real, the race is open to all.
    """

    def __init__(self, needed: int, on_open: Callable[[], None]) -> None:
        self.needed = needed
        self.winners: list[str] = []
        # The positions of the resumed run's winners, in the order in which they finished.
        self.earlier_winners: list[int] = []
        self.has_quota_failure = False
        self._awaited: set[int] = set()
        self._on_open = on_open

    @property
    def is_won(self) -> bool:
        return len(self.winners) == self.needed

    @property
    def is_open(self) -> bool:
        return not self._awaited

    def recall(self, members: Iterable[tuple[int, str]], ranks: Mapping[str, int]) -> None:
        """Finds the winners of the run that is resumed.

        `members` are positions with their keys. `ranks` is `EngineContext.completed_before`.
        """
        completed = sorted((ranks[key], position) for position, key in members if key in ranks)
        self.earlier_winners = [position for _, position in completed[: self.needed]]
        self._awaited = set(self.earlier_winners)

    def scope_for(self, position: int, scope: Scope) -> Scope:
        """Makes the race open when an earlier winner starts a job that is not reused."""

        def on_new_work() -> None:
            self._awaited.clear()
            self._on_open()
            if scope.on_new_work:
                scope.on_new_work()

        return replace(scope, on_new_work=on_new_work) if position in self._awaited else scope

    def add(self, position: int, result: Result) -> bool:
        """Takes a member that has ended. Returns whether that has decided the race."""
        self._awaited.discard(position)
        if result.status is not Status.COMPLETED or self.is_won:
            return False
        self.winners.append(result.key)
        return self.is_won

    def severity_of(self, result: Result, severity: Severity) -> Severity:
        """One member's spent quota is no reason to stop those that use another runner."""
        codes = {failure.error.code for failure in result.failures() if not failure.tolerated}
        if codes & NEVER_TOLERATED == {Code.QUOTA}:
            self.has_quota_failure = True
            return Severity.ORDINARY
        return severity

    def explain(self, failed: Sequence[Result], excerpt: Excerpt) -> str:
        verdict = f"`first` needs {self.needed:,} to complete, and {len(self.winners):,} did"
        return with_causes(verdict, [member for member in failed if member.error], excerpt)


def with_causes(verdict: str, causes: Sequence[Result], excerpt: Excerpt) -> str:
    """Returns the verdict, followed by a list of the failed steps that led to it."""
    described = [split_hint(_describe_failure(cause, excerpt)) for cause in causes[:_MOST_LISTED]]
    lines = [f"- {problem}" for problem, _ in described]
    if len(causes) > _MOST_LISTED:
        lines.append(f"- and {len(causes) - _MOST_LISTED:,} more, listed under `failures`")
    message = "\n".join([f"{verdict}:" if causes else verdict, *lines])
    # The items of a loop mostly fail alike, so the first hint stands for all.
    hint = next((hint for _, hint in described if hint), None)
    return with_hint(message, hint) if hint else message


def _describe_failure(result: Result, excerpt: Excerpt) -> str:
    """Says who failed, and why.

    A group that failed because of a member is named only by its key, since the rest of the message
    names the member's work.
    """
    who = label_of(result, excerpt) if result.is_job or result.has_own_error else result.key
    return f"{who} failed: {result.error.message if result.error else ''}"


def naming_interrupted(error: Failure, group: Result, excerpt: Excerpt) -> Failure:
    """Adds to a group's timeout the jobs that were running, since one is usually at fault."""
    jobs = group.interrupted_jobs() if error.code is Code.TIMEOUT else []
    running = listing([label_of(job, excerpt) for job in jobs], most=5)
    return error._replace(message=f"{error.message}, while running {running}") if jobs else error


def _causes(result: Result) -> Iterator[Result]:
    """Yields the innermost untolerated failures, and each group that has an error of its own."""
    failed = [
        member
        for member in result.members
        if member.status is Status.FAILED and not member.tolerated
    ]
    if result.has_own_error or not failed:
        yield result
    for member in failed:
        yield from _causes(member)


def timed_out(seconds: float) -> Failure:
    return Failure(Code.TIMEOUT, f"timed out after {format_duration(seconds)}")
