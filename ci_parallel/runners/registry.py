"""The runner types. To add one, list here a module that has `RUNNER_TYPE` and `create`."""

from collections.abc import Iterator, Mapping
from importlib import import_module
from typing import Protocol, cast

from ci_parallel.core.jobs import Runner
from ci_parallel.core.results import Kind
from ci_parallel.core.shapes import RunnerType
from ci_parallel.runners.services import Config, Services

# By name, so that a run imports only the ones that it uses.
_MODULES = {
    "openai": "ci_parallel.runners.prompt.openai",
    "openai-responses": "ci_parallel.runners.prompt.openai_responses",
    "anthropic": "ci_parallel.runners.prompt.anthropic",
    "a2a": "ci_parallel.runners.prompt.a2a",
    "claude-code": "ci_parallel.runners.prompt.agents.claude_code",
    "codex": "ci_parallel.runners.prompt.agents.codex",
    "gemini-cli": "ci_parallel.runners.prompt.agents.gemini_cli",
    "command": "ci_parallel.runners.prompt.command",
    "http": "ci_parallel.runners.http",
    "kubernetes": "ci_parallel.runners.kubernetes",
}
# For a job that names no runner.
_BUILT_IN = {Kind.RUN: "ci_parallel.runners.shell.local", Kind.HTTP: "ci_parallel.runners.http"}


class RunnerModule(Protocol):
    RUNNER_TYPE: RunnerType

    def create(self, config: Config, services: Services) -> Runner:
        """Raises StepError if the settings cannot work. Does not touch the network."""


def module_for(type_name: str) -> RunnerModule:
    return cast(RunnerModule, import_module(_MODULES[type_name]))


def built_in_for(job_kind: Kind) -> RunnerModule:
    return cast(RunnerModule, import_module(_BUILT_IN[job_kind]))


class _RunnerTypes(Mapping[str, RunnerType]):
    def __getitem__(self, type_name: str) -> RunnerType:
        return module_for(type_name).RUNNER_TYPE

    def __iter__(self) -> Iterator[str]:
        return iter(_MODULES)

    def __len__(self) -> int:
        return len(_MODULES)


RUNNER_TYPES: Mapping[str, RunnerType] = _RunnerTypes()
