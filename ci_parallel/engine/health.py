"""Whether a runner is worth trying, for jobs that have another to fall back on."""

from ci_parallel.engine.limits import Later

_FAILURES_TO_SKIP = 5
_PROBE_SECONDS = 30.0


class RunnerHealth:
    """After several outages in a row the runner is down. One job at a time then probes it."""

    def __init__(self, later: Later) -> None:
        self._later = later
        self._failures = 0
        self._is_probe_due = False

    @property
    def is_down(self) -> bool:
        return self._failures >= _FAILURES_TO_SKIP

    @property
    def is_skipped(self) -> bool:
        return self.is_down and not self._is_probe_due

    def attempt_started(self) -> None:
        if self.is_down:
            self._wait_for_probe()

    def answered(self) -> None:
        self._failures = 0

    def failed(self) -> bool:
        """Returns whether the runner counts as down from now on."""
        self._failures += 1
        if self._failures == _FAILURES_TO_SKIP:
            self._wait_for_probe()
        return self._failures == _FAILURES_TO_SKIP

    def _wait_for_probe(self) -> None:
        self._is_probe_due = False
        self._later(_PROBE_SECONDS, self._allow_probe)

    def _allow_probe(self) -> None:
        self._is_probe_due = True
