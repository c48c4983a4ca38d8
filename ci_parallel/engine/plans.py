"""A plan as a step: a list with inputs, settings and outputs of its own."""

from collections.abc import Iterator, Mapping, Sequence

from ci_parallel.core.attempts import AttemptOutput
from ci_parallel.core.errors import StepError, split_hint, with_hint
from ci_parallel.core.events import Notice
from ci_parallel.core.files import FILES
from ci_parallel.core.merging import as_stored, output_of, value_of
from ci_parallel.core.results import Kind, Result, Status
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, to_text
from ci_parallel.engine.limits import BudgetMeter, Limiter
from ci_parallel.engine.lists import ListGroup
from ci_parallel.plan.jobs import Limit
from ci_parallel.plan.steps import Budget, Plan, SubPlan
from ci_parallel.plan.variables import INPUTS_FROM_VARIABLES, inputs_from_variables
from ci_parallel.templates.expressions import EvaluationError
from ci_parallel.templates.lookup import Missing, MissingKey
from ci_parallel.templates.template import render
from ci_parallel.templates.views import ResultView, StepViews, is_mistyped_field, results_in


class PlanGroup(ListGroup):
    """The root of a run, or one use of a sub-plan. It sees none of the steps around it."""

    @property
    def plan(self) -> Plan:
        assert isinstance(self.step.body, SubPlan)
        return self.step.body.plan

    def open(self) -> None:
        assert isinstance(self.step.body, SubPlan)
        if self.step.body.check_unchanged:
            self.step.body.check_unchanged()
        plan, outer = self.plan, self.scope.names
        inputs = {**plan.input_defaults, **render(dict(self.step.body.inputs), outer)}
        self.context.masking.add_from(inputs)
        names = {
            **self.context.names,
            "env": outer["env"],
            "github": outer.get("github", {}),
            "inputs": inputs,
            INPUTS_FROM_VARIABLES: inputs_from_variables(self.step.body.inputs, outer),
            "step": StepViews(),
            FILES: self.scope.files,
        }
        scope = replace(self.scope, names=names, conversations={})
        env = render(dict(plan.env), names)
        self.context.masking.add_from(env)
        scope = scope.with_env(env)
        if plan.working_directory:
            scope = replace(scope, directory=plan.working_directory.text(scope.names))
        declared = {runner.name: scope.names for runner in plan.runners}
        self.scope = replace(scope, runner_names={**scope.runner_names, **declared})
        if plan.budget:
            self.budgets += (self._meter_for(plan.budget),)
        if plan.max_jobs and self.parent:
            self.limiters += (Limiter(Limit(self.key, plan.max_jobs), self.scheduler.later),)
        super().open()

    def _meter_for(self, budget: Budget) -> BudgetMeter:
        """Shards divide a budget that is around a sharded loop, and `merge` gets what they left."""
        division = self.extensions.division
        meter = BudgetMeter(budget, division.budget_shares(self.step))
        # A resumed run starts with the whole budget, or a merge could never get past it.
        if not self.context.completed_before:
            for usage in division.spent_elsewhere(self.key):
                meter.charge(usage)
        return meter

    def merged_output(self, members: Sequence[Result]) -> AttemptOutput:
        outputs: dict[str, Json] = {}
        for name, data in self.plan.outputs.items():
            try:
                outputs[name] = render(data, self.scope.names)
            except StepError as error:
                outputs[name] = None
                self._output_failed(name, error, members)
        return AttemptOutput(to_text(outputs), (outputs,))

    def _output_failed(self, name: str, error: StepError, members: Sequence[Result]) -> None:
        is_partial = self.is_divided or any(member.is_partial for member in members)
        if is_partial or self.halt or self.counter.exceeded:
            return
        message = f"output '{name}': {error}"
        if _is_due_to_failure(error, {member.step_id: member for member in members}):
            self.context.emit(Notice(f"{message}; it is null", is_warning=True))
        else:
            if isinstance(error, EvaluationError) and isinstance(error.cause, Missing):
                message = with_hint(
                    split_hint(message)[0], "if the value may be absent, add `| default(null)`"
                )
            self.own_error = self.own_error or error.failure._replace(message=message)


def _is_due_to_failure(error: StepError, steps: Mapping[str, Result]) -> bool:
    """Whether one of a plan's `outputs` lacks a value because a step failed, and not by mistake."""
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
    """Whether a step lacks its output. A list does if its last step failed, even if tolerated."""
    if result.status is not Status.COMPLETED:
        return True
    return result.kind is Kind.STEPS and bool(result.members) and _is_unfinished(result.last_step)


def _values_of(result: Result) -> Iterator[Json]:
    """Yields each value in which a template may look for what the step would have given."""
    yield value_of(result, as_stored)
    yield output_of(result, as_stored)
    yield (result.last_attempt and result.last_attempt.process.outputs) or {}
