"""Tells a mistake in one of a plan's `outputs` from a value that a failed step did not give."""

from collections.abc import Iterator, Mapping

from ci_parallel.core.errors import StepError
from ci_parallel.core.merging import as_stored, output_of, value_of
from ci_parallel.core.results import Kind, Result, Status
from ci_parallel.core.templates.expressions import EvaluationError
from ci_parallel.core.templates.lookup import MissingKey
from ci_parallel.core.templates.views import ResultView, is_mistyped_field, results_in
from ci_parallel.core.values import Json


def is_due_to_failure(error: StepError, steps: Mapping[str, Result]) -> bool:
    if not isinstance(error, EvaluationError):
        return False
    if not any(result.status is Status.FAILED for step in steps.values() for result in step.walk()):
        return False
    ids = {str(path[1]) if path[1:] else None for path in error.paths if path[0] == "step"}
    unfinished = [
        result
        for step_id, step in steps.items()
        if step_id in ids or None in ids
        for result in step.walk()
        if _is_unfinished(result)
    ]
    if not unfinished or not isinstance(error.cause, MissingKey):
        return bool(unfinished)
    name, owner = error.cause.name, error.cause.owner
    if isinstance(owner, ResultView):
        (result,) = results_in({name: owner}).values()
        return _is_unfinished(result) and not is_mistyped_field(name)
    return any(owner == value for result in unfinished for value in _values_of(result))


def _is_unfinished(result: Result) -> bool:
    """A list has the output of its last step, even if that step's failure is tolerated."""
    if result.status is not Status.COMPLETED:
        return True
    return result.kind is Kind.STEPS and bool(result.members) and _is_unfinished(result.last_step)


def _values_of(result: Result) -> Iterator[Json]:
    """Each value in which a template may look for what the step would have given."""
    yield value_of(result, as_stored)
    yield output_of(result, as_stored)
    yield (result.last_attempt and result.last_attempt.outputs) or {}
