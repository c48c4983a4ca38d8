"""The stated limits on size and time. Past one, a step or the plan fails with a clear error."""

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


MIB = 1024 * 1024

DEFAULT_CEILING = 32
HIGHEST_CEILING = 1024

MAX_PLAN_BYTES = 5 * MIB
MAX_PLAN_NODES = 1_000_000
MAX_STEP_NESTING = 16
MAX_DATA_NESTING = 100
MAX_ITEMS = 1_000_000
# Past this many in a run, steps and items that never started are stored as ranges.
MAX_UNSTARTED_RECORDS = 100_000
MAX_TEXT_BYTES = 64 * MIB

# A longer text lives in a file, and the JSON files keep its head and tail.
MAX_INLINE_BYTES = MIB


MAX_ROUNDS = 100
# The items of a loop that does not run in input order are cancelled one by one, and that must fit
# into the time that a signal leaves.
MAX_REORDERED_ITEMS = 20_000
DEFAULT_CACHE_BYTES = 2048 * MIB
