"""A join: it merges the steps that it names, and answers for the async ones among them."""

from collections.abc import Sequence

from ci_parallel.core.errors import Failure, StepError
from ci_parallel.core.results import Result, Status, Stop, forgiven
from ci_parallel.engine.failures import Tally
from ci_parallel.engine.group import Merger


class Branches:
    """The async steps that fall under one join. It counts from before the join is reached."""

    def __init__(self, tally: Tally, positions: Sequence[int]) -> None:
        self.tally = tally
        self.positions = positions
        self.stop: Stop | None = None
        self.is_timed = False
        self.fault: Failure | None = None


class JoinNode(Merger):
    def join(self, members: dict[int, Result], branches: Branches, unforgiven: set[int]) -> None:
        """`unforgiven`: positions whose failures count in the list, whatever the join says."""
        try:
            self.enter()
        except StepError as error:
            self.fail_to_start(error.failure)
            return
        self.mark_started()
        self.attempts = 1
        self.tally = tally = branches.tally
        self.fault = branches.fault
        self._answers_for_all = not (unforgiven - set(branches.positions)) & set(members)
        failing = {
            position
            for position, result in members.items()
            if result.status is Status.FAILED
            and (tally.exceeded if position in tally.failed else position in unforgiven)
        }
        marked = [
            one if position in failing else forgiven(one) for position, one in members.items()
        ]
        self.merge(marked, [members[position] for position in sorted(failing)])

    def _may_accept(self, failed: Sequence[Result]) -> bool:
        return self._answers_for_all and super()._may_accept(failed)
