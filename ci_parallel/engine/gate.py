"""A step that has only `assert`."""

from ci_parallel.core.results import Status
from ci_parallel.engine.group import Group


class GateNode(Group):
    """It needs no slot, so it is queued as a group is. It starts and ends in the same moment."""

    def open(self) -> None:
        self.attempts = 1
        self.check_assertions(None, self.step.assertions)
        self.conclude(self.make_result(Status.COMPLETED))

    def concurrent_group(self, position: int) -> None:
        return None
