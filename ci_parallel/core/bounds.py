"""The stated limits. Past one, the answer is a quick and clear refusal."""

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
