"""Output that a job's background processes print, or might still print, after it has ended."""

from collections.abc import Iterator

from ci_parallel.core.events import Notice
from ci_parallel.core.values import listing
from ci_parallel.system.process.capture import Capture
from ci_parallel.system.process.child import Child

_MOST_SHOWN = 10
_LINES_SHOWN = 20


class BackgroundOutput:
    def __init__(self) -> None:
        self._jobs: dict[str, tuple[Child, Capture]] = {}

    def watch(self, key: str, child: Child, capture: Capture) -> None:
        """The job has ended, but something that it started still holds its stdout or stderr."""
        self._jobs[key] = (child, capture)

    def forget(self, key: str) -> None:
        self._jobs.pop(key, None)

    def still_running(self) -> list[str]:
        return [key for key, (child, _) in self._jobs.items() if not child.is_drained]

    def notices(self, stopped: list[str], *, run_failed: bool) -> Iterator[Notice]:
        """`stopped` is what `still_running` gave just before the run ended those processes."""
        late = {key: one.late_output for key, (_, one) in self._jobs.items() if one.late_output}
        if late:
            yield Notice(
                f"background processes of {listing(list(late))} printed after the job had ended; "
                "that output is not in the result, only in a job's log. To wait for them, end "
                "the script with `wait`"
            )
        if silent := [key for key in stopped if key not in late]:
            yield Notice(
                f"background processes of {listing(silent)} were still running at the end, and "
                "were stopped. To wait for them, end the script with `wait`"
            )
        for key in list(late)[:_MOST_SHOWN] if run_failed else ():
            lines = late[key].decode(errors="replace").rstrip().split("\n")[-_LINES_SHOWN:]
            yield Notice("\n".join([f"{key} printed this after it had ended:", *lines]), True)
