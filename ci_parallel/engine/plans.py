"""A plan as a step: a list with inputs, settings and outputs of its own."""

from collections.abc import Sequence

from ci_parallel.core.errors import StepError
from ci_parallel.core.events import Notice
from ci_parallel.core.files import FILES
from ci_parallel.core.hints import split_hint, with_hint
from ci_parallel.core.jobs import Limit
from ci_parallel.core.named_requests import INPUTS_FROM_VARIABLES
from ci_parallel.core.named_variables import inputs_from_variables
from ci_parallel.core.plan import Plan, SubPlan
from ci_parallel.core.results import AttemptOutput, Result
from ci_parallel.core.structs import replace
from ci_parallel.core.templates.expressions import EvaluationError
from ci_parallel.core.templates.lookup import Missing
from ci_parallel.core.templates.template import render
from ci_parallel.core.templates.views import Steps
from ci_parallel.core.values import Json, to_text
from ci_parallel.engine.budgets import meter_for
from ci_parallel.engine.limits import Limiter
from ci_parallel.engine.lists import ListGroup
from ci_parallel.engine.outputs import is_due_to_failure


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
        self.context.on_variables(inputs)
        names = {
            **self.context.names,
            "env": outer["env"],
            "github": outer.get("github", {}),
            "inputs": inputs,
            INPUTS_FROM_VARIABLES: inputs_from_variables(self.step.body.inputs, outer),
            "step": Steps(),
            FILES: self.scope.files,
        }
        scope = replace(self.scope, names=names, conversations={})
        env = render(dict(plan.env), names)
        self.context.on_variables(env)
        scope = scope.with_env(env)
        if plan.working_directory:
            scope = replace(scope, directory=plan.working_directory.text(scope.names))
        declared = {runner.name: scope.names for runner in plan.runners}
        self.scope = replace(scope, runner_names={**scope.runner_names, **declared})
        if plan.budget:
            self.budgets += (meter_for(plan.budget, self.key, self.step, self.context),)
        if plan.max_jobs and self.parent:
            self.limiters += (Limiter(Limit(self.key, plan.max_jobs), self.scheduler.later),)
        super().open()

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
        if self.is_partial or self.halt or self.counter.exceeded:
            return
        message = f"output '{name}': {error}"
        if is_due_to_failure(error, {member.step_id: member for member in members}):
            self.context.emit(Notice(f"{message}; it is null", is_warning=True))
        else:
            if isinstance(error, EvaluationError) and isinstance(error.cause, Missing):
                message = with_hint(
                    split_hint(message)[0], "if the value may be absent, add `| default(null)`"
                )
            self.own_error = self.own_error or error.failure._replace(message=message)
