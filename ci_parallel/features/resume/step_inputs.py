"""Finds what a step depends on before it starts, for the steps that are reused as a whole."""

import json
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any

from ci_parallel.core.errors import StepError
from ci_parallel.core.values import Json
from ci_parallel.plan.jobs import Scope
from ci_parallel.plan.steps import JobSpec, RerunSpec, RunnerSpec, Step, WorktreeSpec
from ci_parallel.plan.variables import names_for_runner
from ci_parallel.runners.dispatch import INCIDENTAL_SETTINGS
from ci_parallel.templates.lookup import DottedName, Missing, Names, View, member, plain
from ci_parallel.templates.template import render

# The fields of a result that differ from run to run even if its answer is the same.
_VOLATILE = frozenset({"launched_at", "completed_at", "duration_ms", "attempts", "changes"})


def inputs_of(step: Step, spec: WorktreeSpec | RerunSpec, scope: Scope) -> Json:
    """Returns all that decides what a step does, except for the workspace's files."""
    return [
        spec.definition,
        [loop.item for loop in scope.loops],
        [_value_at(path, scope.names) for path in spec.reads],
        [dict(scope.env), scope.path, scope.directory, scope.chosen_runners],
        {name: conversation.messages for name, conversation in scope.conversations.items()},
        [_settings_of(runner, step, scope) for runner in _runners_in(step)],
        *(patch.sha256 for patch in scope.earlier_patches.values()),
    ]


def _value_at(path: DottedName, names: Names) -> Json:
    """Returns the value of a name that the step reads, or None if only the step defines it."""
    value: Any = dict(names)
    try:
        for name in path:
            if not isinstance(value, View | dict | list):
                break  # the rest is a method or an index of this value
            value = member(value, name)
        return None if callable(value) else _without_volatile(plain(value))
    except (Missing, StepError):
        return _without_volatile(plain(value)) if isinstance(value, list) else None


def _without_volatile(value: Json) -> Json:
    if isinstance(value, list):
        return [_without_volatile(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    left_out = _VOLATILE if {"key", "status", "launched_at"} <= value.keys() else ()
    return {name: _without_volatile(inner) for name, inner in value.items() if name not in left_out}


def _runners_in(step: Step) -> Iterator[RunnerSpec]:
    for inner in step.walk():
        if isinstance(job := inner.body, JobSpec):
            options = job.runner_choice.options.values() if job.runner_choice else ()
            yield from (
                runner
                for runner in (job.runner, *job.fallbacks, *options)
                if isinstance(runner, RunnerSpec)
            )


def _settings_of(runner: RunnerSpec, step: Step, scope: Scope) -> Json:
    """Returns the settings of a runner that the step uses, as far as they can be rendered.

    It returns None for a runner that a sub-plan within the step declares, since the step's
    definition already includes that.
    """
    settings = {
        name: runner.settings[name] for name in sorted(runner.settings.keys() - INCIDENTAL_SETTINGS)
    }
    with suppress(KeyError, StepError):
        return [runner.type, render(settings, names_for_runner(runner, scope))]
    jobs = (inner.body for inner in step.walk() if isinstance(inner.body, JobSpec))
    in_use = (used for job in jobs for used in (job.runner, *job.fallbacks))
    if runner.name in scope.runner_names and any(runner is used for used in in_use):
        # A job within the step will set what is missing, and the other settings still count.
        return [runner.type, json.loads(json.dumps(settings, default=attrgetter("source")))]
    return None
