"""The defaults, and the stated limits on size and time.

Past a limit, a step or the plan fails with a clear error. `--help` shows these values, so this
module imports nothing.
"""

DEFAULT_OUTPUT_DIR = "ci-parallel-results"
DEFAULT_CACHE_DIR = ".ci-parallel-cache"
PROGRESS_STYLES = ("auto", "plain", "live", "json", "none")

EXIT_FAILED = 1
EXIT_USAGE = 2
# The string that a mock run gives where a model would write one.
PLACEHOLDER = "mock"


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
# The keys and values of a JSON text, the cells of a table, or the lines of a text.
MAX_VALUES = 5_000_000
MAX_DIFF_LINES = 2_000_000

# A longer text lives in a file, and the JSON files keep its head and tail.
MAX_INLINE_BYTES = MIB
# Longer JSON is parsed only if the plan reads it. As objects, it takes up to 25 times its size.
MAX_STORED_OUTPUT_BYTES = 4 * MIB

MAX_ROUNDS = 100
# The product of the `rounds` of a step and of those around it.
MAX_NESTED_ROUNDS = 10_000
# The items of a loop that does not run in input order are cancelled one by one, and that must fit
# into the time that a signal leaves.
MAX_REORDERED_ITEMS = 20_000
DEFAULT_CACHE_BYTES = 2048 * MIB


# What the command line shows in its help, which must not wait for the rest to be imported.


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
