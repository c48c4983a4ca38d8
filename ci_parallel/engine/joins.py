"""Joins, and which failures of a list fall under them."""

from collections.abc import Container, Sequence

from msgspec import Struct

from ci_parallel.core.errors import Failure, StepError
from ci_parallel.core.results import Result, Status, Stop, as_tolerated
from ci_parallel.engine.failures import FailureCounter, Severity
from ci_parallel.engine.group import CompositeNode
from ci_parallel.plan.steps import Members


class Branches(Struct, eq=False):
    """The async steps that fall under one join. Their failures count before the join is reached."""

    join: int
    positions: Sequence[int]
    counter: FailureCounter
    # Why the branches are being cancelled, once that has begun.
    stop: Stop | None = None
    has_timer: bool = False
    # The join's timeout, once it has passed.
    own_error: Failure | None = None

    @property
    def have_failed(self) -> bool:
        return self.counter.exceeded or self.own_error is not None

    def may_pass(self, *, has_rules: bool) -> bool:
        """Whether their join could still complete."""
        counter = self.counter
        may_accept = has_rules and not counter.fails_fast and counter.severity is Severity.ORDINARY
        return not self.own_error and (may_accept or not counter.exceeded)


class JoinAccounts:
    """Counts each failure in a list against the right allowance.

    An async step's failure counts against the first join that names it, and any other against the
    list. A join that fails is itself one failure of the list.
    """

    def __init__(self, members: Members, counter: FailureCounter, ended: Container[int]) -> None:
        """`counter` is the list's own. `ended` has the positions of the members that have ended."""
        steps, order = members.steps, members.order
        self._counter = counter
        self._ended = ended
        self._join_of = order.joins
        self._branches = {
            position: Branches(
                join=position,
                positions=[
                    member for member in link.depends_on if order.joins.get(member) == position
                ],
                counter=FailureCounter(steps[position], len(link.depends_on)),
            )
            for position, link in enumerate(order.links)
            if link.is_join
        }

    def of_join(self, position: int) -> Branches | None:
        return self._branches.get(position)

    def of_branch(self, position: int) -> Branches | None:
        return self._branches.get(self._join_of.get(position, -1))

    def counter_for(self, position: int) -> FailureCounter:
        branches = self.of_branch(position)
        return branches.counter if branches else self._counter

    def drop(self, branches: Branches) -> None:
        """Makes the failures of these branches count against the list."""
        del self._branches[branches.join]

    def is_untolerated(self, position: int) -> bool:
        """Whether this member has failed, and as things stand nothing tolerates that."""
        counter = self.counter_for(position)
        return position in counter.failed and counter.exceeded and not self.is_settled(position)

    def is_settled(self, position: int) -> bool:
        """Whether this member's join has ended, and has not failed the list."""
        branches = self.of_branch(position)
        if branches is None:
            return False
        return branches.join in self._ended and not self.is_untolerated(branches.join)

    def untolerated(self) -> set[int]:
        counters = [self._counter, *(branches.counter for branches in self._branches.values())]
        return {
            position
            for counter in counters
            for position in counter.failed
            if self.is_untolerated(position)
        }


class JoinNode(CompositeNode):
    """Merges the results of the steps that it names. It starts and ends in the same moment."""

    def join(self, members: dict[int, Result], branches: Branches, untolerated: set[int]) -> None:
        """Ends the join with a result made of its members'.

        `untolerated` has the positions whose failures count in the list, whatever the join
        tolerates.
        """
        try:
            self.enter()
        except StepError as error:
            self.fail_to_start(error.failure)
            return
        self.mark_started()
        self.attempts = 1
        self.counter = counter = branches.counter
        self.own_error = branches.own_error
        self._has_only_own_failures = not (untolerated - set(branches.positions)) & set(members)
        failing = {
            position
            for position, result in members.items()
            if result.status is Status.FAILED
            and (counter.exceeded if position in counter.failed else position in untolerated)
        }
        marked = [
            result if position in failing else as_tolerated(result)
            for position, result in members.items()
        ]
        self.merge(marked, [members[position] for position in sorted(failing)])

    def _may_accept(self, failed: Sequence[Result]) -> bool:
        return self._has_only_own_failures and super()._may_accept(failed)
