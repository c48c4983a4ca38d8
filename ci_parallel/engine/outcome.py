"""The verdict on a whole run."""

from collections.abc import Sequence

from ci_parallel.core.errors import NEVER_TOLERATED, Code, Failure
from ci_parallel.core.labels import Excerpt, label_of
from ci_parallel.core.outcome import Outcome
from ci_parallel.core.results import Export, FailureEntry, Result, Status, Stop, StopReason
from ci_parallel.core.usage import Spending, Usage, total_usage
from ci_parallel.core.values import listing, plural
from ci_parallel.engine.context import EngineContext


def outcome_of(
    root: Result, exports: tuple[Export, ...], stops: Sequence[Stop], context: EngineContext
) -> Outcome:
    spent = Spending(total_usage(context.usages) or Usage(), context.has_unpriced)
    results = list(root.walk())
    jobs = root.count_jobs()
    counts = {str(status): jobs[status] for status in Status}
    failures = [failure for step in root.members for failure in step.failures()]

    signal = next((stop for stop in stops if stop.reason is StopReason.SIGNAL), None)
    if signal:
        status, error = Status.CANCELLED, Failure(Code.CANCELLED, f"stopped by {signal.by}")
    elif root.error:
        status, error = Status.FAILED, _why_it_failed(root, root.error, failures, context.excerpt)
    else:
        status, error = Status.COMPLETED, None
    error = _naming_cut_off(error, root, set(context.cut_off))
    outputs = root.last_attempt.output if root.last_attempt else {}
    usage = root.usage or Usage()
    return Outcome(
        status=status,
        error=error,
        steps=root.members,
        outputs=outputs,
        usage=usage,
        exports=exports,
        counts=counts,
        failures=failures,
        has_unpriced=spent.has_unpriced or (usage.cost_usd is not None and _has_unpriced(root)),
        spent=spent,
        reused_count=sum([one.is_reused and one.is_job for one in results]),
        has_own_error=root.has_own_error,
        cached_count=sum([one.is_cached for one in results]),
        flaky=tuple([one.key for one in results if one.is_flaky]),
    )


def _naming_cut_off(error: Failure | None, root: Result, stopped: set[str]) -> Failure | None:
    """One that was stopped may have finished all the same."""
    if not (error and stopped):
        return error
    finished = {one.key for one in root.walk() if one.status is Status.COMPLETED}
    keys = sorted(stopped - finished)
    note = f"; {plural(len(keys), 'clean-up')} cut off: {listing(keys)}"
    return error._replace(message=error.message + note) if keys else error


def _has_unpriced(root: Result) -> bool:
    return any(
        one.is_job and one.usage and one.usage.cost_usd is None and one.status is Status.COMPLETED
        for one in root.walk()
    )


def _why_it_failed(
    root: Result, error: Failure, failures: list[FailureEntry], excerpt: Excerpt
) -> Failure:
    """The most telling cause: one that nothing can tolerate, else the step that failed."""
    fatal = next(
        (
            failure
            for failure in failures
            if failure.error.code in NEVER_TOLERATED and not failure.tolerated
        ),
        None,
    )
    if fatal and fatal.error.code is Code.BUDGET_EXCEEDED:
        undone = [
            failure.result.key for failure in failures if failure.error.code is Code.BUDGET_EXCEEDED
        ]
        spent = fatal.error.message
        message = f"{spent}; {plural(len(undone), 'prompt')} not done: {listing(undone, most=100)}"
        return Failure(Code.BUDGET_EXCEEDED, message)
    if fatal:
        return Failure(
            fatal.error.code, f"{label_of(fatal.result, excerpt)}: {fatal.error.message}"
        )
    if root.has_own_error:
        return error
    codes = [
        step.error.code
        for step in root.members
        if step.status is Status.FAILED and step.error and not step.tolerated
    ]
    return error._replace(code=codes[0]) if codes else error
