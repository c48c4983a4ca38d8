"""What the parts of the loader share: one load's state, and what a step inherits."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from ci_parallel.core.events import Notice
from ci_parallel.core.plan import FailureMode
from ci_parallel.core.shapes import RunnerKind
from ci_parallel.loader.checker import Checker
from ci_parallel.loader.diagnostics import Origin, Problems, Spot
from ci_parallel.loader.overrides import Overrides
from ci_parallel.loader.references import Reader, Sight

if TYPE_CHECKING:
    from ci_parallel.core.plan import SubPlan
    from ci_parallel.loader.runners import Declared
    from ci_parallel.loader.tree import Map


@dataclass
class Load:
    problems: Problems
    checker: Checker
    overrides: Overrides
    kinds: Mapping[str, RunnerKind]
    workspace: Path
    sub_plan: Callable[[Map, Place], SubPlan | None]
    notices: list[Notice] = field(default_factory=list)
    # Each prompt file and schema file, as it was read.
    included: dict[Path, Origin] = field(default_factory=dict)
    # The largest max_parallel that any step asks for.
    widest: int = 0

    def warn(self, spot: Spot, message: str) -> None:
        """For something that is almost certainly a mistake, but does not stop the plan."""
        self.notices.append(Notice(f"{spot}: {message}", is_warning=True))


class Inherited(NamedTuple):
    group_limit: int
    failure_mode: FailureMode
    timeout: float | None = None
    retries: int | None = None
    reuse: bool | None = None
    shell: tuple[str, ...] | None = None
    # Named by `defaults` or by enclosing groups, innermost first. Each serves one kind of job.
    preferred: tuple[Declared, ...] = ()
    # The runners of this plan, then of each plan around it, then of the profile.
    runners: tuple[Mapping[str, Declared], ...] = ()
    usd_budget: Spot | None = None


class Place(NamedTuple):
    """Where in the plan the loader stands."""

    load: Load
    inherited: Inherited
    sight: Sight
    # The folder of the plan file, and the files that led here.
    folder: Path
    files: tuple[Path, ...] = ()
    # The ids of the enclosing steps.
    path: tuple[str, ...] = ()

    @property
    def problems(self) -> Problems:
        return self.load.problems

    def reader(self, *names: str) -> Reader:
        return Reader(self.problems, self.sight.adding(*names) if names else self.sight)

    def inheriting(self, **changes: object) -> Place:
        return self._replace(inherited=self.inherited._replace(**changes))  # type: ignore[arg-type]
