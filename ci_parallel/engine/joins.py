"""A join: it merges the steps that it names, and answers for the async ones among them."""

from collections.abc import Sequence

from ci_parallel.core.errors import Failure, StepError
from ci_parallel.core.results import Result, Status, Stop, as_tolerated
from ci_parallel.engine.failures import FailureCounter
from ci_parallel.engine.group import CompositeNode


class Branches:
    """The async steps that fall under one join. It counts from before the join is reached."""

    def __init__(self, counter: FailureCounter, positions: Sequence[int]) -> None:
        self.counter = counter
        self.positions = positions
        self.stop: Stop | None = None
        self.is_timed = False
        self.own_error: Failure | None = None


class JoinNode(CompositeNode):
    def join(self, members: dict[int, Result], branches: Branches, untolerated: set[int]) -> None:
        """`untolerated`: positions whose failures count in the list, whatever the join says."""
        try:
            self.enter()
        except StepError as error:
            self.fail_to_start(error.failure)
            return
        self.mark_started()
        self.attempts = 1
        self.counter = counter = branches.counter
        self.own_error = branches.own_error
        self._answers_for_all = not (untolerated - set(branches.positions)) & set(members)
        failing = {
            position
            for position, result in members.items()
            if result.status is Status.FAILED
            and (counter.exceeded if position in counter.failed else position in untolerated)
        }
        marked = [
            one if position in failing else as_tolerated(one) for position, one in members.items()
        ]
        self.merge(marked, [members[position] for position in sorted(failing)])

    def _may_accept(self, failed: Sequence[Result]) -> bool:
        return self._answers_for_all and super()._may_accept(failed)
