"""Fan shell commands, HTTP calls and prompts out under limits, and get one ordered result."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from ci_parallel.api import run_plan
    from ci_parallel.concurrency import ConcurrencyResult, run_with_concurrency
    from ci_parallel.core.errors import UsageError

__version__ = "1.0.0"
__all__ = ["ConcurrencyResult", "UsageError", "run_plan", "run_with_concurrency"]

# Imported on first use, so that the command starts with only what it needs.
_HOMES = {
    "ConcurrencyResult": "concurrency",
    "UsageError": "core.errors",
    "run_plan": "api",
    "run_with_concurrency": "concurrency",
}


def __getattr__(name: str) -> Any:
    if name not in _HOMES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_HOMES[name]}"), name)
