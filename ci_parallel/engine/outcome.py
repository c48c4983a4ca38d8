"""The verdict on a whole run."""

from collections.abc import Sequence

from ci_parallel.core.errors import NEVER_TOLERATED, Code, Failure
from ci_parallel.core.results import (
    Export,
    Fault,
    Outcome,
    Result,
    Status,
    Stop,
    StopReason,
    Usage,
)
from ci_parallel.core.values import listing, plural


def outcome_of(root: Result, exports: tuple[Export, ...], stops: Sequence[Stop]) -> Outcome:
    jobs = root.count_jobs()
    counts = {str(status): jobs[status] for status in Status}
    faults = [fault for step in root.members for fault in step.faults()]

    signal = next((stop for stop in stops if stop.reason is StopReason.SIGNAL), None)
    if signal:
        status, error = Status.CANCELLED, Failure(Code.CANCELLED, f"stopped by {signal.by}")
    elif root.error:
        status, error = Status.FAILED, _why_it_failed(root, root.error, faults)
    else:
        status, error = Status.COMPLETED, None
    outputs = root.reply.output if root.reply else {}
    usage = root.usage or Usage()
    return Outcome(status, error, root.members, outputs, usage, exports, counts, faults)


def _why_it_failed(root: Result, error: Failure, faults: list[Fault]) -> Failure:
    """The most telling cause: one that nothing can tolerate, else the step that failed."""
    fatal = next((fault for fault in faults if fault.error.code in NEVER_TOLERATED), None)
    if fatal and fatal.error.code is Code.BUDGET_EXCEEDED:
        undone = [fault.result.key for fault in faults if fault.error.code is Code.BUDGET_EXCEEDED]
        spent = fatal.error.message.removeprefix("not started: ")
        message = f"{spent}; {plural(len(undone), 'prompt')} not done: {listing(undone, most=100)}"
        return Failure(Code.BUDGET_EXCEEDED, message)
    if fatal:
        return Failure(fatal.error.code, f"{fatal.result.key}: {fatal.error.message}")
    if root.own_fault:
        return error
    codes = [
        step.error.code
        for step in root.members
        if step.status is Status.FAILED and step.error and not step.tolerated
    ]
    return error._replace(code=codes[0]) if codes else error
