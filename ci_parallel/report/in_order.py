"""For `each` and `all`: the jobs' stdout and stderr in input order, and what went wrong."""

import sys
from collections.abc import Iterable
from contextlib import suppress
from itertools import chain

from ci_parallel.core.errors import StepError
from ci_parallel.core.events import Event, Notice, RunFinished, StepEnded, StepsPlanned
from ci_parallel.core.hints import split_hint
from ci_parallel.core.labels import label_of
from ci_parallel.core.merging import exact_bytes_of
from ci_parallel.core.outcome import Outcome
from ci_parallel.core.results import Result, Status
from ci_parallel.core.text import chunks_of, printable, to_utf8
from ci_parallel.report import wording
from ci_parallel.report.writer import BackgroundWriter
from ci_parallel.system.files import write_all
from ci_parallel.system.redaction import Secrets, redacted


class InOrder:
    """Both streams go through one writer, so that a failure stands after its job's output."""

    def __init__(self, stdout: BackgroundWriter, secrets: Secrets) -> None:
        self._stdout = stdout
        self._secrets = secrets
        self._keys: list[str] = []
        self._next = 0
        self._ended: dict[str, Result] = {}
        self._hints: set[str] = set()

    def __call__(self, event: Event) -> None:
        if type(event) is StepEnded and event.result.is_job:
            self._ended[event.result.key] = event.result
            while self._next < len(self._keys) and self._keys[self._next] in self._ended:
                self._show(self._ended.pop(self._keys[self._next]))
                self._next += 1
        elif type(event) is StepsPlanned and event.group:
            self._keys += event.keys
        elif type(event) is Notice:
            self._say(event.label, event.message)
        elif type(event) is RunFinished:
            self._show_verdict(event.outcome)

    def _show(self, result: Result) -> None:
        self._stdout.write(exact_bytes_of(result))
        if result.last_attempt and (stderr := result.last_attempt.stderr):
            self._stdout.then(
                lambda: _to_stderr(redacted(chain(chunks_of(stderr), [b"\n"]), self._secrets))
            )
        if result.status is not Status.FAILED or not result.error:
            return
        label = label_of(result, self._secrets.excerpt)
        self._say(result.status, label + wording.describe_end(result))
        _, hint = split_hint(result.error.message)
        if hint and hint not in self._hints:
            self._hints.add(hint)
            self._say("hint", hint)

    def _show_verdict(self, outcome: Outcome) -> None:
        if outcome.flaky:
            self._say("flaky", wording.describe_flaky(outcome))
        if outcome.status is Status.FAILED and outcome.error:
            if not outcome.failures or not all(one.result.is_job for one in outcome.failures):
                own = (one.error for one in outcome.failures if not one.result.is_job)
                message, hint = split_hint(next(own, outcome.error).message)
                self._say("error", message)
                if "min_items" in hint:  # which `each` has no option for
                    self._say("hint", "if there may be no items, give them on stdin")
            if outcome.counts["failed"]:
                self._say(outcome.status, wording.describe_counts(outcome.counts))

    def _say(self, word: str, text: str) -> None:
        line = f"{word:<9} {printable(self._secrets.redact(text))}\n"
        self._stdout.then(lambda: _to_stderr([to_utf8(line)]))


def _to_stderr(chunks: Iterable[bytes]) -> None:
    with suppress(OSError, StepError):
        for chunk in chunks:
            write_all(sys.stderr.fileno(), chunk)
