"""One run, put together from the parts: check, schedule, write down."""

import asyncio
import re
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

from ci_parallel.core.errors import Failure, UsageError
from ci_parallel.core.events import (
    BugFound,
    Event,
    Listener,
    Notice,
    RunFinished,
    RunStarted,
    StepEnded,
)
from ci_parallel.core.results import Outcome, Status, Stop, StopReason
from ci_parallel.core.structs import replace
from ci_parallel.core.values import Json, listing, plural
from ci_parallel.engine.context import EngineContext, Mode
from ci_parallel.engine.scheduler import Scheduler
from ci_parallel.features.artifacts.keeping import Artifacts
from ci_parallel.features.preview.mock import MockingRunner
from ci_parallel.features.resume.answers import AnswerPool
from ci_parallel.features.resume.runner import ReusingRunner
from ci_parallel.features.shards.identity import shard_identity
from ci_parallel.features.shards.merging import Shards, read_shards, what_merge_lacks
from ci_parallel.features.shards.timings import Timings
from ci_parallel.plan.jobs import Runner
from ci_parallel.run.context import RunContext
from ci_parallel.run.features import CHECKS, Features, item_reader, job_runners
from ci_parallel.run.preflight import check_runners
from ci_parallel.run.services import make_checkout_watch, make_services, timings_for
from ci_parallel.runners.dispatch import Dispatcher
from ci_parallel.runners.late_variables import LateVariables
from ci_parallel.runners.services import Services
from ci_parallel.store.directory import save_traceback
from ci_parallel.store.turn_log import LineReader
from ci_parallel.system.environment import add_env_files
from ci_parallel.system.git.status import CheckoutState
from ci_parallel.system.process.resources import enough_open_files
from ci_parallel.system.signals import Interruption

_NOT_FOUND = re.compile(r"^exited with code 127\b|: command not found$|is not on PATH")

_DIRECTORY_CHECK_SECONDS = 1.0
# What writing the results costs on a slow machine: for each step, and for each byte of answers.
_SECONDS_PER_STEP = 30e-6
_SECONDS_PER_BYTE = 10e-9


# What is worth saying once a run has ended.


def unset_notices(dispatcher: Dispatcher) -> Iterator[Notice]:
    """Only a mock run gets this far without a key or a variable."""
    if unset := list(dispatcher.unset):
        yield Notice(f"a real run needs more: {listing(unset)}")


def missing_tool_notices(outcome: Outcome) -> Iterator[Notice]:
    """For the container action."""
    if keys := [one.result.key for one in outcome.failures if _NOT_FOUND.search(one.error.message)]:
        message = (
            f"{listing(keys)} did not find a command. This action's container has only bash, git, "
            "curl, jq and Python; for the runner's own tools, use the host action, by adding /host "
            "before the @ in `uses`"
        )
        yield Notice(message, is_warning=True)


# One run, put together from the parts: check, schedule, write down.


