"""Sets up each runner once, and hands each job to its runner."""

import os
from collections.abc import Iterator, Mapping
from contextlib import suppress
from importlib import import_module
from typing import Protocol, cast

from msgspec import Struct

from ci_parallel.core.errors import Code, NotKnownError, StepError, TemplateError
from ci_parallel.core.results import Kind
from ci_parallel.core.shapes import RunnerType
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, describe, parse_json, to_text
from ci_parallel.plan.jobs import Job, Limit, PreparedJob, Runner
from ci_parallel.plan.steps import RunnerSpec
from ci_parallel.plan.variables import names_for_runner
from ci_parallel.runners.services import Config, Services
from ci_parallel.runners.shown_requests import with_shown_form
from ci_parallel.templates.expressions import UNSET_IS_UNKNOWN
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.template import render

# By name, so that a run imports only the ones that it uses.
_MODULES = {
    "openai": "ci_parallel.runners.prompt.openai",
    "openai-responses": "ci_parallel.runners.prompt.openai_responses",
    "anthropic": "ci_parallel.runners.prompt.anthropic",
    "a2a": "ci_parallel.runners.prompt.a2a",
    "claude-code": "ci_parallel.runners.agents.claude_code",
    "codex": "ci_parallel.runners.agents.codex",
    "gemini-cli": "ci_parallel.runners.agents.gemini_cli",
    "command": "ci_parallel.runners.agents.command",
    "http": "ci_parallel.runners.http",
    "kubernetes": "ci_parallel.runners.kubernetes",
}
# For a job that names no runner.
_BUILT_IN = {Kind.RUN: "ci_parallel.runners.shell.local", Kind.HTTP: "ci_parallel.runners.http"}

# Changing one of these changes no answer, so it does not stop an answer from being reused.
INCIDENTAL_SETTINGS = frozenset(
    {
        "max_parallel",
        "requests_per_minute",
        "per_host",
        "price",
        "stream",
        "api_key_env",
        "finish_reasons",
    }
)
# For the required settings of a runner that is never called.
_STAND_INS: dict[str, Json] = {"url": "http://unset.invalid", "command": ["unset"]}


# The runner types. To add one, list here a module that has `RUNNER_TYPE` and `create`.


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


# Sets up each runner once, and hands each job to its runner.


class _Instance(Struct, frozen=True):
    runner: Runner
    identity: str


class Dispatcher:
    def __init__(
        self, services: Services, others: Mapping[Kind, Runner], *, sends_prompts: bool = True
    ) -> None:
        """`others` take the kinds of job that no module here does.

        Unless it `sends_prompts`, a prompt runner needs neither its key nor its variables.
        """
        self._services = services
        self.sends_prompts = sends_prompts
        self._instances: dict[str, _Instance] = {
            kind: _Instance(runner, kind.value) for kind, runner in others.items()
        }
        # By a runner's name, type and settings. Steps may bring different keys for one of these.
        self._limits: dict[str, Limit] = {}
        # What a real run would need, but is not set.
        self.unset: dict[str, None] = {}
        # By runner: the names that it was last set up with, which nearly always are the next job's.
        # The plan holds every spec for the whole run, so their ids are stable.
        self._latest: dict[int, tuple[Names, _Instance]] = {}

    def prepare(self, job: Job) -> PreparedJob:
        spec = job.spec
        if spec.runner:
            instance = self.set_up(spec.runner, names_for_runner(spec.runner, job.scope))
        else:
            instance = self._instances.get(spec.kind) or self._built_in(spec.kind)
        prepared = instance.runner.prepare(job)
        prepared.request = with_shown_form(prepared.request, job)
        prepared.runner_identity = instance.identity
        prepared.runner_name = spec.runner.name if spec.runner else None
        return prepared

    def set_up(self, spec: RunnerSpec, names: Names) -> _Instance:
        """Raises StepError. Equal settings share their limits, whatever the key."""
        latest = self._latest.get(id(spec))
        if latest and latest[0] is names:
            return latest[1]
        try:
            settings = _settings_of(self._without_unset(spec, names), names)
            label = to_text([spec.name, spec.type, settings])
            key = self._key_of(spec, settings, names)
            if (with_key := f"{label} {key}") not in self._instances:
                self._instances[with_key] = self._create(spec, settings, key, label)
        except StepError as error:
            raise StepError(error.failure.code, f"the runner '{spec.name}': {error}") from None
        self._latest[id(spec)] = (names, self._instances[with_key])
        return self._instances[with_key]

    def is_offline(self, spec: RunnerSpec) -> bool:
        return not self.sends_prompts and RUNNER_TYPES[spec.type].serves is Kind.PROMPT

    def _without_unset(self, spec: RunnerSpec, names: Names) -> RunnerSpec:
        if not self.is_offline(spec):
            return spec
        settings = dict(spec.settings)
        for name, data in spec.settings.items():
            try:
                render(data, {**names, UNSET_IS_UNKNOWN: True})
            except NotKnownError as error:
                self.unset[str(error)] = None
                del settings[name]
        checks = {name: check for name, check in spec.late_checks.items() if name in settings}
        stand_ins = {name: _STAND_INS[name] for name in _STAND_INS.keys() & spec.settings.keys()}
        return replace(spec, settings=stand_ins | settings, late_checks=checks)

    def _key_of(self, spec: RunnerSpec, settings: dict[str, Json], names: Names) -> str | None:
        key = None
        if variable := settings.get("api_key_env"):
            key = to_text(names["env"].get(variable, "")).strip()
            if key:
                self._services.secrets.add(key)
            elif self.is_offline(spec):
                self.unset[f"env.{variable} is not set"] = None
            else:
                raise StepError(Code.AUTH, missing_key(variable))
            self._services.job_environ.pop(os.fsencode(variable), None)
        return key

    def _create(
        self, spec: RunnerSpec, settings: dict[str, Json], key: str | None, label: str
    ) -> _Instance:
        name = f"{spec.name}#{len(self._instances)}"
        limit = Limit(name, settings.get("max_parallel"), settings.get("requests_per_minute"))
        limit = self._limits.setdefault(label, limit)
        runner = module_for(spec.type).create(
            Config(spec.name, settings, key, limit), self._services
        )
        essential = {
            name: settings[name] for name in sorted(settings) if name not in INCIDENTAL_SETTINGS
        }
        return _Instance(runner, to_text([spec.type, essential]))

    def _built_in(self, kind: Kind) -> _Instance:
        runner = built_in_for(kind).create(Config("", {}, None, Limit(kind)), self._services)
        self._instances[kind] = _Instance(runner, kind.value)
        return self._instances[kind]


def missing_key(variable: str) -> str:
    return (
        f"its key, {variable}, is not set or is empty. Set it in the step's `env:` "
        "(a pull request from a fork gets no secrets)"
    )


def _settings_of(spec: RunnerSpec, names: Names) -> dict[str, Json]:
    settings: dict[str, Json] = render(dict(spec.settings), names)
    for name, (expected, schema) in spec.late_checks.items():
        from jsonschema import Draft202012Validator

        is_valid = Draft202012Validator(schema).is_valid
        if not is_valid(settings[name]):
            with suppress(ValueError):  # a variable's value is always a string
                settings[name] = parse_json(to_text(settings[name]))
        if not is_valid(settings[name]):
            raise TemplateError(f"'{name}' must be {expected}, not {describe(settings[name])}")
    return settings
