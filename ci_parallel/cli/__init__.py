"""Commands and exit codes. Each command imports what it needs, so that all start quickly."""

from ci_parallel.cli.commands import main

__all__ = ["main"]
