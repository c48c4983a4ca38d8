"""Hands each job to its runner, unless an earlier run has the answer already."""

import hashlib
from collections.abc import Callable
from contextlib import suppress
from dataclasses import fields
from functools import cached_property
from typing import NamedTuple, Protocol

from ci_parallel.core.errors import Code, StepError, TemplateError
from ci_parallel.core.jobs import Call, Job, Limit, Runner
from ci_parallel.core.lookup import Names
from ci_parallel.core.plan import RunnerSpec
from ci_parallel.core.results import Reply
from ci_parallel.core.templates import render
from ci_parallel.core.values import Json, describe, parse_json, to_text
from ci_parallel.runners.registry import built_in_for, module_for
from ci_parallel.runners.services import Config, Services
from ci_parallel.system.jsonio import dumps

# Changing one of these changes no answer, so it does not stop an answer from being reused.
_INCIDENTAL = frozenset(
    {"max_parallel", "requests_per_minute", "per_host", "price", "stream", "api_key_env"}
)


class Store(Protocol):
    def __contains__(self, fingerprint: str) -> bool: ...

    def take(self, fingerprint: str, key: str) -> Reply | None:
        """Each stored answer is given out once, so two equal jobs keep their two answers."""


class _Instance(NamedTuple):
    runner: Runner
    identity: str


class Dispatcher:
    def __init__(self, services: Services, checkout: Callable[[], str]) -> None:
        """`checkout` identifies the code that the jobs run against."""
        self._services = services
        self._checkout = checkout
        self.store: Store | None = None
        self._instances: dict[str, _Instance] = {}
        # By runner: the names that it was last set up with, which nearly always are the next job's.
        self._latest: dict[int, tuple[Names, _Instance]] = {}
        # Jobs that ran again only for want of `reuse: true`.
        self.repeated: list[str] = []

    def prepare(self, job: Job) -> Call:
        work, scope = job.work, job.scope
        if scope.env:
            self._services.secrets.add_from(scope.env)
        if work.runner:
            instance = self.set_up(work.runner, scope.runner_names[work.runner.name])
        else:
            instance = self._instances.get(work.kind) or self._built_in(work.kind)
        call = instance.runner.prepare(job)

        identity = [
            instance.identity,
            call.request,
            call.unlogged,
            job.step.schema and job.step.schema.document,
        ]
        if not call.pure:
            identity += [self._code, dict(scope.env), scope.path, scope.directory]
        call.fingerprint = fingerprint = hashlib.sha256(dumps(identity)).hexdigest()[:32]
        if self.store is None or fingerprint not in self.store:
            return call
        if work.reuse or (work.reuse is None and call.pure):
            stored = self.store.take(fingerprint, job.key)
            return _Reused(call, stored) if stored else call
        if work.reuse is None:
            self.repeated.append(job.key)
        return call

    def set_up(self, spec: RunnerSpec, names: Names) -> _Instance:
        """Raises StepError. Equal settings share one runner, and so one set of limits."""
        latest = self._latest.get(id(spec))
        if latest and latest[0] is names:
            return latest[1]
        try:
            settings = _settings_of(spec, names)
            label = to_text([spec.name, spec.type, settings])
            if label not in self._instances:
                self._instances[label] = self._create(spec, settings, names)
        except StepError as error:
            raise StepError(error.failure.code, f"the runner '{spec.name}': {error}") from None
        self._latest[id(spec)] = (names, self._instances[label])
        return self._instances[label]

    @cached_property
    def _code(self) -> str:
        return self._checkout()

    def _create(self, spec: RunnerSpec, settings: dict[str, Json], names: Names) -> _Instance:
        key = None
        if variable := settings.get("api_key_env"):
            key = to_text(names["env"].get(variable, "")).strip()
            if not key:
                raise StepError(Code.AUTH, missing_key(variable))
            self._services.secrets.add(key)
        name = f"{spec.name}#{len(self._instances)}"
        limit = Limit(name, settings.get("max_parallel"), settings.get("requests_per_minute"))
        runner = module_for(spec.type).create(
            Config(spec.name, settings, key, limit), self._services
        )
        essential = {name: settings[name] for name in sorted(settings) if name not in _INCIDENTAL}
        return _Instance(runner, to_text([spec.type, essential]))

    def _built_in(self, kind: str) -> _Instance:
        runner = built_in_for(kind).create(Config("", {}, None, Limit(kind)), self._services)
        self._instances[kind] = _Instance(runner, kind)
        return self._instances[kind]


def missing_key(variable: str) -> str:
    return (
        f"its key, {variable}, is not set or is empty. Set it in the step's `env:` "
        "(a pull request from a fork gets no secrets)"
    )


def _settings_of(spec: RunnerSpec, names: Names) -> dict[str, Json]:
    settings: dict[str, Json] = render(dict(spec.settings), names)
    for name, (wants, schema) in spec.late_checks.items():
        from jsonschema import Draft202012Validator

        is_valid = Draft202012Validator(schema).is_valid
        if not is_valid(settings[name]):
            with suppress(ValueError):  # a variable's value is always a text
                settings[name] = parse_json(to_text(settings[name]))
        if not is_valid(settings[name]):
            raise TemplateError(f"'{name}' must be {wants}, not {describe(settings[name])}")
    return settings


class _Reused(Call):
    """Under no runner's limit and no budget, since nothing is sent."""

    def __init__(self, call: Call, stored: Reply) -> None:
        super().__init__(call.request)
        self.fingerprint = call.fingerprint
        self._call = call
        self._stored = stored

    async def attempt(self, reply: Reply) -> None:
        for field in fields(Reply):
            setattr(reply, field.name, getattr(self._stored, field.name))
        self._call.restore(reply)
