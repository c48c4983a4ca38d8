"""All that decides what a worktree step does, so that resume can tell when it may be reused."""

import hashlib
import json
from collections.abc import Iterator
from contextlib import suppress
from operator import attrgetter
from typing import Any

from ci_parallel.core.errors import StepError
from ci_parallel.core.jobs import Scope
from ci_parallel.core.plan import JobSpec, RunnerSpec, Step
from ci_parallel.core.runner_variables import names_for_runner
from ci_parallel.core.templates.expressions import DottedName
from ci_parallel.core.templates.lookup import Missing, Names, View, member, plain
from ci_parallel.core.templates.template import render
from ci_parallel.core.values import Json
from ci_parallel.runners.dispatch import INCIDENTAL_SETTINGS

# The fields of a result that differ from run to run, though its answer is the same.
_VOLATILE = frozenset({"launched_at", "completed_at", "duration_ms", "attempts", "changes"})


def inputs_of(step: Step, scope: Scope) -> Json:
    """Everything but the workspace's files."""
    assert step.worktree
    return [
        step.worktree.definition,
        [loop.item for loop in scope.loops],
        [_value_at(path, scope.names) for path in step.worktree.reads],
        [dict(scope.env), scope.path, scope.directory, scope.chosen_runners],
        {name: conversation.messages for name, conversation in scope.conversations.items()},
        [_settings_of(runner, step, scope) for runner in _runners_in(step)],
        *(patch.sha256 for patch in scope.earlier_patches.values()),
    ]


def fingerprint_of(inputs: Json, files: Json) -> str:
    return hashlib.sha256(json.dumps([inputs, files]).encode()).hexdigest()[:32]


def _value_at(path: DottedName, names: Names) -> Json:
    """None for a name that exists only within the step."""
    value: Any = dict(names)
    try:
        for name in path:
            if not isinstance(value, View | dict | list):
                break  # the rest is a method or an index of this value
            value = member(value, name)
        return None if callable(value) else _stable(plain(value))
    except (Missing, StepError):
        return _stable(plain(value)) if isinstance(value, list) else None


def _stable(value: Json) -> Json:
    if isinstance(value, list):
        return [_stable(inner) for inner in value]
    if not isinstance(value, dict):
        return value
    left_out = _VOLATILE if {"key", "status", "launched_at"} <= value.keys() else ()
    return {name: _stable(inner) for name, inner in value.items() if name not in left_out}


def _runners_in(step: Step) -> Iterator[RunnerSpec]:
    for inner in step.walk():
        if isinstance(job := inner.body, JobSpec):
            options = job.runner_choice.options.values() if job.runner_choice else ()
            yield from (
                one for one in (job.runner, *job.fallbacks, *options) if isinstance(one, RunnerSpec)
            )


def _settings_of(runner: RunnerSpec, step: Step, scope: Scope) -> Json:
    """A runner that a sub-plan declares within the step is a part of its definition already."""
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