class Run:
    """Executes a plan once."""

    def __init__(
        self,
        context: RunContext,
        interruption: Interruption,
        *,
        listeners: Sequence[Listener] = (),
        line_readers: Sequence[LineReader] = (),
        last_check: Callable[[Outcome], Failure | None] | None = None,
    ) -> None:
        """`last_check` may fail a run whose jobs all passed, before anything says it completed."""
        self._context = context
        self._request = context.request
        self._output = context.output
        self._interruption = interruption
        self._listeners = list(listeners)
        self._line_readers = line_readers
        self._last_check = last_check
        self._notices = list(context.loaded.notices)
        self._scheduler: Scheduler | None = None
        self._artifacts: Artifacts | None = None
        self._steps_ended = 0

    async def execute(self) -> Outcome:
        """Raises UsageError, but only before anything has run."""
        context, loaded = self._context, self._context.loaded
        is_mock = self._request.is_mock
        logs, grace = self._output.encoder.logs, self._interruption.grace
        services = make_services(context, logs, grace, self._emit)
        runners = job_runners(self._request, services)
        dispatcher = Dispatcher(services, runners, context.key_names.add, sends_prompts=not is_mock)
        names, variables = context.plan_names(), LateVariables(loaded.plan, services.workspace)
        check_runners(loaded.plan, dispatcher, names, variables)
        for check in () if is_mock else CHECKS:
            check(loaded.plan, names, variables)
        with enough_open_files(loaded.plan.max_jobs or 1):
            # Without a directory no answer is kept, so no job needs a fingerprint.
            keeps = self._request.keeps_output
            checkout = make_checkout_watch(context) if keeps else None
            identity = self._identity(checkout.at_start) if checkout else {}
            shards = self._read_shards(identity)
            timings, runs = self._read_timings(), self._runs_to_resume()
            self._output.lock()
            if any(step.artifacts for step in loaded.plan.walk()):
                index, own_paths = self._output.artifact_index, self._request.own_paths()
                self._artifacts = Artifacts(services, context.files, index, own_paths)
            if shards:
                await self._put_back(shards)
            pool = self._open_output(shards, runs)
            reusing = checkout and ReusingRunner(
                dispatcher, pool, checkout, services, loaded.inputs
            )
            mode = Mode.MOCK if is_mock else Mode.REAL
            runner = MockingRunner(dispatcher) if is_mock else reusing or dispatcher
            applies, save_applies = self._output.applies, self._output.save_applies
            features = Features(
                self._request, loaded.plan, services, mode, runner, pool, applies, save_applies
            )
            own: list[Listener] = [self._on_event, *([reusing.on_event] if reusing else [])]
            self._listeners = [*self._output.listeners, *self._listeners, *own, *features.listeners]
            scheduler = self._scheduler = Scheduler(
                loaded.plan,
                self._engine_context(features.runner, services, mode),
                features.extensions(shards.results if shards else None, timings),
            )
            self._interruption.connect(self._on_stop, self._writing_time)

            name = loaded.plan.name or self._request.source.name
            self._emit(RunStarted(scheduler.now(), context.id, name, loaded.settings, identity))
            for notice in self._notices:
                self._emit(notice)
            outcome = await self._schedule(scheduler, features, services, shards)
            add_env_files(self._request.workspace, context.secrets)  # a job may have written one
            for notice in (
                *self._output.mask_late_secrets(),
                *self._output.masked_answer_notices(),
                *unset_notices(dispatcher),
                *context.files.notices(),
                *(reusing.notices(str(self._request.output_dir)) if reusing else ()),
                *(missing_tool_notices(outcome) if self._request.is_container_action else ()),
            ):
                self._emit(notice)
            return self._write_down(replace(outcome, is_mock=is_mock), scheduler)

    def _identity(self, checkout: CheckoutState) -> dict[str, Json]:
        request = self._request
        identity: dict[str, Json] = {"commit": checkout.commit, "checkout": checkout.state}
        if request.is_mock:
            identity["mock"] = True
        if request.shard and request.merge:
            raise UsageError(
                "`shard` and `merge` belong to different steps; give this step one of them"
            )
        if request.shard or request.merge:
            identity.update(shard_identity(self._context.loaded, request.shard, request.environ))
        return identity

    def _read_shards(self, identity: dict[str, Json]) -> "Shards | None":
        if not self._request.merge:
            return None

        directories = [self._request.workspace / directory for directory in self._request.merge]
        shards = read_shards(directories, identity, self._output.path, self._context.scratch)
        self._notices += shards.notices
        return shards

    def _read_timings(self) -> "Timings | None":
        """Before the output directory is cleared, since that may be where they are."""
        timings, notices = timings_for(self._request)
        self._notices += notices
        return timings

    def _runs_to_resume(self) -> Sequence[Path] | None:
        if not self._request.resume:
            return None
        earlier = self._request.workspace / self._request.resume
        if earlier.is_file():
            raise UsageError(f"--resume takes a directory, and {earlier} is a file")
        return self._request.resumed_runs()

    def _open_output(
        self, shards: "Shards | None", runs: Sequence[Path] | None
    ) -> "AnswerPool | None":
        resume, is_mock = self._request.resume, self._request.is_mock
        answers = self._output.open(
            resume=runs,
            files=shards.files if shards else {},
            artifacts=shards.artifacts if shards else (),
            line_readers=self._line_readers,
            on_failure=self._on_write_error,
        )
        if is_mock:
            self._notices.append(Notice("this is a mock run: no prompt is sent"))
            return None
        if runs:
            found = plural(len(answers), "stored answer")
            self._notices.append(Notice(f"resuming from {resume}: {found}"))
        elif resume:
            self._notices.append(Notice(f"there is no run to resume in {resume}; starting afresh"))
        if not answers:
            return None

        return AnswerPool(answers, self._context.loaded.plan, resumes=bool(resume))

    async def _put_back(self, shards: Shards) -> None:
        """Gives the steps that `merge` runs the files that the shards' jobs made."""
        not_put_back: Sequence[str] = ()
        if self._artifacts:
            self._notices += await self._artifacts.put_back(shards.artifacts)
            not_put_back = self._artifacts.not_put_back
        plan, environ = self._context.loaded.plan, self._request.environ
        shards.failure = shards.failure or what_merge_lacks(plan, shards, not_put_back, environ)

    def _engine_context(self, runner: Runner, services: Services, mode: Mode) -> EngineContext:
        return EngineContext(
            names=self._context.names,
            runner=runner,
            read_items=item_reader(services),
            emit=self._emit,
            mode=mode,
            masking=self._context.masking,
            artifacts=self._artifacts,
            completed_before=self._output.completed_before,
            epoch=time.time() - asyncio.get_running_loop().time(),
        )

    async def _schedule(
        self, scheduler: Scheduler, features: Features, services: Services, shards: "Shards | None"
    ) -> Outcome:
        """Runs the jobs, and ends all that they started."""
        watching = asyncio.ensure_future(self._watch_output())
        try:
            await features.before_first_step()
            outcome = await scheduler.run()
            await features.after_last_step()
        finally:
            watching.cancel()
            self._output.flush()
            stopped = services.background.still_running()
            await asyncio.gather(services.processes.close(), services.closing.aclose())
            await services.http.close()

        self._check_output()
        has_failed_job = any(one.result.is_job and not one.tolerated for one in outcome.failures)
        if shards and not has_failed_job:
            outcome = outcome.failed_by(shards.failure)
        elif shards and shards.unfinished and (error := outcome.error):
            message = "; ".join(one.message for one in (*shards.unfinished, error))
            outcome = outcome.failed_by(error._replace(message=message))
        has_failed = outcome.status is not Status.COMPLETED
        for notice in services.background.notices(stopped, run_failed=has_failed):
            self._emit(notice)
        return outcome

    def _write_down(self, outcome: Outcome, scheduler: Scheduler) -> Outcome:
        output = self._output
        if self._last_check and outcome.status is Status.COMPLETED:
            outcome = outcome.failed_by(self._last_check(outcome))
        output.write_results(self._context.id, outcome)
        index = output.artifact_index.sha256
        self._emit(RunFinished(scheduler.now(), outcome.failed_by(output.failure), index))
        output.finish(outcome)
        return outcome.failed_by(output.failure)

    def _emit(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)

    def _on_event(self, event: Event) -> None:
        if type(event) is StepEnded:
            self._steps_ended += 1
            if event.result.last_attempt:
                self._context.scratch.keep_attempt(event.result.last_attempt)
        elif type(event) is BugFound:
            save_traceback(self._output.path, event.error, self._context.secrets, event.key)

    def _on_stop(self, by: str, forced: bool) -> None:
        if forced and self._artifacts:
            self._artifacts.stop()
        if self._scheduler:
            self._scheduler.stop(Stop(StopReason.SIGNAL, by, forced))

    def _on_write_error(self) -> None:
        """Work whose result cannot be kept is wasted, so the run stops."""
        if self._scheduler:
            self._scheduler.stop(Stop(StopReason.ABORT, "a write error"))

    def _writing_time(self) -> float:
        """About how many seconds it takes to write all the results so far once."""
        kept_bytes = self._context.scratch.kept_bytes
        return self._steps_ended * _SECONDS_PER_STEP + kept_bytes * _SECONDS_PER_BYTE

    async def _watch_output(self) -> None:
        while True:
            await asyncio.sleep(_DIRECTORY_CHECK_SECONDS)
            self._check_output()
            self._output.beat()

    def _check_output(self) -> None:
        if notice := self._output.check():
            self._emit(notice)
