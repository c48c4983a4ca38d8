"""Tells, before a run, which jobs will lack a variable that is not set yet."""

import re
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from ci_parallel.core.bounds import MIB
from ci_parallel.plan.specs import RunSpec
from ci_parallel.plan.steps import JobSpec, Loop, Members, Plan, Step, SubPlan
from ci_parallel.system.files import read_bounded

LATE_VARIABLE_HINT = (
    "If an earlier step writes it to $GITHUB_ENV, mention GITHUB_ENV in that step's script; "
    "a comment is enough"
)

_PATH = re.compile(r"[\w./-]+")

# Matches `echo NAME=… >> $GITHUB_ENV`, which is known to write only that one variable.
_ASSIGNMENT = re.compile(r"""\becho +["']?(\w+)=[^\n;&|>\\]*>> *"?\$\{?GITHUB_ENV""")


class LateVariables:
    """Finds those jobs by predicting what the steps before them will write to $GITHUB_ENV.

    Any program could write to that file, but assuming so would leave no missing key to report
    early. So a step counts only if its script, or a file that the script names, mentions
    GITHUB_ENV.
    """

    def __init__(self, plan: Plan, workspace: Path) -> None:
        self._plan = plan
        self._workspace = workspace
        self._lacking: dict[str, list[JobSpec]] = {}
        holders: list[Plan | Step] = [*plan.with_sub_plans(), *plan.walk()]
        directories = (holder.working_directory for holder in holders)
        self._directories = {"", *(directory.source for directory in directories if directory)}

    def jobs_without(self, variable: str) -> list[JobSpec]:
        """Returns the jobs that get the variable neither from an `env` nor from an earlier step."""
        if variable not in self._lacking:
            self._lacking[variable] = list(self._lacking_among(self._plan.members, variable))
        return self._lacking[variable]

    def _lacking_among(self, members: Members, variable: str) -> Iterator[JobSpec]:
        # A bit mask of the steps that may write the variable.
        writers = 0
        for position, step in enumerate(members.steps):
            if not members.order.upstream[position] & writers:
                yield from self._lacking_within(step, variable)
                if any(self._may_write(inner, variable) for inner in step.walk()):
                    writers |= 1 << position

    def _lacking_within(self, step: Step, variable: str) -> Iterator[JobSpec]:
        body = step.body
        if variable in step.env or (isinstance(body, SubPlan) and variable in body.plan.env):
            return
        if isinstance(body, JobSpec):
            yield body
        elif isinstance(body, Loop):
            yield from self._lacking_within(body.each, variable)
        elif step.members:
            yield from self._lacking_among(step.members, variable)

    def _may_write(self, step: Step, variable: str) -> bool:
        if not (isinstance(step.body, JobSpec) and isinstance(step.body.details, RunSpec)):
            return False
        command = step.body.details.command
        if isinstance(command, tuple):
            script = " ".join(word.source for word in command)
        else:
            script = "".join(part if isinstance(part, str) else "$value" for part in command.parts)

        def drop_if_other_variable(assignment: re.Match[str]) -> str:
            return assignment[0] if assignment[1] == variable else ""

        return any(
            "GITHUB_ENV" in text and "GITHUB_ENV" in _ASSIGNMENT.sub(drop_if_other_variable, text)
            for text in self._with_named_files(script)
        )

    def _with_named_files(self, script: str) -> Iterator[str]:
        """Yields the script, and the text of each file that it names in any working directory."""
        yield script
        for word in set(_PATH.findall(script)):
            for directory in self._directories:
                with suppress(OSError, ValueError):
                    if (path := self._workspace / directory / word).is_file():
                        yield read_bounded(path, MIB).decode(errors="replace")
