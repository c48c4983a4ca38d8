"""What the functions in a step's `if` give."""

from collections.abc import Callable
from contextlib import suppress

from msgspec import Struct

from ci_parallel.core.errors import StepError
from ci_parallel.core.plan import Condition
from ci_parallel.core.templates.lookup import Names


class StatusFunctions(Struct, frozen=True):
    success: Callable[[], bool]
    failure: Callable[[], bool]
    cancelled: Callable[[], bool]

    def added_to(self, names: Names, condition: Condition) -> dict[str, object]:
        added = {**names, "success": self.success, "failure": self.failure, "always": lambda: True}
        # Otherwise that name may be a loop's item.
        return added | {"cancelled": self.cancelled} if condition.calls_cancelled else added


def is_cleanup(condition: Condition, names: Names, *, follows_failure: bool) -> bool:
    """Whether the step is meant to run after a cancel. With `not cancelled()` it is not."""
    if not condition.calls_cancelled or condition.expression.reads("always"):
        return condition.expression.reads("always")
    after_cancel = StatusFunctions(lambda: False, lambda: follows_failure, lambda: True)
    with suppress(StepError):
        return condition.expression.holds(after_cancel.added_to(names, condition))
    return True
