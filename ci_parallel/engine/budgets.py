"""Sets up a plan's budget, and books a job's calls in the budgets around it."""

from collections.abc import Iterator, Sequence

from ci_parallel.core.events import Listener, Notice
from ci_parallel.core.jobs import PreparedJob
from ci_parallel.core.keys import is_within
from ci_parallel.core.plan import Budget, Step
from ci_parallel.core.results import AttemptOutput, Kind
from ci_parallel.core.shards import ShardResults
from ci_parallel.core.structs import replace
from ci_parallel.core.usage import Usage
from ci_parallel.engine.context import EngineContext
from ci_parallel.engine.limits import BudgetMeter


def meter_for(budget: Budget, key: str, step: Step, context: EngineContext) -> BudgetMeter:
    """Shards divide a budget that is around a sharded loop, and `merge` gets what they left."""
    shares = context.shard.total if context.shard and step.has_sharded_loop else 1
    meter = BudgetMeter(budget, shares)
    # A resumed run starts with the whole budget. Otherwise a merge could never get past this one.
    if context.shard_results and not context.completed_before:
        for usage in _spent_by_shards(context.shard_results, key):
            meter.charge(usage)
    return meter


def _spent_by_shards(shards: ShardResults, key: str) -> Iterator[Usage]:
    repeated = (result for results in shards.repeated for result in results.values())
    for result in (*(ended.result for ended in shards.ends.values()), *repeated):
        is_call = result.kind is Kind.PROMPT and not result.round_results
        is_inside = not key or is_within(result.key, key)
        if is_call and is_inside and result.usage and not result.is_reused:
            yield result.usage


class Reservation:
    """What one call in flight holds of each budget."""

    def __init__(self, meters: Sequence[BudgetMeter], step_id: str, job: PreparedJob) -> None:
        self._job = job
        self._caller = (step_id, job.runner_name)
        self._forecast = job.forecast()
        self._held = [(meter, meter.reserve(self._caller, self._forecast)) for meter in meters]

    def settle(self, attempt: AttemptOutput, emit: Listener, *, was_interrupted: bool) -> None:
        """A call that was refused costs nothing. One that was cut short has been started on."""
        reported = attempt.usage or Usage()
        has_reply = attempt.response is not None
        is_paid = has_reply or was_interrupted
        used = self._job.usage_with_estimates(attempt) if is_paid else reported
        for meter, held in self._held:
            meter.release(held)
            if has_reply:
                meter.learn(self._caller, self._forecast, used)
            # An agent that has no `price` tells its cost only at its end.
            is_unpriced = is_paid and used.cost_usd is None
            charged = replace(used, cost_usd=held.usd) if is_unpriced else used
            meter.charge(charged)
            if has_reply and meter.is_first_estimate(reported, charged):
                name = self._job.runner_name
                emit(Notice(f"the budget counts estimates, since '{name}' does not report usage"))
            if message := meter.take_overrun():
                emit(Notice(message, is_warning=True))
