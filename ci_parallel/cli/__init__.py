"""Commands and exit codes."""

from ci_parallel.cli.commands import main

__all__ = ["main"]
