"""The table of runner types, and the dispatcher that hands each job to its runner."""

from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Protocol

from msgspec import Struct

from ci_parallel.core.errors import Code, NotKnownError, StepError, TemplateError
from ci_parallel.core.results import Kind
from ci_parallel.core.shapes import RunnerType
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, describe, parse_json, to_text
from ci_parallel.plan.jobs import Job, Limit, PreparedJob, Runner
from ci_parallel.plan.providers import BY_MODEL, PROVIDERS, Provider, split_model
from ci_parallel.plan.specs import PromptSpec
from ci_parallel.plan.steps import RunnerSpec
from ci_parallel.plan.variables import names_for_runner
from ci_parallel.runners import http, kubernetes
from ci_parallel.runners.agents import claude_code, codex, command, gemini_cli
from ci_parallel.runners.prompt import a2a, anthropic, openai, openai_responses
from ci_parallel.runners.services import Config, Services
from ci_parallel.runners.shell import local
from ci_parallel.runners.shown_requests import with_shown_form
from ci_parallel.templates.expressions import UNSET_IS_UNKNOWN
from ci_parallel.templates.lookup import Names
from ci_parallel.templates.template import Template, render


class RunnerModule(Protocol):
    """What a module must define to be a runner type."""

    RUNNER_TYPE: RunnerType

    @property
    def create(self) -> Callable[[Config, Services], Runner]:
        """Makes the runner without any request. Raises StepError if the settings cannot work."""


# The runner types, by the `type` that a plan gives.
_MODULES: dict[str, RunnerModule] = {
    "openai": openai,
    "openai-responses": openai_responses,
    "anthropic": anthropic,
    "a2a": a2a,
    "claude-code": claude_code,
    "codex": codex,
    "gemini-cli": gemini_cli,
    "command": command,
    "http": http,
    "kubernetes": kubernetes,
}
RUNNER_TYPES = {name: module.RUNNER_TYPE for name, module in _MODULES.items()}
# These run the jobs that name no runner.
_BUILT_IN: dict[Kind, RunnerModule] = {Kind.RUN: local, Kind.HTTP: http}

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
# Placeholders for the required settings of an offline runner, which is never called.
_STAND_INS: dict[str, Json] = {"url": "http://unset.invalid", "command": ["unset"]}


class _Instance(Struct, frozen=True):
    """A runner that has been set up with one set of rendered settings and one key."""

    runner: Runner
    # The type and the settings that can change an answer. It is part of a job's fingerprint.
    identity: str


