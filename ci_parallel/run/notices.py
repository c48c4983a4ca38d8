"""What is worth saying once a run has ended."""

import re
from collections.abc import Iterator

from ci_parallel.core.events import Notice
from ci_parallel.core.outcome import Outcome
from ci_parallel.core.values import listing, plural
from ci_parallel.run.saving import MockWorkspace, RunWorkspace
from ci_parallel.runners.dispatch import Dispatcher
from ci_parallel.store.directory import REPLACED

_NOT_FOUND = re.compile(r"^exited with code 127\b|: command not found$|is not on PATH")


def unset_notices(dispatcher: Dispatcher) -> Iterator[Notice]:
    """Only a mock run gets this far without a key or a variable."""
    if unset := list(dispatcher.unset):
        yield Notice(f"a real run needs more: {listing(unset)}")


def saving_notices(files: RunWorkspace) -> Iterator[Notice]:
    spared = list(files.spared)
    if replaced := files.replaced:
        yield Notice(
            f"`save_to` replaced {plural(len(replaced), 'file')} that had been edited: "
            f"{listing(replaced)}. The edits are kept in {files.history.directory / REPLACED}"
        )
    if isinstance(files, MockWorkspace):
        if made := list(files.placeholders.values()):
            message = f"this mock run has made files that hold placeholders: {listing(made)}"
            yield Notice(message, is_warning=True)
        if spared:
            yield Notice(f"a placeholder overwrites no file: {listing(spared)}")
    elif spared:
        yield Notice(
            f"`save_to` kept {plural(len(spared), 'file')} that changed after the reused answer "
            f"was saved: {listing(spared)}. Delete one to get the stored answer back"
        )


def missing_tool_notices(outcome: Outcome) -> Iterator[Notice]:
    """For the container action."""
    if keys := [one.result.key for one in outcome.failures if _NOT_FOUND.search(one.error.message)]:
        message = (
            f"{listing(keys)} did not find a command. This action's container has only bash, git, "
            "curl, jq and Python; for the runner's own tools, use the host action, by adding /host "
            "before the @ in `uses`"
        )
        yield Notice(message, is_warning=True)
