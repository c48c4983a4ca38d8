"""What is worth saying once a run has ended."""

import os
from collections.abc import Iterator

from ci_parallel.core.events import Notice
from ci_parallel.core.outcome import Outcome
from ci_parallel.core.regexes import lazy_regex
from ci_parallel.core.values import listing
from ci_parallel.runners.dispatch import Dispatcher
from ci_parallel.system.workspace import Workspace

_NOT_FOUND = lazy_regex(r"^exited with code 127\b|: command not found$|is not on PATH")


def mock_notices(dispatcher: Dispatcher, files: Workspace) -> Iterator[Notice]:
    if unset := list(dispatcher.unset):
        yield Notice(f"a real run needs more: {listing(unset)}")
    if saved := [os.path.relpath(path, files.root) for path in files.saved]:
        message = f"this mock run has made files that may hold placeholders: {listing(saved)}"
        yield Notice(message, is_warning=True)
    if spared := list(files.spared):
        yield Notice(f"`save_to` overwrites no file in a mock run: {listing(spared)}")


def missing_tool_notices(outcome: Outcome) -> Iterator[Notice]:
    """For the container action."""
    if keys := [one.result.key for one in outcome.failures if _NOT_FOUND.search(one.error.message)]:
        message = (
            f"{listing(keys)} did not find a command. This action's container has only bash, git, "
            "curl, jq and Python; for the runner's own tools, use the host action, by adding /host "
            "before the @ in `uses`"
        )
        yield Notice(message, is_warning=True)
