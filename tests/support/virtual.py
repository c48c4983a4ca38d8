"""Runs plans through the real loader and engine, on a clock that jumps instead of waiting.

A job's text says what it does: `5` takes five seconds, `5 fail` then fails, `1 say TEXT`
answers TEXT, and `1 says-and-fails TEXT` does both. Attempts are separated by `/`; the last one repeats.
A prompt that is only `ask` does what its runner's `model` says.
"""

import asyncio
import json
import selectors
import textwrap
from dataclasses import dataclass, field
from pathlib import Path

from ci_parallel.core.attempts import Forecast, Usage
from ci_parallel.core.errors import Code, StepError
from ci_parallel.core.events import StepEnded
from ci_parallel.core.files import FILES
from ci_parallel.core.merging import output_of, response_of
from ci_parallel.core.results import Stop, StopReason
from ci_parallel.engine.context import EngineContext
from ci_parallel.engine.extensions import Division, Extensions
from ci_parallel.engine.scheduler import Scheduler
from ci_parallel.features.items.sources import SourceReader
from ci_parallel.features.shards.division import ShardDivision
from ci_parallel.loader.load import PlanText, load_plan
from ci_parallel.loader.settings import Options
from ci_parallel.plan.jobs import Limit, PreparedJob
from ci_parallel.plan.steps import ItemQuery, Items
from ci_parallel.run.features import BUILDERS
from ci_parallel.runners.dispatch import RUNNER_TYPES
from ci_parallel.system.scratch import Scratch
from ci_parallel.system.workspace import Workspace
from ci_parallel.templates.template import render

NOWHERE = Path("/nonexistent")


class _JumpingSelector(selectors.DefaultSelector):
    now = 0.0

    def select(self, timeout=None):
        assert timeout is not None, "deadlock: nothing is running and nothing is scheduled"
        self.now += timeout
        return []


class VirtualLoop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._clock = _JumpingSelector()
        super().__init__(self._clock)

    def time(self):
        return self._clock.now


def on_virtual_time(coroutine):
    loop = VirtualLoop()
    try:
        return loop.run_until_complete(coroutine)
    finally:
        loop.close()


def load(text, workspace=NOWHERE, environ=None, **options):
    source = PlanText("plan.yml", textwrap.dedent(text).lstrip("\n"), workspace / "plan.yml")
    return load_plan(
        source,
        Options(**options),
        workspace=workspace,
        environ=environ or {},
        runner_types=RUNNER_TYPES,
        builders=BUILDERS,
    )


@dataclass
class Attempt:
    key: str
    runner: str | None
    lock: str | None
    start: float
    end: float | None = None


class _Scripted(PreparedJob):
    def __init__(self, job, attempts):
        spec, names, runner = job.spec.details, job.scope.names, job.spec.runner
        text = spec.text.text(names) if runner else spec.command.bind(names).shown
        text = text.strip("'")  # as a shell would, from an item with spaces
        text = render(runner.settings["model"], names) if text == "ask" else text
        limits = ()
        if runner:
            caps = [runner.settings.get(name) for name in ("max_parallel", "requests_per_minute")]
            limits = (Limit(runner.name, *caps),)
        super().__init__({"text": text, "env": dict(job.scope.env)}, limits)
        self.paid = bool(runner)
        self._job, self._attempts, self._script = job, attempts, text.split(" / ")

    def forecast(self):
        """With `max_tokens`, exactly what it will use. Without, a guess of four times that."""
        is_capped = self._job.spec.details.max_tokens
        return (
            Forecast(known=Usage(7, 3, 0.25)) if is_capped else Forecast(guessed=Usage(28, 12, 1))
        )

    async def run(self, attempt):
        script = self._script.pop(0) if len(self._script) > 1 else self._script[0]
        seconds, verb, rest = [*script.split(" ", 2), "", ""][:3]
        clock, runner = asyncio.get_running_loop().time, self._job.spec.runner
        lock = self._job.spec.lock and self._job.spec.lock.text(self._job.scope.names)
        self._attempts.append(span := Attempt(self._job.key, runner and runner.name, lock, clock()))
        try:
            await asyncio.sleep(float(seconds))
        except asyncio.CancelledError:
            await asyncio.sleep(3 if verb == "linger" else 0)
            raise
        finally:
            span.end = clock()
        if verb == "down-until" and clock() < float(rest):
            raise StepError(Code.CONNECTION, "it is down", transient=True)
        attempt.response = rest if verb.startswith("say") else self._job.key
        attempt.usage = Usage(7, 3, 0.25) if self.paid else None
        if verb == "fail":
            raise StepError(Code(rest or "EXIT_CODE"), "it broke", transient=not rest)
        if verb == "says-and-fails":
            raise StepError(Code.EXIT_CODE, "it broke")
        if verb == "free":
            raise StepError(Code.SCHEMA_MISMATCH, "ask again", free_retry=True)
        if verb == "429":
            wait = float(rest) if rest else None
            raise StepError(
                Code.HTTP_STATUS, "slow down", transient=True, throttled=True, retry_after=wait
            )
        if verb == "crash":
            raise ZeroDivisionError
        attempt.check(self._job.step.schema)


