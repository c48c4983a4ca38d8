"""What the parts of the loader share: one load's state, and what a step inherits."""

from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from msgspec import Struct, field

from ci_parallel.core.events import Notice
from ci_parallel.core.results import Display
from ci_parallel.core.shapes import RunnerType
from ci_parallel.core.structs import replace
from ci_parallel.loader.checker import Checker
from ci_parallel.loader.diagnostics import Diagnostics, Span
from ci_parallel.loader.references import TemplateChecker, VisibleNames
from ci_parallel.loader.settings import Overrides
from ci_parallel.plan.steps import FailureMode
from ci_parallel.templates.expressions import DottedName

if TYPE_CHECKING:
    from ci_parallel.loader.document import Map
    from ci_parallel.loader.runners import RunnerDeclaration
    from ci_parallel.plan.steps import SubPlan


class LoadState(Struct, eq=False):
    diagnostics: Diagnostics
    checker: Checker
    overrides: Overrides
    runner_types: Mapping[str, RunnerType]
    workspace: Path
    sub_plan: "Callable[[Map, BuildContext], SubPlan | None]"
    notices: list[Notice] = field(default_factory=list)
    # For the prompt files and schema files of the steps that are being built.
    file_checks: list[Callable[[Path], None]] = field(default_factory=list)
    # Every name that the templates so far have read, in order.
    reads: list[DottedName] = field(default_factory=list)
    # The largest max_parallel that any step asks for.
    widest: int = 0
    # The plan itself came from stdin.
    is_stdin_used: bool = False

    def take_file_checks(self, start: int) -> tuple[Callable[[Path], None], ...]:
        """Those of one step, since its members have taken theirs."""
        checks = tuple(self.file_checks[start:])
        del self.file_checks[start:]
        return checks


class Inherited(Struct, frozen=True):
    group_limit: int
    failure_mode: FailureMode
    timeout: float | None = None
    retries: int | None = None
    reuse: bool | None = None
    shell: tuple[str, ...] | None = None
    display: Display | None = None
    idle_timeout: float | None = None
    stop_grace: float | None = None
    # Named by `defaults` or by enclosing groups, innermost first. Each serves one kind of job.
    # Each is a runner with its fallbacks, or empty for one that a template names.
    preferred: "tuple[tuple[RunnerDeclaration, ...], ...]" = ()
    # The runners of this plan, then of each plan around it, then of the profile.
    runners: "tuple[Mapping[str, RunnerDeclaration], ...]" = ()
    usd_budget: Span | None = None
    # Whether the step is within one that has `worktree`, `rounds` or `first`.
    in_worktree: bool = False
    in_rounds: bool = False
    in_race: bool = False


class BuildContext(Struct, frozen=True):
    """What the step that is being built inherits from the plan and the groups around it."""

    state: LoadState
    inherited: Inherited
    visible: VisibleNames
    # The directory of the plan file, and the files that led here.
    directory: Path
    files: tuple[Path, ...] = ()
    # The ids of the enclosing steps.
    path: tuple[str, ...] = ()

    @property
    def diagnostics(self) -> Diagnostics:
        return self.state.diagnostics

    def templates(self, *names: str, sees_itself: bool = False) -> TemplateChecker:
        visible = self.visible.adding(*names) if names else self.visible
        if sees_itself:
            visible = replace(visible, sees_itself=True)
        return TemplateChecker(self.diagnostics, visible, self.state.reads)

    def inheriting(self, **changes: object) -> "BuildContext":
        return replace(self, inherited=replace(self.inherited, **changes))  # type: ignore[arg-type]
