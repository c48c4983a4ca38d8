"""The ways a step or a run can go wrong."""

from enum import StrEnum
from typing import NamedTuple

_MARKER = "\nhint: "


class Code(StrEnum):
    ABORTED = "ABORTED"
    AGENT_FAILED = "AGENT_FAILED"
    ASSERTION_FAILED = "ASSERTION_FAILED"
    AUTH = "AUTH"
    BAD_REPLY = "BAD_REPLY"
    BAD_REPORT = "BAD_REPORT"
    BUDGET_EXCEEDED = "BUDGET_EXCEEDED"
    CACHE_ERROR = "CACHE_ERROR"
    CANCELLED = "CANCELLED"
    CHECK_FAILED = "CHECK_FAILED"
    CONFLICT = "CONFLICT"
    CONNECTION = "CONNECTION"
    EVICTED = "EVICTED"
    EXIT_CODE = "EXIT_CODE"
    FINDINGS = "FINDINGS"
    FOREACH_ITEM_FAILED = "FOREACH_ITEM_FAILED"
    GIT_ERROR = "GIT_ERROR"
    HTTP_STATUS = "HTTP_STATUS"
    IMAGE_PULL = "IMAGE_PULL"
    INTERNAL_ERROR = "INTERNAL_ERROR"
    INVALID_PLAN = "INVALID_PLAN"
    ITEMS_ERROR = "ITEMS_ERROR"
    MASKED = "MASKED"
    NO_CHANGES = "NO_CHANGES"
    NOT_KNOWN = "NOT_KNOWN"
    NOT_SELECTED = "NOT_SELECTED"
    OOM_KILLED = "OOM_KILLED"
    OUTPUT_ERROR = "OUTPUT_ERROR"
    PATCH_REFUSED = "PATCH_REFUSED"
    QUOTA = "QUOTA"
    REFUSED = "REFUSED"
    SCHEMA_MISMATCH = "SCHEMA_MISMATCH"
    START_FAILED = "START_FAILED"
    STEP_FAILED = "STEP_FAILED"
    TEMPLATE_ERROR = "TEMPLATE_ERROR"
    TESTS_FAILED = "TESTS_FAILED"
    TIMEOUT = "TIMEOUT"
    TOO_LARGE = "TOO_LARGE"
    TRUNCATED = "TRUNCATED"
    UNSCHEDULABLE = "UNSCHEDULABLE"
    UNTIL_NOT_MET = "UNTIL_NOT_MET"


# Every later job of the runner would fail in the same way.
RUNNER_DOWN = frozenset({Code.AUTH, Code.QUOTA})
NEVER_TOLERATED = RUNNER_DOWN | {Code.BUDGET_EXCEEDED, Code.ABORTED, Code.MASKED}
_OUTAGES = frozenset({Code.CONNECTION, Code.TIMEOUT, Code.QUOTA, Code.START_FAILED})


class Failure(NamedTuple):
    code: Code
    message: str


class StepError(Exception):
    """Fails a step, and tells the engine whether another attempt could help."""

    def __init__(
        self,
        code: Code,
        message: str,
        *,
        transient: bool = False,
        throttled: bool = False,
        retry_after: float | None = None,
        free_retry: bool = False,
        outage: bool = False,
    ) -> None:
        super().__init__(message)
        self.failure = Failure(code, message)
        self.transient = transient
        # The server asks the whole runner to slow down, not just this job.
        self.throttled = throttled
        self.retry_after = retry_after
        # The job is tried again at once, outside `retries`. The raiser must limit how often.
        self.free_retry = free_retry
        self._outage = outage

    @property
    def is_outage(self) -> bool:
        """Whether the runner is at fault and not the request, so that another runner may answer."""
        code = self.failure.code
        return self._outage or code in _OUTAGES or (code is Code.HTTP_STATUS and self.transient)


class TemplateError(StepError):
    def __init__(self, message: str) -> None:
        super().__init__(Code.TEMPLATE_ERROR, message)


class NotKnownError(StepError):
    """In a dry run: only the real run will have this value. The step counts as completed."""

    def __init__(self, what_is_missing: str = "") -> None:
        super().__init__(Code.NOT_KNOWN, what_is_missing)


class MaskedError(StepError):
    def __init__(self, key: str, field: str) -> None:
        super().__init__(
            Code.MASKED,
            f"the {field} of {key} was stored with a secret masked or a part cut out, so it cannot "
            "be used here; keep the secret out of it, pass more than 1 MiB on in `artifacts`, "
            "or get the value in a step after the sharded loop",
        )


class NotSelectedError(StepError):
    def __init__(self, key: str) -> None:
        super().__init__(
            Code.NOT_SELECTED,
            f"{key} has no whole result, since this run did not select all of it; "
            f"run the whole plan with --resume, or select {key} as well as the step that reads it",
        )


class UsageError(Exception):
    """The plan or the options are wrong. Nothing has run."""


def with_hint(message: str, hint: str) -> str:
    """Adds a hint as the message's last line, so that it can be shown once or left out."""
    return message + _MARKER + hint


def split_hint(message: str) -> tuple[str, str]:
    """The message without its hint, and the hint, which may be empty."""
    problem, _, hint = message.partition(_MARKER)
    return problem, hint
