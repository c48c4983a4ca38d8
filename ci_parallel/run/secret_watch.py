"""Learns secrets from what jobs are asked and what they give, before any of it is written."""

from ci_parallel.core.errors import StepError
from ci_parallel.core.events import Event, StepEnded, StepStarted
from ci_parallel.core.results import Kind, Result
from ci_parallel.core.text import whole
from ci_parallel.system.jsonio import dumps
from ci_parallel.system.redaction import Secrets


class SecretWatch:
    """Commands and HTTP replies are watched where they are read, since errors quote them."""

    def __init__(self, secrets: Secrets) -> None:
        self._secrets = secrets

    def __call__(self, event: Event) -> None:
        if type(event) is StepStarted:
            if event.request or event.item:
                self._secrets.add_shapes(dumps([event.request, event.item and event.item.value]))
        elif type(event) is StepEnded:
            if event.result.launched_at is None and event.result.item:
                self._secrets.add_shapes(dumps(event.result.item.value))
            self._read(event.result)

    def _read(self, result: Result) -> None:
        attempt = result.last_attempt
        if attempt and attempt.outputs:
            self._secrets.add_from(attempt.outputs)
        # A secret that a model was given is known by now, so any other token is its own invention.
        try:
            if attempt and attempt.response and result.kind is Kind.PROMPT:
                self._secrets.add_samples(whole(attempt.response))
        except StepError:  # it is too long to read
            return