class Dispatcher:
    """Sets up each runner once, and prepares each job with the runner that it names."""

    def __init__(
        self,
        services: Services,
        others: Mapping[Kind, Runner],
        on_key_variable: Callable[[str], None],
        *,
        sends_prompts: bool = True,
    ) -> None:
        """`others` are the runners for the kinds of job that no module here handles.

        `on_key_variable` is told each variable that holds a runner's key, before that runner gets a
        job. If `api_key_env` is a template, the name may not be known any earlier.

        If `sends_prompts` is false, a prompt runner needs neither its key nor its variables.
        """
        self._services = services
        self._on_key_variable = on_key_variable
        self.sends_prompts = sends_prompts
        self._instances: dict[str, _Instance] = {
            kind: _Instance(runner, kind.value) for kind, runner in others.items()
        }
        # One limit for each runner name, type and settings, since steps may bring different keys.
        self._limits: dict[str, Limit] = {}
        # Messages about the variables that a real run would need, but that are not set.
        self.unset: dict[str, None] = {}
        # The names that each runner was last set up with, which the next job nearly always shares.
        # The key is the spec's id, which is stable because the plan holds every spec all run long.
        self._latest: dict[int, tuple[Names, _Instance]] = {}

    def prepare(self, job: Job) -> PreparedJob:
        if job.spec.runner and job.spec.runner.type == BY_MODEL:
            job = _with_provider(job, job.spec.runner)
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
        """Returns the runner for these settings, and creates it if it is new. Raises StepError.

        Runners with equal settings share their limits, even if their keys differ.
        """
        latest = self._latest.get(id(spec))
        if latest and latest[0] is names:
            return latest[1]
        try:
            settings = _settings_of(self._without_unset(spec, names), names)
            if spec.provider:
                settings = self._with_endpoint(spec, PROVIDERS[spec.provider], settings, names)
            label = to_text([spec.name, spec.type, settings])
            key = self._key_of(spec, settings, names)
            if (with_key := f"{label} {key}") not in self._instances:
                self._instances[with_key] = self._create(spec, settings, key, label)
        except StepError as error:
            raise StepError(error.failure.code, f"the runner '{spec.name}': {error}") from None
        self._latest[id(spec)] = (names, self._instances[with_key])
        return self._instances[with_key]

    def is_offline(self, spec: RunnerSpec) -> bool:
        """Whether this is a prompt runner in a run that sends no prompts."""
        return not self.sends_prompts and RUNNER_TYPES[spec.type].serves is Kind.PROMPT

    def _without_unset(self, spec: RunnerSpec, names: Names) -> RunnerSpec:
        """Drops an offline runner's settings that read unset variables, and notes those."""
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

    def _with_endpoint(
        self, spec: RunnerSpec, provider: Provider, settings: dict[str, Json], names: Names
    ) -> dict[str, Json]:
        """Adds the provider's URL, key and headers to the settings. Raises StepError."""
        env = names["env"]
        url, url_variable = provider.url_in(env), provider.url_variable_in(env)
        found = provider.key_variable_in(env)
        if found and "api_key_env" not in settings:
            if url != provider.url_in(self._services.environ):
                raise StepError(Code.AUTH, _redirected_key(url_variable, found))
            settings = {**settings, "api_key_env": found}
        elif provider.needs_key and not url_variable:
            # A server of one's own may need no key.
            settings = {"api_key_env": provider.key_variables[0], **settings}
        if not url:
            message = f"{provider.url_variables[0]} is not set"
            if not self.is_offline(spec):
                raise StepError(Code.AUTH, f"{message}. Set it in the step's `env:`")
            self.unset[f"env.{message}"] = None
        if headers := {name: env[key] for name, key in provider.headers.items() if env.get(key)}:
            settings = {**settings, "headers": {**headers, **settings.get("headers", {})}}
        return {**settings, "url": url or _STAND_INS["url"]}

    def _key_of(self, spec: RunnerSpec, settings: dict[str, Json], names: Names) -> str | None:
        """Looks up the key that `api_key_env` names, and registers it as a secret."""
        key = None
        for default_variable in RUNNER_TYPES[spec.type].key_variables:
            self._on_key_variable(default_variable)
        if variable := settings.get("api_key_env"):
            key = to_text(names["env"].get(variable, "")).strip()
            if key:
                self._services.secrets.add(key)
            elif self.is_offline(spec):
                self.unset[f"env.{variable} is not set"] = None
            else:
                raise StepError(Code.AUTH, missing_key(variable))
            self._on_key_variable(variable)
        return key

    def _create(
        self, spec: RunnerSpec, settings: dict[str, Json], key: str | None, label: str
    ) -> _Instance:
        name = f"{spec.name}#{len(self._instances)}"
        limit = Limit(name, settings.get("max_parallel"), settings.get("requests_per_minute"))
        limit = self._limits.setdefault(label, limit)
        config = Config(spec.name, settings, key, limit, "api_key_env" not in spec.settings)
        runner = _MODULES[spec.type].create(config, self._services)
        essential = {
            name: settings[name] for name in sorted(settings) if name not in INCIDENTAL_SETTINGS
        }
        return _Instance(runner, to_text([spec.type, essential]))

    def _built_in(self, kind: Kind) -> _Instance:
        runner = _BUILT_IN[kind].create(Config("", {}, None, Limit(kind)), self._services)
        self._instances[kind] = _Instance(runner, kind.value)
        return self._instances[kind]


def _with_provider(job: Job, stand_in: RunnerSpec) -> Job:
    """Gives a prompt the runner and the model that its PROVIDER/NAME says. Raises StepError."""
    prompt: PromptSpec = job.spec.details
    # `defaults.model` reads the names of the plan that has it, which a sub-plan does not see.
    names = job.scope.names if prompt.model else names_for_runner(stand_in, job.scope)
    runner, name = split_model(to_text(render(prompt.model or stand_in.settings["model"], names)))
    details = replace(prompt, model=Template(name, (name,)))
    return replace(job, spec=replace(job.spec, runner=runner, details=details))


def _redirected_key(url_variable: str | None, key_variable: str) -> str:
    return (
        f"the plan or one of its jobs sets {url_variable or 'its URL'}, and {key_variable} goes "
        "only to a URL from ci-parallel's own environment. Set it there, or declare a runner with "
        "`url` and `api_key_env`"
    )


def missing_key(variable: str) -> str:
    return (
        f"its key, {variable}, is not set or is empty. Set it in the step's `env:` "
        "(a pull request from a fork gets no secrets)"
    )


def _settings_of(spec: RunnerSpec, names: Names) -> dict[str, Json]:
    """Renders the settings, and validates those that the loader could not. Raises StepError."""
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
