"""What the command line shows in its help, which must not wait for the rest to be imported."""

DEFAULT_OUTPUT_DIR = "ci-parallel-results"
DEFAULT_CACHE_DIR = ".ci-parallel-cache"
PROGRESS_STYLES = ("auto", "plain", "live", "json", "none")

EXIT_FAILED = 1
EXIT_USAGE = 2
# The string that a mock run gives where a model would write one.
PLACEHOLDER = "mock"