@dataclass
class Simulation:
    events: list = field(default_factory=list)
    attempts: list = field(default_factory=list)

    def prepare(self, job):
        return _Scripted(job, self.attempts)

    def __getitem__(self, key):
        return self.results[key]

    @property
    def results(self):
        return {result.key: result for step in self.outcome.steps for result in step.walk()}

    @property
    def statuses(self):
        return {key: str(result.status) for key, result in self.results.items()}

    @property
    def starts(self):
        return {attempt.key: attempt.start for attempt in reversed(self.attempts)}

    @property
    def ends(self):
        return [event for event in self.events if isinstance(event, StepEnded)]

    @property
    def failures(self):
        return [
            (failure.result.key, failure.error.code, failure.tolerated)
            for failure in self.outcome.failures
        ]

    def output(self, key):
        return output_of(self[key])

    def response(self, key):
        return response_of(self[key])

    def times_of(self, key):
        return [attempt.start for attempt in self.attempts if attempt.key == key]

    def peak(self, prefix=""):
        spans = [one for one in self.attempts if one.key.startswith(prefix)]
        return max(sum(one.start <= at.start < one.end for one in spans) for at in spans)


def _at_once(read):
    """In place of a thread, which the clock would jump past."""

    async def call():
        return read()

    return asyncio.ensure_future(call())


def read_items(workspace, source):
    """`source` is what a plan has under `for_each`."""
    (step,) = load(json.dumps([{"for_each": source, "run": "1"}]), workspace).plan.members.steps

    async def main():
        query = ItemQuery(workspace, {}, min_items=0)
        reading = SourceReader({}, print, _at_once)(step.body.source, query)
        return reading if isinstance(reading, Items) else await reading

    return on_virtual_time(main())


def items_from(workspace, kind, argument):
    return read_items(workspace, {kind: argument}).values


def simulate(text, *, signals=(), workspace=NOWHERE, sources=None, given=None, **options):
    """`signals` are the times at which one arrives; any after the first is forced.

    `given` are further fields of the engine's context, or a `shard` and `timings`.
    """
    given = dict(given or {})
    division = ShardDivision(given.pop("shard")) if "shard" in given else Division()
    extensions = Extensions(division=division, timings=given.pop("timings", None))
    simulation = Simulation()
    simulation.loaded = loaded = load(text, workspace, **options)

    async def main():
        names = {"inputs": loaded.inputs, "env": {}, "github": {}, "run": {"id": "1"}}
        context = EngineContext(
            names={**names, FILES: Workspace(workspace, Scratch())},
            runner=simulation,
            read_items=sources or SourceReader({}, simulation.events.append, _at_once),
            emit=simulation.events.append,
            jitter=lambda: 0.0,
            **given,
        )
        scheduler = Scheduler(loaded.plan, context, extensions)
        loop = asyncio.get_running_loop()
        for number, at in enumerate(signals):
            loop.call_at(at, scheduler.stop, Stop(StopReason.SIGNAL, "SIGINT", forced=number > 0))
        simulation.outcome = await scheduler.run()
        simulation.status = str(simulation.outcome.status)
        simulation.seconds = loop.time()
        assert asyncio.all_tasks() == {asyncio.current_task()}

    on_virtual_time(main())
    return simulation
