"""What the parts of the loader share: one load's state, and what a step inherits."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from pathlib import Path

from msgspec import Struct, field

from ci_parallel.core.errors import TemplateError, split_hint
from ci_parallel.core.events import Notice
from ci_parallel.core.results import Display
from ci_parallel.core.shapes import LIMIT, RunnerType
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, one_of
from ci_parallel.loader.checker import Checker
from ci_parallel.loader.diagnostics import Diagnostics, Span
from ci_parallel.loader.document import Map
from ci_parallel.loader.format import canonical, runner_shape
from ci_parallel.loader.references import TemplateChecker, VisibleNames
from ci_parallel.loader.settings import Overrides
from ci_parallel.plan.providers import BY_MODEL, split_model
from ci_parallel.plan.steps import Body, FailureMode, ItemSource, JobSpec, RunnerSpec, Step, SubPlan
from ci_parallel.templates.lookup import DottedName


class Builders(Struct, frozen=True):
    """How the keys of features are loaded. `run/features.py` fills this in.

    Each function is given the checked mapping of a step, and reports mistakes as diagnostics.
    """

    # These build a step's body, by the key that gives the step its kind, such as `apply`.
    bodies: Mapping[str, Callable[[Map, BuildContext], Body | None]]
    # Each function adds a feature's keys to a job that has been built.
    job_keys: Sequence[Callable[[JobSpec, Map, BuildContext], JobSpec]]
    # Each function adds a feature's keys to a step of any kind. It is given two contexts: the one
    # within the step's rounds, and the one around them.
    step_keys: Sequence[Callable[[Step, Map, BuildContext, BuildContext], Step]]
    # Reads the `for_each` of a loop.
    item_source: Callable[[Map, BuildContext], ItemSource]
    # The schemas that `output_schema` may name.
    schemas: Mapping[str, Json]


class StepReads(Struct, eq=False):
    """What one step reads, gathered while it is being built."""

    outer: StepReads | None = None
    # The names in its templates and in those of the steps within it, in order.
    names: list[DottedName] = field(default_factory=list)
    # For each of its own prompt files and schema files, a check that the file has not changed.
    file_checks: list[Callable[[Path], None]] = field(default_factory=list)

    def add_names(self, names: Sequence[DottedName]) -> None:
        self.names += names
        if self.outer:
            self.outer.add_names(names)


class LoadState(Struct, eq=False):
    """The state of one load, which the plan and all its sub-plans share."""

    diagnostics: Diagnostics
    checker: Checker
    overrides: Overrides
    runner_types: Mapping[str, RunnerType]
    builders: Builders
    workspace: Path
    sub_plan: Callable[[Map, BuildContext], SubPlan | None]
    notices: list[Notice] = field(default_factory=list)
    # The largest max_parallel that any step asks for.
    widest: int = 0
    # Whether the plan itself came from stdin.
    is_stdin_used: bool = False


class RunnerDeclaration:
    """One entry of `runners`.

    Its templates are checked when `spec` is first read, so a runner of the profile is checked only
    if the plan uses it.
    """

    def __init__(self, name: str, parent: Map, state: LoadState, visible: VisibleNames) -> None:
        self.name = name
        self.is_used = False
        self.kind: RunnerType | None = None
        self.section = Map(parent.spans[name])
        self._templates = TemplateChecker(state.diagnostics, visible)
        self._late: dict[str, tuple[str, object]] = {}
        declared = parent[name]
        type_name = declared.get("type") if isinstance(declared, Map) else None
        if not isinstance(type_name, str) or type_name not in state.runner_types:
            span = declared.spans["type"] if type_name else parent.key_spans[name]
            message = (
                f"unknown runner type '{type_name}'" if type_name else f"'{name}' needs a `type`"
            )
            state.diagnostics.add(
                span, message, one_of(str(type_name), state.runner_types, "types")
            )
            return
        self.kind = state.runner_types[type_name]
        self._check(declared, type_name, self.kind, state)

    def _check(self, declared: Map, type_name: str, kind: RunnerType, state: LoadState) -> None:
        """Checks the fixed settings. Those that are templates are checked once they have values."""
        shape = runner_shape(type_name, kind)
        fixed, templated = Map(declared.span), []
        for written, value in declared.items():
            setting = shape.fields.get(canonical(written))
            is_late = isinstance(value, str) and value.startswith("{{")
            if (
                is_late
                and setting
                and setting is not LIMIT
                and setting.scalars == "json"
                and not setting.shape
            ):
                self._late[canonical(written)] = (setting.expected, setting.schema)
                templated.append(written)
            else:
                fixed.take(declared, written)
        self.section = state.checker.check(fixed, declared.span, shape)
        for written in templated:
            self.section.put(canonical(written), declared[written], declared.spans[written])

    @cached_property
    def spec(self) -> RunnerSpec:
        settings = {key: self._templates.data(self.section, key) for key in self.section}
        provider = self.kind.provider if self.kind and "url" not in settings else None
        return RunnerSpec(self.name, settings.pop("type", ""), settings, self._late, provider)


class ModelDeclaration(RunnerDeclaration):
    """A `model: PROVIDER/NAME` that takes the place of a runner. It is named as it is written."""

    def __init__(self, parent: Map, state: LoadState, templates: TemplateChecker) -> None:
        model = templates.template(parent, "model")
        self.name, self.is_used = model.source, False
        # Every provider's runner takes the same keys from a step.
        self.kind = state.runner_types["openai"]
        self.section = Map(parent.spans["model"])
        self.section.take(parent, "model")
        self.spec = RunnerSpec(self.name, BY_MODEL, {"model": model})
        start = model.parts[0] if model.parts else None
        if isinstance(start, str) and ("/" in start or not model.expressions):
            try:
                split_model(model.source)
            except TemplateError as error:
                message, hint = split_hint(str(error))
                state.diagnostics.add(parent.spans["model"], message, hint or "")


class Inherited(Struct, frozen=True):
    """The settings that a step gets from `defaults` and from the groups around it."""

    group_limit: int
    failure_mode: FailureMode
    timeout: float | None = None
    retries: int | None = None
    reuse: bool | None = None
    shell: tuple[str, ...] | None = None
    display: Display | None = None
    idle_timeout: float | None = None
    stop_grace: float | None = None
    # The runners that `defaults` or enclosing groups name, innermost first. Each entry serves one
    # kind of job, and is a runner with its fallbacks. It is empty if a template names the runner.
    preferred: tuple[tuple[RunnerDeclaration, ...], ...] = ()
    # The runners of this plan, then of each plan around it, then of the profile.
    runners: tuple[Mapping[str, RunnerDeclaration], ...] = ()
    # `defaults.model`, and how many of the last layers of `runners` it wins over.
    model: ModelDeclaration | None = None
    layers_under_model: int = 0
    # Where the budget in USD is written, if there is one.
    usd_budget: Span | None = None
    # Whether the step is within one that has `worktree`, `rounds` or `first`.
    in_worktree: bool = False
    in_rounds: bool = False
    in_race: bool = False


class BuildContext(Struct, frozen=True):
    """Everything that is known about the place in the plan where a step is being built."""

    state: LoadState
    inherited: Inherited
    visible: VisibleNames
    # The directory of the plan file, and the files that led here.
    directory: Path
    files: tuple[Path, ...] = ()
    # The ids of the enclosing steps.
    path: tuple[str, ...] = ()
    reads: StepReads = field(default_factory=StepReads)

    @property
    def diagnostics(self) -> Diagnostics:
        return self.state.diagnostics

    def templates(self, *names: str, sees_itself: bool = False) -> TemplateChecker:
        """Returns a checker for templates here, which can also read `names`."""
        visible = self.visible.adding(*names) if names else self.visible
        if sees_itself:
            visible = replace(visible, sees_itself=True)
        return TemplateChecker(self.diagnostics, visible, self.reads.add_names)

    def inheriting(self, **changes: object) -> BuildContext:
        return replace(self, inherited=replace(self.inherited, **changes))  # type: ignore[arg-type]
