"""Time limits for computations that run on the event loop, where they hold up everything else."""

_FIRST_SECONDS = 1.0
_LEAST_SECONDS = 0.002


class TimeLimit:
    """The processor time that one use of a pattern or a schema may take.

    It drops each time that it is exceeded. Otherwise a loop of 1,000 items with one slow pattern
    would block the run for 1,000 seconds. Failing all later uses outright would be quicker still,
    but would also fail the items whose text is no trouble.
    """

    def __init__(self) -> None:
        self.seconds = _FIRST_SECONDS

    def lower(self) -> None:
        self.seconds = max(self.seconds / 10, _LEAST_SECONDS)
